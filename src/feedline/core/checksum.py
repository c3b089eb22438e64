"""Tells whether a file gave the same records again. Its values are part of a stream's state."""

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from feedline.core.errors import SampleError
from feedline.core.values import Rounded, as_array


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


def contents_of(value: Any) -> tuple[Any, ...]:
    """Equal for equal values. Unlike a copy, it is cheap to keep, and NaN equals itself."""
    if isinstance(value, Mapping):
        return tuple((name, contents_of(part)) for name, part in value.items())
    shape = tuple(getattr(value, "shape", ()))
    return shape, checksum(value.item() if isinstance(value, np.generic) else value)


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
