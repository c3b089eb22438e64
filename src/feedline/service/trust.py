"""The shared token, and the handshake in which both ends prove that they hold it.

Workers run whatever Python a trainer sends, so nothing is read from a peer before its proof. Each
end sends a greeting with a fresh nonce; proofs and the connection's keys are HMACs of both
greetings. The client proves first, so that a stranger who connects learns nothing to guess from.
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
from pathlib import Path

from feedline.core.errors import WorkersError
from feedline.core.settings import token_file
from feedline.service.channel import Seal, Seals

PROTOCOL_VERSION = 1
HANDSHAKE_SECONDS = 5.0

_MAGIC = b"FEEDLINE"
_GREETING = struct.Struct("<8sHB?32s64s")  # Magic, version, role, off loopback, nonce, wish.
_PROOF_BYTES = 32


class Role(enum.IntEnum):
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
    connection: socket.socket, token: bytes, ours: Role, theirs: Role, wish: bytes = b""
) -> Seals:
    """Raises `RefusedError` with a clause about the peer, or `OSError` if it went quiet.

    A client's `wish` is up to 64 bytes of text that say which of a worker's processes it wants.
    """
    deadline = time.monotonic() + HANDSHAKE_SECONDS
    is_client = ours is Role.CLIENT
    exposed = not is_loopback(connection.getpeername()[0])
    sent = _GREETING.pack(_MAGIC, PROTOCOL_VERSION, ours, exposed, secrets.token_bytes(32), wish)
    connection.sendall(sent)
    if (magic := _read(connection, len(_MAGIC), deadline)) != _MAGIC:
        raise RefusedError(f"is not Feedline: it sent {magic!r}. Check the host and the port")
    received = magic + _read(connection, _GREETING.size - len(magic), deadline)
    _, version, role, peer_exposed, _, their_wish = _GREETING.unpack(received)
    if version != PROTOCOL_VERSION:
        raise RefusedError(
            f"speaks version {version} of Feedline's protocol, and this process version "
            f"{PROTOCOL_VERSION}. Install the same Feedline everywhere"
        )
    if role != theirs:
        raise RefusedError(f"is not a {theirs.name.lower()}. Check the port")

    def secret(purpose: bytes) -> bytes:
        greetings = sent + received if is_client else received + sent
        return hmac.digest(token, purpose + greetings, "sha256")

    if is_client:
        connection.sendall(secret(b"client proof"))
    proof = _read(connection, _PROOF_BYTES, deadline)
    proven = hmac.compare_digest(proof, secret(b"server proof" if is_client else b"client proof"))
    if not is_client:
        connection.sendall(secret(b"server proof") if proven else bytes(_PROOF_BYTES))
    if not proven:
        raise RefusedError(
            "has another token. Set FEEDLINE_TOKEN to the same value for the dispatcher, the "
            f"workers and the trainers, or give them all the same {token_file()}"
        )
    connection.settimeout(None)
    # Code goes up, and is always signed. Batches come down, and loopback cannot be tampered with.
    up, down = Seal(secret(b"up"), True), Seal(secret(b"down"), exposed or peer_exposed)
    return Seals(up, down) if is_client else Seals(down, up, their_wish.rstrip(b"\0"))


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        connection.settimeout(left)
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
