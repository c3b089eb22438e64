"""The ops that change colour and sharpness, with torchvision's arguments and distributions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from feedline.core.errors import UsageError
from feedline.image import arguments, edits
from feedline.image.edits import edit, edited
from feedline.image.geometry import View
from feedline.image.ops import Draw, Numbers, SizeKeeping, between, up_to

Span: TypeAlias = tuple[float, float]
Spread: TypeAlias = float | Sequence[float]

_JITTERS = (edits.BRIGHTNESS, edits.CONTRAST, edits.SATURATION, edits.HUE)
_ORDERS = list(itertools.permutations(range(4)))


@dataclass(frozen=True, init=False)
class ColorJitter(SizeKeeping):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is a range (least, greatest), or one number that says how far to go either way
    from no change. `None` leaves that property alone.

    Args:
        brightness: The factor for brightness, where 1 is no change.
        contrast: The factor for contrast, where 1 is no change.
        saturation: The factor for saturation, where 1 is no change.
        hue: The shift of hue, as a share of a full turn from -0.5 to 0.5.
    """

    brightness: Span | None
    contrast: Span | None
    saturation: Span | None
    hue: Span | None

    def __init__(
        self,
        brightness: Spread | None = None,
        contrast: Spread | None = None,
        saturation: Spread | None = None,
        hue: Spread | None = None,
    ) -> None:
        vars(self).update(
            brightness=_jitter("brightness", brightness, 1, 0, edits.MAX_FACTOR),
            contrast=_jitter("contrast", contrast, 1, 0, edits.MAX_FACTOR),
            saturation=_jitter("saturation", saturation, 1, 0, edits.MAX_FACTOR),
            hue=_jitter("hue", hue, 0, -0.5, 0.5),
        )

    def apply(self, view: View, draw: Draw) -> View:
        spans = self.brightness, self.contrast, self.saturation, self.hue
        chosen = [
            edit("ColorJitter", _JITTERS[number], between(span, draw))
            for number in _ORDERS[up_to(len(_ORDERS) - 1, draw)]
            if (span := spans[number])
        ]
        return edited(view, *chosen)


@dataclass(frozen=True, init=False)
class RandomGrayscale(SizeKeeping):
    """Makes the image grey, by chance. It keeps its three channels.

    Args:
        p: The probability that the image is made grey.
    """

    p: float

    def __init__(self, p: float = 0.1) -> None:
        vars(self).update(p=arguments.probability(p))

    def apply(self, view: View, draw: Draw) -> View:
        return edited(view, edit("RandomGrayscale", edits.SATURATION)) if draw() < self.p else view


@dataclass(frozen=True, init=False)
class GaussianBlur(SizeKeeping):
    """Blurs the image by a random amount.

    Args:
        kernel_size: The kernel's side, which is odd and at most 255, or its (width, height).
        sigma: The range of the standard deviation, in pixels. One number fixes it.
    """

    kernel_size: tuple[int, int]
    sigma: Span

    def __init__(self, kernel_size: Numbers, sigma: Spread = (0.1, 2.0)) -> None:
        forms, most = "one side, or (width, height)", 2 * edits.MAX_RADIUS + 1
        sides = (arguments.whole_numbers("kernel_size", kernel_size, (1, 2), 1, forms) * 2)[:2]
        if any(side % 2 == 0 or side > most for side in sides):
            raise UsageError(
                f"kernel_size={kernel_size!r} is not allowed. Pass odd numbers up to {most}."
            )
        span = (arguments.numbers("sigma", sigma, (1, 2), 0, 1e6) * 2)[:2]
        vars(self).update(
            kernel_size=sides, sigma=arguments.bounds("sigma", span, allow_zero=False)
        )

    def apply(self, view: View, draw: Draw) -> View:
        radii = self.kernel_size[1] // 2, self.kernel_size[0] // 2
        return edited(view, edits.blur("GaussianBlur", between(self.sigma, draw), radii))


@dataclass(frozen=True, init=False)
class RandomSolarize(SizeKeeping):
    """Inverts the bright levels of the image, by chance.

    Args:
        threshold: The lowest level that is inverted, where white is 255.
        p: The probability that the op is applied.
    """

    threshold: int
    p: float

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        if 0 < arguments.number("threshold", threshold, 0, 256) < 1:
            raise UsageError(
                f"threshold={threshold} would invert all but black, since white is 255 here. Pass "
                f"{math.ceil(255 * threshold)}."
            )
        vars(self).update(threshold=math.ceil(threshold), p=arguments.probability(p))

    def apply(self, view: View, draw: Draw) -> View:
        if draw() < self.p:
            return edited(view, edit("RandomSolarize", edits.SOLARIZE, self.threshold))
        return view


def _jitter(name: str, value: Spread | None, same: float, low: float, high: float) -> Span | None:
    span = arguments.span(name, 0 if value is None else value, same, low, high)
    return None if span == (same, same) else span
