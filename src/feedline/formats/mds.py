"""Mosaic's MDS shards.

A shard is the count of its samples, their offsets and the end (all uint32), JSON that names the
columns, and the samples. A sample is the sizes of its columns that vary, and then each column.
"""

import contextlib
import functools
import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns, each_row
from feedline.formats.base import Format, Reader, index_table
from feedline.formats.cursor import Cursor
from feedline.formats.mds_values import Decoder, decoder
from feedline.formats.picks import Picks
from feedline.formats.refusals import cut_short, too_large, wrong_kind
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect
from feedline.storage.names import shown
from feedline.storage.ranges import Ranges

# Its shard's `_Config` in MessagePack; and its bytes, or those of each wanted column.
Record = tuple[bytes, bytes | list[bytes]]

_MAX_CONFIG = 1 << 24
_FIRST_PIECE = 8192  # Of a large sample. To copy so much costs about as much as another read.
_START = struct.Struct("<II")  # The count, and the first offset.


class _Config(msgspec.Struct):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Annotated[int, msgspec.Meta(ge=0)] | None]

    def __post_init__(self) -> None:
        if not len(self.column_names) == len(self.column_encodings) == len(self.column_sizes):
            raise ValueError("its lists of columns differ in length")


@dataclass(frozen=True)
class Mds(Format):
    selection: tuple[tuple[str, str], ...] | None = None

    name, suffixes, digests_everything = "mds", (), False

    def compression(self, head: bytes) -> str | None:
        # A count may spell a magic number.
        return None if _is_plain(head) else detect(head, ("gzip", "zstd", "bzip2"))

    def index(self, file: BinaryIO, path: str) -> Table:
        bounds, config = _header(cursor := Cursor(file), path)
        if not cursor.skip(bounds.item(-1) - cursor.offset):
            raise cut_short(path, cursor.offset, "within its samples")
        digest = hashlib.sha256(bounds.tobytes() + config).digest()
        stated = np.frombuffer(config, np.uint8)
        return index_table(len(bounds) - 1, digest, bounds=bounds, config=stated)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> list[Record]:
        configs = [table["config"].tobytes() for table in picks.tables]
        for config, path in dict(zip(configs, picks.paths, strict=True)).items():
            self._check(config, shown(path))
        picks.refuse_large((ranges := picks.end_to_end()).sizes, "sample")
        plan, found = _plan(configs[0], self.selection), None
        is_large = ranges.sizes.mean() > _FIRST_PIECE * (1 + len(plan.wanted))
        if is_large and reader.is_on_disk and len(set(configs)) == 1:
            with contextlib.suppress(SampleError):  # `parse` will say which one it is.
                found = _columns(plan, ranges, reader)
        found = found or reader.each(ranges)
        files = np.arange(len(configs)).repeat(picks.counts).tolist()
        return [(configs[files[row]], found[row]) for row in rows.tolist()]

    def records(self, file: BinaryIO, path: str) -> Iterator[Record]:
        bounds, config = _header(cursor := Cursor(file), path)
        self._check(config, path)
        limit = RECORD.value
        for number, size in enumerate(np.diff(bounds).tolist()):
            if size > limit:
                raise too_large(path, f"sample {number:,}", size)
            if len(data := cursor.read(size)) < size:
                raise cut_short(path, cursor.offset, f"within sample {number:,}")
            yield config, data
        cursor.read(1)  # A wrong checksum shows only at the end.

    def parse(self, records: list[Record]) -> Columns:
        plans = {config: _plan(config, self.selection) for config, _ in records}
        return each_row(lambda record: plans[record[0]].sample(record[1]), records)

    def describe(self, number: int, record: Record) -> str:
        return f"sample {number}"

    def _check(self, config: bytes, path: str) -> None:
        try:
            _plan(config, self.selection)
        except ValueError as error:
            raise FeedlineError(f"{path} {error}. Name the columns to read in fields=.") from None


class _Plan:
    """Cuts a sample into its columns, and decodes those that are wanted."""

    def __init__(self, config: _Config, selection: tuple[tuple[str, str], ...] | None) -> None:
        names, self._sizes = config.column_names, config.column_sizes
        self._head = struct.Struct(f"<{sum(not size for size in self._sizes)}I")
        self.wanted: list[tuple[str, str, int, Decoder]] = []
        for field, name in selection or zip(names, names, strict=True):
            if name not in names:
                raise ValueError(f"has no column {name!r}: it has {names}")
            encoding = config.column_encodings[place := names.index(name)]
            if not (decode := decoder(encoding)):
                raise ValueError(f"has the unknown encoding {encoding!r} in the column {name!r}")
            self.wanted.append((field, f"{name!r} is no {encoding}", place, decode))

    def spans(self, start: bytes, length: int) -> list[tuple[int, int]]:
        """Where the wanted columns lie in a sample of that length, which starts so."""
        bounds = [at := self._head.size]
        if len(start) >= at:
            stated = iter(self._head.unpack_from(start))
            bounds += [at := at + (size or next(stated)) for size in self._sizes]
        if at != length or len(start) < self._head.size:
            raise SampleError("the sizes of its columns do not add up. Copy the shard again.")
        return [(bounds[place], bounds[place + 1]) for _, _, place, _ in self.wanted]

    def sample(self, data: bytes | list[bytes]) -> dict[str, Any]:
        if isinstance(data, bytes):
            data = [data[start:stop] for start, stop in self.spans(data, len(data))]
        sample = {}
        for (field, fault, _, decode), column in zip(self.wanted, data, strict=True):
            try:
                sample[field] = decode(column)
            except (ValueError, LookupError, ArithmeticError, struct.error) as error:
                raise SampleError(
                    f"the column {fault} ({error!s:.100}). Copy the shard again, or leave the "
                    "column out with fields=."
                ) from None
        return sample


@functools.lru_cache(maxsize=64)
def _plan(config: bytes, selection: tuple[tuple[str, str], ...] | None) -> _Plan:
    return _Plan(msgspec.msgpack.decode(config, type=_Config), selection)


def _columns(plan: _Plan, ranges: Ranges, reader: Reader) -> Sequence[bytes | list[bytes]]:
    """Each is read into bytes of its own, which spares a copy of a picture out of its sample."""
    counts, offsets, sizes = ranges
    starts = reader.each(Ranges(counts, offsets, np.minimum(sizes, _FIRST_PIECE)))
    spans, width = np.array([*map(plan.spans, starts, sizes.tolist())], np.int64), len(plan.wanted)
    firsts, lasts = spans.reshape(-1, 2).T
    found = reader.each(Ranges(counts * width, offsets.repeat(width) + firsts, lasts - firsts))
    return [found[row * width : (row + 1) * width] for row in range(len(sizes))]


def _is_plain(head: bytes) -> bool:
    count, first = _START.unpack_from(head.ljust(_START.size, b"\0"))
    return bool(0 < first - 4 * (count + 2) < _MAX_CONFIG)


def _header(cursor: Cursor, path: str) -> tuple[Array, bytes]:
    head = cursor.read(_START.size)
    try:
        if not _is_plain(head):
            raise ValueError("it has no table of offsets")
        count, first = _START.unpack(head)
        if first > RECORD.value:
            raise too_large(path, "the header", first)
        if len(head := head + cursor.read(first - len(head))) < first:
            raise cut_short(path, cursor.offset, "within its header")
        bounds = np.frombuffer(head, "<u4", count + 1, 4)
        if (bounds[1:] < bounds[:-1]).any():
            raise ValueError("its offsets go back, as they do in a shard of more than 4 GiB")
        config = msgspec.json.decode(head[4 * (count + 2) :], type=_Config)
    except ValueError as error:
        fix = f"Copy it again ({error})."
        raise wrong_kind(path, "an MDS shard", head + cursor.read(512), fix) from None
    return bounds, msgspec.msgpack.encode(config)
