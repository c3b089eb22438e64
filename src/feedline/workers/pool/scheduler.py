"""Decides which worker runs which task.

It does no I/O and reads no clock, so any schedule of faults can be played in memory. Tasks get
rising tickets. Since an answer depends on its request alone, one that is lost or late is simply
asked of another worker, and the first answer is kept.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Answer, Request
from feedline.planning.workers import Task
from feedline.workers.pool.pace import Pace
from feedline.workers.pool.placement import Affinities, Homes, Rendezvous
from feedline.workers.wire.transport import Reply

W = TypeVar("W", bound=Hashable)

DEPTH = 2  # Orders at one worker: one that runs, and one to start on without a round trip.
SUSPICIOUS_LOSSES = 2
MAX_CRASHES = 10


class Order(NamedTuple, Generic[W]):
    """A request that is to be sent to a worker."""

    worker: W
    ticket: int
    request: Request
    is_suspect: bool


@dataclass
class _Pending(Generic[W]):
    """A task that has no answer yet."""

    task: Task
    key: int | None = None
    attempts: list[W] = field(default_factory=list)
    sent_at: float = 0.0
    losses: int = 0  # Of workers that were running it.
    crashes: int = 0  # Those of the losses that one host's end cannot explain.
    joins_at_first_loss: int = 0


@dataclass
class _Worker:
    """What is known of one worker."""

    join_number: int
    number: int
    tickets: list[int] = field(default_factory=list)
    is_silent: bool = False
    is_leaving: bool = False
    is_overtaken: bool = False  # Since its last answer, a second attempt has beaten its own.

    @property
    def takes_work(self) -> bool:
        return not (self.is_silent or self.is_leaving or self.is_overtaken)


class Scheduler(Generic[W]):
    """Events go in by its methods, and `assign` gives the orders that follow from them."""

    def __init__(self, window_bytes: int) -> None:
        self._window_bytes, self._pace = window_bytes, Pace(window_bytes)
        self._workers: dict[W, _Worker] = {}
        # Not plain dicts, in which finding the first key gets slow as keys come and go.
        self._by_load: list[OrderedDict[W, None]] = [OrderedDict() for _ in range(DEPTH + 1)]
        self._pending: OrderedDict[int, _Pending[W]] = OrderedDict()  # Not yet answered.
        self._unplaced: list[int] = []  # Tickets that may have a worker of their own.
        self._unassigned: list[int] = []  # Those that have none. A heap: the oldest is due first.
        self._affinities, self._rendezvous = Affinities[W](), Rendezvous[W]()
        self._homes = Homes[W]()
        self._tickets = self._joins = 0

    @property
    def workers(self) -> int:
        return len(self._workers)

    @property
    def oldest(self) -> Request | None:
        """The request that has waited longest for its answer."""
        return next((pending.task.request for pending in self._pending.values()), None)

    def request(self, ticket: int) -> Request | None:
        """None if it is no longer wanted."""
        return pending.task.request if (pending := self._pending.get(ticket)) else None

    def window(self) -> int:
        return self._pace.window(len(self._workers))

    def silent_after(self) -> float:
        return self._pace.silent_after()

    def takes_work(self, worker: W) -> bool:
        return worker in self._workers and self._workers[worker].takes_work

    def has_finished(self, worker: W) -> bool:
        state = self._workers[worker]
        return state.is_leaving and not any(ticket in self._pending for ticket in state.tickets)

    def submit(self, task: Task, key: int | None = None) -> None:
        """A task with a `key` goes where every job's task with that key goes."""
        self._pending[self._tickets] = _Pending(task, key)
        self._unplaced.append(self._tickets)
        self._tickets += 1

    def clear(self) -> None:
        """Forget all tasks. Workers stay busy until they answer; those answers are dropped."""
        self._pending.clear()
        self._unassigned, self._unplaced = [], []
        self._pace = Pace(self._window_bytes)

    def joined(self, worker: W, number: int = 0) -> None:
        self._joins += 1
        self._workers[worker] = _Worker(self._joins, number)
        self._affinities.add(worker)
        self._homes.add(worker)
        self._reindex(worker)

    def leaving(self, worker: W) -> None:
        self._workers[worker].is_leaving = True
        self._homes.remove(worker)
        self._reindex(worker)

    def set_silent(self, worker: W, is_silent: bool) -> None:
        """A silent worker gets no more work, and others are asked for what it has."""
        if (state := self._workers.get(worker)) and state.is_silent != is_silent:
            state.is_silent = is_silent
            self._reindex(worker)
            for ticket in state.tickets if is_silent else ():
                if ticket in self._pending and len(self._pending[ticket].attempts) == 1:
                    self._unplaced.append(ticket)

    def answered(self, worker: W, reply: Reply) -> None:
        state = self._workers[worker]
        state.is_silent = state.is_overtaken = False
        state.tickets.remove(reply.ticket)
        self._reindex(worker)
        if (pending := self._pending.pop(reply.ticket, None)) is None:
            return
        if isinstance(reply.outcome, Answer):
            self._pace.note(reply.outcome)
        pending.task.outcome = reply.outcome
        if (affinity := pending.task.affinity) and len(pending.attempts) > 1:
            self._affinities.move(affinity, worker)
        # A call that hangs leaves the heartbeats going, and each task with its key would be late.
        for slower in pending.attempts[: pending.attempts.index(worker)]:
            self._workers[slower].is_overtaken = True
            self._reindex(slower)

    def lost(self, worker: W) -> tuple[int, Request] | None:
        """Reissue a worker's tasks. Returns one that keeps crashing workers, to be `settle`d."""
        self.leaving(worker)
        self._affinities.remove(worker)
        state, culprit = self._workers.pop(worker), None
        for ticket in filter(self._pending.__contains__, state.tickets):
            pending, was_running = self._pending[ticket], ticket == state.tickets[0]
            pending.attempts.remove(worker)
            self._unplaced.append(ticket)
            if was_running and pending.task.can_split:  # So that any blame falls on one step.
                self.settle(ticket, FeedlineError("Its worker was lost."))
            elif was_running and self._blame(pending, state) >= MAX_CRASHES:
                culprit = (ticket, pending.task.request)
        return culprit

    def settle(self, ticket: int, error: FeedlineError) -> None:
        self._pending.pop(ticket).task.outcome = error

    def assign(self, now: float, expected: int = 0) -> list[Order[W]]:
        """What to send to whom. Call it after every event, and now and then besides."""
        orders = self._placed(now, len(self._workers) < expected) if any(self._by_load) else []
        while self._unassigned:
            if not (least_busy := next(filter(None, self._by_load[:DEPTH]), None)):
                break
            if pending := self._needing_worker(ticket := heapq.heappop(self._unassigned)):
                worker = next(iter(least_busy))
                if affinity := pending.task.affinity:
                    with_room = (w for workers in self._by_load[:DEPTH] for w in workers)
                    self._affinities.move(
                        affinity, worker := min(with_room, key=self._affinities.count)
                    )
                orders.append(self._start(ticket, worker, now))
        if self._by_load[0] and (late := self._late_ticket(now)) is not None:
            orders.append(self._start(late, next(iter(self._by_load[0])), now))
        return orders

    def _placed(self, now: float, are_more_coming: bool) -> list[Order[W]]:
        """The orders for tasks that have a worker of their own. The others are queued."""
        orders, tickets, self._unplaced = [], sorted(self._unplaced), []
        for ticket in tickets:
            if not (pending := self._needing_worker(ticket)):
                continue
            if (worker := self._own_worker(pending, now, are_more_coming)) is not None:
                orders.append(self._start(ticket, worker, now))
            elif pending.task.home is None:
                heapq.heappush(self._unassigned, ticket)
            else:
                self._unplaced.append(ticket)
        return orders

    def _needing_worker(self, ticket: int) -> _Pending[W] | None:
        """The task, if it is unanswered and no live worker has it."""
        pending = self._pending.get(ticket)
        return pending if pending and not self._live_attempts(pending) else None

    def _live_attempts(self, pending: _Pending[W]) -> int:
        if pending.task.home is not None:
            return len(pending.attempts)
        return sum(not self._workers[worker].is_silent for worker in pending.attempts)

    def _own_worker(self, pending: _Pending[W], now: float, are_more_coming: bool) -> W | None:
        if pending.task.home is not None:
            return self._homes.of(pending.task.home, now, are_more_coming)
        if pending.key is not None:
            return self._rendezvous.choose(pending.key)
        owner = self._affinities.of(pending.task.affinity)
        return owner if owner is not None and self._workers[owner].takes_work else None

    def _start(self, ticket: int, worker: W, now: float) -> Order[W]:
        pending = self._pending[ticket]
        self._workers[worker].tickets.append(ticket)
        self._reindex(worker)
        pending.attempts.append(worker)
        pending.sent_at = now
        return Order(worker, ticket, pending.task.request, pending.losses >= SUSPICIOUS_LOSSES)

    def _reindex(self, worker: W) -> None:
        """Put a worker last among those that are as busy."""
        for workers in self._by_load:
            workers.pop(worker, None)
        if (state := self._workers[worker]).takes_work:
            self._by_load[min(len(state.tickets), DEPTH)][worker] = None
        self._rendezvous.set(worker, state.number if state.takes_work else None)

    def _late_ticket(self, now: float) -> int | None:
        ticket, pending = next(iter(self._pending.items()), (None, None))
        if pending is None or not pending.attempts or pending.task.home is not None:
            return None
        live, late_after = self._live_attempts(pending), self._pace.late_after()
        return ticket if live == 0 or (live == 1 and now - pending.sent_at > late_after) else None

    def _blame(self, pending: _Pending[W], worker: _Worker) -> int:
        # When a host is lost, a request may visit each of its processes before their ends are
        # noticed. So after the first loss only workers that have joined since then count.
        if not pending.losses:
            pending.joins_at_first_loss = self._joins
        pending.crashes += not pending.losses or worker.join_number > pending.joins_at_first_loss
        pending.losses += 1
        return pending.crashes
