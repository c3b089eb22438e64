"""Where a loader's time goes, and what that means."""

import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

from feedline.core.timing import Kind
from feedline.pipeline.tally import Tally

_FED = 0.05  # A trainer that waits for less of its time has all that it needs.
_STARVED = 0.2
_STARVED_SECONDS = 30.0
_IDLE = 0.5

_ADVICE: dict[Kind, str] = {
    "storage": "reading from storage",
    "decoding": "decoding ({})",
    "function": "your code ({})",
    "batching": "putting batches together ({})",
}

log = logging.getLogger("feedline")


class Totals(NamedTuple):
    """Counters that only grow, so that any stretch of a run is a difference of two."""

    steps: int
    seconds: float
    waited: float  # In the loader.
    blocked: float  # Of that, for workers. The rest is work in the trainer's own thread.
    computed: float
    size: int
    stages: Counter[tuple[Kind, str]]

    def since(self, old: "Totals") -> "Totals":
        return Totals(*(now - then for now, then in zip(self, old, strict=True)))  # type: ignore[operator]


class Statistics:
    """Counts from the first batch on. What came before that is start-up, and is told apart."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._steps, self._waited, self._last = 0, 0.0, 0.0
        self._start_up: float | None = None
        self._first: Totals | None = None
        self._check_at = math.inf

    def took(self, asked_at: float) -> None:
        """The trainer has a batch, for which it asked at this `perf_counter` time."""
        self._last = time.perf_counter()
        self._steps += 1
        self._waited += self._last - asked_at
        if self._first is None:
            self._first, self._start_up = self.totals(), self._last - asked_at
            self._check_at = self._last + _STARVED_SECONDS
        elif self._last > self._check_at:
            self._check_at = self._last + _STARVED_SECONDS
            if (report := self.report())["waited_share"] > _STARVED:
                self._check_at = math.inf
                log.warning("%s See loader.stats(), or `feedline profile`.", report["verdict"])

    def totals(self) -> Totals:
        work = self._tally.totals()
        counts = (work["waited"], work["computed"], work["size"], self._tally.stages())
        return Totals(self._steps, self._last, self._waited, *counts)

    def report(self, start: Totals | None = None) -> dict[str, Any]:
        now = self.totals()
        totals, workers = now.since(start or self._first or now), self._tally.workers
        # How long the trainer would have taken if workers had never held it up.
        unhindered = totals.seconds - min(totals.blocked, totals.waited)
        enough = max(1, math.ceil(totals.computed / unhindered)) if unhindered > 0 else None
        return {
            "steps": self._steps,
            "start_up_seconds": self._start_up,
            "seconds": totals.seconds,
            "waited_seconds": totals.waited,
            "waited_share": totals.waited / totals.seconds if totals.seconds else 0.0,
            "worker_seconds": totals.computed,
            "stage_seconds": {name: seconds for (_, name), seconds in totals.stages.most_common()},
            "bytes": totals.size,
            "queues": self._tally.queues(),
            "workers": workers,
            "lost_workers": self._tally.lost,
            "enough_workers": enough,
            "verdict": _verdict(totals, workers, enough),
        }


def _verdict(totals: Totals, workers: int, enough: int | None) -> str:
    if not totals.seconds or enough is None:
        return "It takes two batches to tell where the time goes."
    share = totals.waited / totals.seconds
    waits = f"waits for data {share:.0%} of the time"
    would_do = f"{enough} worker{'s' * (enough > 1)} would be enough"
    if share < _FED:
        return f"The trainer is the limit: it {waits}, and {would_do}."
    if totals.blocked < totals.waited / 2:
        return (
            f"The trainer {waits}, mostly for work in its own thread (gathering, collate or "
            "conversion), which more workers would not help."
        )
    if totals.computed < _IDLE * workers * totals.blocked or not totals.stages:
        return (
            f"The trainer {waits}, yet its {workers} workers are mostly idle, so look at the "
            "network, or at a stream's open_files."
        )
    kinds: Counter[Kind] = Counter()
    for (kind, _), seconds in totals.stages.items():
        kinds[kind] += seconds
    ((slowest, _),) = kinds.most_common(1)
    name = next(name for (kind, name), _ in totals.stages.most_common() if kind == slowest)
    return f"The trainer {waits}, mostly for {_ADVICE[slowest].format(name)}; {would_do}."
