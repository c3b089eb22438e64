"""MNIST's IDX files: two zeros, a type, the number of axes, their lengths, and one array."""

import math
import struct
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats.cursor import Cursor
from feedline.formats.refusals import cut_short, too_large, wrong_kind

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 32  # NumPy's, before its version 2.


def read_array(file: BinaryIO, path: str) -> Array:
    cursor = Cursor(file)
    head = cursor.read(4)
    if (
        len(head) < 4
        or head[:2] != b"\0\0"
        or head[2] not in _TYPES
        or not 0 < head[3] <= _MAX_AXES
    ):
        head += cursor.read(508)
        raise wrong_kind(path, "an IDX file", head, "Copy or download it again.")
    if len(sides := cursor.read(4 * head[3])) < 4 * head[3]:
        raise cut_short(path, cursor.offset, "inside its header")
    dtype, shape = np.dtype(_TYPES[head[2]]), struct.unpack(f">{head[3]}I", sides)
    # NumPy refuses vast sides even beside one of 0.
    if (size := math.prod(filter(None, shape)) * dtype.itemsize) > RECORD.value:
        raise too_large(path, f"the array of shape {shape}", size)
    end = cursor.offset + math.prod(shape) * dtype.itemsize
    data = cursor.read(end - cursor.offset)
    if cursor.offset < end:
        raise cut_short(path, cursor.offset, f"but an array of shape {shape} needs {end:,}")
    if cursor.read(1):
        raise FeedlineError(
            f"{path} goes on after the {end:,} bytes that its header describes, for an array of "
            f"shape {shape}. Copy or write it again."
        )
    return np.frombuffer(data, dtype).reshape(shape)
