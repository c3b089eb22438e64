"""Tenbin, the `.ten` files of WebDataset and the messages of tensorcom: a list of arrays.

Each array is two *frames*, its header and its elements. In a file each frame follows MAGIC and its
length, and zeros round it up to 64 bytes. Numbers are little-endian. Bad input is a ValueError.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np

from feedline.core.buffers import Array

MAGIC = b"~TenBin~"
_CHUNK = struct.Struct("<8sq")
_HEADER = struct.Struct("<8s8sq")
_CODES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_MAX_AXES = 9


def encode(arrays: Sequence[Array], infos: Sequence[str] | None = None) -> bytes:
    return b"".join(
        piece
        for frame in to_frames(arrays, infos)
        for piece in (_CHUNK.pack(MAGIC, len(frame)), frame, bytes(-len(frame) % 64))
    )


def decode(data: bytes) -> tuple[list[Array], list[str]]:
    """The arrays, which are writable copies, and the short label of each."""
    frames, offset = [], 0
    while offset < len(data):
        if len(data) - offset < _CHUNK.size or not data.startswith(MAGIC, offset):
            raise ValueError(f"there is no {MAGIC.decode()} chunk at byte {offset:,}")
        start, size = offset + _CHUNK.size, _CHUNK.unpack_from(data, offset)[1]
        if not 0 <= size <= len(data) - start:
            raise ValueError(f"the chunk of {size:,} bytes at byte {offset:,} is cut short")
        frames.append(memoryview(data)[start : start + size])
        offset = start + size + -size % 64
    return from_frames(frames)


def to_frames(arrays: Sequence[Array], infos: Sequence[str] | None = None) -> list[bytes]:
    frames = []
    for array, info in zip(arrays, [""] * len(arrays) if infos is None else infos, strict=True):
        code = f"{array.dtype.kind}{array.dtype.itemsize}"
        if code not in _CODES:
            raise ValueError(f"tenbin has no {array.dtype}, only {', '.join(_CODES)}")
        if array.ndim > _MAX_AXES:
            raise ValueError(f"tenbin allows {_MAX_AXES} axes, not {array.ndim}")
        if len(info) > 8 or not info.isascii():
            raise ValueError(f"tenbin's labels are at most 8 ASCII characters, unlike {info!r}")
        shape = struct.pack(f"<{array.ndim}q", *array.shape)
        frames.append(_HEADER.pack(code.encode(), info.encode(), array.ndim) + shape)
        frames.append(array.astype(f"<{code}", copy=False).tobytes())
    return frames


def from_frames(frames: Sequence[bytes | memoryview]) -> tuple[list[Array], list[str]]:
    if len(frames) % 2:
        raise ValueError("the last array has a header but no elements")
    arrays, infos = [], []
    for header, elements in zip(frames[::2], frames[1::2], strict=True):
        dtype, info, shape = _parse_header(bytes(header))
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(elements):
            raise ValueError(f"{len(elements):,} bytes are no {dtype} array of shape {shape}")
        arrays.append(np.frombuffer(elements, dtype).reshape(shape).copy())
        infos.append(info)
    return arrays, infos


def _parse_header(header: bytes) -> tuple[np.dtype[np.generic], str, tuple[int, ...]]:
    if len(header) >= _HEADER.size:
        code, info, axes = _HEADER.unpack_from(header)
        code = code.rstrip(b"\0").decode("latin-1")
        if code in _CODES and 0 <= axes <= _MAX_AXES and len(header) == _HEADER.size + 8 * axes:
            shape = struct.unpack_from(f"<{axes}q", header, _HEADER.size)
            return np.dtype(f"<{code}"), info.rstrip(b"\0").decode("latin-1"), shape
    raise ValueError(f"{header[:32]!r} is not an array's header")
