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
    """Sends lists of arrays to zpub, zrpub, zpush or zrpush addresses. Use it in one thread.

    Every zpub or zrpub subscriber that has room gets a copy. Of the receivers at zpush and zrpush
    addresses only one gets each message, and `send` waits for room, up to `timeout` seconds.
    `multipart=False` is tensorcom's framing of that name. About `queue_bytes` can wait to leave,
    and closing gives them `linger` seconds, or if that is None as long as they need.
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
        """Queue a copy of the arrays. `infos` labels each with up to 8 ASCII characters."""
        if self._outlets.closed:
            raise UsageError("This sender is closed. Use it inside its `with` block.")
        if not self._outlets.send(messages.encode(arrays, infos, self._multipart), self._timeout):
            wanted = ", ".join(a.partner for a in self._addresses if not a.scheme.publishes)
            raise FeedlineError(
                f"No receiver had room for a message within {self._timeout:g} s. Check that one "
                f"reads from {wanted}, or pass a longer timeout=."
            )

    def close(self) -> None:
        self._close(self._linger)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._close(0 if kind else self._linger)  # Ctrl-C must not wait for a stalled receiver.

    def _close(self, linger: float | None) -> None:
        if self._when_dropped.detach():
            atexit.unregister(self._when_dropped)
            self._outlets.close(linger)
