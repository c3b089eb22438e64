"""A CSV's bytes, cut into rows and cells a block at a time. Its cells are given as Latin-1."""

import csv
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats import _kernel
from feedline.formats.lines import BOM
from feedline.formats.refusals import too_large
from feedline.storage.ranges import packed

_BLOCK_BYTES = 1 << 22
_HEAD_BYTES = 4096
_HEAD_LINES = 32


class Layout(msgspec.Struct):
    """What a file's form is."""

    delimiter: str
    quotes: bool
    is_spaced: bool = False  # Whether a space follows each delimiter.
    names: list[str] = []  # Of each cell, or "" for an empty column with no name.

    def rows(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        if csv.field_size_limit() < RECORD.value:
            csv.field_size_limit(RECORD.value)
        quoting = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        form = {"delimiter": self.delimiter, "skipinitialspace": self.is_spaced, "strict": strict}
        return csv.reader(lines, quoting=quoting, **form)  # type: ignore[arg-type]

    def fits(self, row: list[str]) -> bool:
        width = len(self.names)
        return len(row) >= width and not "".join(row[width:]).strip(" \t")

    def misfit(self, row: list[str]) -> str:
        return f"has {len(row)} cells, but the columns are {len(self.names)}: {self.names!r:.200}"


class Rows(NamedTuple):
    """Some rows of one block. Each array has an item for each of them."""

    data: bytes
    offset: int  # Of `data` in the file. The other offsets are within `data`.
    starts: Array
    stops: Array
    lines: Array  # On which each starts.
    widths: Array
    filled: Array  # How many cells it has up to the last that is not blank.
    cells: Array  # (rows, width, 2): each one's start and stop, without quotes and spaces.

    def only(self, chosen: Array | slice) -> "Rows":
        return Rows(self.data, self.offset, *(each[chosen] for each in self[2:]))

    def parsed(self, row: int, layout: Layout) -> list[str]:
        text = self.data[self.starts[row] : self.stops[row]].removeprefix(BOM)
        return next(layout.rows([text.decode("latin-1")]), [])

    def texts(self, column: int, rows: Array) -> list[str]:
        found = _kernel.strings(self.data, *map(packed, self.cells[rows, column].T))
        return [cell.decode("latin-1") for cell in found]

    def with_new_forms(self, column: int) -> Array:
        """The rows whose cell could show something of the column's type that no earlier one has."""
        are_new = _kernel.new_forms(self.data, *map(packed, self.cells[:, column].T))
        return np.flatnonzero(np.frombuffer(are_new, bool))

    def holding(self, column: int, text: str, among: Array | None = None) -> Array:
        """The rows that have that cell."""
        rows = np.arange(len(self.lines)) if among is None else among
        starts, stops = self.cells[rows, column].T
        is_as_long = stops - starts == len(cell := text.encode("latin-1"))
        found = _kernel.strings(self.data, packed(starts[is_as_long]), packed(stops[is_as_long]))
        return rows[is_as_long][[*map(cell.__eq__, found)]] if cell in found else rows[:0]


class Text:
    """What is left of a file, from the start of a line."""

    def __init__(self, file: BinaryIO, path: str, digest: xxhash.xxh3_128) -> None:
        self._file, self._path, self._digest = file, path, digest
        self.head = file.read(_HEAD_BYTES)
        self._data, self._at, self._is_last = self.head.removeprefix(BOM), 0, False
        self._offset, self.line = len(self.head) - len(self._data), 1
        digest.update(self._data)

    def peek(self) -> list[str]:
        """The next few lines, with their endings."""
        size = _HEAD_BYTES
        while True:
            lines = self._data[self._at : self._at + size].splitlines(keepends=True)
            has_all = self._at + size >= len(self._data)
            if len(lines) > _HEAD_LINES or (has_all and self._is_last):
                return [line.decode("latin-1") for line in lines[:_HEAD_LINES]]
            if not has_all:
                size *= 8
            elif len(lines) > 1 and len(self._data) - self._at > RECORD.value:
                return [line.decode("latin-1") for line in lines[:-1]]
            else:
                self._read()

    def skip(self, line: str) -> None:
        self._at += len(line)
        self.line += 1

    def rows(self, layout: Layout, most: int) -> Rows | None:
        """None at the end."""
        dialect = layout.delimiter.encode("latin-1"), layout.quotes, layout.is_spaced
        while True:
            found, cells, has_bad_quote = _kernel.csv_rows(
                self._data, self._at, self._is_last, *dialect, len(layout.names), most
            )
            if found:
                break
            if has_bad_quote:
                raise _quote_error(self._path, self.line)
            if self._is_last:
                return None
            self._read()
        stops, breaks, *counts = np.frombuffer(found, np.int64).reshape(-1, 4).T
        starts, lines = np.append(self._at, stops[:-1]), self.line + breaks.cumsum() - breaks
        self._at, self.line = stops.item(-1), lines.item(-1) + breaks.item(-1)
        spans = np.frombuffer(cells, np.int64).reshape(len(stops), len(layout.names), 2)
        return Rows(self._data, self._offset, starts, stops, lines, counts[0], counts[1], spans)

    def _read(self) -> None:
        if len(rest := self._data[self._at :]) > RECORD.value:
            raise too_large(self._path, f"the row that starts on line {self.line:,}", None)
        self._digest.update(more := self._file.read(max(_BLOCK_BYTES, len(rest))))
        self._offset += self._at
        self._data, self._at, self._is_last = rest + more, 0, not more


class QuotesError(FeedlineError):
    """The file's quotes may be plain text."""


def _quote_error(path: str, line: int) -> QuotesError:
    return QuotesError(
        f"In {path}, the row that starts on line {line:,} has a quote that is not closed where its "
        "cell ends. Copy the file again if it is cut short. If its quotes are plain text, pass "
        'quotes=False; within a quoted cell, write a quote as "".'
    )
