"""A window for a job that shares its workers.

Jobs differ in batch size, ranks and pace, so each asks for fixed blocks of positions, which are
the same requests for all of them, and picks its own rows out of those.
"""

from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.pipeline.gathering import batch_here
from feedline.pipeline.indexed.window import ASKED, PASS, Errand, Window
from feedline.pipeline.request import Answer, Block, Fault, fault_error
from feedline.pipeline.workers import Task

BLOCK_SIZE = 16  # Small enough that a rank's slice of a step wastes little at its ends.

_DEPTH = 2  # Blocks fall on workers by chance, so it takes longer queues to keep them all busy.


class SharedWindow(Window):
    def _has_room(self) -> bool:
        count = len(self._out)
        return count < 2 or count * len(self._out[-1].blocks) < _DEPTH * self._workers.window()

    def _submit(self, errand: Errand) -> Errand:
        order = self._survey.orders[()]
        errand.blocks = {}
        for pass_number, number, _ in _addresses(errand):
            if (pass_number, number) not in errand.blocks:
                stop = min((number + 1) * BLOCK_SIZE, order.length or 2**63)
                positions = np.arange(number * BLOCK_SIZE, stop, dtype=np.uint64)
                located = order.locate(positions, np.full_like(positions, pass_number))
                # Tolerant, since a bad sample may lie in a row that this job does not want.
                request = self._survey.read(*located, tolerant=True)
                errand.blocks[pass_number, number] = self._workers.submit(request)
        errand.task = Task(request)  # No worker sees it: `_has_answer` settles it.
        return errand

    def _has_answer(self, errand: Errand) -> bool:
        if errand.task.outcome is None and all(task.outcome for task in errand.blocks.values()):
            try:
                errand.task.outcome = self._picked(errand)
            except FeedlineError as error:
                errand.task.outcome = error
        return errand.task.outcome is not None

    def _batch(self, errand: Errand, block: Block) -> Any:
        step = self._step(errand)
        assert step is not None
        return batch_here(self._survey.pipeline, block.columns, self._survey.seed, step)

    def _picked(self, errand: Errand) -> Answer:
        answers = {name: task.answer() for name, task in errand.blocks.items()}
        rows = {name: _rows(answer.value) for name, answer in answers.items()}
        picked, faults, seen = [], [], set()
        for row, address in enumerate(_addresses(errand)):
            sample, fault = rows[address[:2]][address[2]]
            if fault and not self._policy.tolerant:
                raise fault_error(fault)
            faults += [fault._replace(row=row)] if fault else []
            picked.append(nested.detached(sample) if address in seen else sample)
            seen.add(address)
        seconds, size = (
            sum(column) for column in zip(*(a[1:3] for a in answers.values()), strict=True)
        )
        return Answer(Block(picked, len(picked), faults), seconds, size)


def _addresses(errand: Errand) -> list[tuple[int, int, int]]:
    """For each row: its pass, its block, and its place in that."""
    passes, positions = errand.spots[PASS].tolist(), errand.spots[ASKED].tolist()
    return [(n, *divmod(place, BLOCK_SIZE)) for n, place in zip(passes, positions, strict=True)]


def _rows(block: Block) -> list[tuple[Any, Fault | None]]:
    rows: list[tuple[Any, Fault | None]]
    rows = [(sample, None) for sample in nested.rows(block.columns, block.size, own=True)]
    for fault in block.faults:
        rows.insert(fault.row, (None, fault))
    return rows
