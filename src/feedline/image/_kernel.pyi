from typing import TypeAlias

from feedline.image.geometry import Interpolation, Pixels

# (length, scaled, first, count): `length` pixels are resized to `scaled`, and `count` of those are
# wanted, from `first` on.
_Axis: TypeAlias = tuple[int, int, int, int]

MAX_SIDE: int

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

def walk(data: bytes, tables: bytes, bit: int, limit: int, /) -> tuple[int, int]:
    """Pass up to `limit` sound units of a baseline scan: how many, and the bit after the last.

    `tables` has a DC and an AC table for each block of a unit: 16 counts, then 256 symbols.
    """
