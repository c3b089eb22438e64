"""The calling thread as the only worker."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from feedline.core import timing
from feedline.core.errors import FeedlineError
from feedline.execution.executor import Executor
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Answer
from feedline.planning.tally import Tally
from feedline.planning.workers import Task, Workers

T = TypeVar("T")


class Here(Workers):
    """A task runs only while someone waits, and never once its planner has let go of it."""

    are_elsewhere = False

    def __init__(self, pipeline: Pipeline, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._executor = Executor(pipeline)
        self._waiting: deque[weakref.ref[Task]] = deque()

    def count(self) -> int:
        return 1

    def window(self) -> int:
        return 1

    def submit(self, task: Task) -> Task:
        self._waiting.append(weakref.ref(task))
        return self._tally.follow(task)

    def wait(self, poll: Callable[[], T | None]) -> T:
        while (result := poll()) is None:
            if task := self._waiting.popleft()():
                self._run(task)
        return result

    def _run(self, task: Task) -> None:
        began = time.perf_counter()
        try:
            with self._tally.waiting, timing.Recording() as spans:
                value = self._executor.begin(task.request)(np.empty)
        except FeedlineError as error:
            task.outcome = error
        else:
            task.outcome = Answer(value, time.perf_counter() - began, 0, spans)
            self._tally.count(task.request, task.outcome, "the calling thread")

    def clear(self) -> None:
        self._waiting.clear()

    def close(self) -> None:
        self._executor.close()
