"""One lane's samples of endless indexed data.

Of each round of as many positions as there are lanes, a lane gets one. So its place is a count, and
how many samples it reads at once has no effect on their order.
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, scramble
from feedline.pipeline.request import CHUNK_SECONDS, Answer, Block, Chunk
from feedline.planning.manifest import Manifest
from feedline.planning.origins import traced
from feedline.stages.bad_samples import StandIn
from feedline.stages.flow import Flow, PassId, Saved, unpacked
from feedline.stages.reorder import Order
from feedline.stages.stage import Route
from feedline.storage.files import shown

Ask = Callable[[Chunk], Callable[[], Answer]]  # Begins a chunk. Its result waits for the answer.

_FIRST_BLOCK, _SHARED_BLOCK, _MAX_BLOCK = 1, 16, 1024
_BLOCK_BYTES, _RANK_BYTES = 1 << 20, 256 << 20
_LOCATED_AT_ONCE = 256  # To find a few positions costs as much.
_EMPTY_PASSES, _SUSPICIOUS_RECORDS = 24, 100_000

log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Deal:
    """All that lanes must know of the survey."""

    manifest: Manifest
    orders: Mapping[Route, Order]
    windowed: tuple[Route, ...]
    seed: int
    lanes: int
    rank_lanes: int
    is_shared: bool  # If so, other jobs must come to the same chunks.


class _Asked(NamedTuple):
    """A block on its way."""

    first: int
    chunk: Chunk
    answer: Callable[[], Answer]


class Dealt(Flow):
    """It saves its next round, and how many of that record's samples it has given."""

    def __init__(
        self,
        deal: Deal,
        route: Route,
        ask: Ask,
        lane: int,
        traces: bool,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._deal, self._order, self._ask, self._lane = deal, deal.orders[route], ask, lane
        self._route, self._traces = route, traces
        self._start(pass_id, saved)

    def _start(self, pass_id: PassId, saved: Saved | None) -> None:
        self._pass_number, self._place = pass_id.pass_number, tuple(unpacked(saved, 2, 42)[0])
        self._ready: deque[tuple[Any, tuple[int, int]]] = deque()  # Each with the place after it.
        self._asked: _Asked | None = None
        self._located: tuple[int, Words, Words] | None = None

    def draw(self, count: int) -> list[Any]:
        samples = []
        for _ in range(count):
            while not self._ready:
                self._read()
            sample, self._place = self._ready.popleft()
            samples.append(sample)
        return samples

    def save(self) -> Saved:
        return self._place

    def renew(self, pass_id: PassId) -> None:
        self._start(pass_id, None)

    def passes(self) -> float:
        return self._place[0] * self._deal.lanes / self._pass_length

    def name_of_last(self) -> str:
        records, _ = self._locate(self._place[0] - (not self._place[1]), 1)
        (part,) = self._deal.manifest.parts_holding(records)
        index = int(records[0]) - part.first_record
        return f"record {index} of {shown(part.path)}" if part.path else f"sample {index}"

    def _read(self) -> None:
        first, chunk, wait = self._asked or self._asking(self._place[0], _FIRST_BLOCK)
        self._asked, answer, count = None, wait(), len(chunk.records) // 8
        self._asked = self._asking(first + count, self._next_size(count, answer))
        samples = nested.rows(answer.value.columns, answer.value.size)
        samples = traced(samples, chunk, answer.value) if self._traces else samples
        placed = _placed(samples, answer.value, first)
        self._ready += (each for each in placed if each[1] > self._place)
        if not self._ready:
            self._check_gives(first, first + count)

    def _asking(self, first: int, count: int) -> _Asked:
        deal = self._deal
        count = _SHARED_BLOCK - first % _SHARED_BLOCK if deal.is_shared else count
        if not self._located or first + count > self._located[0] + len(self._located[1]):
            self._located = (first, *self._locate(first, max(4 * count, _LOCATED_AT_ONCE)))
        start, *located = self._located
        records, passes = (each[first - start : first - start + count] for each in located)
        parts = deal.manifest.parts_holding(records)
        chunk = Chunk(parts, deal.seed, records.tobytes(), passes.tobytes(), True, deal.windowed)
        return _Asked(first, chunk, self._ask(chunk))

    def _locate(self, first: int, count: int) -> tuple[Words, Words]:
        rounds, lanes = (
            np.arange(first, first + count, dtype=np.uint64),
            np.uint64(self._deal.lanes),
        )
        # Always the same place in a round could mean the same few records, without a shuffle.
        positions = rounds * lanes + (scramble(rounds) % lanes + np.uint64(self._lane)) % lanes
        return self._order.locate(positions, np.full_like(positions, self._pass_number))

    def _next_size(self, count: int, answer: Answer) -> int:
        deal, block = self._deal, answer.value
        room = min(_BLOCK_BYTES, _RANK_BYTES / (deal.rank_lanes * len(deal.orders)))
        size = sum(map(nested.rough_size, _some(block))) * block.size / 8
        fullness = max(answer.seconds / CHUNK_SECONDS, size / room, 1e-9)
        return max(1, min(int(count / fullness), 2 * count, _MAX_BLOCK))

    @functools.cached_property
    def _pass_length(self) -> int:
        parts = self._deal.manifest.parts
        everything = (
            part.count for part in parts if part.source[: len(self._route)] == self._route
        )
        return self._order.pass_length or sum(everything)

    def _check_gives(self, start: int, stop: int) -> None:
        before, missed = start - self._place[0], stop - self._place[0]
        if before < _SUSPICIOUS_RECORDS <= missed:
            log.warning(
                "A lane has read many records without getting a sample. "
                "Check its filter and flat_map."
            )
        if missed > _EMPTY_PASSES * self._pass_length + _LOCATED_AT_ONCE:
            raise FeedlineError(
                "repeat() has nothing to repeat: a part gives no samples. Check that its filter "
                "and flat_map leave some."
            )


def _some(block: Block) -> list[Any]:
    """Eight samples from all over it, as columns. One alone may be far from the usual size."""
    rows = (n * block.size // 8 for n in range(8 if block.size else 0))
    return [nested.sliced(block.columns, slice(row, row + 1)) for row in rows]


def _placed(samples: list[Any], block: Block, first: int) -> list[tuple[Any, tuple[int, int]]]:
    """A record gives its faults and then its samples, of which there may be none or several."""
    rounds = (np.frombuffer(block.origins, np.int32) + np.int64(first)).tolist()
    if block.faults:
        bad = [(first + fault.row, StandIn(None, fault)) for fault in block.faults]
        every = sorted([*bad, *zip(rounds, samples, strict=True)], key=lambda pair: pair[0])
        rounds, samples = [at for at, _ in every], [sample for _, sample in every]
    placed, given = [], 0
    for sample, at, following in zip(samples, rounds, [*rounds[1:], None], strict=False):
        given = given + 1 if following == at else 0
        placed.append((sample, (at, given) if given else (at + 1, 0)))
    return placed
