"""The few array operations that normalising needs, in whichever framework an array belongs to.

None is imported here: whoever holds one of its arrays has done that.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError, UsageError

_IMAGE_AXES = (-3, -2, -1)


class Framework(NamedTuple):
    cast: Callable[[Any, str], Any]
    constant: Callable[[Sequence[Any], Any], Any]  # As float32, where the second argument lies.
    mean: Callable[[Any], Any]  # Of each image, with its axes kept.
    at_least: Callable[[Any, float], Any]
    add_channel: Callable[[Any], Any]  # Of zeros.
    compile: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]


def framework_of(array: Any) -> Framework:
    if isinstance(array, np.ndarray):
        return _NUMPY
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _TORCH
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        return _JAX
    if "tensorflow" in sys.modules and isinstance(array, sys.modules["tensorflow"].Tensor):
        return _TENSORFLOW
    raise UsageError(
        f"on_device got {type(array).__name__}. Pass batch['image'], as an array of NumPy, torch, "
        "JAX or TensorFlow."
    )


def type_name(dtype: Any) -> str:
    """Such as 'float16', for that type in any framework."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _last_axis(array: Any) -> list[tuple[int, int]]:
    return [(0, 0)] * (len(array.shape) - 1) + [(0, 1)]


def _numpy_cast(array: Any, dtype: str) -> Any:
    if dtype != "bfloat16":
        return array.astype(dtype, copy=False)
    try:
        import ml_dtypes
    except ImportError:
        raise FeedlineError(
            "on_device got a NumPy array, but NumPy has no bfloat16. Pass to='torch', 'jax' or "
            "'tensorflow' to the loader, or install ml_dtypes."
        ) from None
    return array.astype(ml_dtypes.bfloat16)


_NUMPY = Framework(
    cast=_numpy_cast,
    constant=lambda values, _: np.array(values, np.float32),
    mean=lambda x: x.mean(_IMAGE_AXES, keepdims=True),
    at_least=np.maximum,
    add_channel=lambda x: np.pad(x, _last_axis(x)),
    compile=lambda step: step,
)
_TORCH = Framework(
    cast=lambda x, dtype: x.to(getattr(sys.modules["torch"], dtype)),
    # A blocking copy would make the host wait for all that the device has yet to do.
    constant=lambda values, x: x.new_tensor(values, device="cpu").to(x.device, non_blocking=True),
    mean=lambda x: x.mean(_IMAGE_AXES, keepdim=True),
    at_least=lambda x, least: x.clamp(min=least),
    add_channel=lambda x: sys.modules["torch"].nn.functional.pad(x, (0, 1)),
    compile=lambda step: sys.modules["torch"].compile(step),
)
_JAX = _NUMPY._replace(
    cast=lambda x, dtype: x.astype(dtype),
    at_least=lambda x, least: sys.modules["jax"].numpy.maximum(x, least),
    add_channel=lambda x: sys.modules["jax"].numpy.pad(x, _last_axis(x)),
    compile=lambda step: sys.modules["jax"].jit(step),
)
_TENSORFLOW = _NUMPY._replace(
    cast=lambda x, dtype: sys.modules["tensorflow"].cast(x, dtype),
    mean=lambda x: sys.modules["tensorflow"].reduce_mean(x, _IMAGE_AXES, keepdims=True),
    at_least=lambda x, least: sys.modules["tensorflow"].maximum(x, least),
    add_channel=lambda x: sys.modules["tensorflow"].pad(x, _last_axis(x)),
    compile=lambda step: sys.modules["tensorflow"].function(
        step, jit_compile=True, autograph=False
    ),
)
