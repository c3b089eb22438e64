"""Does the work before the first batch once for a job: ranks divide it, and exchange the answers.

They meet in the job's store. That only spares work: a rank does whatever no other gives it.
"""

import functools
import hashlib
import math
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
    timeout: float  # The seconds to wait while no rank finishes a request.
    max_age: float = math.inf  # A rank joins no pass that began more seconds ago.
    # Some answers as plain values, or None to keep them back. No pickle is used, since the store
    # asks nobody who they are.
    pack: Callable[[list[Any]], Any] = list
    unpack: Callable[[Any], Iterable[Any] | None] = list


def answers(work: Pass, workers: Workers, team: Team) -> Numbered:
    """Each request's number and answer, in any order."""
    if work.size and (store := team.store):
        lacking = yield from _exchanged(store, work, workers, team)
    else:
        lacking = _from_own_start(range(work.size), team)
    yield from zip(lacking, workers.run(map(work.request, lacking)), strict=True)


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


def _exchanged(
    store: JobStore, work: Pass, workers: Workers, team: Team
) -> Generator[tuple[int, Any], None, list[int]]:
    """A share is done by the first rank to claim it, so none waits for one that is late.

    It returns the numbers of the requests that other ranks have claimed, and not answered.
    """
    name = hashlib.sha256(ascii((team[1:], work.size, work.kind)).encode()).hexdigest()
    prefix = store.key(_next_pass(store, name, work.max_age))
    size = -(-work.size // min(_SHARES_FOR_A_RANK * team.world_size, _SHARES))
    shares = [range(work.size)[start : start + size] for start in range(0, work.size, size)]
    own, others = deque[range](), list[range]()  # One's own stay only until they are posted.
    count_finished = functools.partial(store.values.add, f"{prefix} finished")

    def claimed() -> Iterator[int]:
        for share in _from_own_start(shares, team):
            if store.values.add(f"{prefix} claims {share.start}", 1) == 1:
                own.append(share)
                yield from share
            else:
                others.append(share)

    done: list[Any] = []
    try:
        for answer in workers.run(map(work.request, claimed())):
            number = own[0][len(done)]
            done.append(answer)
            count_finished(1)
            if len(done) == len(own[0]):
                data, done = encoded(work.pack(done)), []
                post(store, f"{prefix} {own.popleft().start}", data)
            yield number, answer
    finally:
        for share in own:  # After an error, which the others then meet for themselves.
            post(store, f"{prefix} {share.start}", b"")
    lacking: list[int] = []
    for place, share in enumerate(others):
        key = f"{prefix} {share.start}"
        if not wait_for(store, [key], work.timeout, lambda: count_finished(0)):
            # That rank is stuck, and may hold more shares.
            return lacking + [number for later in others[place:] for number in later]
        if (plain := posted(store, key)) is None or (given := work.unpack(plain)) is None:
            lacking += share
        else:
            yield from zip(share, given, strict=True)
    return lacking
