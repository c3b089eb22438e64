"""A trainer's connection to one worker process."""

import queue
import threading
import time
from typing import Self

from feedline.code.packages import EarlyImportError
from feedline.core.errors import WorkersError
from feedline.core.shortage import start_thread
from feedline.workers.job import Job
from feedline.workers.pool.scheduler import Order
from feedline.workers.wire.channel import BadFrameError, Channel, hang_up
from feedline.workers.wire.messages import Heartbeat, Ready, Refusal, Work
from feedline.workers.wire.transport import Inbox, Reply
from feedline.workers.wire.trust import RefusedError


class FailedStartError(WorkersError):
    """A worker process ended before it was ready. The next one may do better."""


class BusyError(WorkersError):
    """A worker has no process to give now."""


class Link:
    """Sends orders from a thread of its own, and checks what comes back."""

    def __init__(self, channel: Channel, sample_timeout: float | None, number: int) -> None:
        self.number = number
        self.worker = 0  # See `Pipeline.worker`.
        self._channel, self._inbox, self._sample_timeout = channel, Inbox(channel), sample_timeout
        self.heard_at = time.monotonic()
        self._outgoing: queue.SimpleQueue[Order[Link] | None] = queue.SimpleQueue()
        self._asked: list[int] = []  # The tickets of unanswered orders.
        self._failure: Exception | None = None  # Of the sending thread, and not the worker's fault.
        self._sender: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        hang_up(self._channel.socket)
        self._outgoing.put(None)
        if self._sender:
            self._sender.join()
        self._inbox.close()

    def await_ready(self, job: Job, name: str) -> str:
        """Send the job once there is a process to take it. Returns the worker's note."""
        while not isinstance(message := self.receive(), Ready):
            if isinstance(message, Refusal):
                if message.is_early_import:
                    raise EarlyImportError(message.why)
                if message.is_final:
                    raise RefusedError(f"The worker {name} cannot run this pipeline: {message.why}")
                raise BusyError(f"The worker {name} {message.why}")
            if isinstance(message, Heartbeat) and message.is_leaving:
                raise BusyError(f"The worker {name} is shutting down.")
            self._sender = self._sender or start_thread("send", self._send_all, job)
        return message.note

    def send(self, order: "Order[Link]") -> None:
        """Never blocks."""
        self._outgoing.put(order)

    def receive(self) -> Reply | Heartbeat | Ready | Refusal:
        try:
            heard = self._inbox.receive()
        except OSError:
            if self._failure:
                raise self._failure from None
            raise
        self.heard_at = time.monotonic()
        if isinstance(heard, Reply):
            if heard.ticket not in self._asked:
                raise BadFrameError("it answered what it was not asked")
            self._asked.remove(heard.ticket)
        return heard

    def _send_all(self, job: Job) -> None:
        try:
            job.send(self._channel, self.worker)
            for _, ticket, request, is_suspect in iter(self._outgoing.get, None):
                returns, timeout = self._inbox.returns(), self._sample_timeout
                self._asked.append(ticket)
                self._channel.send(Work(ticket, request, returns, timeout, is_suspect))
        except OSError:
            pass
        except Exception as error:
            self._failure = error
        finally:
            hang_up(self._channel.socket)  # So that the receiving thread reports the loss.
