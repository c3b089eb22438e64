"""Tells cheaply whether live objects have changed."""

import contextlib
import pickle
import sys
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies no array, and reads no file that is mapped in one of the `modes`."""

    modes: tuple[str, ...] = ("r",)
    mapped: tuple[np.memmap, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return int, (id(value),)
        if isinstance(value, np.memmap) and value.filename and value.mode in self.modes:
            self.mapped += (value,)
            return tuple, ((value.filename, value.shape, value.ctypes.data),)
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            with contextlib.suppress(TypeError, RuntimeError):  # Its own pickling makes a copy.
                return tuple, ((value.numpy(),),)
        return super().reducer_override(value)


def live_checksum(value: Any) -> bytes:
    """Of all that a pickle would hold, up to the first thing that it cannot. For one process."""
    checksum = xxhash.xxh3_128()

    def add(buffer: pickle.PickleBuffer) -> None:
        checksum.update(buffer.raw())

    with contextlib.suppress(Exception):
        _Pickler(SimpleNamespace(write=checksum.update), 5, add).dump(value)
    return checksum.digest()


def array_checksum(value: Any) -> tuple[int, bytes]:
    """The bytes in a value's arrays and tensors, and a checksum that holds in any process."""
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(SimpleNamespace(write=id), 5, buffers.append)
    pickler.modes = ("r", "r+", "w+", "c")
    pickler.dump(value)
    checksum = xxhash.xxh3_128(ascii([str(m.filename) for m in pickler.mapped]).encode())
    for buffer in buffers:
        checksum.update(buffer.raw())
    size = sum(m.nbytes for m in pickler.mapped) + sum(b.raw().nbytes for b in buffers)
    return size, checksum.digest()
