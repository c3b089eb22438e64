"""The requests that a feed has out. One with a bad sample is asked again, with a stand-in."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, derive, root_key
from feedline.order.permutation import permute
from feedline.pipeline.batching import with_valid
from feedline.pipeline.plan import Delivery, Position
from feedline.pipeline.request import Answer, Block, Fault, Series, Step
from feedline.pipeline.survey import Survey
from feedline.pipeline.workers import Task, Workers

# Lone samples travel in blocks that are worth a round trip, yet neither slow nor large.
_BLOCK_SECONDS = 0.02
_BLOCK_BYTES = 4 << 20
_MAX_BLOCK = 1024

# Batches of small records are read in series, which spreads what each request and each file costs.
_SERIES_SECONDS = 0.2  # For slow disks. Bytes are the usual limit, on a busy machine too.
_SERIES_BYTES = 4 << 20
_MAX_SERIES = 64
_SERIES_PER_WORKER = 3
_RECOVERY = 1 / 8  # Steps by which each answer raises the limit, once a failure has lowered it.
_OVERRUN = 4  # A series is given up if its records are this many times as large as is meant.

# The rows of `Errand.spots`: a position and its pass; the position that is asked for, which is
# another if a stand-in is needed; and that one's record, with the record's own pass.
POSITION, PASS, ASKED, RECORD, RECORD_PASS = range(5)

_WATCHED = 48  # Errands that each poll looks at, so that its cost does not grow with the workers.

_MAX_STAND_INS = 64
_NEARBY = 1024  # A first stand-in lies this near, and so likely in a file that is at hand.


@dataclass(eq=False)
class Errand:
    """A batch, a series of batches, or a block of lone samples."""

    epoch: int
    step: Step | None
    spots: Words  # (5, rows)
    task: Task = field(init=False)
    faults: dict[int, list[Fault]] = field(default_factory=dict)  # By row, one for each try.
    blocks: dict[tuple[int, int], Task] = field(default_factory=dict)  # If the job shares.
    series: Sequence["Errand"] = ()


class Window:
    def __init__(
        self,
        survey: Survey,
        workers: Workers,
        errands: Callable[[Callable[[], int]], Iterator[Errand]],
    ) -> None:
        self._survey, self._policy, self._workers = survey, survey.policy, workers
        # Not through `self`: a cycle would keep batches in memory until the collector ran.
        self._block = block = [1]
        self._upcoming = errands(lambda: block[0])
        if survey.reads_series:
            self._upcoming = _in_series(self._upcoming, lambda: block[0])
        self._max_series: float = _MAX_SERIES
        self._out: deque[Errand] = deque()
        self._put_off: deque[Errand] = deque()  # They follow those. Some have tasks already.
        self._arrived: deque[tuple[Any, list[Fault]]] = deque()

    def deliver(self, epoch: int, after: Position) -> Delivery:
        while not self._arrived:
            errand = self._workers.wait(lambda: self._finished(epoch))
            self._out.remove(errand)
            has_failed = isinstance(errand.task.outcome, FeedlineError)
            if has_failed and errand.series:
                self._take_apart(errand.series)
            elif has_failed and self._can_halve(errand):
                self._halve(errand)
            else:
                self._unpack(errand, errand.task.answer())
            self._fill()
        value, faults = self._arrived.popleft()
        return Delivery(value, after, faults)

    def _fill(self) -> None:
        while self._has_room() and (errand := self._next_errand()):
            self._out.append(errand if hasattr(errand, "task") else self._submit(errand))

    def _next_errand(self) -> Errand | None:
        return self._put_off.popleft() if self._put_off else next(self._upcoming, None)

    def _has_room(self) -> bool:
        count = len(self._out)
        if count and self._out[-1].series and count >= _SERIES_PER_WORKER * self._workers.count():
            return False  # The workers' window may be meant for batches that come one by one.
        return count < self._workers.window()

    def _submit(self, errand: Errand) -> Errand:
        records, passes = errand.spots[RECORD], errand.spots[RECORD_PASS]
        read = self._survey.read(records, passes, self._step(errand))
        steps = tuple(each.step for each in errand.series if each.step)
        sizes = tuple(each.spots.shape[1] for each in errand.series)
        request = Series(read, steps, sizes, _OVERRUN * _SERIES_BYTES) if steps else read
        errand.task = self._workers.submit(request)
        return errand

    def _has_answer(self, errand: Errand) -> bool:
        return errand.task.outcome is not None

    def _batch(self, errand: Errand, block: Block) -> Any:
        return block.columns

    def _step(self, errand: Errand) -> Step | None:
        if errand.step is None or errand.step.masked is None:
            return errand.step
        return msgspec.structs.replace(errand.step, masked=tuple(sorted(errand.faults)))

    def _finished(self, epoch: int) -> Errand | None:
        self._fill()
        found = None
        for number, errand in enumerate(itertools.islice(self._out, _WATCHED)):
            # Stand-ins are asked for at once, and not when their turn has come.
            is_done = self._has_answer(errand) and not self._ask_again(errand)
            is_due = number == 0 or (not self._policy.ordered and errand.epoch == epoch)
            found = found or (errand if is_done and is_due else None)
            if not self._policy.tolerant and (found or self._policy.ordered):
                break
        return found

    def _ask_again(self, errand: Errand) -> bool:
        outcome = errand.task.outcome
        if not isinstance(outcome, Answer) or not (faults := outcome.value.faults):
            return False
        for fault in faults:
            tries = errand.faults.setdefault(fault.row, [])
            tries.append(fault)
            if (stand_in := self._stand_in(errand.spots[:, fault.row], len(tries) - 1)) is None:
                errand.task.outcome = FeedlineError(
                    f"No sample can stand in for {tries[0].name}: {tries[0].message}\nThe "
                    f"{len(tries) - 1} others that were tried are bad too. Mend the data."
                )
                return False
            errand.spots[ASKED, fault.row] = stand_in
        self._locate(errand.spots)
        every = [fault for tries in errand.faults.values() for fault in tries]
        if self._policy.is_past_limit(len({fault.name for fault in every})):
            errand.task.outcome = self._policy.limit_error(every[-1])
            return False
        self._submit(errand)
        return True

    def _stand_in(self, spot: Words, attempt: int) -> int | None:
        """Another of the epoch's samples, which depends on the position alone: not on the ranks."""
        others = self._survey.orders[()].stand_ins(position := int(spot[POSITION]))
        reach = min(len(others) - 1, _NEARBY << attempt // 2)
        if attempt >= min(reach, _MAX_STAND_INS):
            return None
        key = derive(root_key(self._survey.seed, "stand-in"), spot[PASS], spot[POSITION])
        distance = permute(np.array([attempt], np.uint64), reach, key)
        return others[(position - others.start + int(distance[0]) + 1) % len(others)]

    def _locate(self, spots: Words) -> None:
        spots[RECORD:] = self._survey.orders[()].locate(spots[ASKED], spots[PASS])

    def _take_apart(self, series: Sequence[Errand]) -> None:
        """Its batches may be large, so each waits for room in the window."""
        self._block[0], self._max_series = 1, len(series) / 2
        self._put_off.extendleft(reversed([*series, *self._out]))
        self._out.clear()

    def _can_halve(self, errand: Errand) -> bool:
        return errand.step is None and errand.spots.shape[1] > 1

    def _halve(self, errand: Errand) -> None:
        """So that an error comes at its sample's place, however the blocks had fallen."""
        for spots in reversed(np.array_split(errand.spots, 2, axis=1)):
            spots[ASKED] = spots[POSITION]
            self._locate(spots)
            self._out.appendleft(self._submit(Errand(errand.epoch, None, spots)))

    def _unpack(self, errand: Errand, answer: Answer) -> None:
        block, faults = answer.value, errand.faults
        if errand.step:
            met = [fault for row in sorted(faults) for fault in faults[row]]
            self._arrived.append((self._batch(errand, block), met))
            self._resize_series(1, answer)
        elif errand.series:
            self._arrived += ((batch, []) for batch in block.columns)
            self._resize_series(block.size, answer)
        else:
            self._resize(block.size, answer, _BLOCK_SECONDS, _BLOCK_BYTES, _MAX_BLOCK)
            for row, sample in enumerate(nested.rows(block.columns, block.size, own=True)):
                marked = with_valid(sample, row not in faults) if self._policy.masks else sample
                self._arrived.append((marked, faults.get(row, [])))

    def _resize_series(self, count: int, answer: Answer) -> None:
        self._max_series = min(self._max_series + _RECOVERY, _MAX_SERIES)
        if not answer.size:  # It was made here, and has not travelled.
            answer = answer._replace(size=nested.rough_size(answer.value.columns))
        self._resize(count, answer, _SERIES_SECONDS, _SERIES_BYTES, int(self._max_series))

    def _resize(self, count: int, answer: Answer, seconds: float, size: int, limit: int) -> None:
        """The next errands are to take about that time and that size."""
        fullness = max(answer.seconds / seconds, answer.size / size, 1 / 4)
        self._block[0] = max(1, min(int(count / fullness), limit))


def _in_series(errands: Iterator[Errand], size: Callable[[], int]) -> Iterator[Errand]:
    for epoch, group in itertools.groupby(errands, lambda errand: errand.epoch):
        while series := list(itertools.islice(group, size())):
            if len(series) == 1:
                yield series[0]
            else:
                spots = np.concatenate([errand.spots for errand in series], axis=1)
                yield Errand(epoch, None, spots, series=series)
