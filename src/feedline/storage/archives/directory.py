"""A zip archive's central directory, as a table that all of a host's workers share.

`zipfile` would keep half a kilobyte for each member in every process, and believes any count.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES
from feedline.storage import files
from feedline.storage.archives.methods import METHODS, STORED
from feedline.storage.cache.tables import Table, pack_names
from feedline.storage.names import File, shown, too_many_error

FORMAT_VERSION = 1
LOCAL_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of the name and of the extras.
LINK = -1  # In place of a method.

_END = struct.Struct("<4xH4xHIIH")
_END_64 = struct.Struct("<4s12xI12xQQQ")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_ROW = struct.Struct("<Q8x4Qq")  # An `Entry`, with a gap for `stop`.
_TAIL_BYTES = _END_64.size + _LOCATOR_BYTES + _END.size + 0xFFFF  # With the longest comment.
_LONGEST_ENTRY = _ENTRY.size + 3 * 0xFFFF
_PIECE_BYTES = 8 << 20
_IN_ZIP64 = 0xFFFF_FFFF
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8 = 0x1, 0x8, 0x800
_DESCRIPTOR_BYTES = 16  # As most writers make it.
_ODD_NAME = re.compile(rb"\\|^[./]|/[./]")
_ZIP64, _UNICODE_NAME = b"\1\0", b"up"  # Kinds of extras.
_UNIX = (3, 19)  # The systems whose attributes are a file's mode.


class Entry(NamedTuple):
    """A row of the table's `entries`."""

    offset: int  # Of its local header.
    stop: int  # Where the next member begins.
    likely_start: int  # Of its data. Only the local header tells for certain.
    packed: int
    size: int
    crc: int
    method: int


class _Place(NamedTuple):
    start: int
    stop: int
    shift: int  # What the stated offsets lack: a program comes first, or they have overflowed.


def read_directory(file: File) -> Table:
    """The members by name. A folder's ends in a slash. Of two with one name, the later counts."""
    place, most = _find(file), NAMES.value
    rows: dict[bytes, int] = {}
    numbers = io.BytesIO()
    for row, (name, *values) in enumerate(_entries(file, place)):
        if row >= most:
            raise too_many_error(f"The archive {shown(file.path)}")
        rows[name] = row
        numbers.write(_ROW.pack(*values))
    entries = np.frombuffer(numbers.getbuffer(), "<i8").reshape(-1, len(Entry._fields))
    _settle_places(file, entries, place)
    names = sorted(rows.keys() - {b"", b"/"})
    hashes = np.fromiter(map(xxh3_64_intdigest, names), "<u8", len(names))
    file_rows = np.flatnonzero([not name.endswith(b"/") for name in names])
    file_rows = file_rows[np.argsort(hashes[file_rows])]
    text, bounds = pack_names(names)
    return {
        "name_text": text,
        "name_bounds": bounds,
        "entries": entries[[rows[name] for name in names]].reshape(-1),
        "hashes": hashes[file_rows],
        "hashed_rows": file_rows,
    }


def clean_name(name: bytes) -> bytes:
    """As `unzip` would write it. Some of Windows' tools put backslashes between folders."""
    if not _ODD_NAME.search(name):
        return name
    parts = name.replace(b"\\", b"/").split(b"/")
    kept = [part for part in parts if part not in (b"", b".", b"..")]
    return b"/".join(kept) + b"/" * (not parts[-1])


def damaged_error(path: str, what: str) -> FeedlineError:
    return FeedlineError(f"The archive {shown(path)} is damaged: {what}. Copy or make it again.")


def _find(file: File) -> _Place:
    start = max(0, file.size - _TAIL_BYTES)
    (tail,) = files.read_ranges([(file, start, file.size - start)])
    at = max(0, len(tail) - _END.size + 4)
    while (at := tail.rfind(b"PK\5\6", 0, at)) >= 0:  # A comment may hold these bytes too.
        disk, count, size, offset, _ = _END.unpack_from(tail, at)
        end = at
        if tail.endswith(b"PK\6\7", 0, max(0, at - _LOCATOR_BYTES + 4)):
            if (end := tail.rfind(b"PK\6\6", 0, max(0, at - _END_64.size))) < 0:
                continue
            _, disk, count, size, offset = _END_64.unpack_from(tail, end)
        first = start + end - size
        if disk and not tail[at + _END.size :]:
            raise FeedlineError(
                f"{shown(file.path)} is the last part of a split archive. Join the parts, with "
                "`zip -s 0 PARTS.zip --out WHOLE.zip`."
            )
        if disk or first < offset:
            continue
        # An archive that is cut just after a stored one ends in that one's directory.
        if first > offset and (first - offset) % (1 << 32) and _head(file).startswith(b"PK\3\4"):
            continue
        if count > NAMES.value:
            raise too_many_error(f"The archive {shown(file.path)}")
        return _Place(first, start + end, first - offset)
    if (head := _head(file)).startswith(b"PK") or not head:
        raise FeedlineError(
            f"The archive {shown(file.path)} is cut short or damaged: its {file.size:,} bytes do "
            "not end in the list of its files. Copy or download it again."
        )
    raise FeedlineError(
        f"{shown(file.path)} is not a zip archive: it starts with {head!r}. Download it again, or "
        "give it the suffix of its kind."
    )


def _head(file: File) -> bytes:
    return files.read_ranges([(file, 0, min(file.size, 32))])[0]


def _entries(file: File, place: _Place) -> Iterator[tuple[bytes, int, int, int, int, int, int]]:
    """Each name with its `_ROW`, whose `likely_start` is as yet the bytes that follow the data.

    The stated count may have overflowed, so the directory's size decides.
    """
    data, at, unread = b"", 0, place.start
    while at < len(data) or unread < place.stop:
        if len(data) - at < _LONGEST_ENTRY and (more := min(_PIECE_BYTES, place.stop - unread)):
            data, at = data[at:] + files.read_ranges([(file, unread, more)])[0], 0
            unread += more
        try:
            mark, system, flags, method, crc, packed, size, *lengths, mode, offset = (
                _ENTRY.unpack_from(data, at)
            )
            name_end = at + _ENTRY.size + lengths[0]
            name, extras = data[at + _ENTRY.size : name_end], data[name_end : name_end + lengths[1]]
            if mark != b"PK\1\2" or (at := name_end + lengths[1] + lengths[2]) > len(data):
                raise ValueError
            if _IN_ZIP64 in (size, packed, offset) and (wide := _extra(extras, _ZIP64)):
                values = (value for (value,) in struct.iter_unpack("<Q", wide[: len(wide) & ~7]))
                size, packed, offset = [
                    next(values) if each == _IN_ZIP64 else each for each in (size, packed, offset)
                ]
        except (struct.error, ValueError, StopIteration):
            raise damaged_error(file.path, "the list of its files cannot be read") from None
        name = clean_name(
            name if name.isascii() and _UNICODE_NAME not in extras else _utf8(name, flags, extras)
        )
        if flags & _ENCRYPTED or (method not in METHODS and size):
            raise _unreadable_error(file, name, flags, method)
        is_link = system in _UNIX and mode >> 28 == 0o12
        if not size:  # An empty file may be compressed all the same.
            packed, method = 0, STORED
        after = _DESCRIPTOR_BYTES if flags & _HAS_DESCRIPTOR else 0
        yield name, offset, after, packed, size, crc, LINK if is_link else method


def _extra(extras: bytes, wanted: bytes) -> bytes:
    at = 0
    while at + 4 <= len(extras):
        kind, size = struct.unpack_from("<2sH", extras, at)
        if kind == wanted:
            return extras[at + 4 : at + 4 + size]
        at += 4 + size
    return b""


def _utf8(name: bytes, flags: int, extras: bytes) -> bytes:
    """macOS and `zip` may write UTF-8 without saying so. Windows writes its own code page."""
    if not flags & _UTF8 and len(unicode := _extra(extras, _UNICODE_NAME)) > 5:
        name = unicode[5:] if unicode[1:5] == struct.pack("<I", zlib.crc32(name)) else name
    try:
        name.decode()
    except UnicodeDecodeError:
        return name.decode("cp437").encode()
    return name


def _settle_places(file: File, entries: Array, place: _Place) -> None:
    """Members that share their bytes are refused, since a small archive could hold any amount."""
    offsets, stops, starts, packed, *_ = entries.T
    if ((entries[:, :5] < 0) | (entries[:, :5] >= 1 << 60)).any():
        raise damaged_error(file.path, "it states impossible sizes")
    if place.shift % (1 << 32):
        offsets += place.shift
    elif place.shift:  # macOS has written archives past 4 GiB without ZIP64, modulo 2 ** 32.
        offsets[1:] += np.cumsum(np.diff(offsets) < 0) << 32
    order = np.argsort(offsets)
    stops[order] = np.append(offsets[order][1:], place.start)[: len(order)]
    room = stops - offsets - LOCAL_HEADER.size - packed
    if (room < 0).any():
        raise damaged_error(file.path, "its files overlap, or lie beyond its end")
    if place.shift and (room >= 1 << 32).any():
        raise FeedlineError(
            f"The archive {shown(file.path)} holds a file of over 4 GiB, but lacks the ZIP64 "
            "records for its size. Make it again, with `zip -r`."
        )
    starts[:] = stops - packed - starts


def _unreadable_error(file: File, name: bytes, flags: int, method: int) -> FeedlineError:
    cause = (
        "is encrypted" if flags & _ENCRYPTED else f"is compressed by the unknown method {method}"
    )
    return FeedlineError(
        f"Cannot read the archive {shown(file.path)}: its file {name.decode()!r:.200} {cause}. "
        "Unpack it, and name the folder or pack that again with `zip -r`."
    )
