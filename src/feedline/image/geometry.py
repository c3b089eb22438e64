"""What ops do to an image, described without its pixels.

A view is the whole image, or something made of another view, such as a window or a scaling. It
holds no chance any more, so anything that lies on the image can follow it. Views are never
changed, but they are not frozen, which would make them three times as slow to create.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Size: TypeAlias = tuple[int, int]  # (height, width)
Colour: TypeAlias = tuple[int, int, int]
Interpolation: TypeAlias = Literal["bilinear", "bicubic"]
Sampling: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
# (a, b, c, d, e, f): the point (x, y) shows its parent's (ax + by + c, dx + ey + f).
Matrix: TypeAlias = tuple[float, float, float, float, float, float]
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

    def lies_on(self, size: Size) -> bool:
        top, left, height, width = self
        return 0 <= top <= size[0] - height and 0 <= left <= size[1] - width

    def within(self, size: Size) -> Box | None:
        """The part that lies on an image of this size, if any does."""
        if self.lies_on(size):
            return self
        top, left = max(self.top, 0), max(self.left, 0)
        height = min(self.top + self.height, size[0]) - top
        width = min(self.left + self.width, size[1]) - left
        return Box(top, left, height, width) if height > 0 and width > 0 else None


@dataclass(slots=True)
class Whole:
    size: Size
    # Gives the pixels of a view of it, for an op that cannot do without them.
    show: Callable[[View], Pixels] | None = field(default=None, compare=False)


@dataclass(slots=True)
class Window:
    """A crop, or padding: where the window overhangs its parent, it shows `fill`."""

    parent: View
    size: Size
    top: int
    left: int
    fill: Colour = (0, 0, 0)


@dataclass(slots=True)
class Scaled:
    parent: View
    size: Size
    interpolation: Interpolation
    op: str = "Resize"  # Whose time it counts as.


@dataclass(slots=True)
class Mirrored:
    """Left and right exchanged."""

    parent: View
    size: Size


@dataclass(slots=True)
class Warped:
    parent: View
    size: Size
    matrix: Matrix
    sampling: Sampling
    fill: Colour
    op: str


@dataclass(slots=True)
class Edit:
    op: str
    code: bytes  # For the kernel.


@dataclass(slots=True)
class Retouched:
    """Edits that move no pixel. Those that follow each other are one call of the kernel."""

    parent: View
    size: Size
    edits: tuple[Edit, ...]


class Patch(NamedTuple):
    box: Box
    value: tuple[float, ...] | None  # Without one, noise.
    seed: int


@dataclass(slots=True)
class Erased:
    parent: View
    size: Size
    patch: Patch


@dataclass(slots=True)
class Replaced:
    """What a user's function made of its parent: pixels or, if `is_final`, any array or tensor."""

    parent: View
    size: Size
    value: Any
    is_final: bool


class Levels(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: str


@dataclass(slots=True)
class Finished:
    """In the form that a model takes. Only patches may follow, and so it is always the last."""

    parent: View
    size: Size
    levels: Levels | None = None
    channels_first: bool = False
    patches: tuple[Patch, ...] = ()


View: TypeAlias = (
    Whole | Window | Scaled | Mirrored | Warped | Retouched | Erased | Replaced | Finished
)


def root_of(view: View) -> Whole:
    while not isinstance(view, Whole):
        view = view.parent
    return view


def enlarged(view: View, times: int) -> View:
    """The same view of an image that has so many times as many rows and columns."""

    def larger(patch: Patch) -> Patch:
        return patch._replace(box=Box(*(times * number for number in patch.box)))

    changes: dict[str, Any] = {"size": (times * view.size[0], times * view.size[1])}
    if not isinstance(view, Whole):
        changes["parent"] = enlarged(view.parent, times)
    match view:
        case Window():
            changes |= {"top": times * view.top, "left": times * view.left}
        case Warped(matrix=(a, b, c, d, e, f)):
            changes["matrix"] = a, b, times * c, d, e, times * f
        case Erased():
            changes["patch"] = larger(view.patch)
        case Finished():
            changes["patches"] = tuple(map(larger, view.patches))
    return replace(view, **changes)


def directions(orientation: int) -> tuple[bool, int, int]:
    """What an EXIF orientation asks: whether to exchange the axes, then a step down and right."""
    down = -1 if orientation in (3, 4, 7, 8) else 1
    right = -1 if orientation in (2, 3, 6, 7) else 1
    return orientation >= 5, down, right


def upright(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    swapped, down, right = directions(orientation)
    return (array.swapaxes(0, 1) if swapped else array)[::down, ::right]
