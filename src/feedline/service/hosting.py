"""A worker's processes: one for each trainer's connection, or for all that ask to share one."""

import contextlib
import logging
import select
import threading
import time
from dataclasses import dataclass, field

from feedline.code import packages
from feedline.core.errors import WorkersError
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
    unwanted: threading.Event = field(default_factory=threading.Event)

    def has_ended(self) -> bool:
        return bool(_watching(self.child.channel).poll(0))

    def outlast(self) -> None:
        """A process ends with the block that started it, so that waits for all who share it."""
        self.unwanted.wait()
        if self.has_ended():  # Its trainers see only that the connection has closed.
            log.warning("The process %d %s.", self.child.pid, self.child.ending())


class Host:
    """Starts a worker's processes, and hands them their trainers."""

    def __init__(self, max_processes: int) -> None:
        self._is_draining = False
        self._max_processes, self._spawner = max_processes, Spawner()
        self._processes: set[_Hosted] = set()
        # For each set of large packages, with when it was last needed.
        self._importers: dict[tuple[str, ...], tuple[Spawner, float]] = {}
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

    def drop_idle_imports(self, seconds: float | None = None) -> None:
        """Their forkers end here, unless a trainer has just come."""
        now, limit = time.monotonic(), _IDLE_SECONDS if seconds is None else seconds
        with self._lock:
            before = self._importers  # It outlasts the lock, so no forker is waited for under it.
            self._importers = {
                names: (spawner, now if spawner.has_processes else needed)
                for names, (spawner, needed) in before.items()
                if spawner.has_processes or now < needed + limit
            }

    def serve(self, channel: Channel) -> None:
        assert channel.session is not None
        share_key, spawner = channel.session.share_key, self._spawner
        if names := packages.from_text(channel.session.packages):
            with self._lock:
                known = self._importers.get(names)
                spawner = known[0] if known else spawner.importing(names)
                self._importers[names] = spawner, time.monotonic()
            if not spawner.has_imported(_IMPORT_SECONDS):
                channel.send(Refusal(f"is importing {', '.join(names)}.", is_final=False))
                return
        with contextlib.ExitStack() as stack:
            with self._lock:
                if isinstance(process := self._find(share_key, spawner, stack), str):
                    channel.send(Refusal(process, is_final=False))
                    return
                process.trainers += 1
                stack.callback(self._detach, process)
                note = _CONFLICT * any(
                    are_in_conflict(share_key, each.share_key) for each in self._processes
                )
                attach = Attach(channel.session, note)
                process.child.channel.send(attach, descriptors=[channel.socket.fileno()])
            log.info("Serving a trainer at %s.", channel.socket.getpeername()[0])
            # The process would see a hang-up itself, but not while users' code holds its GIL.
            _watching(channel, process.child.channel).poll()

    def _find(
        self, share_key: bytes, spawner: Spawner, stack: contextlib.ExitStack
    ) -> _Hosted | str:
        """The process for a trainer, or why there is none. A new one ends with `stack`."""
        if self._is_draining:
            return "is shutting down."
        for process in self._processes if share_key else ():
            if process.share_key == share_key and process.trainers and not process.has_ended():
                return process
        if len(self._processes) >= self._max_processes:
            return (
                f"already runs its limit of {self._max_processes} processes. Add workers, or "
                "raise its --max-jobs."
            )
        afterwards = stack.enter_context(contextlib.ExitStack())  # Once the process is gone.
        try:
            child = stack.enter_context(spawner.child(is_hosted=True))
        except WorkersError as error:  # It may pass, as other jobs end.
            log.warning("%s", error)
            return f"has no process to give. {error}"
        self._processes.add(process := _Hosted(child, share_key))
        stack.callback(process.outlast)
        afterwards.callback(self._forget, process)
        return process

    def _detach(self, process: _Hosted) -> None:
        with self._lock:
            process.trainers -= 1
            if not process.trainers:
                process.unwanted.set()

    def _forget(self, process: _Hosted) -> None:
        with self._lock:
            self._processes.remove(process)


def _watching(*channels: Channel) -> "select.poll":
    poll = select.poll()
    for channel in channels:
        poll.register(channel.socket, _HUNG_UP)
    return poll
