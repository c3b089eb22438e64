"""The ops that give a model's input its form, and the one op that may follow them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from feedline.core.errors import UsageError, one_of
from feedline.image import arguments
from feedline.image.colour import Span, Spread
from feedline.image.geometry import Box, Erased, Finished, Levels, Patch, Size, View
from feedline.image.ops import Draw, SizeKeeping, between, up_to


@dataclass(frozen=True, init=False)
class Normalize(SizeKeeping):
    """Turns each level x into the float (x / 255 - mean) / std.

    It comes after the other ops. Only `ChannelsFirst` and `RandomErasing` may follow it.

    Args:
        mean: One number, or one for each channel, on a scale where white is 1.
        std: The standard deviation, in the same form.
        dtype: The type of the result, `"float32"` or `"float16"`.
    """

    levels: Levels

    def __init__(self, mean: Spread, std: Spread, dtype: Any = "float32") -> None:
        means, stds = (
            arguments.numbers(*pair, (1, 3, 4)) for pair in (("mean", mean), ("std", std))
        )
        if not (
            all(abs(level) <= 1 for level in means) and all(1e-3 <= level <= 2 for level in stds)
        ):
            raise UsageError(
                f"Got mean={mean} and std={std}. Pass levels in which white is 1, not 255, and a "
                "std above 0."
            )
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        one_of("dtype", name, ("float32", "float16"))
        vars(self).update(levels=Levels(means, stds, name))

    def apply(self, view: View, draw: Draw) -> View:
        if isinstance(view, Finished):
            return Finished(view.parent, view.size, self.levels, view.channels_first)
        return Finished(view, view.size, self.levels)


@dataclass(frozen=True)
class ChannelsFirst(SizeKeeping):
    """Gives the image the shape (channels, height, width), which torch's models take.

    It comes after the other ops. Only `Normalize` and `RandomErasing` may follow it.
    """

    def apply(self, view: View, draw: Draw) -> View:
        if isinstance(view, Finished):
            return Finished(view.parent, view.size, view.levels, True, view.patches)
        return Finished(view, view.size, None, True)


@dataclass(frozen=True, init=False)
class RandomErasing(SizeKeeping):
    """Overwrites a random box of the image, by chance. It may come after `Normalize`.

    Args:
        p: The probability that a box is erased.
        scale: The least and the greatest share of the image's area that the box covers.
        ratio: The least and the greatest ratio of the box's height to its width.
        value: What to write, as one number, one for each channel, or `"random"` for noise. After
            `Normalize` the noise is standard normal. Before it, the noise has ImageNet's mean and
            standard deviation.
        inplace: Has no effect. It is accepted because torchvision has it.
    """

    p: float
    scale: Span
    ratio: Span
    value: tuple[float, ...] | None

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Spread | Literal["random"] = 0,
        inplace: bool = False,  # As torchvision's. It makes no difference, since nothing is shared.
    ) -> None:
        if isinstance(value, str) and value != "random":
            raise UsageError(f"value={value!r} is not allowed. Pass 'random', or numbers.")
        vars(self).update(
            p=arguments.probability(p),
            scale=arguments.bounds(
                "scale", arguments.numbers("scale", scale, (2,), 0, 1), allow_zero=True
            ),
            ratio=arguments.bounds("ratio", ratio, allow_zero=False),
            value=None
            if isinstance(value, str)
            else arguments.numbers("value", value, (1, 3, 4), -255, 255),
        )

    def apply(self, view: View, draw: Draw) -> View:
        if draw() >= self.p or not (box := self.box(view.size, draw)):
            return view
        patch = Patch(box, self.value, up_to(2**48, draw))
        if not isinstance(view, Finished):
            return Erased(view, view.size, patch)
        if view.levels:
            return replace(view, patches=(*view.patches, patch))
        return replace(view, parent=Erased(view.parent, view.size, patch))

    def box(self, size: Size, draw: Draw) -> Box | None:
        (rows, columns), (flattest, tallest) = size, self.ratio
        for _ in range(10):
            area = rows * columns * between(self.scale, draw)
            ratio = flattest * (tallest / flattest) ** draw()
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < rows and width < columns:
                return Box(up_to(rows - height, draw), up_to(columns - width, draw), height, width)
        return None
