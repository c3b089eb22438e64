"""Ranges of several files, as arrays, so that a block of them takes no Python for each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.storage.names import File, shown

Pairs = Sequence[tuple[int, int]]  # Offsets and sizes.


class Ranges(NamedTuple):
    """So many of the first file, then so many of the next. All three arrays are int64."""

    counts: Array
    offsets: Array
    sizes: Array

    @classmethod
    def of(cls, by_file: Sequence[Pairs]) -> "Ranges":
        pairs = np.array([pair for pairs in by_file for pair in pairs], np.int64).reshape(-1, 2)
        return cls(np.array([len(pairs) for pairs in by_file], np.int64), *pairs.T)

    def by_file(self) -> list[Pairs]:
        pairs = zip(self.offsets.tolist(), self.sizes.tolist(), strict=True)
        return [list(itertools.islice(pairs, count)) for count in self.counts.tolist()]

    def refuse_beyond(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        """Before any memory is taken on an index's word."""
        ends = np.array(lengths, np.int64).repeat(self.counts)
        bad = (self.offsets < 0) | (self.sizes < 0) | (self.sizes > ends - self.offsets)
        if bad.any():
            row = int(bad.argmax())
            number, start = owner(self.counts, row), self.offsets.item(row)
            raise beyond_error(files[number], lengths[number], start, start + self.sizes.item(row))


def packed(numbers: Array) -> bytes:
    """As the kernels take them."""
    return np.asarray(numbers, np.int64).tobytes()


def owner(counts: Array, row: int) -> int:
    """Which file a row belongs to."""
    return int(np.searchsorted(np.cumsum(counts), row, side="right"))


def beyond_error(file: File, length: int, start: int, stop: int) -> FeedlineError:
    return FeedlineError(
        f"{shown(file.path)} has {length:,} bytes, but bytes {start:,} to {stop:,} are wanted: "
        "it is cut short, or its index is another file's. Copy it again."
    )
