"""Where a loader's requests run: in the calling thread, on its own workers, or on a service."""

import weakref
from collections.abc import Iterable, Iterator
from numbers import Real

from feedline.core.errors import UsageError, whole_number
from feedline.loader.ranks import Ranks
from feedline.pipeline.executor import run_here
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Answer, Request
from feedline.service import embedded, remote
from feedline.service.job import Job
from feedline.service.network import Address
from feedline.service.pool import Pool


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
        self._workers = None if workers is None else whole_number("workers", workers, 0)
        self._service = None if service is None else Address.parse(service)
        self._job: Job | None = None
        self._pool: Pool | None = None

    def run(self, requests: Iterable[Request], ranks: Ranks) -> Iterator[Answer]:
        if self._workers == 0:
            return run_here(self._pipeline, requests)
        if self._pool is None:
            self._job = self._job or Job(self._pipeline)
            self._pool = Pool(self._job)
            self._when_dropped = weakref.finalize(self, self._pool.stop)
            if self._service:
                remote.Recruiter(self._pool, self._service, *ranks, self._timeout).start()
            else:
                embedded.start_workers(self._pool, self._workers)
        return self._pool.run(requests)

    def stop(self) -> None:
        if pool := self._pool:
            self._pool = None
            self._when_dropped.detach()
            pool.close()

    def close(self) -> None:
        self.stop()
        self._job = None
