"""torchvision's transforms pass over what is no tensor or Pillow image. Here they refuse it."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.nested import is_instance

ADVICE = (
    "Pass torchvision's transforms among the ops of decode_image, which gives them a Pillow image, "
    "or call them in a map after it, on the image as a tensor: "
    ".map(lambda s: {**s, 'image': transform(v2.functional.to_image(s['image']))})."
)

_CONVERTERS = ("ToImage", "ToPILImage", "ToTensor")
_CALLERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder", "Lambda", "Identity")


def refusing_arrays() -> AbstractContextManager[Any]:
    """For the time in which a user's function runs, which may call a transform from anywhere."""
    if "torchvision.transforms" not in sys.modules:
        return contextlib.nullcontext()
    modules = sys.modules["torch"].nn.modules.module
    hook: AbstractContextManager[Any] = modules.register_module_forward_pre_hook(_check)
    return hook


def _check(module: object, arguments: tuple[Any, ...]) -> None:
    kind = type(module)
    if not kind.__module__.startswith("torchvision.transforms") or kind.__name__ in _CALLERS:
        return
    values = list(_leaves(arguments))
    axes = {value.ndim for value in values if isinstance(value, np.ndarray)}
    if kind.__name__ in _CONVERTERS:
        if axes >= {2, 3}:
            raise UsageError(f"{kind.__name__} would take boxes or masks for images. {ADVICE}")
    elif not any(map(_is_image, values)):
        has_tensors = any(is_instance(value, "torch", "Tensor") for value in values)
        if max(axes, default=0) > 2 or (not has_tensors and (axes or bytes in map(type, values))):
            given = "NumPy arrays" if max(axes, default=0) > 1 else "no decoded image"
            raise UsageError(f"{kind.__name__} got {given}, and would change nothing. {ADVICE}")


def _is_image(value: Any) -> bool:
    if is_instance(value, "torch", "Tensor"):
        return bool(value.ndim > 2) and not is_instance(value, "torchvision.tv_tensors", "Mask")
    return is_instance(value, "PIL.Image", "Image")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
