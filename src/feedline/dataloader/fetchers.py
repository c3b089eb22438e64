"""Torch's fetchers, with randomness that does not depend on where they run."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import fetch, worker

from feedline.code import seeding
from feedline.code.generators import OwnGenerators
from feedline.core.checksum import checksum, contents_of

Seeds = tuple[int, int]  # For `random` and `numpy.random`.


class Recipe(NamedTuple):
    """The arguments of a DataLoader that decide what is in a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    num_workers: int
    batch_size: int | None
    is_batched: bool
    drop_last: bool

    def info(self, number: int, seed: int) -> Any:
        if not self.num_workers:
            return None
        number %= self.num_workers  # A service may have more.
        return worker.WorkerInfo(number, self.num_workers, seed + number, self.dataset)

    def initialise(self, info: Any) -> None:
        if info and self.worker_init_fn:
            self.worker_init_fn(info.id)


@contextlib.contextmanager
def as_worker(info: Any) -> Iterator[None]:
    """Without an `info` it changes nothing, since this may be a worker of another DataLoader."""
    former = worker._worker_info
    worker._worker_info = info or former
    try:
        yield
    finally:
        worker._worker_info = former


def seed_as_torch(seed: int, number: int) -> None:
    random.seed(seed + number)
    torch.default_generator.manual_seed(seed + number)
    np.random.seed(worker._generate_state(seed, number))


def drawn_seeds() -> Seeds:
    """For an iterable with no workers, which under torch would use the trainer's generators.

    Ranks that have seeded `random` alike may count on one shuffle, whatever torch's seeds are.
    """
    return random.getrandbits(32), int(np.random.randint(2**32, dtype=np.uint32))


class Lookup:
    """Makes any batch of a map-style dataset, from its indices and a random key."""

    def __init__(self, recipe: Recipe) -> None:
        self._used = recipe.dataset, recipe.collate_fn
        self._fetcher = fetch._MapDatasetFetcher(
            recipe.dataset, recipe.is_batched, recipe.collate_fn, recipe.drop_last
        )
        self._generators, self._has_run = OwnGenerators(), False
        self._generators.find(self._used)

    def batch(self, indices: Any, key: int) -> Any:
        with self._generators.restored():
            seeding.seed_globals(key)
            self._generators.seed(key)
            batch = self._fetcher.fetch(indices)
        is_first, self._has_run = not self._has_run, True
        # A generator that the first call makes has been used before it could be seeded.
        is_unseeded = is_first and self._generators.find(self._used)
        return self.batch(indices, key) if is_unseeded else batch


class Lane:
    """One worker's run of an iterable dataset, with generators that go on from batch to batch.

    In the trainer it leaves the dataset's own generators to go on by themselves.
    """

    def __init__(self, recipe: Recipe, number: int, is_copy: bool) -> None:
        self._recipe, self._number, self._generators = recipe, number, OwnGenerators()
        if is_copy:  # Those in modules are not copied with it, and lanes may share a process.
            self._generators.find(recipe)
        self._resume, self._is_initialised = self._generators.saved(), False
        self._info: Any = None
        self._batches: Any = None
        self.seed = self.made = self.checksum = 0
        self._unused: bytes | None = None  # The generators as they were seeded, if that matters.

    def start(self, seed: int, others: Seeds | None) -> None:
        """A loop. The dataset's errors come with its first batch."""
        self.seed, self.made, self.checksum = seed, 0, 0
        self._info, self._batches = self._recipe.info(self._number, seed), None
        self._others, self._is_over, self.has_drawn = others, False, False

    def batch(self) -> Any:
        """It raises StopIteration at the end."""
        if self._is_over:
            raise StopIteration
        with seeding.globals_restored(), self._generators.restored(), as_worker(self._info):
            self._resume()
            try:
                batch = self._fetched()
            except StopIteration:
                self._is_over = True
                raise
            except Exception:
                self.made += 1
                raise
            finally:
                self._resume = self._generators.saved()
                if self._unused and self._unused != self._generators.fingerprint():
                    self._unused, self.has_drawn = None, True
        self.made += 1
        self.checksum = checksum(contents_of(batch), self.checksum)
        return batch

    def _fetched(self) -> Any:
        recipe = self._recipe
        if self._batches is None:
            seed_as_torch(self.seed, self._number)
            if self._others:
                random.seed(self._others[0])
                np.random.seed(self._others[1])
                self._unused = self._generators.fingerprint()
            if not self._is_initialised:
                recipe.initialise(self._info)
                self._is_initialised = True
            self._batches = fetch._IterableDatasetFetcher(
                recipe.dataset, recipe.is_batched, recipe.collate_fn, recipe.drop_last
            )
        return self._batches.fetch(range(recipe.batch_size or 1))
