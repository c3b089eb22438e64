"""torchvision's `ToTensor` and then `Normalize`, which end most recipes, in one pass on a worker.

Together they make six passes over a picture, a sixth of the ImageNet recipe's time. But each
result depends only on a pixel's level and channel, so it can be looked up. torchvision's
own functions fill the table, which makes the bytes the same.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline.core.buffers import Array


@contextlib.contextmanager
def in_one_pass() -> Iterator[None]:
    """For a worker's process. The user's objects stay as they are, and may go on changing."""
    transforms: Any = sys.modules.get("torchvision.transforms.transforms")
    if transforms is None or not _is_torchvisions(real := transforms.Compose.__call__):
        yield
        return

    def call(compose: Any, value: Any) -> Any:
        steps = compose.transforms if type(compose) is transforms.Compose else None
        last = [*map(type, steps[-2:])] if type(steps) is list else []
        if not steps or last != [transforms.ToTensor, transforms.Normalize]:
            return real(compose, value)
        for step in steps[:-2]:
            value = step(value)
        if _is_usual(value, steps[-1]) and _is_unwatched(transforms, steps[-1]):
            return _looked_up(transforms, value, steps[-1])
        return steps[-1](steps[-2](value))

    transforms.Compose.__call__ = call
    try:
        yield
    finally:
        if transforms.Compose.__call__ is call:  # Or the user's code has put its own there.
            transforms.Compose.__call__ = real


def _is_torchvisions(function: Any) -> bool:
    """By its globals, since `functools.wraps` gives a replacement the original's names."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torchvision.")


def _is_usual(picture: Any, normalize: Any) -> bool:
    return (
        type(picture).__module__.startswith("PIL.")
        and getattr(picture, "mode", None) == "RGB"
        and min(picture.size) > 1  # Or torchvision's strides are others.
        and torch.get_default_dtype() is torch.float32
        and all(
            type(numbers) in (list, tuple)
            and len(numbers) in (1, 3)
            and all(isinstance(number, int | float) for number in numbers)
            for numbers in (normalize.mean, normalize.std)
        )
    )


def _is_unwatched(transforms: Any, normalize: Any) -> bool:
    """Whether no code but torchvision's would see the two calls."""
    functional, modules = transforms.F, torch.nn.modules.module
    functions = (
        *(transforms.ToTensor.__call__, functional.to_tensor),
        *(normalize.forward, functional.normalize, functional.F_t.normalize),
    )
    return all(map(_is_torchvisions, functions)) and not (
        "__call__" in vars(transforms.Normalize)
        or getattr(normalize, "_compiled_call_impl", None)  # It may round otherwise.
        or normalize._forward_hooks
        or normalize._forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or torch.overrides.has_torch_function_unary(None)  # A mode, such as a default device.
    )


def _looked_up(transforms: Any, picture: Any, normalize: Any) -> Any:
    tensor = torch.empty(3, picture.height, picture.width)
    tables = _tables(transforms, tuple(normalize.mean), tuple(normalize.std))
    for band, table, plane in zip("RGB", tables, tensor.numpy(), strict=True):
        levels = np.frombuffer(picture.tobytes("raw", band), np.uint8)
        table.take(levels, out=plane.reshape(-1), mode="wrap")  # That mode checks least.
    return tensor


@functools.lru_cache(16)
def _tables(transforms: Any, mean: tuple[Any, ...], std: tuple[Any, ...]) -> Array:
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
    # Not by new transforms, whose constructors may have been replaced.
    tables: Array = transforms.F.normalize(transforms.F.to_tensor(levels), mean, std)[:, 0].numpy()
    return tables
