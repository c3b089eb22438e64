"""The image ops, with torchvision's geometry. Each turns one view into the next."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias, get_args

from feedline.core.errors import SampleError, UsageError, one_of, whole_number
from feedline.image.geometry import (
    Box,
    Colour,
    Interpolation,
    Mirrored,
    Scaled,
    Size,
    View,
    Whole,
    Window,
)

Draw: TypeAlias = Callable[[], float]  # Uniform in [0, 1).
Numbers: TypeAlias = int | Sequence[int]
Sides: TypeAlias = tuple[int, int, int, int]  # (left, top, right, bottom)


class Op(ABC):
    """Ops keep their arguments in one canonical form, so equal ops print and hash alike."""

    @abstractmethod
    def apply(self, view: View, draw: Draw) -> View: ...

    def fixed_size(self) -> Size | None:
        """The size of every result. An op without one must not let chance choose the size."""
        size = getattr(self, "size", None)
        return size if isinstance(size, tuple) else None


@dataclass(frozen=True, init=False)
class RandomResizedCrop(Op):
    """Crop at random and resize to `size`.

    `scale` bounds the crop's share of the area, and `ratio` its width over its height.
    """

    size: Size
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: Interpolation

    def __init__(
        self,
        size: Numbers,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
    ) -> None:
        vars(self).update(
            size=_size(size),
            scale=_bounds("scale", scale, allow_zero=True),
            ratio=_bounds("ratio", ratio, allow_zero=False),
            interpolation=_interpolation(interpolation),
        )

    def apply(self, view: View, draw: Draw) -> View:
        top, left, height, width = self.box(view.size, draw)
        return Scaled(Window(view, (height, width), top, left), self.size, self.interpolation)

    def box(self, size: Size, draw: Draw) -> Box:
        rows, columns = size
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(10):
            area = rows * columns * (least + (most - least) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                return Box(
                    _up_to(rows - height, draw), _up_to(columns - width, draw), height, width
                )
        # Nothing fitted: take the largest central box whose ratio is allowed.
        height = max(1, min(rows, round(columns / narrowest)))
        width = max(1, min(columns, round(rows * widest)))
        return Box((rows - height) // 2, (columns - width) // 2, height, width)


@dataclass(frozen=True, init=False)
class Resize(Op):
    """Resize to (height, width), or keep the ratio and make the short side `size`."""

    size: int | Size
    interpolation: Interpolation

    def __init__(self, size: Numbers, interpolation: Interpolation = "bilinear") -> None:
        sides = _whole_numbers("size", size, (1, 2), 1, "the short side, or (height, width)")
        vars(self).update(
            size=sides[0] if len(sides) == 1 else sides,
            interpolation=_interpolation(interpolation),
        )

    def apply(self, view: View, draw: Draw) -> View:
        size = self.size
        if isinstance(size, int):
            short = min(view.size)
            size = (size * view.size[0] // short, size * view.size[1] // short)
        return view if size == view.size else Scaled(view, size, self.interpolation)


@dataclass(frozen=True, init=False)
class CenterCrop(Op):
    """Keep the middle. A smaller image is padded with black."""

    size: Size

    def __init__(self, size: Numbers) -> None:
        vars(self).update(size=_size(size))

    def apply(self, view: View, draw: Draw) -> View:
        spares = (view.size[0] - self.size[0], view.size[1] - self.size[1])
        # As in torchvision, a crop rounds halves to even, and padding puts the odd pixel last.
        top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
        return Window(view, self.size, top, left)


@dataclass(frozen=True, init=False)
class RandomCrop(Op):
    """Keep a window of `size` at a random place, after `Pad(padding, fill)`."""

    size: Size
    padding: Sides
    fill: Colour

    def __init__(self, size: Numbers, padding: Numbers | None = None, *, fill: Numbers = 0) -> None:
        sides = _sides(0 if padding is None else padding)
        vars(self).update(size=_size(size), padding=sides, fill=_colour(fill))

    def apply(self, view: View, draw: Draw) -> View:
        padded = _padded(view, self.padding, self.fill)
        (rows, columns), (height, width) = padded.size, self.size
        if height > rows or width > columns:
            raise SampleError(
                f"The image, with any padding, is {rows} high and {columns} wide: too small for "
                f"RandomCrop({self.size}). Put a Resize or a Pad before it, or crop less."
            )
        top = padded.top + _up_to(rows - height, draw)
        left = padded.left + _up_to(columns - width, draw)
        return Window(view, self.size, top, left, self.fill)


@dataclass(frozen=True, init=False)
class Pad(Op):
    """Add a border: one width, (left and right, top and bottom), or (left, top, right, bottom)."""

    padding: Sides
    fill: Colour

    def __init__(self, padding: Numbers, fill: Numbers = 0) -> None:
        vars(self).update(padding=_sides(padding), fill=_colour(fill))

    def apply(self, view: View, draw: Draw) -> View:
        return _padded(view, self.padding, self.fill)


@dataclass(frozen=True, init=False)
class RandomFlip(Op):
    """Exchange left and right, with probability `p`."""

    p: float

    def __init__(self, p: float = 0.5) -> None:
        if not (_is_finite(p) and 0 <= p <= 1):
            raise UsageError(f"p={p!r} is not a probability. Pass a number from 0 to 1.")
        vars(self).update(p=float(p))

    def apply(self, view: View, draw: Draw) -> View:
        return Mirrored(view, view.size) if draw() < self.p else view


def plan(ops: Sequence[Op], size: Size, key: int) -> View:
    """What the ops make of an image of this size, with the draws of this key."""
    draw = random.Random(key).random  # The one method whose stream Python promises to keep.
    view: View = Whole(size)
    for op in ops:
        view = op.apply(view, draw)
    return view


def output_size(ops: Sequence[Op]) -> Size | None:
    """The (height, width) of every result, if the ops fix it whatever the image."""
    size = None
    for op in ops:
        size = op.fixed_size() or (op.apply(Whole(size), lambda: 0.0).size if size else None)
    return size


def _up_to(last: int, draw: Draw) -> int:
    return int(draw() * (last + 1))


def _padded(view: View, padding: Sides, fill: Colour) -> Window:
    left, top, right, bottom = padding
    size = (top + view.size[0] + bottom, left + view.size[1] + right)
    return Window(view, size, -top, -left, fill)


def _whole_numbers(
    name: str, value: Any, counts: tuple[int, ...], minimum: int, forms: str
) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return (whole_number(name, value, minimum),)
    if len(value) not in counts:
        raise UsageError(f"{name}={value!r} has {len(value)} numbers. Pass {forms}.")
    return tuple(whole_number(f"{name}[{i}]", item, minimum) for i, item in enumerate(value))


def _size(value: Any) -> tuple[int, ...]:
    return (_whole_numbers("size", value, (1, 2), 1, "one side, or (height, width)") * 2)[:2]


def _sides(value: Any) -> tuple[int, ...]:
    forms = "one width, (left and right, top and bottom), or (left, top, right, bottom)"
    return (_whole_numbers("padding", value, (1, 2, 4), 0, forms) * 4)[:4]


def _colour(value: Any) -> tuple[int, ...]:
    levels = _whole_numbers("fill", value, (1, 3), 0, "one level, or (red, green, blue)")
    if max(levels) > 255:
        raise UsageError(f"fill={value!r} does not fit a byte. Pass levels from 0 to 255.")
    return (levels * 3)[:3]


def _interpolation(value: Interpolation) -> Interpolation:
    one_of("interpolation", value, get_args(Interpolation))
    return value


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _bounds(name: str, value: Any, *, allow_zero: bool) -> tuple[float, float]:
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_finite, value)):
        low, high = map(float, value)
        if 0 < low <= high or (allow_zero and low == 0 < high):
            return low, high
    raise UsageError(f"{name}={value!r} is not a range. Pass two positive numbers, smaller first.")
