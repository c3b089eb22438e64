"""How many connections a server keeps, which it drops, and how much it says about them."""

import contextlib
import logging
import math
import resource
import socket
import threading
import time
from collections import Counter

from feedline.workers.wire.channel import hang_up

MAX_UNPROVEN_PEERS = 256
MAX_PROVEN_PEERS = 4096
MAX_REFUSALS_A_MINUTE = 10

log = logging.getLogger("feedline")


class Refusals:
    """Logs each reason once a minute for each host, and only so many in all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since = -math.inf
        self._told: set[tuple[str, str]] = set()

    def note(self, host: str, why: str) -> None:
        with self._lock:
            if (now := time.monotonic()) > self._since + 60:
                self._since, self._told = now, set()
            if (host, why) in self._told or len(self._told) >= MAX_REFUSALS_A_MINUTE:
                return
            self._told.add((host, why))
            is_last = len(self._told) == MAX_REFUSALS_A_MINUTE
        ending = " No more refusals are logged this minute." if is_last else ""
        log.warning("Refused a peer at %s: %s.%s", host, why, ending)


class Admission:
    """Strangers and proven peers are counted apart, so that neither can crowd out the other."""

    def __init__(self, refusals: Refusals) -> None:
        # Half for proven peers, a quarter at most for strangers, and the rest for all else.
        self._descriptors = _allow_descriptors(2 * MAX_PROVEN_PEERS)
        self._max_unproven = min(MAX_UNPROVEN_PEERS, self._descriptors // 4)
        self._refusals = refusals
        self._lock = threading.Lock()
        self._unproven: dict[socket.socket, str] = {}  # With their hosts, the oldest first.
        self._proven: set[socket.socket] = set()

    def arrive(self, connection: socket.socket, host: str) -> None:
        """A real peer is proven in moments, so the oldest from the busiest host makes room."""
        with self._lock:
            self._unproven[connection] = host
            if len(self._unproven) <= self._max_unproven:
                return
            ((busiest, _),) = Counter(self._unproven.values()).most_common(1)
            oldest = next(other for other, place in self._unproven.items() if place == busiest)
            del self._unproven[oldest]
            hang_up(oldest)
        self._refusals.note(busiest, f"{self._max_unproven} others have yet to prove the token")

    def admit(self, connection: socket.socket, host: str) -> bool:
        with self._lock:
            if len(self._proven) < self._descriptors // 2:
                self._unproven.pop(connection, None)
                self._proven.add(connection)
                return True
        is_most = self._descriptors == 2 * MAX_PROVEN_PEERS
        fix = "Use more than one service" if is_most else "Raise `ulimit -Hn`, which is twice that"
        self._refusals.note(host, f"the limit is {self._descriptors // 2:,} connections. {fix}")
        return False

    def leave(self, connection: socket.socket) -> None:
        """Call before closing it, lest `arrive` hang up on a descriptor that is another's."""
        with self._lock:
            self._unproven.pop(connection, None)
            self._proven.discard(connection)


def _allow_descriptors(wanted: int) -> int:
    """Raise the soft limit, which is often 1,024, and say how many of `wanted` it allows."""

    def within(limit: int) -> int:
        return wanted if limit == resource.RLIM_INFINITY else min(limit, wanted)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if within(soft) < within(hard):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (within(hard), hard))
    return within(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
