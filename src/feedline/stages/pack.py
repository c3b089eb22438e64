"""`pack`: by measured lengths on indexed data, and within each lane on a stream."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feedline.code import seeding
from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns
from feedline.order.keys import Words, derive
from feedline.stages.bad_samples import Policy, bad_sample, is_good
from feedline.stages.flow import Flow, Open, PassId, Saved, unpacked
from feedline.stages.packed_rows import Census, Piece, packable, packed_row
from feedline.stages.reorder import Order
from feedline.stages.stage import Keyed, Stage

_MAX_EMPTY = 10_000


@dataclass(frozen=True)
class TokenCount(Stage):
    """Gives each document's length, and its census."""

    field: str

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        def count(document: Any) -> tuple[int, Census]:
            census = Census.of(document, self.field)
            return census[self.field].longest if census else 0, census

        return nested.each_row(count, nested.rows(columns, len(keys)))


class Rows(Order):
    """Packed rows, as records numbered from `first`. A prefix sum finds each one's documents."""

    def __init__(
        self, documents: Order, measured: Words, lengths: Array, size: int, first: int
    ) -> None:
        self.first, self._size, self._documents = first, size, documents
        order = np.argsort(measured)
        self._measured, self._lengths = measured[order], lengths[order].astype(np.int64)
        self._in_pass = functools.lru_cache(maxsize=2)(self._lay_out)
        self.length = -(-int(self._in_pass(0)[1][-1]) // size)
        self.digest = hashlib.sha256(str(self).encode()).digest()[:16]

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        return positions + np.uint64(self.first), passes

    def contents(self, rows: Words, passes: Words) -> tuple[Words, Array, Array]:
        """The documents that some rows need, their lengths, and each row's span of them.

        A span is its first document, how many it has, and where in the first it starts.
        """
        records: list[Words] = []
        lengths, spans = [], np.empty((len(rows), 3), np.int64)
        for number in np.unique(passes).tolist():
            laid, bounds = self._in_pass(number)
            starts = rows[passes == number].astype(np.int64) * self._size
            firsts = np.searchsorted(bounds, starts, side="right") - 1
            stops = np.searchsorted(bounds, np.minimum(starts + self._size, bounds[-1]))
            needed = np.unique(np.concatenate([*map(np.arange, firsts, stops)]))
            places = np.searchsorted(needed, firsts) + sum(map(len, records))
            spans[passes == number] = np.stack([places, stops - firsts, starts - bounds[firsts]], 1)
            records.append(laid[needed])
            lengths.append(bounds[needed + 1] - bounds[needed])
        return np.concatenate(records), np.concatenate(lengths), spans

    def _lay_out(self, number: int) -> tuple[Words, Array]:
        records = self._documents.records(number)
        lengths = self._lengths[np.searchsorted(self._measured, records)]
        return records, np.concatenate([[0], np.cumsum(lengths)])

    def __str__(self) -> str:
        return f"{self._documents}.pack({self._size})"


class _Pack(Protocol):
    """The settings of a stream's `pack`."""

    @property
    def field(self) -> str: ...
    @property
    def length(self) -> int: ...
    @property
    def endless(self) -> bool: ...


class PackedRows(Flow):
    """The first document decides which fields are packed.

    It saves those, the rows so far, how much of a document they took, and the place before it.
    """

    def __init__(
        self,
        inner: Open,
        pack: _Pack,
        stages: Sequence[Keyed],
        policy: Policy,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._pack, self._policy, self._pass_id, self._stages = pack, policy, pass_id, stages
        self._fields = None if saved is None else saved[0]
        if self._fields is not None and pack.field not in frozenset(self._fields):
            raise ValueError("these are not the packed fields")
        (self._rows, self._taken), rest = unpacked(saved and saved[1:], 2)
        self._inner = inner(pass_id, rest)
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

    def renew(self, pass_id: PassId) -> None:
        self._inner.renew(pass_id)
        self._pass_id, self._rows, self._taken, self._document = pass_id, 0, 0, None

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
        for _ in range(_MAX_EMPTY) if self._pack.endless else itertools.count():
            self._before = self._inner.save()
            if not (drawn := self._inner.draw(1)):
                self._census.refuse_losses(self._pack.field, self._fields or ())
                return None
            try:
                if is_good(drawn[0], self._policy) and (fields := self._packable(drawn[0])):
                    return fields
            except SampleError as error:
                is_good(bad_sample(drawn[0], error), self._policy)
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
                keys = derive(key, self._pass_id.pass_number, self._rows).tolist()
                block = stage.apply(block, keys, np.empty)
            return block[0]

        return seeding.as_on_a_worker(make) if self._stages else row
