"""Parquet files, with the columns that their partition folders add."""

import contextlib
import functools
import importlib
import os
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core.errors import FeedlineError
from feedline.dataset.dataset import Dataset
from feedline.formats.bookmark import Bookmark
from feedline.formats.cursor import temporary_copy
from feedline.formats.partitions import partition_values
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Scanned, Streaming
from feedline.sources.column_files import ColumnFiles, RowReader, refuse_other_classes
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import Files, from_files
from feedline.sources.versions import for_parts, note, open_part, refuse_if_written, terms_of
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, changed_error, is_pipe, shown, stat
from feedline.storage.identity import identity
from feedline.storage.listing import listing
from feedline.storage.listing.folders import has_suffix

SUFFIXES = (".parquet", ".parq", ".pqt", ".pq")
UNFINISHED = "part-unfinished.parquet"  # It lies among the shards until `save` has written all.
_TABLE_LOGS = (  # Delta Lake's, and Iceberg's.
    f"*{'[0-9]' * 20}.json",
    *("v[0-9]*.metadata.json", f"{'[0-9]' * 5}-*.metadata.json"),
)


def parquet(files: Files, fields: Fields = None, *, stream: bool | Streaming = False) -> Dataset:
    """Read Parquet files, and give each row as a dict of its columns.

    Columns keep their stored types. A partition folder such as `label=cat` adds a column to the
    files below it. Workers need `pip install 'feedline[parquet]'`.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.parquet`, a list
            of those, or a `file_list`.
        fields: A list of the columns to read, or a dict that also renames them, such as
            `{"text": "content"}`. By default all are read.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
    """
    selection = stored_names(fields, "columns", {"text": "content"})
    return from_files(files, stream, lambda names, streaming: _Rows(names, selection, streaming))


class _Terms(msgspec.Struct, array_like=True):
    """What is known of a file from the listing."""

    columns: int  # A checksum of those that are wanted.
    partition: dict[str, Any]
    class_names: dict[str, int]  # The first file's, as in `Schema`.


class _Reading(NamedTuple):
    """How one file's rows become samples."""

    stored: tuple[str, ...] | None  # The wanted columns that are in the file itself.
    annotated: dict[str, Any]  # As in `Schema`.
    partition: dict[str, Any]

    def of(self, row: dict[str, Any] | str) -> dict[str, Any] | str:
        if isinstance(row, str) or not (self.annotated or self.partition):
            return row
        row = _Row(row)
        row.reading = self
        return row


class _Row(dict[str, Any]):
    """A stream's checksum covers the stored values alone, so the rest lies beside them."""

    reading: _Reading


class _Rows(ColumnFiles):
    def list_parts(self) -> list[Listed]:
        selections = self.names.select(SUFFIXES + _TABLE_LOGS)
        _refuse_a_table(listed := [path for each in selections for path in each.paths])
        _refuse_unfinished(listed)
        paths = listing.checked_paths(selections)
        found_by = [each.pattern or path for each in selections for path in each.paths]
        partitions = partition_values(list(zip(paths, found_by, strict=True)), self.columns)
        columns, classes = zlib.crc32(repr(self.columns).encode()), self._class_names(paths)
        terms = [msgspec.msgpack.encode(_Terms(columns, each, classes)) for each in partitions]
        return self.listed(paths, terms)

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        return for_parts(self._scan, parts)

    def row_reader(self, part: Part, file: File) -> RowReader:
        if (table := self._index(file, part.path))["digest"].tobytes() != part.digest:
            raise changed_error(part.path)
        from feedline.formats.parquet_rows import read_rows

        reading = self._reading(part, table)
        return lambda rows: map(reading.of, read_rows(file, table, reading.stored, rows))

    def records_from(self, part: Part, key: int, bookmark: Bookmark) -> Generator[Any, None, None]:
        require_pyarrow()
        from feedline.formats.parquet import batches, row_getter

        with _with_ranges(part) as file:
            table = self._index(file, part.path)
            reading, (_, first) = self._reading(part, table), bookmark.start or (0, 0)
            firsts, before = table["rows"], np.cumsum([0, *table["sizes"]])

            def section_of(row: int) -> int:
                return int(np.searchsorted(firsts, row, side="right")) - 1

            bookmark.file_check = zlib.crc32(table["digest"].tobytes())
            sections = range(section_of(first) if first else 0, len(table["sizes"]))
            start, row = int(firsts[sections.start]), 0
            bookmark.place_of = lambda _: (int(before[section_of(start + row)]), start + row)
            for batch in batches(file, table, reading.stored, sections, shown(part.path)):
                get = row_getter(batch, reading.stored)
                for row in range(max(0, first - start), batch.num_rows):
                    yield reading.of(get(row))
                start += batch.num_rows

    def values(self, record: dict[str, Any] | str) -> dict[str, Any] | str:
        return _completed(record) if isinstance(record, _Row) else record

    def _scan(self, part: Part) -> Scanned | int:
        table = self._index(file := stat(part.path), part.path)
        self._reading(part, table)
        noted = note(terms_of(part), file)
        return Scanned(
            table["count"].item(), table["digest"].tobytes(), noted, int(table["sizes"].sum())
        )

    def _index(self, file: File, path: str) -> Table:
        require_pyarrow()
        from feedline.formats.parquet import index

        build = functools.partial(index, file, self.columns, shown(path))
        if self.streaming:
            return build()
        return tables.load_or_build(
            f"parquet index 2 for {self.columns} of {identity(file)}", build, tables.is_small(file)
        )

    def _class_names(self, paths: Sequence[str]) -> dict[str, int]:
        if len(paths) == 1 or is_pipe(paths[0]):  # A command is run only to be read.
            return {}
        first = Part(os.fsencode(paths[0]), 0, note=note(b""))
        opened = _with_ranges(first) if self.streaming else contextlib.nullcontext(stat(paths[0]))
        with opened as file:
            table = self._index(file, paths[0])
        from feedline.formats.parquet import Schema

        return Schema.of(table).class_names

    def _reading(self, part: Part, table: Table) -> _Reading:
        from feedline.formats.parquet import Schema

        schema, terms, wanted = Schema.of(table), _terms(part), self.columns
        partition = {n: value for n, value in terms.partition.items() if n not in schema.columns}
        if absent := set(wanted or ()) - {*schema.columns, *partition}:
            raise FeedlineError(
                f"{shown(part.path)} has no column {min(absent)!r}: it has "
                f"{[*schema.columns, *partition]}. Name those in fields=."
            )
        refuse_other_classes(terms.class_names, schema.class_names, part)
        stored = wanted and tuple(name for name in wanted if name not in partition)
        return _Reading(stored, schema.annotated, partition)


def _terms(part: Part) -> _Terms:
    return msgspec.msgpack.decode(terms_of(part), type=_Terms)


def _completed(row: _Row) -> dict[str, Any]:
    from feedline.formats.annotations import completed

    return completed({**row, **row.reading.partition}, row.reading.annotated)


def _refuse_unfinished(paths: Sequence[str]) -> None:
    folders, listed = {path.rpartition("/")[0] for path in paths}, set(paths)
    for mark in sorted(f"{folder}/{UNFINISHED}" for folder in folders):
        if mark in listed or os.path.exists(mark):  # Shards may be named one by one.
            raise FeedlineError(
                f"{shown(mark.rpartition('/')[0])} is unfinished: save is still writing it, or was "
                "stopped. Run the same save again, which goes on from where it was."
            )


def _refuse_a_table(paths: Sequence[str]) -> None:
    for path in paths:
        if has_suffix(path.rpartition("/")[2], _TABLE_LOGS):
            raise FeedlineError(
                f"{shown(path)} is the log of a Delta Lake or Iceberg table, whose files also hold "
                "rows that were deleted or replaced. Pass the list of its present files, as from "
                "DeltaTable.file_uris(); or, to read them all, a glob of the Parquet files."
            )


@contextlib.contextmanager
def _with_ranges(part: Part) -> Iterator[File]:
    """The footer comes last and is needed first, so what cannot seek is copied to the disk."""
    with contextlib.ExitStack() as stack:
        with open_part(part) as source:
            if source.seekable():
                refuse_if_written(part, file := stat(part.path))
            else:
                copy = stack.enter_context(temporary_copy(source, shown(part.path)))
                file = stat(f"/dev/fd/{copy.fileno()}")
        yield file


def require_pyarrow() -> None:
    try:
        importlib.import_module("pyarrow")
    except ImportError as error:
        raise FeedlineError(
            f"Reading Parquet needs pyarrow on every worker ({error}). Run "
            "`pip install 'feedline[parquet]'`."
        ) from None
