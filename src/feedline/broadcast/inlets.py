"""A receiver's sockets together, read in turn."""

import collections
import math
from collections.abc import Sequence

from feedline.broadcast.addresses import Address
from feedline.broadcast.sockets import FEW_MESSAGES, Context, Socket, open_socket, zmq


class Inlets:
    def __init__(self, addresses: Sequence[Address]) -> None:
        self._context: Context = zmq.Context()
        try:
            self._turns = collections.deque((self._open(each), each) for each in addresses)
        except BaseException:
            self.close()
            raise
        self._poller = zmq.Poller()
        for socket, _ in self._turns:
            self._poller.register(socket, zmq.POLLIN)

    def receive(self, timeout: float | None) -> tuple[list[memoryview], Address] | None:
        """A message's frames and where it came in, or None if none came in time."""
        is_endless = timeout is None or timeout > 1e6  # ZeroMQ's milliseconds are a C int.
        ready = dict(self._poller.poll(None if is_endless else math.ceil((timeout or 0) * 1000)))
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            socket, address = self._turns[-1]
            if socket in ready:
                return [frame.buffer for frame in socket.recv_multipart(copy=False)], address
        return None

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _open(self, address: Address) -> Socket:
        # What waits here is lost with this process, and no other receiver can have it.
        options: dict[int, int | bytes] = {zmq.RCVHWM: FEW_MESSAGES}
        if address.scheme.publishes:
            return open_socket(self._context, zmq.SUB, address, {**options, zmq.SUBSCRIBE: b""})
        return open_socket(self._context, zmq.PULL, address, options)
