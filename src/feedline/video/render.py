"""One video becomes one clip: its frames are chosen, decoded, and taken through the ops."""

from collections.abc import Sequence

import numpy as np
from av.video.reformatter import VideoReformatter

from feedline.core import limits
from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.image import render as images
from feedline.image.geometry import Box, upright
from feedline.image.ops import Op, Resize
from feedline.storage.handles import Handle
from feedline.video import decode, plain
from feedline.video.clips import Clip
from feedline.video.colour import Picture
from feedline.video.index import Indexes
from feedline.video.scan import scan


def render(
    file: Handle,
    indexes: Indexes,
    clip: Clip,
    ops: Sequence[Op],
    key: int,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """The frames, in `out` or a new array, and their times. `key` decides all that is random."""
    index = indexes.of(file, scan)
    numbers = clip.choose(index.frames["time"], key)
    distinct, rows, counts = np.unique(numbers, return_index=True, return_counts=True)
    reformatter, options = VideoReformatter(), images.Options()
    for frame, row, count in zip(decode.frames(file, index, distinct), rows, counts, strict=True):
        picture = Picture(frame, reformatter)
        plain.check_size(picture.size)
        pixels = picture.read(Box(0, 0, *picture.size))
        if picture.size != index.size:  # A call's recording changes its size with the network.
            pixels = images.render(pixels, [Resize(index.size)], key, options)
        pixels = upright(pixels, index.orientation)
        if out is None:
            first = images.render(pixels, ops, key, options)
            out = _blank(clip.frames, first)
            out[0] = first
        else:
            images.render(pixels, ops, key, options, out[row])
        out[row + 1 : row + count] = out[row]
    assert out is not None
    return out, index.frames["time"][numbers]


def _blank(frames: int, first: Array) -> Array:
    if (pixels := frames * first.size // 3) > limits.PIXELS.value:
        raise SampleError(
            f"the clip is too large. Resize it, or take fewer frames. It would have "
            f"{limits.PIXELS.refusal(pixels)}"
        )
    return np.empty((frames, *first.shape), first.dtype)
