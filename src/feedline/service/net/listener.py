"""A listening port: how many connections it keeps, which it drops, and how much it logs."""

import abc
import contextlib
import logging
import math
import re
import resource
import socket
import threading
import time
from collections import Counter
from typing import NamedTuple, Self

from feedline.core import linux
from feedline.core.errors import UsageError, WorkersError
from feedline.core.shortage import is_shortage, reason, start_thread, with_fix
from feedline.storage.names import shown
from feedline.workers.wire.channel import hang_up
from feedline.workers.wire.trust import HANDSHAKE_SECONDS, is_loopback

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 50050
MAX_UNPROVEN_PEERS = 256
MAX_PROVEN_PEERS = 4096
MAX_REFUSALS_A_MINUTE = 10

log = logging.getLogger("feedline")


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> Self:
        host, _, port = text.strip().rpartition(":") if isinstance(text, str) else ("", "", "")
        is_host = host and "/" not in host and "@" not in host
        if not (is_host and port.isdecimal() and 0 < int(port) < 65536):
            safe = shown(text) if isinstance(text, str) else text
            raise UsageError(
                f"{safe!r} is not an address. Give the dispatcher's HOST:PORT, such as "
                f"'localhost:{DEFAULT_PORT}'."
            )
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listener(abc.ABC):
    """Serves each connection in a thread of its own.

    Peers that have proven the token are counted apart from the others, so that neither kind can
    crowd out the other.
    """

    purpose, option, max_unproven = "listen", "--port", MAX_UNPROVEN_PEERS

    def __init__(self, address: Address) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            fix = f"Choose a free {self.option}, and a --host that belongs to this machine."
            why = re.sub(r" \(while .*\)", "", with_fix(error, fix))
            raise WorkersError(f"Cannot {self.purpose} on {address}: {why}") from None
        self.address = Address(*self._socket.getsockname()[:2])
        if is_loopback(self.address.host):
            linux.turn_off_pacing(self._socket)
        # Half for proven peers, a quarter at most for unproven ones, and the rest for all else.
        self._descriptors = _allow_descriptors(2 * MAX_PROVEN_PEERS)
        self._lock, self._closed = threading.RLock(), False
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._unproven: dict[socket.socket, str] = {}  # With their hosts, the oldest first.
        self._proven: set[socket.socket] = set()
        self._logged: set[tuple[str, str]] = set()
        self._logged_since = -math.inf
        try:
            self._acceptor = start_thread("accept", self._accept)
        except WorkersError:
            self._socket.close()
            raise

    @abc.abstractmethod
    def serve(self, connection: socket.socket, peer: Address) -> None:
        """The connection is closed when this returns, or raises an `OSError`."""

    def close(self) -> None:
        self._closed = True
        linux.interrupt_accept(self._socket)
        self._acceptor.join(HANDSHAKE_SECONDS)
        self._socket.close()
        for connection in (threads := self._threads.copy()):
            hang_up(connection)
        for thread in threads.values():
            thread.join()

    def admit(self, connection: socket.socket, host: str) -> bool:
        """Count a peer as proven, if there is room."""
        with self._lock:
            if len(self._proven) < self._descriptors // 2:
                self._unproven.pop(connection, None)
                self._proven.add(connection)
                return True
        is_most = self._descriptors == 2 * MAX_PROVEN_PEERS
        fix = "Use more than one service" if is_most else "Raise `ulimit -Hn`, which is twice that"
        self.log_refusal(host, f"the limit is {self._descriptors // 2:,} connections. {fix}")
        return False

    def log_refusal(self, host: str, why: str) -> None:
        """Each reason once a minute for each host, and only so many in all."""
        with self._lock:
            if (now := time.monotonic()) > self._logged_since + 60:
                self._logged_since, self._logged = now, set()
            if (host, why) in self._logged or len(self._logged) >= MAX_REFUSALS_A_MINUTE:
                return
            self._logged.add((host, why))
            is_last = len(self._logged) == MAX_REFUSALS_A_MINUTE
        ending = " No more refusals are logged this minute." if is_last else ""
        log.warning("Refused a peer at %s: %s.%s", host, why, ending)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, (host, port, *_) = self._socket.accept()
            except OSError as error:  # Closed, or out of descriptors for now.
                if is_shortage(error):
                    self.log_refusal("an address that is not known", with_fix(error)[:-1])
                time.sleep(0 if self._closed else 0.1)
                continue
            if self._closed:
                connection.close()
                break
            try:
                with self._lock:
                    self._unproven[connection], peer = host, Address(host, port)
                    self._make_room()
                    self._threads[connection] = start_thread("peer", self._run, connection, peer)
            except WorkersError:
                self.log_refusal(host, "no thread can be started for it. Raise `ulimit -u`")
                self._drop(connection)

    def _make_room(self) -> None:
        """A real peer is done in moments, so the oldest from the busiest host goes."""
        if len(self._unproven) > (limit := min(self.max_unproven, self._descriptors // 4)):
            ((busiest, _),) = Counter(self._unproven.values()).most_common(1)
            oldest = next(other for other, host in self._unproven.items() if host == busiest)
            del self._unproven[oldest]
            hang_up(oldest)
            self.log_refusal(
                busiest, f"the limit is {limit} connections with no proof of the token"
            )

    def _run(self, connection: socket.socket, peer: Address) -> None:
        try:
            self.serve(connection, peer)
        except OSError as error:
            log.debug("The connection from %s ended: %s.", peer, reason(error))
        finally:
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        with self._lock:  # Lest `_make_room` hang up on a descriptor that is another's by then.
            self._unproven.pop(connection, None)
            self._proven.discard(connection)
            hang_up(connection)
            connection.close()
            self._threads.pop(connection, None)


def _allow_descriptors(wanted: int) -> int:
    """Raise the soft limit, which is often 1,024, and say how many of `wanted` it allows."""

    def within(limit: int) -> int:
        return wanted if limit == resource.RLIM_INFINITY else min(limit, wanted)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if within(soft) < within(hard):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (within(hard), hard))
    return within(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
