"""A worker's processes: one for each trainer's connection, or for all that ask to share one."""

import contextlib
import functools
import logging
import select
import threading
from dataclasses import dataclass

from feedline.code import packages
from feedline.core.errors import WorkersError
from feedline.workers.pool.link import BusyError
from feedline.workers.process.spawn import Child, Spawner
from feedline.workers.sharing import are_in_conflict
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Attach, Heartbeat, Refusal

_HUNG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)
_IMPORT_SECONDS = 2.0  # A trainer that has waited so long is told why, and asks again at once.
_IDLE_SECONDS = 60.0  # For which imports are kept, so that a job's next loader finds them.
_CONFLICT = (
    "Another job has this one's share= name, but another seed, sample_timeout, limit on input or "
    "pipeline before batch, so the two share nothing. Check what their functions refer to."
)

log = logging.getLogger("feedline")


@dataclass(eq=False)
class _Hosted:
    """One process, and how many trainers use it."""

    child: Child
    share_key: bytes
    trainers: int = 0

    def has_ended(self) -> bool:
        return bool(_watching(self.child.channel).poll(0))


class Host:
    """Starts a worker's processes, and hands them their trainers."""

    def __init__(self, max_processes: int) -> None:
        self._is_draining = False
        self._max_processes, self._spawner_for = max_processes, functools.cache(Spawner().importing)
        self._processes: set[_Hosted] = set()
        self._lock = threading.Lock()

    @property
    def process_ids(self) -> set[int]:
        return {each.child.pid for each in self._processes.copy()}

    def drain(self) -> None:
        """Have each process tell its trainers, which hang up once it has answered them."""
        if self._is_draining:
            return
        log.info("Draining: finishing the requests at hand.")
        with self._lock:
            self._is_draining = True
            for process in self._processes:
                with contextlib.suppress(OSError):
                    process.child.channel.send(Heartbeat(is_leaving=True))

    def serve(self, channel: Channel) -> None:
        session = channel.session
        assert session is not None
        names = packages.from_text(session.packages)
        spawner = self._spawner_for(names, _IDLE_SECONDS)
        try:
            if names and not spawner.begin(_IMPORT_SECONDS):
                raise BusyError(f"is importing {', '.join(names)}.")
            with self._lock:
                process = self._find(session.share_key, spawner)
                process.trainers += 1
                keys = [each.share_key for each in self._processes]
        except BusyError as error:
            channel.send(Refusal(str(error), is_final=False))
            return
        try:
            note = _CONFLICT * any(are_in_conflict(session.share_key, key) for key in keys)
            process.child.channel.send(Attach(session, note), descriptors=[channel.socket.fileno()])
            log.info("Serving a trainer at %s.", channel.socket.getpeername()[0])
            # The process would see a hang-up itself, but not while users' code holds its GIL.
            _watching(channel, process.child.channel).poll()
        finally:
            self._detach(process)

    def _find(self, share_key: bytes, spawner: Spawner) -> _Hosted:
        if self._is_draining:
            raise BusyError("is shutting down.")
        for process in self._processes if share_key else ():
            if process.share_key == share_key and process.trainers and not process.has_ended():
                return process
        if len(self._processes) >= self._max_processes:
            raise BusyError(
                f"already runs its limit of {self._max_processes} processes. Add workers, or "
                "raise its --max-jobs."
            )
        try:
            self._processes.add(process := _Hosted(spawner.child(is_hosted=True), share_key))
        except WorkersError as error:  # It may pass, as other jobs end.
            log.warning("%s", error)
            raise BusyError(f"has no process to give. {error}") from None
        return process

    def _detach(self, process: _Hosted) -> None:
        """A process ends with its last trainer."""
        with self._lock:
            process.trainers -= 1
            if process.trainers:
                return
        if process.has_ended():  # Its trainers see only that the connection has closed.
            log.warning("The process %d %s.", process.child.pid, process.child.ending())
        process.child.close()
        with self._lock:
            self._processes.remove(process)


def _watching(*channels: Channel) -> "select.poll":
    poll = select.poll()
    for channel in channels:
        poll.register(channel.socket, _HUNG_UP)
    return poll
