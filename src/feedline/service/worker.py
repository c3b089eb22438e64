"""A service's worker: reports to the dispatcher, and hands each trainer to a process.

It runs no user code and touches no batch. The process takes the connection over, so a pipeline's
crash, imports and memory end with it.
"""

import ipaddress
import logging
import math
import secrets
import socket
import threading
import time

from feedline.core.errors import WorkersError
from feedline.core.shortage import reason, start_thread, with_fix
from feedline.core.text import counted
from feedline.service.dispatcher import CHECK_DISPATCHER, SILENCE_SECONDS
from feedline.service.hosting import Host
from feedline.service.net.listener import Address
from feedline.service.net.network import Server, connect
from feedline.workers.wire.channel import Channel, hang_up
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import Offer, Report
from feedline.workers.wire.trust import RefusedError, Role, is_loopback, load_token

MAX_JOBS = 16

_HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_DRAIN_SECONDS = 25.0  # Within the 30 s that Kubernetes and Slurm allow by default.

log = logging.getLogger("feedline")


class Worker:
    """What `feedline worker` runs."""

    def __init__(
        self,
        dispatcher: Address,
        processes: int,
        host: str | None = None,
        port: int = 0,
        max_jobs: int = MAX_JOBS,
        name: str = "",
    ) -> None:
        """With no `host`, it listens on the interface by which it reaches the dispatcher."""
        self.is_registered = False
        self._dispatcher, self._processes = dispatcher, processes
        self._host, self._port = host, port
        self._identity = f"{name}/{secrets.token_hex(8)}"  # Whoever starts it knows the name.
        self._token = load_token()
        self._hosting = Host(max_jobs * processes)
        self._server: Server | None = None
        self._reporting: socket.socket | None = None
        self._closing = threading.Event()
        self._drain_until = math.inf

    @property
    def process_ids(self) -> set[int]:
        return self._hosting.process_ids

    @property
    def is_draining(self) -> bool:
        return self._drain_until < math.inf

    def run(self, timeout: float) -> None:
        """Serve until stopped or drained. Only a dispatcher that never answered is given up on."""
        start_thread("drain", self._watch_drain)
        deadline, complained = time.monotonic() + timeout, False
        try:
            while not self._closing.is_set():
                try:
                    with connect(self._dispatcher, Role.DISPATCHER, self._token) as channel:
                        complained = False
                        self._report(channel)
                except (OSError, RefusedError) as error:
                    self.is_registered = False
                    if self._server is None and isinstance(error, RefusedError):
                        raise
                    problem = f"Cannot reach the dispatcher at {self._dispatcher}"
                    if self._server is None and time.monotonic() > deadline:
                        why = with_fix(error, CHECK_DISPATCHER)
                        raise WorkersError(f"{problem} within {timeout:g} s: {why}") from None
                    if not complained and not self._closing.is_set():
                        log.warning("%s: %s. Trying again.", problem, reason(error))
                    complained = True
                self._closing.wait(_RETRY_SECONDS)
        finally:
            self.stop()
            if self._server:
                self._server.close()

    def drain(self) -> None:
        """Take no more requests, and stop once all are answered. A signal handler may call it."""
        self._drain_until = min(self._drain_until, time.monotonic() + _DRAIN_SECONDS)

    def stop(self) -> None:
        self.is_registered = False
        self._closing.set()
        if self._reporting:
            hang_up(self._reporting)

    def _watch_drain(self) -> None:
        while not self._closing.wait(0.1):
            if self.is_draining:
                self._hosting.drain()
                if not self.process_ids or time.monotonic() > self._drain_until:
                    self.stop()

    def _report(self, channel: Channel) -> None:
        self._reporting = channel.socket
        route = channel.socket.getsockname()[0]
        if self._server is None:
            address = Address(route if self._host is None else self._host, self._port)
            self._server = Server(address, Role.WORKER, self._token, self._hosting.serve)
        host, port = self._server.address
        if ipaddress.ip_address(host).is_unspecified:
            host = "" if is_loopback(route) else route
        channel.socket.settimeout(SILENCE_SECONDS)
        offered = counted(self._processes, "process", "processes")
        log.info(
            "Worker on %s, with %s, joined %s.", self._server.address, offered, self._dispatcher
        )
        while not self._closing.is_set():
            offer = Offer(self._identity, host, port, self._processes)
            channel.send(Report(offer, len(self.process_ids), self.is_draining))
            channel.expect(Ready)
            self.is_registered = True
            self._closing.wait(_HEARTBEAT_SECONDS)
