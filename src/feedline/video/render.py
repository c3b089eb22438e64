"""One video becomes one clip: its frames are chosen, fetched, decoded and taken through the ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from feedline.core import limits
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.image.decode import Decoded, Source
from feedline.image.geometry import Box, Pixels, Size, Whole, directions, upright
from feedline.image.ops import Op, Resize, applied, draws
from feedline.image.painter import Painter
from feedline.storage.handles import Handle
from feedline.video import decode, plain
from feedline.video.clips import Clip
from feedline.video.colour import Picture
from feedline.video.index import Index, Indexes
from feedline.video.scan import scan


@dataclass(frozen=True)
class Fetched:
    """A clip that has done its waiting, and has yet to be decoded."""

    index: Index
    numbers: Array
    frames: Iterator[av.VideoFrame]  # One that the clip repeats comes once.

    @property
    def times(self) -> Array:
        return np.asarray(self.index.frames["time"][self.numbers])


def fetch(file: Handle, indexes: Indexes, clip: Clip, key: int) -> Fetched:
    index = indexes.of(file, scan)
    numbers = clip.choose(index.frames["time"], key)
    return Fetched(index, numbers, decode.frames(file, index, np.unique(numbers)))


def render(clip: Fetched, ops: Sequence[Op], key: int, allocate: Allocate) -> None:
    """Fill one array from `allocate`. Each frame gets the draws of the same key."""
    _, rows, counts = np.unique(clip.numbers, return_index=True, return_counts=True)
    reformatter, stack = VideoReformatter(), _Stack(len(clip.numbers), allocate)
    for frame, row, count in zip(clip.frames, rows, counts, strict=True):
        source: Source = Picture(frame, reformatter)
        plain.check_size(source.size)
        if source.size != clip.index.size:  # A call's recording changes its size with the network.
            source = Decoded(_painted(source, [Resize(clip.index.size)], key, np.empty))
        if clip.index.orientation != 1:
            source = _Turned(source, clip.index.orientation)
        stack.row = row
        pixels = _painted(source, ops, key, stack)
        stack.array[row + 1 : row + count] = pixels


def _painted(source: Source, ops: Sequence[Op], key: int, allocate: Allocate) -> Array:
    painter = Painter(source, 3, False)
    return painter.finish(applied(ops, Whole(source.size, painter.show), draws(key)), allocate)


class _Turned(NamedTuple):
    """Only the box that is read is turned. Most videos from phones need it."""

    stored: Source
    orientation: int

    @property
    def size(self) -> Size:
        height, width = self.stored.size
        return (width, height) if directions(self.orientation)[0] else (height, width)

    def read(self, box: Box) -> Pixels:
        swapped, down, right = directions(self.orientation)
        top = box.top if down > 0 else self.size[0] - box.top - box.height
        left = box.left if right > 0 else self.size[1] - box.left - box.width
        sides = (left, top, box.width, box.height) if swapped else (top, left, *box[2:])
        # As items of three bytes, pixels are moved twice as fast.
        pixels = upright(self.stored.read(Box(*sides)).view("V3"), self.orientation)
        return np.ascontiguousarray(pixels).view(np.uint8)


class _Stack:
    """Hands out a `row` of the clip's array, whose other sides are those of the first frame."""

    array: Array
    row = 0

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if not self.row:
            if (pixels := self._count * int(np.prod(shape)) // 3) > limits.PIXELS.value:
                raise SampleError(
                    "the clip is too large. Resize it, or take fewer frames. It would have "
                    f"{limits.PIXELS.refusal(pixels)}"
                )
            self.array = self._allocate((self._count, *shape), dtype)
        if (self.array.shape[1:], self.array.dtype) != (shape, dtype):
            raise SampleError(
                f"the ops gave one frame as {self.array.dtype} {self.array.shape[1:]}, and another "
                f"as {np.dtype(dtype)} {shape}. End them at one size."
            )
        return np.asarray(self.array[self.row])
