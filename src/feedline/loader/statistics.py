"""Where a loader's time goes, and what that means."""

import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

from feedline.core.timing import Kind
from feedline.planning.tally import Tally

_FED = 0.05  # A trainer that waits for less of its time has all that it needs.
_STARVED = 0.2
_STARVED_SECONDS = 30.0
_IDLE = 0.5

_CAUSES: dict[Kind, str] = {
    "storage": "storage ({})",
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
        blocked = self._tally.waiting.seconds()
        return Totals(self._steps, self._last, self._waited, blocked, *self._tally.used())

    def report(self, start: Totals | None = None, step_seconds: float = 0.0) -> dict[str, Any]:
        """Workers are counted for a trainer that takes `step_seconds` more for each step."""
        now = self.totals()
        totals, workers = now.since(start or self._first or now), self._tally.workers
        return {
            "steps": self._steps,
            "start_up_seconds": self._start_up,
            "seconds": totals.seconds,
            "waited_seconds": totals.waited,
            "waited_share": totals.waited / totals.seconds if totals.seconds else 0.0,
            "worker_seconds": max(0.0, totals.computed),
            "stage_seconds": {name: seconds for (_, name), seconds in totals.stages.most_common()},
            "bytes": max(0, totals.size),
            "queues": self._tally.queues(),
            "workers": workers,
            "lost_workers": self._tally.lost,
            "enough_workers": _enough(totals, step_seconds) if totals.steps else None,
            "verdict": _verdict(totals, workers, step_seconds),
        }


def _enough(totals: Totals, step_seconds: float = 0.0) -> int:
    # How long the trainer would have taken if workers had never held it up.
    unhindered = totals.seconds - min(totals.blocked, totals.waited) + totals.steps * step_seconds
    return max(1, math.ceil(totals.computed / unhindered)) if unhindered > 0 else 1


def _verdict(totals: Totals, workers: int, step_seconds: float) -> str:
    if not totals.steps:
        return "It takes two batches to tell where the time goes."
    share, enough = totals.waited / totals.seconds, _enough(totals, step_seconds)
    waits = f"waits for data {share:.0%} of the time"
    would_do = f"{enough:,} worker{'s' * (enough > 1)} would be enough"
    would_do += f" for steps of {step_seconds:g} s" if step_seconds else ""
    if share < _FED:
        return f"The trainer is the limit: it {waits}, and {would_do}."
    if totals.blocked < totals.waited / 2:
        return (
            f"The trainer {waits}, mostly for work in its own thread (conversion, a stream's "
            "stacking and packing, or in a shared job all from batch on), which more workers "
            "would not help."
        )
    if workers >= _enough(totals) or totals.computed < _IDLE * workers * totals.blocked:
        return (
            f"The trainer {waits}, yet its workers, whose main work is {_cause(totals.stages)}, "
            "have time to spare, so more would not help: look for a stream with too few open "
            "files, a slow network, a few very slow samples, or tiny batches."
        )
    return f"The trainer {waits}, mostly for {_cause(totals.stages)}; {would_do}."


def _cause(stages: Counter[tuple[Kind, str]]) -> str:
    """The kind of work that takes longest, with the name of its slowest stage."""
    if not stages:  # The steps so far came from blocks that were made before them.
        return "work that is still under way"
    kinds: Counter[Kind] = Counter()
    for (kind, _), seconds in stages.items():
        kinds[kind] += seconds
    ((slowest, _),) = kinds.most_common(1)
    name = next(name for (kind, name), _ in stages.most_common() if kind == slowest)
    return _CAUSES[slowest].format(name)
