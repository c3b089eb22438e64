"""Runs a measuring pass once for a job: its ranks divide the blocks, and exchange the answers.

Ranks on one host, or on one service, meet in the workers' cache. Those of torch.distributed also
meet in its store. Either only spares work: a rank measures whatever no other gives it.
"""

import hashlib
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core.job_store import JobStore, job_store, wait_for
from feedline.core.progress import with_progress
from feedline.pipeline.request import Block, Measure
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import Fault

Numbered = Iterator[tuple[int, Block]]

_SHARES_FOR_A_RANK, _SHARES = 4, 256  # Each rank asks the store about each share.
_MAX_SAMPLES_IN_A_SHARE = 2**18  # The store takes no value over 8 MiB.
_PATIENCE_SECONDS = 60.0  # While no rank finishes a block.

_passes: Counter[str] = Counter()  # Of each kind so far. A later one may meet other files.


class Team(NamedTuple):
    """The ranks that make the same passes."""

    rank: int = 0
    world_size: int = 1
    digest: str = ""  # Of the code that measures. Ranks exchange answers only if theirs are equal.


def measured(
    request: Callable[[int], Measure], starts: range, workers: Workers, team: Team, kind: str
) -> Numbered:
    """Each block's number and answer, in any order. `kind` is all else that decides them."""
    count = len(starts)
    if team.world_size > 1 and count and (store := job_store()):
        _passes[name := hashlib.sha256(f"{team[1:]} {starts} {kind}".encode()).hexdigest()] += 1
        exchange = _Exchange(store, f"measure {name} {_passes[name]}", request, workers)
        blocks = exchange.run(_shares(count, starts.step, team))
    else:
        numbers = _from_own_start(range(count), team)
        blocks = zip(numbers, workers.run(map(request, numbers)), strict=True)
    return blocks if team.rank else with_progress(blocks, count, "Measuring")


def _from_own_start(items: Any, team: Team) -> list[Any]:
    """A rank starts at the same place in every run, and so finds its share in its host's cache."""
    start = len(items) * team.rank // team.world_size
    return [*items[start:], *items[:start]]


def _shares(count: int, block_size: int, team: Team) -> list[range]:
    wanted = min(_SHARES_FOR_A_RANK * team.world_size, _SHARES)
    size = min(-(-count // wanted), _MAX_SAMPLES_IN_A_SHARE // block_size)
    shares = [range(start, min(start + size, count)) for start in range(0, count, size)]
    return _from_own_start(shares, team)


class _Exchange:
    """A share is measured by the first rank to claim it, so none waits for one that is late."""

    def __init__(
        self, store: JobStore, name: str, request: Callable[[int], Measure], workers: Workers
    ) -> None:
        self._store, self._name, self._request, self._workers = store, name, request, workers
        self._own: deque[range] = deque()  # Claimed, and not yet posted.
        self._others: dict[str, range] = {}

    def run(self, shares: list[range]) -> Numbered:
        yield from self._own_shares(shares)
        lacking: list[int] = []
        keys = list(self._others)
        for place, key in enumerate(keys):
            found = wait_for(self._store, [key], _PATIENCE_SECONDS, lambda: self._finished(0))
            if key not in found:  # That rank is stuck, and may hold more shares.
                lacking += (number for later in keys[place:] for number in self._others[later])
                break
            if found[key]:
                yield from zip(self._others[key], _unpacked(found[key]), strict=True)
            else:
                lacking += self._others[key]
        yield from zip(lacking, self._workers.run(map(self._request, lacking)), strict=True)

    def _own_shares(self, shares: list[range]) -> Numbered:
        numbers = (number for share in shares if self._claim(share) for number in share)
        done: list[Block] = []
        try:
            for block in self._workers.run(map(self._request, numbers)):
                number = self._own[0][len(done)]
                done.append(block)
                self._finished(1)
                if len(done) == len(self._own[0]):
                    self._store.values.set(self._key(self._own.popleft().start), _packed(done))
                    done = []
                yield number, block
        finally:
            for share in self._own:  # After an error, which the others then meet for themselves.
                self._store.values.set(self._key(share.start), b"")

    def _claim(self, share: range) -> bool:
        if is_first := self._store.values.add(self._key(f"claims {share.start}"), 1) == 1:
            self._own.append(share)
        else:
            self._others[self._key(share.start)] = share
        return bool(is_first)

    def _finished(self, blocks: int) -> int:
        """By all ranks so far."""
        return int(self._store.values.add(self._key("finished"), blocks))

    def _key(self, what: object) -> str:
        return self._store.key(f"{self._name} {what}")


def _packed(blocks: list[Block]) -> bytes:
    """With no pickle, since the store asks nobody who they are."""
    plain = [
        (rows.astype("<i8").tobytes(), lengths.astype("<f8").tobytes(), census, block.faults)
        for block in blocks
        for rows, lengths, census in [block.columns]
    ]
    return zlib.compress(msgspec.msgpack.encode(plain), 1)


def _unpacked(data: bytes) -> Iterator[Block]:
    for rows, lengths, census, faults in msgspec.msgpack.decode(zlib.decompress(data)):
        columns = np.frombuffer(rows, "<i8"), np.frombuffer(lengths, "<f8"), census
        yield Block(columns, len(columns[0]), list(map(Fault._make, faults)))
