"""Arrow's files and streams, such as Hugging Face's saved datasets. Importing this loads pyarrow.

A plain file on a disk is mapped as it lies. Any other is decoded once, into the cache.
"""

import bisect
import contextlib
import functools
import hashlib
import io
import itertools
import json
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from feedline.core.errors import FeedlineError
from feedline.core.limits import UNPACKED
from feedline.core.settings import cache_limit
from feedline.formats import annotations
from feedline.formats.arrow import UnreadableTypeError, getter
from feedline.formats.arrow_messages import (
    FILE_MAGIC,
    STREAM_END,
    STREAM_START,
    CheckedMessages,
    has_compression,
)
from feedline.formats.base import index_table
from feedline.formats.cursor import temporary_copy
from feedline.formats.parquet import Names, Row, row_getter
from feedline.formats.parquet_rows import Encoder
from feedline.formats.refusals import cut_short, wrong_kind
from feedline.storage.cache import mapped
from feedline.storage.cache.copies import local_copy
from feedline.storage.cache.tables import Table
from feedline.storage.files import (
    File,
    is_on_disk,
    is_remote,
    open_file,
    read_ranges,
    refuse_a_change,
    shown,
)
from feedline.storage.identity import identity
from feedline.storage.names import on_disk
from feedline.storage.recent import Recent

_MEMORY_BYTES = 1 << 30


class Schema(msgspec.Struct):
    """What a file's wanted columns mean. It is kept in the file's table."""

    annotated: dict[str, list[annotations.Annotated]]
    class_names: dict[str, int]  # A checksum for each column that has ClassLabels.
    labels: list[list[str]]  # The names of each column that is one.

    @classmethod
    def of(cls, table: Table) -> "Schema":
        return msgspec.msgpack.decode(table["schema"].tobytes(), type=cls)


def index(file: File, names: Names, ends: bytes) -> Table:
    """`ends` is a digest of the file's two ends."""
    path = shown(file.path)
    head, tail = read_ranges([(file, 0, min(512, file.size)), (file, *_last(file.size, 8))])
    _check_start(head, path)
    if not tail.endswith(FILE_MAGIC if head.startswith(FILE_MAGIC) else STREAM_END):
        raise cut_short(path, file.size, "without the mark of its end")
    rows = _rows(file, names)
    stated = np.frombuffer(msgspec.msgpack.encode(schema_of(rows.schema, names, path)), np.uint8)
    digest = hashlib.sha256(ends + np.array(rows.starts, "<i8").tobytes()).digest()
    decoded = np.array([0 if rows.is_in_place else rows.size], "<i8")
    return index_table(rows.starts[-1], digest, schema=stated, decoded=decoded)


def read_rows(file: File, names: Names, numbers: Sequence[int]) -> list[Row]:
    rows = _rows(file, names)
    mapped.confirm(rows.memory)
    with _explained(shown(file.path)):
        found = rows.take(numbers)
    mapped.confirm(rows.memory)
    if not is_remote(file.path):  # Asking a server would cost a request.
        refuse_a_change(file)
    return found


def schema_of(schema: pa.Schema, names: Names, path: str) -> Schema:
    annotated, counts = {}, Counter(schema.names)
    for name in names or schema.names:
        if not counts[name]:
            raise FeedlineError(
                f"{path} has no column {name!r}: it has {schema.names}. Name those in fields=."
            )
        try:
            if counts[name] > 1:
                raise UnreadableTypeError("another column's name")
            annotated[name] = annotations.annotated(schema.field(name), [], names is not None)
            getter(pa.nulls(0, schema.field(name).type))
        except UnreadableTypeError as error:
            raise error.refusal(path, name) from None
    classes = {n: each for n, each in annotations.class_names(schema).items() if n in annotated}
    features = json.loads(schema.metadata[b"huggingface"])["info"]["features"] if classes else {}
    found = (features[n].get("names") for n in classes if isinstance(features[n], dict))
    labels = [list(map(str, each)) for each in found if isinstance(each, list)]
    return Schema({name: each for name, each in annotated.items() if each}, classes, labels)


class _Rows:
    """A file's batches. One is looked into only when a row of it is wanted."""

    def __init__(
        self, contents: tuple[pa.Schema, Iterator[pa.RecordBatch]], names: Names, memory: Any = None
    ) -> None:
        self.schema, self._batches, self._names = contents[0], list(contents[1]), names
        self.memory, self.is_in_place = memory, False
        self.starts = [0, *itertools.accumulate(batch.num_rows for batch in self._batches)]
        self.size: int = len(memory) if memory else sum(each.nbytes for each in self._batches)
        self._getters: list[Callable[[int], Row] | None] = [None] * len(self._batches)

    def take(self, numbers: Sequence[int]) -> list[Row]:
        starts, getters, rows = self.starts, self._getters, []
        for number in numbers:
            if not (get := getters[place := bisect.bisect(starts, number) - 1]):
                get = getters[place] = _getter(self._batches[place], self._names)
            rows.append(get(number - starts[place]))
        return rows


# Files that are mapped as they lie, their decoded copies, and those that the cache has no room for.
_in_place: Recent[_Rows] = Recent(8192)
_copied: Recent[_Rows] = Recent(4096, attrgetter("size"))
_in_memory: Recent[_Rows] = Recent(4096, attrgetter("size"))


def _rows(file: File, names: Names) -> _Rows:
    key, path = f"arrow rows {identity(file)}", shown(file.path)
    kept_as = key, names, mapped.losses()
    if rows := _in_place.get(kept_as) or _copied.get(kept_as) or _in_memory.get(kept_as):
        return rows
    with _explained(path):
        if is_on_disk(file.path):
            with open(on_disk(file.path), "rb") as stored:
                buffer = pa.py_buffer(memory := mapped.map_entry(stored))
            refuse_a_change(file)
            if not has_compression(memoryview(memory)):
                rows = _Rows(_batches(buffer, bytes(memory[:8])), names, memory)
                rows.is_in_place = True
                _in_place.put(kept_as, rows)
                return rows
        with (
            local_copy(key, functools.partial(_decoded, file), file.size, whole=True) as copy,
            contextlib.suppress(mapped.LostError),
        ):
            if copy:
                rows = _Rows(_batches(pa.py_buffer(memory := copy.mapped()), b""), names, memory)
                _copied.put(kept_as, rows, cache_limit())
                return rows
        with open_file(file.path) as source, opened(source, path) as contents:
            rows = _Rows(contents, names)
    refuse_a_change(file)
    _in_memory.put(kept_as, rows, _MEMORY_BYTES)
    return rows


@contextlib.contextmanager
def _decoded(file: File) -> Iterator[BinaryIO]:
    with open_file(file.path) as source, opened(source, shown(file.path)) as (schema, batches):
        empty = pa.RecordBatch.from_pylist([], schema)  # A file with no rows has a schema too.
        yield io.BufferedReader(Encoder(itertools.chain([next(batches, empty)], batches)))
    refuse_a_change(file)


@contextlib.contextmanager
def opened(source: BinaryIO, path: str) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """The schema and the batches of a buffered file, which may not seek."""
    with contextlib.ExitStack() as stack, _explained(path):
        _check_start(head := source.peek(512)[:512], path)  # type: ignore[attr-defined]
        is_file = head.startswith(FILE_MAGIC)
        if is_file and not source.seekable():  # Its footer is needed first.
            source = stack.enter_context(temporary_copy(source, path))
        messages = CheckedMessages(source, path)
        messages.is_in_footer = is_file
        schema, batches = _batches(messages, head)
        messages.is_in_footer = False

        def checked() -> Iterator[pa.RecordBatch]:
            total = 0
            for batch in batches:
                batch.validate(full=True)  # Arrow's own writer believes the offsets.
                if (total := total + batch.nbytes) > UNPACKED.value:
                    raise FeedlineError(f"{path} unpacks to {UNPACKED.refusal()}")
                yield batch

        yield schema, checked()


def _batches(source: Any, head: bytes) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if head.startswith(FILE_MAGIC):
        file = pa.ipc.open_file(source, options=options)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    reader = pa.ipc.open_stream(source, options=options)
    return reader.schema, iter(reader)


def _getter(batch: pa.RecordBatch, names: Names) -> Callable[[int], Row]:
    # A full check would read every string. Only those in views are left to Arrow to find.
    batch.validate(full=_has_views(batch.schema.types))
    return row_getter(batch, names)


def _has_views(kinds: Sequence[pa.DataType]) -> bool:
    return any(isinstance(k, pa.BaseExtensionType) or "view" in str(k) for k in kinds)


def _last(size: int, count: int) -> tuple[int, int]:
    return max(0, size - count), min(size, count)


def _check_start(head: bytes, path: str) -> None:
    if not head.startswith((FILE_MAGIC, STREAM_START)):
        raise wrong_kind(path, "an Arrow file", head, "Name only the files of data.")


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (
        pa.ArrowException,
        OSError,
        ValueError,
        IndexError,
        OverflowError,
        struct.error,
    ) as error:
        if isinstance(error, FeedlineError | MemoryError):
            raise
        raise FeedlineError(
            f"{path} is damaged, or pyarrow cannot read it ({error!s:.300}). Copy it again."
        ) from None
