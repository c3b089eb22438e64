"""Files of UTF-8 lines. Only LF ends a line: U+2028, form feeds and lone CRs are text."""

import codecs
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import BinaryIO, ClassVar

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns, each_row
from feedline.formats import _kernel
from feedline.formats.base import Format, Reader, index_table
from feedline.formats.bookmark import Bookmark
from feedline.formats.cursor import Cursor
from feedline.formats.picks import Picks
from feedline.formats.refusals import recognise, too_large, wrong_kind
from feedline.formats.slices import Slices, one_by_one
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect, with_compressed
from feedline.storage.ranges import packed

BOM = codecs.BOM_UTF8
_HEAD = 1 << 16
_SCAN_BLOCK = 1 << 20
_SPACE = b" \t\r\n"

Record = tuple[int, bytes]  # Its line's number, from 1, and the line without its LF.


class TextLines(Format):
    name = "text"
    why_empty = "A text file needs at least one line. Check whatever wrote it."
    suffixes = with_compressed(".txt", ".text")
    skips_blanks: ClassVar[bool] = False

    def compression(self, head: bytes) -> str | None:
        # Not zlib, whose two-byte header is also how some texts start.
        return detect(head, ("gzip", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        """A record's bounds take in the blank lines after it, if those are skipped."""
        digest, seen, end = hashlib.sha256(), 0, 0
        bounds: list[Array] = []
        sums: list[Array] = [np.empty(0, np.uint8)]
        # Line numbers are kept from the first blank line on. Until then they are the records'.
        lines: list[Array] = [np.empty(0, np.uint32)]
        for offset, block in self._blocks(file, path, _SCAN_BLOCK):
            digest.update(block)
            starts = _line_starts(block)
            first, seen, end = seen + 1, seen + len(starts), offset + len(block)
            line_sums = _sums(block, starts)
            if self.skips_blanks:
                filled = _filled_lines(block, starts)
                if len(lines) > 1 or len(filled) < len(starts):
                    lines.append(_downcast(filled + first, seen))
                    starts, line_sums = starts[filled], line_sums[filled]
            sums.append(line_sums)
            bounds.append(_downcast(starts + offset, end))
        joined = np.concatenate([*bounds, _downcast(np.array([end]), end)])
        bounds.clear()
        more = {"last_lines": np.concatenate(lines), "sums": np.concatenate(sums)}
        return index_table(len(joined) - 1, digest.digest(), bounds=joined, **more)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> Slices:
        _, offsets, sizes = ranges = picks.end_to_end()
        picks.refuse_large(sizes, "record")
        data, stops = reader.joined(ranges), np.cumsum(sizes)
        starts = stops - sizes
        measures = _kernel.first_lines(data, packed(starts), packed(stops))
        lengths, sums = np.frombuffer(measures, np.int64).reshape(-1, 2).T
        is_misfit = sums != picks.column("sums")
        after = picks.at(np.zeros_like(sizes)).column("count") - picks.numbers - 1
        is_misfit |= (lengths == sizes) & (after > 0)  # Only a file's last line may lack its end.
        for row in np.flatnonzero(lengths + 1 < sizes).tolist():
            rest = data[starts[row] + lengths[row] : stops[row]]
            is_misfit[row] |= not (self.skips_blanks and _is_blank(rest))
        picks.refuse(is_misfit, offsets)
        return Slices(_line_numbers(picks, after), data, starts, starts + lengths)[rows]

    def records(self, file: BinaryIO, path: str) -> Iterator[Record]:
        return one_by_one(self.records_from(file, path, Bookmark()))

    def records_from(
        self, file: BinaryIO, path: str, bookmark: Bookmark
    ) -> Iterator[Record | Slices]:
        start, seen = bookmark.start or (0, 0)
        for offset, block in self._blocks(file, path, _HEAD, start):
            starts = _line_starts(block)
            stops = np.append(starts[1:] - 1, len(block) - block.endswith(b"\n"))
            bookmark.place_of = functools.partial(_place_of, offset, seen, starts)
            lines = Slices(np.arange(seen + 1, seen + 1 + len(starts)), block, starts, stops)
            if lines := lines[_filled_lines(block, starts)] if self.skips_blanks else lines:
                yield lines
            seen += len(starts)

    def parse(self, records: Sequence[Record] | Slices) -> Columns:
        lines = Slices.of(records)
        try:
            return {"text": _kernel.texts(lines.data, packed(lines.starts), packed(lines.stops))}
        except ValueError:
            each_row(decode_line, lines.strings())  # Says which line is bad, and why.
            raise

    def describe(self, number: int, record: Record) -> str:
        return f"line {record[0]}"

    def check_head(self, head: bytes, path: str) -> None:
        """Refuse a file as a whole, where every line would be wrong or none would be found."""
        encoding = json.detect_encoding(head).upper().replace("16-", "16").replace("32-", "32")
        if not (encoding.startswith("UTF-8") or recognise(head)):
            raise FeedlineError(
                f"{path} is binary or in {encoding}, and only UTF-8 is read. If it is text, "
                f"convert it with `iconv -f {encoding} -t UTF-8`."
            )
        if recognise(head) or head[:512].count(0) > 1:
            raise wrong_kind(path, "text", head, "It is binary, so name only the text files.")
        text = head.rstrip(b"\r\n")
        if b"\r" in text and b"\n" not in text:
            raise FeedlineError(
                f"{path} ends line 1 with a lone CR, as old Macs and some spreadsheets do, so it "
                "would be one long line. Convert it with `tr '\\r' '\\n'`."
            )

    def _blocks(
        self, file: BinaryIO, path: str, size: int, start: int = 0
    ) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines, each with its offset."""
        cursor, limit = Cursor(file, start), RECORD.value
        data = cursor.read(_HEAD)
        if not start:
            self.check_head(data := data.removeprefix(BOM), path)
        offset = cursor.offset - len(data)
        unended: list[bytes] = []
        while data:
            if cursor.offset - offset > limit:
                _refuse_a_long_line(data, offset, cursor.offset, limit, path)
            if end := data.rfind(b"\n") + 1:
                block, unended = b"".join([*unended, data[:end]]), []
                yield offset, block
                offset += len(block)
            unended.append(data[end:])
            data = cursor.read(size)
        last, unended = b"".join(unended), []
        if last:
            yield offset, last


def decode_line(line: bytes) -> str:
    try:
        text = line.decode()
    except UnicodeDecodeError as error:
        raise SampleError(
            f"the line is not UTF-8: it has {line[error.start : error.start + 8]!r} at byte "
            f"{error.start}. Convert the file, for example with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None
    if "\0" in text:
        raise SampleError(
            "the line holds a NUL byte, as binary data, UTF-16 or a download that stopped does. "
            "Copy the file again; or if it is intact, remove them with `tr -d '\\000'`."
        )
    # As the kernel's `texts` does, which is for sound lines alone.
    return text.removeprefix("\ufeff").rstrip("\r")


def _place_of(offset: int, seen: int, starts: Array, record: Record) -> tuple[int, int]:
    """A line's offset and the lines before it, in a run that begins after `seen` others."""
    before = record[0] - 1
    return offset + starts.item(before - seen), before


def _line_starts(block: bytes) -> Array:
    breaks = np.flatnonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n"))
    return np.concatenate(([0], breaks + 1))


def _refuse_a_long_line(data: bytes, start: int, stop: int, limit: int, path: str) -> None:
    """`data` ends at the byte `stop`, and its first line began at `start`."""
    bounds = np.array([start, *(_line_starts(data)[1:] + stop - len(data)), stop])
    if (is_long := np.diff(bounds) > limit).any():
        raise too_large(path, f"the line at byte {bounds[is_long.argmax()]:,}", None)


def _is_blank(line: bytes) -> bool:
    return not line.startswith(b"{") and not line.replace(BOM, b"").strip(_SPACE)


def _filled_lines(block: bytes, starts: Array) -> Array:
    """Which of the lines are not blank."""
    if (np.frombuffer(block, np.uint8)[starts] == ord("{")).all():
        return np.arange(len(starts))
    is_text = np.ones(256, bool)
    is_text[list(_SPACE)] = False
    octets = np.frombuffer(block.replace(BOM, b" " * len(BOM)), np.uint8)
    return np.flatnonzero(np.logical_or.reduceat(is_text[octets], starts))


def _sums(block: bytes, starts: Array) -> Array:
    """Each line's bytes added up in one. Unlike a CRC, that takes no call for each line."""
    return np.add.reduceat(np.frombuffer(block, np.uint8), starts, dtype=np.uint8)


def _line_numbers(picks: Picks, after: Array) -> Array:
    """Of records that have so many `after` them in their files."""
    numbers: Array = picks.numbers + 1
    if (kept := picks.lengths("last_lines")).any():
        places = np.repeat(kept, picks.counts) - after - 1
        is_kept = places >= 0
        numbers[is_kept] = picks.spread(places, is_kept.astype(np.int64), 0).column("last_lines")
    return numbers


def _downcast(numbers: Array, limit: int) -> Array:
    return numbers.astype("<u4" if limit < 1 << 32 else "<i8")
