"""A worker process: loads one pipeline and answers its requests in order, until hung up on."""

import contextlib
import ctypes
import fcntl
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

from feedline.core.buffers import Allocate
from feedline.core.errors import FeedlineError
from feedline.pipeline.executor import Executor
from feedline.service import job
from feedline.service.channel import Channel
from feedline.service.messages import Alive, Failed, Ready, Work
from feedline.service.spawn import Seat, Start
from feedline.service.transport import Outbox

_Finish = Callable[[Allocate], Any]
_Inbox = queue.SimpleQueue[tuple[Work, _Finish]]

_PR_SET_PDEATHSIG = 1
_HEARTBEAT_SECONDS = 1.0
_SEAT_PATIENCE_SECONDS = 10.0


def main() -> NoReturn:
    # This works even while users' code holds the GIL. An earlier death shows as a closed socket.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    start = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Start)
    connection = socket.socket(fileno=start.descriptor)
    # A child of users' code that kept the socket open would hide this process's death.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(OSError):
        _serve(Channel(connection, start.seals), start.seat)
    _end()


def _serve(channel: Channel, seat: Seat | None) -> None:
    threading.Thread(target=_beat, args=(channel,), daemon=True).start()
    frame = channel.receive()
    inbox: _Inbox = queue.SimpleQueue()
    loaded: queue.SimpleQueue[Executor] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, loaded, inbox), daemon=True).start()
    try:
        loaded.put(Executor(job.unpack(frame)))
    except FeedlineError as error:
        channel.send(Failed(None, _explain(error)))
        return
    outbox = Outbox(channel)
    channel.send(Ready())
    while True:
        _answer(*inbox.get(), channel, outbox, seat)


def _answer(
    work: Work, finish: _Finish, channel: Channel, outbox: Outbox, seat: Seat | None
) -> None:
    outbox.take_back(work.returns)
    try:
        with _seated(seat) if seat else contextlib.nullcontext():
            began = time.perf_counter()
            value = finish(outbox.allocate)
            seconds = time.perf_counter() - began
        outbox.send(work.ticket, seconds, value)
    except FeedlineError as error:
        channel.send(Failed(work.ticket, _explain(error)))


def _beat(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while True:
            channel.send(Alive())
            time.sleep(_HEARTBEAT_SECONDS)


def _listen(channel: Channel, loaded: queue.SimpleQueue[Executor], inbox: _Inbox) -> None:
    """In a thread, so that a hang-up ends the process even in the middle of a request.

    It also starts each request's remote reads, which then overlap the work on the one before.
    """
    try:
        work, executor = channel.expect(Work), loaded.get()
        while True:
            inbox.put((work, executor.begin(work.request, early=True)))
            work = channel.expect(Work)
    finally:
        _end()


@contextlib.contextmanager
def _seated(seat: Seat) -> Iterator[None]:
    # The kernel frees a dead holder's lock. A hung holder is waited for only so long.
    deadline = time.monotonic() + _SEAT_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(seat.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, seat.number)
            break
        except (BlockingIOError, PermissionError):
            time.sleep(0.002)
    try:
        yield
    finally:
        fcntl.lockf(seat.descriptor, fcntl.LOCK_UN, 1, seat.number)


def _explain(error: FeedlineError) -> str:
    text = str(error)
    if error.__cause__ and not isinstance(error.__cause__, FeedlineError):
        text += "\n\nOn the worker:\n" + "".join(traceback.format_exception(error.__cause__))
    return text.rstrip().encode(errors="backslashreplace").decode()


def _end() -> NoReturn:
    os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group of its own.
    raise SystemExit
