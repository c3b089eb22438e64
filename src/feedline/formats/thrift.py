"""Thrift's compact protocol, in which a Parquet file's footer is written.

pyarrow reads it too, but hides some annotations, and ends the process when it is asked about a
column that is encrypted or described wrongly.
"""

from typing import Any

Struct = dict[int, Any]  # By the numbers of its fields.

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_WIDTHS = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, 13: 16}  # The last is a UUID.


def decode(data: bytes) -> Struct:
    """Bad input is an IndexError, a KeyError or a RecursionError. Odd types stay bytes."""
    return _struct(data, 0)[0]


def _struct(data: bytes, at: int) -> tuple[Struct, int]:
    fields: Struct = {}
    number = 0
    while kind := data[at] & 15:
        step, at = data[at] >> 4, at + 1
        if step:
            number += step
        else:
            number, at = _value(data, at, _I16)
        fields[number], at = (kind == _TRUE, at) if kind <= _FALSE else _value(data, at, kind)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _STRUCT:
        return _struct(data, at)
    if kind in (_LIST, _SET):
        kinds, count, at = [data[at] & 15], data[at] >> 4, at + 1
        count, at = _varint(data, at) if count == 15 else (count, at)
    elif kind == _MAP:
        count, at = _varint(data, at)
        kinds, at = (list(divmod(data[at], 16)), at + 1) if count else ([], at)
    else:
        size, at = _varint(data, at) if kind == _BINARY else (_WIDTHS[kind], at)
        return data[at : at + size], at + size
    if count > len(data) - at:
        raise IndexError
    items = []
    for each in kinds * count:
        item, at = _value(data, at, each)
        items.append(item)
    return items, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) & 128 and shift < 64:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
