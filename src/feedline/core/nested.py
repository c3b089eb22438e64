"""Samples, blocks of them, and batches.

A *sample* is mappings and tuples, nested freely. A block of samples is held as *columns*: dicts
and tuples whose leaves are arrays or lists, with one row for each sample. A plain list of samples
is thus columns too, so a stage works on whichever form is cheap for it.
"""

import copy
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError

T = TypeVar("T")
Columns: TypeAlias = "list[Any] | Array | dict[Any, Columns] | tuple[Columns, ...]"

NUMERIC_KINDS = "biufc"
_SIMPLE = {type(None), str, bytes, int, float, bool}
_NUMBERS = (int, float, complex, np.number, np.bool_)
_form = operator.attrgetter("shape", "dtype")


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


def stack(columns: Columns, allocate: Allocate, path: str = "") -> Any:
    """The batch for a block. Columns that are arrays already are not copied."""
    if isinstance(columns, list):
        columns = transpose(columns, path)
    if isinstance(columns, dict):
        return {
            _plain_key(name, path): stack(column, allocate, inside(path, name))
            for name, column in columns.items()
        }
    if isinstance(columns, tuple):
        return like_tuple(
            columns, (stack(part, allocate, inside(path, i)) for i, part in enumerate(columns))
        )
    return _stack_values(columns, allocate, path) if isinstance(columns, list) else columns


def plain(value: Any, allocate: Allocate | None, path: str = "") -> Any:
    """Copy a user's value into the types that can travel, so that it is the same from anywhere.

    Without `allocate` its arrays are only lent, as read-only views.
    """
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, Mapping):
        return {
            _plain_key(name, path): plain(item, allocate, inside(path, name))
            for name, item in value.items()
        }
    if isinstance(value, tuple | list):
        items = [plain(item, allocate, inside(path, i)) for i, item in enumerate(value)]
        return like_tuple(value, items) if isinstance(value, tuple) else items
    if isinstance(value, str):
        return "".join(value)  # A subclass's own __str__ may say something else.
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    array = as_array(value, path)
    if array is None:
        raise _refusal(type(value).__name__, path)
    if isinstance(value, _NUMBERS):
        return array[()]
    if allocate is None:
        result = array.astype(array.dtype.newbyteorder("="), copy=False).view()
        result.flags.writeable = False
        return result
    result = allocate(array.shape, array.dtype.newbyteorder("="))
    result[...] = array
    return result


def plain_columns(columns: Columns, allocate: Allocate | None, path: str = "") -> Columns:
    """A block that can travel, by field where it can. Arrays of a whole column are not copied."""
    if isinstance(columns, list) and _are_alike_dicts(columns):
        columns = transpose(columns, path)
    if isinstance(columns, dict):
        return {
            _plain_key(name, path): plain_columns(column, allocate, inside(path, name))
            for name, column in columns.items()
        }
    if isinstance(columns, tuple):
        parts = (plain_columns(part, allocate, inside(path, i)) for i, part in enumerate(columns))
        return like_tuple(columns, parts)
    return each_plain(columns, allocate, path) if isinstance(columns, list) else columns


def each_plain(values: list[Any], allocate: Allocate | None, path: str = "") -> list[Any]:
    if set(map(type, values)) <= _SIMPLE:
        return values.copy()
    return each_row(lambda value: plain(value, allocate, path), values)


def detached(sample: Any, lends: bool = False) -> Any:
    """Copy a sample's containers, arrays, tensors and pictures, keeping their types.

    A function that changes its sample in place would otherwise change the data that the sample
    came from, and later epochs would depend on which worker had read what. If it `lends`, arrays
    and tensors are left as they are. Pictures never are, since the copy is what reads their file.
    """
    if type(sample) in _SIMPLE:
        return sample
    if isinstance(sample, tuple):
        return like_tuple(sample, [detached(item, lends) for item in sample])
    if _is_instance(sample, "torch", "Tensor"):
        return sample if lends else sample.clone()
    if isinstance(sample, np.ndarray):
        return sample if lends else sample.copy()
    if isinstance(sample, bytearray) or _is_instance(sample, "PIL.Image", "Image"):
        return sample.copy()
    if isinstance(sample, dict | UserDict):
        result = copy.copy(sample)
        for name, value in sample.items():
            result[name] = detached(value, lends)
        return result
    if type(sample) is list:
        is_flat = set(map(type, sample)) <= {str, bytes, int, float}
        return sample.copy() if is_flat else [detached(item, lends) for item in sample]
    return sample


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
        f"there is no field {field!r}: the sample is {_describe(sample)}. Name one that it has."
    )


def _with_field(sample: Any, field: Any, value: Any) -> Columns:
    if isinstance(sample, tuple):
        return like_tuple(sample, (value if i == field else old for i, old in enumerate(sample)))
    return {**sample, field: value}


def transpose(samples: list[Any], path: str) -> Columns:
    """Split samples by one level of their structure, which must be the same in all."""
    first = samples[0]
    if _are_alike_dicts(samples):  # Nearly always, and quick to tell.
        return {name: [sample[name] for sample in samples] for name in first}
    if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:
        return tuple(map(list, zip(*samples, strict=True)))
    if not isinstance(first, Mapping | tuple) or any(sample is None for sample in samples):
        return samples
    expected = _structure(first)
    for row, sample in enumerate(samples):
        if _structure(sample) != expected:
            raise SampleError(
                f"{_subject(path)} is {_describe(sample)}, but in the batch's first sample it is "
                f"{_describe(first)}. Give all samples the same fields, or pass collate= to batch.",
                row,
            )
    if isinstance(first, Mapping):
        return {name: [sample[name] for sample in samples] for name in first}
    return like_tuple(first, ([sample[i] for sample in samples] for i in range(len(first))))


def _are_alike_dicts(samples: list[Any]) -> bool:
    """With the same keys in the same order, so that a split by field loses nothing."""
    return set(map(type, samples)) == {dict} and len(set(map(tuple, samples))) == 1


def _structure(value: Any) -> Any:
    if isinstance(value, Mapping):
        return set(value)
    return len(value) if isinstance(value, tuple) else None


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a mapping of {sorted(map(str, value))}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return f"of type {type(value).__name__}"


def _stack_values(values: list[Any], allocate: Allocate, path: str) -> Any:
    types = set(map(type, values))
    if types == {float} or types == {bool} or (types == {int} and _fits_int64(values)):
        return np.array(values)
    if types <= {str, bytes}:
        return values.copy()
    if type(None) in types:
        return each_plain(values, allocate, path)
    if len(types) == 1 and (batch := _stack_alike(values, allocate)) is not None:
        return batch
    arrays = each_row(lambda value: as_array(value, path), values)
    numeric = [array for array in arrays if array is not None]
    if len(numeric) == len(values):
        return _stack_arrays(numeric, allocate, path)
    if numeric and types != {list}:
        row = next(i for i, array in enumerate(arrays) if (array is None) != (arrays[0] is None))
        raise SampleError(
            f"{_subject(path)} is {_describe(values[row])}, but in the batch's first sample it is "
            f"{_describe(values[0])}. Give it one type with map, or pass collate= to batch.",
            row,
        )
    if numeric and all(array is not None or not v for array, v in zip(arrays, values, strict=True)):
        # Among lists of numbers, an empty list is one of another length.
        return _stack_arrays([np.empty(0) if a is None else a for a in arrays], allocate, path)
    return each_plain(values, allocate, path)


def _stack_alike(values: list[Any], allocate: Allocate) -> Array | None:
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
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes).newbyteorder("=")
    batch = allocate((len(arrays), *shape), dtype)
    for row, array in enumerate(arrays):
        if array.shape != shape:
            raise SampleError(
                f"{_subject(path)} has shape {array.shape}, but in the batch's first sample it has "
                f"{shape}. Make the shapes equal before batch (for images, with Resize and "
                "CenterCrop), or pass pad= or collate= to batch.",
                row,
            )
        is_rounded = dtype.kind == "f" and array.dtype.kind in "iu"
        if is_rounded and ((array > 2**53) | (array < -(2**53))).any():
            raise SampleError(
                f"{_subject(path)} holds a large integer among {sorted(map(str, dtypes))}, and no "
                "type holds both exactly. Give it one type with map.",
                row,
            )
        batch[row] = array
    return batch


def _fits_int64(numbers: list[int]) -> bool:
    return min(numbers) >= -(2**63) and max(numbers) < 2**63


def as_array(value: Any, path: str) -> Array | None:
    """View a number, an array, a tensor, a picture or a list of numbers as an array."""
    if isinstance(value, list):
        return _list_as_array(value)
    if _is_instance(value, "torch", "Tensor"):
        if value.device.type != "cpu":
            raise _refusal(f"a tensor on {value.device}", path)
        try:
            value = value.numpy(force=True)
        except (TypeError, RuntimeError):
            raise _refusal(f"a tensor of {value.dtype} in {value.layout} layout", path) from None
    elif not isinstance(value, (np.ndarray, *_NUMBERS)) and not _is_instance(
        value, "PIL.Image", "Image"
    ):
        return None
    if _is_instance(value, "numpy.ma", "MaskedArray"):
        raise _refusal("a masked array", path)
    try:
        array = np.asarray(value)
    except MemoryError:
        raise
    except Exception as error:  # Pillow reads a file only when it is asked for the pixels.
        raise SampleError(
            f"{_subject(path)} holds a picture that cannot be read ({error!r}). Check its file, "
            "and call load() before closing it."
        ) from error
    if array.dtype.kind not in NUMERIC_KINDS:
        kind = "an integer beyond 64 bits" if isinstance(value, int) else f"dtype {array.dtype}"
        raise _refusal(kind, path)
    return array


def _list_as_array(items: list[Any]) -> Array | None:
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, _NUMBERS):
        return None
    try:
        array = np.asarray(items)
    except (ValueError, TypeError):  # Ragged inside, or not numbers throughout.
        return None
    if array.dtype.kind == "f" and (abs(array) >= 2**53).any() and array.tolist() != items:
        return None  # Large integers, which NumPy has rounded.
    return array if array.dtype.kind in NUMERIC_KINDS else None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a library that is not imported unless the user has done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain_key(name: Any, path: str) -> str | int:
    if isinstance(name, str):
        return "".join(name)
    if isinstance(name, int | np.integer):
        return int(name)
    raise SampleError(f"{_subject(path)} has the key {name!r}. Name fields with str or int.")


def _refusal(kind: str, path: str) -> SampleError:
    return SampleError(
        f"{_subject(path)} holds {kind}, which cannot go into a batch. Convert it with map to a "
        "number, a numeric array, a CPU tensor, a Pillow image, str, bytes or None, or drop it."
    )


def inside(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def _subject(path: str) -> str:
    return f"field {path!r}" if path else "the value"
