"""Orders that rest on measured lengths: batches of like samples, and rows of documents."""

import bisect
import functools
import hashlib

import numpy as np

from feedline.core.buffers import Array
from feedline.order.buckets import cut_batches, sweeps, within_bands
from feedline.order.keys import Words, derive
from feedline.pipeline.lengths import Buckets
from feedline.pipeline.orders import Order
from feedline.pipeline.reorder import Reorder, each_pass


class ByLength(Order):
    """From the longest sample to the shortest. If shuffled, like ones trade places in each pass."""

    def __init__(self, before: Order, lengths: Array, buckets: Buckets, key: Words | None) -> None:
        self._before, self._text = before, f"{before}.{buckets}{'.shuffle()' * (key is not None)}"
        self.length, self._falling = before.length, np.argsort(-lengths, kind="stable")
        self._lengths, self._limit = lengths, buckets.length.limit
        limits = (self._limit, buckets.max_size)
        self._bands, self.batch_bounds = cut_batches(lengths[self._falling], *limits)

        @functools.lru_cache(maxsize=2)
        def in_pass(number: int) -> Array:
            mixed = slice(None) if key is None else within_bands(self._bands, derive(key, number))
            return self._falling[mixed]

        self._in_pass = in_pass

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        inner = each_pass(positions, passes, lambda n, wanted: self._in_pass(n)[wanted])
        return self._before.locate(inner, passes)

    def stand_ins(self, position: int) -> range:
        """None that is too long for this sample's batch."""
        batch = np.searchsorted(self.batch_bounds, position, side="right") - 1
        size = self.batch_bounds[batch + 1] - self.batch_bounds[batch]
        longest = bisect.bisect_left(
            self._falling, True, key=lambda sample: size * self._lengths[sample] <= self._limit
        )
        return range(longest, len(self._falling))

    def __str__(self) -> str:
        return self._text


class Sweeps(Reorder):
    """What `shuffle` does to those batches."""

    key_name = "Sweeps"

    def __init__(self) -> None:
        self._order = functools.lru_cache(maxsize=2)(
            lambda count, key: sweeps(count, np.array([key], np.uint64))
        )

    def length(self, before: int | None) -> int | None:
        return before

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        def in_pass(number: int, wanted: Words) -> Array:
            return self._order(before, derive(key, number).item())[wanted]

        return each_pass(positions, passes, in_pass), passes

    def __str__(self) -> str:
        return "sweeps()"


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
