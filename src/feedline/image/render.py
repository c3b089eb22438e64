"""From an encoded image to its results: planned by the ops, then painted."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from feedline.core import timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import BatchError, SampleError
from feedline.image.boxes import follow_boxes
from feedline.image.compose import calls
from feedline.image.decode import Decoded, open_source, turned
from feedline.image.geometry import BoxFormat, Replaced, Size, View, Whole, enlarged, root_of
from feedline.image.jpeg import SeekTable
from feedline.image.masks import follow_mask
from feedline.image.ops import Op, applied, draws
from feedline.image.painter import Painter


class Options(NamedTuple):
    gray: bool = False
    exif: bool = False
    draft: bool = False
    seek_table: SeekTable | None = None  # Without it, a JPEG is scanned each time.
    box_format: BoxFormat | None = None
    alpha: bool = False


class Plan(NamedTuple):
    """What the ops make of an image, or of each of its frames, before that is painted."""

    frames: list[tuple[Painter, View]]
    is_clip: bool
    stored_size: Size
    orientation: int
    holds_pixels: bool  # Its size was known only once it was decoded.

    @property
    def view(self) -> View:
        return self.frames[0][1]

    def painted(self, allocate: Allocate) -> Array:
        if not self.is_clip:
            painter, view = self.frames[0]
            return painter.finish(view, allocate)
        stack = _Stack(len(self.frames), allocate)
        for painter, view in self.frames:
            painter.finish(view, stack)
        return stack.array

    def follow(
        self,
        masks: Mapping[Any, Any],
        boxes: Mapping[Any, Any],
        options: Options,
        allocate: Allocate = np.empty,
    ) -> dict[Any, Any]:
        """The new value of each field of masks or boxes on the image."""
        moved, place = {}, (self.stored_size, self.orientation, self.view)
        kinds: list[tuple[str, Mapping[Any, Any], Callable[[Any], Any]]] = [
            ("mask", masks, lambda value: follow_mask(value, *place, allocate)),
            ("boxes", boxes, lambda value: follow_boxes(value, *place, options.box_format)),
        ]
        for kind, fields, follow in kinds:
            for field, annotation in fields.items():
                start = perf_counter()
                try:
                    moved[field] = follow(annotation)
                except SampleError as error:
                    message = f"its {kind} in field {field!r}: {error}"
                    raise SampleError(message) from error.__cause__
                timing.add_part("decoding", f"{kind} {field!r}", perf_counter() - start)
        return moved


def render(
    value: object, ops: Sequence[Op], key: int, options: Options, out: Array | None = None
) -> Array:
    """Decode `value` and apply `ops`, into `out` or a new array. `key` decides all that is random.

    `value` is encoded bytes, a Pillow image or a uint8 array. The frames of an array (T, H, W, C)
    all get the same draw. A bad value raises SampleError.
    """
    return planned(value, ops, key, options).painted(np.empty if out is None else _into(out))


def planned(
    value: object, ops: Sequence[Op], key: int, options: Options, like: Plan | None = None
) -> Plan:
    """With `like`, the image shares that one's geometry, and its size may be a multiple."""
    if isinstance(value, np.ndarray) and value.ndim == 4 and len(value):
        plans = [planned(frame, ops, key, options, like) for frame in value]
        return plans[0]._replace(frames=[plan.frames[0] for plan in plans], is_clip=True)
    painter, stored_size, orientation = _open(value, options)
    source = painter.source
    if like and (times := _times(source.size, like, ops)) > 1:
        view = enlarged(like.view, times)
    else:
        view = applied(ops, Whole(source.size, painter.show), draws(key))
    is_decoded = isinstance(source, Decoded) and not isinstance(value, np.ndarray)
    return Plan([(painter, view)], False, stored_size, orientation, is_decoded)


def render_views(
    value: object,
    ops: Sequence[Op],
    views: Sequence[Sequence[Sequence[Op]]],
    key: int,
    options: Options,
    allocators: Sequence[Allocate],
) -> list[Array]:
    """A stack for each group of views. All start from one decode, and one result of `ops`."""
    if isinstance(value, np.ndarray) and value.ndim == 4 and len(value):
        stacks = [_Stack(len(value), allocate, axis=1) for allocate in allocators]
        for frame in value:
            render_views(frame, ops, views, key, options, stacks)
        return [stack.array for stack in stacks]
    painter, draw = _open(value, options)[0], draws(key)

    def show(view: View) -> Array:  # A function wants pixels before all the views are known.
        painter.keep([Whole(painter.source.size)])
        return painter.show(view)

    if ops:
        common = applied(ops, Whole(painter.source.size, painter.show), draw)
        if isinstance(common, Replaced) and common.is_final:
            raise BatchError(
                "A function before views= returned a tensor or floats, but views start from a "
                "picture. Put that function last in each view, or make it return a Pillow image."
            )
        painter = Painter(Decoded(painter.show(common)), painter.channels, False)
    whole = Whole(painter.source.size, show)
    groups = [[applied(each, whole, draw) for each in group] for group in views]
    painter.keep([view for group in groups for view in group])
    results = []
    for group, allocate in zip(groups, allocators, strict=True):
        stack = _Stack(len(group), allocate)
        for view in group:
            painter.finish(view, stack)
        results.append(stack.array)
    return results


class _Stack:
    """Hands out the rows of one array, whose other sides are those that are asked for first."""

    array: Array

    def __init__(self, count: int, allocate: Allocate, axis: int = 0) -> None:
        self._count, self._allocate, self._axis, self._given = count, allocate, axis, 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        axis = self._axis
        if not self._given:
            self.array = self._allocate((*shape[:axis], self._count, *shape[axis:]), dtype)
        row = self.array[:, self._given] if axis else self.array[self._given]
        if row.shape != shape or row.dtype != dtype:
            raise SampleError(
                f"The ops gave {row.dtype} {row.shape} and then {np.dtype(dtype)} {shape}, which "
                "cannot be stacked. End them at one size, or give such views names of their own."
            )
        self._given += 1
        return row


def _open(value: object, options: Options) -> tuple[Painter, Size, int]:
    stored, orientation = open_source(value, options.exif, options.seek_table, options.alpha)
    channels = 1 if options.gray else 3 + options.alpha
    return Painter(turned(stored, orientation), channels, options.draft), stored.size, orientation


def _into(out: Array) -> Allocate:
    def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
        if out.shape != shape or out.dtype != dtype:
            raise ValueError(f"out has shape {out.shape}, but the ops give {shape} of {dtype}")
        return out

    return allocate


def _times(size: Size, like: Plan, ops: Sequence[Op]) -> int:
    first = root_of(like.view).size
    times = size[0] // first[0]
    if size == first or (size == (times * first[0], times * first[1]) and not calls(ops)):
        return times
    raise SampleError(
        f"The image is {size[0]:,} high and {size[1]:,} wide, but the first field's is "
        f"{first[0]:,} by {first[1]:,}. To share its geometry it must have that size or, with no "
        "function among the ops, a whole multiple of it. Name the smallest first, or resize it."
    )
