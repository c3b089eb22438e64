"""Parquet files, through pyarrow, which importing this loads.

A file is decoded in *sections*: runs of row groups, large enough to be worth a file in the cache.
"""

import contextlib
import hashlib
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD, UNPACKED
from feedline.formats import annotations, thrift
from feedline.formats.arrow import UnreadableTypeError, getter
from feedline.formats.base import index_table
from feedline.formats.refusals import cut_short, too_large, wrong_kind
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, read_ranges

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_TRAILER = 8  # The footer's length, and the magic number.
_TAIL = 1 << 16  # Holds most footers, so that one request finds them.
_SECTION_BYTES = 1 << 23
_BATCH_BYTES = 1 << 22  # Far below the 2 GiB at which Arrow fails to read nested columns.
_BATCH_ROWS = 1 << 14
_BUFFER_BYTES = 1 << 21
# The numbers of fields in the footer: its own, a row group's, a column chunk's, and its details'.
_SCHEMA, _ROW_GROUPS = 2, 4
_CHUNKS, _ROW_COUNT = 1, 3
_DETAILS, _CRYPTO = 3, 8
_VALUE_COUNT, _UNPACKED_SIZE = 5, 6

Names = tuple[str, ...] | None  # The wanted columns, or None for all.
Row = dict[str, Any] | str  # Or why it cannot be read.


class Schema(msgspec.Struct):
    """What a file's columns mean. It is kept in the file's table."""

    columns: list[str]
    annotated: dict[str, list[annotations.Annotated]]  # Of those that are wanted.
    class_names: dict[str, int]

    @classmethod
    def of(cls, table: Table) -> "Schema":
        return msgspec.msgpack.decode(table["schema"].tobytes(), type=cls)


def index(file: File, names: Names, path: str) -> Table:
    """What the footer says. Each section has its first row, first row group and decoded size.

    `names` that the file lacks are passed over.
    """
    footer = _footer(file, path)
    with _explained(path):
        metadata = pq.read_metadata(pa.BufferReader(_MAGIC + footer))
        try:
            stated = thrift.decode(footer)
            schema = _schema(metadata.schema.to_arrow_schema(), stated[_SCHEMA], names, path)
            found = list(_row_groups(metadata.schema, stated[_ROW_GROUPS], names, path))
        except (LookupError, TypeError, AttributeError, RuntimeError):
            raise _damaged(path, "its footer is not as Parquet's standard says") from None
    if (total := sum(size for _, size in found)) > UNPACKED.value:
        raise FeedlineError(f"{path} unpacks to {UNPACKED.refusal(total)}")
    rows, groups, sizes = [0], [0], []
    count = size = 0
    for number, (group_rows, group_size) in enumerate(found):
        count, size = count + group_rows, size + group_size
        if size >= _SECTION_BYTES or number == len(found) - 1:
            rows.append(count)
            groups.append(number + 1)
            sizes.append(size)
            size = 0
    return index_table(
        count,
        hashlib.sha256(footer).digest(),
        footer=np.frombuffer(footer, np.uint8),
        schema=np.frombuffer(msgspec.msgpack.encode(schema), np.uint8),
        # No row's own size is stated, but the largest of a group has at least this.
        averages=np.array([size // rows if rows else 0 for rows, size in found], "<i8"),
        rows=np.array(rows, "<i8"),
        groups=np.array(groups, "<i8"),
        sizes=np.array(sizes, "<i8"),
    )


def batches(
    file: File, table: Table, names: Names, sections: Sequence[int], path: str
) -> Iterator[pa.RecordBatch]:
    """Those sections' rows, a few megabytes at a time, decoded in this thread."""
    with _explained(path):
        reader = pq.ParquetFile(
            _Ranges(file),
            metadata=pq.read_metadata(pa.BufferReader(_MAGIC + table["footer"].tobytes())),
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # In nanoseconds, Spark's far dates would wrap.
            page_checksum_verification=True,
        )
        for section in sections:
            left = int(table["rows"][section + 1] - table["rows"][section])
            size = _BATCH_BYTES * left // max(1, int(table["sizes"][section]))
            groups = range(*table["groups"][section : section + 2])
            if (average := table["averages"][groups].max().item()) > RECORD.value:
                raise too_large(path, "a row group's average row", average)
            for batch in reader.iter_batches(
                min(max(1, size), _BATCH_ROWS), groups, names, use_threads=False
            ):
                left -= batch.num_rows
                yield batch
            if left:
                raise _damaged(path, "its rows are not as many as its footer says")


def row_getter(batch: pa.RecordBatch, names: Names) -> Callable[[int], Row]:
    columns = {name: getter(batch.column(name)) for name in names or batch.schema.names}

    def row(number: int) -> Row:
        values = {}
        for name, column in columns.items():
            try:
                values[name] = column(number)
            except UnicodeDecodeError as error:
                return (
                    f"the column {name!r} holds text that is not UTF-8, starting "
                    f"{error.object[:20]!r}. Write it as binary, or leave it out with fields=."
                )
        return values

    return row


def _row_groups(
    schema: pq.ParquetSchema, groups: Sequence[thrift.Struct], names: Names, path: str
) -> Iterator[tuple[int, int]]:
    """Each one's rows, and about how many bytes its wanted columns are when decoded."""
    paths = [schema.column(n).path for n in range(len(schema))]
    prefixes = ("",) if names is None else tuple(f"{name}." for name in names)
    leaves = [n for n, leaf in enumerate(paths) if f"{leaf}.".startswith(prefixes)]
    for group in groups:
        if group[_ROW_COUNT] < 0 or len(chunks := group[_CHUNKS]) != len(paths):
            raise _damaged(path, "a row group does not fit its schema")
        if secret := next((paths[n] for n in leaves if _CRYPTO in chunks[n]), None):
            raise FeedlineError(
                f"In {path}, the column {secret!r} is encrypted. Leave it out with fields=, or "
                "write the file again without encryption."
            )
        # Numbers that are packed into a few bits grow when they are decoded.
        details = (chunks[n][_DETAILS] for n in leaves)
        size = sum(max(each[_UNPACKED_SIZE], 4 * each[_VALUE_COUNT]) for each in details)
        yield group[_ROW_COUNT], max(size, group[_ROW_COUNT])


def _footer(file: File, path: str) -> bytes:
    """The file's end, from the start of its footer."""

    def read(offset: int, size: int) -> bytes:
        start = max(0, offset)
        return read_ranges([(file, start, min(size, file.size - start))])[0]

    tail = read(file.size - _TAIL, _TAIL)
    if tail.endswith(_ENCRYPTED):
        raise FeedlineError(f"{path} is encrypted. Write it again without encryption.")
    if not tail.endswith(_MAGIC) or file.size < len(_MAGIC) + _TRAILER:
        if _MAGIC.startswith((head := read(0, 512))[:4]):
            raise cut_short(path, file.size, "with no footer")
        raise wrong_kind(path, "a Parquet file", head, "Name only the files of data.")
    size = int.from_bytes(tail[-_TRAILER:-4], "little") + _TRAILER
    if size > file.size - len(_MAGIC):
        raise _damaged(path, "its footer is longer than the file")
    if size > RECORD.value:
        raise too_large(path, "the footer", size)
    return tail[-size:] if size <= len(tail) else read(file.size - size, size)


def _schema(
    schema: pa.Schema, elements: Sequence[thrift.Struct], names: Names, path: str
) -> Schema:
    annotated = {}
    counts, columns = Counter(schema.names), annotations.by_column(elements)
    for number, field in enumerate(schema):
        if names is not None and field.name not in names:
            continue
        try:
            if counts[field.name] > 1:
                raise UnreadableTypeError("another column's name")
            annotated[field.name] = annotations.annotated(field, columns[number], names is not None)
            getter(pa.nulls(0, field.type))
        except UnreadableTypeError as error:
            raise error.refusal(path, field.name) from None
    classes = {n: each for n, each in annotations.class_names(schema).items() if n in annotated}
    return Schema(schema.names, {name: each for name, each in annotated.items() if each}, classes)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, FeedlineError | MemoryError):
            raise
        raise _damaged(path, str(error).strip()) from None


def _damaged(path: str, cause: str) -> FeedlineError:
    return FeedlineError(f"{path} is damaged, or pyarrow cannot read it ({cause}). Write it again.")


class _Ranges(io.RawIOBase):
    """One version of a file, of which just the bytes that are asked for are fetched."""

    def __init__(self, file: File) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._offset)
        (data,) = read_ranges([(self._file, self._offset, left if size < 0 else min(size, left))])
        self._offset += len(data)
        return data
