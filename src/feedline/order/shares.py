"""Keeps the parts of a mix to their shares, whatever is counted.

Each part has a clock that advances by what it gives, divided by its weight. The part whose clock is
furthest behind comes next. So none is ever ahead of its share by much more than it gives at once.
"""

import heapq
import zlib
from collections.abc import Sequence
from typing import Any

Schedule = Sequence[tuple[int, Sequence[float]]]  # From how much in all lanes each applies.

_GOLDEN, _SILVER = 0.6180339887498949, 0.41421356237309515


class Shares:
    """One lane's turns. Its clocks begin up to a `unit` apart, otherwise in each lane.

    Without that, all lanes would come to a rare part in the same step.
    """

    def __init__(self, schedule: Schedule, unit: int, lane: int, lanes: int, saved: Any) -> None:
        self._schedule, self._lanes, size = schedule, lanes, len(schedule[0][1])
        self._offsets = [(0.5 + lane * _GOLDEN + n * _SILVER) % 1 * unit for n in range(size)]
        total, mark, given = (0, None, ()) if saved is None else saved
        self._total: float = total
        self._mark: int | None = mark  # Of the weights that `_given` was counted under.
        self._given: list[float] = [*given, *[0] * (size - len(given))]
        self._begin_phase()

    def next(self) -> int:
        return self._clocks[0][1]

    def give(self, amount: float) -> None:
        """The part that is next has given so much."""
        part = self._clocks[0][1]
        self._given[part] += amount
        self._total += amount
        heapq.heapreplace(self._clocks, self._clock(part))
        if self._until is not None and self._total * self._lanes >= self._until:
            self._begin_phase()

    def save(self) -> Any:
        return (self._total, self._mark, tuple(self._given))

    def _begin_phase(self) -> None:
        done = self._total * self._lanes
        self._weights = [weights for start, weights in self._schedule if start <= done][-1]
        self._until = next((start for start, _ in self._schedule if start > done), None)
        used = [(part, float(weight)) for part, weight in enumerate(self._weights) if weight]
        if (mark := zlib.crc32(repr(used).encode())) != self._mark:  # Old debts do not count.
            self._mark, self._given = mark, [0] * len(self._given)
        self._clocks = sorted(self._clock(part) for part, _ in used)

    def _clock(self, part: int) -> tuple[float, int]:
        return (self._given[part] + self._offsets[part]) / self._weights[part], part
