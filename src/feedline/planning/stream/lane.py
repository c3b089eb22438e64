"""One lane in one pass: a few open files, read in rounds.

A round is the next block of each open file, mixed if the stream is shuffled. A file that has ended
makes way for the next. So the order depends on the files' contents alone, and the state is a cursor
in each file at the round's start, with how much of the round has been taken.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.checksum import checksum
from feedline.core.errors import FeedlineError
from feedline.core.rows import Items, Rows, joined, taken
from feedline.execution.block_bytes import size_of
from feedline.execution.readers import Cursor, replay_error
from feedline.order.keys import Words, derive
from feedline.order.permutation import random_order
from feedline.pipeline.request import Answer, Block, Pull
from feedline.planning.stream.budget import BlockTask, Budget
from feedline.planning.stream.file_order import FileOrder
from feedline.planning.workers import Affinity
from feedline.stages.bad_samples import StandIn
from feedline.stages.flow import Flow, PassId, Saved, unpacked

_SUSPICIOUS_ROUNDS = 1000
_FEW = 16  # To draw fewer samples at a time, it is cheaper to have them in a list.
_BEYOND = 2**31 - 1  # No row of a request.

log = logging.getLogger("feedline")


@dataclass(eq=False)
class _File:
    """An open file, as the round began."""

    number: int
    cursor: Cursor = field(default_factory=Cursor)
    affinity: Affinity = field(default_factory=Affinity)
    tasks: deque[BlockTask] = field(default_factory=deque)  # This round's, and the next one.
    blocks: deque[Block] = field(default_factory=deque)  # What is left of the first task's.

    def block(self) -> Block:
        self.blocks = self.blocks or deque(_split(self.tasks[0].answer().value))
        return self.blocks[0]

    def move_on(self) -> bool:
        """Let go of this round's block, and say whether it was the last."""
        block = self.blocks.popleft()
        self.cursor = Cursor(self.cursor.blocks + 1, block.checksum, block.mark)
        if not self.blocks:
            self.tasks.popleft()
        return block.is_last


class Lane(Flow):
    """The samples of a lane's files."""

    def __init__(
        self, file_order: FileOrder, budget: Budget, lane: int, pass_id: PassId, saved: Saved | None
    ) -> None:
        self._file_order, self._budget, self._lane = file_order, budget, lane
        self._policy, self._traces = file_order.survey.policy, file_order.traces
        self._is_batched = file_order.survey.pipeline.batch is not None
        self.renew(pass_id, saved)

    def renew(self, pass_id: PassId, saved: Saved | None = None) -> None:
        self._pass_id = pass_id
        (self._dealt, self._round, self._taken, self._proof), rest = unpacked(saved, 4)
        (cursors,) = [()] if rest is None else rest
        self._unopened = self._file_order.deal(self._lane, pass_id, self._dealt)
        checked = (unpacked(cursor, len(cursor))[0] for cursor in cursors)
        self._open = [
            self._ask(_File(number, Cursor(blocks, crc, tuple(mark))))
            for number, blocks, crc, *mark in checked
        ]
        self._opened_early: deque[_File] = deque()
        self._in_round: list[_File] = []
        self._columns: nested.Columns = []  # The round's samples,
        self._order: Sequence[int] = ()  # and the order in which they are given.
        self._empty_rounds, self._are_views = 0, False
        self._top_up()

    def draw(self, count: int) -> Items:
        drawn: Items = []
        are_few = count < _FEW
        while len(drawn) < count and self._open:
            if not self._in_round:
                self._start_round(are_few)
            drawn += self._from_round(count - len(drawn))
            if self._taken >= len(self._order):
                self._end_round()
        return list(drawn) if are_few else drawn

    def save(self) -> Saved:
        return (self._dealt, self._round, self._taken, self._proof, self._cursors)

    def _from_round(self, count: int) -> Items:
        rows = self._order[self._taken : self._taken + count]
        self._taken += len(rows)
        if not isinstance(columns := self._columns, list):
            return Rows((taken(columns, rows), len(rows)))
        samples = [columns[row] for row in rows]
        # A view would keep its whole block, while the trainer keeps it or a batch is being filled.
        if self._are_views and (self._budget.is_tight or not self._is_batched):
            return list(map(nested.detached, samples))
        return samples

    def _start_round(self, is_listed: bool) -> None:
        files = self._budget.workers.wait(self._arrived)
        blocks = [file.block() for file in files]
        # A cursor vouches for what lies before the round, and this for the round itself.
        proof = checksum([(block.checksum, block.size) for block in blocks])
        if self._taken and proof != self._proof:
            raise replay_error(" or ".join(self._file_order.name(file.number) for file in files))
        key = derive(self._file_order.key, self._pass_id.pass_number, 2, self._lane, self._round)
        # Large blocks are not copied, but viewed by their samples.
        are_large = any(size_of(b.columns) > 2 * self._file_order.request_bytes for b in blocks)
        if is_listed or are_large or self._traces or any(block.faults for block in blocks):
            self._columns = self._listed(files, blocks, key)
            size = len(self._columns)
        else:
            self._columns = joined([(block.columns, block.size) for block in blocks])
            size = sum(block.size for block in blocks)
        self._empty_rounds = 0 if size else self._empty_rounds + 1
        if self._empty_rounds == _SUSPICIOUS_ROUNDS:
            log.warning(
                "A stream has read many records without giving a sample. "
                "Check its filter and flat_map."
            )
        self._order = random_order(size, key) if self._file_order.is_shuffled else range(size)
        self._are_views = not self._traces and any(_gives_views(b.columns) for b in blocks)
        self._in_round, self._proof = files, proof

    def _listed(self, files: list[_File], blocks: list[Block], key: Words) -> list[Any]:
        """The round's samples, with stand-ins for the bad ones."""
        listed = [nested.rows(block.columns, block.size) for block in blocks]
        if self._traces:
            requests = [file.tasks[0].request for file in files]
            listed = list(map(self._file_order.traced, listed, requests, blocks))
        good = list(itertools.chain.from_iterable(listed))
        faults = [(number, fault) for number, block in enumerate(blocks) for fault in block.faults]
        if self._policy.tolerant:
            lacking = [fault for _, fault in faults if fault.gap is None or not good]
            self._policy.report(lacking, "Left out")
            faults = [(n, fault) for n, fault in faults if fault.gap is not None and good]
        for count, (number, fault) in reversed(list(enumerate(faults))):
            other = good[derive(key, count).item() % len(good)] if good else None
            listed[number].insert(fault.gap or 0, StandIn(nested.detached(other), fault))
        return [sample for samples in listed for sample in samples] if faults else good

    def _end_round(self) -> None:
        for file in self._in_round:
            if file.move_on():
                self._open.remove(file)
        self._file_order.blocks_taken += len(self._in_round)
        self._in_round, self._columns = [], []
        self._round, self._taken, self._proof = self._round + 1, 0, 0
        self._top_up()

    def _top_up(self) -> None:
        self._open_early(room := self._file_order.open_files - len(self._open))
        for _ in range(min(room, len(self._opened_early))):
            self._open.append(self._opened_early.popleft())
            self._dealt += 1
        self._cursors = tuple((f.number, *f.cursor[:2], *f.cursor.mark) for f in self._open)
        self._budget.need(file.tasks[0] for file in self._open)

    def _arrived(self) -> list[_File] | None:
        """The files of the next round, once they have answered. Wants the blocks after those."""
        arrived, ending = [], 0
        for file in self._open:
            if (outcome := (task := file.tasks[0]).outcome) is None:
                continue
            if isinstance(outcome, FeedlineError) and task.can_split:
                # A block at a time, so that the error comes at its own step.
                self._file_order.blocks_taken = 0
                file.tasks.clear()
                self._budget.need(self._ask(file).tasks)
                continue
            arrived.append(file)
            if isinstance(outcome, Answer) and outcome.value.is_last:
                ending += 1
            elif isinstance(outcome, Answer) and len(file.tasks) == 1:
                last, left = outcome.value, len(file.blocks) or len(outcome.value.cuts) + 1
                self._ask(file, Cursor(file.cursor.blocks + left, last.checksum, last.mark))
        self._open_early(ending)
        self._budget.advance([file.tasks[0] for file in self._open])
        is_enough = len(arrived) == len(self._open) or (arrived and not self._file_order.is_ordered)
        return arrived if is_enough else None

    def _open_early(self, count: int) -> None:
        for number in itertools.islice(self._unopened, max(0, count - len(self._opened_early))):
            self._opened_early.append(self._ask(_File(number)))

    def _ask(self, file: _File, later: Cursor | None = None) -> _File:
        cursor, workers = later or file.cursor, self._budget.workers.count()
        request = self._file_order.request(file.number, self._lane, self._pass_id, cursor, workers)
        can_split = isinstance(request, Pull) and request.most_blocks > 1
        task = BlockTask(request, file.affinity, can_split, kind=self._file_order)
        file.tasks.append(self._budget.want(task))
        return file


def _split(whole: Block) -> Iterator[Block]:
    """The blocks in an answer. Their rows are still counted from the start of the request."""
    origins, first, start = np.frombuffer(whole.origins, np.int32), 0, 0
    for end, crc, mark in [*whole.cuts, (_BEYOND, whole.checksum, whole.mark)]:
        stop = int(origins.searchsorted(end))
        faults = [
            fault if fault.gap is None else fault._replace(gap=fault.gap - start)
            for fault in whole.faults
            if first <= fault.row < end
        ]
        columns, own = nested.sliced(whole.columns, slice(start, stop)), origins[start:stop]
        is_last = whole.is_last and end == _BEYOND
        yield Block(columns, stop - start, faults, crc, is_last, mark, own.tobytes())
        first, start = end, stop


def _gives_views(columns: nested.Columns) -> bool:
    if isinstance(columns, dict | tuple):
        return any(map(_gives_views, columns.values() if isinstance(columns, dict) else columns))
    return isinstance(columns, np.ndarray) and columns.ndim > 1
