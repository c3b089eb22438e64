"""An HTTP port with `/metrics`, `/healthz` and `/readyz`. It asks for no token, and only reads."""

import contextlib
import logging
import socket
import socketserver
import time
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from feedline.core.errors import WorkersError
from feedline.core.shortage import start_thread, with_fix
from feedline.service.net.network import Address

MAX_CLIENTS = 64

_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"

log = logging.getLogger("feedline")


@contextlib.contextmanager
def monitoring(
    address: Address,
    metrics: Callable[[], Iterable[Metric]],
    obstacle: Callable[[], str | None] = lambda: None,
) -> Iterator[Address]:
    """Serve during this block. `obstacle` says why this process is not ready, if it is not."""
    try:
        server = _Server(address, metrics, obstacle)
    except OSError as error:
        fix = "Choose a free --metrics-port, and a --host that belongs to this machine."
        raise WorkersError(f"Cannot serve metrics on {address}: {with_fix(error, fix)}") from None
    with server:
        start_thread("metrics", server.serve_forever, 0.1)
        try:
            yield Address(*server.socket.getsockname()[:2])
        finally:
            server.shutdown()


# Not `HTTPServer`, which looks up its own name, and stalls where DNS does.
class _Server(socketserver.ThreadingTCPServer):
    """Answers a bounded number of scrapes at once."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(
        self,
        address: Address,
        metrics: Callable[[], Iterable[Metric]],
        obstacle: Callable[[], str | None],
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.obstacle, self._metrics = obstacle, metrics
        self._process = ProcessCollector(registry=None)
        self._clients: set[object] = set()
        super().__init__(address, _Handler)

    def collect(self) -> list[Metric]:
        return [*self._metrics(), *self._process.collect()]

    def get_request(self) -> Any:
        try:
            return super().get_request()
        except OSError:
            time.sleep(0.1)  # Out of descriptors. The base class would try again at once, and spin.
            raise

    def verify_request(self, request: object, client_address: object) -> bool:
        self._clients.add(request)
        return len(self._clients) <= MAX_CLIENTS

    def close_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    """Answers one scrape or health check."""

    server: _Server
    timeout = 5.0

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # A probe that has given up.
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self._page(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        log.debug("Metrics port: %r", format % arguments)

    def _page(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, _METRICS, generate_latest(self.server)
        if path == "/readyz" and (obstacle := self.server.obstacle()):
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{obstacle}\n".encode()
        if path in ("/healthz", "/readyz"):
            return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.NOT_FOUND, _TEXT, b"There are /metrics, /healthz and /readyz.\n"
