"""Decides which worker runs which task.

It does no I/O and reads no clock, so any schedule of faults can be played in memory. Tasks get
consecutive tickets. Since an answer depends on its request alone, one that is lost or late is
simply asked of another worker, and the first answer is kept.
"""

import heapq
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Answer, Request
from feedline.pipeline.workers import Affinity, Task

W = TypeVar("W", bound=Hashable)

DEPTH = 2  # Requests at one worker: one that runs, and one to start on without a round trip.
WINDOW_PER_WORKER = 3
MAX_CRASHES = 4

_MIN_LATE_SECONDS = 5.0
_FIRST_LATE_SECONDS = 30.0  # Until an answer has shown how long one takes.
_LATE_FACTOR = 5
_MEMORY = 0.9  # How much of a peak in size or time is remembered after the next answer.


@dataclass
class _Pending(Generic[W]):
    task: Task
    attempts: list[W] = field(default_factory=list)
    sent_at: float = 0.0
    crashes: int = 0
    joins_at_first_crash: int = 0


@dataclass
class _Worker:
    join_number: int
    tickets: list[int] = field(default_factory=list)
    is_silent: bool = False
    # The files that it has open, oldest first, for as long as a planner wants more of them.
    affinities: weakref.WeakKeyDictionary[Affinity, None] = field(
        default_factory=weakref.WeakKeyDictionary
    )


class Scheduler(Generic[W]):
    def __init__(self, window_bytes: int) -> None:
        self._window_bytes = window_bytes
        self._workers: dict[W, _Worker] = {}
        self._by_load: list[dict[W, None]] = [{} for _ in range(DEPTH + 1)]
        self._pending: OrderedDict[int, _Pending[W]] = OrderedDict()  # Not yet answered.
        self._unassigned: list[int] = []  # A heap, since the oldest is needed first.
        self._homebound: list[int] = []  # Tickets that wait for no free worker, but for their own.
        self._homes: weakref.WeakKeyDictionary[Affinity, W] = weakref.WeakKeyDictionary()
        self._tickets = self._joins = 0
        self._peak_size: float | None = None
        self._peak_seconds: float | None = None

    @property
    def workers(self) -> int:
        return len(self._workers)

    @property
    def oldest(self) -> Request | None:
        """The request that has waited longest for its answer."""
        return next((pending.task.request for pending in self._pending.values()), None)

    def window(self) -> int:
        if self._peak_size is None:
            return max(1, self.workers)
        fit = int(self._window_bytes // max(1, self._peak_size))
        return max(1, min(WINDOW_PER_WORKER * self.workers, fit))

    def submit(self, task: Task) -> None:
        self._pending[self._tickets] = _Pending(task)
        if task.affinity and task.affinity in self._homes:
            self._homebound.append(self._tickets)
        else:
            heapq.heappush(self._unassigned, self._tickets)
        self._tickets += 1

    def clear(self) -> None:
        """Forget all tasks. Workers stay busy until they answer; those answers are dropped."""
        self._pending.clear()
        self._unassigned.clear()
        self._homebound.clear()
        self._peak_size = self._peak_seconds = None

    def joined(self, worker: W) -> None:
        self._joins += 1
        self._workers[worker] = new = _Worker(self._joins)
        self._file(worker)
        # A file can be read for hours, so a newcomer takes its share: those least costly to reread.
        while self._homes:
            most = max((list(state.affinities) for state in self._workers.values()), key=len)
            if len(most) <= len(new.affinities) + 1:
                break
            self._settle_in(most[-1], worker)

    def set_silent(self, worker: W, is_silent: bool) -> None:
        """A silent worker gets no more work, and its attempts no longer count."""
        if (state := self._workers.get(worker)) and state.is_silent != is_silent:
            state.is_silent = is_silent
            self._file(worker)

    def answered(self, worker: W, ticket: int, outcome: Answer | FeedlineError) -> None:
        state = self._workers[worker]
        state.is_silent = False
        state.tickets.remove(ticket)
        self._file(worker)
        if ticket not in self._pending:
            return
        if (pending := self._pending[ticket]).task.affinity and len(pending.attempts) > 1:
            self._settle_in(pending.task.affinity, worker)
        if isinstance(outcome, Answer):
            self._peak_size = max(outcome.size, (self._peak_size or 0) * _MEMORY)
            self._peak_seconds = max(outcome.seconds, (self._peak_seconds or 0) * _MEMORY)
        self.settle(ticket, outcome)

    def lost(self, worker: W) -> tuple[int, Request] | None:
        """Reissue a worker's tasks. Returns one that keeps crashing workers, to be `settle`d."""
        self.set_silent(worker, True)
        state = self._workers.pop(worker)
        for affinity in list(state.affinities):
            del self._homes[affinity]
        culprit = None
        for ticket in state.tickets:
            if (pending := self._pending.get(ticket)) is None:
                continue
            pending.attempts.remove(worker)
            if not pending.attempts:
                heapq.heappush(self._unassigned, ticket)
            if ticket == state.tickets[0] and self._blame(pending, state) >= MAX_CRASHES:
                culprit = (ticket, pending.task.request)
        return culprit

    def settle(self, ticket: int, outcome: Answer | FeedlineError) -> None:
        self._pending.pop(ticket).task.outcome = outcome

    def assign(self, now: float) -> list[tuple[W, int, Request]]:
        """What to send to whom. Call it after every event, and now and then besides."""
        orders = []
        if self._by_load[0] and (late := self._late_ticket(now)) is not None:
            orders.append(self._start(late, next(iter(self._by_load[0])), now))
        for ticket in self._homebound:
            home = self._homes.get(self._pending[ticket].task.affinity)  # type: ignore[arg-type]
            if home is None or self._workers[home].is_silent:
                heapq.heappush(self._unassigned, ticket)
            else:
                orders.append(self._start(ticket, home, now))
        self._homebound.clear()
        while self._unassigned and (least_busy := next(filter(None, self._by_load[:DEPTH]), None)):
            if pending := self._pending.get(ticket := heapq.heappop(self._unassigned)):
                worker = next(iter(least_busy))
                if affinity := pending.task.affinity:
                    with_room = (w for workers in self._by_load[:DEPTH] for w in workers)
                    worker = min(with_room, key=lambda w: len(self._workers[w].affinities))
                    self._settle_in(affinity, worker)
                orders.append(self._start(ticket, worker, now))
        return orders

    def _start(self, ticket: int, worker: W, now: float) -> tuple[W, int, Request]:
        pending = self._pending[ticket]
        self._workers[worker].tickets.append(ticket)
        self._file(worker)
        pending.attempts.append(worker)
        pending.sent_at = now
        return worker, ticket, pending.task.request

    def _file(self, worker: W) -> None:
        """Put a worker last among those that are as busy."""
        for workers in self._by_load:
            workers.pop(worker, None)
        if not (state := self._workers[worker]).is_silent:
            self._by_load[min(len(state.tickets), DEPTH)][worker] = None

    def _settle_in(self, affinity: Affinity, worker: W) -> None:
        if (old := self._homes.get(affinity)) is not None:
            del self._workers[old].affinities[affinity]
        self._homes[affinity] = worker
        self._workers[worker].affinities[affinity] = None

    def _late_ticket(self, now: float) -> int | None:
        ticket, pending = next(iter(self._pending.items()), (None, None))
        if pending is None or not pending.attempts:
            return None
        patience = _FIRST_LATE_SECONDS
        if self._peak_seconds is not None:
            patience = max(_MIN_LATE_SECONDS, _LATE_FACTOR * self._peak_seconds)
        live = sum(not self._workers[worker].is_silent for worker in pending.attempts)
        return ticket if live == 0 or (live == 1 and now - pending.sent_at > patience) else None

    def _blame(self, pending: _Pending[W], worker: _Worker) -> int:
        # When a host is lost, a request may visit each of its processes before their ends are
        # noticed. So after the first crash only workers that have joined since then count.
        if not pending.crashes:
            pending.crashes, pending.joins_at_first_crash = 1, self._joins
        elif worker.join_number > pending.joins_at_first_crash:
            pending.crashes += 1
        return pending.crashes
