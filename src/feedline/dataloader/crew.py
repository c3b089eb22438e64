"""A DataLoader's workers, which last from loop to loop because they are slow to start."""

import os
import weakref
from typing import Any

from feedline.core.errors import WorkersError
from feedline.dataloader import for_lightning
from feedline.dataloader.fetchers import Recipe
from feedline.dataloader.inherited import Inherited
from feedline.dataloader.source import TorchSource
from feedline.loader.ranks import Ranks
from feedline.loader.runner import Runner
from feedline.pipeline.kinds import IndexedPipeline
from feedline.planning.workers import Workers
from feedline.workers.pool.pool import Pool


class Crew:
    """It must not refer to its loader, or one that is dropped would keep its workers."""

    def __init__(self, recipe: Recipe, service: str | None, is_trusted: bool) -> None:
        self.options = recipe.num_workers, service, is_trusted
        self.owner = os.getpid()
        self.is_trusted, self.timeout = is_trusted, 0.0
        self.ahead = 0  # How many batches torch would have asked for.
        self.runs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By feed.
        self._source = TorchSource(recipe, Inherited.here(), is_trusted, service is None)
        count = None if service else recipe.num_workers
        self._runner = Runner(IndexedPipeline(self._source).for_one_run(), count, service)

    def renew(self, recipe: Recipe) -> None:
        """Before a loop. If anything has changed, the workers start again."""
        self._source.recipe, self._source.inherited = recipe, Inherited.here()
        with for_lightning.without_trainer():
            self._runner.notice_changes()
            try:
                self.workers()
            except WorkersError as error:
                text = str(error).replace(" workers=0", " num_workers=0")
                raise WorkersError(
                    text.replace("The pipeline", "The dataset or a function")
                ) from error

    def workers(self) -> Workers:
        return self._runner.workers(Ranks(*self._source.inherited.ranks or (0, 1)))

    def are_starting(self) -> bool:
        pool = self.workers()
        _, service, _ = self.options  # A service may never give all that it has promised.
        return isinstance(pool, Pool) and pool.workers < (1 if service else pool.expected)

    def stop(self) -> None:
        self._runner.stop()
