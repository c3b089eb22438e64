"""What a pool has done so far."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from feedline.pipeline.request import Answer


class Tally:
    def __init__(self) -> None:
        self.lost = self._answers = self._size = 0
        self._computed, self._began = 0.0, time.monotonic()
        # One value, so that another thread reads both halves as they were together.
        self._waits: tuple[float, float | None] = (0.0, None)  # Those over; this one's start.

    def count(self, answer: Answer) -> None:
        self._answers += 1
        self._size += answer.size
        self._computed += answer.seconds

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        before, start = self._waits[0], time.monotonic()
        self._waits = (before, start)
        try:
            yield
        finally:
            self._waits = (before + time.monotonic() - start, None)

    def totals(self) -> dict[str, Any]:
        (waited, start), now = self._waits, time.monotonic()
        return {
            "answers": self._answers,
            "size": self._size,
            "lost": self.lost,
            "seconds": now - self._began,
            "waited": waited if start is None else waited + now - start,
            "computed": self._computed,
        }
