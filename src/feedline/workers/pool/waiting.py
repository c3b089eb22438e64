"""What a trainer says while it waits, and when it gives up."""

import logging
import math
import time
from collections.abc import Callable

from feedline.core.errors import WorkersError
from feedline.execution.explaining import describe
from feedline.pipeline.request import Request

_OUTAGE_NOTICE_SECONDS = 3.0
_SLOW_NOTICE_SECONDS = 60.0
_LONGEST_STEP_SECONDS = 1.0

log = logging.getLogger("feedline")


class WaitTimer:
    """One wait for one answer."""

    def __init__(self) -> None:
        self._checked_at = time.monotonic()
        self._waited = self._without_workers = 0.0
        self._tell = once_each()

    def check(self, awaited: Request, outage: str | None, timeout: float) -> None:
        """Call it several times a second. An `outage` says why there are no workers, if so."""
        # A longer gap means that the trainer itself was stopped, as by Ctrl-Z, and heard nothing.
        step = min((now := time.monotonic()) - self._checked_at, _LONGEST_STEP_SECONDS)
        self._checked_at, self._waited = now, self._waited + step
        self._without_workers = self._without_workers + step if outage else 0.0
        if outage is None:
            if self._waited > _SLOW_NOTICE_SECONDS:
                self._tell(f"Still waiting for {describe(awaited)} after a minute.")
        elif self._without_workers > timeout:
            raise WorkersError(
                f"{outage} Gave up after {timeout:g} s; the loader's "
                "service_timeout sets how long to wait."
            )
        elif self._without_workers > _OUTAGE_NOTICE_SECONDS:
            limit = f" up to {timeout:g} s" if timeout < math.inf else ""
            self._tell(f"{outage} Waiting{limit}.")


def once_each() -> Callable[[str], None]:
    """A function that logs each warning only the first time."""
    told: set[str] = set()

    def warn(message: str) -> None:
        if message not in told:
            told.add(message)
            log.warning("%s", message)

    return warn


def retry_delay(failures: int) -> float:
    return min(0.1 * float(2 ** min(failures, 10)), 5.0)
