"""`Receiver`: the end of a broadcast that wants the arrays."""

import weakref
from typing import Self

from feedline.broadcast import messages
from feedline.broadcast.addresses import Address, Addresses, parse
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError, seconds


class SilenceError(FeedlineError, TimeoutError):
    """A TimeoutError, by which a program can tell a broadcast that has ended from a fault."""


class Receiver:
    """Receives lists of arrays over ZeroMQ, in tensorcom's protocol.

    It is an iterator that never ends, since the protocol has no mark for an end. Use it in one
    thread only. It needs `pip install 'feedline[broadcast]'`.

    Args:
        addresses: One address such as `"zpull://127.0.0.1:7880"`, or several. The schemes are
            `zsub`, `zrsub`, `zpull` and `zrpull`.
        timeout: The seconds of silence after which a `TimeoutError` is raised. By default there is
            no limit.

    Attributes:
        infos: The labels of the arrays in the latest message.
    """

    def __init__(self, addresses: Addresses, *, timeout: float | None = None) -> None:
        self._addresses, self._timeout = parse(addresses, "receiver"), seconds("timeout", timeout)
        self.infos: list[str] = []

        from feedline.broadcast.inlets import Inlets  # Only now is pyzmq needed.

        self._inlets = Inlets(self._addresses)
        self._when_dropped = weakref.finalize(self, self._inlets.close)

    def __iter__(self) -> Self:
        """Return the receiver itself, which gives each message as a list of arrays."""
        return self

    def __next__(self) -> list[Array]:
        """Wait for the next message, and return it as a list of writable arrays.

        After a timeout or a damaged message has raised an error, iteration can go on.
        """
        if not self._when_dropped.alive:
            raise UsageError("This receiver is closed. Use it inside its `with` block.")
        message = self._inlets.receive(self._timeout)
        if message is None:
            raise SilenceError(silence(self._addresses, self._timeout or 0))
        frames, address = message
        messages.check_sizes([frame.nbytes for frame in frames], f"A message at {address.url}")
        try:
            arrays, self.infos = messages.decode(frames)
        except ValueError as error:
            raise FeedlineError(
                f"A message at {address.url} is damaged: {error}. Check that only tensorcom or "
                "Feedline sends there."
            ) from None
        return arrays

    def close(self) -> None:
        """Close the sockets."""
        self._when_dropped()

    def __enter__(self) -> Self:
        """Return the receiver, which is closed at the end of the `with` block."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def silence(addresses: list[Address], duration: float) -> str:
    senders = ", ".join(address.partner for address in addresses)
    return f"Nothing came for {duration:g} s. Check that a sender runs at {senders}."
