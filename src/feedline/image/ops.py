"""What an op is, and those that crop, resize and flip. Each turns one view into the next."""

import bisect
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from feedline.core.errors import BatchError, SampleError, UsageError, whole_number
from feedline.image import arguments
from feedline.image.geometry import (
    Box,
    Colour,
    Interpolation,
    Mirrored,
    Replaced,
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

    takes_tensors: ClassVar[bool] = False  # It may follow a function that gives no picture.

    @abstractmethod
    def apply(self, view: View, draw: Draw) -> View: ...

    def size_after(self, size: Size | None) -> Size | None:
        """The size of every result, for images of `size` (None for any), unless it varies."""
        if isinstance(own := getattr(self, "size", None), tuple):
            return own
        return size and self.apply(Whole(size), lambda: 0.0).size


class SizeKeeping(Op):
    def size_after(self, size: Size | None) -> Size | None:
        return size


@dataclass(frozen=True, init=False)
class RandomResizedCrop(Op):
    """Crops a random box from the image, and resizes it.

    Args:
        size: The size of the result, as one side or as (height, width).
        scale: The least and the greatest share of the image's area that the box covers.
        ratio: The least and the greatest ratio of the box's width to its height.
        interpolation: `"bilinear"` or `"bicubic"`. Both antialias.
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
            size=arguments.size(size),
            scale=arguments.bounds("scale", scale, allow_zero=True),
            ratio=arguments.bounds("ratio", ratio, allow_zero=False),
            interpolation=arguments.interpolation(interpolation),
        )

    def apply(self, view: View, draw: Draw) -> View:
        top, left, height, width = self.box(view.size, draw)
        crop = Window(view, (height, width), top, left)
        return Scaled(crop, self.size, self.interpolation, "RandomResizedCrop")

    def box(self, size: Size, draw: Draw) -> Box:
        rows, columns = size
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(10):
            area = rows * columns * (least + (most - least) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                return Box(up_to(rows - height, draw), up_to(columns - width, draw), height, width)
        # Nothing fitted: take the largest central box whose ratio is allowed.
        height = max(1, min(rows, round(columns / narrowest)))
        width = max(1, min(columns, round(rows * widest)))
        return Box((rows - height) // 2, (columns - width) // 2, height, width)


@dataclass(frozen=True, init=False)
class Resize(Op):
    """Resizes the image.

    Args:
        size: The result's (height, width). One number is the length of the short side, and the
            aspect ratio is then kept.
        interpolation: `"bilinear"` or `"bicubic"`. Both antialias.
        max_size: If `size` is one number, the most that the long side may become.
    """

    size: int | Size
    interpolation: Interpolation
    max_size: int | None

    def __init__(
        self, size: Numbers, interpolation: Interpolation = "bilinear", max_size: int | None = None
    ) -> None:
        sides = arguments.whole_numbers(
            "size", size, (1, 2), 1, "the short side, or (height, width)"
        )
        if max_size is not None and len(sides) == 2:
            raise UsageError(f"max_size has no effect with size={size!r}. Pass the short side.")
        vars(self).update(
            size=sides[0] if len(sides) == 1 else sides,
            max_size=None if max_size is None else whole_number("max_size", max_size, sides[0]),
            interpolation=arguments.interpolation(interpolation),
        )

    def apply(self, view: View, draw: Draw) -> View:
        size = self.size
        if isinstance(size, int):
            short = min(view.size)
            size = (size * view.size[0] // short, size * view.size[1] // short)
            if (most := self.max_size) and (long := max(size)) > most:
                size = (max(1, most * size[0] // long), max(1, most * size[1] // long))
        return view if size == view.size else Scaled(view, size, self.interpolation)


@dataclass(frozen=True, init=False)
class CenterCrop(Op):
    """Keeps the middle of the image. A smaller image is padded with black.

    Args:
        size: The size of the result, as one side or as (height, width).
    """

    size: Size

    def __init__(self, size: Numbers) -> None:
        vars(self).update(size=arguments.size(size))

    def apply(self, view: View, draw: Draw) -> View:
        spares = (view.size[0] - self.size[0], view.size[1] - self.size[1])
        # As in torchvision, a crop rounds halves to even, and padding puts the odd pixel last.
        top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
        return Window(view, self.size, top, left)


@dataclass(frozen=True, init=False)
class RandomCrop(Op):
    """Keeps a window at a random place. An image that is too small for it is a bad sample.

    Args:
        size: The size of the window, as one side or as (height, width).
        padding: A border to add first, as for `Pad`.
        fill: The colour of that border, as one level or as (red, green, blue).
    """

    size: Size
    padding: Sides
    fill: Colour

    def __init__(self, size: Numbers, padding: Numbers | None = None, *, fill: Numbers = 0) -> None:
        sides = arguments.sides(0 if padding is None else padding)
        vars(self).update(size=arguments.size(size), padding=sides, fill=arguments.colour(fill))

    def apply(self, view: View, draw: Draw) -> View:
        padded = _padded(view, self.padding, self.fill)
        (rows, columns), (height, width) = padded.size, self.size
        if height > rows or width > columns:
            raise SampleError(
                f"The image, with any padding, is {rows} high and {columns} wide: too small for "
                f"RandomCrop({self.size}). Put a Resize or a Pad before it, or crop less."
            )
        top = padded.top + up_to(rows - height, draw)
        left = padded.left + up_to(columns - width, draw)
        return Window(view, self.size, top, left, self.fill)


@dataclass(frozen=True, init=False)
class Pad(Op):
    """Adds a border of one colour.

    Args:
        padding: The border's width in pixels. It is one number, or (left and right, top and
            bottom), or (left, top, right, bottom).
        fill: The border's colour, as one level or as (red, green, blue).
    """

    padding: Sides
    fill: Colour

    def __init__(self, padding: Numbers, fill: Numbers = 0) -> None:
        vars(self).update(padding=arguments.sides(padding), fill=arguments.colour(fill))

    def apply(self, view: View, draw: Draw) -> View:
        return _padded(view, self.padding, self.fill)


@dataclass(frozen=True, init=False)
class RandomFlip(Op):
    """Mirrors the image from left to right, by chance.

    Args:
        p: The probability of a flip.
    """

    p: float

    def __init__(self, p: float = 0.5) -> None:
        vars(self).update(p=arguments.probability(p))

    def apply(self, view: View, draw: Draw) -> View:
        return Mirrored(view, view.size) if draw() < self.p else view


def plan(ops: Sequence[Op], size: Size, key: int) -> View:
    """What the ops make of an image of this size, with the draws of this key."""
    return applied(ops, Whole(size), draws(key))


def draws(key: int) -> Draw:
    return random.Random(key).random  # The one method whose stream Python promises to keep.


def applied(ops: Sequence[Op], view: View, draw: Draw) -> View:
    for op in ops:
        if isinstance(view, Replaced) and view.is_final and not op.takes_tensors:
            raise BatchError(
                f"{type(op).__name__} follows a function that returned a tensor or floats. Put "
                "that function last, or make it return a Pillow image."
            )
        view = op.apply(view, draw)
    return view


def output_size(ops: Sequence[Op], size: Size | None = None) -> Size | None:
    """The (height, width) of every result, if the ops fix it for images of `size`, or of any."""
    for op in ops:
        size = op.size_after(size)
    return size


def up_to(last: int, draw: Draw) -> int:
    return int(draw() * (last + 1))


def weighted(weights: Sequence[float], draw: Draw) -> int:
    """The number of one of them."""
    sums = list(itertools.accumulate(weights))
    return bisect.bisect(sums, draw() * sums[-1], hi=len(sums) - 1)


def between(span: tuple[float, float], draw: Draw) -> float:
    return span[0] + (span[1] - span[0]) * draw()


def _padded(view: View, padding: Sides, fill: Colour) -> Window:
    left, top, right, bottom = padding
    size = (top + view.size[0] + bottom, left + view.size[1] + right)
    return Window(view, size, -top, -left, fill)
