"""How far to work ahead, and in what pieces, judged from the answers so far.

A message and its wake-ups cost more than a small batch does. So batches that are quick and small
are asked for in *bundles*: several to a message, each way.
"""

from collections.abc import Sequence

from feedline.pipeline.request import Answer

WINDOW_PER_WORKER = 3  # In bundles.
BUNDLE_SECONDS = 0.02
BUNDLE_BYTES = 2 << 20
MAX_BUNDLE = 64

_MAX_BUNDLED_WINDOW = 2048  # Requests take memory too, and many workers keep a trainer busy anyway.
_OVERRUN = 4
_MIN_SILENT_SECONDS = 1.5
_FIRST_SILENT_SECONDS = 5.0
_MIN_LATE_SECONDS = 5.0
_FIRST_LATE_SECONDS = 30.0  # Until an answer has shown how long one takes.
_LATE_FACTOR = 5
_MEMORY = 0.9  # How much of a peak in size or time is remembered after the next reply.


def is_overrun(seconds: float, size: int) -> bool:
    """Whether a bundle has turned out so heavy that its worker should hand back the rest."""
    return seconds > _OVERRUN * BUNDLE_SECONDS or size > _OVERRUN * BUNDLE_BYTES


class Pace:
    def __init__(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self._peak_size = self._peak_seconds = 0.0
        self.fit = 0  # How many answers the window's bytes hold. 0 until one has come.
        self.bundle = 1

    def note(self, answers: Sequence[Answer], are_batches: bool, workers: int) -> None:
        """Learn from the answers of one reply."""
        sizes, seconds = [a.size for a in answers], sum(a.seconds for a in answers)
        self._peak_size = max(*sizes, self._peak_size * _MEMORY, 1)
        self._peak_seconds = max(seconds, self._peak_seconds * _MEMORY)
        self.fit = max(1, int(self._window_bytes // self._peak_size))
        if are_batches:
            fullness = max(seconds / BUNDLE_SECONDS, sum(sizes) / BUNDLE_BYTES, 1 / MAX_BUNDLE)
            room = min(self.fit, _MAX_BUNDLED_WINDOW) // (WINDOW_PER_WORKER * workers)
            worth = int(len(answers) / fullness)
            self.bundle = max(1, min(worth, room, 2 * self.bundle, MAX_BUNDLE))

    def window(self, workers: int) -> int:
        wanted = WINDOW_PER_WORKER * workers * self.bundle if self.fit else workers
        return (self.fit if 0 < self.fit < wanted else wanted) or 1  # It is asked for very often.

    def silent_after(self) -> float:
        """Seconds without a heartbeat. A call that holds the GIL stops them too, until it ends."""
        if not self.fit:
            return _FIRST_SILENT_SECONDS
        return max(_MIN_SILENT_SECONDS, 2 * self._peak_seconds)

    def late_after(self) -> float:
        if not self.fit:
            return _FIRST_LATE_SECONDS
        return max(_MIN_LATE_SECONDS, _LATE_FACTOR * self._peak_seconds)
