"""A service's worker: reports to the dispatcher, and starts a process for each connection.

It runs no user code and touches no batch. The process takes the connection over, so a pipeline's
crash, imports and memory end with it.
"""

import ipaddress
import logging
import secrets
import select
import socket
import threading
import time

from feedline.core.errors import WorkersError
from feedline.service.channel import Channel, hang_up
from feedline.service.dispatcher import SILENCE_SECONDS
from feedline.service.messages import Ready
from feedline.service.network import Address, Server, connect, reason
from feedline.service.reports import Offer, Report
from feedline.service.spawn import Spawner
from feedline.service.trust import RefusedError, Role, is_loopback, load_token

_HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_POLL_MILLISECONDS = 100
_HUNG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)

log = logging.getLogger("feedline")


class Worker:
    def __init__(
        self, dispatcher: Address, processes: int, host: str | None = None, port: int = 0
    ) -> None:
        """With no `host`, it listens on the interface by which it reaches the dispatcher."""
        self.process_ids: set[int] = set()
        self._dispatcher, self._processes, self._host, self._port = (
            dispatcher,
            processes,
            host,
            port,
        )
        self._identity = secrets.token_hex(8)
        self._token = load_token()
        self._spawner = Spawner()
        self._server: Server | None = None
        self._reporting: socket.socket | None = None
        self._closing = threading.Event()

    def run(self, patience: float) -> None:
        """Serve until `stop`. Only a dispatcher that has never answered is given up on."""
        deadline, complained = time.monotonic() + patience, False
        try:
            while not self._closing.is_set():
                try:
                    with connect(self._dispatcher, Role.DISPATCHER, self._token) as channel:
                        complained = False
                        self._report(channel)
                except (OSError, RefusedError) as error:
                    if self._server is None and isinstance(error, RefusedError):
                        raise
                    problem = f"Cannot reach the dispatcher at {self._dispatcher}: {reason(error)}."
                    if self._server is None and time.monotonic() > deadline:
                        raise WorkersError(
                            f"{problem} Gave up after {patience:g} s. Check the address, and that "
                            "`feedline dispatcher` runs there, with --host if it is elsewhere."
                        ) from None
                    if not complained and not self._closing.is_set():
                        log.warning("%s Trying again.", problem)
                    complained = True
                self._closing.wait(_RETRY_SECONDS)
        finally:
            if self._server:
                self._server.close()

    def stop(self) -> None:
        self._closing.set()
        if self._reporting:
            hang_up(self._reporting)

    def _report(self, channel: Channel) -> None:
        self._reporting = channel.socket
        route = channel.socket.getsockname()[0]
        if self._server is None:
            address = Address(route if self._host is None else self._host, self._port)
            self._server = Server(address, Role.WORKER, self._token, self._serve)
        host, port = self._server.address
        if ipaddress.ip_address(host).is_unspecified:
            host = "" if is_loopback(route) else route
        channel.socket.settimeout(SILENCE_SECONDS)
        log.info(
            "Worker on %s, with %d processes, joined %s.",
            self._server.address,
            self._processes,
            self._dispatcher,
        )
        while not self._closing.is_set():
            offer = Offer(self._identity, host, port, self._processes)
            channel.send(Report(offer, len(self.process_ids), is_draining=False))
            channel.expect(Ready)
            self._closing.wait(_HEARTBEAT_SECONDS)

    def _serve(self, channel: Channel) -> None:
        # The process would see a hang-up itself, but not while users' code holds its GIL.
        connection = select.poll()
        connection.register(channel.socket, _HUNG_UP)
        try:
            with self._spawner.process(channel) as process:
                self.process_ids.add(process.pid)
                log.info("Process %d serves %s.", process.pid, channel.socket.getpeername()[0])
                while process.poll() is None and not connection.poll(_POLL_MILLISECONDS):
                    pass
                self.process_ids.discard(process.pid)
        except WorkersError as error:
            log.warning("%s", error)
