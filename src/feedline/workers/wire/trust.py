"""The shared token, and the handshake in which both ends prove that they hold it.

Workers run whatever Python a trainer sends, so nothing is read from a peer before its proof. Each
end sends a greeting with a fresh nonce; proofs and the connection's keys are HMACs of both
greetings. The client proves first, so that a stranger who connects learns nothing to guess from.

With TLS, the proofs travel in a session of their own and cover its certificates too. So a bad
certificate is refused here, like any other fault, and an eavesdropper has nothing to guess from
either. A session cannot be handed to another process, so `Channel` starts a second for the frames.
"""

import contextlib
import enum
import hmac
import ipaddress
import os
import secrets
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from feedline.core.errors import WorkersError
from feedline.core.settings import token_file
from feedline.workers.wire import tls
from feedline.workers.wire.messages import MacKey, Session
from feedline.workers.wire.stream import Stream

PROTOCOL_VERSION = 5
HANDSHAKE_SECONDS = 5.0

_MAGIC = b"FEEDLINE"
_OPENING = struct.Struct("<8sH")  # Magic and version. Every version of the protocol starts so.
_GREETING = struct.Struct("<8sHB??32s")  # The opening, role, off loopback, TLS, nonce.
_WISHES = struct.Struct("64s128s")  # A client's share key and packages.
_PROOF_BYTES = 32


class Role(enum.IntEnum):
    """What each end of a connection says that it is."""

    CLIENT = 0
    DISPATCHER = 1
    WORKER = 2


class RefusedError(WorkersError):
    """The peer answered, and trying again would give the same answer."""


def load_token() -> bytes:
    """FEEDLINE_TOKEN, or the token in the user's file, which is made on first use."""
    if token := os.environ.get("FEEDLINE_TOKEN", "").strip():
        return os.fsencode(token)
    path = token_file()
    try:
        if not path.exists():
            _create_token(path)
        is_exposed, stored = path.stat().st_mode & 0o077, path.read_bytes().strip()
    except OSError as error:
        raise WorkersError(
            f"Cannot keep a token in {path}: {error.strerror}. Set FEEDLINE_TOKEN to a long random "
            "string, the same for the dispatcher, the workers and the trainers."
        ) from None
    if is_exposed or not stored:
        fault = "is empty" if not stored else "is open to other users"
        raise WorkersError(
            f"The token in {path} {fault}, and whoever has it can run code on your workers. "
            "Delete the file to have a new one made, or set FEEDLINE_TOKEN."
        )
    return stored


def _create_token(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Readable by its owner only.
        print(secrets.token_hex(32), file=draft, flush=True)
        with contextlib.suppress(FileExistsError):  # Of several first uses at once, one wins.
            os.link(draft.name, path)


def shake_hands(
    connection: socket.socket,
    token: bytes,
    ours: Role,
    theirs: Role,
    share_key: bytes = b"",
    files: tls.Files | None = None,
    admit: Callable[[], bool] = lambda: True,
    packages: bytes = b"",
) -> Session:
    """Raises `RefusedError` with a clause about the peer, or `OSError` if it went quiet.

    A client's `share_key` is up to 64 bytes of text, which name the process that it wants. Its
    `packages` are those that the process should start with.
    A server's `admit` is asked whether there is room for a client that has proven the token.
    """
    deadline = time.monotonic() + HANDSHAKE_SECONDS
    wire = Stream(connection, deadline)
    is_client = ours is Role.CLIENT
    transcript, is_exposed = _greet(wire, ours, theirs, files is not None)
    parameters = None
    try:
        if files:
            wire = tls.Tunnel(connection, files, not is_client, deadline)
            parameters = tls.Parameters(files, not is_client, peer=wire.start())
            transcript += _clients_first(is_client, wire.our_digest, parameters.peer)
        wishes = _WISHES.pack(share_key, packages) if is_client else wire.read(_WISHES.size)

        def secret(purpose: bytes) -> bytes:
            return hmac.digest(token, purpose + transcript + wishes, "sha256")

        proven = _ask(wire, secret, wishes) if is_client else _answer(wire, secret, admit)
    except OSError as error:
        if files and (complaint := tls.complaint(error)):
            raise RefusedError(complaint) from None
        raise
    if not proven:
        raise RefusedError(
            "has another token. Set FEEDLINE_TOKEN to the same value for the dispatcher, the "
            f"workers and the trainers, or give them all the same {token_file()}"
        )
    connection.settimeout(None)
    # Code goes up, and is always signed. Batches come down, and need no second pass over their
    # bytes where they cannot be tampered with: on loopback, or in TLS between proven certificates.
    up, down = MacKey(secret(b"up"), True), MacKey(secret(b"down"), is_exposed and not files)
    if is_client:
        return Session(up, down, b"", parameters)
    share_key, packages = (wish.rstrip(b"\0") for wish in _WISHES.unpack(wishes))
    return Session(down, up, share_key, parameters, packages)


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _greet(wire: Stream, ours: Role, theirs: Role, has_tls: bool) -> tuple[bytes, bool]:
    """Both greetings, and whether either end sees the other off loopback."""
    exposed = not is_loopback(wire.socket.getpeername()[0])
    nonce = secrets.token_bytes(32)
    wire.send(sent := _GREETING.pack(_MAGIC, PROTOCOL_VERSION, ours, exposed, has_tls, nonce))
    if (received := wire.read(len(_MAGIC))) != _MAGIC:
        raise RefusedError(f"is not Feedline: it sent {received!r}. Check the host and the port")
    received += wire.read(_OPENING.size - len(received))
    if (version := _OPENING.unpack(received)[1]) != PROTOCOL_VERSION:
        raise RefusedError(
            f"speaks version {version} of Feedline's protocol, and this process version "
            f"{PROTOCOL_VERSION}. Install the same Feedline everywhere"
        )
    received += wire.read(_GREETING.size - len(received))
    _, _, role, peer_exposed, peer_has_tls, _ = _GREETING.unpack(received)
    if role != theirs:
        raise RefusedError("turns out to be another part of Feedline. Check the port")
    if peer_has_tls != has_tls:
        difference = "does not use TLS, and this process does"
        raise RefusedError(
            f"{difference if has_tls else 'uses TLS, and this process does not'}. Set "
            "FEEDLINE_TLS_CERT for the dispatcher, the workers and the trainers, or for none"
        )
    return _clients_first(ours is Role.CLIENT, sent, received), exposed or peer_exposed


def _ask(wire: Stream, secret: Callable[[bytes], bytes], wishes: bytes) -> bool:
    wire.send(wishes + secret(b"client proof"))
    if hmac.compare_digest(proof := wire.read(_PROOF_BYTES), secret(b"server is full")):
        raise ConnectionRefusedError("it has no room for another connection (see its log)")
    return hmac.compare_digest(proof, secret(b"server proof"))


def _answer(wire: Stream, secret: Callable[[bytes], bytes], admit: Callable[[], bool]) -> bool:
    if not hmac.compare_digest(wire.read(_PROOF_BYTES), secret(b"client proof")):
        wire.send(bytes(_PROOF_BYTES))
        return False
    if not admit():
        wire.send(secret(b"server is full"))
        raise ConnectionRefusedError("there is no room for it")
    wire.send(secret(b"server proof"))
    return True


def _clients_first(is_client: bool, ours: bytes, theirs: bytes) -> bytes:
    return ours + theirs if is_client else theirs + ours
