"""TLS 1.3 over a socket that it does not own, with a certificate at each end.

Workers have no stable names, so none is checked. Instead the token's proofs cover both
certificates, which ties each to its holder. `ssl` is slow to import, and most runs never need it.
"""

import contextlib
import hashlib
import os
import re
import socket
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from feedline.core.errors import WorkersError
from feedline.workers.wire.stream import Stream

if TYPE_CHECKING:
    import ssl

_SETTINGS = ("FEEDLINE_TLS_CERT", "FEEDLINE_TLS_KEY", "FEEDLINE_TLS_CA")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_CHUNK_BYTES = 256 * 1024  # Few system calls, and the copies stay in the processor's cache.


class Files(msgspec.Struct, frozen=True):
    """Where one end's certificates lie."""

    certificate: bytes
    key: bytes
    authority: bytes


class Parameters(msgspec.Struct, frozen=True):
    """All that a process needs to start TLS on a connection that another has accepted."""

    files: Files
    is_server: bool
    peer: bytes  # The digest of the certificate that the peer's proof covered.


def configured() -> Files | None:
    """The files that the environment names, checked, or None if TLS is off."""
    certificate, key, authority = (os.environ.get(name) for name in _SETTINGS)
    if not certificate:
        if key or authority:
            raise WorkersError(
                f"{_SETTINGS[1 if key else 2]} is set but FEEDLINE_TLS_CERT is not, and with TLS "
                "every side shows a certificate. Set it too, or unset both to go without TLS."
            )
        return None
    paths = (certificate, key or certificate, authority or certificate)
    files = Files(*(os.fsencode(os.path.abspath(os.path.expanduser(path))) for path in paths))
    _load(files, is_server=False)
    return files


def complaint(error: OSError) -> str | None:
    """A clause about the peer, if trying again would end in the same way."""
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a TLS certificate that is not trusted here ({error.verify_message}). Give it a "
            "current one, which FEEDLINE_TLS_CA here holds or has signed"
        )
    alert = (error.reason or "") if isinstance(error, ssl.SSLError) else ""
    if re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA|DECRYPT_ERROR)", alert):
        why = alert.partition("ALERT_")[2].replace("_", " ").lower()
        return (
            f"does not trust the TLS certificate shown to it ({why}). Set FEEDLINE_TLS_CERT here "
            "to a current one, which FEEDLINE_TLS_CA there holds or has signed"
        )
    return None


class Tunnel(Stream):
    """One thread may send while another receives. Its state cannot leave this process."""

    def __init__(
        self, connection: socket.socket, files: Files, is_server: bool, deadline: float
    ) -> None:
        import ssl

        super().__init__(connection, deadline)
        context, self.our_digest = _load(files, is_server)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._starved = ssl.SSLWantReadError
        self._lock = threading.Lock()  # For the three above. Never held while on the socket.
        self._arrived = memoryview(bytearray(_CHUNK_BYTES))

    def start(self) -> bytes:
        """Shake hands, before any other use. Returns the digest of the peer's certificate."""
        while True:
            try:
                self._tls.do_handshake()
            except self._starved:
                super().send(self._outgoing.read())
                self._pull()
            except OSError:
                with contextlib.suppress(OSError):  # The alert tells the peer why.
                    super().send(self._outgoing.read())
                raise
            else:
                super().send(self._outgoing.read())
                return hashlib.sha256(self._tls.getpeercert(binary_form=True) or b"").digest()

    def send(self, *pieces: bytes | memoryview, descriptors: Sequence[int] = ()) -> None:
        for view in (memoryview(piece) for piece in pieces):
            for start in range(0, len(view), _CHUNK_BYTES):
                with self._lock:
                    self._tls.write(view[start : start + _CHUNK_BYTES])
                    records = self._outgoing.read()
                super().send(records)

    def fill(self, view: memoryview) -> None:
        while view:
            try:
                with self._lock:  # With a buffer, `read` returns a count.
                    count: int = self._tls.read(len(view), view)  # type: ignore[assignment]
            except self._starved:
                self._pull()
                continue
            if not count:
                raise ConnectionError("the connection was closed")
            view = view[count:]

    def _pull(self) -> None:
        count = self._receive(self._arrived)
        with self._lock:
            self._incoming.write(self._arrived[:count])


def _load(files: Files, is_server: bool) -> tuple["ssl.SSLContext", bytes]:
    """The files are read for each connection, so a renewed certificate needs no restart."""
    import ssl

    contents = []
    for setting, path in zip(_SETTINGS, msgspec.structs.astuple(files), strict=True):
        try:
            with open(path, "rb") as file:
                contents.append(file.read())
        except OSError as error:
            raise WorkersError(
                f"Cannot read {os.fsdecode(path)}: {error.strerror}. Set {setting} to a PEM file "
                "that this user can read."
            ) from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Trust a listed one, whoever signed it.
    if is_server:
        context.num_tickets = 0
    if not (ours := _CERTIFICATE.search(contents[0])):
        raise _no_certificate(files.certificate, "FEEDLINE_TLS_CERT")
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(files.certificate, files.key, password=b"")
    except OSError:
        raise WorkersError(
            f"{os.fsdecode(files.key)} holds no usable key for the certificate in "
            f"{os.fsdecode(files.certificate)}. Set FEEDLINE_TLS_KEY to that certificate's private "
            "key, as PEM and with no password."
        ) from None
    try:
        context.load_verify_locations(files.authority)
    except OSError:
        raise _no_certificate(files.authority, "FEEDLINE_TLS_CA") from None
    return context, hashlib.sha256(ssl.PEM_cert_to_DER_cert(ours[0].decode())).digest()


def _no_certificate(path: bytes, setting: str) -> WorkersError:
    return WorkersError(
        f"{os.fsdecode(path)} holds no certificate. Set {setting} to a PEM file, which has the "
        "line '-----BEGIN CERTIFICATE-----'."
    )
