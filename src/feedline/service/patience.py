"""What a trainer says while it waits, and when it gives up."""

import logging
import math
import time
from dataclasses import dataclass

from feedline.core.errors import WorkersError
from feedline.pipeline.execution.explaining import describe
from feedline.pipeline.request import Request

_VACANCY_NOTICE_SECONDS = 3.0
_SLOW_NOTICE_SECONDS = 60.0

log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Vacancy:
    """Why there may be no workers, and how long a trainer should wait for that to change."""

    explanation: str
    patience: float


class Watch:
    """One wait for one answer."""

    def __init__(self) -> None:
        self._began = self._last_with_workers = time.monotonic()
        self._told: set[str] = set()

    def check(self, awaited: Request, vacancy: Vacancy | None) -> None:
        now = time.monotonic()
        if vacancy is None:
            self._last_with_workers = now
            if now - self._began > _SLOW_NOTICE_SECONDS:
                self._tell(f"Still waiting for {describe(awaited)} after a minute.")
        elif now - self._last_with_workers > vacancy.patience:
            raise WorkersError(
                f"{vacancy.explanation} Gave up after {vacancy.patience:g} s; the loader's "
                "service_timeout sets how long to wait."
            )
        elif now - self._last_with_workers > _VACANCY_NOTICE_SECONDS:
            limit = f" up to {vacancy.patience:g} s" if vacancy.patience < math.inf else ""
            self._tell(f"{vacancy.explanation} Waiting{limit}.")

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)


def retry_delay(failures: int) -> float:
    return min(0.1 * float(2 ** min(failures, 10)), 5.0)
