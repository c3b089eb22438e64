"""Sockets to web servers, kept alive between requests."""

import atexit
import base64
import contextlib
import functools
import os
import socket
import ssl
import threading
import time
import urllib.request
from typing import NamedTuple
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.settings import io_timeout
from feedline.storage.parallel import AT_ONCE
from feedline.storage.remote.replies import is_passing

_IDLE_SECONDS = 30  # Gateways forget quiet connections, and tell neither end.
_RECORD_BYTES = 16 * 1024  # Asking for less would leave bytes within TLS, where `poll` is blind.
_MAX_HEAD_BYTES = 256 * 1024


class Origin(NamedTuple):
    secure: bool
    host: str
    port: int


class Connection:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.idle_since = 0.0
        self.unread = b""
        self.proxy_headers: str | None = None  # Set if requests go to a proxy as they are.
        proxy = _proxy(origin)
        address = (proxy.hostname, proxy.port or 80) if proxy else (origin.host, origin.port)
        self.socket = socket.create_connection(address, io_timeout())
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if proxy and origin.secure:
                self._tunnel(proxy)
            elif proxy:
                self.proxy_headers = credentials("Proxy-Authorization", proxy)
            if origin.secure:
                context = _tls(os.environ.get("SSL_CERT_FILE"))
                self.socket = context.wrap_socket(self.socket, server_hostname=origin.host)
        except BaseException:
            self.close()
            raise

    def read(self, limit: int) -> bytes:
        data = self.unread or self.socket.recv(max(limit, _RECORD_BYTES))
        self.unread = data[limit:]
        return data[:limit]

    def read_until(self, end: bytes) -> bytes:
        while (found := self.unread.find(end)) < 0:
            if len(self.unread) > _MAX_HEAD_BYTES:
                raise ValueError
            if not (more := self.socket.recv(_RECORD_BYTES)):
                raise ConnectionResetError(0, "the server closed the connection")
            self.unread += more
        data, self.unread = self.unread[:found], self.unread[found + len(end) :]
        return data

    def release(self) -> None:
        """Keep it for the next request."""
        self.idle_since = time.monotonic()
        with _guard:
            _idle.append(self)
            if len(_idle) > AT_ONCE:
                _idle.pop(0).close()

    def close(self) -> None:
        self.socket.close()

    def _tunnel(self, proxy: SplitResult) -> None:
        host = f"[{self.origin.host}]" if ":" in self.origin.host else self.origin.host
        target = f"{host}:{self.origin.port}"
        headers = f"Host: {target}\r\n{credentials('Proxy-Authorization', proxy)}"
        self.socket.sendall(f"CONNECT {target} HTTP/1.1\r\n{headers}\r\n".encode())
        status = int(self.read_until(b"\r\n\r\n")[9:12])
        answer = f"the proxy in https_proxy answered {status}"
        if is_passing(status):
            raise OSError(0, answer)
        if status // 100 != 2:
            raise FeedlineError(
                f"Cannot reach {target}: {answer}. Check its user and password, or name the host "
                "in no_proxy."
            )


_idle: list[Connection] = []
_guard = threading.Lock()


def idle_connection(origin: Origin) -> Connection | None:
    with _guard:
        while _idle and time.monotonic() - _idle[0].idle_since > _IDLE_SECONDS:
            _idle.pop(0).close()
        for number in range(len(_idle) - 1, -1, -1):
            if _idle[number].origin == origin:
                return _idle.pop(number)
    return None


def credentials(header: str, url: SplitResult) -> str:
    if url.username is None:
        return ""
    pair = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return f"{header}: Basic {base64.b64encode(pair).decode()}\r\n"


def _proxy(origin: Origin) -> SplitResult | None:
    scheme = "https" if origin.secure else "http"
    proxy = urllib.request.getproxies_environment().get(scheme)
    if not proxy or urllib.request.proxy_bypass(f"{origin.host}:{origin.port}"):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        # Any other kind would be sent its password in plain HTTP.
        if parts.scheme == "http" and parts.hostname and parts.port != 0:
            return parts
    raise UsageError(
        f"{scheme}_proxy is not of the form http://HOST:PORT, the only kind of proxy that Feedline "
        f"uses for web servers. Change it, or name {origin.host} in no_proxy."
    )


@functools.cache
def _tls(authorities: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authorities or None)
    except (FileNotFoundError, IsADirectoryError, PermissionError, ssl.SSLError):
        raise UsageError(
            f"SSL_CERT_FILE={authorities!r} is not a readable file of PEM certificates. Fix it, "
            "or unset it."
        ) from None


def _close_idle() -> None:
    global _guard
    _guard = threading.Lock()  # In a forked child, no thread is left to release the old one.
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_close_idle)
atexit.register(_close_idle)
