"""What a Parquet schema says of its columns' values, beyond how they are stored.

Each annotation is honoured or refused. Importing this loads pyarrow.
"""

import contextlib
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.errors import SampleError
from feedline.core.nested import detached
from feedline.core.values import Rounded
from feedline.formats.arrow import UnreadableTypeError, is_bytes, is_list
from feedline.formats.decoders import decode_json
from feedline.formats.thrift import Struct

# The way to some values, by a struct's names, a pair's places and None for a list's items; and
# what they are.
Annotated = tuple[list[str | int | None], str]

_CHILDREN, _CONVERTED_TYPE, _LOGICAL_TYPE = 5, 6, 10  # Fields of Parquet's SchemaElement.
_CONVERTED = {4: "ENUM", 19: "JSON", 20: "BSON", 21: "INTERVAL"}
_LOGICAL = {4: "ENUM", 12: "JSON", 13: "BSON", 16: "VARIANT", 17: "GEOMETRY", 18: "GEOGRAPHY"}
_LEFT_TO_ARROW = (1, 2, 3, 5, 6, 7, 8, 10, 11, 14, 15)
_PLAIN_EXTENSIONS = (
    *("arrow.uuid", "arrow.fixed_shape_tensor", "arrow.json"),
    "ray.data.arrow_variable_shaped_tensor",  # A dict of `data` and `shape`.
    *(f"datasets.features.features.Array{axes}DExtensionType" for axes in range(2, 6)),
)
_STORED_AS = {"pandas.period": "ordinals", "pandas.interval": "left and right ends"}
_FLAT_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_SHAPE = re.compile(r"\[([0-9]{1,18}(, ?[0-9]{1,18})*)?\]")  # Which stands for their name.


def by_column(elements: Sequence[Struct]) -> list[list[Struct]]:
    """The schema's elements, which lie depth first after its root, for each column."""
    columns: list[list[Struct]] = []
    owed = 0
    for element in elements[1:]:
        if not owed:
            columns.append([])
            owed = 1
        columns[-1].append(element)
        owed += element.get(_CHILDREN, 0) - 1
    return columns


def annotated(field: pa.Field, elements: Sequence[Struct], is_named: bool) -> list[Annotated]:
    """What is to be converted in a column. One that `is_named` may give what is stored.

    A column of an Arrow file has no `elements`.
    """
    for group in (element for element in elements if element.get(_CHILDREN)):
        if name := _annotation(group):
            raise UnreadableTypeError(f"the type {name}")
    leaves = (_annotation(element) for element in elements if not element.get(_CHILDREN))
    found = []
    for steps, name, kind in _walk(field, [], leaves):
        if name in _CONVERSIONS or _SHAPE.fullmatch(name):
            found.append((steps, name))
            continue
        stored = "encoded bytes" if is_bytes(kind) else _STORED_AS.get(name)
        if not (stored and is_named):
            also = f", or name it there to get its {stored}" if stored else ""
            raise UnreadableTypeError(f"the type {name}", also)
    return found


def completed(row: dict[str, Any], annotated: dict[str, list[Annotated]]) -> dict[str, Any]:
    """A new row, with its annotated values converted."""
    values = dict(row)
    for column, annotations in annotated.items():
        values[column] = detached(values[column])
        try:
            for steps, name in annotations:
                values[column] = converted(values[column], steps, name)
        except SampleError as error:
            raise SampleError(f"in the column {column!r}, {error}") from None
    return values


def converted(value: Any, steps: Sequence[str | int | None], name: str) -> Any:
    """Changes `value` in place, where it is a list or a dict."""
    if value is None:
        return None
    if not steps:
        return _CONVERSIONS[name](value) if name in _CONVERSIONS else _shaped(value, name)
    step, *rest = steps
    if step is None:
        return [converted(item, rest, name) for item in value]
    if isinstance(value, tuple):
        return tuple(converted(v, rest, name) if n == step else v for n, v in enumerate(value))
    value[step] = converted(value[step], rest, name)
    return value


def class_names(schema: pa.Schema) -> dict[str, int]:
    """For each column with Hugging Face's ClassLabels in it, a checksum of their names."""

    def names(feature: Any) -> Iterator[Any]:
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            yield feature.get("names")
        elif isinstance(feature, dict | list):
            for inner in feature.values() if isinstance(feature, dict) else feature:
                yield from names(inner)

    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {column: list(names(feature)) for column, feature in features.items()}
        return {column: zlib.crc32(ascii(each).encode()) for column, each in found.items() if each}
    return {}


def _annotation(element: Struct) -> str | None:
    for number in element.get(_LOGICAL_TYPE, ()):
        return None if number in _LEFT_TO_ARROW else _LOGICAL.get(number, f"number {number}")
    return _CONVERTED.get(element.get(_CONVERTED_TYPE, -1))


def _walk(
    field: pa.Field, steps: list[str | int | None], leaves: Iterator[str | None]
) -> Iterator[tuple[list[str | int | None], str, pa.DataType]]:
    # Only an extension that some module has registered is a type of its own.
    kind, metadata = field.type, field.metadata or {}
    extension = metadata.get(b"ARROW:extension:name", b"").decode()
    details = metadata.get(b"ARROW:extension:metadata", b"")
    if isinstance(kind, pa.BaseExtensionType):
        extension = kind.extension_name
        details = kind.__arrow_ext_serialize__() if extension in _FLAT_TENSORS else b""
        kind = kind.storage_type
    if extension in _FLAT_TENSORS and _SHAPE.fullmatch(shape := details.decode("latin-1")):
        extension = shape
    if extension and extension not in _PLAIN_EXTENSIONS:
        yield steps, extension, kind
    if pa.types.is_struct(kind):
        inner = [(each, [each.name]) for each in kind]
    elif pa.types.is_map(kind):
        inner = [(kind.key_field, [None, 0]), (kind.item_field, [None, 1])]
    elif is_list(kind):
        inner = [(kind.value_field, [None])]
    else:
        inner, stated = [], "JSON" if extension == "arrow.json" else None
        if name := next(leaves, stated) or ("DECIMAL" if pa.types.is_decimal(kind) else None):
            yield steps, name, kind
    for each, more in inner:
        yield from _walk(each, steps + more, leaves)


def _text(value: str | bytes) -> str:
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise SampleError(
            f"the value {value[:20]!r} of an ENUM is not UTF-8. Write it as binary, or leave the "
            "column out with fields=."
        ) from None


def _shaped(value: Any, shape: str) -> Any:
    try:
        return np.reshape(value, json.loads(shape))
    except ValueError:
        raise SampleError(
            f"a tensor does not have its type's shape, {shape}. Write the file again."
        ) from None


def _interval(value: bytes) -> dict[str, int]:
    months, days, milliseconds = struct.unpack("<3I", value)
    return {"months": months, "days": days, "nanoseconds": milliseconds * 10**6}


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "ENUM": _text,
    "JSON": decode_json,
    "INTERVAL": _interval,
    "DECIMAL": lambda value: value.exact if isinstance(value, Rounded) else value,
    "arrow.bool8": bool,
}
