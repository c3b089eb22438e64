"""A worker process's connection to one trainer."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from feedline.core.errors import FeedlineError, trace_of
from feedline.core.timing import Span
from feedline.pipeline.request import Block
from feedline.workers.wire import codec
from feedline.workers.wire.channel import Channel, hang_up
from feedline.workers.wire.messages import Heartbeat, Note
from feedline.workers.wire.transport import Outbox

HEARTBEAT_SECONDS = 0.3

_SEND_TIMEOUT_SECONDS = _STALL_SECONDS = 1.0
_MAX_TEXT = 100_000  # So that it fits in a small frame.


class Peer:
    """Sends one trainer its answers, warnings and heartbeats."""

    def __init__(self, channel: Channel, is_draining: threading.Event, is_shared: bool) -> None:
        self._is_shared = is_shared
        self.channel, self.outbox, self.is_gone = channel, Outbox(channel), False
        self._sender = concurrent.futures.ThreadPoolExecutor(1, "feedline-send")
        self._is_behind: Callable[[], bool] = lambda: False
        self._answering = threading.Lock()
        self._so_far: tuple[int, Block, float, float] | None = None
        self._has_answered_early = False
        threading.Thread(target=self._beat, args=(is_draining,), daemon=True).start()

    def answer(
        self,
        ticket: int,
        value: codec.Encoded | str,
        seconds: float = 0.0,
        spans: Sequence[Span] = (),
    ) -> None:
        """For the request that the main thread has run."""
        with self._answering:
            if not self._has_answered_early:
                self._deliver(self.outbox.send, ticket, value, seconds, spans)
            self._so_far, self._has_answered_early = None, False

    def send(self, ticket: int, known: codec.Encoded) -> None:
        """An answer that was kept, from any thread."""
        self._deliver(self.outbox.send, ticket, known)

    def hold(self, ticket: int, began: float, block: Block) -> None:
        """A chunk's batches so far, which are its answer if the next one stalls."""
        self._so_far = ticket, block, began, time.perf_counter()

    def note(self, text: str) -> None:
        self._deliver(self.channel.send, Note(_sendable(text)))

    def guard(self, act: Callable[[], None]) -> None:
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

    def _deliver(self, send: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                send(*arguments)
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
            concurrent.futures.wait([sending], 0 if was_behind else _SEND_TIMEOUT_SECONDS)
        except RuntimeError:  # It has been closed, or its thread cannot start.
            hang_up(self.channel.socket)

    def _beat(self, is_draining: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while not self.is_gone:
                self.channel.send(Heartbeat(is_leaving=is_draining.is_set()))
                time.sleep(HEARTBEAT_SECONDS)
                # An answer that cannot be encoded says so when its chunk ends.
                with self._answering, contextlib.suppress(FeedlineError):
                    self._answer_if_stalled()

    def _answer_if_stalled(self) -> None:
        """A call that hangs must not keep back the batches before it."""
        if self._so_far and not self._has_answered_early:
            ticket, block, began, ended = self._so_far
            if time.perf_counter() - ended > _STALL_SECONDS:
                self._deliver(self.outbox.send, ticket, codec.encode(block), ended - began)
                self._has_answered_early = True


def explain(error: FeedlineError) -> str:
    return _sendable(f"{error}{trace_of(error)}")


def _sendable(text: str) -> str:
    if len(text) > _MAX_TEXT:  # The cause comes first, and the fix last.
        text = f"{text[: _MAX_TEXT // 2]} ... {text[-_MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
