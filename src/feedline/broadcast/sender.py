"""`Sender`: the end of a broadcast that has the arrays."""

import atexit
import weakref
from collections.abc import Sequence
from typing import Any, Self

from feedline.broadcast import messages
from feedline.broadcast.addresses import Addresses, parse
from feedline.core.errors import FeedlineError, UsageError, one_of, seconds, whole_number

QUEUE_BYTES = 64_000_000


class Sender:
    """Sends lists of arrays over ZeroMQ, in tensorcom's protocol.

    The protocol has no authentication, and can lose messages. Use a sender in one thread only. It
    needs `pip install 'feedline[broadcast]'`.

    Args:
        addresses: One address such as `"zpush://127.0.0.1:7880"`, or several. At `zpub` and `zrpub`
            addresses, every subscriber that has room gets each message. Among `zpush` and `zrpush`
            addresses, only one receiver gets it.
        multipart: If true, each array is two frames, and otherwise a message is one frame. A
            tensorcom receiver must be given the same value.
        queue_bytes: About the most bytes that may wait to be sent.
        timeout: The most seconds that `send` waits for room at `zpush` and `zrpush` addresses. By
            default there is no limit.
        linger: The most seconds that closing waits for the queue to empty. `None` is no limit.
    """

    def __init__(
        self,
        addresses: Addresses,
        *,
        multipart: bool = True,
        queue_bytes: int = QUEUE_BYTES,
        timeout: float | None = None,
        linger: float | None = 10,
    ) -> None:
        self._addresses = parse(addresses, "sender")
        one_of("multipart", multipart, (True, False))
        self._multipart, self._timeout = multipart, seconds("timeout", timeout)
        self._linger = 0 if linger == 0 else seconds("linger", linger)
        queue_bytes = whole_number("queue_bytes", queue_bytes, 1)

        from feedline.broadcast.outlets import Outlets  # Only now is pyzmq needed.

        self._outlets = Outlets(self._addresses, queue_bytes, patient=False)
        self._when_dropped = weakref.finalize(self, self._outlets.close, self._linger)
        # Exit functions run last first, and this one must run while pyzmq still works.
        atexit.register(self._when_dropped)

    def send(self, arrays: Sequence[Any], infos: Sequence[str] | None = None) -> None:
        """Queue one message, which holds a copy of the arrays.

        Args:
            arrays: A list of arrays of integers or floats.
            infos: A label for each array, of up to 8 ASCII characters.
        """
        if self._outlets.closed:
            raise UsageError("This sender is closed. Use it inside its `with` block.")
        if not self._outlets.send(messages.encode(arrays, infos, self._multipart), self._timeout):
            wanted = ", ".join(a.partner for a in self._addresses if not a.scheme.publishes)
            raise FeedlineError(
                f"No receiver had room for a message within {self._timeout:g} s. Check that one "
                f"reads from {wanted}, or pass a longer timeout=."
            )

    def close(self) -> None:
        """Wait up to `linger` seconds for the queued messages to leave, and close the sockets."""
        self._close(self._linger)

    def __enter__(self) -> Self:
        """Return the sender, which is closed at the end of the `with` block.

        If the block ends with an exception, queued messages are dropped at once.
        """
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._close(0 if kind else self._linger)  # Ctrl-C must not wait for a stalled receiver.

    def _close(self, linger: float | None) -> None:
        if self._when_dropped.detach():
            atexit.unregister(self._when_dropped)
            self._outlets.close(linger)
