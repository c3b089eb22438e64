"""Records that lie in one buffer, so that a block of them needs no object for each."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.checksum import checksum
from feedline.formats import _kernel
from feedline.storage.ranges import packed

_RECORD_BYTES = 64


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
        strings = [string for _, string in records]
        labels = np.fromiter([label for label, _ in records], np.int64, len(records))
        stops = (sizes := np.fromiter(map(len, strings), np.int64, len(records))).cumsum()
        return cls(labels, b"".join(strings), stops - sizes, stops)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Array) -> "Slices":
        return Slices(self.labels[rows], self.data, self.starts[rows], self.stops[rows], self.tail)

    def __iter__(self) -> Iterator[Any]:
        tails = [strings(self.data, self.stops, self.stops + self.tail)] if self.tail else []
        return zip(self.labels.tolist(), self.strings(), *tails, strict=True)

    @property
    def nbytes(self) -> int:
        """About what its records take as objects."""
        return int((self.stops - self.starts).sum()) + _RECORD_BYTES * len(self)

    def strings(self) -> list[bytes]:
        return strings(self.data, self.starts, self.stops)


Records = list[Any] | Slices


def one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    """The records of a stream, in which a `Slices` stands for several."""
    for item in items:
        yield from item if type(item) is Slices else (item,)


def end_to_end(pieces: Iterable[Records]) -> Records:
    """Of one file. The records of each `Slices` must be in the order of its buffer."""
    filled = [piece for piece in pieces if len(piece)]
    if len(filled) == 1:
        return filled[0]
    runs = [piece for piece in filled if isinstance(piece, Slices)]
    if not runs or len(runs) < len(filled):
        return list(itertools.chain.from_iterable(filled))
    spans, starts, stops, size = [], [], [], 0
    for run in runs:
        first = run.starts.item(0)
        spans.append(memoryview(run.data)[first : run.stops.item(-1) + run.tail])
        starts.append(run.starts + (size - first))
        stops.append(run.stops + (size - first))
        size += len(spans[-1])
    labels, data = np.concatenate([run.labels for run in runs]), b"".join(spans)
    return Slices(labels, data, np.concatenate(starts), np.concatenate(stops), runs[0].tail)


def checksum_of(records: Records, running: int) -> int:
    """The same for a `Slices` as for the list of its records."""
    if not isinstance(records, Slices):
        return checksum(records, running)
    slices = (records.data, packed(records.starts), packed(records.stops + records.tail))
    return zlib.crc32(_kernel.message_pack(slices, packed(records.labels), records.tail), running)


def strings(data: bytes | Array, starts: Array, stops: Array) -> list[bytes]:
    return _kernel.strings(data, packed(starts), packed(stops))


def numbers_at(data: bytes, offsets: Array, dtype: str) -> Array:
    """Those that start at these bytes."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=1)[offsets]
