"""Plain values (see `values.plain`) as MessagePack, so that a trainer never unpickles anything.

None, booleans, floats, bytes and most integers and strings are themselves. All else is a list
that starts with a tag. Large arrays stay outside, and are named by their place in a list.
"""

import collections
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core.buffers import POOLED_BYTES, Array, Bytes
from feedline.core.nested import NUMERIC_KINDS

_SURROGATE = re.compile("[\ud800-\udfff]")


class Encoded(NamedTuple):
    tree: bytes
    arrays: list[Array]

    @property
    def size(self) -> int:
        return len(self.tree) + sum(array.nbytes for array in self.arrays)


def encode(value: Any) -> Encoded:
    large: list[Array] = []
    return Encoded(msgspec.msgpack.encode(_flatten(value, large)), large)


def decode(data: msgspec.Raw | bytes, large: Sequence[Bytes]) -> Any:
    return _rebuild(msgspec.msgpack.decode(data), large)


def _flatten(value: Any, large: list[Array]) -> Any:
    if isinstance(value, np.ndarray):
        if value.nbytes < POOLED_BYTES:
            return ["array", value.dtype.str, value.shape, value.tobytes()]
        large.append(value)
        return ["large", value.dtype.str, value.shape, len(large) - 1]
    if isinstance(value, dict):
        return ["dict", *[_flatten(item, large) for pair in value.items() for item in pair]]
    if isinstance(value, np.generic):
        return ["scalar", value.dtype.str, value.tobytes()]
    if isinstance(value, str):  # File names may hold lone surrogates.
        return value if value.isascii() else ["str", value.encode(errors="surrogatepass")]
    if isinstance(value, int):
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if type(value) is list and _are_themselves(value):
        return ["same", value]
    if isinstance(value, (list, tuple)):
        items = [_flatten(item, large) for item in value]
        if fields := getattr(value, "_fields", None):
            return ["named", type(value).__name__, fields, *items]
        return ["list" if isinstance(value, list) else "tuple", *items]
    return value


def _are_themselves(items: list[Any]) -> bool:
    """Whether a column can be sent with no Python for each item."""
    types = set(map(type, items))
    if types == {int}:
        return bool(min(items) >= -(2**63) and max(items) < 2**63)
    if types == {str}:
        return (text := "".join(items)).isascii() or not _SURROGATE.search(text)
    return types <= {bytes, float, bool, type(None)}


def _rebuild(node: Any, large: Sequence[Bytes]) -> Any:
    if not isinstance(node, list):
        return node
    match node:
        case ["array", dtype, shape, data]:
            return np.ndarray(shape, _numeric(dtype), data).copy()
        case ["same", items]:
            return items
        case ["large", dtype, shape, place]:
            return large[place].view(_numeric(dtype)).reshape(shape)
        case ["dict", *items]:
            flat = [_rebuild(item, large) for item in items]
            return dict(zip(flat[::2], flat[1::2], strict=True))
        case ["named", name, fields, *items]:
            return _named_tuple(name, tuple(fields))(*[_rebuild(item, large) for item in items])
        case ["scalar", dtype, data]:
            return np.frombuffer(data, _numeric(dtype))[0]
        case ["list", *items]:
            return [_rebuild(item, large) for item in items]
        case ["tuple", *items]:
            return tuple([_rebuild(item, large) for item in items])
        case ["str", data]:
            return data.decode(errors="surrogatepass")
        case ["int", digits]:
            return int(digits, 16)
    raise ValueError(f"unknown tag in {node[:1]}")


@functools.lru_cache(maxsize=256)
def _numeric(code: str) -> np.dtype[Any]:
    if (dtype := np.dtype(code)).kind not in NUMERIC_KINDS:
        raise ValueError(f"{code} is not a numeric type")
    return dtype


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in with the same fields: importing the user's class would be running code by name."""
    return collections.namedtuple(name, fields, rename=True)
