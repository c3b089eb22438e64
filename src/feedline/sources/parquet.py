"""Parquet files. A row has no bytes of its own, so they are no `Format` of records."""

import contextlib
import importlib
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns, detached, each_row
from feedline.formats.cursor import temporary_copy
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source, Streaming
from feedline.sources.contents import identity
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import Files, Names, from_files
from feedline.sources.versions import file_edition, note, with_known_files
from feedline.storage import tables
from feedline.storage.doubts import warn_once
from feedline.storage.files import File, changed_error, for_files, open_file, shown, stat
from feedline.storage.folders import has_suffix
from feedline.storage.names import location
from feedline.storage.tables import Table

SUFFIXES = (".parquet", ".parq", ".pqt", ".pq")
_TABLE_LOGS = (  # Delta Lake's, and Iceberg's.
    f"*{'[0-9]' * 20}.json",
    *("v[0-9]*.metadata.json", f"{'[0-9]' * 5}-*.metadata.json"),
)
_PARTITION = re.compile(r"(?<=/)([^/=]+)=([^/]*)/")


def parquet(files: Files, fields: Fields = None, *, stream: bool | Streaming = False) -> Dataset:
    """The columns of each row, with their stored types. Workers need pyarrow.

    `fields` picks columns, or renames them as in `{"text": "content"}`. The rest are not read.
    """
    selection = stored_names(fields, "columns", {"text": "content"})
    return from_files(files, stream, lambda names, streaming: _Rows(names, selection, streaming))


@dataclass(frozen=True, eq=False)
class _Rows(Source):
    names: Names
    selection: dict[str, str] | None
    streaming: Streaming | None = None

    def list_parts(self) -> list[Listed]:
        paths = self.names.resolve(SUFFIXES + _TABLE_LOGS)
        _refuse_a_table(paths)
        if not self.selection:  # Otherwise a column that is wanted and absent is an error.
            _doubt_partitions(paths)
        return [Listed(path) for path in paths]

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        paths = [part.path for part in parts]
        return for_files(self._scan, paths, paths)

    def fetch(self, places: Places) -> list[Any]:
        _require_pyarrow()
        from feedline.formats.parquet_rows import read_rows

        parts, counts = places.by_part()
        groups = np.split(places.in_stored_order(), np.cumsum(counts[:-1]))
        records: list[Any] = [None] * len(places)

        def read(known: list[tuple[File, Table]]) -> list[Any]:
            def read_part(number: int) -> None:
                rows, numbers = groups[number].tolist(), places.indexes[groups[number]].tolist()
                found = read_rows(*known[number], self._columns, numbers)
                for row, record in zip(rows, found, strict=True):
                    records[row] = record

            for_files(read_part, range(len(groups)), [file.path for file, _ in known])
            return records

        return with_known_files(parts, self._learn, read)

    def records(self, part: Part, key: int) -> Generator[Any, None, None]:
        _require_pyarrow()
        from feedline.formats.parquet import batches, index, row_getter

        path, columns = shown(part.path), self._columns
        with _with_ranges(part.path) as file:
            table = index(file, columns, path)
            for batch in batches(file, table, columns, range(len(table["sizes"])), path):
                yield from map(row_getter(batch, columns), range(batch.num_rows))

    def parse(self, records: Any) -> Columns:
        return each_row(self._sample, records)

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"row {index} of {shown(part.path)}"

    def edition(self, part: Part) -> bytes:
        return file_edition(self, part.path) if self.streaming else part.digest

    @property
    def _columns(self) -> tuple[str, ...] | None:
        return tuple(sorted(set(self.selection.values()))) if self.selection else None

    def _sample(self, record: dict[str, Any] | str) -> dict[str, Any]:
        if isinstance(record, str):
            raise SampleError(record)
        names = self.selection.items() if self.selection else zip(record, record, strict=True)
        return {name: detached(record[column]) for name, column in names}

    def _scan(self, path: str) -> Scanned | int:
        table = self._index(file := stat(path))
        noted = note(b"%d" % zlib.crc32(repr(self._columns).encode()), file)
        return Scanned(
            table["count"].item(), table["digest"].tobytes(), noted, int(table["sizes"].sum())
        )

    def _learn(self, part: Part, file: File) -> tuple[File, Table]:
        table = self._index(file)
        if table["digest"].tobytes() != part.digest:
            raise changed_error(part.path)
        return file, table

    def _index(self, file: File) -> Table:
        _require_pyarrow()
        from feedline.formats.parquet import index

        key = f"parquet index for {self._columns} of {identity(file)}"
        return tables.load_or_build(key, lambda: index(file, self._columns, shown(file.path)))


def _refuse_a_table(paths: Sequence[str]) -> None:
    for path in paths:
        if has_suffix(path.rpartition("/")[2], _TABLE_LOGS):
            raise FeedlineError(
                f"{shown(path)} is the log of a Delta Lake or Iceberg table, whose files also hold "
                "rows that were deleted or replaced. Pass the list of its present files, as from "
                "DeltaTable.file_uris(); or, to read them all, a glob of the Parquet files."
            )


def _doubt_partitions(paths: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for path in paths:
        for name, value in _PARTITION.findall(location(path)):
            if first.setdefault(name, value) != value:
                return warn_once(
                    f"The values of {name!r} in folders' names, as in {shown(path)}, do not "
                    "become a column. If the files lack it, read each folder on its own, add the "
                    "value with map, and join them with concat. fields= ends this warning."
                )
    return None


@contextlib.contextmanager
def _with_ranges(path: str) -> Iterator[File]:
    """The footer comes last and is needed first, so what cannot seek is copied to the disk."""
    with contextlib.ExitStack() as stack:
        with open_file(path) as source:
            if not source.seekable():
                copy = stack.enter_context(temporary_copy(source, shown(path)))
                path = f"/dev/fd/{copy.fileno()}"
        yield stat(path)


def _require_pyarrow() -> None:
    try:
        importlib.import_module("pyarrow")
    except ImportError as error:
        raise FeedlineError(
            f"Reading Parquet needs pyarrow on every worker ({error}). Run "
            "`pip install 'feedline[parquet]'`."
        ) from None
