"""Users' values as the few plain types that can travel, and so are the same from anywhere."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.nested import (
    NUMERIC_KINDS,
    SIMPLE,
    Columns,
    are_alike_dicts,
    by_field,
    deeper,
    each_row,
    inside,
    is_instance,
    like_tuple,
    subject,
)
from feedline.core.pictures import is_the_machines

_NUMBERS = (int, float, complex, np.number, np.bool_)


class Rounded(float):
    """In a record, the nearest float to a number that has more digits."""

    def __init__(self, exact: Decimal) -> None:
        self.exact = exact


def plain(value: Any, allocate: Allocate | None, path: str = "", depth: int = 0) -> Any:
    """A copy. Without `allocate` its arrays are only lent, as read-only views."""
    if type(value) in SIMPLE:
        return value
    if type(value) is np.ndarray and value.dtype.kind in NUMERIC_KINDS:  # The commonest by far.
        return _plain_array(value, allocate)
    if isinstance(value, Mapping | tuple | list):
        return each_part(plain, value, allocate, path, depth)
    if isinstance(value, str):
        return "".join(value)  # A subclass's own __str__ may say something else.
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    array = as_array(value, path)
    if array is None:
        raise _refusal(type(value).__name__, path)
    return array[()] if isinstance(value, _NUMBERS) else _plain_array(array, allocate)


def each_part(change: Callable[..., Any], whole: Any, allocate: Any, path: str, depth: int) -> Any:
    """A plain dict, tuple or list, of what `change` makes of each value in one."""
    depth = deeper(depth, path)
    if not isinstance(whole, (tuple, list)):
        return {
            plain_key(name, path): change(part, allocate, inside(path, name), depth)
            for name, part in whole.items()
        }
    parts = [change(part, allocate, inside(path, n), depth) for n, part in enumerate(whole)]
    return like_tuple(whole, parts) if isinstance(whole, tuple) else parts


def _plain_array(array: Array, allocate: Allocate | None) -> Array:
    if allocate is None:
        return _lent(array.astype(array.dtype.newbyteorder("="), copy=False))
    result = allocate(array.shape, array.dtype.newbyteorder("="))
    result[...] = array
    return result


def _lent(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def plain_columns(
    columns: Columns, allocate: Allocate | None, path: str = "", depth: int = 0
) -> Columns:
    """A block that can travel, by field where it can. Arrays of a whole column are not copied."""
    if isinstance(columns, list) and are_alike_dicts(columns):
        columns = by_field(columns)
    if isinstance(columns, dict | tuple):
        return each_part(plain_columns, columns, allocate, path, depth)  # type: ignore[no-any-return]
    return each_plain(columns, allocate, path, depth) if isinstance(columns, list) else columns


def each_plain(values: list[Any], allocate: Allocate | None, path: str, depth: int) -> list[Any]:
    if set(map(type, values)) <= SIMPLE:
        return values.copy()
    if allocate is None and set(map(type, values)) == {np.ndarray}:
        kinds = {value.dtype for value in values}
        if all(kind.kind in NUMERIC_KINDS and kind.isnative for kind in kinds):
            return list(map(_lent, values))
    return each_row(lambda value: plain(value, allocate, path, depth), values)


def as_array(value: Any, path: str) -> Array | None:
    """View a number, an array, a tensor, a picture or a list of numbers as an array."""
    if isinstance(value, list):
        return _list_as_array(value, path)
    if is_instance(value, "torch", "Tensor"):
        if value.device.type != "cpu":
            raise _refusal(f"a tensor on {value.device}", path)
        try:
            value = value.numpy(force=True)
        except (TypeError, RuntimeError):
            raise _refusal(f"a tensor of {value.dtype} in {value.layout} layout", path) from None
    elif not isinstance(value, (np.ndarray, *_NUMBERS)) and not is_instance(
        value, "PIL.Image", "Image"
    ):
        return None
    if is_instance(value, "numpy.ma", "MaskedArray"):
        raise _refusal("a masked array", path)
    try:
        array = np.asarray(value)
    except Exception as error:
        if is_the_machines(error):
            raise
        raise SampleError(
            f"{subject(path)} holds a picture that cannot be read ({error!r}). Check its file, "
            "and call load() before closing it."
        ) from error
    if array.dtype.kind not in NUMERIC_KINDS:
        kind = "an integer beyond 64 bits" if isinstance(value, int) else f"dtype {array.dtype}"
        raise _refusal(kind, path)
    return array


def _list_as_array(items: list[Any], path: str) -> Array | None:
    first: Any = items
    depth = 0
    while isinstance(first, list) and first:
        first, depth = first[0], deeper(depth, path)
    if not isinstance(first, _NUMBERS):
        return None
    try:
        array = np.asarray(items)
    except (ValueError, TypeError):  # Ragged inside, or not numbers throughout.
        return None
    if array.dtype.kind == "f" and (abs(array) >= 2**53).any():
        # NumPy makes floats of integers that no signed type holds, as hashes are.
        if array.min() >= 0 and all(isinstance(n, Integral) for n in np.array(items, object).flat):
            return np.array(items, np.uint64)
        if array.tolist() != items:
            return None
    return array if array.dtype.kind in NUMERIC_KINDS else None


def common_dtype(arrays: Sequence[Array], path: str) -> np.dtype[Any]:
    """One that holds the numbers of all these rows as they are."""
    dtypes = {array.dtype for array in arrays}
    dtype: np.dtype[Any] = np.result_type(*dtypes).newbyteorder("=")
    if len(dtypes) == 1 or dtype.kind not in "fc":
        return dtype
    whole = [(row, a) for row, a in enumerate(arrays) if a.dtype.kind in "iu" and a.size]
    if all(each.kind in "biu" for each in dtypes):  # uint64 beside a signed type.
        if all(array.min() >= 0 for _, array in whole):
            return np.dtype(np.uint64)
        if all(int(array.max()) < 2**63 for _, array in whole):
            return np.dtype(np.int64)
    for row, array in whole:
        if max(int(array.max()), -int(array.min())) > 2**53:
            raise SampleError(
                f"{subject(path)} holds a large integer among {sorted(map(str, dtypes))}, and no "
                "type holds both exactly. Give it one type with map.",
                row,
            )
    return dtype


def plain_key(name: Any, path: str) -> str | int:
    if isinstance(name, str):
        return "".join(name)
    if isinstance(name, int | np.integer):
        return int(name)
    raise SampleError(f"{subject(path)} has the key {name!r}. Name fields with str or int.")


def _refusal(kind: str, path: str) -> SampleError:
    return SampleError(
        f"{subject(path)} holds {kind}, which cannot go into a batch. Convert it with map to a "
        "number, a numeric array, a CPU tensor, a Pillow image, str, bytes or None, or drop it."
    )
