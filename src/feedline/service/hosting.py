"""A worker's processes: one for each trainer's connection, or for all that ask to share one."""

import contextlib
import logging
import select
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec

from feedline.core.errors import WorkersError
from feedline.core.shortage import start_thread
from feedline.workers.process.spawn import Child, Spawner
from feedline.workers.sharing import are_rivals
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Attach, Busy, Leaving

_HUNG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)

log = logging.getLogger("feedline")


class _Hosted:
    """One process. A thread of its own starts it, since it ends with the thread that does."""

    def __init__(self, spawner: Spawner, wish: bytes) -> None:
        self.wish, self.trainers, self._unwanted = wish, 0, threading.Event()
        started = Future[Child]()
        self._thread = start_thread("keep", self._keep, spawner, started)
        self._child = started.result()
        self.pid, self.control = self._child.process.pid, self._child.channel

    def has_ended(self) -> bool:
        return bool(_watching(self.control).poll(0))

    def close(self) -> None:
        if self.has_ended():  # Its trainers see only that the connection has closed.
            log.warning("The process %d %s.", self.pid, self._child.ending())
        self._unwanted.set()
        self._thread.join()

    def _keep(self, spawner: Spawner, started: Future[Child]) -> None:
        try:
            with spawner.child(is_hosted=True) as child:
                started.set_result(child)
                self._unwanted.wait()
        except Exception as error:
            started.set_exception(error)


class Host:
    """Starts a worker's processes, and hands them their trainers."""

    def __init__(self, max_processes: int) -> None:
        self.is_draining = False
        self._max_processes, self._spawner = max_processes, Spawner()
        self._processes: set[_Hosted] = set()
        self._lock = threading.Lock()

    @property
    def process_ids(self) -> set[int]:
        return {process.pid for process in self._processes.copy()}

    @property
    def is_idle(self) -> bool:
        return not self._processes

    def drain(self) -> None:
        """Have each process tell its trainers, which hang up once it has answered them."""
        with self._lock:
            self.is_draining = True
            for process in self._processes:
                with contextlib.suppress(OSError):
                    process.control.send(Leaving())

    def serve(self, channel: Channel) -> None:
        with self._attached(channel) as process:
            if isinstance(process, str):
                channel.send(Busy(process))
                return
            log.info("Serving a trainer at %s.", channel.socket.getpeername()[0])
            # The process would see a hang-up itself, but not while users' code holds its GIL.
            _watching(channel, process.control).poll()

    @contextlib.contextmanager
    def _attached(self, channel: Channel) -> Iterator[_Hosted | str]:
        assert channel.seals is not None
        wish = channel.seals.wish
        with self._lock:
            process = self._find(wish)
            if isinstance(process, _Hosted):
                process.trainers += 1
                with contextlib.suppress(OSError):  # Its end will be seen in a moment.
                    attach = Attach(
                        msgspec.msgpack.encode(channel.seals), bool(wish), self._note(wish)
                    )
                    process.control.send(attach, descriptors=[channel.socket.fileno()])
        try:
            yield process
        finally:
            if isinstance(process, _Hosted):
                self._detach(process)

    def _find(self, wish: bytes) -> _Hosted | str:
        """The process for a trainer, or why there is none."""
        if self.is_draining:
            return "is shutting down."
        for process in self._processes if wish else ():
            if process.wish == wish and process.trainers and not process.has_ended():
                return process
        if len(self._processes) >= self._max_processes:
            return (
                f"already runs its limit of {self._max_processes} processes. Add workers, or "
                "raise its --max-jobs."
            )
        try:
            self._processes.add(process := _Hosted(self._spawner, wish))
        except WorkersError as error:  # It may pass, as other jobs end.
            log.warning("%s", error)
            return f"has no process to give. {error}"
        return process

    def _note(self, wish: bytes) -> str:
        if not any(are_rivals(wish, process.wish) for process in self._processes):
            return ""
        return (
            "Another job has this one's share= name, but another seed, sample_timeout, limit on "
            "input or pipeline before batch, so the two share nothing. Check what their functions "
            "refer to."
        )

    def _detach(self, process: _Hosted) -> None:
        with self._lock:
            process.trainers -= 1
            if process.trainers:
                return
        process.close()
        with self._lock:
            self._processes.remove(process)


def _watching(*channels: Channel) -> "select.poll":
    poll = select.poll()
    for channel in channels:
        poll.register(channel.socket, _HUNG_UP)
    return poll
