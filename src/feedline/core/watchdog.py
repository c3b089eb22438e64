"""Ends a worker process whose call for one sample takes too long.

The kernel does it, by SIGALRM's default action, so it works while the call holds the GIL.
"""

import faulthandler
import signal
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST = 1e8  # A timer cannot be set to infinity.

_seconds: float | None = None


def set_limit(seconds: float | None) -> None:
    global _seconds
    if seconds and not _seconds:
        faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)  # Shows where it hung.
    _seconds = seconds and min(seconds, _LONGEST)


def timed(function: Callable[..., T], samples: int = 1) -> Callable[..., T]:
    if not _seconds:
        return function
    seconds = min(_seconds * samples, _LONGEST)

    def call(*arguments: Any) -> T:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    return call
