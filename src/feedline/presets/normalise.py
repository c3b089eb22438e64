"""From uint8 images to a model's input. One formula serves the workers and every device."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import UsageError
from feedline.presets.frameworks import Framework, framework_of, type_name


@dataclass(frozen=True)
class Normalisation:
    """It computes in float32 and rounds once, so that a narrow `dtype` loses only its own bits."""

    image_shape: tuple[int, int, int]
    mean: tuple[float, ...]  # For each channel, where white is 1.
    std: tuple[float, ...]
    per_image: bool
    dtype: str
    fused: bool = False
    invents: bool = False  # It gets one pixel of each image, and makes up the rest.

    def __call__(self, images: Any) -> Any:
        framework = framework_of(images)
        # Other heights and widths are welcome, since a trainer may resize as it goes.
        channels = images.shape[-1] if len(images.shape) >= 3 else None
        if (dtype := type_name(images.dtype)) != "uint8" or channels != self.image_shape[2]:
            raise UsageError(
                f"on_device got {dtype} of shape {tuple(images.shape)}, not uint8 with "
                f"{self.image_shape[2]} channels last. Pass batch['image'] as it comes, and only "
                "once; move its axes afterwards."
            )
        return _compiled(self, framework)(images) if self.fused else self._step(framework, images)

    def _step(self, framework: Framework, images: Any) -> Any:
        x = framework.cast(images, "float32")
        if self.invents and tuple(images.shape[-3:-1]) == (1, 1):  # Not another split's real ones.
            x = self._invented(framework, x)
        if self.per_image:
            x = x - framework.mean(x)
            # Only a flat image, or all but one, has less variance. It gives zeros, not NaN.
            variance = framework.at_least(framework.mean(x * x), 1 / math.prod(self.image_shape))
            x = x / variance**0.5
        else:
            x = x - framework.constant([255 * level for level in self.mean], x)
            x = x / framework.constant([255 * level for level in self.std], x)
        x = framework.cast(x, self.dtype)
        return framework.add_channel(x) if self.fused and self.image_shape[2] == 3 else x

    def _invented(self, framework: Framework, pixels: Any) -> Any:
        """Levels that vary, since some devices run faster on constants."""
        height, width, _ = self.image_shape
        rows = framework.constant([[[37 * n * n % 251]] for n in range(height)], pixels)
        columns = framework.constant([[101 * n * n % 241] for n in range(width)], pixels)
        return (pixels + rows + columns) % 256


@functools.cache
def _compiled(normalisation: Normalisation, framework: Framework) -> Callable[[Any], Any]:
    def fused(images: Any) -> Any:
        return normalisation._step(framework, images)

    return framework.compile(fused)
