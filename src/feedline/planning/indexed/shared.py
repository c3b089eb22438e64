"""The prefetcher of a job that shares its workers.

Jobs differ in batch size, ranks and pace, so each asks for fixed blocks of positions, which are
the same requests for all of them, and picks its own rows out of those.
"""

from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.execution.executor import batch_here
from feedline.pipeline.request import Answer, Block
from feedline.planning.indexed.prefetcher import ASKED, PASS, Planned, Prefetcher
from feedline.planning.workers import Task
from feedline.stages.bad_samples import Fault, fault_error

BLOCK_SIZE = 16  # Small enough that a rank's slice of a step wastes little at its ends.

_DEPTH = 2  # Blocks fall on workers by chance, so it takes longer queues to keep them all busy.


class SharedPrefetcher(Prefetcher):
    """Asks for the fixed blocks that hold a chunk's rows, and assembles batches in the trainer."""

    def _window(self) -> int:
        blocks = max(1, len(self._queue[-1].tasks)) if self._queue else 1
        return max(2, -(-_DEPTH * self._workers.window() // blocks))

    def _submit(self, planned: Planned) -> None:
        order = self._survey.orders[()]
        planned.tasks = {}
        for pass_number, number, _ in _addresses(planned):
            if (pass_number, number) not in planned.tasks:
                stop = min((number + 1) * BLOCK_SIZE, order.length or 2**63)
                positions = np.arange(number * BLOCK_SIZE, stop, dtype=np.uint64)
                located = order.locate(positions, np.full_like(positions, pass_number))
                # Tolerant, since a bad sample may lie in a row that this job does not want.
                chunk = self._survey.chunk(*located, tolerant=True)
                planned.tasks[pass_number, number] = self._workers.submit(Task(chunk))

    def _answer(self, planned: Planned) -> Answer | FeedlineError | None:
        if not all(task.outcome for task in planned.tasks.values()):
            return None
        try:
            return self._picked(planned)
        except FeedlineError as error:
            return error

    def _picked(self, planned: Planned) -> Answer:
        """What a worker would have answered for this job's own rows."""
        answers = {name: task.answer() for name, task in planned.tasks.items()}
        rows = {name: _rows(answer.value) for name, answer in answers.items()}
        picked, faults, seen = [], [], set()
        for row, address in enumerate(_addresses(planned)):
            sample, fault = rows[address[:2]][address[2]]
            if fault and not self._policy.tolerant:
                raise fault_error(fault)
            if fault:
                faults.append(fault._replace(row=row))
            else:
                picked.append(nested.detached(sample) if address in seen else sample)
            seen.add(address)
        for step in self._steps(planned):
            survey = self._survey
            picked = [None if faults else batch_here(survey.pipeline, picked, survey.seed, step)]
        seconds, size = (
            sum(column) for column in zip(*(a[1:3] for a in answers.values()), strict=True)
        )
        return Answer(Block(picked, len(picked), faults), seconds, size)


def _addresses(planned: Planned) -> list[tuple[int, int, int]]:
    """For each row: its pass, its block, and its place in that."""
    passes, positions = planned.spots[PASS].tolist(), planned.spots[ASKED].tolist()
    return [(n, *divmod(place, BLOCK_SIZE)) for n, place in zip(passes, positions, strict=True)]


def _rows(block: Block) -> list[tuple[Any, Fault | None]]:
    rows: list[tuple[Any, Fault | None]]
    rows = [(sample, None) for sample in nested.rows(block.columns, block.size, own=True)]
    for fault in block.faults:
        rows.insert(fault.row, (None, fault))
    return rows
