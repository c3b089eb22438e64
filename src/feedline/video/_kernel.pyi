from typing import Any

from feedline.image.geometry import Pixels

def convert(
    y: Any,
    y_stride: int,
    u: Any,
    u_stride: int,
    v: Any,
    v_stride: int,
    halved: bool,
    interlaced: bool,
    matrix: tuple[int, ...],
    box: tuple[int, int, int, int],
    out: Pixels,
    /,
) -> None:
    """Fill `out` with the RGB of a box (top, left, height, width). Releases the GIL.

    `u` and `v` have half of the columns, and if `halved` half of the rows. `kernel/colour.h` has
    the order of `matrix`.
    """
