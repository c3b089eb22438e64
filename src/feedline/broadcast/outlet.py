"""One sending socket, whose queue is bounded in bytes.

Large messages are lent to ZeroMQ, which says when it has done with each: that counts the bytes.
A socket that listens may have many receivers, and each may hold only a few messages, so that one
that stalls cannot take all the room. A publisher is an XPUB, which looks like a PUB from outside
but knows who subscribes and when a queue is full, so that nothing need be dropped in silence.
"""

import contextlib
import logging
import math
import time

from feedline.broadcast.addresses import Address
from feedline.broadcast.messages import Frames
from feedline.broadcast.sockets import FEW_MESSAGES, Context, attach, explained, zmq

log = logging.getLogger("feedline")

# A publisher waits out a hiccup, but a slow subscriber may cost it only a small share of its time.
_GRACE_SECONDS = 0.25
_GRACE_SHARE = 0.05
_RECOUNT_SECONDS = 0.005


class Outlet:
    """With `needs_peer`, nothing is queued for a receiver that has not yet come."""

    def __init__(
        self, context: Context, address: Address, queue_bytes: int, needs_peer: bool
    ) -> None:
        self.address, self._queue_bytes = address, queue_bytes
        publishes, binds = address.scheme.publishes, address.scheme.binds
        # Small messages are copied and not counted, so their number must bound them.
        small = max(FEW_MESSAGES, queue_bytes // zmq.COPY_THRESHOLD)
        options: dict[int, int | bytes] = {
            zmq.SNDHWM: FEW_MESSAGES if binds else min(small, 1000),
            zmq.IMMEDIATE: needs_peer or publishes,
        }
        if publishes:
            options |= {zmq.XPUB_VERBOSER: 1, zmq.XPUB_NODROP: 1}
        with explained(address):
            self.socket = context.socket(zmq.XPUB if publishes else zmq.PUSH)
        attach(self.socket, address, options)
        # Whatever their size: a stalled receiver's queue and half-written message, and one more.
        self._always_allowed = FEW_MESSAGES + 2 if binds else 0
        self._lent: list[tuple[zmq.MessageTracker, int]] = []
        self._subscribers = 0
        self._grace, self._graced_at = _GRACE_SECONDS, -math.inf
        self._warnings: set[str] = set()

    def subscribers(self, wait: float = 0) -> int:
        """How many there are, after up to `wait` seconds for the first."""
        while self.socket.poll(0 if self._subscribers else math.ceil(wait * 1000)):
            self._subscribers += {b"\1": 1, b"\0": -1}.get(self.socket.recv()[:1], 0)
        return self._subscribers

    def offer(self, frames: Frames, wait: float) -> bool:
        """Queue the message, unless there is no room for it within about `wait` seconds."""
        if self.address.scheme.publishes and not self.subscribers(wait):
            return False
        return self._has_room(wait) and self._write(frames, wait)

    def publish(self, frames: Frames) -> None:
        """Queue the message for each subscriber that has room."""
        is_first = self._graced_at == -math.inf  # A subscriber may be about to connect.
        start = time.monotonic()
        self._grace = min(_GRACE_SECONDS, self._grace + (start - self._graced_at) * _GRACE_SHARE)
        if not self.subscribers(_GRACE_SECONDS if is_first else 0):
            self._warn_once("Nobody subscribes to %s, so batches are dropped.")
        elif not self.offer(frames, max(0, self._grace)):
            self._warn_once("A subscriber to %s is too slow, and misses batches.")
            if self._has_room(0):
                self.socket.set(zmq.XPUB_NODROP, 0)
                self._write(frames, 0)
                self.socket.set(zmq.XPUB_NODROP, 1)
        self._graced_at = time.monotonic()
        self._grace = max(0, self._grace - (self._graced_at - start))

    def is_drained(self) -> bool:
        """Whether every large message has gone to the system."""
        self._lent = [each for each in self._lent if not each[0].done]
        return not self._lent

    def _has_room(self, wait: float) -> bool:
        deadline = time.monotonic() + wait
        while (is_full := self._is_full()) and time.monotonic() < deadline:
            # Later messages, to other receivers, may go even if the oldest does not.
            with contextlib.suppress(zmq.NotDone):
                self._lent[0][0].wait(min(wait, _RECOUNT_SECONDS))
        return not is_full

    def _is_full(self) -> bool:
        if self.is_drained() or len(self._lent) <= self._always_allowed:
            return False
        return sum(size for _, size in self._lent) >= self._queue_bytes

    def _write(self, frames: Frames, wait: float) -> bool:
        # Never 0: if the receiver leaves halfway, the later frames are then dropped with no error.
        self.socket.set(zmq.SNDTIMEO, max(1, int(wait * 1000)))
        size, parts = sum(map(len, frames)), list[bytes | zmq.Frame](frames)
        if size >= zmq.COPY_THRESHOLD:
            # Frames leave in order, so the last speaks for all, however small it is.
            parts[-1] = zmq.Frame(frames[-1], track=True, copy=False)
        first, *others = parts
        try:
            flags = (0 if wait >= 0.001 else zmq.DONTWAIT) | (zmq.SNDMORE if others else 0)
            self.socket.send(first, flags, copy=False)
        except zmq.Again:
            return False
        try:
            for number, part in enumerate(others, 1):
                self.socket.send(part, zmq.SNDMORE * (number < len(others)), copy=False)
        except BaseException:
            self.socket.close()  # After Ctrl-C just here, the next message would join this half.
            raise
        if isinstance(last := parts[-1], zmq.Frame) and last.tracker:
            self._lent.append((last.tracker, size))
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(f"{message} zpush and zrpush wait instead.", self.address.url)
