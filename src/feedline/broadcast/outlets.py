"""A sender's sockets together: whose turn it is, and how they close."""

import collections
import logging
import math
import time
from collections.abc import Sequence

from feedline.broadcast.addresses import Address
from feedline.broadcast.messages import Frames
from feedline.broadcast.outlet import Outlet
from feedline.broadcast.sockets import new_context, zmq
from feedline.core.errors import FeedlineError
from feedline.core.machine import usable_cores

log = logging.getLogger("feedline")


_TURN_SECONDS = 0.002  # How long one full socket may keep the others waiting.
_GLANCE_SECONDS = 0.05
# ZeroMQ's clock is coarse, so its wait can end early, which would pass for a queue that emptied.
_SLACK_SECONDS = 0.005


class Outlets:
    """If `patient`, publishers take turns like the rest, and wait for a receiver as they do."""

    def __init__(self, addresses: Sequence[Address], queue_bytes: int, *, patient: bool) -> None:
        self._context = new_context(addresses, min(len(addresses), usable_cores()))
        # pyzmq registers its clean-up at the first loan, and a sender's must be registered later.
        zmq.Frame(b"", copy=False, track=True)
        share, needs_peer = queue_bytes // len(addresses), patient or len(addresses) > 1
        try:
            self._all = [Outlet(self._context, each, share, needs_peer) for each in addresses]
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._copies = [o for o in self._all if o.address.scheme.publishes and not patient]
        self._turns = collections.deque(o for o in self._all if o not in self._copies)

    @property
    def closed(self) -> bool:
        return any(outlet.socket.closed for outlet in self._all)

    def send(self, frames: Frames, timeout: float | None) -> bool:
        """False if there was no room in time, and then nothing was sent."""
        if self._turns and not self._deal(frames, timeout):
            return False
        for outlet in self._copies:
            outlet.publish(frames)
        return True

    def close(self, linger: float | None) -> None:
        """Give what is queued `linger` seconds to leave, or if that is None as long as it needs."""
        deadline, left = _deadline(linger), 0.0
        try:
            # Not ZeroMQ's own wait alone, which can cut off the end of a large message.
            while time.monotonic() < deadline and not all(o.is_drained() for o in self._all):
                time.sleep(_TURN_SECONDS)
            if linger != 0:
                time.sleep(_GLANCE_SECONDS)
                left = max(0, deadline + _SLACK_SECONDS - time.monotonic())
        finally:
            # ZeroMQ's milliseconds are a C int.
            self._context.destroy(linger=-1 if left > 1e6 else math.ceil(left * 1000))
        if linger and linger > _GLANCE_SECONDS and time.monotonic() >= deadline:
            loss = (
                f"Batches that no receiver took within {linger:g} s of closing were dropped. Pass "
                "a longer linger=, None to wait for them, or 0 if they are not needed."
            )
            if self._turns:
                raise FeedlineError(loss)
            log.warning("%s", loss)  # A publisher promises no subscriber all of them.

    def _deal(self, frames: Frames, timeout: float | None) -> bool:
        deadline, wait = _deadline(timeout), 0.0
        while True:
            for _ in range(len(self._turns)):
                self._turns.rotate(-1)
                if _took(self._turns[-1], frames, wait):
                    return True
            if time.monotonic() >= deadline:
                return False
            wait = _TURN_SECONDS if len(self._turns) > 1 else _GLANCE_SECONDS


def _took(outlet: Outlet, frames: Frames, wait: float) -> bool:
    if outlet.address.scheme.publishes and outlet.subscribers() > 1:
        outlet.publish(frames)  # To wait for one of several subscribers would starve the others.
        return True
    return outlet.offer(frames, wait)


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds
