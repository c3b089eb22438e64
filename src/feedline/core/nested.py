"""Samples, blocks of them, and batches.

A *sample* is mappings and tuples, nested freely. A block of samples is held as *columns*: dicts
and tuples whose leaves are arrays or lists, with one row for each sample. A plain list of samples
is thus columns too, so a stage works on whichever form is cheap for it.
"""

import array
import copy
import dataclasses
import sys
from collections import UserDict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from feedline.core import pictures
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.limits import NESTING

T = TypeVar("T")
Columns: TypeAlias = "list[Any] | Array | dict[Any, Columns] | tuple[Columns, ...]"

NUMERIC_KINDS = "biufc"
SIMPLE = {type(None), str, bytes, int, float, bool}
_SHALLOW = 4  # Levels that are always allowed, so that usual samples cost no look at the setting.


def rows(columns: Columns, count: int, *, own: bool = False) -> list[Any]:
    """The samples in a block. With `own`, none of them keeps the whole block in memory."""
    if isinstance(columns, dict):
        fields = {name: rows(column, count, own=own) for name, column in columns.items()}
        samples: list[dict[Any, Any]] = [{} for _ in range(count)]
        for name, values in fields.items():
            for sample, value in zip(samples, values, strict=True):
                sample[name] = value
        return samples
    if isinstance(columns, tuple):
        parts = [rows(column, count, own=own) for column in columns]
        return [like_tuple(columns, (values[row] for values in parts)) for row in range(count)]
    if own and isinstance(columns, np.ndarray) and columns.ndim > 1 and count > 1:
        return [row.copy() for row in columns]
    return list(columns)


def sliced(columns: Columns, span: slice) -> Columns:
    if isinstance(columns, dict):
        return {name: sliced(column, span) for name, column in columns.items()}
    if isinstance(columns, tuple):
        return like_tuple(columns, (sliced(column, span) for column in columns))
    return columns[span]


def copied(columns: Columns, span: slice, allocate: Allocate) -> Columns:
    """Like `sliced`, but a column's array is not kept in memory by a part of it."""
    if isinstance(columns, dict):
        return {name: copied(column, span, allocate) for name, column in columns.items()}
    if isinstance(columns, tuple):
        return like_tuple(columns, (copied(column, span, allocate) for column in columns))
    if isinstance(part := columns[span], list):
        return part
    result = allocate(part.shape, part.dtype)
    result[...] = part
    return result


def rough_size(value: Any) -> int:
    """The bytes in a plain value, if each list's first item is like the others."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict | tuple):
        return sum(map(rough_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, list):
        return len(value) and len(value) * rough_size(value[0])
    return len(value) if isinstance(value, str | bytes) else 8


def map_field(columns: Columns, field: Any, change: Callable[[Any], Any]) -> Columns:
    """Replace one field's column by `change(column)`. A tuple's fields are its positions."""
    if not isinstance(columns, list):
        return _with_field(columns, field, change(field_of(columns, field)))
    values = each_row(lambda sample: field_of(sample, field), columns)
    first = _structure(columns[0])
    if all(_structure(sample) == first for sample in columns):
        return _with_field(transpose(columns, ""), field, change(values))
    return [_with_field(s, field, new) for s, new in zip(columns, change(values), strict=True)]


def each_row(function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """Like `map`, but a `SampleError` learns which row raised it."""
    results: list[T] = []
    try:
        for arguments in zip(*columns, strict=True):
            results.append(function(*arguments))
    except SampleError as error:
        error.row = len(results)
        raise
    return results


def detached(
    sample: Any, lends: bool = False, own: Container[int] | None = None, depth: int = 0
) -> Any:
    """Copy a sample's containers, arrays, tensors and pictures, keeping their types.

    A function that changes its sample in place would otherwise change the data that the sample
    came from, and later epochs would depend on which worker had read what. If it `lends`, arrays
    and tensors are left as they are. Pictures are not, since the copy is what reads their file.
    With `own`, the values with those ids need no copy, nor does a picture that was just opened.
    """
    if type(sample) in SIMPLE:
        return sample
    if type(sample) is np.ndarray and own and id(sample) in own:  # Common, and quick to tell.
        return sample
    if (is_dict := type(sample) is dict) or isinstance(sample, dict | UserDict):
        result, depth = sample.copy() if is_dict else copy.copy(sample), deeper(depth)
        for name, value in sample.items():
            if type(value) not in SIMPLE:
                result[name] = detached(value, lends, own, depth)
        return result
    if isinstance(sample, tuple):
        depth = deeper(depth)
        return like_tuple(sample, [detached(item, lends, own, depth) for item in sample])
    if type(sample) is list:
        depth = deeper(depth)
        is_flat = set(map(type, sample)) <= {str, bytes, int, float}
        return sample.copy() if is_flat else [detached(item, lends, own, depth) for item in sample]
    if isinstance(sample, SimpleNamespace) or dataclasses.is_dataclass(type(sample)):
        result, names = copy.copy(sample), getattr(sample, "__slots__", None) or vars(sample)
        for name in names:
            value = detached(getattr(sample, name), lends, own, deeper(depth))
            object.__setattr__(result, name, value)
        return result
    return sample if own and id(sample) in own else _detached_value(sample, lends, own is not None)


def _detached_value(value: Any, lends: bool, is_result: bool) -> Any:
    if isinstance(value, np.ndarray):
        return value if lends else value.copy("K" if is_result else "C")
    if is_instance(value, "torch", "Tensor"):
        return value if lends else value.clone()
    if isinstance(value, bytearray | array.array | deque):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return memoryview(np.array(value).data)
    if not is_instance(value, "PIL.Image", "Image"):
        return value
    if is_result and getattr(value, "tile", None) and not getattr(value, "is_animated", False):
        return value
    return pictures.copied(value)


def deeper(depth: int, path: str = "") -> int:
    """Enter a container that lies within `depth` others. This is what ends a cycle, too."""
    if depth >= _SHALLOW and depth >= NESTING.value:
        raise SampleError(
            f"{subject(path.partition('.')[0])} contains itself, or is nested {NESTING.refusal()}"
        )
    return depth + 1


def like_tuple(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    make = getattr(model, "_make", tuple)  # A named tuple keeps its names.
    result: tuple[Any, ...] = make(items)
    return result


def field_of(sample: Any, field: Any) -> Any:
    if isinstance(sample, Mapping) and field in sample:
        return sample[field]
    if isinstance(sample, tuple) and field in range(len(sample)):
        return sample[field]
    raise SampleError(
        f"there is no field {field!r}: the sample is {describe(sample)}. Name one that it has.",
        lacks=field,
    )


def _with_field(sample: Any, field: Any, value: Any) -> Columns:
    if isinstance(sample, tuple):
        return like_tuple(sample, (value if i == field else old for i, old in enumerate(sample)))
    return {**sample, field: value}


def transpose(samples: list[Any], path: str) -> Columns:
    """Split samples by one level of their structure, which must be the same in all."""
    first = samples[0]
    if are_alike_dicts(samples):  # Nearly always, and quick to tell.
        return by_field(samples)
    if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:
        return tuple(map(list, zip(*samples, strict=True)))
    if not isinstance(first, Mapping | tuple) or any(sample is None for sample in samples):
        return samples
    expected = _structure(first)
    for row, sample in enumerate(samples):
        if _structure(sample) != expected:
            raise SampleError(
                f"{subject(path)} is {describe(sample)}, but in the batch's first sample it is "
                f"{describe(first)}. Give all samples the same fields, or pass collate= to batch.",
                row,
            )
    if isinstance(first, Mapping):
        return by_field(samples)
    return like_tuple(first, ([sample[i] for sample in samples] for i in range(len(first))))


def by_field(samples: list[Any]) -> dict[Any, Columns]:
    """Of mappings that are known to have the same keys."""
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def are_alike_dicts(samples: list[Any]) -> bool:
    """With the same keys in the same order, so that a split by field loses nothing."""
    return set(map(type, samples)) == {dict} and len(set(map(tuple, samples))) == 1


def _structure(value: Any) -> Any:
    if isinstance(value, Mapping):
        return set(value)
    return len(value) if isinstance(value, tuple) else None


def describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a mapping of {sorted(map(str, value))}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return f"of type {type(value).__name__}"


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a library that is not imported unless the user has done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def inside(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def subject(path: str) -> str:
    return f"field {path!r}" if path else "the value"
