from typing import TypeAlias

from feedline.core.buffers import Array
from feedline.image.geometry import Interpolation, Pixels

# (length, scaled, first, count): `length` pixels are resized to `scaled`, and `count` of those are
# wanted, from `first` on. `pitch` and `phase` may follow: the source then has one pixel for every
# `pitch` of those, and its first starts `phase` before them.
_Axis: TypeAlias = tuple[int, ...]

MAX_SIDE: int
DECODES: int  # Whether this processor can run `decode`.

def paths() -> list[str]:
    """The instruction sets that this processor can run. The first, the fastest, is the default."""

def reach(axis: _Axis, interpolation: Interpolation, /) -> tuple[int, int]:
    """The first source pixel that the wanted outputs depend on, and how many they do."""

def resample(
    source: Pixels,
    target: Pixels,
    y: _Axis,
    x: _Axis,
    interpolation: Interpolation,
    flip: bool,
    path: str | None = None,
    /,
) -> None:
    """Fill `target` from `source`, which is exactly the reach of both axes. Releases the GIL."""

def retouch(
    source: Pixels, target: Array, edits: bytes, levels: bytes, path: str | None = None, /
) -> bytes:
    """Fill `target`, of the same shape, through the edits. Gives the seconds of each, as doubles.

    `kernel/retouch.h` describes the edits and the levels. The target may be a view of planes.
    """

def warp(
    source: Pixels,
    target: Pixels,
    x: tuple[int, ...],
    y: tuple[int, ...],
    radius: int,
    fill: bytes,
    path: str | None = None,
    /,
) -> None:
    """Fill `target` by an affine map, which `kernel/warp.h` describes."""

def pick(source: Pixels, target: Pixels, rows: bytes, columns: bytes, /) -> None:
    """Fill `target` from these rows and columns, which are int64. Any outside give zeros."""

def walk(data: bytes, tables: bytes, bit: int, limit: int, /) -> tuple[int, int]:
    """Pass up to `limit` sound units of a baseline scan: how many, and the bit after the last.

    `tables` has a DC and an AC table for each block of a unit: 16 counts, then 256 symbols.
    """

def outline(jpeg: bytes, /) -> tuple[int, int, int, int]:
    """Where a common frame and the scan's data start, the restart interval, the scan's channels.

    A place is 0 if the file has no such part.
    """

def seek_table(jpeg: bytes, /) -> bytes | None:
    """None unless it is a common kind of JPEG, with nothing odd or damaged in its scan."""

def splice(jpeg: bytes, table: bytes, box: tuple[int, int, int, int], /) -> bytes | None:
    """A JPEG of the box (top, left, height, width), which starts at a unit's corner; or None."""

def decode(
    jpeg: bytes, table: bytes | None, box: tuple[int, int, int, int], out: Pixels, pitch: int = 1, /
) -> bytes | None:
    """Fill `out` with that box of libjpeg's pixels, and give the table. None for an odd file.

    The box lies in the picture as shrunk by `pitch`.
    Without a table, the whole scan is checked on the way, which makes one.
    """
