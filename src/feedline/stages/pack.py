"""`pack` on indexed data, whose documents have been measured."""

import abc
import functools
import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.nested import Columns
from feedline.order.keys import Words
from feedline.order.packing import all_rows
from feedline.stages.measure import Measurer
from feedline.stages.packed_rows import Census, Pack
from feedline.stages.reorder import Located, Order
from feedline.stages.shuffle import Shuffle


@dataclass(frozen=True)
class TokenCount(Measurer):
    """Gives each document's length, and its census."""

    drops_empty = True

    pack: Pack

    def packed_fields(self, census: Census, count: int) -> tuple[str | int, ...]:
        # By majority, since a short document is as long as some other field now and then.
        packed = tuple(name for name, own in census.items() if 2 * own.alike > count)
        census.refuse_losses(self.pack.field, packed)
        return packed

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        def count(document: Any) -> tuple[int, Census]:
            fields, census = self.pack.inspect(document)
            self.pack.check_fits(size := len(fields[self.pack.field]))
            return size, census

        return nested.each_row(count, nested.rows(columns, len(keys)))


class Rows(Order):
    """Packed rows, as records numbered from `first`."""

    too_long = 0  # Documents that `too_long` was applied to.

    def __init__(
        self, documents: Order, measured: Words, lengths: Array, pack: Pack, first: int
    ) -> None:
        self.first, self._pack, self._documents = first, pack, documents
        order = np.argsort(measured)
        self._measured, self._lengths = measured[order], lengths[order].astype(np.int64)
        self.length = self._count()
        self.digest = hashlib.sha256(str(self).encode()).digest()[:16]

    def locate(self, positions: Words, passes: Words) -> Located:
        return positions + np.uint64(self.first), passes

    def contents(self, rows: Words, passes: Words) -> tuple[Words, Array, Array, Array]:
        """The documents that some rows need, their lengths, the rows' pieces, and their bounds.

        A piece is its document's place among those, and where in it it starts and stops.
        """
        each = list(map(self._pieces, rows.tolist(), passes.tolist()))
        records, places = np.unique(np.concatenate([r for r, _ in each]), return_inverse=True)
        pieces = np.column_stack([places, np.concatenate([spans for _, spans in each])])
        bounds = np.cumsum([0, *(len(spans) for _, spans in each)])
        return records, self._lengths_of(records), pieces.astype(np.int64), bounds

    @abc.abstractmethod
    def _count(self) -> int: ...

    @abc.abstractmethod
    def _pieces(self, row: int, pass_number: int) -> tuple[Words, Array]:
        """Each one's record, and its start and stop."""

    def _lengths_of(self, records: Words) -> Array:
        return self._lengths[np.searchsorted(self._measured, records)]

    def __str__(self) -> str:
        return f"{self._documents}.pack({self._pack})"


class CutRows(Rows):
    """Documents end to end. A prefix sum finds each row's."""

    def _count(self) -> int:
        self._in_pass = functools.lru_cache(maxsize=2)(self._lay_out)
        return -(-int(self._in_pass(0)[1][-1]) // self._pack.length)

    def _pieces(self, row: int, pass_number: int) -> tuple[Words, Array]:
        records, bounds = self._in_pass(pass_number)
        start, stop = row * self._pack.length, min((row + 1) * self._pack.length, bounds[-1])
        first, end = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
        cuts = bounds[first : end + 1].clip(start, stop)
        return records[first:end], np.stack([cuts[:-1], cuts[1:]], 1) - bounds[first:end, None]

    def _lay_out(self, number: int) -> tuple[Words, Array]:
        records = self._documents.records(number)
        return records, np.concatenate([[0], np.cumsum(self._lengths_of(records))])


class WholeRows(Rows):
    """Rows are filled once, so that every pass has as many. With a `key`, they are shuffled."""

    key: Words | None = None

    def locate(self, positions: Words, passes: Words) -> Located:
        if self.key is not None:
            positions, passes = Shuffle().locate(positions, passes, self.length or 0, self.key)
        return super().locate(positions, passes)

    def _count(self) -> int:
        records, length = self._documents.records(), self._pack.length
        sizes = self._lengths_of(records)
        self.too_long = int((self._lengths > length).sum())
        sizes = np.where(sizes > length, self._pack.shortened(sizes), sizes)
        counts = -(-sizes // length)
        owners = np.arange(len(records)).repeat(counts)
        starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * length
        stops = np.minimum(starts + length, sizes[owners])
        rows = all_rows((stops - starts).tolist(), length)
        order = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        self._records, self._spans = records[owners[order]], np.stack([starts, stops], 1)[order]
        self._bounds = np.cumsum([0, *map(len, rows)])
        return len(rows)

    def _pieces(self, row: int, pass_number: int) -> tuple[Words, Array]:
        own = slice(*self._bounds[row : row + 2])
        return self._records[own], self._spans[own]
