"""A receiver's sockets together, read in turn.

ZeroMQ refuses a frame that is too large by cutting its sender off, and tells nobody. A socket that
had connected does not even connect again. So each socket's connections are watched.
"""

import collections
import logging
import math
import sys
import time
import uuid
from collections.abc import Sequence

from feedline.broadcast.addresses import Address
from feedline.broadcast.messages import part_limit
from feedline.broadcast.sockets import FEW_MESSAGES, Context, attach, explained, new_context, zmq
from feedline.core.errors import FeedlineError

log = logging.getLogger("feedline")

_RETRY_SECONDS = 1.0  # After any other break, ZeroMQ says at once that it will try again.


class Inlets:
    def __init__(self, addresses: Sequence[Address]) -> None:
        self._context = new_context(addresses)
        self._poller = zmq.Poller()
        try:
            self._turns = collections.deque(self._open(each) for each in addresses)
        except BaseException:
            self.close()
            raise

    def receive(self, timeout: float | None) -> tuple[list[memoryview], Address] | None:
        """A message's frames and where it came in, or None if none came in time."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            wait = min(max(0, deadline - time.monotonic()), _RETRY_SECONDS / 4)
            ready = dict(self._poller.poll(math.ceil(wait * 1000)))
            for _ in range(len(self._turns)):
                self._turns.rotate(-1)
                inlet = self._turns[-1]
                if inlet.events in ready:
                    inlet.read_events()
                if inlet.socket in ready:
                    frames = inlet.socket.recv_multipart(copy=False)
                    return [frame.buffer for frame in frames], inlet.address
                if inlet.is_cut_off():
                    self._turns[-1] = self._open(inlet.address)
                    for socket in (inlet.socket, inlet.events):
                        self._poller.unregister(socket)
                        socket.close(linger=0)
                    raise FeedlineError(
                        f"ZeroMQ has cut off what sends to {inlet.address.url}. Either that is no "
                        f"{inlet.address.scheme.partner}, or it sent a frame of {inlet.refusal}"
                    )
            if time.monotonic() >= deadline:
                return None

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _open(self, address: Address) -> "_Inlet":
        inlet = _Inlet(self._context, address)
        for socket in (inlet.socket, inlet.events):
            self._poller.register(socket, zmq.POLLIN)
        return inlet


class _Inlet:
    def __init__(self, context: Context, address: Address) -> None:
        limit = part_limit()
        self.address, self.refusal = address, limit.refusal()
        # What waits here is lost with this process, and no other receiver can have it.
        options: dict[int, int | bytes] = {zmq.RCVHWM: FEW_MESSAGES, zmq.MAXMSGSIZE: limit.value}
        if address.scheme.publishes:
            options[zmq.SUBSCRIBE] = b""
        with explained(address):
            self.socket = context.socket(zmq.SUB if address.scheme.publishes else zmq.PULL)
            self.events = context.socket(zmq.PAIR)
            self.events.set(zmq.RCVHWM, 0)  # Were this full, ZeroMQ's own thread would wait.
            renewal = zmq.EVENT_ACCEPTED if address.scheme.binds else zmq.EVENT_CONNECT_RETRIED
            name = f"inproc://{uuid.uuid4()}"
            self.socket.monitor(name, zmq.EVENT_DISCONNECTED | renewal)
            self.events.connect(name)
        attach(self.socket, address, options)
        self._broke_at, self._has_warned = math.inf, False

    def read_events(self) -> None:
        while self.events.poll(0):
            event, _ = self.events.recv_multipart()
            if int.from_bytes(event[:2], sys.byteorder) == zmq.EVENT_DISCONNECTED:
                self._broke_at = time.monotonic()
            elif not self.address.scheme.binds:
                self._broke_at = math.inf
            elif self._broke_at < math.inf and not self._has_warned:
                # At this end, a sender that was cut off looks like one that has started again.
                self._has_warned = True
                log.warning(
                    "A connection to %s ended and another began, so batches may be lost. Unless a "
                    "sender was started again, it sent a frame of %s",
                    self.address.url,
                    self.refusal,
                )

    def is_cut_off(self) -> bool:
        return not self.address.scheme.binds and time.monotonic() > self._broke_at + _RETRY_SECONDS
