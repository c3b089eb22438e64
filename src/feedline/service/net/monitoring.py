"""An HTTP port with `/metrics`, `/healthz` and `/readyz`. It asks for no token, and only reads."""

import logging
import socket
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from feedline.service.net.listener import Address, Listener

_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"

log = logging.getLogger("feedline")


class MetricsPort(Listener):
    """Answers scrapes and health checks. `obstacle` says why this process is not ready, if so."""

    purpose, option, max_unproven = "serve metrics", "--metrics-port", 64

    def __init__(
        self,
        address: Address,
        metrics: Callable[[], Iterable[Metric]],
        obstacle: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.obstacle, self._metrics = obstacle, metrics
        self._process = ProcessCollector(registry=None)
        super().__init__(address)

    def collect(self) -> list[Metric]:
        return [*self._metrics(), *self._process.collect()]

    def serve(self, connection: socket.socket, peer: Address) -> None:
        _Handler(connection, peer, self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    """Answers one request."""

    server: MetricsPort  # type: ignore[assignment]
    timeout = 5.0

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
