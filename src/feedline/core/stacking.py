"""From a block of samples to one batch."""

import operator
import sys
from typing import Any

import numpy as np

from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.nested import (
    NUMERIC_KINDS,
    Columns,
    describe,
    each_row,
    subject,
    transpose,
)
from feedline.core.values import as_array, common_dtype, each_part, each_plain

_form = operator.attrgetter("shape", "dtype")


def stack(columns: Columns, allocate: Allocate, path: str = "", depth: int = 0) -> Any:
    """The batch for a block. Columns that are arrays already are not copied."""
    if type(columns) is np.ndarray:
        return columns
    if isinstance(columns, list):
        if set(map(type, columns)) in ({bytes}, {str}):  # Quick to tell, as files and texts are.
            return columns.copy()
        columns = transpose(columns, path)
    if isinstance(columns, dict | tuple):
        return each_part(stack, columns, allocate, path, depth)
    return _stack_values(columns, allocate, path, depth) if isinstance(columns, list) else columns


def _stack_values(values: list[Any], allocate: Allocate, path: str, depth: int) -> Any:
    types = set(map(type, values))
    if types == {float} or types == {bool} or (types == {int} and _fits_int64(values)):
        return np.array(values)
    if types <= {str, bytes}:
        return values.copy()
    if type(None) in types:
        return each_plain(values, allocate, path, depth)
    if len(types) == 1 and (batch := stack_alike(values, allocate)) is not None:
        return batch
    arrays = each_row(lambda value: as_array(value, path), values)
    numeric = [array for array in arrays if array is not None]
    if len(numeric) == len(values):
        return _stack_arrays(numeric, allocate, path)
    if numeric and types != {list}:
        row = next(i for i, array in enumerate(arrays) if (array is None) != (arrays[0] is None))
        raise SampleError(
            f"{subject(path)} is {describe(values[row])}, but in the batch's first sample it is "
            f"{describe(values[0])}. Give it one type with map, or pass collate= to batch.",
            row,
        )
    if numeric and all(array is not None or not v for array, v in zip(arrays, values, strict=True)):
        # Among lists of numbers, an empty list is one of another length.
        return _stack_arrays([np.empty(0) if a is None else a for a in arrays], allocate, path)
    return each_plain(values, allocate, path, depth)


def stack_alike(values: list[Any], allocate: Allocate) -> Array | None:
    """Arrays or tensors, if they all have one shape and one type, with no Python for each."""
    kind, first = type(values[0]), values[0]
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _stack_tensors(values, allocate)
    if not (kind is np.ndarray or issubclass(kind, np.generic)):
        return None
    if first.dtype.kind not in NUMERIC_KINDS or len(set(map(_form, values))) > 1:
        return None
    batch = allocate((len(values), *first.shape), first.dtype.newbyteorder("="))
    if first.ndim:
        np.concatenate(values, out=batch.reshape(len(values) * len(first), *first.shape[1:]))
    else:
        batch[:] = values
    return batch


def _stack_tensors(tensors: list[Any], allocate: Allocate) -> Array | None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        return None
    torch = sys.modules["torch"]
    try:
        first = tensors[0].numpy()
        batch = allocate((len(tensors), *first.shape), first.dtype)
        torch.stack(tensors, out=torch.from_numpy(batch))
    except (TypeError, RuntimeError):  # The slow way takes more kinds, and explains the rest.
        return None
    return batch


def _stack_arrays(arrays: list[Array], allocate: Allocate, path: str) -> Array:
    shape = arrays[0].shape
    batch = allocate((len(arrays), *shape), common_dtype(arrays, path))
    for row, array in enumerate(arrays):
        if array.shape != shape:
            raise SampleError(
                f"{subject(path)} has shape {array.shape}, but in the batch's first sample it has "
                f"{shape}. {_way_to_one_shape(array, path)}",
                row,
            )
        batch[row] = array
    return batch


def _way_to_one_shape(array: Array, path: str) -> str:
    if array.ndim > 2 or (array.ndim == 2 and array.dtype == np.uint8):
        return (
            "Make the shapes equal before batch (for images, with Resize and CenterCrop), or pass "
            "pad= or collate= to batch."
        )
    pad = f"pad={{{path!r}: 0}}" if path.isidentifier() else "pad="
    return f"Pass {pad} to batch or bucket to pad it, or collate=list for a list of samples."


def _fits_int64(numbers: list[int]) -> bool:
    return min(numbers) >= -(2**63) and max(numbers) < 2**63
