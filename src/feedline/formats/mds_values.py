"""The encodings of MDS columns. Images stay encoded, and so do pickles, which could run code."""

import functools
import itertools
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.limits import PIXELS
from feedline.formats.decoders import decode_json

Decoder = Callable[[bytes], Any]

# An array's first byte may state its type: the bits of an item, plus the kind's place here.
_DTYPES = {
    bits + place: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for place, kind in enumerate("uif")
    if (bits, kind) != (8, "f")
}
_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}
_ARRAY = re.compile(rf"ndarray(?::({'|'.join(_BY_NAME)})(?::(\d{{1,18}}(?:, ?\d{{1,18}})*))?)?:?")
_INT = struct.Struct("<q")


def decoder(encoding: str) -> Decoder | None:
    if match := _ARRAY.fullmatch(encoding):
        shape = match[2] and tuple(map(int, match[2].split(",")))
        return functools.partial(_array, _BY_NAME.get(match[1]), shape)
    if encoding in _BY_NAME:
        return lambda data: np.frombuffer(data, _BY_NAME[encoding])[0]
    return _DECODERS.get(encoding)


def _array(dtype: Any, shape: Any, data: bytes) -> Array:
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = data[at] >> 2, data[at] & 3
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    array: Array = np.frombuffer(data, dtype, -1, at).reshape(shape).copy()
    return array


def _pixels(data: bytes) -> Array:
    """Pillow's raw bytes, after the width, the height and the mode."""
    from PIL import Image

    width, height, length = struct.unpack_from("<3I", data)
    if width * height > PIXELS.value:
        raise SampleError(f"an image has {PIXELS.refusal(width * height)}")
    image = Image.frombytes(data[12 : 12 + length].decode(), (width, height), data[12 + length :])
    # An array would not say that its channels are other than red, green and blue.
    is_other = image.mode in ("CMYK", "YCbCr", "HSV", "LAB")
    return np.array(image.convert("RGB") if is_other else image)


def _decimal(data: bytes) -> float | Decimal:
    """As in Parquet, it stays exact only where a float would lose digits."""
    exact = Decimal(data.decode())
    return float(exact) if Decimal(repr(float(exact))) == exact else exact


def _list(decode: Decoder, start: int, data: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, start)
    sizes = struct.unpack_from(f"<{count}I", data, start + 4)
    bounds = list(itertools.accumulate(sizes, initial=start + 4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError("the sizes of its items do not add up")
    return [decode(data[first:last]) for first, last in itertools.pairwise(bounds)]


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["bytes", "jpeg", "png", "pkl"], bytes),
    **dict.fromkeys(["list[jpeg]", "list[png]"], functools.partial(_list, bytes, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], functools.partial(_list, bytes, 0)),
    "str": bytes.decode,
    "int": lambda data: _INT.unpack(data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    "json": decode_json,
    "pil": _pixels,
    "list[pil]": functools.partial(_list, _pixels, 4),
}
