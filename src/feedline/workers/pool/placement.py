"""Which worker a task must go to, when it is not free to go to any."""

import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from feedline.order.keys import scramble
from feedline.planning.workers import Affinity

W = TypeVar("W", bound=Hashable)

_HOME_SECONDS = 30.0  # Long enough for a new process to import a framework.


class Affinities(Generic[W]):
    """Who has each of a stream's files open, for as long as a planner wants more of it."""

    def __init__(self) -> None:
        self._owners: weakref.WeakKeyDictionary[Affinity, W] = weakref.WeakKeyDictionary()
        self._files: dict[W, weakref.WeakKeyDictionary[Affinity, None]] = {}  # Oldest first.

    def of(self, affinity: Affinity | None) -> W | None:
        return self._owners.get(affinity) if affinity else None

    def count(self, worker: W) -> int:
        return len(self._files[worker])

    def add(self, worker: W) -> None:
        self._files[worker] = weakref.WeakKeyDictionary()
        # A file can be read for hours, so a newcomer takes its share: those least costly to reread.
        while self._owners:
            most = list(self._files[max(self._files, key=self.count)])
            if len(most) <= self.count(worker) + 1:
                break
            self.move(most[-1], worker)

    def remove(self, worker: W) -> None:
        for affinity in list(self._files.pop(worker)):
            del self._owners[affinity]

    def move(self, affinity: Affinity, worker: W) -> None:
        if (old := self.of(affinity)) is not None:
            del self._files[old][affinity]
        self._owners[affinity] = worker
        self._files[worker][affinity] = None


class Homes(Generic[W]):
    """Which worker each `Task.home` is with."""

    def __init__(self) -> None:
        self._counts: dict[W, int] = {}
        self._owners: dict[int, W] = {}
        self._waiting_since: dict[int, float] = {}

    def add(self, worker: W) -> None:
        self._counts[worker] = 0

    def remove(self, worker: W) -> None:
        self._counts.pop(worker, None)
        self._owners = {home: owner for home, owner in self._owners.items() if owner != worker}

    def of(self, home: int, now: float, are_more_coming: bool) -> W | None:
        """None while it waits for a worker of its own."""
        if home not in self._owners and self._counts:
            worker = min(self._counts, key=self._counts.__getitem__)
            waited = now - self._waiting_since.setdefault(home, now)
            if not (self._counts[worker] and are_more_coming and waited < _HOME_SECONDS):
                self._owners[home] = worker
                self._counts[worker] += 1
                del self._waiting_since[home]
        return self._owners.get(home)


class Rendezvous(Generic[W]):
    """Jobs that see the same workers choose alike, and a worker's loss moves only its own keys."""

    def __init__(self) -> None:
        self._numbers: dict[W, int] = {}
        self._table: tuple[list[W], np.ndarray] | None = None

    def set(self, worker: W, number: int | None) -> None:
        """Give a worker the number by which all jobs know it, or with None take it out."""
        if self._numbers.get(worker) != number:
            self._table = None
            if number is None:
                del self._numbers[worker]
            else:
                self._numbers[worker] = number

    def choose(self, key: int) -> W | None:
        if not self._numbers:
            return None
        if self._table is None:
            self._table = list(self._numbers), np.array([*self._numbers.values()], np.uint64)
        workers, numbers = self._table
        return workers[int(scramble(numbers ^ np.uint64(key)).argmax())]
