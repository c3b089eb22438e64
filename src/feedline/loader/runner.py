"""Where a loader's requests run: in the calling thread, on its own workers, or on a service."""

import weakref
from numbers import Real

from feedline.core.errors import UsageError, whole_number
from feedline.loader.ranks import Ranks
from feedline.pipeline.here import Here
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.workers import Workers
from feedline.service import embedded, remote
from feedline.service.job import Job
from feedline.service.network import Address
from feedline.service.pool import Pool
from feedline.storage import cache


class Runner:
    """Starts workers when they are first needed, and again after `stop`."""

    def __init__(
        self, pipeline: Pipeline, workers: int | None, service: str | None, timeout: float | None
    ) -> None:
        if workers is not None and service is not None:
            raise UsageError(
                f"Got both workers={workers} and service={service!r}. A service brings its own "
                "workers, so pass one of the two."
            )
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise UsageError(f"service_timeout={timeout!r} is not allowed. Pass seconds, above 0.")
        self._pipeline, self._timeout = pipeline, timeout
        self._count = None if workers is None else whole_number("workers", workers, 0)
        self._service = None if service is None else Address.parse(service)
        self._job: Job | None = None
        self._started: Workers | None = None

    def workers(self, ranks: Ranks) -> Workers:
        if self._started is None and self._count == 0:
            self._started = Here(self._pipeline)
            self._when_dropped = weakref.finalize(self, self._started.close)
        elif self._started is None:
            self._job = self._job or Job(self._pipeline)
            self._started = pool = Pool(self._job)
            self._when_dropped = weakref.finalize(self, pool.stop)
            if self._service:
                remote.Recruiter(pool, self._service, *ranks, self._timeout).start()
            else:
                embedded.start_workers(pool, self._count)
        return self._started

    def stop(self) -> None:
        if started := self._started:
            self._started = None
            self._when_dropped.detach()
            started.close()

    def close(self) -> None:
        self.stop()
        self._job = None
        if self._pipeline.has_cache:
            cache.sweep()
