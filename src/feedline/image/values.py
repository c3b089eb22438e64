"""The numbers that normalising and erasing write."""

import functools
from time import perf_counter

import numpy as np

from feedline.core import timing
from feedline.core.buffers import Array
from feedline.image.geometry import Levels, Patch

_QUANTILE_BITS = 12
# ImageNet's, in levels, for red, green, blue and an alpha that is opaque.
_MEAN, _STD = (123.675, 116.28, 103.53, 255), (58.395, 57.12, 57.375, 0)


@functools.lru_cache(64)
def for_kernel(levels: Levels, channels: int) -> bytes:
    """For each channel, a centre and a scale; or for float16, the result of each level."""
    mean, std = (255 * np.broadcast_to(each, channels)[:, None] for each in levels[:2])
    if levels.dtype == "float16":
        return bytes(((np.arange(256) - mean) / std).astype(np.float16))
    return bytes(np.hstack([mean, 1 / std]).astype(np.float32))


def erase(pixels: Array, patch: Patch) -> None:
    """`pixels` is (height, width, channels), and may be a view of planes."""
    start, part = perf_counter(), patch.box.of(pixels)
    if patch.value is not None:
        part[...] = patch.value
    else:
        # Unlike NumPy's distributions, its raw bits are the same in every release.
        bits = np.random.PCG64(patch.seed).random_raw(part.size // 4 + 1).view(np.uint16)
        picks = (bits[: part.size] >> (16 - _QUANTILE_BITS)).reshape(part.shape[2], *part.shape[:2])
        for channel, each in enumerate(picks):
            part[..., channel] = _noise(pixels.dtype.name, channel).take(each)
    timing.add_part("decoding", "RandomErasing", perf_counter() - start)


@functools.cache
def _noise(dtype: str, channel: int) -> Array:
    """Values that are all as likely."""
    from statistics import NormalDist

    count = 2**_QUANTILE_BITS
    values = np.array([NormalDist().inv_cdf((n + 0.5) / count) for n in range(count)])
    if dtype == "uint8":
        values = (values * _STD[channel] + _MEAN[channel]).round().clip(0, 255)
    return values.astype(np.float32).astype(dtype)
