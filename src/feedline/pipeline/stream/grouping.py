"""`mix`, `pack` and `bucket` on a stream. Each works within a lane, in the trainer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.core.checksum import checksum
from feedline.core.errors import FeedlineError, SampleError
from feedline.order.buckets import cut_batches
from feedline.order.keys import Words, derive
from feedline.order.mixing import Mixing
from feedline.order.permutation import random_order
from feedline.pipeline import seeding
from feedline.pipeline.batching import Keyed
from feedline.pipeline.causes import without_signatures
from feedline.pipeline.lengths import Buckets
from feedline.pipeline.packing import Census, Piece, packable, packed_row
from feedline.pipeline.pipeline import Packed
from feedline.pipeline.policy import Policy
from feedline.pipeline.request import Fault, fault_error
from feedline.pipeline.stream.flows import Flow, Lap, Onward, Open, Saved, unpacked
from feedline.pipeline.stream.lane import StandIn

_WINDOW_BATCHES = 64  # Sorted together. Fewer would need more padding, and more would need memory.
_DRAWN_AT_ONCE = 64
_MAX_EMPTY = 10_000


class Mixed(Flow):
    """Unless it `is_fixed`, the pattern of the parts goes on from one pass to the next."""

    def __init__(
        self, parts: Sequence[Open], mixing: Mixing, is_fixed: bool, lap: Lap, saved: Saved | None
    ) -> None:
        self._mixing, self._is_fixed = mixing, is_fixed
        (self._count,), rest = unpacked(saved, 1)
        places = zip(parts, [None] * len(parts) if rest is None else rest, strict=True)
        self._parts = [
            part(lap, at) if is_fixed else Onward(part, 1, lap, at) for part, at in places
        ]

    def draw(self, count: int) -> list[Any]:
        positions = np.arange(self._count, self._count + count, dtype=np.uint64)
        items: list[Any] = []
        # In turn, since what was drawn beyond the end would be lost to the next pass.
        for owner in self._mixing.locate(positions)[0].tolist():
            if not (drawn := self._parts[owner].draw(1)):  # It has run out, and so has the mix.
                break
            items += drawn
        self._count += len(items)
        return items

    def save(self) -> Saved:
        return (self._count, *(part.save() for part in self._parts))

    def renew(self, lap: Lap) -> None:
        self._count = 0 if self._is_fixed else self._count
        for part in self._parts:
            part.renew(lap)


class PackedRows(Flow):
    """The first document decides which fields are packed.

    It saves those, the rows so far, how much of a document they took, and the place before it.
    """

    def __init__(
        self,
        inner: Open,
        pack: Packed,
        stages: Sequence[Keyed],
        policy: Policy,
        lap: Lap,
        saved: Saved | None,
    ) -> None:
        self._pack, self._policy, self._lap, self._stages = pack, policy, lap, stages
        self._fields = None if saved is None else saved[0]
        if self._fields is not None and pack.field not in frozenset(self._fields):
            raise ValueError("these are not the packed fields")
        (self._rows, self._taken), rest = unpacked(saved and saved[1:], 2)
        self._inner = inner(lap, rest)
        self._before = self._inner.save()
        self._document: dict[Any, Any] | None = None
        self._census = Census()

    def draw(self, count: int) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < count and (pieces := list(self._pieces())):
            try:
                rows.append(self._transformed(packed_row(pieces, self._pack.length)))
            except SampleError as error:
                raise FeedlineError(f"In packed row {self._rows}: {error}") from error.__cause__
            self._rows += 1
        return rows

    def save(self) -> Saved:
        place = self._before if self._taken else self._inner.save()
        return (self._fields, self._rows, self._taken, *place)

    def renew(self, lap: Lap) -> None:
        self._inner.renew(lap)
        self._lap, self._rows, self._taken, self._document = lap, 0, 0, None

    def _pieces(self) -> Iterator[Piece]:
        room = self._pack.length
        while room and (document := self._document or self._next_document()):
            size = len(document[self._pack.field])
            if self._taken >= size:
                raise FeedlineError(
                    f"This state is {self._taken} tokens into a document, which now has {size}. "
                    "Keep the functions before pack as they were when it was saved."
                )
            stop = min(size, self._taken + room)
            yield Piece(document, self._taken, stop)
            room -= stop - self._taken
            self._document, self._taken = (document, stop) if stop < size else (None, 0)

    def _next_document(self) -> dict[Any, Any] | None:
        for _ in range(_MAX_EMPTY) if self._pack.pipeline.endless else itertools.count():
            self._before = self._inner.save()
            if not (drawn := self._inner.draw(1)):
                self._census.refuse_losses(self._pack.field, self._fields or ())
                return None
            try:
                if _is_good(drawn[0], self._policy) and (fields := self._packable(drawn[0])):
                    return fields
            except SampleError as error:
                _is_good(_bad(drawn[0], error), self._policy)
        raise FeedlineError(
            f"pack has met {_MAX_EMPTY:,} documents in a row with no tokens in "
            f"{self._pack.field!r}, on a stream without end. Check what makes that field."
        )

    def _packable(self, document: Any) -> dict[Any, Any] | None:
        if not (census := Census.of(document, self._pack.field)):
            return None
        fields = packable(document, self._pack.field, self._fields)
        self._fields = tuple(fields)
        self._census.add(census)
        if self._census[self._pack.field].present > 1:  # One document says little.
            self._census.refuse_losses(self._pack.field, self._fields)
        return fields

    def _transformed(self, row: Any) -> Any:
        def make() -> Any:
            block: Any = [dict(row)]
            for stage, key in self._stages:
                keys = derive(key, self._lap.pass_number, self._rows).tolist()
                block = stage.apply(block, keys, np.empty)
            return block[0]

        return seeding.as_on_a_worker(make) if self._stages else row


class Bucketed(Flow):
    """Its items are whole batches. It saves the place where its window began."""

    def __init__(
        self,
        inner: Open,
        buckets: Buckets,
        key: Words,
        is_shuffled: bool,
        policy: Policy,
        lap: Lap,
        saved: Saved | None,
    ) -> None:
        self._buckets, self._is_shuffled, self._policy = buckets, is_shuffled, policy
        self._key, self._lap = key, lap
        (self._window, self._taken), rest = unpacked(saved, 2)
        self._inner = inner(lap, rest)
        self._before = self._inner.save()
        self._batches: list[list[Any]] = []

    def draw(self, count: int) -> list[Any]:
        drawn: list[Any] = []
        while len(drawn) < count and (batches := self._batches or self._next_window()):
            drawn.append(batches[self._taken])
            self._batches, self._taken = batches, self._taken + 1
            if self._taken == len(batches):
                self._batches, self._window, self._taken = [], self._window + 1, 0
                self._before = self._inner.save()
        return drawn

    def save(self) -> Saved:
        return (self._window, self._taken, *self._before)

    def renew(self, lap: Lap) -> None:
        self._inner.renew(lap)
        self._window = self._window if lap == self._lap else 0  # Epochs may be cut from one pass.
        self._lap, self._taken, self._batches = lap, 0, []
        self._before = self._inner.save()

    def _next_window(self) -> list[list[Any]]:
        limit, max_size = self._buckets.length.limit, self._buckets.max_size
        key = derive(self._key, self._lap.pass_number, self._window)
        samples: list[Any] = []
        lengths: list[float] = []
        total, seen = 0.0, 0
        while total < _WINDOW_BATCHES * limit and (drawn := self._inner.draw(_DRAWN_AT_ONCE)):
            keys = derive(key, np.arange(seen, seen := seen + len(drawn), dtype=np.uint64))
            for sample, own_key in zip(drawn, keys.tolist(), strict=True):
                if (length := self._length(sample, own_key)) is not None:
                    samples.append(sample)
                    lengths.append(length)
                    total += max(length, limit / max_size)
        falling = np.argsort(-np.array(lengths), kind="stable")
        bounds = cut_batches(np.array(lengths)[falling], limit, max_size)[1]
        batches = [[samples[n] for n in batch] for batch in np.split(falling, bounds[1:])[:-1]]
        if self._taken > max(0, len(batches) - 1):
            raise FeedlineError(
                "bucket found other lengths than when this state was saved. Keep its function."
            )
        return (
            [batches[n] for n in random_order(len(batches), key)] if self._is_shuffled else batches
        )

    def _length(self, sample: Any, key: int) -> float | None:
        if not _is_good(sample, self._policy):
            return None
        try:
            return self._buckets.length.apply([sample], [key], np.empty)[0]
        except SampleError as error:
            _is_good(_bad(sample, error), self._policy)
            return None


def _bad(sample: Any, error: SampleError) -> StandIn:
    """The trainer does not know its file, so it is named by what it holds."""
    fields = sample if isinstance(sample, Mapping) else {}
    shown = {n: v for n, v in fields.items() if isinstance(v, str | int) and len(str(v)) < 80}
    name = f"the stream's sample {shown or ''} with the checksum {checksum(sample):08x}"
    return StandIn(None, Fault(0, None, without_signatures(name), str(error)))


def _is_good(sample: Any, policy: Policy) -> bool:
    """A bad sample needs no stand-in here, since the next one takes its place."""
    if type(sample) is not StandIn:
        return True
    if not policy.tolerant:
        raise fault_error(sample.fault)
    policy.report([sample.fault], "Left out")
    return False
