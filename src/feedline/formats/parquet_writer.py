"""Samples as a Parquet file that `fl.parquet` reads back. Importing this loads pyarrow."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.core import nested
from feedline.core.errors import FeedlineError

_GROUP_BYTES = 4_000_000  # A reader decodes a whole row group to get at one row.


def parquet_file(samples: list[Mapping[str, Any]]) -> pa.Buffer:
    """The same bytes for the same samples."""
    table = pa.table(_fields(samples, ""))
    rows = max(1, len(samples) * _GROUP_BYTES // max(1, table.nbytes))
    file = pa.BufferOutputStream()
    try:
        pq.write_table(table, file, row_group_size=rows, compression="zstd")
    except pa.ArrowException as error:
        raise FeedlineError(
            f"Parquet cannot hold these samples: {error}. Map them first."
        ) from None
    return file.getvalue()


def _fields(samples: list[Any], path: str) -> dict[str, pa.Array]:
    names = dict.fromkeys(itertools.chain.from_iterable(filter(None, samples)))
    if not names or not all(isinstance(name, str) for name in names):
        raise _refusal(path, f"has the keys {list(names)[:8]}, but needs at least one, all strings")
    return {
        name: _column(
            [s.get(name) if s else None for s in samples], nested.inside(path, name), not path
        )
        for name in names
    }


def _column(values: list[Any], path: str, is_outermost: bool = False) -> pa.Array:
    types = set(map(type, values))
    try:
        nulls = pa.array([value is None for value in values]) if type(None) in types else None
        if not (types := types - {type(None)}):
            return pa.nulls(len(values))
        if all(issubclass(each, Mapping) for each in types):
            fields = _fields(values, path)
            return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=nulls)
        if all(issubclass(each, list | tuple | np.ndarray) for each in types):
            return _sequences(values, path, nulls, is_outermost)
        if types >= {str, bytes}:  # Arrow would make bytes of all.
            raise TypeError("some values are text and some are bytes")
        return pa.array(values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        names = " and ".join(sorted(each.__name__ for each in types))
        raise _refusal(path, f"holds {names}, which Parquet cannot ({error!s:.200})") from None


def _sequences(values: list[Any], path: str, nulls: Any, is_outermost: bool) -> pa.Array:
    present = [value for value in values if value is not None]
    are_numbers = all(isinstance(v, np.ndarray) and v.dtype.kind in "biuf" for v in present)
    shapes = {value.shape for value in present} if are_numbers else set()
    if shapes == {()}:
        return pa.array([value if value is None else value[()] for value in values])
    if are_numbers and len({shape[1:] for shape in shapes}) == 1:
        flat, inner = np.concatenate(present), present[0].shape[1:]
        items = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False).reshape(-1))
        if inner and len(shapes) == 1 and flat.size and is_outermost and nulls is None:
            stored = pa.FixedSizeListArray.from_arrays(items, present[0].size)
            kind = pa.fixed_shape_tensor(items.type, present[0].shape)  # It is read in one piece.
            return pa.ExtensionArray.from_storage(kind, stored)
        for axis in range(flat.ndim - 1, 0, -1):
            items = _lists(np.full(np.prod(flat.shape[:axis]), flat.shape[axis]), items)
    else:
        items = _column(list(itertools.chain.from_iterable(present)), path)
    return _lists([0 if value is None else len(value) for value in values], items, nulls)


def _lists(lengths: Any, items: pa.Array, nulls: Any = None) -> pa.Array:
    bounds = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(bounds, items, mask=nulls)


def _refusal(path: str, finding: str) -> FeedlineError:
    return FeedlineError(
        f"Cannot save these samples: {nested.subject(path)} {finding}. Map it to numbers, text, "
        "bytes or arrays, or to lists or dicts of those, of one kind in all samples."
    )
