"""A bad Example is a ValueError of the cause and the record's row."""

from typing import TypeAlias

from feedline.core.buffers import Array
from feedline.storage.cache.tables import Held

# As int64, for each record that has a key: its row, and where the key's entry starts and stops.
_Places: TypeAlias = bytearray

def entries(records: tuple[bytes, ...], /) -> tuple[dict[str, _Places], dict[str, _Places]]:
    """Where each feature lies, and each feature list."""

def column(
    records: tuple[bytes, ...], places: _Places, is_list: bool, /
) -> tuple[bytearray, bytearray, list[bytes], bytearray, bytearray]:
    """Decode those entries. Releases the GIL.

    It gives how many features each feature list has, and each feature's kind and count, as int64;
    then, end to end, all their strings, their little-endian float32 and their int64.
    """

def parse_runs(text: str | bytes, /) -> bytes:
    """COCO's run lengths, as int64."""

def draw_runs(runs: bytes, mask: Array, height: int, /) -> bool:
    """Into a uint8 mask of zeros. False unless they add up to it."""

def tar_header(block: bytes, /) -> tuple[bytes, int, bytes]:
    """Its name, size and kind. What is no whole and sound header is a ValueError."""

def riegeli_hash(data: bytes | memoryview, /) -> int:
    """HighwayHash, of 64 bits and with Riegeli's key."""

def csv_rows(
    data: bytes,
    start: int,
    is_last: bool,
    delimiter: bytes,
    has_quotes: bool,
    is_spaced: bool,
    width: int,
    most: int,
    /,
) -> tuple[bytes, bytes, bool]:
    """Whole rows, the first `width` cells of each, and whether the next row has a bad quote.

    Both are int64, as `Row` and `Cell` in csv.h.
    """

def tfrecord_sizes(data: bytes, limit: int, /) -> bytes:
    """As int64 and with their frames, up to one that is cut short, damaged or over the limit."""

# These take slices of one buffer, whose starts and stops are int64.

def strings(data: bytes | Array, starts: bytes, stops: bytes, /) -> list[bytes]: ...
def texts(data: bytes, starts: bytes, stops: bytes, /) -> list[str]:
    """Lines without a BOM or CRs at their ends. A NUL or bad UTF-8 is a ValueError."""

def first_lines(data: bytes, starts: bytes, stops: bytes, /) -> bytes:
    """As int64, each one's length up to an LF, and its sum with that, mod 256. Releases the GIL."""

def new_forms(data: bytes, starts: bytes, stops: bytes, /) -> bytes:
    """For each cell, 0 if it is a plain number of the same form as an earlier one, or else 1."""

def message_pack(slices: tuple[bytes, bytes, bytes], labels: bytes, tail: int, /) -> bytearray:
    """As msgspec encodes a list of (label, bytes), with any last `tail` bytes as a third item."""

# These take so many items of the first array, then so many of the next. All numbers are int64.

def pick_numbers(
    tables: tuple[Held, ...], name: str, optional: bool, counts: bytes, places: bytes, /
) -> bytearray:
    """Integers of 1, 4 or 8 bytes, as int64. An `optional` array that is absent gives -1."""

def array_lengths(tables: tuple[Held, ...], name: str, /) -> bytearray:
    """As int64, with -1 where the array is absent."""

def pick_strings(
    tables: tuple[Held, ...], name: str, counts: bytes, starts: bytes, stops: bytes, /
) -> list[bytes]: ...
