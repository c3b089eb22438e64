"""A bad Example is a ValueError of the cause and the record's row."""

from typing import TypeAlias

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

def first_lines(chunks: tuple[bytes, ...], /) -> tuple[list[bytes], bytes]:
    """Each chunk up to its first LF; and as int64 that length, and the sum with the LF, mod 256."""
