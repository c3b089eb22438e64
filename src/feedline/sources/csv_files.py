"""CSV files, in which a column has one type throughout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from feedline.core.errors import FeedlineError, UsageError, one_of, whole_number
from feedline.dataset.dataset import Dataset
from feedline.formats import csv_types
from feedline.formats.csv_rows import Column, Csv
from feedline.formats.csv_scan import Options
from feedline.formats.csv_text import Layout
from feedline.pipeline.request import Part
from feedline.pipeline.source import Scanned, Streaming
from feedline.sources.fields import Fields, stored_names
from feedline.sources.indexed_files import IndexedFiles
from feedline.sources.names import Files
from feedline.sources.scans import Index
from feedline.sources.versions import terms_of, with_terms
from feedline.storage.files import shown

_decode = msgspec.msgpack.Decoder(tuple[Layout, list[csv_types.Evidence]]).decode


def csv(
    files: Files,
    fields: Fields = None,
    *,
    types: Mapping[str, type] | None = None,
    header: Sequence[str] | bool | None = None,
    skip_lines: int | Sequence[int] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quotes: bool | None = None,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read CSV or TSV files, and give each row as a dict of its columns.

    Each column becomes int, float, bool or str, judged by its cells in all the files. If a file
    could be read in two ways, the error names the argument that settles it.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.csv`, a list of
            those, or a `file_list`.
        fields: A list of the columns to read, or a dict that also renames them, such as
            `{"text": "review"}`. By default all are read.
        types: The types of some columns, by their names in the files, such as `{"zip": str}`.
        header: The column names, for files that have no header. `True` confirms that the first row
            is a header, although it looks like data.
        skip_lines: The number of lines above the header, or a list of the lines to leave out,
            counted from 1.
        delimiter: The character between cells. By default a comma, a tab, a semicolon or `|` is
            detected in each file.
        decimal: The decimal mark, `"."` or `","`. The other mark then groups digits.
        quotes: If false, quotation marks are plain text. `True` confirms that they enclose cells,
            in a TSV file where one such cell looks like several rows.
        stream: If true or a `Streaming`, the result is a stream. The files are still indexed first.
    """
    selection = stored_names(fields, "columns", {"text": "review"})
    one_of("decimal", decimal, (None, ".", ","))
    one_of("quotes", quotes, (None, True, False))
    is_character = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    if delimiter is not None and not (is_character and delimiter not in '"\r\n\0'):
        raise UsageError(f"delimiter={delimiter!r} is not allowed. Pass one character, as in ';'.")
    if types is not None and not (
        isinstance(types, Mapping) and all(t in (str, int, float, bool) for t in types.values())
    ):
        raise UsageError(
            f"types={types!r} is not allowed. Pass a dict such as {{'zip': str}}, with str, int, "
            "float or bool for each column that it names."
        )
    options = Options(delimiter, _header(header), _skipped(skip_lines), quotes)
    return _CsvFiles.dataset(files, Csv(options, selection, dict(types or {}), decimal), stream)


def _skipped(lines: object) -> int | tuple[int, ...] | None:
    if isinstance(lines, list | tuple | range):
        return tuple(sorted({whole_number("skip_lines", line, 1) for line in lines}))
    return None if lines is None else whole_number("skip_lines", lines, 0)


def _header(header: object) -> tuple[str, ...] | bool | None:
    if header is None or header is True:
        return header
    if (
        isinstance(header, list | tuple)
        and header
        and all(n and isinstance(n, str) for n in header)
    ):
        return tuple(header)
    raise UsageError(
        f"header={header!r} is not allowed. For files with no header, pass a list of the columns' "
        "names. Pass True to say that the first row has them."
    )


@dataclass(frozen=True, eq=False)
class _CsvFiles(IndexedFiles):
    format: Csv

    reads_for_others = True

    def terms(self, index: Index) -> bytes:
        parts = [msgspec.Raw(index.table[name].tobytes()) for name in ("layout", "evidence")]
        return msgspec.msgpack.encode(parts)

    def agreed(self, parts: Sequence[Part], scans: Sequence[Scanned]) -> Sequence[Scanned]:
        files = [
            (shown(part.path), *_decode(terms_of(msgspec.structs.replace(part, note=scan.note))))
            for part, scan in zip(parts, scans, strict=True)
            if scan.records
        ]
        terms = msgspec.msgpack.encode(self._columns(files) if files else [])
        return [scan._replace(note=with_terms(scan.note, terms)) for scan in scans]

    def common_terms(self, part: Part) -> bytes:
        return terms_of(part)

    def format_for(self, part: Part) -> Csv:
        return replace(self.format, columns=terms_of(part))

    def edition(self, part: Part) -> bytes | None:
        return part.digest + terms_of(part)

    def _columns(self, files: list[tuple[str, Layout, list[csv_types.Evidence]]]) -> list[Column]:
        types, decimal = self.format.types or {}, self.format.decimal
        every = {name: name for _, layout, _ in files for name in layout.names if name}
        wanted = self.format.selection or every
        if unknown := types.keys() - every.keys():
            raise FeedlineError(
                f"types= names {min(map(str, unknown))!r}, but the columns of {files[0][0]} are "
                f"{[*every]!r:.500}. Use the names that the files have."
            )
        found: dict[str, list[tuple[str, csv_types.Evidence]]] = {n: [] for n in wanted.values()}
        for path, layout, evidence in files:
            counts = Counter(layout.names)
            for name in (name for name in found if counts[name] != 1):
                raise FeedlineError(
                    f"{path} has {counts[name] or 'no'} columns named {name!r}: it has "
                    f"{layout.names!r:.500}. Pass fields= the columns that each file has once, or "
                    "name only the files that belong together."
                )
            for name, each in zip(layout.names, evidence, strict=True):
                found.get(name, []).append((path, each))
        has_semicolons = all(layout.delimiter == ";" for _, layout, _ in files)

        def reading(name: str) -> str:
            if name in types:
                return csv_types.stated(types[name], decimal)
            return csv_types.reading(name, found[name], decimal, has_semicolons)

        return [(field, name, reading(name)) for field, name in wanted.items()]
