"""One pass over a CSV, which finds its delimiter, its header, its rows and its columns' types.

The pass reads bytes as Latin-1, so that a character is a byte and no row can stop it.
"""

import itertools
import re
from typing import BinaryIO

import msgspec
import numpy as np
import xxhash

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.formats.base import index_table
from feedline.formats.csv_text import Layout, QuotesError, Rows, Text
from feedline.formats.csv_types import Evidence, is_missing, is_number
from feedline.formats.lines import TextLines, decode_line
from feedline.formats.refusals import wrong_kind
from feedline.storage.cache.tables import Table

_BLOCK_CELLS = 1 << 18
_FIRST_CELLS = 64  # Which are enough to show most columns of text for what they are.
_MAX_COLUMNS = 100_000
_DELIMITERS = "\t,;|"
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_STARTS_A_VALUE = re.compile(r"\D{0,4}\d|\s*(true|false|-?inf)", re.IGNORECASE)
_SUFFIX = re.compile(r"(?<=\S)\.[a-z][a-z\d]{1,3}$", re.IGNORECASE)
_PLACE = re.compile(r"\w+://|\S*[/\\]\S+[/\\]")
_ENDS_A_SENTENCE = (".", "!", "?", "。", "\uff01", "\uff1f")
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
    quotes: bool | None = None

    def skips(self, line: int) -> bool:
        lines = self.skip_lines
        return line <= lines if isinstance(lines, int) else line in (lines or ())


def index(file: BinaryIO, path: str, options: Options) -> Table:
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(options))
    text = Text(file, path, digest)
    _check_head(text.head, path)
    layout = _layout(text, path, options)
    first = None if isinstance(options.header, tuple) else text.rows(layout, 1)
    header = _cells(first.parsed(0, layout)) if first else []
    layout.names = _names(header, path, options)
    columns, width = _Columns(header, len(layout.names)), len(layout.names)
    repeated = header or [name.encode(errors="replace").decode("latin-1") for name in layout.names]
    skipped = options.skip_lines if isinstance(options.skip_lines, tuple) else ()
    places = [np.zeros((3, 0), np.int64)]  # Each row's start, stop and line.
    count, misfits, last = 0, 0, None
    while rows := text.rows(layout, _BLOCK_CELLS // (width + 1) + 1):
        if options.quotes is None and layout.delimiter == "\t" and width > 1:
            _refuse_swallowed_rows(rows, text.line, width, path)
        rows = rows.only(_are_samples(rows, repeated, layout) & ~np.isin(rows.lines, skipped))
        if not len(rows.lines):
            continue
        places.append(np.stack([rows.starts + rows.offset, rows.stops + rows.offset, rows.lines]))
        fits = (rows.widths >= width) & (rows.filled <= width)
        for row in np.flatnonzero(~fits).tolist():
            misfits += 1
            if misfits == count + row + 1 or 2 < misfits > (count + row + 1) // 2:
                raise _unfit_header(path, rows.lines[row], layout.misfit(rows.parsed(row, layout)))
        columns.add(rows if fits.all() else rows.only(fits))
        count, last = count + len(rows.lines), rows
    if last and not isinstance(options.skip_lines, tuple):
        columns.refuse_units(path, layout)
        _refuse_a_total(last.lines[-1], last.parsed(-1, layout), path)
    columns.finish()
    if options.header is None:
        columns.refuse_no_header(path)
    for n, each in enumerate(columns.evidence):  # As pandas calls the index that it wrote.
        layout.names[n] = layout.names[n] or f"Unnamed: {n}" * each.has_values
    is_small = places[-1].max(initial=0) < 2**32
    joined = np.concatenate(places, axis=1, dtype="<u4" if is_small else "<i8", casting="unsafe")
    found = {"layout": layout, "evidence": columns.evidence}
    packed = {name: np.frombuffer(msgspec.msgpack.encode(it), "u1") for name, it in found.items()}
    arrays = dict(zip(["starts", "stops", "lines"], joined, strict=True))
    return index_table(count, digest.digest(), **arrays, **packed)


def _are_samples(rows: Rows, header: list[str], layout: Layout) -> Array:
    """Spreadsheets leave empty rows, and joined files have headers in their middle."""
    are_samples: Array = rows.filled > 0
    if len(layout.names) == 1:
        for row in np.flatnonzero(~are_samples).tolist():
            are_samples[row] = rows.parsed(row, layout) == [""]  # It was written as "".
    elif header:
        alike = np.flatnonzero(rows.filled == len(header))
        for column, name in enumerate(header):
            if len(alike) and '"' not in name:  # A quote may have been doubled.
                alike = rows.holding(column, name, alike)
        for row in alike.tolist():
            are_samples[row] = _cells(rows.parsed(row, layout)) != header
    return are_samples


def _refuse_swallowed_rows(rows: Rows, next_line: int, width: int, path: str) -> None:
    """Many TSV files quote nothing, so one text may start with a quote that a later one ends."""
    for row in np.flatnonzero(np.diff(rows.lines, append=next_line) > 1).tolist():
        lines = rows.data[rows.starts[row] : rows.stops[row]].splitlines()
        if all(line.count(b"\t") == width - 1 for line in lines):
            raise QuotesError(
                f"In {path}, quotes make one row of the {len(lines):,} lines from line "
                f"{rows.lines[row]:,} on, but each looks like a whole row. Pass quotes=False if "
                "the file's quotes are plain text, or quotes=True if they enclose a cell."
            )


class _Columns:
    """The first row is held back until `finish`, to see whether it is like the others."""

    def __init__(self, header: list[str], width: int) -> None:
        self.evidence = [Evidence() for _ in range(width)]
        self._header, self._is_in_its_column = header, False
        self._first: Rows | None = None
        self._others = 0
        self._top: Rows | None = None

    def add(self, rows: Rows) -> None:
        if len(rows.lines) and not self._top:
            self._top = rows.only(slice(_FIRST_CELLS))
        if len(rows.lines) and not self._first:
            self._first, rows = rows.only(slice(1)), rows.only(slice(1, None))
        self._others += len(rows.lines)
        for column, evidence in enumerate(self.evidence):
            if not evidence.fits:
                continue
            telling = rows.with_new_forms(column)
            for some in (telling[:_FIRST_CELLS], telling[_FIRST_CELLS:]):
                if evidence.fits and len(some):
                    evidence.add(rows.texts(column, some), rows.lines[some].tolist())
        self._is_in_its_column = self._is_in_its_column or any(
            len(rows.holding(column, name)) for column, name in enumerate(self._header) if name
        )

    def finish(self) -> None:
        if self._first:
            self.add(self._first)

    def refuse_units(self, path: str, layout: Layout) -> None:
        """A row of units or of types would turn every column of numbers into text."""
        assert self._first is not None
        pairs = zip(self._first.parsed(0, layout), self.evidence, strict=False)
        cells = [cell for cell, each in pairs if each.is_numbers]
        has_words = not (all(map(is_missing, cells)) or any(map(_STARTS_A_VALUE.match, cells)))
        if has_words and self._others > 2 and len(self.evidence) > 1:
            kind = "a row of units" if self._header else "a header"
            cause = f"has words above the columns of numbers, as {kind} does: {cells!r:.200}"
            raise _no_sample(path, self._first.lines[0], cause)

    def refuse_no_header(self, path: str) -> None:
        """A word above a column of numbers shows a header, as do pandas' 0, 1, 2."""
        names, pairs = self._header, zip(self._header, self.evidence, strict=False)
        are_numbers = [is_number(name) for name, each in pairs if name and each.is_numbers]
        recurs = self._is_in_its_column and len(names) > 1
        is_row = all(are_numbers) if are_numbers else recurs or self._is_like_its_column()
        if is_row and [*filter(None, names)] != [str(n) for n in range(sum(map(bool, names)))]:
            raise FeedlineError(
                f"The first row of {path} looks like the others, and not like names of columns: "
                f"{names!r:.200}. If the file has no header, pass the names as header=[...]. If "
                "these are the names, pass header=True."
            )

    def _is_like_its_column(self) -> bool:
        """Whether a name has a form that names seldom have, as a quarter of the cells below do."""
        for column, name in enumerate(self._header):
            if self._top and (form := _form_of(name)):
                cells = self._top.texts(column, np.arange(len(self._top.lines)))
                if 4 * [*map(_form_of, cells)].count(form) >= len(cells):
                    return True
        return False


def _form_of(cell: str) -> str | None:
    text = cell.encode("latin-1").decode(errors="replace").strip()
    if _PLACE.match(text[:200]):
        return "a path or URL"
    if suffix := _SUFFIX.search(text[-6:]):
        return f"a file's name that ends in {suffix[0].lower()}"
    if text.count(" ") > 2 or len(cell) > 40 or text.endswith(_ENDS_A_SENTENCE):
        return "a sentence"
    return f"an id or a date of {len(text)} signs" if sum(map(str.isdigit, text)) > 3 else None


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


def _layout(text: Text, path: str, options: Options) -> Layout:
    """It leaves `text` at the header."""
    delimiter = options.delimiter
    for line in itertools.chain.from_iterable(iter(text.peek, [])):
        if hint := _EXCELS_HINT.fullmatch(line):
            delimiter = delimiter or hint[1]
        elif not options.skips(text.line) and line.strip(f" \r\n{_DELIMITERS}"):
            break
        text.skip(line)
    head = text.peek()
    quotes = options.quotes is not False
    layout = Layout(delimiter or _delimiter(head, path, quotes), quotes)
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


def _unfit_header(path: str, line: int, cause: str) -> FeedlineError:
    return FeedlineError(
        f"In {path}, the row on line {line:,} {cause}. If titles or comments come before "
        "the header, pass their number of lines as skip_lines=. Otherwise check delimiter=, and "
        "put quotes around cells that hold it."
    )
