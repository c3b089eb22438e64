"""The pixels of a view.

The work is pulled from the end. Each view is asked for a box, and asks its parent for only what
that box depends on. Windows and mirrors just change the question, so a crop, a resize, another crop
and a flip are one call of the kernel, and the source hears the smallest box that will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import add
from time import perf_counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from feedline.core import limits, timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.image import _kernel, values
from feedline.image.arrays import as_numbers
from feedline.image.decode import Source, to_mode
from feedline.image.geometry import (
    Box,
    Colour,
    Edit,
    Erased,
    Finished,
    Matrix,
    Mirrored,
    Pixels,
    Replaced,
    Retouched,
    Sampling,
    Scaled,
    Size,
    View,
    Warped,
    Whole,
    Window,
)
from feedline.image.jpeg import Jpeg

_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2}


class _Kept(NamedTuple):
    """A part of the source, shrunk by `pitch`."""

    pixels: Pixels
    top: int
    left: int
    pitch: int


@dataclass(slots=True)
class Painter:
    source: Source
    channels: int
    draft: bool
    kept: _Kept | None = None
    most_pixels: int = field(default_factory=lambda: limits.PIXELS.value)

    def keep(self, views: Sequence[View]) -> None:
        """Decode once all that these views need, at the scale of the finest."""
        needs = [box for view in views if (box := _need(view))]
        if self.kept or not needs:
            return
        pitch = min(map(self._pitch, views)) if self.draft else 1
        tops, lefts, heights, widths = zip(*needs, strict=True)
        top, left = min(tops), min(lefts)
        bottom, right = max(map(add, tops, heights)), max(map(add, lefts, widths))
        if pitch > 1:  # A draft's filter reaches a little further.
            top, left, bottom, right = 0, 0, *(-(-side // pitch) for side in self.source.size)
        pixels = self._decoded(Box(top, left, bottom - top, right - left), pitch)
        self.kept = _Kept(pixels, top, left, pitch)

    def finish(self, view: View, allocate: Allocate) -> Array:
        """The view in its final form, in an array from `allocate`."""
        if isinstance(view, Replaced) and view.is_final:
            value = as_numbers(view.value, "biuf", "an image", "Make the last op return numbers.")
            (out := allocate(value.shape, value.dtype))[...] = value
            return out
        self._check_area(size := view.size)
        if not isinstance(view, Finished):
            return self.paint(
                view, Box(0, 0, *size), False, allocate((*size, self.channels), np.uint8)
            )
        inner, levels = view.parent, view.levels
        shape = (self.channels, *size) if view.channels_first else (*size, self.channels)
        out = allocate(shape, levels.dtype if levels else np.uint8)
        target = out.transpose(1, 2, 0) if view.channels_first else out
        inner, edits = (inner.parent, inner.edits) if isinstance(inner, Retouched) else (inner, ())
        table = values.for_kernel(levels, self.channels) if levels else b""
        _retouch(self.show(inner), target, edits, table, "Normalize" if levels else "ChannelsFirst")
        for patch in view.patches:
            values.erase(target, patch)
        return out

    def show(self, view: View) -> Pixels:
        """All of a view, which may be the source's own memory."""
        return self.read(view, Box(0, 0, *view.size))

    def blank(self, box: Box) -> Pixels:
        self._check_area((box.height, box.width))
        return np.empty((box.height, box.width, self.channels), np.uint8)

    def read(self, view: View, box: Box) -> Pixels:
        """The pixels of a box, without a copy where only crops lie between it and the source."""
        if isinstance(view, Whole):
            return self._decoded(box, 1)
        if isinstance(view, Replaced):
            return to_mode(box.of(view.value), self.channels)
        if isinstance(view, Window):
            moved = box.moved(view.top, view.left)
            if moved.lies_on(view.parent.size):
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
            case Whole() if isinstance(self.source, Jpeg) and not (flip or self.kept):
                # NumPy copies nothing if the pixels were decoded in place.
                out[...] = to_mode(self.source.read(box, 1, out), self.channels)
            case Whole() | Replaced():
                _copy(self.read(view, box), flip, out)
            case _ if flip or box[2:] != view.size:  # The rest are made whole.
                _copy(box.of(self.show(view)), flip, out)
            case Retouched():
                _retouch(self.show(view.parent), out, view.edits, b"", view.edits[-1].op)
            case Warped():
                self._paint_warped(view, out)
            case Erased():
                values.erase(self.paint(view.parent, box, False, out), view.patch)
        return out

    def _check_area(self, size: Size) -> None:
        if (pixels := size[0] * size[1]) > self.most_pixels:
            raise _too_large(size, f"It would have {limits.PIXELS.refusal(pixels)}")

    def _decoded(self, box: Box, pitch: int) -> Pixels:
        if kept := self.kept:
            top, left = box.top - kept.top, box.left - kept.left
            return kept.pixels[top : top + box.height, left : left + box.width]
        if isinstance(self.source, Jpeg):
            return to_mode(self.source.read(box, pitch), self.channels)
        return to_mode(self.source.read(box), self.channels)

    def _pitch(self, view: View) -> int:
        """By how much the source may be shrunk as it is decoded."""
        if not (self.draft and isinstance(self.source, Jpeg)) or isinstance(view, Whole):
            return 1
        if isinstance(view, Scaled) and (crop := _crop_of(view.parent)):
            return self.source.pitch(min(crop.height // view.size[0], crop.width // view.size[1]))
        return self._pitch(view.parent)

    def _paint_scaled(self, view: Scaled, box: Box, flip: bool, out: Pixels) -> None:
        y, x = _axes(view, box)
        crop = _crop_of(view.parent) if self.draft else None
        if crop and (pitch := self.kept.pitch if self.kept else self._pitch(view)) > 1:
            (top, down), (left, across) = divmod(crop.top, pitch), divmod(crop.left, pitch)
            y, x = (*y, pitch, down), (*x, pitch, across)
            pixels = self._decoded(_reach(y, x, view).moved(top, left), pitch)
        else:
            pixels = self.read(view.parent, _reach(y, x, view))
        _blended(view.op, _kernel.resample, pixels, out, y, x, view.interpolation, flip)

    def _paint_warped(self, view: Warped, out: Pixels) -> None:
        pixels, fill = self.show(view.parent), self._filling(view.fill).tobytes()
        _blended(
            view.op,
            warp,
            pixels,
            out,
            view.matrix,
            view.sampling,
            fill,
            exact=view.sampling == "nearest",
        )

    def _paint_window(self, view: Window, box: Box, flip: bool, out: Pixels) -> None:
        wanted = box.moved(view.top, view.left)
        inside = wanted.within(view.parent.size)
        if inside != wanted:
            # Whole rows are copied much faster than single pixels are.
            out[0] = self._filling(view.fill)
            out[1:] = out[0].copy()
        if inside:
            place = inside.moved(-wanted.top, -wanted.left)
            place = place.mirrored(box.width) if flip else place
            self.paint(view.parent, inside, flip, place.of(out))

    def _filling(self, fill: Colour) -> Array:
        """A pixel of it, which is transparent if there is alpha."""
        pixels = np.array([[(*fill, 0)[: max(3, self.channels)]]], np.uint8)
        return to_mode(pixels, self.channels).reshape(-1)


def warp(source: Pixels, out: Pixels, matrix: Matrix, sampling: Sampling, fill: bytes) -> None:
    a, b, c, d, e, f = matrix
    # For nearest pixels Pillow keeps 16 bits after the point, and the same must be picked here.
    is_coarse = sampling == "nearest" and (b or d) and max(source.shape + out.shape) < 2**15
    bits = 16 if is_coarse else 32
    x, y = (
        tuple(math.floor(each * 2**bits + 0.5) << (32 - bits) for each in (at + (i + j) / 2, i, j))
        for i, j, at in ((a, b, c), (d, e, f))
    )
    _kernel.warp(source, out, x, y, _RADII[sampling], fill)


def _blended(
    op: str,
    kernel: Callable[..., None],
    pixels: Pixels,
    out: Pixels,
    *more: object,
    exact: bool = False,
) -> None:
    """As in Pillow, colours count by their alpha, so that hidden ones do not bleed."""
    start, has_alpha = perf_counter(), pixels.shape[2] == 4 and not exact
    kernel(np.asarray(Image.fromarray(pixels).convert("RGBa")) if has_alpha else pixels, out, *more)
    if has_alpha:
        weighed = Image.frombytes("RGBa", out.shape[1::-1], out.tobytes())
        out[...] = np.asarray(weighed.convert("RGBA"))
    timing.add_part("decoding", op, perf_counter() - start)


def _retouch(pixels: Pixels, out: Array, edits: Sequence[Edit], levels: bytes, op: str) -> None:
    """The time to read and write the pixels counts as that of `op`."""
    start = perf_counter()
    seconds = _kernel.retouch(pixels, out, b"".join([edit.code for edit in edits]), levels)
    rest = perf_counter() - start
    for edit, own in zip(edits, memoryview(seconds).cast("d"), strict=True):
        timing.add_part("decoding", edit.op, own)
        rest -= own
    timing.add_part("decoding", op, rest)


def _copy(pixels: Pixels, flip: bool, out: Pixels) -> None:
    if flip:  # At the same size the kernel only mirrors, faster than NumPy.
        y, x = ((side, side, 0, side) for side in pixels.shape[:2])
        _kernel.resample(pixels, out, y, x, "bilinear", flip)
    else:
        out[...] = pixels


def _need(view: View, box: Box | None = None) -> Box | None:
    """The part of the source that painting a box, or else all of the view, will read."""
    if box is None:
        while not isinstance(view, (Window, Whole, Replaced)):  # The rest need all of their parent.
            view = view.parent
        box = Box(0, 0, *view.size)
    match view:
        case Whole():
            return box
        case Replaced():
            return None
        case Window():
            inside = box.moved(view.top, view.left).within(view.parent.size)
            return inside and _need(view.parent, inside)
        case Mirrored():
            return _need(view.parent, box.mirrored(view.size[1]))
        case Scaled() if box[2:] != view.size:
            return _need(view.parent, _reach(*_axes(view, box), view))
    return _need(view.parent)


def _axes(view: Scaled, box: Box) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if max(*view.size, *view.parent.size) > _kernel.MAX_SIDE:
        raise _too_large(max(view.size, view.parent.size, key=max), "Or leave it out.")
    y = (view.parent.size[0], view.size[0], box.top, box.height)
    return y, (view.parent.size[1], view.size[1], box.left, box.width)


def _reach(y: tuple[int, ...], x: tuple[int, ...], view: Scaled) -> Box:
    top, height = _kernel.reach(y, view.interpolation)
    left, width = _kernel.reach(x, view.interpolation)
    return Box(top, left, height, width)


def _crop_of(view: View) -> Box | None:
    """Where on the source a view lies, if only crops have made it."""
    if isinstance(view, Window) and (outer := _crop_of(view.parent)):
        box = Box(view.top, view.left, *view.size)
        return box.moved(outer.top, outer.left) if box.lies_on(view.parent.size) else None
    return Box(0, 0, *view.size) if isinstance(view, Whole) else None


def _too_large(size: Size, more: str) -> SampleError:
    return SampleError(
        f"The ops would make the image {size[0]:,} high and {size[1]:,} wide, which is too large. "
        f"Resize it to a fixed (height, width). {more}"
    )
