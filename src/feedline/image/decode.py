"""Whatever holds an image becomes a source: something with a size, whose pixels can be read."""

import ctypes
import functools
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError, _imaging

from feedline.core.errors import SampleError
from feedline.image import jpeg
from feedline.image.geometry import Box, Pixels, Size

# Where Pillow draws the line by default. A few forged bytes could otherwise claim gigabytes.
MAX_PIXELS = 178_956_970

# A list of those allowed, since EPS runs Ghostscript, and other formats may wrap an EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "TGA")

# Pillow logs some errors before it raises them. With no handler at all, Python would print those.
logging.getLogger("PIL").addHandler(logging.NullHandler())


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


def open_source(value: object, *, exif: bool) -> Source:
    if isinstance(value, bytes | bytearray | memoryview):
        return _open_bytes(bytes(value), exif)
    if isinstance(value, np.ndarray):
        return Decoded(_checked_array(value))
    if isinstance(value, Image.Image):
        with _pillow_guard():
            return Decoded(_upright(_load(value), _orientation(value) if exif else 1))
    fix = (
        "If it is a path, read the file's bytes first."
        if isinstance(value, str) or hasattr(value, "__fspath__")
        else "Give decode_image a field of encoded bytes, uint8 arrays or Pillow images."
    )
    raise SampleError(f"A value of type {type(value).__name__} is not an image. {fix}")


def to_mode(pixels: Pixels, *, gray: bool) -> Pixels:
    """One channel or three, as Pillow converts them, with no gaps within a row."""
    channels = pixels.shape[2]
    if channels != (1 if gray else 3):
        image = Image.fromarray(pixels[:, :, 0] if channels == 1 else pixels)
        return np.atleast_3d(np.asarray(image.convert("L" if gray else "RGB")))
    return pixels if pixels[0].flags.c_contiguous else np.ascontiguousarray(pixels)


def _check_size(size: Size) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise SampleError(
            f"The image is {size[0]:,} high and {size[1]:,} wide, but it must have from 1 to "
            f"{MAX_PIXELS:,} pixels. Store it at another size, or leave it out."
        )


def _open_bytes(data: bytes, exif: bool) -> Source:
    if not data:
        raise SampleError("The image is empty: it has 0 bytes. Replace the file, or leave it out.")
    if data.startswith(jpeg.SIGNATURE) and (source := jpeg.open_jpeg(data)):
        _check_size(source.size)
        if not exif:
            return source
        with _pillow_guard():
            orientation = _orientation(_open(data))
        if orientation == 1:
            return source
        return Decoded(_upright(source.read(Box(0, 0, *source.size)), orientation))
    with _pillow_guard():
        image = _open(data)
        if image.format == "TIFF" and not exif:
            # Pillow turns this one format upright as it loads, so turn it back.
            turned = _orientation(image)
            return Decoded(_upright(_load(image), {6: 8, 8: 6}.get(turned, turned)))
        return Decoded(_upright(_load(image), _orientation(image) if exif else 1))


def _checked_array(array: np.ndarray[Any, Any]) -> Pixels:
    if array.dtype != np.uint8:
        raise SampleError(
            f"The image is an array of {array.dtype}. Convert it to uint8, from 0 to 255."
        )
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise SampleError(
            f"An array of shape {array.shape} is not an image. "
            "Make it (height, width) or (height, width, channels), with 1, 3 or 4 channels."
        )
    return np.atleast_3d(np.asarray(array))


@contextmanager
def _pillow_guard() -> Iterator[None]:
    """Silence Pillow's warnings, and blame the sample for whatever kind of error it raises."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (SampleError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise SampleError(
            f"The bytes are not a readable image in any of the formats {', '.join(_FORMATS)}. "
            "Check that this is the image's field, or convert the file."
        ) from error
    except Exception as error:
        raise SampleError(
            f"The image cannot be decoded ({str(error).rstrip('.')}). "
            "Replace the file, or leave it out."
        ) from error


@functools.cache
def _silence_libtiff() -> None:
    """It prints the errors that Pillow then raises, and Pillow has no switch for that."""
    with suppress(OSError, AttributeError):  # Some builds do not show its functions.
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _load(image: Image.Image) -> Pixels:
    _check_size((image.height, image.width))
    if image.format == "TIFF":
        _silence_libtiff()
    if image.mode.startswith(("I", "F")):  # Deep grey, which Pillow's own conversion would clip.
        white = _white(image)
        levels = np.asarray(image).astype(np.int32).clip(0, white)
        return np.atleast_3d(((levels * 255 + white // 2) // white).astype(np.uint8))
    return np.atleast_3d(np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")))


def _white(image: Image.Image) -> int:
    """The level of white in a deep grey image. A guess would give a black or burnt picture."""
    if image.mode.startswith("I;16"):
        # Pillow stretches other depths to 16 bits, but not a TIFF's 12.
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
        return 4095 if bits == (12,) else 65535
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # These hold at most 16 bits.
        return 65535
    kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
    raise SampleError(
        f"The image holds {kind} (Pillow's mode {image.mode}), so its level of white is unknown. "
        "Scale it to uint8, from 0 to 255, before decode_image."
    )


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Broken metadata is no reason to lose the picture.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    right = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::right]
