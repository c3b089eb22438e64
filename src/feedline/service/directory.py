"""What the dispatcher knows, with no I/O. An entry lasts as long as the connection that made it.

Connections are numbered as they come. A peer that reconnects may still have an old connection that
looks alive, so of two entries for one peer, that of the later connection is kept.
"""

import secrets
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from feedline.workers.wire.reports import (
    Activity,
    Directory,
    Lookup,
    Offer,
    Overview,
    Progress,
    Report,
)

T = TypeVar("T")

RATE_SECONDS = 5.0

_MAX_HISTORY = 100


class Registry:
    """The workers and ranks that have reported in."""

    def __init__(self) -> None:
        self._workers: dict[int, Report] = {}
        self._ranks: dict[int, deque[Progress]] = {}
        # Random, so that no edition from before a restart can pass for one of these.
        self._run, self._changes = secrets.token_hex(8), 0
        self._offers: list[Offer] | None = None  # None after a change, until they are asked for.

    def report(self, connection: int, report: Report) -> Report | None:
        """Note a worker's heartbeat. Returns its last one, or None if it is new."""
        last, offer = self._workers.get(connection), report.offer

        def is_same(other: Report) -> bool:  # One that restarts has its old port, perhaps.
            there = other.offer
            is_at_same_place = (there.host, there.port) == (offer.host, offer.port)
            return there.identity == offer.identity or is_at_same_place

        if last is None and not _displace(self._workers, connection, is_same):
            return report
        self._workers[connection] = report
        if last is None or (last.offer, last.is_draining) != (offer, report.is_draining):
            self._note_change()
        return last

    def look_up(self, connection: int, lookup: Lookup) -> Directory:
        self._note_progress(connection, lookup.progress)
        edition = f"{self._run}-{self._changes}"
        if lookup.edition == edition:
            return Directory(edition, None)
        if self._offers is None:
            self._offers = [each.offer for each in self._workers.values() if not each.is_draining]
        return Directory(edition, self._offers)

    def forget(self, connection: int) -> Report | None:
        """Returns the last heartbeat, if a worker has left with this connection."""
        self._ranks.pop(connection, None)
        if worker := self._workers.pop(connection, None):
            self._note_change()
        return worker

    def overview(self) -> Overview:
        ranks = [Activity(history[0], history[-1]) for history in self._ranks.values()]
        return Overview([*self._workers.values()], ranks)

    def _note_change(self) -> None:
        self._changes, self._offers = self._changes + 1, None

    def _note_progress(self, connection: int, progress: Progress) -> None:
        if connection not in self._ranks:
            if not _displace(self._ranks, connection, lambda h: h[0].identity == progress.identity):
                return
            self._ranks[connection] = deque(maxlen=_MAX_HISTORY)
        history = self._ranks[connection]
        history.append(progress)
        while len(history) > 2 and progress.seconds - history[1].seconds >= RATE_SECONDS:
            history.popleft()


def _displace(entries: dict[int, T], connection: int, is_same: Callable[[T], bool]) -> bool:
    """Remove a peer's other entries, unless one of them is of a later connection."""
    others = [number for number, entry in entries.items() if is_same(entry)]
    if any(number > connection for number in others):
        return False
    for number in others:
        del entries[number]
    return True
