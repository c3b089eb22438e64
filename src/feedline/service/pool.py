"""The I/O around the scheduler: a trainer's connections to worker processes, wherever they are.

Each connection has a thread that sleeps in `recv` without the GIL, so batches arrive while the
trainer computes. Who makes the connections is not known here: see `embedded` and `remote`.
"""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.machine import rank_memory
from feedline.pipeline.executor import describe
from feedline.pipeline.request import Answer, Request
from feedline.service.channel import Channel, hang_up
from feedline.service.job import Job
from feedline.service.messages import Failed, Ready, Work
from feedline.service.scheduler import MAX_CRASHES, Scheduler
from feedline.service.transport import Inbox
from feedline.service.trust import RefusedError

MAX_FAILED_STARTS = 3

_TICK_SECONDS = 0.25
_VACANCY_NOTICE_SECONDS = 3.0
_SLOW_NOTICE_SECONDS = 60.0

log = logging.getLogger("feedline")


class FailedStartError(WorkersError):
    """A worker process ended before it was ready, which may not happen twice."""


@dataclass(frozen=True)
class Vacancy:
    """Why there may be no workers, and how long a trainer should wait for that to change."""

    explanation: str
    patience: float


@dataclass(eq=False)
class _Link:
    channel: Channel
    inbox: Inbox


class Pool:
    def __init__(self, job: Job) -> None:
        self.closing = threading.Event()
        self.vacancy = Vacancy("The workers are starting.", math.inf)
        self._job = job
        self._scheduler: Scheduler[_Link, Request, Answer | FeedlineError]
        self._scheduler = Scheduler(window_bytes=rank_memory() // 4)
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._connected = 0  # Workers that are ready, or loading the job.
        self._sockets: set[socket.socket] = set()
        self._awaited: list[threading.Thread] = []
        self._owner = os.getpid()

    # For the trainer's thread.

    def run(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """Answer requests in order, working ahead. A new run replaces the last one."""
        pending = iter(requests)
        with self._changed:
            self._scheduler.clear()
        while answer := self._next_answer(pending):
            yield answer
            del answer  # Its memory cannot be used again while this frame refers to it.

    def stop(self) -> None:
        """Tell every thread to end. It takes no lock, since the garbage collector may call it."""
        if os.getpid() == self._owner:  # A forked child must not end its parent's connections.
            self.closing.set()
            for connection in self._sockets.copy():
                hang_up(connection)

    def close(self) -> None:
        """Stop, and wait until this host's worker processes are gone."""
        self.stop()
        if os.getpid() == self._owner:
            for thread in self._awaited:
                thread.join()
            with self._changed:
                self._scheduler.clear()

    def _next_answer(self, pending: Iterator[Request]) -> Answer | None:
        if os.getpid() != self._owner:
            raise WorkersError(
                "This loader's workers belong to the process that this one was forked from. Make "
                "a Loader in each process, and do not wrap one in another loader's workers."
            )
        watch = _Watch()
        while True:
            with self._changed:
                result = self._scheduler.take()
                while self._scheduler.has_room() and (request := next(pending, None)):
                    self._scheduler.submit(request)
                orders, awaited = self._assign(), self._scheduler.oldest
                if result is None and awaited is not None and not orders:
                    if self._failure:
                        raise self._failure
                    if self.closing.is_set():
                        raise WorkersError("The loader was closed while it waited for a batch.")
                    watch.check(awaited, None if self._connected else self.vacancy)
                    self._changed.wait(_TICK_SECONDS)
            _send(orders)
            if isinstance(result, FeedlineError):
                raise result
            if result is not None or awaited is None:
                return result

    # For the threads that make connections.

    def start_thread(self, target: Callable[[], None], *, awaited: bool) -> None:
        """Run `target` in the background. Whatever it raises is raised in the trainer."""

        def guarded() -> None:
            try:
                target()
            except BaseException as error:
                with self._changed:
                    self._failure = self._failure or error
                    self._changed.notify()

        thread = threading.Thread(target=guarded, name="feedline-link", daemon=True)
        thread.start()
        if awaited:
            self._awaited.append(thread)

    @contextlib.contextmanager
    def holding(self, connection: socket.socket) -> Iterator[None]:
        """Have `stop` hang up on a connection, which wakes the thread that waits on it."""
        self._sockets.add(connection)
        try:
            if self.closing.is_set():
                hang_up(connection)
            yield
        finally:
            self._sockets.discard(connection)

    def serve(self, channel: Channel, name: str, fate: Callable[[OSError], str]) -> None:
        """Give a worker process the job, then work, until it is lost. `fate` says how it ended."""
        with self._changed:
            self._connected += 1
        try:
            with self.holding(channel.socket):
                try:
                    self._job.send(channel)
                    reply = channel.receive().message
                except OSError as error:
                    if self.closing.is_set():
                        return
                    raise FailedStartError(
                        f"The worker {name} {fate(error)} before it was ready. Its own output "
                        "may say why; workers=0 runs the pipeline in this process."
                    ) from None
                if not isinstance(reply, Ready):
                    why = reply.message if isinstance(reply, Failed) else "it made no sense."
                    raise RefusedError(f"The worker {name} cannot run this pipeline: {why}")
                self._collect(_Link(channel, Inbox(channel)), name, fate)
        finally:
            with self._changed:
                self._connected -= 1

    def _collect(self, link: _Link, name: str, fate: Callable[[OSError], str]) -> None:
        with self._event():
            self._scheduler.joined(link)
        try:
            while True:
                self._receive(link)
        except OSError as error:
            ending = "was stopped" if self.closing.is_set() else fate(error)
        with self._event():
            if culprit := self._scheduler.lost(link):
                self._scheduler.settle(culprit[0], _crash_error(culprit[1], ending))
        if not self.closing.is_set():
            log.warning("The worker %s %s. Its work goes to another.", name, ending)

    def _receive(self, link: _Link) -> None:
        ticket, result = link.inbox.receive()
        size, seconds = (result.size, result.seconds) if isinstance(result, Answer) else (0, 0.0)
        with self._event():
            self._scheduler.answered(link, ticket, result, size, seconds)

    @contextlib.contextmanager
    def _event(self) -> Iterator[None]:
        with self._changed:
            yield
            orders = self._assign()
            self._changed.notify()
        _send(orders)

    def _assign(self) -> list[tuple[_Link, Work]]:
        return [
            (link, Work(ticket, request, link.inbox.released()))
            for link, ticket, request in self._scheduler.assign(time.monotonic())
        ]


class _Watch:
    """Says what a trainer is waiting for, and gives up if there is no one to wait for."""

    def __init__(self) -> None:
        self._began = self._last_manned = time.monotonic()
        self._told: set[str] = set()

    def check(self, awaited: Request, vacancy: Vacancy | None) -> None:
        now = time.monotonic()
        if vacancy is None:
            self._last_manned = now
            if now - self._began > _SLOW_NOTICE_SECONDS:
                self._tell(f"Still waiting for {describe(awaited)} after a minute.")
        elif now - self._last_manned > vacancy.patience:
            raise WorkersError(
                f"{vacancy.explanation} Gave up after {vacancy.patience:g} s; the loader's "
                "service_timeout sets how long to wait."
            )
        elif now - self._last_manned > _VACANCY_NOTICE_SECONDS:
            self._tell(f"{vacancy.explanation} Waiting up to {vacancy.patience:g} s.")

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)


def _send(orders: list[tuple[_Link, Work]]) -> None:
    for link, work in orders:
        try:
            link.channel.send(work)
        except OSError:
            hang_up(link.channel.socket)  # Its own thread will report the loss.


def _crash_error(request: Request, ending: str) -> FeedlineError:
    return FeedlineError(
        f"{MAX_CRASHES} workers died in turn on {describe(request)}; the last {ending}. Look for "
        "a crash in the workers' output, or run it in this process with workers=0."
    )
