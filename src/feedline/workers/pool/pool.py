"""The I/O around the scheduler: a trainer's connections to worker processes, wherever they are.

Each connection has a thread that receives and one that sends. They sleep without the GIL, so
batches arrive while the trainer computes, and a frozen peer holds up no one else. Who makes the
connections is not known here: see `embedded` and `remote`.
"""

import atexit
import contextlib
import itertools
import logging
import math
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.machine import rank_memory
from feedline.core.shortage import reason, start_thread, with_fix
from feedline.execution.explaining import describe
from feedline.pipeline.request import Answer, Request
from feedline.planning.tally import Tally
from feedline.planning.workers import Task, Workers
from feedline.workers.job import Job
from feedline.workers.pool.link import FailedStartError, Link
from feedline.workers.pool.scheduler import MAX_CRASHES, Scheduler
from feedline.workers.pool.waiting import WaitTimer, once_each
from feedline.workers.sharing import routing_key
from feedline.workers.wire.channel import Channel, hang_up
from feedline.workers.wire.messages import Heartbeat
from feedline.workers.wire.transport import Reply

T = TypeVar("T")

_TICK_SECONDS = 0.25
_FROZEN_SECONDS = 5.0  # Of silence, at the most, before a trainer looks for other workers.
_GATHER_SECONDS = 3.0
_EXIT_SECONDS, _DROPPED_SECONDS = 30.0, 5.0
_MAX_FAILED_STARTS = 3
_MAX_FAILED_RESTARTS = 10  # A job that has loaded before more likely meets a passing fault.

log = logging.getLogger("feedline")

# Each with its pool's `closing`.
_threads: weakref.WeakKeyDictionary[threading.Thread, threading.Event] = weakref.WeakKeyDictionary()


class Pool(Workers):
    """`Workers` that are other processes."""

    def __init__(
        self, job: Job, tally: Tally, sample_timeout: float | None, is_shared: bool
    ) -> None:
        self.expected = 0  # Processes that whoever makes the connections means to have.
        self.closing = threading.Event()
        # Why there may be no workers, and how long a trainer should wait for that to change.
        self.outage: str | None = "The workers are starting."
        self.timeout = math.inf
        self.tally = tally
        self._job, self._sample_timeout, self._is_shared = job, sample_timeout, is_shared
        self._gathering_until = math.inf if is_shared else 0.0
        self._next_tick, self.warn_once = 0.0, once_each()
        self._scheduler = Scheduler[Link](window_bytes=rank_memory() // 4)
        # Not a Condition, which is written in Python: Ctrl-C inside it can leave it locked.
        self._lock = threading.RLock()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        self._links: set[Link] = set()  # Ready, or loading the job.
        self._job_has_loaded = False
        self._sockets: set[socket.socket] = set()
        self._awaited: list[threading.Thread] = []
        self._tracks = itertools.count(1)
        self._owner = os.getpid()

    @property
    def workers(self) -> int:
        return self._scheduler.workers

    # For the trainer's thread.

    def count(self) -> int:
        return self.expected

    def window(self) -> int:
        return self._scheduler.window()

    def submit(self, task: Task) -> Task:
        self._refuse_other_process()
        with self._lock:
            self._scheduler.submit(task, routing_key(task.request) if self._is_shared else None)
            self._assign()
        return self.tally.follow(task)

    def wait(self, poll: Callable[[], T | None]) -> T:
        self._refuse_other_process()
        timer = None
        while True:
            result = poll()
            if self.closing.is_set():
                raise WorkersError("The loader was closed while it waited for a batch.")
            if result is not None:
                return result
            if self._failure:
                raise self._failure
            timer = timer or WaitTimer()
            with self.tally.waiting, contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_TICK_SECONDS)
            if (now := time.monotonic()) < self._next_tick:
                continue
            self._next_tick = now + _TICK_SECONDS / 2
            with self._lock:
                for link in self._silent_links(self._scheduler.silent_after()):
                    self._scheduler.set_silent(link, True)
                self._assign()
                awaited = self._scheduler.oldest
            if awaited:
                timer.check(awaited, self._current_outage(), self.timeout)

    def clear(self) -> None:
        self._refuse_other_process()
        with self._lock:
            self._scheduler.clear()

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
            deadline = time.monotonic() + _EXIT_SECONDS
            for thread in self._awaited:
                thread.join(max(0, deadline - time.monotonic()))
            self._failure = None  # Its traceback leads back here, and would keep the job's memory.
            with self._lock:
                self._scheduler.clear()

    def _silent_links(self, seconds: float) -> list[Link]:
        # Silence may be a long call that holds the GIL, so a silent worker is avoided, never ended.
        since = time.monotonic() - seconds
        return [link for link in self._links.copy() if link.heard_at < since]

    def _frozen_links(self) -> list[Link]:
        return self._silent_links(min(self._scheduler.silent_after(), _FROZEN_SECONDS))

    def _current_outage(self) -> str | None:
        if self.all_are_silent():
            return "No worker shows a sign of life: they are frozen, or cut off. Check them."
        return None if self._links else self.outage

    def _refuse_other_process(self) -> None:
        if os.getpid() != self._owner:
            raise WorkersError(
                "This loader's workers belong to the process that this one was forked from. Make "
                "a Loader in each process, and do not wrap one in another loader's workers."
            )

    # For the threads that make connections.

    def start_thread(self, target: Callable[[], None], *, awaited: bool) -> None:
        """Run `target` in the background. Whatever it raises is raised in the trainer."""

        def guarded() -> None:
            try:
                target()
            except OSError as error:
                self._failure = WorkersError(f"Cannot keep workers running: {with_fix(error)}")
            except BaseException as error:
                self._failure = self._failure or error

        thread = start_thread("link", guarded)
        _threads[thread] = self.closing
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

    def all_are_silent(self) -> bool:
        return 0 < len(self._links) <= len(self._frozen_links())

    def trim(self, count: int, spare: Collection[int]) -> None:
        """While over `count` processes are at work, let those numbered in `spare` finish and go."""
        with self._lock:
            links = self._links.difference(self._frozen_links())
            working = [link for link in links if self._scheduler.takes_work(link)]
            surplus = max(0, len(working) - count)
            for link in [link for link in working if link.number in spare][:surplus]:
                self._scheduler.leaving(link)

    def should_give_up(self, failed_starts: int) -> bool:
        """Whether to give up on a worker whose starts have failed so many times in a row."""
        limit = _MAX_FAILED_RESTARTS if self._job_has_loaded else _MAX_FAILED_STARTS
        return failed_starts >= limit and not self._scheduler.workers

    def serve(
        self, channel: Channel, name: str, number: int = 0, ending: Callable[[], str] | None = None
    ) -> None:
        """Give a worker process the job, then work, until it is lost or has left.

        Every job knows a service's process by the same `number`. Of a child, `ending` says more.
        """

        def explain(error: OSError) -> str:
            return ending() if ending else f"was lost ({reason(error)})"

        link = Link(channel, self._sample_timeout, number)
        with self.holding(channel.socket), link:
            with self._lock:
                taken = {other.worker for other in self._links.copy()}
                link.worker = next(n for n in itertools.count() if n not in taken)
                self._links.add(link)
            try:
                if note := link.await_ready(self._job, name):
                    self.warn_once(note)
                self._collect(link, name, explain)
            except OSError as error:
                if not self.closing.is_set():
                    raise FailedStartError(
                        f"The worker {name} {explain(error)} before it was ready. Its own output "
                        "may say why; workers=0 runs the pipeline in this process."
                    ) from None
            finally:
                self._links.discard(link)

    def _collect(self, link: Link, name: str, explain: Callable[[OSError], str]) -> None:
        self._job_has_loaded = True
        with self._event():
            self._scheduler.joined(link, link.number)
            self._gathering_until = min(self._gathering_until, time.monotonic() + _GATHER_SECONDS)
        track = f"worker {next(self._tracks)}, {name}"
        try:
            while self._receive(link, track):
                pass
            log.info("The worker %s has left.", name)
            return
        except OSError as error:
            if self.closing.is_set():
                return
            ending = explain(error)
        with self._event():
            self.tally.lost += 1
            if culprit := self._scheduler.lost(link):
                self._scheduler.settle(culprit[0], _crash_error(culprit[1], ending))
        log.warning("The worker %s %s. Its work goes to another.", name, ending)

    def _receive(self, link: Link, track: str) -> bool:
        """Take in one message, and say whether to go on."""
        reply = link.receive()
        with self._lock:
            self._scheduler.set_silent(link, False)
            if isinstance(reply, Reply):
                self.tally.workers = self.workers
                if isinstance(reply.outcome, Answer):
                    self.tally.count(self._scheduler.request(reply.ticket), reply.outcome, track)
                self._scheduler.answered(link, reply)
            elif not isinstance(reply, Heartbeat):
                raise ConnectionError(f"{type(reply).__name__} came in place of an answer")
            elif reply.is_leaving:
                self._scheduler.leaving(link)
            if has_finished := self._scheduler.has_finished(link):
                self._scheduler.lost(link)
            self._assign()
        if isinstance(reply, Reply):
            self._wake()
        return not has_finished

    @contextlib.contextmanager
    def _event(self) -> Iterator[None]:
        with self._lock:
            yield
            self._assign()
        self._wake()

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _assign(self) -> None:
        # Jobs that share must choose among the same processes, so the first few are not enough.
        if (now := time.monotonic()) > self._gathering_until or self.workers >= self.expected > 0:
            self._gathering_until = 0.0
            for order in self._scheduler.assign(now, self.expected):
                order.worker.send(order)


@atexit.register
def _await_dropped_pools() -> None:
    """The last of their threads frees the user's dataset.

    If Python ended that thread while it was freeing a tensor, the process would abort.
    """
    deadline = time.monotonic() + _DROPPED_SECONDS
    for reference in _threads.keyrefs():
        if (thread := reference()) and _threads[thread].is_set():
            thread.join(max(0, deadline - time.monotonic()))


def _crash_error(request: Request, ending: str) -> FeedlineError:
    return FeedlineError(
        f"{MAX_CRASHES} workers died in turn on {describe(request)}; the last {ending}. None of "
        "its samples was found to be the cause. Look at the workers' output. If they ran out of "
        "memory, give them more, or use fewer of them or smaller batches."
    )
