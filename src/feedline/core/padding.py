"""Stacks values of unequal shapes, by extending each with a fill value."""

import functools
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import BatchError, SampleError, UsageError, one_of, whole_number
from feedline.core.nested import Columns
from feedline.core.values import as_array, common_dtype

VALID = "__valid__"  # The field that tells samples from rows that only fill a batch.
IGNORED_LABEL = -100  # Losses pass over it.

Axes = int | Mapping[str, int] | None  # Which axis has the length: of every field, or of some.
Side = Literal["left", "right"]

_MAX_CHANNELS, _MIN_SOUND = 8, 1000
_WIDTHS = range(1024, 8192, 128)


class Alignment(NamedTuple):
    """How padded fields lie on the axis that has their length."""

    left: tuple[str, ...] = ()  # The fields whose padding comes first.
    multiple: int = 1
    masked: tuple[str, ...] = ()  # The fields that get a `<field>_mask`.

    @classmethod
    def of(cls, fields: list[str], side: Any, multiple: Any, mask: Any) -> "Alignment":
        """From the arguments of `batch` or `bucket`, whose `pad` has these fields."""
        sides = side if isinstance(side, Mapping) else dict.fromkeys(fields, side)
        for each in side.values() if isinstance(side, Mapping) else [side]:
            one_of("pad_side", each, ("left", "right"))
        if not isinstance(mask, bool | str | list | tuple):
            raise UsageError(f"pad_mask={mask!r} is not allowed. Pass True, or fields of pad.")
        masked = (
            fields * mask if isinstance(mask, bool) else [mask] if isinstance(mask, str) else mask
        )
        multiple = whole_number("pad_multiple", multiple, 1)
        if not fields and (side != "right" or multiple > 1 or mask):
            raise UsageError(
                "pad_side, pad_multiple and pad_mask apply to the fields of pad. Pass that too, "
                "as in pad={'tokens': 0}."
            )
        for option, names in ("pad_side", sides), ("pad_mask", masked):
            if unknown := [name for name in names if name not in fields]:
                raise UsageError(f"{option} names {unknown}, which pad does not. Add them to pad.")
        if len({sides.get(name, "right") for name in ("tokens", "labels") if name in fields}) > 1:
            raise UsageError(
                "pad_side would separate the labels from their tokens. Give both one side."
            )
        return cls(tuple(name for name in sides if sides[name] == "left"), multiple, tuple(masked))


def padded(
    columns: Columns,
    count: int,
    fills: Mapping[str, Any],
    axes: Axes,
    alignment: Alignment,
    allocate: Allocate,
) -> Columns:
    """Stack these fields, and put each one's `<field>_length` beside it. A dot leads inside."""

    def pad_field(columns: Columns, rest: str, path: str) -> Columns:
        columns = nested.transpose(columns, "") if isinstance(columns, list) else columns
        fields = columns if isinstance(columns, dict) else {}
        if rest in fields:
            for added in ["length"] + ["mask"] * (path in alignment.masked):
                if f"{rest}_{added}" in fields:
                    raise SampleError(
                        f"pad adds {path}_{added}, which the samples have already. Rename theirs."
                    )
            values = nested.rows(fields[rest], count)
            axis = axis_of(values, path, axes)
            is_moved = path in alignment.left or alignment.multiple > 1
            batch, arrays = _stacked(values, path, fills[path], np.empty if is_moved else allocate)
            lengths = [length_of(a, axis, path) for a in arrays] if axis else [*map(len, arrays)]
            result = {**fields, rest: batch, f"{rest}_length": np.array(lengths, np.int64)}
            if is_moved or path in alignment.masked:
                mask = np.zeros(batch.shape[: 2 + axis % (batch.ndim - 1)], bool)
                _mark(mask, values)
                if is_moved:
                    layout = (alignment.multiple, path in alignment.left)
                    result[rest], mask = _moved(batch, mask, fills[path], *layout, allocate)
                if path in alignment.masked:
                    result[f"{rest}_mask"] = mask
            return result
        outer, dot, inner = rest.partition(".")
        if dot and outer in fields:
            return {**fields, outer: pad_field(fields[outer], inner, path)}
        found = f"have the fields {sorted(map(str, fields))}" if fields else "are not dicts"
        raise SampleError(
            f"pad names the field {path!r}, but the samples {found}. Name a field of a dict."
        )

    for path in fills:
        columns = pad_field(columns, path, path)
    return columns


def _mark(mask: Array, value: Any) -> None:
    """Where a value lies. Each list within a list has a length of its own."""
    if isinstance(value, list) and mask.ndim > 1:
        for row, item in zip(mask, value, strict=False):
            _mark(row, item)
    else:
        shape = np.shape(value) if mask.ndim > 1 else (len(value),)
        mask[tuple(map(slice, shape[: mask.ndim]))] = True


def _moved(
    batch: Array, mask: Array, fill: Any, multiple: int, is_left: bool, allocate: Allocate
) -> tuple[Array, Array]:
    *outer, length = mask.shape
    new = np.zeros((*outer, length + -length % multiple), bool)
    (new[..., ::-1] if is_left else new)[..., :length] = mask
    result = allocate(new.shape + batch.shape[mask.ndim :], batch.dtype)
    result[...] = fill
    result[new] = batch[mask]
    return result, new


def given_axis(axes: Axes, path: str) -> int | None:
    return axes.get(path) if isinstance(axes, Mapping) else axes


def axis_of(values: list[Any], path: str, axes: Axes) -> int:
    """The axis that has a field's length. Shapes that cast doubt on the first are refused.

    They cannot settle it, since the axes that vary in one batch may be equal in the next.
    """
    if (axis := given_axis(axes, path)) is not None:
        return axis
    if values and getattr(values[0], "ndim", 0) < 2:  # As tokens have, and quick to tell.
        return 0
    if {getattr(value, "ndim", 0) for value in values} <= {2, 3} and _ends_in_time(values):
        raise BatchError(
            f"field {path!r} has the shape {tuple(values[0].shape)}, and it is not clear which "
            "axis has its length. Pass length_axis=-1 to batch or bucket if time is last, as in "
            "sound of shape (channels, T), or length_axis=0 if it is first."
        )
    return 0


def _ends_in_time(arrays: list[Any]) -> bool:
    shapes = set(map(tuple, map(attrgetter("shape"), arrays)))
    heads, lasts = {shape[:-1] for shape in shapes}, {shape[-1] for shape in shapes}
    if all(len(s) == 2 and s[0] <= _MAX_CHANNELS and s[1] >= _MIN_SOUND for s in shapes):
        # A few tokens' embeddings have that shape too, but only some widths.
        return len(lasts) > 1 or (len(heads) == 1 and min(lasts) not in _WIDTHS)
    if not (len(heads) == 1 < len(lasts) and (len(head := min(heads)) == 1 or head[0] <= 2)):
        return False
    # Waves and spectrograms, but not a picture's colours or a mask.
    return any(kind in str(arrays[0].dtype) for kind in ("float", "complex", "int16"))


def length_of(value: Any, axis: int, path: str) -> int:
    """A value with one axis has its length there, whichever axis was named."""
    if not axis or len(shape := np.shape(value)) < 2:
        return len(value)
    if not -len(shape) <= axis < len(shape):
        raise BatchError(
            f"field {path!r} has the shape {tuple(shape)}, and so no axis {axis}. Fix length_axis."
        )
    return int(shape[axis])


def _stacked(
    values: list[Any], path: str, fill: Any, allocate: Allocate, depth: int = 0
) -> tuple[Array, list[Array]]:
    if set(map(type, values)) == {np.ndarray} and _differ_only_in_length(values):
        _check_fill(fill, dtype := values[0].dtype, path)
        batch = allocate((len(values), max(map(len, values)), *values[0].shape[1:]), dtype)
        batch[...] = fill
        for row, array in enumerate(values):
            batch[row, : len(array)] = array
        return batch, values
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
    typed = [a if a.size or not telling else telling[0] for a in arrays]
    dtype = common_dtype(typed, path) if telling else np.result_type(type(fill))
    _check_fill(fill, dtype, path)
    shape = np.max([a.shape for a in arrays if a.ndim == axes], axis=0).tolist()
    batch = allocate((len(arrays), *shape), dtype)
    batch[...] = fill
    for row, array in enumerate(arrays):
        if array.size:
            batch[row][tuple(map(slice, array.shape))] = array
    return batch, arrays


def _differ_only_in_length(arrays: list[Array]) -> bool:
    """As tokens and boxes do, which can be padded with little Python for each."""
    distinct = set(map(attrgetter("dtype", "shape"), arrays))
    forms = {(dtype, len(shape), shape[1:]) for dtype, shape in distinct}
    dtype, axes, _ = forms.pop()
    return not forms and axes > 0 and dtype.kind in nested.NUMERIC_KINDS and dtype.isnative


@functools.lru_cache(maxsize=256, typed=True)
def _check_fill(fill: Any, dtype: Any, path: str) -> None:
    with np.errstate(all="ignore"):
        if dtype.kind in "biu" and (
            abs(float(fill)) > 2**63 or np.array(fill).astype(dtype) != fill
        ):
            raise SampleError(
                f"field {path!r} is {dtype}, which cannot hold the pad value {fill!r}. Choose "
                "another, or widen the field with map."
            )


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
