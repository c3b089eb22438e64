"""Plain values (see `values.plain`) as MessagePack, so that a trainer never unpickles anything.

None, booleans, floats, bytes and most integers and strings are themselves. All else is a list
that starts with a tag. Large arrays, and very long bytes and strings, stay outside, and are
named by their place in a list.
"""

import collections
import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core.buffers import POOLED_BYTES, Array, Bytes
from feedline.core.errors import FeedlineError
from feedline.core.limits import NESTING
from feedline.core.nested import NUMERIC_KINDS

LONG_BYTES = 64 << 20  # From here on, a copy of bytes or of a string matters to a worker's memory.

_SURROGATE = re.compile("[\ud800-\udfff]")
_DTYPE = re.compile(f"[<>|][{NUMERIC_KINDS}][0-9]{{1,2}}")  # NumPy would parse a small language.
_THEMSELVES = {type(None), bool, int, float, str, bytes}
_WRAPPING = 8  # Levels that an answer may add around a sample.
_PAST_PYTHON = (
    "A batch is nested more deeply than Python can follow. Flatten it, and lower "
    f"{NESTING.setting} to find the sample."
)


class Encoded(NamedTuple):
    """A value, ready to be sent."""

    tree: bytes
    arrays: list[Array]

    @property
    def size(self) -> int:
        return len(self.tree) + sum(array.nbytes for array in self.arrays)


def encode(value: Any) -> Encoded:
    large: list[Array] = []
    try:
        return Encoded(msgspec.msgpack.encode(_flatten(value, large, 0)), large)
    except RecursionError:
        raise FeedlineError(_PAST_PYTHON) from None
    except msgspec.EncodeError as error:
        raise FeedlineError(
            f"A batch cannot be sent: {error}. "
            "Put so much data in an array, and not in bytes or str."
        ) from None


def decode(data: msgspec.Raw | bytes | memoryview, large: Sequence[Bytes]) -> Any:
    """Anything that `encode` cannot have made is a `ValueError`."""
    try:
        return _rebuild(msgspec.msgpack.decode(data), large, 0)
    except RecursionError:
        raise FeedlineError(_PAST_PYTHON) from None
    except (msgspec.DecodeError, TypeError, IndexError, OverflowError, SyntaxError) as error:
        raise ValueError(error) from None


def _deeper(depth: int) -> int:
    if depth >= _WRAPPING and depth >= _WRAPPING + NESTING.value:
        raise FeedlineError(f"A batch is nested {NESTING.refusal()}")
    return depth + 1


def _flatten(value: Any, large: list[Array], depth: int) -> Any:
    if value is None or type(value) in (bool, float):
        return value
    if type(value) is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if isinstance(value, np.ndarray):
        if value.nbytes < POOLED_BYTES:
            return ["array", value.dtype.str, value.shape, value.tobytes()]
        large.append(value)
        return ["large", value.dtype.str, value.shape, len(large) - 1]
    if isinstance(value, dict):
        depth = _deeper(depth)
        return ["dict", *[_flatten(item, large, depth) for pair in value.items() for item in pair]]
    if isinstance(value, np.generic):
        return ["scalar", value.dtype.str, value.tobytes()]
    if isinstance(value, (bytes, str)) and len(value) >= LONG_BYTES:
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        large.append(np.frombuffer(data, np.uint8))
        return ["long", isinstance(value, str), len(large) - 1]
    if isinstance(value, str):  # File names may hold lone surrogates.
        return value if value.isascii() else ["str", value.encode(errors="surrogatepass")]
    if isinstance(value, int):
        return _flatten(int(value), large, depth)
    if type(value) is list and _are_themselves(value):
        return ["same", value]
    if isinstance(value, (list, tuple)):
        depth = _deeper(depth)
        items = [_flatten(item, large, depth) for item in value]
        if fields := getattr(value, "_fields", None):
            name = type(value).__name__  # One such as "Pair[int]" could not be made again.
            return ["named", name if name.isidentifier() else "Row", fields, *items]
        return ["list" if isinstance(value, list) else "tuple", *items]
    return value


def _are_themselves(items: list[Any]) -> bool:
    """Whether a column can be sent with no Python for each item."""
    types = set(map(type, items))
    if types == {int}:
        return bool(min(items) >= -(2**63) and max(items) < 2**63)
    if types == {str}:
        if max(map(len, items)) >= LONG_BYTES:
            return False
        return (text := "".join(items)).isascii() or not _SURROGATE.search(text)
    if not types <= {bytes, float, bool, type(None)}:
        return False
    return bytes not in types or max(map(operator.length_hint, items)) < LONG_BYTES


def _rebuild(node: Any, large: Sequence[Bytes], depth: int) -> Any:
    if type(node) in _THEMSELVES:
        return node
    match node:
        case ["array", dtype, shape, data]:
            return np.frombuffer(data, _numeric(dtype)).reshape(shape).copy()
        case ["same", list() as items]:
            return items
        case ["large", dtype, shape, place]:
            return large[place].view(_numeric(dtype)).reshape(shape)
        case ["dict", *items]:
            flat = _rebuild_each(items, large, depth)
            return dict(zip(flat[::2], flat[1::2], strict=True))
        case ["named", name, fields, *items]:
            return _named_tuple(name, tuple(fields))(*_rebuild_each(items, large, depth))
        case ["scalar", dtype, data]:
            return np.frombuffer(data, _numeric(dtype))[0]
        case ["list", *items]:
            return _rebuild_each(items, large, depth)
        case ["tuple", *items]:
            return tuple(_rebuild_each(items, large, depth))
        case ["str", bytes() as data]:
            return data.decode(errors="surrogatepass")
        case ["long", is_text, place]:
            data = large[place].data
            return str(data, errors="surrogatepass") if is_text else bytes(data)
        case ["int", digits]:
            return int(digits, 16)
    raise ValueError("a value is of no known kind")


def _rebuild_each(nodes: list[Any], large: Sequence[Bytes], depth: int) -> list[Any]:
    depth = _deeper(depth)
    return [_rebuild(node, large, depth) for node in nodes]


@functools.lru_cache(maxsize=256)
def _numeric(code: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(code):
        raise ValueError(f"{code} is not a numeric type")
    return np.dtype(code)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in with the same fields: importing the user's class would be running code by name."""
    return collections.namedtuple(name, fields, rename=True)
