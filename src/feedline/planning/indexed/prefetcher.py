"""Keeps chunks out with the workers, and hands over their steps in order.

A chunk is as many steps as are worth one round trip. Whatever part of it comes back unmade is split
into single steps and asked for again: the rest of one that was cut short, all of one that failed,
and a step with a bad sample, which gets a stand-in. So an error always comes at its own step.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import expect_reuse
from feedline.core.errors import FeedlineError
from feedline.execution.batching import with_valid
from feedline.order.keys import Words, derive, root_key
from feedline.order.permutation import permute
from feedline.pipeline.request import CHUNK_BYTES, CHUNK_SECONDS, Answer, Step
from feedline.planning.plan import Delivery, Position
from feedline.planning.survey import Survey
from feedline.planning.workers import Task, Workers
from feedline.stages.bad_samples import Fault


class _Limits(NamedTuple):
    """What one chunk should hold at the most."""

    steps: int
    seconds: float = CHUNK_SECONDS
    size: int = CHUNK_BYTES


_BATCHES, _SAMPLES = _Limits(64), _Limits(1024)
_TOGETHER = _Limits(256, 0.2, 2 * CHUNK_BYTES)  # Each file that such a chunk touches has a cost.
_GROWTH = 4

# The rows of `Planned.spots`: a position and its pass; the position that is asked for, which is
# another if a stand-in is needed; and that one's record, with the record's own pass.
POSITION, PASS, ASKED, RECORD, RECORD_PASS = range(5)

_WATCHED = 48  # Chunks that each poll looks at, so that its cost does not grow with the workers.

_MAX_STAND_INS = 64
_NEARBY = 1024  # A first stand-in lies this near, and so likely in a file that is at hand.


@dataclass(eq=False)
class Planned:
    """Consecutive steps of an epoch, on their way to be a chunk and then its values."""

    epoch: int
    steps: Sequence[Step]  # Empty if each step is a lone sample.
    bounds: Sequence[int]  # Where each step's rows begin, and where the last one's end.
    spots: Words  # (5, rows)
    faults: dict[int, list[Fault]] = field(default_factory=dict)  # Of one step, by row and by try.
    tasks: dict[Any, Task] = field(default_factory=dict)
    outcome: list[Any] | FeedlineError | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def cut(self, start: int, stop: int) -> "Planned":
        if stop - start >= len(self) and not start:
            return self
        first, *_, last = bounds = self.bounds[start : stop + 1]
        own = [bound - first for bound in bounds]
        return Planned(self.epoch, self.steps[start:stop], own, self.spots[:, first:last])

    def split(self, size: Callable[[], int]) -> Iterator["Planned"]:
        start = 0
        while start < len(self):
            yield self.cut(start, start := start + size())


class ChunkSize:
    """How many steps the next chunks are to have, judged from the answers so far."""

    def __init__(self, limits: _Limits = _BATCHES) -> None:
        self._steps, self._limits = 1, limits

    def __call__(self) -> int:
        return self._steps

    def note(self, steps: int, answer: Answer) -> None:
        most, seconds, size = self._limits
        if most > 1:
            used = answer.size or nested.rough_size(answer.value.columns)
            fullness = max(answer.seconds / seconds, used / size, 1e-9)
            self._steps = max(1, min(int(steps / fullness), _GROWTH * self._steps, most))


def _limits(survey: Survey, workers: Workers) -> _Limits:
    if survey.pipeline.batch is None:
        return _SAMPLES
    if survey.reads_together:
        return _TOGETHER
    if survey.policy.is_shared or not (survey.policy.ordered and workers.are_elsewhere):
        return _Limits(1)  # More would gain nothing, and hold up a batch that is ready.
    return _BATCHES


class Prefetcher:
    """Only the first `Workers.window` chunks are out, which bounds their answers in bytes."""

    def __init__(
        self, survey: Survey, workers: Workers, upcoming: Callable[[ChunkSize], Iterator[Planned]]
    ) -> None:
        self._survey, self._policy, self._workers = survey, survey.policy, workers
        self._size = ChunkSize(_limits(survey, workers))
        if survey.reads_together and workers.are_elsewhere:
            expect_reuse(2 * _TOGETHER.size)
        self._upcoming = upcoming(self._size)
        self._queue: deque[Planned] = deque()
        self._unsent = 0  # In the queue: pieces that wait for room in the window.
        self._values: deque[tuple[Any, Sequence[Fault]]] = deque()

    def deliver(self, epoch: int, after: Position) -> Delivery:
        if not self._values:
            ready = self._workers.wait(lambda: self._ready(epoch))
            self._queue.remove(ready)
            if not isinstance(values := ready.outcome, list):
                assert values is not None
                raise values
            faults = [fault for row in sorted(ready.faults) for fault in ready.faults[row]]
            if self._policy.masks and not ready.steps:
                values = [with_valid(sample, not faults) for sample in values]
            self._values += ((value, faults) for value in values)
            self._fill()
        value, met = self._values.popleft()
        return Delivery(value, after, met)

    def _ready(self, epoch: int) -> Planned | None:
        """What can be handed over now. Stand-ins are asked for before their turn has come."""
        queue, policy, found, number = self._queue, self._policy, None, 0
        while number < min(len(queue), _WATCHED):
            planned = queue[number]
            if planned.outcome is None and planned.tasks and (answer := self._answer(planned)):
                del queue[number]
                for piece in reversed(self._pieces(planned, answer)):
                    queue.insert(number, planned := piece)
            is_due = number == 0 or (not policy.ordered and planned.epoch == epoch)
            if found is None and is_due and planned.outcome is not None:
                found = planned
            if not policy.tolerant and (found is not None or policy.ordered):
                break
            number += 1
        if found is None:
            self._fill()
        return found

    def _fill(self) -> None:
        window = self._window()
        for planned in itertools.islice(self._queue, window if self._unsent else 0):
            if planned.outcome is None and not planned.tasks:
                self._unsent -= 1
                self._submit(planned)
        while len(self._queue) < window and (new := next(self._upcoming, None)) is not None:
            self._submit(new)
            self._queue.append(new)
            window = self._window()

    def _window(self) -> int:
        return self._workers.window()

    def _submit(self, planned: Planned) -> None:
        records, passes = planned.spots[RECORD], planned.spots[RECORD_PASS]
        chunk = self._survey.chunk(records, passes, self._steps(planned))
        if self._survey.reads_together:
            chunk = msgspec.structs.replace(chunk, together_bytes=_TOGETHER.size)
        planned.tasks = {0: self._workers.submit(Task(chunk, can_split=len(planned) > 1))}

    def _answer(self, planned: Planned) -> Answer | FeedlineError | None:
        return planned.tasks[0].outcome

    def _steps(self, planned: Planned) -> Sequence[Step]:
        if not (planned.faults and self._policy.masks):
            return planned.steps
        masked = tuple(sorted(planned.faults))
        return [msgspec.structs.replace(step, masked=masked) for step in planned.steps]

    def _pieces(self, planned: Planned, answer: Answer | FeedlineError) -> list[Planned]:
        """What takes the place of a chunk that has come back."""
        if isinstance(answer, FeedlineError):
            if len(planned) > 1:
                return self._put_off(planned, 0)
            planned.outcome = answer
            return [planned]
        block, bad = answer.value, dict[int, list[Fault]]()
        for fault in block.faults:
            step = bisect.bisect_right(planned.bounds, fault.row) - 1
            bad.setdefault(step, []).append(fault._replace(row=fault.row - planned.bounds[step]))
        if planned.steps:
            values = [batch for step, batch in enumerate(block.columns) if step not in bad]
        else:
            values = nested.rows(block.columns, block.size, own=True)
        self._size.note(made := len(values) + len(bad), answer)
        if made == len(planned) and not bad:
            planned.outcome = values
            return [planned]
        pieces, start, good = [], 0, iter(values)
        for step in (*sorted(bad), made):
            if start < step:
                pieces.append(piece := planned.cut(start, step))
                piece.tasks, piece.outcome = planned.tasks, list(itertools.islice(good, len(piece)))
            if step in bad:
                pieces.append(piece := planned.cut(step, step + 1))
                self._ask_again(piece, bad[step])
            start = step + 1
        return pieces + self._put_off(planned, made)

    def _put_off(self, planned: Planned, start: int) -> list[Planned]:
        """The steps from `start` on, one by one, since any of them may be what ended the chunk."""
        self._unsent += len(planned) - start
        return [planned.cut(step, step + 1) for step in range(start, len(planned))]

    def _ask_again(self, planned: Planned, faults: list[Fault]) -> None:
        """For one step, with stand-ins for its bad samples."""
        spots = planned.spots
        for fault in faults:
            tries = planned.faults.setdefault(fault.row, [])
            tries.append(fault)
            if (stand_in := self._stand_in(spots[:, fault.row], len(tries) - 1)) is None:
                planned.outcome = FeedlineError(
                    f"No sample can stand in for {tries[0].name}: {tries[0].message}\nThe "
                    f"{len(tries) - 1} others that were tried are bad too. Fix the data."
                )
                return
            spots[ASKED, fault.row] = stand_in
        spots[RECORD:] = self._survey.orders[()].locate(spots[ASKED], spots[PASS])
        every = [fault for tries in planned.faults.values() for fault in tries]
        if self._policy.is_past_limit(len({fault.name for fault in every})):
            planned.outcome = self._policy.limit_error(every[-1])
        else:
            self._submit(planned)

    def _stand_in(self, spot: Words, attempt: int) -> int | None:
        """Another of the epoch's samples, which depends on the position alone: not on the ranks."""
        others = self._survey.orders[()].stand_ins(position := int(spot[POSITION]))
        reach = min(len(others) - 1, _NEARBY << attempt // 2)
        if attempt >= min(reach, _MAX_STAND_INS):
            return None
        key = derive(root_key(self._survey.seed, "stand-in"), spot[PASS], spot[POSITION])
        distance = permute(np.array([attempt], np.uint64), reach, key)
        return others[(position - others.start + int(distance[0]) + 1) % len(others)]
