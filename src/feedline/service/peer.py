"""A worker process's connection to one trainer."""

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable

from feedline.core.errors import FeedlineError, trace_of
from feedline.service import codec
from feedline.service.channel import Channel, hang_up
from feedline.service.messages import Alive, Failed, Leaving, Note
from feedline.service.transport import Made, Outbox

HEARTBEAT_SECONDS = 0.3

_SEND_PATIENCE_SECONDS = 1.0
_MAX_TEXT = 100_000  # So that it fits in a small frame.


class Peer:
    def __init__(self, channel: Channel, is_draining: threading.Event, is_shared: bool) -> None:
        self._is_shared = is_shared
        self.channel, self.outbox, self.is_gone = channel, Outbox(channel), False
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "feedline-send")
        self._is_behind: Callable[[], bool] = lambda: False
        self._holding = threading.Lock()
        self._held: list[Made | str] = []  # Outcomes of the order at hand, not yet sent.
        self._ticket = self._first = 0
        threading.Thread(target=self._beat, args=(is_draining,), daemon=True).start()

    def answer(self, ticket: int, place: int, outcome: Made | FeedlineError, is_last: bool) -> None:
        """A bundle's outcomes leave together: with its last, or else with the next heartbeat."""
        with self._holding:
            if not self._held:
                self._ticket, self._first = ticket, place
            self._held.append(_explain(outcome) if isinstance(outcome, FeedlineError) else outcome)
            if is_last:
                self._send_held(is_last=True)

    def answer_at_once(self, ticket: int, known: codec.Encoded) -> None:
        """For an order of one request, and from any thread."""
        self._deliver(lambda: self.outbox.send(ticket, 0, True, [Made(0.0, [], known)]))

    def note(self, text: str) -> None:
        self._deliver(lambda: self.channel.send(Note(_sendable(text))))

    def refuse(self, error: FeedlineError) -> None:
        self.channel.send(Failed(_explain(error)))

    def heed(self, act: Callable[[], None]) -> None:
        """Act on the trainer's word. If that makes no sense, others that share need not suffer."""
        try:
            act()
        except (ValueError, LookupError, OverflowError) as error:
            self.note(f"A worker hangs up, since what it was asked makes no sense: {error!r}.")
            hang_up(self.channel.socket)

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
            except BaseException:  # In a thread it would go unseen, and the trainer would wait.
                hang_up(self.channel.socket)
                raise

        if not self._is_shared:
            guarded()
            return
        try:
            was_behind = self._is_behind()
            sending = self._sender.submit(guarded)
            self._is_behind = lambda: not sending.done()
            # An answer should be out before the next request can crash this process. But a
            # trainer that has stopped reading must not hold up the others that share it.
            concurrent.futures.wait([sending], 0 if was_behind else _SEND_PATIENCE_SECONDS)
        except RuntimeError:  # It has been closed, or its thread cannot start.
            hang_up(self.channel.socket)

    def _send_held(self, is_last: bool) -> None:
        held, self._held = self._held, []
        self._deliver(functools.partial(self.outbox.send, self._ticket, self._first, is_last, held))

    def _beat(self, is_draining: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while not self.is_gone:
                self.channel.send(Leaving() if is_draining.is_set() else Alive())
                time.sleep(HEARTBEAT_SECONDS)
                with self._holding:  # A call that hangs must not keep back the batches before it.
                    if self._held:
                        self._send_held(is_last=False)


def _explain(error: FeedlineError) -> str:
    return _sendable(f"{error}{trace_of(error)}")


def _sendable(text: str) -> str:
    if len(text) > _MAX_TEXT:  # The cause comes first, and the fix last.
        text = f"{text[: _MAX_TEXT // 2]} ... {text[-_MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
