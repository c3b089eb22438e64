"""Tells cheaply whether live objects have changed. It means nothing in another process."""

import contextlib
import pickle
import sys
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return int, (id(value),)
        if isinstance(value, np.memmap) and value.filename and value.mode == "r":
            return tuple, ((value.filename, value.shape, value.ctypes.data),)
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            with contextlib.suppress(TypeError, RuntimeError):  # Its own pickling makes a copy.
                return tuple, ((value.numpy(),),)
        return super().reducer_override(value)


def live_checksum(value: Any) -> bytes:
    """Of all that a pickle would hold, up to the first thing that it cannot."""
    checksum = xxhash.xxh3_128()

    def add(buffer: pickle.PickleBuffer) -> None:
        checksum.update(buffer.raw())

    with contextlib.suppress(Exception):
        _Pickler(SimpleNamespace(write=checksum.update), 5, add).dump(value)
    return checksum.digest()
