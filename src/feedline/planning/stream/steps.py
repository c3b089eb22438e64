"""A rank's lanes, drawn into steps.

Where a lane ends, the others make up for it. Ranks that share a lane must agree on that, so they
form a *team*: each draws all the team's rows, and keeps its own. Endless lanes need no team.
"""

import itertools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.core import nested
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.rows import Items
from feedline.order.lanes import RowRange, share
from feedline.pipeline.request import Step
from feedline.planning.plan import Plan
from feedline.stages.flow import Flow, Open, PassId, Saved, unpacked

# Marks before a lane's place.
_ENDED = "ended"  # Its rank had finished the epoch, so the place is in the next.
_USED = "used"  # With a count: the rows after that place which the steps so far have taken.

_SKIPPED_AT_ONCE = 16

log = logging.getLogger("feedline")


def joined_place(
    places: Sequence[Saved], own_lanes: Sequence[int], ended: Mapping[int, Saved | None]
) -> Saved | None:
    """One rank's place, with as many of its lanes as other ranks' places have."""
    places = [place for place in places if lanes_in(place) & set(own_lanes)] or places[:1]
    saved: dict[int, Any] = {lane: (_ENDED, at) if at else _ENDED for lane, at in ended.items()}
    saved |= {lane: at for place in places for lane, at in place[-1]}
    if any(list(place[:-1]) != list(places[0][:-1]) for place in places):
        raise FeedlineError(
            "The ranks that had these lanes were in different steps, or passes of a repeat after "
            "batch. Resume on as many ranks; with repeat before batch, the number could change."
        )
    pairs = [(lane, saved[lane]) for lane in own_lanes if lane in saved]
    return (*places[0][:-1], pairs) if places else None


def lanes_in(place: Saved) -> set[int]:
    return {lane for lane, _ in place[-1]}


class Drawn(NamedTuple):
    """One step's samples."""

    samples: Any  # Items, until it is delivered. Then they are columns.
    step: Step


class Steps(Flow):
    """Steps are drawn `group` at a time, since a last group is dropped or padded as a whole.

    It saves the rows of all ranks so far, and each lane as it was when its group began. A lane that
    the saved place lacks must be endless, and is read from its start up to its share of those rows.
    """

    def __init__(
        self,
        plan: Plan,
        lanes: Mapping[int, Open],
        rows: RowRange,
        group: int,
        limit: int | None,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._plan, self._openers, self._rows, self._pass_id = plan, lanes, rows, pass_id
        self._group, self._limit = group, limit
        (self._samples,), rest = unpacked(saved, 1)
        (pairs,) = [()] if rest is None else rest
        kept = {n: at for n, at in dict(pairs).items() if n in lanes}
        self._behind = {n: share(self._samples, n, rows.lanes) for n in lanes if n not in kept}
        self._ended = {n: at for n, at in kept.items() if at and _ENDED in (at, at[0])}
        marked = {n: at for n, at in kept.items() if at and at[0] == _USED}
        self._used_before = {n: unpacked(at[1:], 1)[0][0] for n, at in marked.items()}
        kept |= {n: at[2] for n, at in marked.items()}
        self._lanes = {n: lanes[n](pass_id, kept.get(n)) for n in lanes if n not in self._ended}
        self._waiting: deque[tuple[Drawn, dict[int, int]]] = deque()
        self._used, self._group_start = self._used_before, self._save_lanes()

    def draw(self, count: int) -> list[Drawn]:
        steps: list[Drawn] = []
        while len(steps) < count and (self._waiting or self._draw_group()):
            drawn, used = self._waiting.popleft()
            steps.append(drawn)
            self._samples += self._plan.global_size
            self._used = used if self._waiting else {}
            if not self._waiting:
                self._group_start = self._save_lanes()
        return steps

    def save(self) -> Saved:
        lanes = self._group_start
        if self._used:
            lanes = [(n, (_USED, self._used.get(n, 0), at)) for n, at in lanes]
        return (self._samples, (*lanes, *self._ended.items()))

    def renew(self, pass_id: PassId) -> None:
        for lane in self._lanes.values():
            lane.renew(pass_id)
        for number, at in self._ended.items():
            self._lanes[number] = self._openers[number](pass_id, None if at == _ENDED else at[1])
        self._pass_id, self._lanes, self._ended = pass_id, dict(sorted(self._lanes.items())), {}
        self._behind, self._used, self._used_before = {}, {}, {}
        self._waiting.clear()
        self._samples, self._group_start = 0, self._save_lanes()

    def _save_lanes(self) -> Saved:
        return [(n, lane.save()) for n, lane in self._lanes.items() if not self._behind.get(n)]

    def _draw_group(self) -> bool:
        plan, rows = self._plan, self._rows
        number, size = self._samples // plan.global_size, plan.global_size // plan.world_size
        if (self._limit is not None and number >= self._limit) or not self._catch_up():
            return False
        done = number % self._group
        batches, used = self._draw_batches(done)
        valid = [len(batch) for batch in batches]
        if valid[-1] < rows.stop - rows.start:
            batches = self._last_group(batches, rows.stop - rows.start)
        start = plan.rank * size - rows.start
        for place in range(done, len(batches)):
            if batch := batches[place][start : start + size]:
                real = min(size, max(0, valid[place] - start))
                where = (number - done + place, self._pass_id.pass_number, plan.rank)
                self._waiting.append((Drawn(batch, Step(*where, len(batch), real)), used[place]))
        if self._waiting and len(self._waiting) < self._group - done:
            raise UsageError(
                "The stream has ended on a number of steps that multiple_of does not divide. "
                "Pass remainder='drop' or remainder='pad' to batch."
            )
        return bool(self._waiting)

    def _catch_up(self) -> bool:
        while self._behind:  # Side by side, as workers make them.
            for lane, left in list(self._behind.items()):
                if left and not self._lanes[lane].draw(min(left, _SKIPPED_AT_ONCE)):
                    return False
                self._behind[lane] = left - _SKIPPED_AT_ONCE
            self._behind = {lane: left for lane, left in self._behind.items() if left > 0}
        return True

    def _draw_batches(self, done: int) -> tuple[list[Items], list[dict[int, int]]]:
        """A group's batches, and how much of each lane has been used after each.

        The first `done` were given before a resume, perhaps by other ranks, and only serve to pad.
        """
        batches: list[Items] = []
        after: list[dict[int, int]] = []
        used, size = dict.fromkeys(self._openers, 0), self._rows.stop - self._rows.start

        def take(lane: int, count: int) -> Items:
            if self._used_before:
                count = min(count, self._used_before.get(lane, 0) - used[lane])
            samples = self._lanes[lane].draw(count) if count and lane in self._lanes else []
            used[lane] += len(samples)
            return samples

        for step in range(-done, self._group - done):
            batch: Items = []
            for lane, count, kept in self._rows.draws(
                self._samples + step * self._rows.global_size
            ):
                batch += take(lane, count)[kept]
            if len(batch) < size and not self._rows.has_whole_lanes:
                return [[]], []  # An endless lane gives nothing, and other ranks cannot be told.
            for lane in self._lanes if len(batch) < size else ():  # Some have run out.
                batch += take(lane, size - len(batch))
            if step == -1:
                batch += [s for lane, n in self._used_before.items() for s in take(lane, n)]
                self._used_before = {}
            batches.append(batch)
            after.append(dict(used))
        return batches, after

    def _last_group(self, batches: list[Items], size: int) -> list[Items]:
        if not (rest := [sample for batch in batches for sample in batch]):
            return []
        if self._plan.remainder == "drop":
            log.info("remainder='drop' leaves out this pass's last %d samples.", len(rest))
            return []
        if self._plan.remainder == "pad":
            filler = map(nested.detached, itertools.cycle(rest))
            return [[*b, *itertools.islice(filler, max(0, size - len(b)))] for b in batches]
        return batches
