"""torchvision's `ToTensor` and then `Normalize`, which end most recipes, in one pass on a worker.

Together they make six passes over a picture, a sixth of the ImageNet recipe's time. But each
result depends only on a pixel's level and channel, so it can be looked up. The transforms
themselves fill the table, which makes the bytes theirs.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline.core.buffers import Array
from feedline.core.nested import is_instance


@contextlib.contextmanager
def in_one_pass() -> Iterator[None]:
    """For a worker's process. The user's objects stay as they are, and may go on changing."""
    if (transforms := sys.modules.get("torchvision.transforms.transforms")) is None:
        yield
        return
    real = transforms.Compose.__call__

    def call(compose: Any, value: Any) -> Any:
        steps = compose.transforms
        last = [*map(type, steps[-2:])] if type(steps) is list else []
        if last != [transforms.ToTensor, transforms.Normalize]:
            return real(compose, value)
        for step in steps[:-2]:
            value = step(value)
        looked_up = _looked_up(transforms, value, steps[-1])
        return steps[-1](steps[-2](value)) if looked_up is None else looked_up

    transforms.Compose.__call__ = call
    try:
        yield
    finally:
        transforms.Compose.__call__ = real


def _looked_up(transforms: Any, picture: Any, normalize: Any) -> Any:
    """None in any but the usual case."""
    numbers = normalize.mean, normalize.std
    if not (
        is_instance(picture, "PIL.Image", "Image")
        and picture.mode == "RGB"
        and all(type(each) in (list, tuple) for each in numbers)
        and not (normalize._forward_hooks or normalize._forward_pre_hooks)
        and torch.get_default_dtype() is torch.float32
    ):
        return None
    tensor = torch.empty(3, picture.height, picture.width)
    tables = _tables(transforms, *map(tuple, numbers))
    for band, table, plane in zip("RGB", tables, tensor.numpy(), strict=True):
        levels = np.frombuffer(picture.tobytes("raw", band), np.uint8)
        table.take(levels, out=plane.reshape(-1), mode="wrap")  # That mode checks least.
    return tensor


@functools.lru_cache(16)
def _tables(transforms: Any, mean: tuple[Any, ...], std: tuple[Any, ...]) -> Array:
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
    tables: Array = transforms.Normalize(mean, std)(transforms.ToTensor()(levels))[:, 0].numpy()
    return tables
