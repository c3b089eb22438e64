"""TFRecord files. Each record is its length, that length's checksum, its data and their checksum.

A bad length loses the place in the file, so it is fatal. Bad data spoils one sample.
"""

import array
import functools
import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from google_crc32c import value as crc32c

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns
from feedline.formats import _kernel
from feedline.formats.base import Format, Reader, index_table
from feedline.formats.bookmark import Bookmark
from feedline.formats.cursor import Cursor
from feedline.formats.example import parse_examples
from feedline.formats.picks import Picks
from feedline.formats.refusals import cut_short, recognise, too_large, wrong_kind
from feedline.formats.slices import Slices, numbers_at, one_by_one
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect

_HEADER = struct.Struct("<QI")
_CHECKSUM = 4
_SMALL = 1 << 12  # Larger records cost more to copy than to read one by one.
_DIGIT = "[0-9]"
_STEMS = (
    *(".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".record", ".records"),
    # Numbered shards. A wildcard comes before four digits at least, or it would match `.sha256`.
    *(f"{start}*{_DIGIT * 4}" for start in ("*-of-", "*.tfrecord", "part-r-")),
    *(f"*-of-{_DIGIT * count}" for count in (1, 2, 3)),
)

Record = tuple[int, bytes, bytes]  # Its offset, its data and their checksum.


@dataclass(frozen=True, eq=False)
class TFRecords(Format):
    selection: Mapping[str, str] | None = None  # The stored name for each field.
    ragged: frozenset[str] = frozenset()
    raw: bool = False

    name = "tfrecord"
    suffixes = tuple(stem + end for end in ("", ".gz", ".zlib", ".zst") for stem in _STEMS)

    def compression(self, head: bytes) -> str | None:
        # A plain file starts with a length, which can look like any magic number.
        if is_record(head):
            return None
        return detect(head, ("gzip", "zlib", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        cursor, digest, bounds = Cursor(file), hashlib.sha256(), array.array("q", [0])
        checks = bytearray()  # The first byte of each record's own checksum.
        while (size := _length(header := cursor.read(_HEADER.size))) is not None:
            cursor.skip(size)
            if len(checksum := cursor.read(_CHECKSUM)) < _CHECKSUM:
                raise _cut_short(cursor, bounds[-1], path)
            digest.update(b"%d %b" % (size, checksum))
            checks.append(checksum[0])
            bounds.append(cursor.offset)
        _refuse_all_but_the_end(header, cursor, path)
        return index_table(
            len(checks),
            digest.digest(),
            bounds=np.frombuffer(bounds, np.int64),
            checks=np.frombuffer(checks, np.uint8),
        )

    def read(self, picks: Picks, reader: Reader, rows: Array) -> Slices:
        _, offsets, sizes = ranges = picks.end_to_end()
        picks.refuse((lengths := sizes - _HEADER.size - _CHECKSUM) < 0, offsets)
        picks.refuse_large(lengths, "record")
        data, heads = reader.joined(ranges), np.cumsum(sizes) - sizes
        starts = heads + _HEADER.size
        checks = picks.column("checks", optional=True)  # DALI's offsets come with none.
        framed = _framed_sizes(data, len(data))[: len(sizes)]
        is_misfit = (checks >= 0) & (numbers_at(data, starts + lengths, "u1") != checks)
        is_misfit[: len(framed)] |= framed != sizes[: len(framed)]
        is_misfit[len(framed) :] = True
        picks.refuse(is_misfit, offsets)
        return Slices(offsets, data, starts, starts + lengths, _CHECKSUM)[rows]

    def records(self, file: BinaryIO, path: str) -> Iterator[Record]:
        return one_by_one(self.records_from(file, path, Bookmark()))

    def records_from(
        self, file: BinaryIO, path: str, bookmark: Bookmark
    ) -> Iterator[Record | Slices]:
        (start,), bookmark.place_of = bookmark.start or (0,), lambda record: record[:1]
        cursor, limit = Cursor(file, start), RECORD.value
        read, offset, peek = cursor.read, cursor.offset, getattr(file, "peek", None)
        while (size := _length(header := read(_HEADER.size))) is not None:
            if size > limit:
                raise too_large(path, f"the record at byte {offset:,}", size)
            data, checksum = read(size), read(_CHECKSUM)
            if len(checksum) < _CHECKSUM:
                raise _cut_short(cursor, offset, path)
            if size > _SMALL or not peek:
                yield offset, data, checksum
            else:
                yield _whole_records(header + data + checksum, offset, limit)
                # What is in the file's buffer takes no more waiting or reading than one record.
                if run := _whole_records(peek(1), cursor.offset, limit):
                    read(run.stops.item(-1) + _CHECKSUM)
                    yield run
            offset = cursor.offset
        _refuse_all_but_the_end(header, cursor, path)

    def parse(self, records: Sequence[Record] | Slices) -> Columns:
        data: Sequence[bytes]
        if isinstance(records, Slices):
            data, stated = records.strings(), numbers_at(records.data, records.stops, "<u4")
        else:
            _, data, checksums = zip(*records, strict=True)
            stated = np.frombuffer(b"".join(checksums), "<u4")
        if (bad := _masked(np.fromiter(map(crc32c, data), np.uint32)) != stated).any():
            raise SampleError(
                "the record's data does not match its checksum. Copy or write the file again.",
                int(bad.argmax()),
            )
        if self.raw:
            return {"record": list(data)}
        return parse_examples(data, self.selection, self.ragged)

    def describe(self, number: int, record: Record) -> str:
        return f"record {number} at byte {record[0]:,}"


def is_record(head: bytes) -> bool:
    return _length(head[: _HEADER.size]) is not None


def _framed_sizes(data: bytes, limit: int) -> Array:
    """Of the records at the start of some bytes, as far as there is nothing to refuse."""
    return np.frombuffer(_kernel.tfrecord_sizes(data, min(limit, len(data))), np.int64)


def _whole_records(data: bytes, offset: int, limit: int) -> Slices:
    sizes = _framed_sizes(data, limit)
    heads = (ends := sizes.cumsum()) - sizes
    return Slices(heads + offset, data, heads + _HEADER.size, ends - _CHECKSUM, _CHECKSUM)


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)  # Small records have few different lengths.
def _length(header: bytes) -> int | None:
    """The size of the data after a header, or None if it is no header."""
    if len(header) < _HEADER.size:
        return None
    size, checksum = _HEADER.unpack(header)
    return size if _masked(crc32c(header[:8])) == checksum else None


def _refuse_all_but_the_end(header: bytes, cursor: Cursor, path: str) -> None:
    """`header` was read in place of one."""
    if not header:
        return
    if (offset := cursor.offset - len(header)) == 0:
        head = header + cursor.read(500)
        # The last bytes of a length are zeros, which tells a damaged file from most others.
        if recognise(head) or len(head[5:8].replace(b"\0", b"")) > 1:
            raise wrong_kind(path, "a TFRecord file", head, "Name only the files of records.")
    if len(header) < _HEADER.size:
        raise _cut_short(cursor, offset, path)
    raise FeedlineError(
        f"{path} is damaged at byte {offset:,}{'' if offset else ', or is not a TFRecord file'}: "
        "a record's length does not match its checksum, so no later record can be found. Copy or "
        "write it again."
    )


def _cut_short(cursor: Cursor, offset: int, path: str) -> FeedlineError:
    return cut_short(path, cursor.offset, f"inside the record at byte {offset:,}")
