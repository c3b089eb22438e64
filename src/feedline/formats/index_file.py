"""The file that `feedline index` writes and `index=` reads. See docs/indexes.md for its layout.

The directory comes first and each table has a checksum of its own, so that a reader fetches only
the tables that it needs.
"""

import struct
import zlib
from collections.abc import Callable

import msgspec

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES, RECORD
from feedline.formats.base import Count, Size
from feedline.formats.refusals import too_large

MAGIC = b"FEEDLIDX"
FORMAT_VERSION = 2
_PREFIX = struct.Struct("<8sIIQ")


class Entry(msgspec.Struct, frozen=True, array_like=True):
    name: bytes  # Below the deepest folder that holds all the files.
    size: Size
    probe: bytes  # A digest of the file's two ends.
    packed: bool
    count: Count
    digest: bytes
    table_offset: Size  # From the directory's end.
    table_size: Size
    table_checksum: int
    former: bytes | None = None  # As in `Scanned`. None in version 1.


class Directory(msgspec.Struct, frozen=True, array_like=True):
    format: str
    entries: list[Entry]


def encode_directory(directory: Directory) -> bytes:
    """All that comes before the tables."""
    body = msgspec.msgpack.encode(directory)
    return _PREFIX.pack(MAGIC, FORMAT_VERSION, zlib.crc32(body), len(body)) + body


def read_directory(read: Callable[[int], bytes], size: int, name: str) -> tuple[Directory, int]:
    """The directory and where it ends. `read(n)` gives the first `n` bytes of a file of `size`."""
    if size < _PREFIX.size:
        raise damaged_error(name)
    _, version, checksum, length = _PREFIX.unpack(read(_PREFIX.size))
    if not 1 <= version <= FORMAT_VERSION:
        raise FeedlineError(
            f"The index {name} has format version {version}, and this Feedline reads up to "
            f"{FORMAT_VERSION}. Write it again with `feedline index`, or upgrade Feedline."
        )
    end = _PREFIX.size + length
    if end > size:
        raise damaged_error(name)
    if length > RECORD.value:
        raise too_large(name, "the directory", length)
    if zlib.crc32(body := read(end)[_PREFIX.size :]) != checksum:
        raise damaged_error(name)
    try:
        directory = msgspec.msgpack.decode(body, type=Directory)
    except (ValueError, RecursionError):
        raise damaged_error(name) from None
    if end + sum(entry.table_size for entry in directory.entries) != size:
        raise damaged_error(name)
    if len(directory.entries) > NAMES.value:
        raise FeedlineError(f"The index {name} lists {NAMES.refusal(len(directory.entries))}")
    return directory, end


def damaged_error(name: str) -> FeedlineError:
    return FeedlineError(
        f"The index {name} is damaged, cut short, or was replaced while in use. Copy it again, or "
        "write it again with `feedline index`."
    )
