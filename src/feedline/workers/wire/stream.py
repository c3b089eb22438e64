"""A socket's bytes, sent and read in full. `tls.Tunnel` is the same with encryption."""

import select
import socket
import time

from feedline.core.linux import NO_SIGNAL, more_follows


class Stream:
    """One `deadline` holds for all reads, so that a trickle of bytes cannot prolong them."""

    def __init__(self, connection: socket.socket, deadline: float | None = None) -> None:
        self.socket, self.deadline = connection, deadline

    def send(self, data: bytes | memoryview, has_more: bool = False) -> None:
        self.socket.sendall(data, NO_SIGNAL | more_follows() * has_more)

    def fill(self, view: memoryview) -> None:
        # One call for all of it, so a busy trainer is asked for the GIL once, not per packet.
        flags = socket.MSG_WAITALL if self.deadline is None else 0
        while view:
            view = view[self._receive(view, flags) :]

    def read(self, size: int) -> bytes:
        self.fill(view := memoryview(bytearray(size)))
        return bytes(view)

    def _receive(self, view: memoryview, flags: int = 0) -> int:
        if self.deadline is not None:  # Not the socket's timeout, which belongs to its owner.
            readable = select.poll()
            readable.register(self.socket, select.POLLIN)
            if (left := self.deadline - time.monotonic()) <= 0 or not readable.poll(1000 * left):
                raise TimeoutError("timed out")
        if not (count := self.socket.recv_into(view, 0, flags)):
            raise ConnectionError("the connection was closed")
        return count
