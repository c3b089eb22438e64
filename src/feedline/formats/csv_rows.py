"""CSV files. A row is a range of bytes, and a block of rows is converted column by column."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns, each_row
from feedline.formats import csv_scan
from feedline.formats.base import IndexedFormat, Reader
from feedline.formats.csv_scan import Layout, Options
from feedline.formats.csv_types import converted
from feedline.formats.lines import decode_line
from feedline.formats.picks import Picks
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect, with_compressed
from feedline.storage.ranges import Ranges

Column = tuple[str, str, str]  # Its field, its name in the files, and how its cells are read.
# Its line, its bytes, and in MessagePack its file's `Layout` and the wanted columns.
Record = tuple[int, bytes, tuple[bytes, bytes]]


@dataclass(frozen=True, eq=False)
class Csv(IndexedFormat):
    options: Options
    selection: dict[str, str] | None = None
    types: dict[str, type] | None = None
    decimal: str | None = None
    columns: bytes = b""  # They are known once all the files have been scanned.

    name, suffixes = "csv", with_compressed(".csv", ".tsv")

    @property
    def index_name(self) -> str:
        return f"index with {self.options!a}"

    def compression(self, head: bytes) -> str | None:
        return detect(head, ("gzip", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        return csv_scan.index(file, path, self.options)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> list[Record]:
        starts = picks.column("starts")
        picks.refuse_large(sizes := picks.column("stops") - starts, "row")
        found = reader.each(Ranges(picks.counts, starts, sizes))
        plans = [(table["layout"].tobytes(), self.columns) for table in picks.tables]
        files = np.arange(len(plans)).repeat(picks.counts)[rows].tolist()
        lines, data = picks.column("lines")[rows].tolist(), map(found.__getitem__, rows.tolist())
        return list(zip(lines, data, map(plans.__getitem__, files), strict=True))

    def parse(self, records: Sequence[Record]) -> Columns:
        try:
            return _block(records)
        except SampleError:
            each_row(lambda record: _block([record]), records)  # Says which row is bad.
            raise

    def describe(self, number: int, record: Record) -> str:
        return f"line {record[0]}"


def _block(records: Sequence[Record]) -> dict[str, Any]:
    _, data, plans = zip(*records, strict=True)
    if len(set(plans)) == 1:
        return _columns(data, *plans[0])
    groups = defaultdict(list)
    for row, plan in enumerate(plans):
        groups[plan].append(row)
    parts = [_columns([data[row] for row in rows], *plan) for plan, rows in groups.items()]
    order = np.argsort(np.concatenate([*groups.values()])).tolist()
    joined = {field: [value for part in parts for value in part[field]] for field in parts[0]}
    return {field: [values[n] for n in order] for field, values in joined.items()}


@functools.lru_cache(maxsize=256)
def _plan(layout: bytes, columns: bytes) -> tuple[Layout, list[tuple[Column, int]]]:
    """Each wanted column comes with its place in this file's rows."""
    found = msgspec.msgpack.decode(layout, type=Layout)
    places = {name: place for place, name in enumerate(found.names)}
    wanted = msgspec.msgpack.decode(columns, type=list[Column])
    return found, [(column, places[column[1]]) for column in wanted]


def _columns(data: Sequence[bytes], *plan: bytes) -> dict[str, Any]:
    layout, wanted = _plan(*plan)
    try:
        texts = b"\0".join(data).decode().split("\0")
    except UnicodeDecodeError:
        texts = []
    if len(texts) != len(data):
        texts = list(map(decode_line, data))  # Which says why one is bad.
    rows = list(layout.rows(texts))
    if set(map(len, rows)) != {len(layout.names)}:
        for row in (row for row in rows if not layout.fits(row)):
            raise SampleError(
                f"the row {layout.misfit(row)}. Give it a cell for each, with quotes around any "
                f"that holds {layout.delimiter!r}."
            )
    cells, columns = list(zip(*rows, strict=False)), {}
    for (field, name, how), place in wanted:
        try:
            columns[field] = converted(cells[place], how)
        except (ValueError, KeyError):
            raise SampleError(
                f"the column {name!r} holds {cells[place][0]!r:.60}, which is no "
                f"{how.strip('$.,?')}. Mend the row, or name another type in types=."
            ) from None
    return columns
