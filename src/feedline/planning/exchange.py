"""Does the work before the first batch once for a job: ranks divide it, and exchange the answers.

They meet in the job's store. That only spares work: a rank does whatever no other gives it.
"""

import hashlib
import math
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from feedline.core.job_store import JobStore, job_store, wait_for
from feedline.pipeline.request import Request
from feedline.planning.workers import Workers

Numbered = Iterator[tuple[int, Any]]

_SHARES_FOR_A_RANK, _SHARES = 4, 256  # Each rank asks the store about each share.
_PIECE_BYTES = 2 << 20  # torch's store takes no value over 8 MiB, and JAX's none over 4.

_passes: Counter[str] = Counter()  # Of each kind so far. A later one may meet other files.


class Team(NamedTuple):
    """The ranks that make the same passes."""

    rank: int = 0
    world_size: int = 1
    digest: str = ""  # Of the code that measures. Ranks exchange answers only if theirs are equal.

    @property
    def store(self) -> JobStore | None:
        return job_store() if self.world_size > 1 else None


ALONE = Team()


def whole_job() -> Team:
    """For questions outside a loader. Their passes are counted apart from loaders'."""
    return Team(store.rank, store.size, "no loader") if (store := job_store()) else ALONE


class Pass(NamedTuple):
    """Numbered requests, whose answers are the same on every rank."""

    kind: str  # All that decides the answers.
    size: int
    request: Callable[[int], Request]
    # Some answers as plain values, or None to keep them back. No pickle is used, since the store
    # asks nobody who they are.
    pack: Callable[[list[Any]], Any]
    unpack: Callable[[Any], Iterable[Any] | None]
    patience: float  # The seconds to wait while no rank finishes a request.
    max_age: float = math.inf  # A rank joins no pass that began more seconds ago.


def answers(work: Pass, workers: Workers, team: Team) -> Numbered:
    """Each request's number and answer, in any order."""
    if work.size and (store := team.store):
        name = hashlib.sha256(ascii((team[1:], work.size, work.kind)).encode()).hexdigest()
        exchange = _Exchange(store, _next_pass(store, name, work.max_age), work, workers)
        size = -(-work.size // min(_SHARES_FOR_A_RANK * team.world_size, _SHARES))
        shares = [range(work.size)[start : start + size] for start in range(0, work.size, size)]
        return exchange.run(_from_own_start(shares, team))
    numbers = _from_own_start(range(work.size), team)
    return zip(numbers, workers.run(map(work.request, numbers)), strict=True)


def encoded(value: Any) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def post(store: JobStore, key: str, data: bytes) -> None:
    """Of any size. The key itself is set last, to the number of pieces."""
    starts = range(0, len(data), _PIECE_BYTES)
    for number, start in enumerate(starts):
        store.values.set(f"{key} {number}", data[start : start + _PIECE_BYTES])
    store.values.set(key, b"%d" % len(starts))


def posted(store: JobStore, key: str) -> Any:
    """The value that was `encoded` and posted under a key that is set."""
    pieces = [store.values.get(f"{key} {n}") for n in range(int(store.values.get(key)))]
    return msgspec.msgpack.decode(zlib.decompress(b"".join(pieces))) if pieces else None


def _next_pass(store: JobStore, name: str, max_age: float) -> str:
    """A rank that has made fewer than another must not be given that one's old answers."""
    while True:
        _passes[name] += 1
        numbered, now = f"pass {name} {_passes[name]}", time.time()
        if now - float(store.values.compare_set(store.key(numbered), "", str(now))) <= max_age:
            return numbered


def _from_own_start(items: Sequence[Any], team: Team) -> list[Any]:
    """A rank starts at the same place in every run, and so finds its share in its host's cache."""
    start = len(items) * team.rank // team.world_size
    return [*items[start:], *items[:start]]


class _Exchange:
    """A share is done by the first rank to claim it, so none waits for one that is late."""

    def __init__(self, store: JobStore, name: str, work: Pass, workers: Workers) -> None:
        self._store, self._name, self._work, self._workers = store, name, work, workers
        self._own: deque[range] = deque()  # Claimed, and not yet posted.
        self._others: dict[str, range] = {}

    def run(self, shares: list[range]) -> Numbered:
        yield from self._own_shares(shares)
        lacking: list[int] = []
        keys, work = list(self._others), self._work
        for place, key in enumerate(keys):
            if not wait_for(self._store, [key], work.patience, lambda: self._finished(0)):
                # That rank is stuck, and may hold more shares.
                lacking += (number for later in keys[place:] for number in self._others[later])
                break
            plain = posted(self._store, key)
            if plain is None or (given := work.unpack(plain)) is None:
                lacking += self._others[key]
            else:
                yield from zip(self._others[key], given, strict=True)
        yield from zip(lacking, self._workers.run(map(work.request, lacking)), strict=True)

    def _own_shares(self, shares: list[range]) -> Numbered:
        numbers = (number for share in shares if self._claim(share) for number in share)
        done: list[Any] = []
        try:
            for answer in self._workers.run(map(self._work.request, numbers)):
                number = self._own[0][len(done)]
                done.append(answer)
                self._finished(1)
                if len(done) == len(self._own[0]):
                    data, done = encoded(self._work.pack(done)), []
                    post(self._store, self._key(self._own.popleft().start), data)
                yield number, answer
        finally:
            for share in self._own:  # After an error, which the others then meet for themselves.
                post(self._store, self._key(share.start), b"")

    def _claim(self, share: range) -> bool:
        if is_first := self._store.values.add(self._key(f"claims {share.start}"), 1) == 1:
            self._own.append(share)
        else:
            self._others[self._key(share.start)] = share
        return bool(is_first)

    def _finished(self, requests: int) -> int:
        """By all ranks so far."""
        return int(self._store.values.add(self._key("finished"), requests))

    def _key(self, what: object) -> str:
        return self._store.key(f"{self._name} {what}")
