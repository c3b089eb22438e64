"""Tells whether a file gave the same records again. Its values are part of a stream's state."""

import contextlib
import os
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from feedline.core.errors import SampleError
from feedline.core.values import Rounded, as_array

_OBJECT_DEPTH = 2  # Objects within objects, which may refer to each other.


def _as_float(value: Any) -> float:
    if type(value) is not Rounded:
        raise TypeError
    return float(value)


_encoder = msgspec.msgpack.Encoder(order="deterministic", enc_hook=_as_float)


def checksum(value: Any, running: int = 0) -> int:
    """Go on with a CRC-32. An object of an unknown type counts by its type alone."""
    try:
        return zlib.crc32(_encoder.encode(value), running)
    except (TypeError, ValueError, OverflowError):
        pass  # Something in it is not for MessagePack, so it is taken apart.
    if isinstance(value, Mapping):
        # In any order, since that can come from a set's, which differs between processes.
        return checksum(sorted(checksum(pair) for pair in value.items()), running)
    if isinstance(value, list | tuple):
        for item in value:
            running = checksum(item, running)
        return running
    return zlib.crc32(_contents(value), running)


def contents_of(value: Any, depth: int = _OBJECT_DEPTH) -> Any:
    """Equal for equal values. Unlike a copy, it is cheap to keep, and NaN equals itself.

    It is in no state, so it may look into objects that `checksum` knows only by their type.
    """
    if isinstance(value, Mapping):
        return {ascii(name): contents_of(part, depth) for name, part in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return zlib.crc32(_encoder.encode(value))
    if isinstance(value, list | tuple):
        return [contents_of(item, depth) for item in value]
    if (contents := _contents(value)) != type(value).__name__.encode() or not depth:
        return tuple(getattr(value, "shape", ())), zlib.crc32(contents)
    if isinstance(value, os.PathLike):
        return ascii(os.fspath(value))
    if hasattr(value, "__array__"):  # Such as a table's row, with text in it.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return contents_of(np.asarray(value).tolist(), depth - 1)
    return contents_of(getattr(value, "__dict__", None), depth - 1)


def _contents(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int):
        return hex(value).encode()
    try:
        array = as_array(value, "")
    except SampleError:
        array = None
    return type(value).__name__.encode() if array is None else array.tobytes()
