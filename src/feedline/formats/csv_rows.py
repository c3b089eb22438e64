"""CSV files. A row is a range of bytes, and a block of rows is converted column by column."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns, each_row
from feedline.formats import _kernel, csv_scan
from feedline.formats.base import IndexedFormat, Reader
from feedline.formats.csv_scan import Options
from feedline.formats.csv_text import Layout
from feedline.formats.csv_types import converted
from feedline.formats.lines import decode_line
from feedline.formats.picks import Picks
from feedline.formats.slices import Slices
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect, with_compressed
from feedline.storage.ranges import Ranges, packed

Column = tuple[str, str, str]  # Its field, its name in the files, and how its cells are read.
Plan = tuple[bytes, bytes]  # In MessagePack, a file's `Layout` and the wanted columns.
Record = tuple[int, bytes, Plan]  # It starts with its line.


@dataclass(frozen=True, eq=False)
class _Block:
    """It stands for a list of records, whose tuples would cost as much as parsing them does."""

    rows: Slices
    files: Array  # For each row, a place in `plans`.
    plans: Sequence[Plan]

    @classmethod
    def of(cls, records: "Sequence[Record] | _Block") -> "_Block":
        if isinstance(records, _Block):
            return records
        rows = Slices.of([record[:2] for record in records])
        return cls(rows, *_numbered([plan for _, _, plan in records]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Array) -> "_Block":
        return _Block(self.rows[rows], self.files[rows], self.plans)

    def __iter__(self) -> Iterator[Record]:
        return ((*row, self.plans[n]) for row, n in zip(self.rows, self.files, strict=True))


@dataclass(frozen=True, eq=False)
class Csv(IndexedFormat):
    options: Options
    selection: dict[str, str] | None = None
    types: dict[str, type] | None = None
    decimal: str | None = None
    columns: bytes = b""  # They are known once all the files have been scanned.

    name, suffixes = "csv", with_compressed(".csv", ".tsv")
    why_empty = "A table needs rows below its header. If its only row is data, pass header=[...]."

    @property
    def index_name(self) -> str:
        return f"index with {self.options!a}"

    def compression(self, head: bytes) -> str | None:
        return detect(head, ("gzip", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        return csv_scan.index(file, path, self.options)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> _Block:
        starts = picks.column("starts")
        picks.refuse_large(sizes := picks.column("stops") - starts, "row")
        data, stops = reader.joined(Ranges(picks.counts, starts, sizes)), sizes.cumsum()
        files, plans = _numbered(
            [(each["layout"].tobytes(), self.columns) for each in picks.tables]
        )
        found = Slices(picks.column("lines"), data, stops - sizes, stops)
        return _Block(found, files.repeat(picks.counts), plans)[rows]

    def parse(self, records: Sequence[Record] | _Block) -> Columns:
        try:
            return _parsed(_Block.of(records))
        except SampleError:
            each_row(lambda record: _parsed(_Block.of([record])), records)  # Says which row is bad.
            raise

    def describe(self, number: int, record: Record) -> str:
        return f"line {record[0]}"


def _numbered(plans: Sequence[Plan]) -> tuple[Array, list[Plan]]:
    """Each one's place among those that differ, and those."""
    places: dict[Plan, int] = {}
    return np.array([places.setdefault(plan, len(places)) for plan in plans]), list(places)


def _parsed(block: _Block) -> dict[str, Any]:
    if len(block.plans) == 1:
        return _columns(block.rows, *block.plans[0])
    kinds = np.unique(block.files).tolist()
    parts = [_columns(block.rows[block.files == n], *block.plans[n]) for n in kinds]
    order = np.argsort(np.argsort(block.files, kind="stable")).tolist()
    joined = {field: [value for part in parts for value in part[field]] for field in parts[0]}
    return {field: [values[n] for n in order] for field, values in joined.items()}


@functools.lru_cache(maxsize=256)
def _plan(layout: bytes, columns: bytes) -> tuple[Layout, list[tuple[Column, int]]]:
    """Each wanted column comes with its place in this file's rows."""
    found = msgspec.msgpack.decode(layout, type=Layout)
    places = {name: place for place, name in enumerate(found.names)}
    wanted = msgspec.msgpack.decode(columns, type=list[Column])
    return found, [(column, places[column[1]]) for column in wanted]


def _cells(rows: Slices, layout: Layout) -> list[str]:
    """Those of each row in turn."""
    try:
        texts = _kernel.texts(rows.data, packed(rows.starts), packed(rows.stops))
    except ValueError:
        texts = list(map(decode_line, rows.strings()))  # Which says why one is bad.
    cells: list[str] = []
    width, delimiter, is_spaced = len(layout.names), layout.delimiter, layout.is_spaced
    # A row with no quotes needs no parser, which takes several times as long as `split`.
    is_quoted = [is_spaced or '"' in text for text in texts]
    quoted = layout.rows(itertools.compress(texts, is_quoted))
    for text, needs_parser in zip(texts, is_quoted, strict=True):
        row = next(quoted) if needs_parser else text.rstrip("\r\n").split(delimiter)
        if len(row) != width:
            if not layout.fits(row):
                raise SampleError(
                    f"the row {layout.misfit(row)}. Give it a cell for each, with quotes around "
                    f"any that holds {delimiter!r}."
                )
            del row[width:]
        cells += row
    return cells


def _columns(rows: Slices, *plan: bytes) -> dict[str, Any]:
    layout, wanted = _plan(*plan)
    cells, columns = _cells(rows, layout), {}
    for (field, name, how), place in wanted:
        try:
            columns[field] = converted(cells[place :: len(layout.names)], how)
        except (ValueError, KeyError):
            raise SampleError(
                f"the column {name!r} holds {cells[place]!r:.60}, which is no "
                f"{how.strip('$.,?')}. Fix the row, or name another type in types=."
            ) from None
    return columns
