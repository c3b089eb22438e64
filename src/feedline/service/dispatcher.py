"""The dispatcher: only a directory of workers. Batches never pass through it."""

import logging

from feedline.service.channel import Channel
from feedline.service.messages import Ready
from feedline.service.network import Address, Server
from feedline.service.reports import Directory, Lookup, Offer, Report
from feedline.service.trust import Role, load_token

SILENCE_SECONDS = 10.0

log = logging.getLogger("feedline")


class Dispatcher:
    """Keeps nothing on disk. After a restart, workers report in again and the list fills."""

    def __init__(self, address: Address) -> None:
        self._workers: dict[Channel, Report] = {}
        self._server = Server(address, Role.DISPATCHER, load_token(), self._serve)
        self.address = self._server.address

    def close(self) -> None:
        self._server.close()

    def _serve(self, channel: Channel) -> None:
        channel.socket.settimeout(SILENCE_SECONDS)
        try:
            while isinstance(message := channel.receive().message, Report | Lookup):
                if isinstance(message, Lookup):
                    reports = self._workers.copy().values()
                    channel.send(Directory("", [r.offer for r in reports if not r.is_draining]))
                    continue
                if channel not in self._workers:
                    offer = message.offer
                    log.info("%s joined with %d processes.", self._name(offer), offer.processes)
                self._workers[channel] = message
                channel.send(Ready())
        finally:
            if worker := self._workers.pop(channel, None):
                log.info("%s left.", self._name(worker.offer))

    def _name(self, worker: Offer) -> str:
        return f"The worker at {Address(worker.host or self.address.host, worker.port)}"
