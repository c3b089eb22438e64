"""Decides which worker runs which request, and puts answers back in order.

It does no I/O and reads no clock, so any schedule of faults can be played in memory. Requests get
consecutive tickets. Since an answer depends on its request alone, one that is lost or late is
simply asked of another worker, and the first answer is kept.
"""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

W = TypeVar("W", bound=Hashable)
R = TypeVar("R")
A = TypeVar("A")

DEPTH = 2  # Requests at one worker: one that runs, and one to start on without a round trip.
WINDOW_PER_WORKER = 3
MAX_CRASHES = 4

_MIN_LATE_SECONDS = 5.0
_FIRST_LATE_SECONDS = 30.0  # Until an answer has shown how long one takes.
_LATE_FACTOR = 5
_MEMORY = 0.9  # How much of a peak in size or time is remembered after the next answer.


@dataclass
class _Task(Generic[W, R, A]):
    request: R
    attempts: list[W] = field(default_factory=list)
    sent_at: float = 0.0
    answer: A | None = None
    crashes: int = 0
    joins_at_first_crash: int = 0


@dataclass
class _Worker:
    join_number: int
    tickets: list[int]
    is_silent: bool = False


class Scheduler(Generic[W, R, A]):
    def __init__(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self._workers: dict[W, _Worker] = {}
        self._by_load: list[dict[W, None]] = [{} for _ in range(DEPTH + 1)]
        self._tasks: dict[int, _Task[W, R, A]] = {}
        self._unassigned: list[int] = []  # A heap, since the oldest is needed first.
        self._head = self._tail = self._joins = 0
        self._peak_size: float | None = None
        self._peak_seconds: float | None = None

    @property
    def workers(self) -> int:
        return len(self._workers)

    @property
    def oldest(self) -> R | None:
        """The request whose answer is to be taken next."""
        return self._tasks[self._head].request if self._tasks else None

    def has_room(self) -> bool:
        if self._peak_size is None:
            return len(self._tasks) < max(1, self.workers)
        fit = self._window_bytes // max(1, self._peak_size)
        return len(self._tasks) < max(1, min(WINDOW_PER_WORKER * self.workers, fit))

    def submit(self, request: R) -> None:
        self._tasks[self._tail] = _Task(request)
        heapq.heappush(self._unassigned, self._tail)
        self._tail += 1

    def take(self) -> A | None:
        """The next answer in order, if it has come."""
        if not self._tasks or self._tasks[self._head].answer is None:
            return None
        self._head += 1
        return self._tasks.pop(self._head - 1).answer

    def clear(self) -> None:
        """Forget all requests. Workers stay busy until they answer; those answers are dropped."""
        self._tasks.clear()
        self._unassigned.clear()
        self._head = self._tail
        self._peak_size = self._peak_seconds = None

    def joined(self, worker: W) -> None:
        self._joins += 1
        self._workers[worker] = _Worker(self._joins, [])
        self._by_load[0][worker] = None

    def set_silent(self, worker: W, is_silent: bool) -> None:
        """A silent worker gets no more work, and its attempts no longer count."""
        if (state := self._workers.get(worker)) and state.is_silent != is_silent:
            state.is_silent = is_silent
            if is_silent:
                del self._by_load[len(state.tickets)][worker]
            else:
                self._by_load[len(state.tickets)][worker] = None

    def answered(self, worker: W, ticket: int, answer: A, size: int, seconds: float) -> None:
        self.set_silent(worker, False)
        tickets = self._workers[worker].tickets
        del self._by_load[len(tickets)][worker]
        tickets.remove(ticket)
        self._by_load[len(tickets)][worker] = None
        if (task := self._tasks.get(ticket)) and task.answer is None:
            task.answer = answer
            self._peak_size = max(size, (self._peak_size or 0) * _MEMORY)
            self._peak_seconds = max(seconds, (self._peak_seconds or 0) * _MEMORY)

    def lost(self, worker: W) -> tuple[int, R] | None:
        """Reissue a worker's requests. Returns one that keeps crashing workers, to be `settle`d."""
        self.set_silent(worker, True)
        state = self._workers.pop(worker)
        culprit = None
        for ticket in state.tickets:
            if (task := self._tasks.get(ticket)) is None or task.answer is not None:
                continue
            task.attempts.remove(worker)
            if not task.attempts:
                heapq.heappush(self._unassigned, ticket)
            if ticket == state.tickets[0] and self._blame(task, state) >= MAX_CRASHES:
                culprit = (ticket, task.request)
        return culprit

    def settle(self, ticket: int, answer: A) -> None:
        self._tasks[ticket].answer = answer

    def assign(self, now: float) -> list[tuple[W, int, R]]:
        """What to send to whom. Call it after every event, and now and then besides."""
        orders = []
        if self._head_is_late(now) and self._by_load[0]:
            orders.append(self._start(self._head, self._by_load[0], now))
        while self._unassigned and (least_busy := next(filter(None, self._by_load[:DEPTH]), None)):
            ticket = heapq.heappop(self._unassigned)
            if ticket in self._tasks and self._tasks[ticket].answer is None:
                orders.append(self._start(ticket, least_busy, now))
        return orders

    def _start(self, ticket: int, candidates: dict[W, None], now: float) -> tuple[W, int, R]:
        worker, task = next(iter(candidates)), self._tasks[ticket]
        tickets = self._workers[worker].tickets
        del candidates[worker]
        tickets.append(ticket)
        self._by_load[len(tickets)][worker] = None
        task.attempts.append(worker)
        task.sent_at = now
        return worker, ticket, task.request

    def _head_is_late(self, now: float) -> bool:
        task = self._tasks.get(self._head)
        if task is None or task.answer is not None or not task.attempts:
            return False
        if (live := sum(not self._workers[w].is_silent for w in task.attempts)) != 1:
            return live == 0
        if self._peak_seconds is None:
            return now - task.sent_at > _FIRST_LATE_SECONDS
        return now - task.sent_at > max(_MIN_LATE_SECONDS, _LATE_FACTOR * self._peak_seconds)

    def _blame(self, task: _Task[W, R, A], worker: _Worker) -> int:
        # When a host is lost, a request may visit each of its processes before their ends are
        # noticed. So after the first crash only workers that have joined since then count.
        if not task.crashes:
            task.crashes, task.joins_at_first_crash = 1, self._joins
        elif worker.join_number > task.joins_at_first_crash:
            task.crashes += 1
        return task.crashes
