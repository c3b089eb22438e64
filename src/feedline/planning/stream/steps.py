"""A rank's lanes, drawn into steps."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.core import nested
from feedline.core.errors import FeedlineError, UsageError
from feedline.pipeline.request import Step
from feedline.planning.plan import Plan
from feedline.stages.flow import Flow, Open, PassId, Saved, unpacked

_ENDED = "ended"  # Marks a lane whose rank had finished the epoch, before its place in the next.

log = logging.getLogger("feedline")


def joined_place(
    places: Sequence[Saved], own_lanes: Sequence[int], ended: Mapping[int, Saved | None]
) -> Saved | None:
    """One rank's place, from those of whichever ranks had its lanes. None if one is lacking."""
    places = [place for place in places if any(lane in own_lanes for lane, _ in place[-1])]
    saved: dict[int, Any] = {lane: (_ENDED, at) if at else _ENDED for lane, at in ended.items()}
    saved |= {lane: at for place in places for lane, at in place[-1]}
    if not places or not saved.keys() >= set(own_lanes):
        return None
    if any(list(place[:-1]) != list(places[0][:-1]) for place in places):
        raise FeedlineError(
            "The ranks that had these lanes were in different steps, or passes of a repeat after "
            "batch. Resume on as many ranks; with repeat before batch, the number could change."
        )
    return (*places[0][:-1], [(lane, saved[lane]) for lane in own_lanes])


class Drawn(NamedTuple):
    samples: list[Any]
    step: Step


class Steps(Flow):
    """Steps are drawn `group` at a time, since a last group is dropped or padded as a whole.

    It saves the samples of all ranks so far, and each lane as it was when its group began.
    """

    def __init__(
        self,
        plan: Plan,
        lanes: Mapping[int, Open],
        draws: Callable[[int], Any],
        group: int,
        limit: int | None,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._plan, self._draws, self._pass_id = plan, draws, pass_id
        self._group, self._limit = group, limit
        (self._samples,), rest = unpacked(saved, 1)
        (pairs,) = [()] if rest is None else rest
        kept = dict(pairs)
        self._openers = lanes
        self._ended = {n: at for n in lanes if (at := kept.get(n)) and _ENDED in (at, at[0])}
        self._lanes = {n: lanes[n](pass_id, kept.get(n)) for n in lanes if n not in self._ended}
        self._waiting: deque[Drawn] = deque()
        self._saved_lanes = self._save_lanes()

    def draw(self, count: int) -> list[Drawn]:
        steps: list[Drawn] = []
        while len(steps) < count and (self._waiting or self._draw_group()):
            steps.append(self._waiting.popleft())
            self._samples += self._plan.global_size
            if not self._waiting:
                self._saved_lanes = self._save_lanes()
        return steps

    def save(self) -> Saved:
        return (self._samples, self._saved_lanes)

    def renew(self, pass_id: PassId) -> None:
        for lane in self._lanes.values():
            lane.renew(pass_id)
        for number, at in self._ended.items():
            self._lanes[number] = self._openers[number](pass_id, None if at == _ENDED else at[1])
        self._pass_id, self._lanes, self._ended = pass_id, dict(sorted(self._lanes.items())), {}
        self._waiting.clear()
        self._samples, self._saved_lanes = 0, self._save_lanes()

    def _save_lanes(self) -> Saved:
        return (
            *((number, lane.save()) for number, lane in self._lanes.items()),
            *self._ended.items(),
        )

    def _draw_group(self) -> bool:
        plan = self._plan
        number, size = self._samples // plan.global_size, plan.global_size // plan.world_size
        if self._limit is not None and number >= self._limit:
            return False
        first = number - number % self._group
        batches = [self._draw_batch(step, size) for step in range(first, first + self._group)]
        valid = [len(batch) for batch in batches]
        if valid[-1] < size:
            batches = self._last_group(batches, size)
        self._waiting.extend(
            Drawn(batch, Step(step, self._pass_id.pass_number, plan.rank, len(batch), real))
            for step, batch, real in zip(itertools.count(first), batches, valid)
            if step >= number
        )
        return bool(self._waiting)

    def _draw_batch(self, step: int, size: int) -> list[Any]:
        batch: list[Any] = []
        for lane, count in self._draws(step):
            batch += self._lanes[lane].draw(count) if lane in self._lanes else []
        for flow in self._lanes.values() if len(batch) < size else ():  # Some have run out.
            batch += flow.draw(size - len(batch))
        return batch

    def _last_group(self, batches: list[list[Any]], size: int) -> list[list[Any]]:
        if not (rest := [sample for batch in batches for sample in batch]):
            return []
        if self._plan.remainder == "drop":
            log.info("remainder='drop' leaves out this pass's last %d samples.", len(rest))
            return []
        if self._plan.remainder == "pad":
            filler = map(nested.detached, itertools.cycle(rest))
            return [[*batch, *itertools.islice(filler, size - len(batch))] for batch in batches]
        if not batches[-1]:
            raise UsageError(
                "The stream has ended on a number of steps that multiple_of does not divide. "
                "Pass remainder='drop' or remainder='pad' to batch."
            )
        return batches
