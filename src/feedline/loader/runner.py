"""Where a loader's requests run: in the calling thread, on its own workers, or on a service."""

import contextlib
import inspect
import logging
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

from feedline.code import modules
from feedline.code.digest import digest_of
from feedline.code.packages import large_imports
from feedline.code.versions import versions
from feedline.core import limits
from feedline.core.errors import UsageError, seconds, whole_number
from feedline.execution.executor import initialise
from feedline.loader.ranks import Ranks
from feedline.pipeline.digests import Digests
from feedline.pipeline.pipeline import Pipeline
from feedline.planning.here import Here
from feedline.planning.tally import Tally
from feedline.planning.workers import Workers
from feedline.service.net.listener import Address
from feedline.service.remote import ServiceClient, Share
from feedline.storage.cache import cache
from feedline.workers.job import Job
from feedline.workers.pool import embedded
from feedline.workers.pool.pool import Pool
from feedline.workers.process.spawn import Spawner

log = logging.getLogger("feedline")


class Changes(NamedTuple):
    samples: bool
    measures: bool  # What a filter keeps, or the lengths that `pack` and `bucket` go by.


class Runner:
    """Starts workers when they are first needed, and again after `stop`."""

    def __init__(
        self,
        pipeline: Pipeline,
        workers: int | None,
        service: str | None = None,
        service_timeout: float | None = None,
        sample_timeout: float | None = None,
        share: str | None = None,
        seed: int = 0,
    ) -> None:
        if workers is not None and service is not None:
            raise UsageError(
                f"Got both workers={workers} and service={service!r}. A service brings its own "
                "workers, so pass one of the two."
            )
        if share is not None:
            _check_share(share, pipeline, service)
        if pipeline.worker_init is not None:
            _check_init(pipeline.worker_init)
        self._is_initialised = False  # This process, if it is the only worker.
        self.pipeline, self._share_name, self._seed = pipeline, share, seed
        self._count = None if workers is None else whole_number("workers", workers, 0)
        self._service = None if service is None else Address.parse(service)
        self._service_timeout = seconds("service_timeout", service_timeout)
        self._sample_timeout = seconds("sample_timeout", sample_timeout)
        if self._count == 0 and sample_timeout:
            log.warning("With workers=0 there is no process to end, so sample_timeout is not used.")
        self._job: tuple[Job, Share | None] | None = None
        self._digests: Digests | None = None
        self.tally = Tally()
        self._started: Workers | None = None

    def begin_imports(self) -> None:
        if self._count != 0 and not self._service:
            embedded.begin_imports(self.pipeline)

    def workers(self, ranks: Ranks) -> Workers:
        if self._started is None and self._count == 0:
            if not self._is_initialised:
                initialise(self.pipeline)
                self._is_initialised = True
            self._started = Here(self._with_digests(), self.tally)
            self._when_dropped = weakref.finalize(self, self._started.close)
        elif self._started is None:
            needs = _before_batch(self.pipeline) if self._share_name else self.pipeline
            imports = large_imports(needs)
            if spawner := None if self._service else Spawner(imports):
                spawner.begin()  # Its imports go on while the job is packed.
            job, share = self._job = self._job or self._packed()
            self._started = pool = Pool(job, self.tally, self._sample_timeout, bool(share))
            self._when_dropped = weakref.finalize(self, pool.stop)
            if self._service:
                wishes = (self._service_timeout, share, imports)
                ServiceClient(pool, self._service, ranks.rank, ranks.world_size, *wishes).start()
            elif spawner:
                embedded.start_workers(pool, self._count, spawner)
        return self._started

    @property
    def commits(self) -> dict[str, str]:
        return dict(self.pipeline.commits)

    def read_at(self, commits: dict[str, str]) -> None:
        """Fix the hub's branches. What workers know of files is good for one run's name only."""
        if commits != self.commits:
            fresh = self.pipeline.for_one_run(self.pipeline.worker_init)
            self.change_to(replace(fresh, commits=tuple(sorted(commits.items()))))

    def change_to(self, pipeline: Pipeline) -> None:
        self.stop()
        self.pipeline, self._job, self._digests = pipeline, None, None

    def notice_changes(self) -> Changes:
        """End workers whose copy of the pipeline, or whose cache, is no longer the trainer's."""
        is_stale = bool(self._job and self._job[0].is_stale())
        is_due = is_stale or self._count == 0
        changed = self._digests.renew() if self._digests and is_due else []
        if is_stale or changed:
            log.info("The dataset or a function has changed, so its work starts again.")
            self.stop()
            self._job = None
        return Changes(is_stale or bool(changed), any(place.is_measure for place in changed))

    def measures_digest(self) -> str:
        """Of the code in the workers' measuring passes."""
        return self._digests.of_measures() if self._digests else ""

    def settle(self) -> None:
        """With no workers, functions change the trainer's own objects. That is not its doing."""
        if self._digests and self._count == 0:
            self._digests.settle()

    def stop(self) -> None:
        if started := self._started:
            self._started = None
            self._when_dropped.detach()
            started.close()

    def close(self) -> None:
        self.stop()
        self._job = None
        if self.pipeline.has_cache or self.measures_digest():
            cache.sweep()

    def _with_digests(self) -> Pipeline:
        self._digests = self._digests or Digests(self.pipeline)
        return self._digests.applied()

    def _packed(self) -> tuple[Job, Share | None]:
        if self._share_name is None:
            return Job(self._with_digests()), None
        # A time-out or a limit decides which samples are bad, so it is no one job's own affair.
        settings = (self._share_name, self._seed, self._sample_timeout, versions())
        alike = (_before_batch(self.pipeline), settings, limits.current())
        digest = digest_of((alike, modules.not_yet_imported(alike)), self.pipeline.run_name)
        common = replace(_before_batch(self._with_digests()), run_name=digest)
        return Job(common), Share(self._share_name, digest)


def _before_batch(pipeline: Pipeline) -> Pipeline:
    return replace(pipeline, batch=None, step_order=(), step_transforms=(), run_name="")


def _check_init(function: Any) -> None:
    try:
        with contextlib.suppress(ValueError):  # A compiled function may have no signature.
            inspect.signature(function).bind()
    except TypeError:
        raise UsageError(
            f"worker_init={function!r} is not allowed. Pass a function that takes no arguments: "
            "workers have no numbers, since any of them may make any batch."
        ) from None


def _check_share(name: object, pipeline: Pipeline, service: str | None) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise UsageError(f"share={name!r} is not allowed. Pass a name that all the jobs use.")
    if service is None:
        raise UsageError(
            f"share={name!r} needs service=, since a loader's own workers serve no other. Start "
            "one with fl.Service(), or with `feedline dispatcher` and `feedline worker`."
        )
    if any(stage.kept_under for stage in pipeline.step_transforms):
        raise UsageError(
            "With share=, no worker sees the batches, so none can cache them. Call cache before "
            "batch."
        )
