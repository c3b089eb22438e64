"""Bounds the bytes of the blocks that a rank holds.

The order needs one round of each lane. Any later block is asked for only while it fits too, so the
bound decides when a block comes, and never what it holds.
"""

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from feedline.core.errors import FeedlineError
from feedline.core.settings import size_text
from feedline.execution.block_bytes import SETTING, size_of, stream_memory
from feedline.pipeline.request import Answer
from feedline.planning.workers import Task, Workers

_UNKNOWN_AT_ONCE = 8  # Blocks that are asked for before the size of any is known.


@dataclass(eq=False)
class BlockTask(Task):
    """It counts for as long as a lane refers to it."""

    kind: Hashable = None  # Blocks of one kind are expected to be alike in size.
    is_needed: bool = False
    is_submitted: bool = False
    size: int | None = None


class Budget:
    """Submits the lanes' tasks as there is room, first those that a round needs."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self._limit = workers, stream_memory()
        self._needed: deque[weakref.ref[BlockTask]] = deque()
        self._ahead: deque[weakref.ref[BlockTask]] = deque()
        self._submitted: list[weakref.ref[BlockTask]] = []
        self._largest: dict[Hashable, int] = {}
        self._held = 0  # It only grows until it is counted again, which small blocks seldom need.
        self._count_at = 0

    @property
    def is_tight(self) -> bool:
        """Whether some task waits for room."""
        return bool(self._ahead or self._needed)

    def want(self, task: BlockTask) -> BlockTask:
        self._ahead.append(weakref.ref(task))
        return task

    def need(self, tasks: Iterable[BlockTask]) -> None:
        for task in tasks:
            task.is_needed = True
            self._needed.append(weakref.ref(task))
        self._submit_from(self._needed)

    def advance(self, awaited: Sequence[BlockTask]) -> None:
        """Submit what fits. A round that does not fit comes a block at a time, to be measured."""
        self._held += sum(self._size(task) for task in awaited if _has_come(task) and not task.size)
        if self._submit_from(self._needed):
            self._submit_from(self._ahead)
        if self._held > self._limit:
            self._count()
        missing = [task for task in awaited if task.outcome is None]
        if missing and not any(task.is_submitted for task in missing):
            self._submit(missing[0])

    def _submit_from(self, waiting: deque[weakref.ref[BlockTask]]) -> bool:
        while waiting:
            if (task := waiting[0]()) and not task.is_submitted:
                if not self._fits(task) or len(self._submitted) > self._count_at:
                    self._count()
                if not self._fits(task):
                    return False
                self._submit(task)
            waiting.popleft()
        return True

    def _fits(self, task: BlockTask) -> bool:
        return self._held + self._size(task) <= self._limit

    def _submit(self, task: BlockTask) -> None:
        task.is_submitted, self._held = True, self._held + self._size(task)
        self._submitted.append(weakref.ref(task))
        self.workers.submit(task)

    def _size(self, task: BlockTask) -> int:
        """Its answer's, or else what to expect."""
        if task.size is None and isinstance(answer := task.outcome, Answer):
            task.size = max(answer.size, size_of(answer.value.columns), 1)
            self._largest[task.kind] = max(task.size, self._largest.get(task.kind, 0))
        return task.size or self._largest.get(task.kind, self._limit // _UNKNOWN_AT_ONCE)

    def _count(self) -> None:
        tasks = [task for reference in self._submitted if (task := reference())]
        self._submitted, self._count_at = [*map(weakref.ref, tasks)], 2 * len(tasks) + 64
        needed = [self._size(task) for task in tasks if task.is_needed and _has_come(task)]
        self._held = sum(map(self._size, tasks))
        if sum(needed) > self._limit:
            raise FeedlineError(
                f"This stream's order needs a block from each open file of each lane, and "
                f"{len(needed)} of those take {size_text(sum(needed))}, more than the "
                f"{size_text(self._limit)} that it may hold. Lower block_size, open_files or lanes "
                f"in stream=fl.Streaming(...), which changes the order; or raise {SETTING}."
            )


def _has_come(task: Task) -> bool:
    return isinstance(task.outcome, Answer)
