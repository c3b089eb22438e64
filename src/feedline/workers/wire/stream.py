"""A socket's bytes, sent and read in full. `tls.Tunnel` is the same with encryption."""

import array
import select
import socket
import time
from collections.abc import Sequence

from feedline.core.linux import NO_SIGNAL

_GATHERED = 64  # Pieces for one call. Every system takes so many.


class Stream:
    """One `deadline` holds for all reads, so that a trickle of bytes cannot prolong them."""

    def __init__(self, connection: socket.socket, deadline: float | None = None) -> None:
        self.socket, self.deadline = connection, deadline

    def send(self, *pieces: bytes | memoryview, descriptors: Sequence[int] = ()) -> None:
        # One call is usually enough. After each, this thread may have to wait for the GIL.
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        sent = self.socket.sendmsg(pieces[:_GATHERED], [rights] if descriptors else [], NO_SIGNAL)
        for piece in pieces:
            if sent < len(piece):
                self.socket.sendall(memoryview(piece)[sent:], NO_SIGNAL)
            sent = max(0, sent - len(piece))

    def fill(self, view: memoryview) -> None:
        # One call for all of it, so a busy trainer is asked for the GIL once, not per packet.
        flags = socket.MSG_WAITALL if self.deadline is None else 0
        while view:
            view = view[self._receive(view, flags) :]

    def read(self, size: int) -> bytes:
        self.fill(view := memoryview(bytearray(size)))
        return bytes(view)

    def _receive(self, view: memoryview, flags: int = 0) -> int:
        # Not the socket's timeout, which belongs to its owner.
        left = None if self.deadline is None else self.deadline - time.monotonic()
        if left is not None and (left <= 0 or not is_readable(self.socket, left)):
            raise TimeoutError("timed out")
        if not (count := self.socket.recv_into(view, 0, flags)):
            raise ConnectionError("the connection was closed")
        return count


def is_readable(connection: socket.socket, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds and 1000 * seconds))
