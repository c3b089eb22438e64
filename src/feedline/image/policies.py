"""RandAugment and TrivialAugment: a few edits or warps, chosen at random from a table."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from feedline.core.errors import UsageError, whole_number
from feedline.image import arguments, edits
from feedline.image.affine import rotation
from feedline.image.geometry import Colour, Matrix, Sampling, Size, View, Warped
from feedline.image.ops import Draw, Numbers, SizeKeeping, up_to, weighted

Step = tuple[str, float]  # The name of a warp or an edit, and its argument.

_WARPS: dict[str, Callable[[Size, float], Matrix]] = {
    "shear_x": lambda size, slope: (1, slope, 0, 0, 1, 0),
    "shear_y": lambda size, slope: (1, 0, 0, slope, 1, 0),
    "move_x": lambda size, pixels: (1, 0, -pixels, 0, 1, 0),
    "move_y": lambda size, pixels: (1, 0, 0, 0, 1, -pixels),
    "rotate": rotation,
}
_FACTORS = {
    "brightness": edits.BRIGHTNESS,
    "colour": edits.SATURATION,
    "contrast": edits.CONTRAST,
    "sharpness": edits.SHARPNESS,
}
_EDITS = _FACTORS | {
    "posterize": edits.POSTERIZE,
    "solarize": edits.SOLARIZE,
    "autocontrast": edits.AUTOCONTRAST,
    "equalize": edits.EQUALIZE,
    "invert": edits.SOLARIZE,
    "lift": edits.LIFT,
    "desaturate": edits.SATURATION,
}
_IN_BOTH = (*_WARPS, *_FACTORS, "posterize", "solarize", "autocontrast", "equalize")
_TORCHVISION = (*_IN_BOTH, "identity")
_THREE = ("solarize", "desaturate", "blur")
# timm's tables by the names in its strings, with each step's weight.
_TIMM: dict[str, dict[str, float]] = {
    "": dict.fromkeys((*_IN_BOTH, "invert", "lift"), 1),
    "3a": dict.fromkeys(_THREE, 1),
    "3aw": dict.fromkeys((*_FACTORS, "posterize", "autocontrast", "equalize", "invert"), 1)
    | dict.fromkeys(_THREE, 6)
    | {"rotate": 3, "shear_x": 2, "shear_y": 2},
    "weights": dict.fromkeys((*_IN_BOTH, "invert", "lift"), 0.05)
    | dict.fromkeys(("colour", "sharpness", "autocontrast"), 0.25)
    | {"rotate": 3, "shear_x": 2, "shear_y": 2, "move_x": 1, "move_y": 1},
}
_SETTING = re.compile(r"(mstd|p)(\d+\.?\d*)|(mmax|m|n|inc)(\d+)|(t)(3aw|3a|weights)")


class _Ranges(NamedTuple):
    """What torchvision's steps do at the greatest magnitude."""

    slope: float
    pixels: tuple[float, float]  # Across and down.
    degrees: float
    factor: float
    bits: int

    def step(self, level: Callable[[], float], draw: Draw) -> Step:
        name = _TORCHVISION[up_to(len(_TORCHVISION) - 1, draw)]
        share = level()
        signed = share if draw() < 0.5 else -share
        if name in _FACTORS:
            return name, 1 + signed * self.factor
        return name, {
            "shear_x": signed * self.slope,
            "shear_y": signed * self.slope,
            "move_x": int(signed * self.pixels[0]),
            "move_y": int(signed * self.pixels[1]),
            "rotate": signed * self.degrees,
            "posterize": round(8 - share * self.bits),
            "solarize": math.ceil(round(255 * (1 - share), 6)),
        }.get(name, 0)


class _Timm(NamedTuple):
    """What one of timm's strings says, under its own names."""

    n: int = 2
    m: int = 10
    mstd: float = 0
    mmax: int = 10
    p: float = 0.5
    inc: int = 0
    t: str = ""

    def steps(self, size: Size, draw: Draw) -> list[Step]:
        names, weights, steps = list(_TIMM[self.t]), list(_TIMM[self.t].values()), []
        for _ in range(self.n):
            name = names[number := weighted(weights, draw)]
            if self.t in ("3aw", "weights"):  # These take no step twice.
                del names[number], weights[number]
            if draw() < self.p:
                steps.append((name, self._argument(name, size, self._share(draw), draw())))
        return steps

    def _share(self, draw: Draw) -> float:
        if self.mstd > 100:
            return min(self.m * draw(), self.mmax or 10) / 10
        normal = math.sqrt(-2 * math.log(1 - draw())) * math.cos(math.tau * draw())
        return min(max(self.m + self.mstd * normal, 0), self.mmax or 10) / 10

    def _argument(self, name: str, size: Size, share: float, coin: float) -> float:
        signed, increases = share if coin < 0.5 else -share, self.inc or self.t
        if name in _FACTORS:
            return max(0.1, 1 + 0.9 * signed) if increases else 0.1 + 1.8 * share
        bits, level = int(4 * share), min(256, int(256 * share))
        return {
            "shear_x": 0.3 * signed,
            "shear_y": 0.3 * signed,
            "move_x": 0.45 * signed * size[1],
            "move_y": 0.45 * signed * size[0],
            "rotate": 30 * signed,
            "posterize": max(0, 4 - bits) if increases else min(8, bits),
            "solarize": 256 - level if increases else level,
            "lift": min(128, int(110 * share)),
            "desaturate": max(0, 0.5 - 0.5 * share),
            "blur": min(2, 0.1 + 1.9 * share),
        }.get(name, 0)


@dataclass(frozen=True, init=False)
class RandAugment(SizeKeeping):
    """Applies a few random changes of colour and geometry, as torchvision or timm does.

    Args:
        num_ops: The number of changes, from torchvision's table. A string such as
            `"rand-m9-mstd0.5-inc1"` gives timm's policy instead, and then sets the magnitude too.
        magnitude: The strength of each change, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths on that scale.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`. The default is `"nearest"`, and for
            timm's policy bilinear or bicubic by chance.
        fill: The colour of the area that a warp uncovers, as one level or as (red, green, blue).
            The default is black, and for timm's policy grey.
    """

    num_ops: int | _Timm
    magnitude: int
    num_magnitude_bins: int
    interpolation: Sampling | None
    fill: Colour

    def __init__(
        self,
        num_ops: int | str = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Sampling | None = None,
        fill: Numbers | None = None,
    ) -> None:
        bins = whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        if (is_timm := isinstance(num_ops, str)) and (magnitude, bins) != (9, 31):
            raise UsageError(
                f"With the string {num_ops!r}, magnitude and num_magnitude_bins have no effect. "
                "Put the magnitude in it, as in 'rand-m7'."
            )
        vars(self).update(
            num_ops=_parsed(str(num_ops)) if is_timm else whole_number("num_ops", num_ops, 0),
            magnitude=whole_number("magnitude", magnitude, 0, bins - 1),
            num_magnitude_bins=bins,
            interpolation=None if interpolation is None else arguments.sampling(interpolation),
            fill=arguments.colour(128 * is_timm if fill is None else fill),
        )

    def steps(self, size: Size, draw: Draw) -> list[Step]:
        if isinstance(self.num_ops, _Timm):
            return self.num_ops.steps(size, draw)
        ranges = _Ranges(0.3, (150 / 331 * size[1], 150 / 331 * size[0]), 30, 0.9, 4)
        share = self.magnitude / (self.num_magnitude_bins - 1)
        return [ranges.step(lambda: share, draw) for _ in range(self.num_ops)]

    def apply(self, view: View, draw: Draw) -> View:
        for step in self.steps(view.size, draw):
            usual: Sampling = "nearest"
            if isinstance(self.num_ops, _Timm):
                usual = "bilinear" if draw() < 0.5 else "bicubic"
            view = stepped(view, step, self.interpolation or usual, self.fill, "RandAugment")
        return view


@dataclass(frozen=True, init=False)
class TrivialAugmentWide(SizeKeeping):
    """Applies one random change of colour or geometry at a random strength, as torchvision does.

    Args:
        num_magnitude_bins: The number of strengths to draw from.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`.
        fill: The colour of the area that a warp uncovers, as one level or as (red, green, blue).
            The default is black.
    """

    num_magnitude_bins: int
    interpolation: Sampling
    fill: Colour

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Sampling = "nearest",
        fill: Numbers | None = None,
    ) -> None:
        vars(self).update(
            num_magnitude_bins=whole_number("num_magnitude_bins", num_magnitude_bins, 2),
            interpolation=arguments.sampling(interpolation),
            fill=arguments.colour(0 if fill is None else fill),
        )

    def step(self, draw: Draw) -> Step:
        last = self.num_magnitude_bins - 1
        return _Ranges(0.99, (32, 32), 135, 0.99, 6).step(lambda: up_to(last, draw) / last, draw)

    def apply(self, view: View, draw: Draw) -> View:
        return stepped(view, self.step(draw), self.interpolation, self.fill, "TrivialAugmentWide")


def stepped(view: View, step: Step, sampling: Sampling, fill: Colour, op: str) -> View:
    name, argument = step
    if name in _WARPS:
        return Warped(view, view.size, _WARPS[name](view.size, argument), sampling, fill, op)
    if name == "blur":
        return edits.edited(view, edits.blur(op, argument, (edits.MAX_RADIUS, edits.MAX_RADIUS)))
    return (
        view if name == "identity" else edits.edited(view, edits.edit(op, _EDITS[name], argument))
    )


def _parsed(text: str) -> _Timm:
    first, *parts = text.strip().split("-")
    found = [_SETTING.fullmatch(part) for part in parts]
    if first != "rand" or not all(found):
        raise UsageError(
            f"{text!r} is not a RandAugment string. Write 'rand', then any of -m9, -n2, -p0.5, "
            "-mstd0.5, -mmax10, -inc1 and one of -t3a, -t3aw and -tweights."
        )
    pairs = [[each for each in match.groups() if each] for match in found if match]
    kinds = {"t": str, "mstd": float, "p": float}
    timm = _Timm(**{key: kinds.get(key, int)(value) for key, value in pairs})
    whole_number("mmax", timm.mmax, 0, 100)
    whole_number("n", timm.n, 0, len(_TIMM[timm.t]) if timm.t in ("3aw", "weights") else None)
    arguments.probability(timm.p)
    return timm
