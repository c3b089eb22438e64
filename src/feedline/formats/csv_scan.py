"""One pass over a CSV, which finds its delimiter, its header, its rows and its columns' types.

The pass reads bytes as Latin-1, so that a character is a byte and no row can stop it.
"""

import array
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash

from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import RECORD
from feedline.formats.base import index_table
from feedline.formats.csv_types import Evidence, is_missing, is_number
from feedline.formats.lines import BOM, TextLines, decode_line
from feedline.formats.refusals import too_large, wrong_kind
from feedline.storage.cache.tables import Table

_BLOCK_BYTES = 1 << 20
_BLOCK_CELLS = 1 << 18
_HEAD_LINES = 32
_MAX_COLUMNS = 100_000
_DELIMITERS = "\t,;|"
_MARK = BOM.decode("latin-1")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_STARTS_A_VALUE = re.compile(r"\D{0,4}\d|\s*(true|false|-?inf)", re.IGNORECASE)
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')
_WORKBOOK = re.compile(
    rb"PK\x03\x04.{26}(\[Content_T|xl/|docProps/|_rels/|mimetype)|\xd0\xcf\x11", re.S
)
_OTHER_TEXT = re.compile(rb'\s*(<(!doctype|html|\?xml)|\[?\s*\{\s*"[^"]*"\s*:)', re.IGNORECASE)


class Options(msgspec.Struct, frozen=True):
    """What the user says of the files' form."""

    delimiter: str | None = None
    header: tuple[str, ...] | bool | None = None
    skip_lines: int | tuple[int, ...] | None = None
    quotes: bool = True

    def skips(self, line: int) -> bool:
        lines = self.skip_lines
        return line <= lines if isinstance(lines, int) else line in (lines or ())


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
        return len(row) >= width and not "".join(row[width:]).strip()

    def misfit(self, row: list[str]) -> str:
        return f"has {len(row)} cells, but the columns are {len(self.names)}: {self.names!r:.200}"


class _Lines:
    """A file's lines, with their endings. It knows where the last that it gave ends."""

    def __init__(self, file: BinaryIO, path: str, digest: xxhash.xxh3_128) -> None:
        self._file, self._path, self._digest = file, path, digest
        self.offset = self.number = 0
        self._ahead: list[str] = []
        self._rest = itertools.chain.from_iterable(self._blocks())

    def peek(self) -> list[str]:
        self._ahead += itertools.islice(self._rest, _HEAD_LINES - len(self._ahead))
        return self._ahead

    def skip(self) -> None:
        self.offset += len(self._ahead.pop(0))
        self.number += 1

    def __iter__(self) -> Iterator[str]:
        for line in itertools.chain(self._ahead, self._rest):
            self.offset += len(line)
            self.number += 1
            yield line.removeprefix(_MARK)

    def _blocks(self) -> Iterator[list[str]]:
        data, last = self._file.read(_BLOCK_BYTES), b""
        _check_head(data[:4096], self._path)
        self.offset = len(BOM) * data.startswith(BOM)
        data = data[self.offset :]
        while data:
            self._digest.update(data)
            *lines, last = (last + data).splitlines(keepends=True)
            if len(last) > RECORD.value:
                raise too_large(self._path, "a line", None)
            yield [line.decode("latin-1") for line in lines]
            data = self._file.read(max(_BLOCK_BYTES, len(last)))
        yield [last.decode("latin-1")] if last else []


def index(file: BinaryIO, path: str, options: Options) -> Table:
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(options))
    lines = _Lines(file, path, digest)
    layout = _layout(lines, path, options)
    rows = _rows(lines, layout, path)
    header = [] if isinstance(options.header, tuple) else _cells(next(rows, (0, 0, []))[2])
    layout.names = _names(header, path, options)
    columns, block = _Columns(header, width := len(layout.names)), []
    places, misfits, last = array.array("q"), 0, (0, [""])  # Each row's start, stop and line.
    first = header[0] if len(header) > 1 else None
    skipped = set(options.skip_lines if isinstance(options.skip_lines, tuple) else ())
    for start, line, row in rows:
        is_usual = len(row) == width and row[0].strip() not in ("", first)
        if line in skipped or not (is_usual or _is_sample(row, header, width)):
            continue
        places.extend((start, lines.offset, line))
        if len(row) == width or layout.fits(row):
            block.append((line, *row[:width]))
        elif (misfits := misfits + 1) == len(places) // 3 or 2 < misfits > len(places) // 6:
            raise _unfit_header(path, line, layout.misfit(row))
        if len(block) * width >= _BLOCK_CELLS:
            columns.add(block)
        last = line, row
    columns.add(block)
    if not isinstance(options.skip_lines, tuple):
        columns.refuse_units(path)
        _refuse_a_total(*last, path)
    columns.finish()
    if options.header is None:
        columns.refuse_no_header(path)
    for n, each in enumerate(columns.evidence):  # As pandas calls the index that it wrote.
        layout.names[n] = layout.names[n] or f"Unnamed: {n}" * each.has_values
    starts, stops, numbers = (
        np.array(places, "<u4" if lines.offset < 2**32 else "<i8").reshape(-1, 3).T
    )
    found = {"layout": layout, "evidence": columns.evidence}
    packed = {name: np.frombuffer(msgspec.msgpack.encode(it), "u1") for name, it in found.items()}
    arrays = {"starts": starts.copy(), "stops": stops.copy(), "lines": numbers.copy()}
    return index_table(len(starts), digest.digest(), **arrays, **packed)


def _rows(lines: _Lines, layout: Layout, path: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each one's offset, its first line and its cells."""
    start, line = lines.offset, lines.number + 1
    try:
        for row in layout.rows(lines):
            yield start, line, row
            start, line = lines.offset, lines.number + 1
    except csv.Error as error:
        raise FeedlineError(
            f"In {path}, the row that starts on line {line:,} has a quote that is not closed where "
            f"its cell ends ({error}). Copy the file again if it is cut short. If its quotes are "
            'plain text, pass quotes=False; within a quoted cell, write a quote as "".'
        ) from None


class _Columns:
    """The first row is held back until `finish`, to see whether it is like the others."""

    def __init__(self, header: list[str], width: int) -> None:
        self.evidence = [Evidence() for _ in range(width)]
        self._header, self._is_in_its_column = header, False
        self._first: tuple[Any, ...] = ()
        self._others = 0

    def add(self, block: list[tuple[Any, ...]]) -> None:
        """Take the rows out of `block`. Each starts with its line."""
        if block and not self._first:
            self._first = block.pop(0)
        self._others += len(block)
        if block:
            lines, *columns = zip(*block, strict=True)
            for evidence, cells in zip(self.evidence, columns, strict=True):
                evidence.add(cells, lines)
            pairs = zip(self._header, columns, strict=False)
            self._is_in_its_column |= any(name and name in cells for name, cells in pairs)
        block.clear()

    def finish(self) -> None:
        self.add([self._first] if self._first else [])

    def refuse_units(self, path: str) -> None:
        """A row of units or of types would turn every column of numbers into text."""
        pairs = zip(self._first[1:], self.evidence, strict=False)
        cells = [cell for cell, each in pairs if each.is_numbers]
        has_words = not (all(map(is_missing, cells)) or any(map(_STARTS_A_VALUE.match, cells)))
        if has_words and self._others > 2 and len(self._header) > 1:
            cause = (
                f"has words above the columns of numbers, as a row of units does: {cells!r:.200}"
            )
            raise _no_sample(path, self._first[0], cause)

    def refuse_no_header(self, path: str) -> None:
        """A word above a column of numbers shows a header, as do pandas' 0, 1, 2."""
        names, pairs = self._header, zip(self._header, self.evidence, strict=False)
        are_numbers = [is_number(name) for name, each in pairs if name and each.is_numbers]
        is_row = all(are_numbers) if are_numbers else self._is_in_its_column and len(names) > 1
        if is_row and [*filter(None, names)] != [str(n) for n in range(sum(map(bool, names)))]:
            raise FeedlineError(
                f"The first row of {path} looks like the others, and not like names of columns: "
                f"{names!r:.200}. If the file has no header, pass the names as header=[...]. If "
                "these are the names, pass header=True."
            )


def _refuse_a_total(line: int, row: list[str], path: str) -> None:
    word, *rest = [cell.strip() for cell in row if cell.strip()] or [""]
    if _TOTAL.fullmatch(word) and rest and all(map(is_number, rest)):
        raise _no_sample(path, line, f"looks like a total of the others: {row!r:.200}")


def _no_sample(path: str, line: int, cause: str) -> FeedlineError:
    return FeedlineError(
        f"In {path}, line {line:,} {cause}. Pass skip_lines=[{line}] to leave it out, or "
        "skip_lines=[] if it is a sample."
    )


def _check_head(head: bytes, path: str) -> None:
    if _WORKBOOK.match(head):
        raise FeedlineError(f"{path} is a spreadsheet's workbook. Save its sheet as CSV, in UTF-8.")
    if _OTHER_TEXT.match(head):
        raise wrong_kind(path, "a CSV", head, "Read JSON with fl.jsonl.")
    TextLines().check_head(head.replace(b"\r", b"\n"), path)


def _layout(lines: _Lines, path: str, options: Options) -> Layout:
    """It leaves `lines` at the header."""
    delimiter = options.delimiter
    while head := lines.peek():
        if hint := _EXCELS_HINT.fullmatch(head[0]):
            delimiter = delimiter or hint[1]
        elif not options.skips(lines.number + 1) and head[0].strip(f" \r\n{_DELIMITERS}"):
            break
        lines.skip()
    layout = Layout(delimiter or _delimiter(head, path, options.quotes), options.quotes)
    parts = head[0].split(layout.delimiter)[1:] if head else []
    layout.is_spaced = bool(parts) and all(part.startswith(" ") for part in parts)
    return layout


def _delimiter(head: list[str], path: str, quotes: bool) -> str:
    """The one that cuts most of the first rows as it cuts the header, into the most cells."""
    scores = {}
    for delimiter in _DELIMITERS:
        widths = [len(row) for row in Layout(delimiter, quotes).rows(head, strict=False) if row]
        if widths and widths[0] > 1:
            is_even = 2 * widths.count(widths[0]) > len(widths)
            scores[delimiter] = (1 + is_even, delimiter == "\t", widths[0])
        elif (
            len(widths) > 2 and 1 not in widths[-2:] and 2 * widths.count(widths[-1]) > len(widths)
        ):
            scores[delimiter] = (0, False, ord(delimiter))  # A title, which is refused by name.
    best = [each for each, score in scores.items() if score == max(scores.values())] or [","]
    if len(best) > 1:
        raise FeedlineError(
            f"The cells of {path} may be separated by {best[0]!r} or by {best[1]!r}. "
            "Pass one of them "
            "as delimiter=."
        )
    return best[0]


def _cells(row: list[str]) -> list[str]:
    """Without the spaces around them, and the empty ones at the end."""
    cells = [cell.strip(" \t") for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _names(header: list[str], path: str, options: Options) -> list[str]:
    if isinstance(options.header, tuple):
        return list(options.header)
    if len(header) > _MAX_COLUMNS:
        raise FeedlineError(
            f"{path} has {len(header):,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Save so wide a table as an array, with np.save."
        )
    try:
        return [decode_line(name.encode("latin-1")).strip() for name in header]
    except SampleError as error:
        raise FeedlineError(f"In the header of {path}, {error}") from None


def _is_sample(row: list[str], header: list[str], width: int) -> bool:
    """Spreadsheets leave empty rows, and joined files have headers in their middle."""
    if not (cells := _cells(row)):
        return width == 1 and row == [""]  # It was written as "".
    return width == 1 or cells != header


def _unfit_header(path: str, line: int, cause: str) -> FeedlineError:
    return FeedlineError(
        f"In {path}, the row on line {line:,} {cause}. If titles or comments come before "
        "the header, pass their number of lines as skip_lines=. Otherwise check delimiter=, and "
        "put quotes around cells that hold it."
    )
