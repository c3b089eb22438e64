"""The numbers of a mask or of boxes, from whatever holds them."""

import sys
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError


def as_numbers(value: Any, kinds: str, wanted: str, fix: str) -> Array:
    """An array, a tensor or nested lists, as an array whose dtype is of one of these kinds."""
    found = f"A value of type {type(value).__name__}"
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    try:
        if is_tensor:
            found = f"A tensor of {value.dtype} on {value.device}"
            value = value.detach().numpy()
        elif isinstance(value, np.ndarray):
            found = f"An array of {value.dtype}"
        elif isinstance(value, list | tuple):
            found = f"A {type(value).__name__} that is ragged or holds more than numbers"
        array = None if isinstance(value, bytearray | memoryview) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in kinds:
        raise SampleError(f"{found} is not {wanted}. {fix}")
    return array
