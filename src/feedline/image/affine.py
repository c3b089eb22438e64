"""The ops that rotate and shear, with torchvision's arguments and distributions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from feedline.core.errors import UsageError
from feedline.image import arguments
from feedline.image.colour import Span, Spread
from feedline.image.geometry import Colour, Matrix, Sampling, Size, View, Warped
from feedline.image.ops import Draw, Numbers, Op, SizeKeeping, between

Point: TypeAlias = tuple[float, float]  # (x, y)

_FAR = 1e6  # Pixels, or times. The kernel's places then fit its integers.


@dataclass(frozen=True, init=False)
class RandomRotation(Op):
    """Turns the image anticlockwise by a random angle.

    Args:
        degrees: The range of the angle, as (least, greatest) or as one number for either direction.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        expand: If true, the result is enlarged to hold the whole image.
        center: The point (x, y) to turn about. The default is the middle.
        fill: The colour of the area that is uncovered, as one level or as (red, green, blue).
    """

    degrees: Span
    interpolation: Sampling
    expand: bool
    center: Point | None
    fill: Colour

    def __init__(
        self,
        degrees: Spread,
        interpolation: Sampling = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Numbers = 0,
    ) -> None:
        vars(self).update(
            degrees=arguments.span("degrees", degrees),
            interpolation=arguments.sampling(interpolation),
            expand=bool(expand),
            center=_point(center),
            fill=arguments.colour(fill),
        )

    def apply(self, view: View, draw: Draw) -> View:
        size, matrix = view.size, rotation(view.size, between(self.degrees, draw), self.center)
        if self.expand:
            size, matrix = _expanded(size, matrix)
        return Warped(view, size, matrix, self.interpolation, self.fill, "RandomRotation")

    def size_after(self, size: Size | None) -> Size | None:
        return None if self.expand else size


@dataclass(frozen=True, init=False)
class RandomAffine(SizeKeeping):
    """Turns the image clockwise, and moves, scales and shears it, by random amounts.

    Args:
        degrees: The range of the angle, as (least, greatest) or as one number for either direction.
        translate: The largest move across and down, as shares of the width and the height.
        scale: The least and the greatest factor to scale by.
        shear: The range of the shear along x, in degrees. Two more numbers give a range along y.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: The colour of the area that is uncovered, as one level or as (red, green, blue).
        center: The point (x, y) that stays in place when turning. The default is the middle.
    """

    degrees: Span
    translate: Point
    scale: Span
    shear: tuple[Span, Span]
    interpolation: Sampling
    fill: Colour
    center: Point | None

    def __init__(
        self,
        degrees: Spread,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Spread | None = None,
        interpolation: Sampling = "nearest",
        fill: Numbers = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        is_both = isinstance(shear, tuple | list) and len(shear) == 4
        shears = (shear[:2], shear[2:]) if is_both else (shear or 0, 0)  # type: ignore[index]
        vars(self).update(
            degrees=arguments.span("degrees", degrees),
            translate=arguments.numbers(
                "translate", (0, 0) if translate is None else translate, (2,), 0, 1
            ),
            scale=_scales((1, 1) if scale is None else scale),
            shear=tuple(arguments.span("shear", each, 0, -89, 89) for each in shears),
            interpolation=arguments.sampling(interpolation),
            fill=arguments.colour(fill),
            center=_point(center),
        )

    def apply(self, view: View, draw: Draw) -> View:
        (height, width), angle = view.size, between(self.degrees, draw)
        right = round((2 * draw() - 1) * self.translate[0] * width)
        down = round((2 * draw() - 1) * self.translate[1] * height)
        scale = between(self.scale, draw)
        shear = between(self.shear[0], draw), between(self.shear[1], draw)
        matrix = affine(self.center or (width / 2, height / 2), angle, (right, down), scale, shear)
        return Warped(view, view.size, matrix, self.interpolation, self.fill, "RandomAffine")


def rotation(size: Size, degrees: float, centre: Point | None = None) -> Matrix:
    return affine(centre or (size[1] / 2, size[0] / 2), -degrees, (0, 0), 1, (0, 0))


def affine(centre: Point, degrees: float, move: Point, scale: float, shear: Point) -> Matrix:
    """The way back, for an image that is sheared along x and along y, turned, scaled and moved."""
    angle, along_x, along_y = (math.radians(each % 360) for each in (degrees, *shear))
    # Rounded, so that a quarter turn is exact.
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    d, e = math.tan(along_y) * cos - sin, math.tan(along_y) * sin + cos
    a, b = cos + math.tan(along_x) * d, sin + math.tan(along_x) * e
    a, b, d, e = a / scale, b / scale, d / scale, e / scale
    x, y = centre[0] + move[0], centre[1] + move[1]
    return a, b, centre[0] - a * x - b * y, d, e, centre[1] - d * x - e * y


def _expanded(size: Size, matrix: Matrix) -> tuple[Size, Matrix]:
    a, b, c, d, e, f = matrix
    if a == 0:  # A quarter turn, whose corners may lie on half pixels.
        height, width = size[::-1]
    else:
        corners = [(x, y) for x in (0, size[1]) for y in (0, size[0])]
        across = [a * x + b * y + c for x, y in corners]
        down = [d * x + e * y + f for x, y in corners]
        height, width = (math.ceil(max(each)) - math.floor(min(each)) for each in (down, across))
    x, y = (size[1] - width) / 2, (size[0] - height) / 2
    return (height, width), (a, b, a * x + b * y + c, d, e, d * x + e * y + f)


def _point(center: Sequence[float] | None) -> tuple[float, ...] | None:
    return None if center is None else arguments.numbers("center", center, (2,), -_FAR, _FAR)


def _scales(scale: Sequence[float]) -> Span:
    if not isinstance(scale, tuple | list):
        raise UsageError(f"scale={scale!r} is not a range. Pass two factors, such as (0.9, 1.1).")
    return arguments.span("scale", scale, 1, 0.001, 1000)
