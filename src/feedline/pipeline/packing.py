"""Lays documents end to end, and cuts rows from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.values import as_array

_ADDED = ("segment_ids", "positions")


class Piece(NamedTuple):
    fields: dict[Any, Array]  # Those of a document that are packed.
    start: int
    stop: int


def packable(document: Any, field: str, names: Sequence[Any] | None = None) -> dict[Any, Array]:
    """A document's tokens and its other fields of that length: all, or those that are named."""
    value = nested.field_of(document, field)
    tokens = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else _with_axis(value)
    if tokens is None or not isinstance(document, Mapping):
        raise SampleError(
            f"field {field!r} holds {type(value).__name__}, which cannot be packed. Map each "
            "sample to a dict, with its tokens as an array or a list of numbers."
        )
    arrays = {name: tokens if name == field else _with_axis(v) for name, v in document.items()}
    alike = {name: a for name, a in arrays.items() if a is not None and len(a) == len(tokens)}
    if names is not None:
        if odd := [name for name in names if name not in alike]:
            raise SampleError(
                f"field {odd[0]!r} is missing, or does not have the {len(tokens)} items of "
                f"{field!r}, as it has in other samples. Mend it, or drop it with map."
            )
        alike = {name: alike[name] for name in names}
    if taken := [name for name in _ADDED if name in alike]:
        raise SampleError(f"pack adds {taken[0]}, which this sample has already. Rename that.")
    return alike


def packed_row(pieces: Sequence[Piece], length: int) -> dict[Any, Array]:
    sizes = [stop - start for _, start, stop in pieces]
    columns = {
        name: [fields[name][start:stop] for fields, start, stop in pieces]
        for name in pieces[0].fields
    }
    columns["segment_ids"] = [np.arange(1, len(sizes) + 1).repeat(sizes)]
    columns["positions"] = [np.arange(size) for size in sizes]
    row = {}
    for name, parts in columns.items():
        try:
            joined = np.concatenate(parts)
        except ValueError:
            raise SampleError(
                f"field {name!r} has the shapes {[part.shape for part in parts]} in one row. Only "
                "the first axis may differ between documents."
            ) from None
        row[name] = np.zeros((length, *joined.shape[1:]), joined.dtype)
        row[name][: len(joined)] = joined
    return row


def _with_axis(value: Any) -> Array | None:
    if isinstance(value, list) and not value:
        return np.empty(0, np.int64)
    try:
        array = as_array(value, "")
    except SampleError:
        return None
    return array if array is not None and array.ndim else None
