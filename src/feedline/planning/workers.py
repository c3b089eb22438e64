"""What planners need of whoever runs their requests."""

import abc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Answer, Request

T = TypeVar("T")


class Affinity:
    """Requests that share one stay with one worker while it lasts, since it has their file open."""


@dataclass(eq=False)
class Task:
    """A request that has been submitted, and in time its outcome."""

    request: Request
    affinity: Affinity | None = None
    can_split: bool = False  # If so, it fails when its worker is lost, and is asked for in pieces.
    # Tasks with one home go to one worker, which as far as can be has no other. They wait for it
    # however slow it is, and move only if it is lost, since what it holds may be beyond replay.
    home: int | None = None
    outcome: Answer | FeedlineError | None = None  # Another thread may set it at any moment.

    def answer(self) -> Answer:
        if isinstance(self.outcome, FeedlineError):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


class Workers(abc.ABC):
    """Runs requests: the calling thread, or a pool of processes."""

    are_elsewhere = True  # Whether a request costs a round trip.

    @abc.abstractmethod
    def count(self) -> int:
        """How many there are, or are starting. It is known once one has answered."""

    @abc.abstractmethod
    def window(self) -> int:
        """How many requests, answered or not, are worth having out."""

    @abc.abstractmethod
    def submit(self, task: Task) -> Task:
        """Returns the task, and never blocks."""

    @abc.abstractmethod
    def wait(self, poll: Callable[[], T | None]) -> T:
        """Call `poll`, which may submit more, after each answer until it has a result."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Give up all tasks so far."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def awaited(self, task: Task) -> Answer:
        self.wait(lambda: task.outcome)
        return task.answer()

    def run(self, requests: Iterable[Request]) -> Iterator[Any]:
        """The answers' values in order, working ahead."""
        upcoming = iter(requests)
        tasks: deque[Task] = deque()

        def can_go_on() -> bool | None:
            while len(tasks) < self.window() and (request := next(upcoming, None)):
                tasks.append(self.submit(Task(request)))
            return not tasks or tasks[0].outcome is not None or None

        while self.wait(can_go_on) and tasks:
            yield tasks.popleft().answer().value
