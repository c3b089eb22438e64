"""One image through its ops.

The work is pulled from the end. Each view is asked for a box, and asks its parent for only what
that box depends on. Windows and mirrors just change the question, so a crop, a resize, another crop
and a flip are one call of the kernel, and the source hears the smallest box that will do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core import limits
from feedline.core.errors import SampleError
from feedline.image import _kernel
from feedline.image.boxes import follow_boxes
from feedline.image.decode import Source, open_source, to_mode, turned
from feedline.image.geometry import (
    Box,
    BoxFormat,
    Mirrored,
    Pixels,
    Scaled,
    Size,
    View,
    Whole,
    Window,
)
from feedline.image.jpeg import Jpeg, SeekTable
from feedline.image.masks import follow_mask
from feedline.image.ops import Op, plan


class Options(NamedTuple):
    gray: bool = False
    exif: bool = False
    draft: bool = False
    seek_table: SeekTable | None = None  # Without it, a JPEG is scanned each time.
    box_format: BoxFormat | None = None


def render(
    value: object, ops: Sequence[Op], key: int, options: Options, out: Pixels | None = None
) -> Pixels:
    """Decode `value` and apply `ops`, into `out` or a new array. `key` decides all that is random.

    `value` is encoded bytes, a uint8 array or a Pillow image. A bad one raises SampleError.
    """
    return render_annotated(value, ops, key, options, out, masks={}, boxes={})[0]


def render_annotated(
    value: object,
    ops: Sequence[Op],
    key: int,
    options: Options,
    out: Pixels | None = None,
    *,
    masks: Mapping[Any, Any],
    boxes: Mapping[Any, Any],
) -> tuple[Pixels, dict[Any, Any]]:
    """Like `render`, and also the new value of each field of masks or boxes on the image."""
    stored, orientation = open_source(value, options.exif, options.seek_table)
    painter = _Painter(turned(stored, orientation), options.gray, options.draft)
    view = plan(ops, painter.source.size, key)
    box = Box(0, 0, *view.size)
    if out is None:
        out = painter.blank(box)
    elif out.shape != (shape := (*view.size, painter.channels)):
        raise ValueError(f"out has shape {out.shape}, but the ops give {shape}")
    painter.paint(view, box, False, out)
    moved = {}
    for kind, fields, follow, more in (
        ("mask", masks, follow_mask, ()),
        ("boxes", boxes, follow_boxes, (options.box_format,)),
    ):
        for field, annotation in fields.items():
            try:
                moved[field] = follow(annotation, stored.size, orientation, view, *more)
            except SampleError as error:
                raise SampleError(f"its {kind} in field {field!r}: {error}") from error.__cause__
    return out, moved


@dataclass(slots=True)
class _Painter:
    source: Source
    gray: bool
    draft: bool

    @property
    def channels(self) -> int:
        return 1 if self.gray else 3

    def blank(self, box: Box) -> Pixels:
        if (pixels := box.height * box.width) > limits.PIXELS.value:
            raise _too_large(
                (box.height, box.width), f"It would have {limits.PIXELS.refusal(pixels)}"
            )
        return np.empty((box.height, box.width, self.channels), np.uint8)

    def read(self, view: View, box: Box) -> Pixels:
        """The pixels of a box, without a copy where only crops lie between it and the source."""
        if isinstance(view, Whole):
            return to_mode(self.source.read(box), gray=self.gray)
        if isinstance(view, Window):
            moved = box.moved(view.top, view.left)
            if moved.within(view.parent.size) == moved:
                return self.read(view.parent, moved)
        return self.paint(view, box, False, self.blank(box))

    def paint(self, view: View, box: Box, flip: bool, out: Pixels) -> Pixels:
        """Write a box of the view into `out`, mirrored if `flip`."""
        match view:
            case Scaled():
                self._paint_scaled(view, box, flip, out)
            case Window():
                self._paint_window(view, box, flip, out)
            case Mirrored():
                self.paint(view.parent, box.mirrored(view.size[1]), not flip, out)
            case Whole() if flip:  # At the same size the kernel only mirrors, faster than NumPy.
                y, x = (box.height, box.height, 0, box.height), (box.width, box.width, 0, box.width)
                _kernel.resample(self.read(view, box), out, y, x, "bilinear", flip)
            case Whole():
                out[...] = self.read(view, box)
        return out

    def _paint_scaled(self, view: Scaled, box: Box, flip: bool, out: Pixels) -> None:
        if max(*view.size, *view.parent.size) > _kernel.MAX_SIDE:
            raise _too_large(max(view.size, view.parent.size, key=max), "Or leave it out.")
        y = (view.parent.size[0], view.size[0], box.top, box.height)
        x = (view.parent.size[1], view.size[1], box.left, box.width)
        if self.draft and isinstance(self.source, Jpeg) and (crop := _crop_of(view.parent)):
            pitch = self.source.pitch(min(crop.height // view.size[0], crop.width // view.size[1]))
            if pitch > 1:
                (top, down), (left, across) = divmod(crop.top, pitch), divmod(crop.left, pitch)
                axes = (*y, pitch, down), (*x, pitch, across)
                pixels = self.source.read(_reach(*axes, view).moved(top, left), pitch)
                pixels = to_mode(pixels, gray=self.gray)
                return _kernel.resample(pixels, out, *axes, view.interpolation, flip)
        pixels = self.read(view.parent, _reach(y, x, view))
        return _kernel.resample(pixels, out, y, x, view.interpolation, flip)

    def _paint_window(self, view: Window, box: Box, flip: bool, out: Pixels) -> None:
        wanted = box.moved(view.top, view.left)
        inside = wanted.within(view.parent.size)
        if inside != wanted:
            # Whole rows are copied much faster than single pixels are.
            out[0] = to_mode(np.array([[view.fill]], np.uint8), gray=self.gray)[0]
            out[1:] = out[0].copy()
        if inside:
            place = inside.moved(-wanted.top, -wanted.left)
            place = place.mirrored(box.width) if flip else place
            self.paint(view.parent, inside, flip, place.of(out))


def _reach(y: tuple[int, ...], x: tuple[int, ...], view: Scaled) -> Box:
    top, height = _kernel.reach(y, view.interpolation)
    left, width = _kernel.reach(x, view.interpolation)
    return Box(top, left, height, width)


def _crop_of(view: View) -> Box | None:
    """Where on the source a view lies, if only crops have made it."""
    if isinstance(view, Window) and (outer := _crop_of(view.parent)):
        box = Box(view.top, view.left, *view.size)
        return box.moved(outer.top, outer.left) if box.within(view.parent.size) == box else None
    return Box(0, 0, *view.size) if isinstance(view, Whole) else None


def _too_large(size: Size, more: str) -> SampleError:
    return SampleError(
        f"The ops would make the image {size[0]:,} high and {size[1]:,} wide, which is too large. "
        f"Resize it to a fixed (height, width). {more}"
    )
