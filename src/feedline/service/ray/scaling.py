"""How many workers a service should have, from what its trainers report. No I/O and no clock.

A trainer that never waited would keep `computed / (seconds - waited)` processes busy, however many
it has now. That need says how far to go; waiting says whether to go at all. Workers are added
within a round, and released only after several quiet ones. A release that has to be undone doubles
that number, so a load that comes and goes ends up with a steady set of workers.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from feedline.workers.wire.reports import Progress

ROUND_SECONDS = 2.0

_WAITING = 0.05  # The share of a trainer's time above which it counts as waiting.
_GROW_TO, _SHRINK_TO = 1.25, 1.5  # Times the need. Between the two, noise moves nothing.
_MIN_ROUNDS, _MAX_ROUNDS = 5, 300
_REGRET_ROUNDS = 60  # Growth within so many rounds of a release shows that it came too soon.


class Demand(NamedTuple):
    """What the trainers need of the workers."""

    waiting: float  # The largest share of its time that a rank has waited: all wait for that one.
    need: float  # In processes.


def measure(before: Mapping[str, Progress], ranks: Sequence[Progress]) -> Demand:
    waiting = need = 0.0
    for rank in ranks:
        seconds, waited, computed = rank.seconds, rank.waited, rank.computed
        if last := before.get(rank.identity):
            seconds, waited = seconds - last.seconds, waited - last.waited
            computed -= last.computed
        if seconds >= ROUND_SECONDS / 4:  # A moment says nothing.
            waiting = max(waiting, waited / seconds)
            need += computed / max(seconds - waited, _WAITING * seconds)
    return Demand(waiting, need)


class Scaler:
    """Turns the trainers' reports into a number of workers."""

    def __init__(self, minimum: int, maximum: int, processes: int) -> None:
        self.wanted = self._minimum = minimum
        self._maximum, self._processes = maximum, processes
        self._before: dict[str, Progress] = {}
        self._rounds: deque[Demand] = deque(maxlen=_MAX_ROUNDS)  # Since the last change.
        self._quiet_rounds, self._since_release = _MIN_ROUNDS, math.inf

    def step(self, ranks: Sequence[Progress], ready: int) -> int:
        """Call once a round, with the number of workers that are up. Returns how many to have."""
        self._rounds.append(measure(self._before, ranks))
        self._before = {rank.identity: rank for rank in ranks}
        self._since_release += 1
        if not ranks:  # The next job owes nothing to the last.
            self._quiet_rounds, self._since_release = _MIN_ROUNDS, math.inf
        # To ask for more while some have yet to come would only lengthen the cluster's queue.
        more = min(self._more(), self._maximum) if ready >= self.wanted else 0
        if more > self.wanted:
            if self._since_release <= _REGRET_ROUNDS:
                self._quiet_rounds = min(2 * self._quiet_rounds, _MAX_ROUNDS)
            self._change(more, since_release=math.inf)
        elif (fewer := max(self._fewer(), self._minimum)) < self.wanted:
            self._change(fewer, since_release=0)
        return self.wanted

    def _more(self) -> int:
        latest = self._rounds[-1]
        if latest.waiting <= _WAITING:
            return self.wanted
        if self.wanted == 0:
            return 1
        if (needed := self._workers_for(latest.need * _GROW_TO)) > self.wanted:
            return min(needed, 2 * self.wanted)
        # Uneven samples make trainers wait though there are enough workers on average. But if the
        # workers are mostly idle, the trainers wait for something else, such as a job's start.
        recent = self._last(_MIN_ROUNDS)
        if recent and fmean(each.waiting for each in recent) > _WAITING:
            is_busy = fmean(each.need for each in recent) > self.wanted * self._processes / 2
            return self.wanted + is_busy
        return self.wanted

    def _fewer(self) -> int:
        recent = self._last(self._quiet_rounds)
        if not recent or fmean(each.waiting for each in recent) > _WAITING / 2:
            return self.wanted
        peak = max(each.need for each in recent)
        return max(self._workers_for(peak * _SHRINK_TO), self.wanted // 2)

    def _workers_for(self, need: float) -> int:
        return math.ceil(need / self._processes)

    def _last(self, count: int) -> list[Demand]:
        return list(self._rounds)[-count:] if len(self._rounds) >= count else []

    def _change(self, wanted: int, since_release: float) -> None:
        self.wanted, self._since_release = wanted, since_release
        self._rounds.clear()
