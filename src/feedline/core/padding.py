"""Stacks values of unequal shapes, by extending each with a fill value."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.values import as_array


def padded(columns: Columns, count: int, fills: Mapping[str, Any], allocate: Allocate) -> Columns:
    """Stack these fields, and put each one's `<field>_length` beside it. A dot leads inside."""
    for path, fill in fills.items():
        columns = _pad_field(columns, count, path, path, fill, allocate)
    return columns


def _pad_field(
    columns: Columns, count: int, rest: str, path: str, fill: Any, allocate: Allocate
) -> Columns:
    columns = nested.transpose(columns, "") if isinstance(columns, list) else columns
    fields = columns if isinstance(columns, dict) else {}
    if rest in fields and (name := f"{rest}_length") not in fields:
        batch, lengths = _stacked(nested.rows(fields[rest], count), path, fill, allocate)
        return {**fields, rest: batch, name: lengths}
    if rest in fields:
        raise SampleError(f"pad adds {path}_length, which the samples have already. Rename theirs.")
    outer, dot, inner = rest.partition(".")
    if dot and outer in fields:
        return {**fields, outer: _pad_field(fields[outer], count, inner, path, fill, allocate)}
    found = f"have the fields {sorted(map(str, fields))}" if fields else "are not dicts"
    raise SampleError(f"pad names the field {path!r}, but the samples {found}. Name one of a dict.")


def _stacked(
    values: list[Any], path: str, fill: Any, allocate: Allocate, depth: int = 0
) -> tuple[Array, Array]:
    arrays = nested.each_row(lambda value: _as_array(value, path, fill, depth), values)
    # An empty list says nothing of the type, nor of the axes inside it.
    telling = [a for a, v in zip(arrays, values, strict=True) if a.size or not isinstance(v, list)]
    axes = telling[0].ndim if telling else max(array.ndim for array in arrays)
    for row, array in enumerate(arrays):
        if array.ndim != axes and (array.size or not isinstance(values[row], list)):
            raise SampleError(
                f"field {path!r} has {array.ndim} axes, but in an earlier sample {axes}. Padding "
                "extends axes and adds none: give all samples as many.",
                row,
            )
    dtype = np.result_type(*{a.dtype for a in telling} or [type(fill)]).newbyteorder("=")
    with np.errstate(all="ignore"):
        if dtype.kind in "biu" and (
            abs(float(fill)) > 2**63 or np.array(fill).astype(dtype) != fill
        ):
            raise SampleError(
                f"field {path!r} is {dtype}, which cannot hold the pad value {fill!r}. Choose "
                "another, or widen the field with map."
            )
    shape = np.max([a.shape for a in arrays if a.ndim == axes], axis=0).tolist()
    batch = allocate((len(arrays), *shape), dtype)
    batch[...] = fill
    for row, array in enumerate(arrays):
        if array.size:
            batch[row][tuple(map(slice, array.shape))] = array
    return batch, np.array([len(array) for array in arrays], np.int64)


def _as_array(value: Any, path: str, fill: Any, depth: int) -> Array:
    array = as_array(value, path)
    if array is None and isinstance(value, list) and not isinstance(value[:1] and value[0], str):
        depth = nested.deeper(depth, path)
        return _stacked(value, path, fill, np.empty, depth)[0] if value else np.empty(0)
    if array is None or not array.ndim:
        raise SampleError(
            f"field {path!r} holds {type(value).__name__}, which has no axis to pad. Map it to an "
            "array or a list of numbers, or leave it out of pad."
        )
    return array
