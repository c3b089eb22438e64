"""Records that lie in one buffer, so that a block of them needs no object for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.formats import _kernel
from feedline.storage.ranges import packed


@dataclass(frozen=True, eq=False)
class Slices:
    """It stands for a list of records that are each a label, some bytes, and perhaps a tail."""

    labels: Array
    data: bytes
    starts: Array
    stops: Array
    tail: int = 0  # So many bytes after each stop.

    @classmethod
    def of(cls, records: "Sequence[tuple[int, bytes]] | Slices") -> "Slices":
        if isinstance(records, Slices):
            return records
        labels, strings = zip(*records, strict=True)
        bounds = np.cumsum([0, *map(len, strings)])
        return cls(np.array(labels), b"".join(strings), bounds[:-1], bounds[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Array) -> "Slices":
        labels, starts, stops = self.labels[rows], self.starts[rows], self.stops[rows]
        return replace(self, labels=labels, starts=starts, stops=stops)

    def __iter__(self) -> Iterator[Any]:
        tails = [strings(self.data, self.stops, self.stops + self.tail)] if self.tail else []
        return zip(self.labels.tolist(), self.strings(), *tails, strict=True)

    def strings(self) -> list[bytes]:
        return strings(self.data, self.starts, self.stops)


def strings(data: bytes | Array, starts: Array, stops: Array) -> list[bytes]:
    return _kernel.strings(data, packed(starts), packed(stops))


def numbers_at(data: bytes, offsets: Array, dtype: str) -> Array:
    """Those that start at these bytes."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=1)[offsets]
