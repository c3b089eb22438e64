"""What a loader's workers have done so far."""

import time
import weakref
from collections import Counter
from typing import Any, NamedTuple

from feedline.core.timing import Kind
from feedline.pipeline.request import Answer, Chunk, Request
from feedline.planning.workers import Task


class Traced(NamedTuple):
    """One span of a worker's time, for a trace."""

    track: str
    name: str
    start: float
    stop: float


class Stopwatch:
    """Runs inside its `with` blocks."""

    # One value, so that another thread reads both halves as they were together.
    _state: tuple[float, float | None] = (0.0, None)  # The blocks that are over; this one's start.

    def seconds(self) -> float:
        before, start = self._state
        return before if start is None else before + time.monotonic() - start

    def __enter__(self) -> None:
        self._state = (self._state[0], time.monotonic())

    def __exit__(self, *exception: object) -> None:
        self._state = (self.seconds(), None)


class Tally:
    """Counts answers, bytes and time, for a loader's statistics."""

    def __init__(self) -> None:
        self.trace: list[Traced] | None = None  # Given a list, it notes every span there.
        self._stages: dict[tuple[Kind, str], float] = {}
        self._traced_until: dict[str, float] = {}
        self._tasks: set[weakref.ref[Task]] = set()
        self.workers = self.lost = self._answers = self._size = 0
        self._computed, self._began = 0.0, time.monotonic()
        self.waiting = Stopwatch()

    def follow(self, task: Task) -> Task:
        # Not a WeakSet, whose callback is written in Python: Ctrl-C inside it would be lost.
        self._tasks.add(weakref.ref(task, self._tasks.discard))
        return task

    def count(self, request: Request | None, answer: Answer, worker: str) -> None:
        """An answer that has just come. One with several batches counts as so many."""
        self._answers += answer.value.size if isinstance(request, Chunk) and request.steps else 1
        self._size += answer.size
        self._computed += answer.seconds
        for kind, name, _, seconds in answer.spans:
            self._stages[kind, name] = self._stages.get((kind, name), 0.0) + seconds
        if self.trace is None:
            return
        # Hosts' clocks differ, so requests are drawn as ending when their answers came, but not
        # over those before, whose answers may have been slower to travel.
        began = max(time.perf_counter() - answer.seconds, self._traced_until.get(worker, 0.0))
        self.trace += (
            Traced(worker, name, began + start, began + start + seconds)
            for _, name, start, seconds in answer.spans
        )
        self._traced_until[worker] = began + answer.seconds

    def used(self) -> tuple[float, int, Counter[tuple[Kind, str]]]:
        """Seconds, bytes and stages, less what is ready: that is the work of steps to come."""
        computed, size, stages = self._computed, self._size, Counter(self._stages.copy())
        for task in self._live_tasks():
            if isinstance(answer := task.outcome, Answer):
                computed, size = computed - answer.seconds, size - answer.size
                for kind, name, _, seconds in answer.spans:
                    stages[kind, name] -= seconds  # type: ignore[assignment]
        return computed, size, stages

    def queues(self) -> dict[str, int]:
        """In batches or blocks. Planners let go of a task when they have used it."""
        counts = {"requested": 0, "ready": 0}
        for task in self._live_tasks():
            steps = task.request.steps if isinstance(task.request, Chunk) else ()
            counts["requested" if task.outcome is None else "ready"] += len(steps) or 1
        return counts

    def totals(self) -> dict[str, Any]:
        return {
            "answers": self._answers,
            "size": self._size,
            "lost": self.lost,
            "seconds": time.monotonic() - self._began,
            "waited": self.waiting.seconds(),
            "computed": self._computed,
        }

    def _live_tasks(self) -> list[Task]:
        return [task for reference in self._tasks.copy() if (task := reference())]
