"""The trainer's side of lanes that run on workers.

A lane's rows follow from each other, so it is lanes that are made side by side: they are put in
groups, and each group stays with one worker. If a request fails or loses its worker, its lanes run
in the trainer for a while. Their documents are then asked for in chunks, so a sample that crashes
workers is found as in any other pipeline, and an error comes at its own step.
"""

import functools
import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Advance, Answer
from feedline.planning.stream.dealt import Deal
from feedline.planning.workers import Affinity, Task, Workers
from feedline.stages.bad_samples import Fault, Policy
from feedline.stages.flow import Generated, Open, PassId, Saved
from feedline.stages.stage import Route

_GROUPS_PER_WORKER = 2  # One is made while the other's answer travels.
_AHEAD_BYTES, _MAX_AHEAD = 64 << 20, 256  # The rows that wait: of all lanes, and of one.
_GROWTH = 2


@dataclass(eq=False)
class _Ahead:
    """A lane's rows that the trainer has not yet taken."""

    number: int
    pass_number: int
    place: str  # After the last of them.
    # Each with the place after it, and the bad samples that it met.
    rows: deque[tuple[Any, str, Sequence[Fault]]] = field(default_factory=deque)
    is_stalled: bool = False  # Whether the next is to be made in the trainer.


@dataclass(eq=False)
class _Group:
    """Lanes that are asked for together."""

    lanes: list[int]
    affinity: Affinity = field(default_factory=Affinity)
    task: Task | None = None
    asked: list[_Ahead] = field(default_factory=list)
    rounds: int = 1
    lacks_setting: bool = True


class LaneGroups:
    """Keeps one request out for each group, while its lanes have room for more rows."""

    def __init__(
        self, workers: Workers, route: Route, deal: Deal, policy: Policy, is_batched: bool
    ) -> None:
        self._workers, self._route, self._deal = workers, route, deal
        self.policy, self._is_batched = policy, is_batched
        self._lanes: dict[int, _Ahead] = {}
        self._groups: list[_Group] = []
        self._group_of: dict[int, _Group] = {}
        self._room = 1  # In rows for each lane, until their size is known.

    def begin(self, ahead: _Ahead) -> None:
        if ahead.number not in self._lanes:
            self._groups = []
        self._lanes[ahead.number] = ahead

    def wait_for(self, ahead: _Ahead) -> None:
        """Until it has a row, or is stalled."""

        def poll() -> bool | None:
            count = min(len(self._lanes), _GROUPS_PER_WORKER * max(1, self._workers.count()))
            if count != len(self._groups):
                self._groups = [_Group(list(self._lanes)[n::count]) for n in range(count)]
                self._group_of = {lane: group for group in self._groups for lane in group.lanes}
            for group in self._groups:
                self._advance(group)
            return bool(ahead.rows or ahead.is_stalled) or None

        if not (ahead.rows and self._groups):
            self._workers.wait(poll)
        elif (group := self._group_of[ahead.number]).lanes[0] == ahead.number:
            self._advance(group)  # Once in a step will do.

    @functools.cached_property
    def _pickled(self) -> tuple[bytes, bytes]:
        setting = cloudpickle.dumps(self._deal)
        return hashlib.sha256(setting).digest()[:16], setting

    def _advance(self, group: _Group) -> None:
        if group.task and (outcome := group.task.outcome) is not None:
            group.task = None
            self._take(group, outcome)
        if group.task:
            return
        group.rounds = min(group.rounds, max(1, self._room // 2))
        lanes = list(map(self._lanes.__getitem__, group.lanes))
        enough = self._room - group.rounds
        # Lanes are drawn one after another, and the first must not leave without the others.
        if any(len(lane.rows) <= max(0, enough - 1) and not lane.is_stalled for lane in lanes):
            group.asked = [a for a in lanes if len(a.rows) <= enough and not a.is_stalled]
            places = tuple((lane.number, lane.pass_number, lane.place) for lane in group.asked)
            digest, setting = self._pickled
            request = Advance(
                self._route, places, group.rounds, digest, setting * group.lacks_setting
            )
            group.task = self._workers.submit(Task(request, group.affinity, can_split=True))

    def _take(self, group: _Group, outcome: Answer | FeedlineError) -> None:
        group.lacks_setting = not isinstance(outcome, Answer) or outcome.value is None
        if isinstance(outcome, FeedlineError):
            for lane in group.asked:
                lane.is_stalled = True
        elif outcome.value is not None:
            (block, places, met), count = outcome.value, len(group.asked)
            # A row that the trainer keeps must not keep all the others.
            values = nested.rows(block.columns, block.size, own=not self._is_batched)
            for number, (value, place) in enumerate(zip(values, places, strict=True)):
                lane = group.asked[number % count]
                lane.rows.append((value, place, met.get(number, ())))
                lane.place = place
            size = max(1, outcome.size) / block.size * len(self._lanes)
            self._room = max(2, min(int(_AHEAD_BYTES / size), _MAX_AHEAD, _GROWTH * self._room + 1))
            group.rounds = _GROWTH * block.size // count


class RemoteLane(Generated):
    """Stands for a lane's `Packer`, which `here` opens in the trainer."""

    def __init__(
        self, groups: LaneGroups, lane: int, here: Open, pass_id: PassId, saved: Saved | None
    ) -> None:
        self._groups, self._lane, self._here = groups, lane, here
        self.renew(pass_id, saved)

    def renew(self, pass_id: PassId, saved: Saved | None = None) -> None:
        self._place = self._here(pass_id, saved).save()
        self._groups.begin(ahead := _Ahead(self._lane, pass_id.pass_number, *self._place))
        self._items = _rows(self._groups, ahead, self._here, pass_id)


def _rows(
    groups: LaneGroups, ahead: _Ahead, here: Open, pass_id: PassId
) -> Iterator[tuple[Any, Saved]]:
    stay = 0
    while True:
        groups.wait_for(ahead)
        if ahead.rows:
            row, place, faults = ahead.rows.popleft()
            stay = max(0, stay - 1)
            if faults:
                groups.policy.report(faults, "Left out")
            yield row, (place,)
        else:
            # The cause may lie many rows on, among the documents that a worker reads ahead.
            stay, flow = 8 * stay + 1, here(pass_id, (ahead.place,))
            for _ in range(stay):
                yield flow.draw(1)[0], flow.save()
            (ahead.place,), ahead.is_stalled = flow.save(), False
            del flow  # With the documents that it has read ahead.
