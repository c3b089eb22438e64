"""The files in a tar archive, USTAR, GNU or PAX, which need not be seekable.

Python's `tarfile` takes a cut or damaged header for the archive's end, which would lose samples in
silence, and it is several times slower than a scan needs to be.
"""

import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats._kernel import tar_header
from feedline.formats.cursor import Cursor
from feedline.formats.refusals import cut_short, recognise, too_large, wrong_kind

BLOCK = 512
_EMPTY_BLOCK = bytes(BLOCK)
_REGULAR = (b"0", b"\0", b"7")
_WITHOUT_DATA = b"123456"  # Links, devices, folders and pipes.
_HARD_LINK, _SYMBOLIC_LINK = b"1", b"2"
_EXTENSIONS = b"LKxXg"  # GNU's long name and target; PAX's, also as Solaris marks it; a global one.
_PAX_RECORD = re.compile(rb"([0-9]{1,20}) ([^=]+)=")
_PADDED_TO = 20 * BLOCK  # By archivers, so an archive that is joined on starts at a multiple.
_MAX_PADDING = _PADDED_TO + 2 * BLOCK
_TAIL = 1 << 20


class Member(NamedTuple):
    name: bytes
    offset: int
    size: int
    data: bytes  # At least as much of its start as was wanted.
    link: bytes | None = None  # What it points to, if it is no file.
    is_hard: bool = False

    @property
    def end(self) -> int:
        """Where the next header lies."""
        return self.offset + self.size + -self.size % BLOCK


_Entry = tuple[bytes, int, bytes, bytes]  # Its name, size and kind, and a link's target.


def is_header(block: bytes) -> bool:
    try:
        tar_header(block)
    except ValueError:
        return False
    return True


def has_symbolic_link(blocks: bytes) -> bool:
    each = (blocks[start : start + BLOCK] for start in range(0, len(blocks), BLOCK))
    return any(block[156:157] == _SYMBOLIC_LINK and is_header(block) for block in each)


def files(
    file: BinaryIO, path: str, wanted: Callable[[bytes], float], start: int = 0
) -> Iterator[Member]:
    """The files and links, in order. A file has as many bytes as `wanted(name)` asks for."""
    cursor, limit = Cursor(file, start), RECORD.value
    while entry := _next_entry(cursor, path):
        name, size, kind, target = entry
        start, member = cursor.offset, None
        if kind in _REGULAR and not name.endswith(b"/"):
            if size <= BLOCK:  # With its padding, which saves a read.
                data = cursor.read(size and BLOCK)[:size]
            elif (taken := int(min(size, max(wanted(name), BLOCK)))) > max(limit, BLOCK):
                raise too_large(path, quoted(name), size)
            else:
                data = cursor.read(taken)
            member = Member(name, start, size, data)
        elif kind in (_HARD_LINK, _SYMBOLIC_LINK):
            member = Member(name, start, 0, b"", target, kind == _HARD_LINK)
        if (rest := start + size + -size % BLOCK - cursor.offset) and not cursor.skip(rest):
            raise cut_short(path, cursor.offset, f"inside {quoted(name)}")
        if member:
            yield member


def last_names(file: BinaryIO) -> Iterator[bytes]:
    """A guess at the names of the last members, from the end back. `file` is seekable."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _TAIL) // BLOCK * BLOCK)
    tail = file.read()
    for start in reversed(range(0, len(tail), BLOCK)):
        if tail.startswith(b"ustar", start + 257) and is_header(tail[start : start + BLOCK]):
            yield tar_header(tail[start : start + BLOCK])[0]


def _next_entry(cursor: Cursor, path: str) -> _Entry | None:
    """Read up to a member's data. Archives that were joined end to end are read as one."""
    zeros = 0
    overrides: dict[bytes, bytes] | None = None  # What extension records say of the member.
    while header := cursor.read(BLOCK):
        offset = cursor.offset - len(header)
        if header == _EMPTY_BLOCK[: len(header)] and overrides is None:
            offset, zeros = cursor.offset, zeros + len(header)
            if zeros <= _MAX_PADDING:
                continue
        # Zeros that are no archive's end are a hole, as a download that stopped leaves.
        if zeros > _MAX_PADDING or (zeros and (offset % _PADDED_TO or zeros < 2 * BLOCK)):
            raise FeedlineError(
                f"{path} is damaged at byte {offset - zeros:,}, where zeros stand in place of "
                "files, as after a download that stopped. Copy it again; or if it was packed "
                "with `tar -b` or joined with `cat`, pack it again without."
            )
        zeros = 0
        try:
            name, size, kind = tar_header(header)
            if kind in _REGULAR and not overrides:  # As nearly all are.
                return name, size, kind, b""
            overrides = overrides or {}
            if kind in _EXTENSIONS:
                said = _read_extension(cursor, kind, size, path)
                # A global one is of no member, so the archive may end after it.
                overrides = (overrides or None) if kind == b"g" else overrides | said
                continue
            # An empty value takes an override back.
            name = overrides.get(b"path") or name
            size = 0 if kind in _WITHOUT_DATA else _unsigned(overrides.get(b"size") or size)
        except ValueError:
            raise _unreadable(path, offset, header) from None
        if kind == b"S" or b"GNU.sparse" in overrides:
            raise FeedlineError(f"{path} holds sparse files. Pack it again without --sparse.")
        return name, size, kind, overrides.get(b"linkpath") or header[157:257].partition(b"\0")[0]
    if zeros < BLOCK:
        raise cut_short(path, cursor.offset, "with no end-of-archive mark")
    return None


def _unsigned(value: bytes | int) -> int:
    if (number := int(value)) < 0:
        raise ValueError
    return number


def _read_extension(cursor: Cursor, kind: bytes, size: int, path: str) -> dict[bytes, bytes]:
    if size > RECORD.value:
        raise too_large(path, f"the header at byte {cursor.offset - BLOCK:,}", size)
    data = cursor.read(size)
    if len(data) < size or not cursor.skip(-size % BLOCK):
        raise cut_short(path, cursor.offset, "inside a header")
    if kind in b"LK":
        return {b"path" if kind == b"L" else b"linkpath": data.partition(b"\0")[0]}
    return _parse_pax(data.rstrip(b"\0"))


def _parse_pax(data: bytes) -> dict[bytes, bytes]:
    """Of its records `LENGTH KEY=VALUE\\n`, those that matter. The length covers the record."""
    records, start = {}, 0
    while start < len(data):
        if not (found := _PAX_RECORD.match(data, start)):
            raise ValueError
        start, key = start + int(found[1]), found[2]
        if start <= found.end() or data[start - 1 : start] != b"\n":
            raise ValueError
        if key in (b"path", b"linkpath", b"size"):
            records[key] = data[found.end() : start - 1]
        elif key.startswith(b"GNU.sparse"):
            records[b"GNU.sparse"] = b""
    return records


def _unreadable(path: str, offset: int, header: bytes) -> FeedlineError:
    # A short file may be a cut header, in which the name is followed by zeros.
    if len(header) < BLOCK and (offset or (b"\0" in header and not recognise(header[:32]))):
        return cut_short(path, offset + len(header), "inside a header")
    if offset == 0 and header[257:262] != b"ustar":
        return wrong_kind(path, "a tar archive", header, "Name only the shards.")
    return FeedlineError(f"{path} is damaged at byte {offset:,}. Copy or write it again.")


def quoted(name: bytes) -> str:
    return repr(name.decode(errors="replace"))
