"""One lane's samples of endless indexed data.

Of each round of as many positions as there are lanes, a lane gets one. So its place is a count, and
how many samples it reads at once has no effect on their order.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, scramble
from feedline.pipeline.request import CHUNK_SECONDS, Answer, Block, Chunk
from feedline.planning.manifest import Manifest
from feedline.planning.origins import traced
from feedline.stages.bad_samples import OnError, StandIn
from feedline.stages.flow import Generated, PassId, Saved, unpacked
from feedline.stages.reorder import Order
from feedline.stages.stage import Route
from feedline.storage.files import shown

Ask = Callable[[Chunk], Callable[[], Answer]]  # Begins a chunk. Its result waits for the answer.
Locate = Callable[[int, int], tuple[Words, Words]]  # Some rounds' records, and their passes.
Place = tuple[int, int]

_SHARED_BLOCK, _MAX_BLOCK = 16, 1024
_BLOCK_BYTES, _RANK_BYTES = 1 << 20, 256 << 20
_LOCATED_AT_ONCE = 256  # To find a few positions costs as much.
_EMPTY_PASSES, _SUSPICIOUS_RECORDS = 24, 100_000

log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Deal:
    """All that a rank's lanes must know beside the pipeline, wherever they run."""

    manifest: Manifest
    orders: Mapping[Route, Order]  # Of the indexed data that is dealt.
    windowed: tuple[Route, ...]
    seed: int
    on_error: OnError
    shares_chunks: bool  # If so, other jobs must come to the same ones.
    lanes: int
    rank_lanes: int
    shares_lanes: bool  # If so, other ranks read some of them too.
    slots: Sequence[str]  # The main mix has one in a lane's place for each. A remix may add some.
    traces: bool  # Whether samples carry their origins.

    @functools.cached_property
    def pass_lengths(self) -> dict[Route, int]:
        parts = self.manifest.parts
        return {
            route: order.pass_length
            or sum(part.count for part in parts if part.source[: len(route)] == route)
            for route, order in self.orders.items()
        }


class Dealt(Generated):
    """It saves its next round, and how many of that record's samples it has given."""

    def __init__(
        self, deal: Deal, route: Route, ask: Ask, lane: int, pass_id: PassId, saved: Saved | None
    ) -> None:
        self._deal, self._route, self._ask, self._lane = deal, route, ask, lane
        self.renew(pass_id, saved)

    def renew(self, pass_id: PassId, saved: Saved | None = None) -> None:
        deal, route = self._deal, self._route
        first, given = self._place = tuple(unpacked(saved, 2, 42)[0])
        self._locate = functools.partial(_locate, deal, route, self._lane, pass_id.pass_number)
        self._items = _samples(deal, route, self._ask, self._locate, (first, given))

    def passes(self) -> float:
        return float(self._place[0] * self._deal.lanes / self._deal.pass_lengths[self._route])

    def name_of_last(self) -> str:
        records, _ = self._locate(self._place[0] - (not self._place[1]), 1)
        (part,) = self._deal.manifest.parts_holding(records)
        index = int(records[0]) - part.first_record
        return f"record {index} of {shown(part.path)}" if part.path else f"sample {index}"


def _locate(
    deal: Deal, route: Route, lane: int, pass_number: int, first: int, count: int
) -> tuple[Words, Words]:
    rounds, lanes = np.arange(first, first + count, dtype=np.uint64), np.uint64(deal.lanes)
    # Always the same place in a round could mean the same few records, without a shuffle.
    positions = rounds * lanes + (scramble(rounds) % lanes + np.uint64(lane)) % lanes
    return deal.orders[route].locate(positions, np.full_like(positions, pass_number))


def _samples(
    deal: Deal, route: Route, ask: Ask, locate: Locate, place: Place
) -> Iterator[tuple[Any, Place]]:
    """Those after a place. The next block is made while one is drawn."""
    records = passes = np.empty(0, np.uint64)  # Located, and not yet asked for.

    def asked(first: int, count: int) -> tuple[Chunk, Callable[[], Answer]]:
        nonlocal records, passes
        count = _SHARED_BLOCK - first % _SHARED_BLOCK if deal.shares_chunks else count
        if count > len(records):
            records, passes = locate(first, max(4 * count, _LOCATED_AT_ONCE))
        own = records[:count].tobytes(), passes[:count].tobytes()
        parts = deal.manifest.parts_holding(records[:count])
        records, passes = records[count:], passes[count:]
        chunk = Chunk(parts, deal.seed, *own, True, deal.windowed)
        return chunk, ask(chunk)

    first, upcoming = place[0], asked(place[0], 1)
    while True:
        chunk, answer = upcoming[0], upcoming[1]()
        block, count = answer.value, len(chunk.records) // 8
        upcoming = asked(first + count, _next_size(deal, count, answer))
        samples = nested.rows(block.columns, block.size)
        samples = traced(samples, chunk, block) if deal.traces else samples
        if placed := [each for each in _placed(samples, block, first) if each[1] > place]:
            yield from placed
            place = placed[-1][1]
        else:
            _check_gives(first - place[0], first + count - place[0], deal.pass_lengths[route])
        first += count


def _next_size(deal: Deal, count: int, answer: Answer) -> int:
    block = answer.value
    room = min(_BLOCK_BYTES, _RANK_BYTES / (deal.rank_lanes * len(deal.orders)))
    # By eight samples from all over it. One alone may be far from the usual size.
    rows = (n * block.size // 8 for n in range(8 if block.size else 0))
    size = sum(nested.rough_size(nested.sliced(block.columns, slice(n, n + 1))) for n in rows)
    fullness = max(answer.seconds / CHUNK_SECONDS, size * block.size / 8 / room, 1e-9)
    return max(1, min(int(count / fullness), 2 * count, _MAX_BLOCK))


def _check_gives(before: int, missed: int, pass_length: int) -> None:
    """The records in a row that gave no sample have grown from `before` to `missed`."""
    if before < _SUSPICIOUS_RECORDS <= missed:
        log.warning(
            "A lane has read many records without getting a sample. Check its filter and flat_map."
        )
    if missed > _EMPTY_PASSES * pass_length + _LOCATED_AT_ONCE:
        raise FeedlineError(
            "repeat() has nothing to repeat: a part gives no samples. Check that its filter and "
            "flat_map leave some."
        )


def _placed(samples: list[Any], block: Block, first: int) -> list[tuple[Any, Place]]:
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
