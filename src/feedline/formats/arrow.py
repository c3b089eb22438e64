"""Arrow's values as ones that can go in a batch. Importing this loads pyarrow.

A shuffled epoch takes a row here and a row there, and any call into Arrow costs more than the row.
So an array is turned once into a function of the row's number, over views of its memory.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.values import Rounded

Getter = Callable[[int], Any]

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DAY_MILLISECONDS = 86_400_000
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_WITH_OFFSETS = {pa.string(): "i", pa.binary(): "i", pa.large_string(): "q", pa.large_binary(): "q"}


class UnreadableTypeError(Exception):
    """Its arguments are what the column has, and perhaps another way on than to leave it out."""

    def refusal(self, path: str, column: str) -> FeedlineError:
        what, *also = self.args
        return FeedlineError(
            f"In {path}, the column {column!r} has {what}, which cannot go into a batch. "
            f"Leave it out with fields={''.join(also)}."
        )


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return kind in _BYTES or pa.types.is_fixed_size_binary(kind)


def getter(array: pa.Array) -> Getter:
    """Gives a new value for a row, or None for a null."""
    if pa.types.is_null(array.type):
        return lambda row: None
    if isinstance(array, pa.ExtensionArray):
        return _extension(array)
    value, is_valid = _value(array), _validity(array)
    return value if is_valid is None else lambda row: value(row) if is_valid(row) else None


def _value(array: pa.Array) -> Getter:
    kind = array.type
    if (numbers := _numbers(array)) is not None:
        # Python's own numbers batch fastest, but only as these types.
        return numbers.item if numbers.dtype in ("i8", "f8", "?") else numbers.__getitem__
    if pa.types.is_dictionary(kind):
        index, word = _value(array.indices), getter(array.dictionary)
        return lambda row: word(int(index(row)))
    if pa.types.is_struct(kind):
        parts = {field.name: getter(array.field(n)) for n, field in enumerate(kind)}
        return lambda row: {name: part(row) for name, part in parts.items()}
    if pa.types.is_map(kind):
        # As pairs, since the keys of a mapping must be the same in all of a batch's samples.
        span, key, item = _span(array), getter(array.values.field(0)), getter(array.values.field(1))
        return lambda row: [(key(n), item(n)) for n in range(*span(row))]
    if is_list(kind):
        return _list(array)
    if pa.types.is_decimal(kind):
        convert = _float if kind.scale > 0 else int
        return lambda row: convert(array[row].as_py())
    if pa.types.is_date(kind) or getattr(kind, "unit", None) in _NANOSECONDS:
        ticks = _view(array, f"i{kind.byte_width}").item
        if pa.types.is_date(kind):
            day = _DAY_MILLISECONDS if pa.types.is_date64(kind) else 1
            return lambda row: ticks(row) // day
        # One unit for all, since the files of a set often differ in theirs.
        tick = _NANOSECONDS[kind.unit]
        return lambda row: ticks(row) * tick
    if kind in _WITH_OFFSETS:
        return _text_or_bytes(array)
    if kind in _STRINGS or is_bytes(kind):
        return lambda row: array[row].as_py()
    raise UnreadableTypeError(f"the type {kind}")


def _text_or_bytes(array: pa.Array) -> Getter:
    """Unlike Arrow's own reading, this cannot be led out of the buffer by a damaged offset."""
    bounds = _view(array, _WITH_OFFSETS[array.type], 1).data if len(array) else memoryview(b"")
    data, is_text = memoryview(array.buffers()[2] or b""), array.type in _STRINGS

    def value(row: int) -> str | bytes:
        if not 0 <= (start := bounds[row]) <= (stop := bounds[row + 1]) <= len(data):
            raise IndexError("a value lies outside its column")
        return str(data[start:stop], "utf-8") if is_text else data[start:stop].tobytes()

    return value


def _float(exact: Decimal) -> float:
    number = float(exact)
    return number if Decimal(repr(number)) == exact else Rounded(exact)


def _list(array: pa.Array) -> Getter:
    span, item, numbers = _span(array), getter(array.values), _numbers(array.values)
    is_valid, empty, total = _validity(array.values), _empty(array.type), len(array.values)

    def value(row: int) -> Any:
        start, stop = span(row)
        if not 0 <= start <= stop <= total:
            raise IndexError("a list lies outside its column")
        if numbers is not None and (is_valid is None or np.all(is_valid(np.arange(start, stop)))):
            return numbers[start:stop].copy()
        items = [item(n) for n in range(start, stop)]
        if empty is not None and not items:
            return empty.copy()
        is_rectangular = items and all(
            isinstance(each, np.ndarray) and each.shape == items[0].shape for each in items
        )
        return np.array(items) if is_rectangular else items

    return value


def _extension(array: pa.Array) -> Getter:
    stored, kind = getter(array.storage), array.type
    if kind.extension_name != "arrow.fixed_shape_tensor":
        return stored
    shape, axes = kind.shape, kind.permutation or range(len(kind.shape))

    def tensor(row: int) -> Any:
        value = stored(row)
        return value.reshape(shape).transpose(axes) if isinstance(value, np.ndarray) else value

    return tensor


def _span(array: pa.Array) -> Callable[[int], tuple[int, int]]:
    """Where each row's items start and stop in `array.values`."""
    if pa.types.is_fixed_size_list(array.type):
        first, size = array.offset, array.type.list_size
        return lambda row: ((first + row) * size, (first + row + 1) * size)
    start = _view(array.offsets, f"i{array.offsets.type.byte_width}").item
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        count = _value(array.sizes)
        return lambda row: (start(row), start(row) + int(count(row)))
    return lambda row: (start(row), start(row + 1))


def _empty(kind: pa.DataType) -> Array | None:
    """What an empty list of this type is, if its innermost items are numbers."""
    shape = []
    while is_list(kind):
        shape.append(getattr(kind, "list_size", 0))
        kind = kind.value_type
    return None if (dtype := _dtype(kind)) is None else np.empty((0, *shape[1:]), dtype)


def _dtype(kind: pa.DataType) -> str | None:
    if pa.types.is_integer(kind):
        return f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.byte_width}"
    if pa.types.is_floating(kind):
        return f"f{kind.byte_width}"
    return "?" if pa.types.is_boolean(kind) else None


def _numbers(array: pa.Array) -> Array | None:
    return None if (dtype := _dtype(array.type)) is None else _view(array, dtype)


def _view(array: pa.Array, dtype: str, more: int = 0) -> Array:
    """The stored numbers, with anything in place of nulls. `to_numpy` would make floats of them."""
    data, stop = array.buffers()[1] or b"", array.offset + len(array) + more
    if dtype == "?":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[array.offset :].view(bool)
    return np.frombuffer(data, dtype, stop)[array.offset :]


def _validity(array: pa.Array) -> Callable[[Any], Any] | None:
    """Says whether a row, or each of an array of rows, is not null. None if all are not."""
    if not array.null_count or array.buffers()[0] is None:
        return None
    bits, first = np.frombuffer(array.buffers()[0], np.uint8), array.offset
    return lambda row: bits[(first + row) >> 3] >> ((first + row) & 7) & 1
