"""Edits of colour and sharpness, in the form that the kernel reads. See `kernel/retouch.h`."""

import itertools
import math
import struct

from feedline.image.geometry import Edit, Retouched, Size, View

BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE = range(5)  # These take a fraction.
SOLARIZE, LIFT, POSTERIZE, AUTOCONTRAST, EQUALIZE, _BLUR = range(5, 11)
MAX_FACTOR, MAX_RADIUS = 100, 127

_ONE = 65536
_REACH = 3.5  # In deviations. All that lies beyond would add a tenth of a level at most.
_pack = struct.Struct("3i").pack


def edit(op: str, kind: int, amount: float = 0) -> Edit:
    number = round(amount * _ONE) if kind <= HUE else int(amount)
    return Edit(op, _pack(kind, 1, number % _ONE if kind == HUE else number))


def blur(op: str, sigma: float, radii: Size) -> Edit:
    down = _bell(sigma, radii[0])
    across = down if radii[0] == radii[1] else _bell(sigma, radii[1])
    count = 1 + len(down) + len(across)
    return Edit(op, struct.pack(f"{count + 2}i", _BLUR, count, len(down) - 1, *down, *across))


def edited(view: View, *edits: Edit) -> View:
    if isinstance(view, Retouched):
        return Retouched(view.parent, view.size, view.edits + edits)
    return Retouched(view, view.size, edits) if edits else view


def _bell(sigma: float, radius: int) -> list[int]:
    """From the centre outwards. They add up to exactly a half, since the centre's is halved."""
    reach = min(radius, int(_REACH * sigma + 0.5))
    heights = (math.exp(-0.5 * (k / sigma) ** 2) for k in range(1, reach + 1))
    sums = list(itertools.accumulate(heights, initial=0.5))
    due = [round(each * _ONE / 2 / sums[-1]) for each in sums]
    return [due[0], *(after - before for before, after in itertools.pairwise(due))]
