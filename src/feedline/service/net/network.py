"""TCP connections, none of which is handed out before its handshake has passed."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator

from feedline.core import linux
from feedline.core.errors import WorkersError
from feedline.service.net.listener import Address, Listener
from feedline.workers.wire import tls
from feedline.workers.wire.channel import BadFrameError, Channel
from feedline.workers.wire.stream import Stream
from feedline.workers.wire.trust import HANDSHAKE_SECONDS, RefusedError, Role, shake_hands

_LINGER_SECONDS = 1.0


@contextlib.contextmanager
def connect(
    address: Address, role: Role, token: bytes, share_key: bytes = b"", packages: bytes = b""
) -> Iterator[Channel]:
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
            session = shake_hands(
                connection, token, Role.CLIENT, role, share_key, files, packages=packages
            )
        except RefusedError as error:
            raise RefusedError(f"The {role.name.lower()} at {address} {error}.") from None
        yield Channel(connection, session)


class Server(Listener):
    """Calls `handle` for each peer that proves the token."""

    def __init__(
        self, address: Address, role: Role, token: bytes, handle: Callable[[Channel], None]
    ) -> None:
        self._role, self._token, self._handle = role, token, handle
        self._tls = tls.configured()
        super().__init__(address)

    def serve(self, connection: socket.socket, peer: Address) -> None:
        _tune(connection)
        admit = functools.partial(self.admit, connection, peer.host)
        try:
            session = shake_hands(
                connection, self._token, self._role, Role.CLIENT, files=self._tls, admit=admit
            )
        except WorkersError as error:  # A refusal, or the TLS files have gone bad since the start.
            why = f"it {error}" if isinstance(error, RefusedError) else str(error).rstrip(".")
            self.log_refusal(peer.host, why)
            _linger(connection)
            return
        try:
            # A dispatcher gets reports and questions, never code or batches.
            self._handle(Channel(connection, session, small=self._role is Role.DISPATCHER))
        except BadFrameError as error:
            self.log_refusal(peer.host, str(error))


def _linger(connection: socket.socket) -> None:
    """Let the peer read why it was refused. To close with bytes unread would reset it first."""
    connection.shutdown(socket.SHUT_WR)
    stream = Stream(connection, time.monotonic() + _LINGER_SECONDS)
    while True:  # Until the `OSError` of a hang-up or of the deadline.
        stream.read(4096)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    linux.notice_a_lost_peer(connection)
