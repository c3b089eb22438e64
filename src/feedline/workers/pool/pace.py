"""How far to work ahead, and how long to wait, judged from the answers so far."""

from feedline.pipeline.request import Answer

WINDOW_PER_WORKER = 3

_MIN_SILENT_SECONDS = 1.5
_FIRST_SILENT_SECONDS = 5.0
_MIN_LATE_SECONDS = 5.0
_FIRST_LATE_SECONDS = 30.0  # Until an answer has shown how long one takes.
_LATE_FACTOR = 5
_MEMORY = 0.9  # How much of a peak in size or time is remembered after the next reply.


class Pace:
    """The recent peaks in the answers' size and time."""

    def __init__(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self._peak_size = self._peak_seconds = 0.0
        self.fit = 0  # How many answers the window's bytes hold. 0 until one has come.

    def note(self, answer: Answer) -> None:
        self._peak_size = max(answer.size, self._peak_size * _MEMORY, 1)
        self._peak_seconds = max(answer.seconds, self._peak_seconds * _MEMORY)
        self.fit = max(1, int(self._window_bytes // self._peak_size))

    def window(self, workers: int) -> int:
        return max(1, min(self.fit, WINDOW_PER_WORKER * workers) if self.fit else workers)

    def silent_after(self) -> float:
        """Seconds without a heartbeat. A call that holds the GIL stops them too, until it ends."""
        if not self.fit:
            return _FIRST_SILENT_SECONDS
        return max(_MIN_SILENT_SECONDS, 2 * self._peak_seconds)

    def late_after(self) -> float:
        if not self.fit:
            return _FIRST_LATE_SECONDS
        return max(_MIN_LATE_SECONDS, _LATE_FACTOR * self._peak_seconds)
