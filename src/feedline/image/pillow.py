"""Opening files with Pillow: only safe formats, in silence, and as they are stored."""

import ctypes
import functools
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError, _imaging

from feedline.core import limits, pictures, signatures
from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.image import jpeg, png
from feedline.image.geometry import Size, upright

# A list of those allowed, since EPS runs Ghostscript, and other formats may wrap an EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "TGA")
_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"

# libtiff gives numbers in the machine's byte order, and Pillow would swap these.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
# Pillow opens few deep TIFFs in which zero is white. They are read as others, then inverted.
_TIFF_LAYOUTS = TiffImagePlugin.OPEN_INFO | {
    (key[0], 0, *key[2:]): modes
    for key, modes in TiffImagePlugin.OPEN_INFO.items()
    if modes[0].startswith("I")
}

_settings = threading.RLock()

# Pillow logs some errors before it raises them. With no handler at all, Python would print those.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def decode(
    data: bytes, read: Callable[[Image.Image], Array], *, exif: bool, alpha: bool = False
) -> tuple[Array, int]:
    """What `read` makes of a file's image, never turned, and with `exif` its orientation."""
    if not data:
        raise SampleError("The image is empty: it has 0 bytes. Replace the file, or leave it out.")
    with guard(), _set(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
        with suppress(Image.DecompressionBombError):
            return _decode(data, read, exif, alpha)
        with _at_our_limit():
            return _decode(data, read, exif, alpha)


def _decode(
    data: bytes, read: Callable[[Image.Image], Array], exif: bool, alpha: bool
) -> tuple[Array, int]:
    is_png = data.startswith(png.SIGNATURE)
    image = _open(png.without_metadata(data, alpha) if is_png else data)
    check_size((image.height, image.width))
    if is_png:
        return read(image), _png_orientation(data) if exif else 1
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        if data.startswith(jpeg.SIGNATURE) and image.mode == "CMYK" and "adobe" not in image.info:
            raise jpeg.unknown_polarity()
        return read(image), orientation(image) if exif else 1
    _silence_libtiff()
    if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        # Pillow's own reader takes every plane for plain bytes, whatever its depth and polarity.
        with _set(TiffImagePlugin, "READ_LIBTIFF", True):
            image = _open(data)
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
            layout, *others = tile.args
            image.tile[number] = tile._replace(args=(_NATIVE.get(layout, layout), *others))
    # Pillow turns this one format upright as it loads, so turn it back.
    turned = orientation(image)
    return upright(read(image), {6: 8, 8: 6}.get(turned, turned)), turned if exif else 1


@contextmanager
def _at_our_limit() -> Iterator[None]:
    """Pillow's own limit is a global of the user's, so it is changed only for an image past it."""
    try:
        with _set(Image, "MAX_IMAGE_PIXELS", -(-limits.PIXELS.value // 2)):  # It allows twice this.
            yield
    except Image.DecompressionBombError:
        raise SampleError(f"The image has {limits.PIXELS.refusal()}") from None


@contextmanager
def _set(module: object, name: str, value: object) -> Iterator[None]:
    """One of Pillow's globals, for a while."""
    with _settings:
        theirs = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, theirs)


def load(image: Image.Image, read: Callable[[Image.Image], Array]) -> Array:
    """What `read` makes of a user's image, whose file Pillow may not have read yet."""
    check_size((image.height, image.width))
    if image.format == "TIFF":
        _silence_libtiff()
    with guard():
        return read(image)


def orientation(image: Image.Image) -> int:
    try:
        with guard():
            number = image.getexif().get(ExifTags.Base.Orientation)
    except SampleError:  # Broken metadata is no reason to lose the picture.
        return 1
    return number if isinstance(number, int) and 1 <= number <= 8 else 1


def jpeg_orientation(metadata: Sequence[bytes]) -> int:
    """From the segments alone, since Pillow refuses some headers that libjpeg reads."""
    carrier = Image.new("1", (1, 1))
    if parts := [part.removeprefix(_EXIF) for part in metadata if part.startswith(_EXIF)]:
        carrier.info["exif"] = b"".join(parts)
    carrier.info["xmp"] = b"".join(part for part in metadata if part.startswith(_XMP))
    return orientation(carrier)


def check_size(size: Size) -> None:
    if 0 < (pixels := size[0] * size[1]) <= limits.PIXELS.value:
        return
    fault = limits.PIXELS.refusal(pixels) if pixels else "no pixels. Replace it, or leave it out."
    raise SampleError(f"The image is {size[0]:,} high and {size[1]:,} wide, so it has {fault}")


@contextmanager
def guard() -> Iterator[None]:
    """Silence Pillow's warnings, and blame the sample for any error but the machine's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, SampleError) or pictures.is_the_machines(error):
            raise
        raise SampleError(
            f"The image cannot be decoded ({str(error).rstrip('.')}). "
            "Replace the file, or leave it out."
        ) from error


def _open(data: bytes) -> ImageFile.ImageFile:
    Image.init()
    try:
        with _set(TiffImagePlugin, "OPEN_INFO", _TIFF_LAYOUTS):
            return Image.open(io.BytesIO(data), formats=[n for n in _FORMATS if n in Image.OPEN])
    except UnidentifiedImageError as error:
        raise SampleError(_why_unreadable(data)) from error


def _why_unreadable(data: bytes) -> str:
    head = data[: signatures.HEAD_BYTES]
    name = signatures.image_format(head)
    if name == "TIFF" and (layout := _tiff_layout(data)):
        return (
            f"The TIFF has {layout}, which decode_image cannot turn into a grey, RGB or RGBA "
            "picture. Read it in a map, with tifffile or rasterio, to get its bands as an array."
        )
    if name:
        return (
            f"The {name} file's header is damaged, or of a kind that Pillow cannot read. Replace "
            "the file, or leave it out."
        )
    if what := signatures.in_place_of_an_image(head):
        return f"The file, which starts with {head[:16]!r}, is {what}."
    return (
        f"The bytes, which start with {head[:16]!r}, are in none of the formats "
        f"{', '.join(_FORMATS)}. Check that this is the image's field, or convert the file."
    )


def _tiff_layout(data: bytes) -> str | None:
    """Its bands, if its header is sound enough to state them."""
    try:
        with guard():
            is_big = b"+" in data[2:4]
            tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if is_big else 8])
            file = io.BytesIO(data)
            file.seek(tags.next)
            tags.load(file)
            bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            bits = tags[TiffImagePlugin.BITSPERSAMPLE][0]
            number = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0]
            kind = {2: "signed integers", 3: "floats"}.get(number, "integers")
    except SampleError:
        return None
    is_usual = bands in (1, 3, 4) and bits == 8 and kind == "integers"
    return None if is_usual else f"{bands} band{'s' * (bands != 1)} of {bits}-bit {kind}"


def _png_orientation(data: bytes) -> int:
    for carrier in png.orientation_carriers(data):
        with suppress(SampleError), guard():
            image = _open(carrier)
            if ExifTags.Base.Orientation in image.getexif():
                return orientation(image)
    return 1


@functools.cache
def _silence_libtiff() -> None:
    """It prints the errors that Pillow then raises, and Pillow has no switch for that."""
    with suppress(OSError, AttributeError):  # Some builds do not show its functions.
        ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)
