"""Batches as a framework's tensors, without copies."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError, one_of
from feedline.core.nested import like_tuple


def converter(to: str) -> Callable[[Any], Any]:
    one_of("to", to, ("numpy", "torch"))
    if to == "numpy":
        return lambda batch: batch
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise FeedlineError(
            f"to='torch' needs PyTorch, which cannot be imported ({error}). Install torch, or "
            "use to='numpy'."
        ) from error

    def to_tensor(array: Any) -> Any:
        try:
            return torch.from_numpy(array)
        except TypeError:
            raise FeedlineError(
                f"torch has no type for an array of {array.dtype}. Convert it with map."
            ) from None

    return lambda batch: _each_array(batch, to_tensor)


def _each_array(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.ndarray):
        return convert(value)
    if isinstance(value, dict):
        return {name: _each_array(item, convert) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_each_array(item, convert) for item in value]
        return like_tuple(value, items) if isinstance(value, tuple) else items
    return value
