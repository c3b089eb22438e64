"""A trainer's connection to one worker process."""

import queue
import threading
import time
from typing import Self

from feedline.core.errors import FeedlineError, WorkersError
from feedline.pipeline.request import Answer, Request
from feedline.service.channel import Channel, hang_up
from feedline.service.job import Job
from feedline.service.messages import Alive, Failed, Ready, Work
from feedline.service.transport import Inbox
from feedline.service.trust import RefusedError

# Silence may only be a long call that holds the GIL, so a silent worker is avoided, never ended.
SILENT_SECONDS = 5.0


class FailedStartError(WorkersError):
    """A worker process ended before it was ready. The next one may do better."""


class Link:
    def __init__(self, channel: Channel, job: Job) -> None:
        self._channel, self._inbox = channel, Inbox(channel)
        self._heard_at = time.monotonic()
        self._outgoing: queue.SimpleQueue[tuple[int, Request] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(
            target=self._send_all, args=(job,), name="feedline-send", daemon=True
        )

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, *exception: object) -> None:
        hang_up(self._channel.socket)
        self._outgoing.put(None)
        self._sender.join()
        self._inbox.close()

    def is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENT_SECONDS

    def await_ready(self, name: str) -> None:
        message = None
        while not isinstance(message, Ready):
            message = self._channel.receive().message
            self._heard_at = time.monotonic()
            if not isinstance(message, Alive | Ready):
                why = message.message if isinstance(message, Failed) else "it made no sense."
                raise RefusedError(f"The worker {name} cannot run this pipeline: {why}")

    def send(self, ticket: int, request: Request) -> None:
        """Never blocks."""
        self._outgoing.put((ticket, request))

    def receive(self) -> tuple[int, Answer | FeedlineError] | None:
        """A ticket and its outcome, or None for a heartbeat."""
        reply = self._inbox.receive()
        self._heard_at = time.monotonic()
        return reply

    def _send_all(self, job: Job) -> None:
        try:
            job.send(self._channel)
            for ticket, request in iter(self._outgoing.get, None):
                self._channel.send(Work(ticket, request, self._inbox.returns()))
        except OSError:
            pass
        finally:
            hang_up(self._channel.socket)  # So that the receiving thread reports the loss.
