"""The dispatcher: only a directory of workers and jobs. Batches never pass through it."""

import itertools
import logging
import threading

from feedline.service.directory import Registry
from feedline.service.net.network import Address, Server
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import Directory, Inquiry, Lookup, Offer, Overview, Report
from feedline.workers.wire.trust import Role, load_token

SILENCE_SECONDS = 10.0
CHECK_DISPATCHER = (
    "Check the address, and that `feedline dispatcher` runs there, with --host if this is another "
    "machine."
)

log = logging.getLogger("feedline")


class Dispatcher:
    """Keeps nothing on disk. After a restart, all report in again and the directory fills."""

    def __init__(self, address: Address) -> None:
        self._register, self._lock = Registry(), threading.Lock()
        self._connections = itertools.count()
        self.address = address  # For a peer that is served before the next line returns.
        self._server = Server(address, Role.DISPATCHER, load_token(), self._serve)
        self.address = self._server.address

    def overview(self) -> Overview:
        with self._lock:
            return self._register.overview()

    def close(self) -> None:
        self._server.close()

    def _serve(self, channel: Channel) -> None:
        channel.socket.settimeout(SILENCE_SECONDS)
        connection = next(self._connections)
        try:
            while isinstance(message := channel.receive().message, Report | Lookup | Inquiry):
                channel.send(self._answer(connection, message))
        finally:
            with self._lock:
                worker = self._register.forget(connection)
            if worker:
                log.info("%s left.", self._name(worker.offer))

    def _answer(
        self, connection: int, message: Report | Lookup | Inquiry
    ) -> Ready | Directory | Overview:
        with self._lock:
            if isinstance(message, Inquiry):
                return self._register.overview()
            if isinstance(message, Lookup):
                return self._register.look_up(connection, message)
            last = self._register.report(connection, message)
        if last is None:
            offer = message.offer
            log.info("%s joined with %d processes.", self._name(offer), offer.processes)
        elif message.is_draining and not last.is_draining:
            log.info("%s is draining.", self._name(message.offer))
        return Ready()

    def _name(self, worker: Offer) -> str:
        return f"The worker at {Address(worker.host or self.address.host, worker.port)}"
