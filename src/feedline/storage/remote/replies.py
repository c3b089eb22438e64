"""What every kind of server answers, and how long its faults are borne."""

import abc
import random
import time
from collections.abc import Callable
from typing import TypeVar

from feedline.core.errors import FeedlineError
from feedline.core.settings import io_retries
from feedline.storage.names import GaveUpError, shown

T = TypeVar("T")

FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 15.0
_LONGEST_ASKED_PAUSE = 60.0

_jitter = random.SystemRandom()  # The global generator is the user's.


class Fault(Exception):
    """A failure that may pass. Its text has no secrets, and it never leaves this package."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause  # What the server asked for.


class WholeReply(Fault):
    """A range was asked for in vain. A cache that lacks the file does that once."""

    def __init__(self) -> None:
        super().__init__("its server does not answer range requests")


class Reply(abc.ABC):
    """The answer to one request for bytes."""

    start = 0  # Where its body begins in the file.
    size: int | None = None  # Of the whole file.
    version = ""
    has_ranges = True
    has_marked_end = True  # If not, a connection that is cut looks like the end.
    encoding = ""  # How the server has compressed it.

    @abc.abstractmethod
    def read(self, limit: int) -> bytes:
        """The bytes that come next, or none at the body's end. A cut body is a `Fault`."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Retries:
    """Counts faults in a row, and waits longer after each."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.count = 0
        self._pause = 0.0

    def note(self, fault: Fault) -> None:
        self.count += 1
        if self.count > io_retries():
            raise GaveUpError(
                f"Gave up on {shown(self._url)} after attempt {self.count}: {fault}. Check the "
                "server and the file. FEEDLINE_IO_RETRIES and FEEDLINE_IO_TIMEOUT set how long "
                "to try."
            ) from None
        self._pause = max(pause_after(self.count), min(fault.pause, _LONGEST_ASKED_PAUSE))

    def wait(self) -> None:
        if self._pause:
            time.sleep(self._pause)
            self._pause = 0.0


def pause_after(faults: int) -> float:
    return min(FIRST_PAUSE * 2.0 ** min(faults - 1, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1.5)


def retried(url: str, attempt: Callable[[], T]) -> T:
    retries = Retries(url)
    while True:
        try:
            return attempt()
        except Fault as fault:
            retries.note(fault)
        retries.wait()


def short_error(url: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(url)} ends before the bytes that are wanted: it has changed, or is cut short. "
        "Copy it again, and start a new loader."
    )


def is_encoded(url: str, encoding: str) -> bool:
    """Servers also call a `.gz` file encoded, though its gzip is the file itself."""
    packed = (".gz", ".tgz", ".gzip", ".zst", ".zstd")
    return bool(encoding) and not url.partition("?")[0].lower().endswith(packed)


def is_passing(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def version_of(tag: str | None, date: object) -> str:
    # Listings and headers quote one tag in different ways.
    return tag.removeprefix("W/").strip('"') if tag else str(date or "")
