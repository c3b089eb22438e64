"""Lays documents end to end, and cuts rows from them."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import BatchError, FeedlineError, SampleError
from feedline.core.padding import IGNORED_LABEL
from feedline.core.values import as_array

_ADDED = ("segment_ids", "positions")
LABELS, _SIZES = "labels", "__sizes__"
_NEAR = 2  # A field may lack a token at each end, or be shifted by one.


TooLong = Literal["truncate", "split", "drop"]


@dataclass(frozen=True)
class Pack:
    """The options of `pack`."""

    pad: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    field: str
    length: int
    whole: bool = False
    too_long: TooLong | None = None
    lanes: int | None = None

    def check_fits(self, size: int) -> None:
        if self.whole and not self.too_long and size > self.length:
            raise SampleError(
                f"field {self.field!r} has {size} tokens, more than a row's {self.length}, and "
                "whole=True cuts no document. Pass too_long='truncate', 'split' or 'drop' to pack, "
                "or make the rows longer."
            )

    def shortened(self, size: Any) -> Any:
        """How much is packed of a document, or of each of several, that is longer than a row."""
        return {"truncate": self.length, "drop": 0}.get(self.too_long or "", size)

    def inspect(self, document: Any) -> tuple[dict[Any, Array], "Census"]:
        """The fields that could be packed, and a census, which is empty if there are no tokens."""
        alike, census = packable(document, self.field), Census()
        if size := len(alike[self.field]):
            only(alike, self.field, self.pad)
            for name, shape in {**dict(_sequences(document)), self.field: (size,)}.items():
                n = min(shape, key=lambda axis: abs(axis - size))  # Time may be last, as in (K, T).
                census[name] = FieldCount(1, abs(n - size) <= _NEAR, name in alike, n, n)
        return alike, census

    def __str__(self) -> str:
        options = ["whole", self.too_long] if self.whole else []
        return ", ".join(map(str, filter(None, [self.length, *options])))


# The stretch of a document that lies in one row: its packed fields, its start and its stop.
Piece = tuple[dict[Any, Array], int, int]


class FieldCount(NamedTuple):
    """In how many documents a field is a sequence, about as long as the tokens, and packable."""

    present: int
    near: int
    alike: int
    shortest: int
    longest: int

    @property
    def is_even(self) -> bool:
        return self.shortest == self.longest


class Census(dict[Any, FieldCount]):
    """What some documents hold beside their tokens."""

    def add(self, other: Mapping[Any, Sequence[int]]) -> None:
        for name, (present, near, alike, shortest, longest) in other.items():
            old = self.get(name) or FieldCount(0, 0, 0, shortest, longest)
            sums = (old.present + present, old.near + near, old.alike + alike)
            self[name] = FieldCount(*sums, min(old.shortest, shortest), max(old.longest, longest))

    def refuse_losses(self, field: str, packed: Sequence[Any]) -> None:
        """A field that is left out must not be one that runs beside the tokens."""
        for name, count in self.items():
            # A vector of one size is as long as a short document now and then.
            is_fixed = count.present > 1 and count.is_even and not self[field].is_even
            runs_beside = name == LABELS or (2 * count.near > count.present and not is_fixed)
            if runs_beside and name not in packed:
                raise FeedlineError(
                    f"Field {name!r} looks aligned with {field!r}, but pack would leave it out: of "
                    f"{self[field].present} documents so far, it has one number for each token in "
                    f"{count.alike}. Give it that in every document, on its first axis and "
                    "outside any nested dict, or drop it with map."
                )


def _sequences(fields: Mapping[Any, Any], path: str = "", depth: int = 0) -> Iterator[Any]:
    for name, value in fields.items():
        name = nested.inside(path, name) if path else name
        if isinstance(value, Mapping):
            yield from _sequences(value, str(name), nested.deeper(depth, path))
        elif (isinstance(value, list | tuple) or getattr(value, "ndim", None)) and len(value):
            yield name, _ends(value)


def _ends(value: Any) -> tuple[int, int]:
    """The lengths of its first axis and of its last."""
    if not isinstance(value, list | tuple):
        return len(value), value.shape[-1]
    is_nested = isinstance(value[0], list | tuple) or getattr(value[0], "ndim", None)
    return len(value), len(value[0] if is_nested else value)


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
    alike = alike if names is None else only(alike, field, names)
    if taken := [name for name in _ADDED if name in alike]:
        raise SampleError(f"pack adds {taken[0]}, which this sample has already. Rename that.")
    return alike


def only(alike: dict[Any, Array], field: str, names: Collection[Any]) -> dict[Any, Array]:
    """Some of what `packable` has found, which the document must have."""
    if odd := [name for name in names if name not in alike]:
        raise SampleError(
            f"field {odd[0]!r} is missing, or does not have the {len(alike[field])} items of "
            f"{field!r}, as it has in other samples. Fix it, or drop it with map."
        )
    return {name: alike[name] for name in names}


def packed_row(pieces: Sequence[Piece], pack: Pack, is_brief: bool = False) -> dict[Any, Any]:
    """If it `is_brief`, it has only its pieces' sizes, and `completed` adds the rest to its batch.

    Segments and positions would be four fifths of its bytes.
    """
    row: dict[Any, Any] = {}
    sizes, length = [stop - start for _, start, stop in pieces], pack.length
    used = sum(sizes)
    for name in pieces[0][0]:
        parts = [fields[name][start:stop] for fields, start, stop in pieces]
        try:
            joined = np.concatenate(parts)
        except ValueError:
            raise SampleError(
                f"field {name!r} has the shapes {[part.shape for part in parts]} in one row. Only "
                "the first axis may differ between documents."
            ) from None
        if name == LABELS and joined.dtype.kind in "bu":
            joined = joined.astype(np.int64)
        if name in pack.pad:
            _check_holds(joined.dtype, name, pack.pad[name])
        if used < length:
            filled = np.full((length, *joined.shape[1:]), _padding(name, pack.pad), joined.dtype)
            filled[:used], joined = joined, filled
        row[name] = joined
    row[_SIZES] = np.array([*sizes, length - used], np.int64).tobytes()
    return row if is_brief else _completed_row(row)


def completed(rows: Any, allocate: Allocate) -> Any:
    """A step's samples, with what the brief rows among them lack."""
    if not (isinstance(rows, list) and any(type(row) is dict and _SIZES in row for row in rows)):
        return rows
    if nested.are_alike_dicts(rows):
        columns: Any = nested.by_field(rows)
        sizes = [np.frombuffer(each, np.int64).tolist() for each in columns.pop(_SIZES)]
        if len(set(map(sum, sizes))) == 1:
            return columns | _segments(sizes, allocate)
    return [_completed_row(row) if type(row) is dict and _SIZES in row else row for row in rows]


def _completed_row(row: dict[Any, Any]) -> dict[Any, Any]:
    added = _segments([np.frombuffer(row[_SIZES], np.int64).tolist()], np.empty)
    own = {name: value for name, value in row.items() if name != _SIZES}
    return own | {name: array[0] for name, array in added.items()}


def _segments(rows: list[list[int]], allocate: Allocate) -> dict[str, Array]:
    """Each row's last size is that of its padding."""
    counting = np.arange(length := sum(rows[0]))
    added = {name: allocate((len(rows), length), np.int64) for name in _ADDED}
    for sizes, segments, positions in zip(rows, *added.values(), strict=True):
        start = 0
        for number, size in enumerate(sizes[:-1], 1):
            span = slice(start, start := start + size)
            segments[span], positions[span] = number, counting[:size]
        if sizes[-1]:
            segments[start:] = positions[start:] = 0
    return added


def as_filler(row: Any, pad: Mapping[str, Any]) -> Any:
    """A row that only fills a step: all of it is padding to whatever heeds segments or labels."""
    if not isinstance(row, Mapping):
        return row
    arrays = {name: _with_axis(row[name]) for name in (*_ADDED, LABELS, *pad) if name in row}
    blank = {n: np.full_like(a, _padding(n, pad)) for n, a in arrays.items() if a is not None}
    if torch := sys.modules.get("torch"):
        blank = {n: torch.from_numpy(a) if torch.is_tensor(row[n]) else a for n, a in blank.items()}
    return {**row, **blank}


def _padding(name: Any, pad: Mapping[str, Any]) -> Any:
    return pad.get(name, IGNORED_LABEL if name == LABELS else 0)


def _check_holds(dtype: np.dtype[Any], name: str, fill: Any) -> None:
    if dtype.kind in "biu" and not (np.isfinite(fill) and np.array(fill).astype(dtype) == fill):
        raise BatchError(
            f"pad gives {fill!r} for {name!r}, whose type {dtype} cannot hold that. Give the field "
            "another type with map, or another padding."
        )


def _with_axis(value: Any) -> Array | None:
    if isinstance(value, list) and not value:
        return np.empty(0, np.int64)
    try:
        array = as_array(value, "")
    except SampleError:
        return None
    return array if array is not None and array.ndim else None
