"""A worker process's connection to one trainer."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable

from feedline.core.errors import FeedlineError, trace_of
from feedline.core.timing import Span
from feedline.service import codec
from feedline.service.channel import Channel, hang_up
from feedline.service.messages import Alive, Failed, Leaving, Note
from feedline.service.transport import Outbox

HEARTBEAT_SECONDS = 0.3

_SEND_PATIENCE_SECONDS = 1.0


class Peer:
    def __init__(self, channel: Channel, is_draining: threading.Event) -> None:
        self.channel, self.outbox, self.is_gone = channel, Outbox(channel), False
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "feedline-send")
        self._is_behind: Callable[[], bool] = lambda: False
        threading.Thread(target=self._beat, args=(is_draining,), daemon=True).start()

    def answer(
        self, ticket: int, seconds: float, spans: list[Span], outcome: codec.Encoded | FeedlineError
    ) -> None:
        self._deliver(lambda: self._send(ticket, seconds, spans, outcome))

    def note(self, text: str) -> None:
        self._deliver(lambda: self.channel.send(Note(_sendable(text))))

    def refuse(self, error: FeedlineError) -> None:
        self.channel.send(Failed(None, _explain(error)))

    def close(self) -> None:
        self.is_gone = True
        hang_up(self.channel.socket)
        self._sender.shutdown()
        self.channel.socket.close()

    def _deliver(self, send: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                send()
            except OSError:
                hang_up(self.channel.socket)

        if self.channel.is_local:  # The outbox's shared memory is for one thread.
            guarded()
            return
        with contextlib.suppress(RuntimeError):  # It has been closed.
            was_behind = self._is_behind()
            sending = self._sender.submit(guarded)
            self._is_behind = lambda: not sending.done()
            # An answer should be out before the next request can crash this process. But a
            # trainer that has stopped reading must not hold up the others that share it.
            concurrent.futures.wait([sending], 0 if was_behind else _SEND_PATIENCE_SECONDS)

    def _send(
        self, ticket: int, seconds: float, spans: list[Span], outcome: codec.Encoded | FeedlineError
    ) -> None:
        try:
            if isinstance(outcome, FeedlineError):
                raise outcome
            self.outbox.send(ticket, seconds, spans, outcome)
        except FeedlineError as error:
            self.channel.send(Failed(ticket, _explain(error)))

    def _beat(self, is_draining: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while not self.is_gone:
                self.channel.send(Leaving() if is_draining.is_set() else Alive())
                time.sleep(HEARTBEAT_SECONDS)


def _explain(error: FeedlineError) -> str:
    return _sendable(f"{error}{trace_of(error)}")


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
