"""An interleaving in which every prefix is within one sample of the weights."""

import functools
import heapq
from collections import Counter
from collections.abc import Sequence

import numpy as np

from feedline.order.keys import Words

MAX_PERIOD = 2**18


class Mixing:
    """The pattern repeats, so one period is worked out and any position is a look-up."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts, self.period = np.array(counts, np.uint64), sum(counts)
        self.owners = np.array(_schedule(counts))  # The part at each position of a period.
        self._turns = [np.flatnonzero(self.owners == part) for part in range(len(counts))]
        self._earlier = np.empty(self.period, np.uint64)
        for turns in self._turns:
            self._earlier[turns] = np.arange(len(turns))

    def locate(self, positions: Words) -> tuple[np.ndarray, Words]:
        """Each position's part, and how many samples that part has given before it."""
        periods, within = np.divmod(positions, np.uint64(self.period))
        owners = self.owners[within]
        return owners, periods * self.counts[owners] + self._earlier[within]

    def given(self, length: int) -> list[int]:
        """How many samples each part gives to the first `length` positions."""
        periods, within = divmod(length, self.period)
        return [periods * len(turns) + int(np.searchsorted(turns, within)) for turns in self._turns]

    def length(self, lengths: Sequence[int | None]) -> int | None:
        """The first position whose part has nothing left. A length of None is endless."""
        ends = [
            length // len(turns) * self.period + int(turns[length % len(turns)])
            for length, turns in zip(lengths, self._turns, strict=True)
            if length is not None and len(turns)
        ]
        return min(ends, default=None)


@functools.lru_cache(maxsize=16)
def mixing(counts: tuple[int, ...]) -> Mixing:
    return Mixing(counts)


class Phases:
    """Patterns one after another, each from the position that a schedule gives it."""

    def __init__(self, schedule: Sequence[tuple[int, tuple[int, ...]]]) -> None:
        self._schedule = schedule
        self.begin(0, [0] * len(schedule[0][1]))

    def begin(self, position: int, given: Sequence[int]) -> None:
        """Go on at a position before which the parts have given so many, by whatever weights."""
        current = [counts for start, counts in self._schedule if start <= position][-1]
        later = [phase for phase in self._schedule if phase[0] > position]
        self.start, self._phases = position, [(position, mixing(current), list(given))]
        for start, counts in later:
            self._phases.append((start, mixing(counts), self.given(start)))

    def locate(self, positions: Words) -> tuple[np.ndarray, Words]:
        owners, within = np.zeros(len(positions), np.int64), np.zeros_like(positions)
        for start, pattern, before in self._phases:
            rows = positions >= start  # A later phase takes its own from these.
            owners[rows], earlier = pattern.locate(positions[rows] - np.uint64(start))
            within[rows] = earlier + np.array(before, np.uint64)[owners[rows]]
        return owners, within

    def given(self, position: int) -> list[int]:
        start, pattern, before = [phase for phase in self._phases if phase[0] <= position][-1]
        return [a + b for a, b in zip(before, pattern.given(position - start), strict=True)]


def whole_counts(weights: Sequence[float]) -> tuple[int, ...] | None:
    """The least whole numbers in these proportions, or else the nearest that a period can hold."""
    periods, total = np.arange(1, MAX_PERIOD + 1), sum(weights)
    errors, sums = np.zeros(MAX_PERIOD), np.zeros(MAX_PERIOD)
    for weight, times in Counter(filter(None, weights)).items():
        counts = np.rint(weight / total * periods)
        misses = np.where(counts > 0, abs(counts / periods - weight / total), np.inf)
        errors, sums = np.maximum(errors, misses), sums + times * counts
    errors[sums != periods] = np.inf
    best = int(np.argmin(np.maximum(errors, 1e-14)))  # Floats such as 0.1 are not exact.
    return tuple(round(w / total * (best + 1)) for w in weights) if errors[best] < 1 else None


def _schedule(counts: Sequence[int]) -> list[int]:
    """Tijdeman's rule: of the parts that are far enough behind, the one that is due soonest."""
    period, margin = sum(counts), max(2, 2 * len(counts) - 2)
    given, owners = [0] * len(counts), []

    def release(part: int) -> tuple[int, int]:
        return -(-(given[part] * margin + 1) * period // (counts[part] * margin)), part

    waiting = sorted(release(part) for part, count in enumerate(counts) if count)
    ready: list[tuple[float, int]] = []
    for time in range(1, period + 1):
        while waiting and waiting[0][0] <= time:
            part = heapq.heappop(waiting)[1]
            heapq.heappush(ready, ((given[part] * margin + margin - 1) / counts[part], part))
        owners.append(part := heapq.heappop(ready)[1])
        given[part] += 1
        heapq.heappush(waiting, release(part))
    return owners
