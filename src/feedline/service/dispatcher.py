"""The dispatcher: only a directory of workers and jobs. Batches never pass through it.

An entry lasts as long as the connection that made it. Connections are numbered as they come. A peer
that reconnects may still have an old one that looks alive, so the entry of the later one is kept.
"""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from feedline.core.text import counted
from feedline.service.net.listener import Address
from feedline.service.net.network import Server
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import (
    Activity,
    Directory,
    Inquiry,
    Offer,
    Overview,
    Progress,
    Report,
)
from feedline.workers.wire.trust import Role, load_token

T = TypeVar("T")

SILENCE_SECONDS = 10.0
CHECK_DISPATCHER = (
    "Check the address, and that `feedline dispatcher` runs there, with --host if this is another "
    "machine."
)

_RATE_SECONDS = 5.0
_MAX_HISTORY = 100

log = logging.getLogger("feedline")


class Dispatcher:
    """Keeps nothing on disk. After a restart, all report in again and the directory fills."""

    def __init__(self, address: Address) -> None:
        self._connections, self._lock = itertools.count(), threading.Lock()
        self._workers: dict[int, Report] = {}
        self._ranks: dict[int, deque[Progress]] = {}
        self._offers: list[Offer] = []  # A new list after each change.
        self.address = address  # For a peer that is served before the next line returns.
        self._server = Server(address, Role.DISPATCHER, load_token(), self._serve)
        self.address = self._server.address

    def overview(self) -> Overview:
        with self._lock:
            ranks = [Activity(history[0], history[-1]) for history in self._ranks.values()]
            return Overview([*self._workers.values()], ranks)

    def close(self) -> None:
        self._server.close()

    def _serve(self, channel: Channel) -> None:
        channel.socket.settimeout(SILENCE_SECONDS)
        connection, sent = next(self._connections), None
        try:
            while isinstance(message := channel.receive().message, Report | Progress | Inquiry):
                if isinstance(message, Report):
                    self._note_report(connection, message)
                    channel.send(Ready())
                elif isinstance(message, Progress):
                    self._note_progress(connection, message)
                    channel.send(Directory(None if (offers := self._offers) is sent else offers))
                    sent = offers
                else:
                    channel.send(self.overview())
        finally:
            with self._lock:
                self._ranks.pop(connection, None)
                worker = self._workers.pop(connection, None)
            if worker:
                self._note_change(worker.offer, "left")

    def _note_report(self, connection: int, report: Report) -> None:
        offer = report.offer

        def is_same(other: Report) -> bool:  # One that restarts has its old port, perhaps.
            there = other.offer
            is_at_same_place = (there.host, there.port) == (offer.host, offer.port)
            return there.identity == offer.identity or is_at_same_place

        with self._lock:
            last = self._workers.get(connection)
            if not (last or _displace(self._workers, connection, is_same)):
                return
            self._workers[connection] = report
        if last is None:
            offered = counted(offer.processes, "process", "processes")
            self._note_change(offer, f"joined with {offered}")
        elif report.is_draining and not last.is_draining:
            self._note_change(offer, "is draining")

    def _note_change(self, offer: Offer, change: str) -> None:
        with self._lock:
            self._offers = [each.offer for each in self._workers.values() if not each.is_draining]
        address = Address(offer.host or self.address.host, offer.port)
        log.info("The worker at %s %s.", address, change)

    def _note_progress(self, connection: int, progress: Progress) -> None:
        def is_same(history: deque[Progress]) -> bool:
            return history[0].identity == progress.identity

        with self._lock:
            if connection in self._ranks or _displace(self._ranks, connection, is_same):
                history = self._ranks.setdefault(connection, deque(maxlen=_MAX_HISTORY))
                history.append(progress)
                while len(history) > 2 and progress.seconds - history[1].seconds >= _RATE_SECONDS:
                    history.popleft()


def _displace(entries: dict[int, T], connection: int, is_same: Callable[[T], bool]) -> bool:
    """Remove a peer's other entries, unless one of them is of a later connection."""
    others = [number for number, entry in entries.items() if is_same(entry)]
    if any(number > connection for number in others):
        return False
    for number in others:
        del entries[number]
    return True
