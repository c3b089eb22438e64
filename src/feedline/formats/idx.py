"""MNIST's IDX files: two zeros, a type, the number of axes, their lengths, and one array."""

import math
import struct

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.formats.refusals import cut_short, wrong_kind

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_array(data: bytes, path: str) -> Array:
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _TYPES or not data[3]:
        raise wrong_kind(path, "an IDX file", data[:512], "Copy or download it again.")
    dtype, start = np.dtype(_TYPES[data[2]]), 4 + 4 * data[3]
    if len(data) < start:
        raise cut_short(path, len(data), "inside its header")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    size = start + math.prod(shape) * dtype.itemsize
    if len(data) < size:
        raise cut_short(path, len(data), f"but an array of shape {shape} needs {size:,}")
    if len(data) > size:
        raise FeedlineError(
            f"{path} has {len(data):,} bytes, but its header describes an array of shape {shape}, "
            f"which needs {size:,}. Copy or write it again."
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape)
