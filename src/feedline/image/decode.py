"""Whatever holds an image becomes a source: something with a size, whose pixels can be read."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from feedline.core.errors import SampleError
from feedline.image import jpeg, levels, pillow
from feedline.image.geometry import Box, Pixels, Size, upright

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PICTURES = {alpha: functools.partial(levels.picture, alpha=alpha) for alpha in (False, True)}


class Source(Protocol):
    @property
    def size(self) -> Size: ...

    def read(self, box: Box) -> Pixels:
        """That part of the image, with 1, 3 or 4 channels. It may be the caller's own memory."""


@dataclass(frozen=True, slots=True)
class Decoded:
    pixels: Pixels

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]

    def read(self, box: Box) -> Pixels:
        return box.of(self.pixels)


def open_source(
    value: object, exif: bool, seek_table: jpeg.SeekTable | None, alpha: bool = False
) -> tuple[Source, int]:
    """The image as it is stored, and its EXIF orientation, which is 1 without `exif`."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _open_bytes(bytes(value), exif, seek_table, alpha)
    if isinstance(value, np.ndarray):
        return Decoded(_checked_array(value)), 1
    if isinstance(value, Image.Image):
        return Decoded(pillow.load(value, _PICTURES[alpha])), pillow.orientation(
            value
        ) if exif else 1
    fix = (
        "If it is a path, read the file's bytes first."
        if isinstance(value, str) or hasattr(value, "__fspath__")
        else "Give decode_image a field of encoded bytes, uint8 arrays or Pillow images."
    )
    raise SampleError(f"A value of type {type(value).__name__} is not an image. {fix}")


def turned(source: Source, orientation: int) -> Source:
    if orientation == 1:
        return source
    return Decoded(upright(source.read(Box(0, 0, *source.size)), orientation))


def to_mode(pixels: Pixels, channels: int) -> Pixels:
    """With so many channels, as Pillow converts them, and no gaps within a row."""
    if pixels.shape[2] != channels:
        return np.atleast_3d(np.asarray(as_pillow(pixels).convert(_MODES[channels])))
    return pixels if pixels[0].flags.c_contiguous else np.ascontiguousarray(pixels)


def as_pillow(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _open_bytes(
    data: bytes,
    exif: bool,
    seek_table: jpeg.SeekTable | None,
    alpha: bool,
) -> tuple[Source, int]:
    if data.startswith(jpeg.SIGNATURE) and (source := jpeg.open_jpeg(data, seek_table)):
        pillow.check_size(source.size)
        return source, pillow.jpeg_orientation(source.metadata()) if exif else 1
    pixels, orientation = pillow.decode(data, _PICTURES[alpha], exif=exif, alpha=alpha)
    return Decoded(pixels), orientation


def _checked_array(array: np.ndarray[Any, Any]) -> Pixels:
    if array.dtype != np.uint8:
        raise SampleError(
            f"The image is an array of {array.dtype}. Convert it to uint8, from 0 to 255."
        )
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise SampleError(
            f"The image is an array of shape {array.shape}, but decode_image takes (height, width) "
            f"or (height, width, channels), with 1, 3 or 4 channels. {_how_to_reshape(array.shape)}"
        )
    return np.atleast_3d(np.asarray(array))


def _how_to_reshape(shape: tuple[int, ...]) -> str:
    if len(shape) != 3 or 0 in shape:
        return "Check that this is the image's field, or reshape it with map."
    if shape[0] in (1, 3, 4):
        return "If its channels come first, move them with np.moveaxis(image, 0, -1)."
    return "Pick some of its channels with map, or crop and flip all of them there."
