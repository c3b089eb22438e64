"""What ops do to an image, described without its pixels.

A view is the whole image, or a window, a scaling or a mirror of another view. It holds no chance
any more, so anything that lies on the image can follow it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Size: TypeAlias = tuple[int, int]  # (height, width)
Colour: TypeAlias = tuple[int, int, int]
Interpolation: TypeAlias = Literal["bilinear", "bicubic"]
BoxFormat: TypeAlias = Literal[
    "xyxy", "xywh", "cxcywh", "xyxy_fraction", "xywh_fraction", "cxcywh_fraction"
]
Pixels: TypeAlias = "NDArray[np.uint8]"  # (height, width, channels)


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: Pixels) -> Pixels:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def moved(self, down: int, right: int) -> Box:
        return Box(self.top + down, self.left + right, self.height, self.width)

    def mirrored(self, image_width: int) -> Box:
        return Box(self.top, image_width - self.left - self.width, self.height, self.width)

    def within(self, size: Size) -> Box | None:
        """The part that lies on an image of this size, if any does."""
        top, left = max(self.top, 0), max(self.left, 0)
        height = min(self.top + self.height, size[0]) - top
        width = min(self.left + self.width, size[1]) - left
        return Box(top, left, height, width) if height > 0 and width > 0 else None


@dataclass(frozen=True, slots=True)
class Whole:
    size: Size


@dataclass(frozen=True, slots=True)
class Window:
    """A crop, or padding: where the window overhangs its parent, it shows `fill`."""

    parent: View
    size: Size
    top: int
    left: int
    fill: Colour = (0, 0, 0)


@dataclass(frozen=True, slots=True)
class Scaled:
    parent: View
    size: Size
    interpolation: Interpolation


@dataclass(frozen=True, slots=True)
class Mirrored:
    """Left and right exchanged."""

    parent: View
    size: Size


View: TypeAlias = Whole | Window | Scaled | Mirrored


def directions(orientation: int) -> tuple[bool, int, int]:
    """What an EXIF orientation asks: whether to exchange the axes, then a step down and right."""
    down = -1 if orientation in (3, 4, 7, 8) else 1
    right = -1 if orientation in (2, 3, 6, 7) else 1
    return orientation >= 5, down, right


def upright(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    swapped, down, right = directions(orientation)
    return (array.swapaxes(0, 1) if swapped else array)[::down, ::right]
