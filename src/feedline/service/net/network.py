"""TCP connections, none of which is handed out before its handshake has passed."""

import contextlib
import functools
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from feedline.core.errors import UsageError, WorkersError
from feedline.core.shortage import is_shortage, reason, start_thread, with_fix
from feedline.service.net.admission import Admission, Refusals
from feedline.storage.names import shown
from feedline.workers.wire import tls
from feedline.workers.wire.channel import BadFrameError, Channel, Seals, hang_up
from feedline.workers.wire.trust import (
    HANDSHAKE_SECONDS,
    RefusedError,
    Role,
    is_loopback,
    shake_hands,
)

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 50050

_LINGER_SECONDS = 1.0

# A host that vanishes sends no reset. With these the kernel ends its connections in a minute.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 9,
    "TCP_USER_TIMEOUT": 60_000,
}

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


@contextlib.contextmanager
def connect(address: Address, role: Role, token: bytes, wish: bytes = b"") -> Iterator[Channel]:
    try:
        files = tls.configured()
    except WorkersError as error:  # A peer that is at work outlasts a refusal, and so a renewal.
        raise RefusedError(str(error)) from None
    try:
        connection = socket.create_connection(address, HANDSHAKE_SECONDS)
    except UnicodeError:
        raise ConnectionError("not a valid host name") from None
    with connection:
        # Retrying a closed port on this host can, by chance, connect a socket to itself.
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("Connection refused")
        _tune(connection)
        try:
            seals = shake_hands(connection, token, Role.CLIENT, role, wish, files)
        except RefusedError as error:
            raise RefusedError(f"The {role.name.lower()} at {address} {error}.") from None
        yield Channel(connection, seals)


class Server:
    """Listens, and runs `handle` in a thread of its own for each peer that proves the token."""

    def __init__(
        self, address: Address, role: Role, token: bytes, handle: Callable[[Channel], None]
    ) -> None:
        self._role, self._token, self._handle = role, token, handle
        self._tls = tls.configured()
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._listener = socket.create_server(address, family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            fix = "Choose a free --port, and a --host that belongs to this machine."
            why = re.sub(r" \(while .*\)", "", with_fix(error, fix))
            raise WorkersError(f"Cannot listen on {address}: {why}") from None
        self.address = Address(*self._listener.getsockname()[:2])
        if is_loopback(self.address.host):
            # Where BBR is the default, its pacing only costs time here. Connections inherit this.
            with contextlib.suppress(AttributeError, OSError):
                self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._peers: dict[threading.Thread, socket.socket] = {}
        self._refusals = Refusals()
        self._admission = Admission(self._refusals)
        self._closed = False
        try:
            self._acceptor = start_thread("accept", self._accept)
        except WorkersError:
            self._listener.close()
            raise

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)
        self._acceptor.join(HANDSHAKE_SECONDS)
        self._listener.close()
        peers = self._peers.copy()
        for connection in peers.values():
            hang_up(connection)
        for thread in peers:
            thread.join()

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, (host, port, *_) = self._listener.accept()
            except OSError as error:  # Closed, or out of descriptors for now.
                if is_shortage(error):
                    self._refusals.note("an address that is not known", with_fix(error)[:-1])
                time.sleep(0 if self._closed else 0.1)
                continue
            self._admission.arrive(connection, host)
            thread = threading.Thread(
                target=self._serve, args=(connection, Address(host, port)), daemon=True
            )
            self._peers[thread] = connection
            try:
                thread.start()
            except RuntimeError:
                self._refusals.note(host, "no thread can be started for it. Raise `ulimit -u`")
                self._drop(thread)

    def _serve(self, connection: socket.socket, peer: Address) -> None:
        try:
            if seals := self._prove(connection, peer):
                # A dispatcher gets reports and questions, never code or batches.
                self._handle(Channel(connection, seals, small=self._role is Role.DISPATCHER))
        except BadFrameError as error:
            self._refusals.note(peer.host, str(error))
        except OSError as error:
            log.debug("The connection from %s ended: %s.", peer, reason(error))
        finally:
            self._drop(threading.current_thread())

    def _prove(self, connection: socket.socket, peer: Address) -> Seals | None:
        _tune(connection)
        admit = functools.partial(self._admission.admit, connection, peer.host)
        try:
            return shake_hands(
                connection, self._token, self._role, Role.CLIENT, files=self._tls, admit=admit
            )
        except RefusedError as error:
            self._refusals.note(peer.host, f"it {error}")
        except WorkersError as error:  # The TLS files have gone bad since the start.
            self._refusals.note(peer.host, str(error).rstrip("."))
        _linger(connection)
        return None

    def _drop(self, thread: threading.Thread) -> None:
        connection = self._peers[thread]
        self._admission.leave(connection)
        hang_up(connection)
        connection.close()
        del self._peers[thread]


def _linger(connection: socket.socket) -> None:
    """Let the peer read why it was refused. To close with bytes unread would reset it first."""
    connection.shutdown(socket.SHUT_WR)
    deadline = time.monotonic() + _LINGER_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        connection.settimeout(left)
        if not connection.recv(4096):
            return


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
