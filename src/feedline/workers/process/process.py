"""A worker process: loads one pipeline and answers requests for it, one at a time.

A loader's own process is given its trainer's connection. A service's is given one to its worker,
which hands it trainers: one, or several if they share. Users' code runs in the main thread alone.
"""

import contextlib
import fcntl
import functools
import logging
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from feedline.code.packages import EarlyImportError, watching_variables
from feedline.core import timing, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import FeedlineError
from feedline.core.shortage import start_thread
from feedline.execution.executor import Executor, Finish, initialise
from feedline.pipeline.request import Advance, Trial
from feedline.workers.job import Packed
from feedline.workers.process.isolation import answer_safely
from feedline.workers.process.peer import Peer, explain
from feedline.workers.process.spawn import OUT_OF_MEMORY, CoreLock
from feedline.workers.sharing import Answers
from feedline.workers.wire import codec
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Attach, Ready, Refusal, Work

_LOCK_TIMEOUT_SECONDS = 10.0


def main(descriptor: int, is_hosted: bool, has_packages: bool, core_lock: CoreLock | None) -> None:
    """If it `is_hosted`, the `descriptor` leads to a service's worker, and not to a trainer.

    If it also `has_packages` imported already, they have not seen the trainer's environment.
    """
    process = _Process(core_lock, watches_variables=is_hosted and has_packages)
    channel = Channel(_adopt(descriptor), None)

    def listen() -> None:
        """In a thread, so that a hang-up ends the process even in the middle of a request."""
        with contextlib.suppress(OSError):
            process.take_trainers(channel) if is_hosted else process.serve(channel)
        os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group of its own.

    with _fatal_errors():
        start_thread("listen", _fatal_errors()(listen))
        while True:
            process.calls.get()()


@contextlib.contextmanager
def _fatal_errors() -> Iterator[None]:
    """An error ends the process at once. With a thread gone, or waited for, it might seem well."""
    try:
        yield
    except BaseException as error:
        try:
            traceback.print_exc()
        finally:
            if isinstance(error, SystemExit) and isinstance(error.code, int):  # From users' code.
                os._exit(error.code & 255)
            os._exit(OUT_OF_MEMORY if _is_out_of_memory(error) else 1)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)


class _LogForwarder(logging.Handler):
    """Sends Feedline's warnings to the trainer that this process has last worked for."""

    peer: Peer | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.peer:
            self.peer.note(record.getMessage())


class _Process:
    """The loaded pipeline, and the queue of what the main thread is to do with it."""

    def __init__(self, core_lock: CoreLock | None, watches_variables: bool) -> None:
        self._loading = watching_variables if watches_variables else contextlib.nullcontext
        self.calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._core_lock, self._is_draining = core_lock, threading.Event()
        self._loaded: Future[tuple[Packed, Executor]] = Future()
        self._answers: Answers | None = None  # Kept only if jobs share this process.
        self._lanes: Any = None
        self._forwarder = _LogForwarder(logging.WARNING)
        logging.getLogger("feedline").addHandler(self._forwarder)

    def take_trainers(self, worker: Channel) -> None:
        while True:
            message, _, descriptors = worker.receive()
            if not isinstance(message, Attach):
                self._is_draining.set()
                continue
            if message.session.share_key:
                self._answers = self._answers or Answers()
            channel = Channel(_adopt(descriptors[0]), message.session)
            start_thread("serve", _fatal_errors()(self.serve), channel, message.note)

    def serve(self, channel: Channel, note: str = "") -> None:
        with (
            contextlib.closing(Peer(channel, self._is_draining, bool(self._answers))) as peer,
            contextlib.suppress(OSError),
        ):
            peer.guard(lambda: self._follow(peer, note))

    def _follow(self, peer: Peer, note: str) -> None:
        try:
            job = Packed.received(peer.channel.receive())
            if not self._loaded.done():
                self.calls.put(functools.partial(self._load, job))
            self._loaded.result()
        except FeedlineError as error:
            is_early = isinstance(error, EarlyImportError)
            peer.channel.send(Refusal(explain(error), is_early_import=is_early))
            return
        peer.channel.send(Ready(note))
        while True:
            self._accept(peer, peer.channel.expect(Work))

    def _load(self, job: Packed) -> None:
        if not self._loaded.done():
            try:
                with self._loading():
                    pipeline = job.unpack()
                initialise(pipeline)
                # An answer has left before the next request starts, unless jobs share.
                self._loaded.set_result((job, Executor(pipeline, lends=not self._answers)))
            except FeedlineError as error:
                self._loaded.set_exception(error)

    def _accept(self, peer: Peer, work: Work) -> None:
        job, executor = self._loaded.result()
        self._forwarder.peer = self._forwarder.peer or peer
        if self._answers and (known := self._answers.find(work.request)):
            peer.send(work.ticket, known)
            return
        # Remote reads start now, and so overlap the work on the request before.
        finish: Finish
        if isinstance(request := work.request, Advance):
            finish = functools.partial(self._advance, executor, request)
        elif work.is_suspect:
            finish = lambda *_, **__: answer_safely(job, request, work.timeout)  # noqa: E731
        else:
            finish = executor.begin(request, early=True)
        self.calls.put(lambda: peer.guard(lambda: self._answer(peer, work, finish)))

    def _advance(self, executor: Executor, request: Advance, allocate: Allocate, *_: Any) -> Any:
        # Few pipelines need the planner's modules, and each import delays every worker's start.
        from feedline.planning.stream.worker_lanes import WorkerLanes

        self._lanes = self._lanes or WorkerLanes(executor)
        return self._lanes.answer(request, allocate)

    def _answer(self, peer: Peer, work: Work, finish: Finish) -> None:
        if peer.is_gone:
            return
        peer.outbox.take_back(work.returns)
        self._forwarder.peer = peer
        watchdog.set_limit(work.timeout)
        if self._answers and (known := self._answers.find(work.request)):
            peer.send(work.ticket, known)
            return
        try:
            with _locked(*self._core_lock) if self._core_lock else contextlib.nullcontext():
                so_far = functools.partial(peer.hold, work.ticket, began := time.perf_counter())
                with timing.Recording() as spans:
                    value = finish(np.empty if self._answers else peer.outbox.allocate, so_far)
                answer = codec.encode(value)
        except FeedlineError as error:
            if _is_out_of_memory(error) and not isinstance(work.request, Trial):
                raise  # As after the kernel's kill, a fresh process may have room.
            peer.answer(work.ticket, explain(error))
            return
        if self._answers and not getattr(value, "faults", None):  # Their cause may pass.
            self._answers.keep(work.request, answer)
        peer.answer(work.ticket, answer, time.perf_counter() - began, spans)


def _adopt(descriptor: int) -> socket.socket:
    connection = socket.socket(fileno=descriptor)
    connection.settimeout(None)
    # A child of users' code that kept the socket open would hide this process's death.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)
    return connection


@contextlib.contextmanager
def _locked(descriptor: int, byte: int) -> Iterator[None]:
    # The kernel frees a dead holder's lock. A hung holder is waited for only so long.
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            break
        except (BlockingIOError, PermissionError):
            time.sleep(0.002)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
