"""JSON lines, with an object on each line; and files that are one JSON array of objects."""

import array
import contextlib
import functools
import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, cast

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import NESTING
from feedline.core.nested import Columns, each_row
from feedline.formats import json_array
from feedline.formats.base import Reader, index_table
from feedline.formats.bookmark import Bookmark
from feedline.formats.lines import BOM, Record, TextLines, decode_line
from feedline.formats.nesting import refuse_deep, too_deep
from feedline.formats.picks import Picks
from feedline.formats.refusals import URL_LIST, PastLimitError, wrong_kind
from feedline.formats.slices import Slices
from feedline.storage.cache.tables import Table
from feedline.storage.compression import SUFFIXES, with_compressed
from feedline.storage.ranges import Ranges

_HEAD = 1 << 16
_ARRAY = re.compile(rb"\[\s*([{\[\]\"\d]|$)")
_decode_object = msgspec.json.Decoder(dict).decode


class JsonLines(TextLines):
    name = "jsonl"
    why_empty = "A JSON Lines file needs an object on some line. Check whatever wrote it."
    # A plain `.json` in a folder is more often a description of the data than a part of it.
    suffixes = (
        *with_compressed(".jsonl", ".ndjson", ".jsonlines"),
        *(".json" + end for end in SUFFIXES),
        *("part-*.json", "*-of-*[0-9].json"),
    )
    skips_blanks = True

    def index(self, file: BinaryIO, path: str) -> Table:
        if not (peeked := _Peeked(file)).is_array:
            return super().index(peeked.file, path)
        digest, bounds, sums, end = hashlib.sha256(), array.array("q"), array.array("I"), 0
        for offset, item in json_array.items(peeked.file, path):
            bounds.append(offset)
            sums.append(zlib.crc32(item))
            digest.update(item + b",")
            end = offset + len(item) + 1
        arrays = {"bounds": np.array([*bounds, end], "<i8"), "sums": np.array(sums, "<u4")}
        arrays |= {"last_lines": np.empty(0, "<u4"), "is_array": np.array([True])}
        return index_table(len(sums), digest.digest(), **arrays)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> Slices:
        are_arrays = picks.lengths("is_array") >= 0
        if not are_arrays.any():
            return super().read(picks, reader, rows)
        if are_arrays.all():
            return _read_items(picks, reader)[rows]
        is_item = are_arrays.repeat(picks.counts)
        items, lines = (picks.spread(picks.numbers, 1 * each, 0) for each in (is_item, ~is_item))
        found = [
            *_read_items(items, reader),
            *super().read(lines, reader, np.arange(len(lines.numbers))),
        ]
        return Slices.of(found)[np.argsort(np.argsort(~is_item, kind="stable"))[rows]]

    def records_from(
        self, file: BinaryIO, path: str, bookmark: Bookmark
    ) -> Iterator[Record | Slices]:
        if bookmark.start:  # Only lines have bookmarks.
            yield from super().records_from(file, path, bookmark)
        elif (peeked := _Peeked(file)).is_array:
            items = enumerate(json_array.items(peeked.file, path))
            yield from ((~number, item) for number, (_, item) in items)
        else:
            yield from super().records_from(peeked.file, path, bookmark)

    def describe(self, number: int, record: Record) -> str:
        """An item has the complement of its number in the place of a line's."""
        return f"line {record[0]}" if record[0] > 0 else f"item {~record[0]}"

    def parse(self, records: Sequence[Record] | Slices) -> Columns:
        if isinstance(records, Slices):
            lines, longest = records.strings(), (records.stops - records.starts).max(initial=0)
        else:
            lines = [line for _, line in records]
            longest = max(map(len, lines), default=0)
        deepest = NESTING.value
        with contextlib.suppress(ValueError, RecursionError):
            samples = list(map(_decode_object, lines))
            # A level takes two brackets.
            if longest > 2 * deepest and not _are_flat(records):
                refuse_deep(samples, deepest)
            return samples
        return each_row(functools.partial(_sample, deepest), records)

    def check_head(self, head: bytes, path: str) -> None:
        super().check_head(head, path)
        first = head.strip().partition(b"\n")[0].rstrip()
        if first.startswith(b"<") or URL_LIST.match(first):
            raise wrong_kind(path, "JSON lines", head, "Name only the files of data.")
        if first == b"{":
            raise FeedlineError(
                f"{path} is JSON that spreads an object over many lines. Put each on one line "
                "with `jq -c .`, or leave the file out if it only describes the data."
            )


class _Peeked:
    """A file that may not seek, whose start has been looked at and is then read again."""

    def __init__(self, file: BinaryIO) -> None:
        self._head = file.read(_HEAD)
        self._read, self.seekable = file.read, file.seekable
        text = self._head.removeprefix(BOM).strip()
        first, _, rest = text.partition(b"\n")
        # A whole list on the first of several lines is a bad line.
        is_line = first.rstrip().endswith(b"]") and rest and not first.startswith(b"[{")
        self.is_array = bool(_ARRAY.match(text)) and not is_line
        self.file = cast(BinaryIO, self)

    def read(self, size: int) -> bytes:
        data, self._head = self._head[:size], self._head[size:]
        return data or self._read(size)


def _are_flat(records: Sequence[Record] | Slices) -> bool:
    """Whether one look at a whole block of objects shows that none has another bracket."""
    if not isinstance(records, Slices):
        return False
    data, span = records.data, (records.starts.min(), records.stops.max())  # It may hold many more.
    return data.find(b"[", *span) < 0 and data.count(b"{", *span) == len(records)


def _read_items(picks: Picks, reader: Reader) -> Slices:
    counts, offsets, sizes = picks.end_to_end()
    picks.refuse_large(sizes := sizes - 1, "item")  # Without the comma.
    data, stops = reader.joined(Ranges(counts, offsets, sizes)), sizes.cumsum()
    items = Slices(~picks.numbers, data, stops - sizes, stops)
    picks.refuse(picks.column("sums") != list(map(zlib.crc32, items.strings())), offsets)
    return items


def _sample(deepest: int, record: Record) -> dict[str, Any]:
    line, noun = record[1], "line" if record[0] > 0 else "item"
    try:
        value = _decode(line, noun)
        refuse_deep([value], deepest)
    except (PastLimitError, RecursionError):
        raise SampleError(f"the {noun} {too_deep()}") from None
    if not isinstance(value, dict):
        raise SampleError(
            f"the {noun} holds {line.strip()[:40]!r}, which is not a JSON object. Write each as "
            '{"name": value}, or read the file with fl.text_lines and map.'
        )
    return value


def _decode(line: bytes, noun: str) -> Any:
    with contextlib.suppress(ValueError):
        return _decode_object(line)
    # Python writes NaN, Infinity and half a surrogate pair, which strict JSON lacks.
    text = decode_line(line)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}, near {near!r}"
    except ValueError as error:  # Thousands of digits.
        cause = str(error)
    fix = "Write one whole object on each line" if noun == "line" else "Fix the file there"
    raise SampleError(f"the {noun} is not JSON ({cause}). {fix}.")
