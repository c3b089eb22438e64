"""What a file says of its samples' sign, depth and polarity, and Pillow does not act on or undo."""

import re

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.pictures import tags_of
from feedline.image.geometry import Pixels

_CODESTREAM = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # To JPEG 2000's first depth.
_WHITE_IS_ZERO, _SIGNED, _PREMULTIPLIED, _IN_PLANES = 0, 2, 1, 2


def picture(image: Image.Image, alpha: bool = False) -> Pixels:
    """Grey or RGB, from black at 0 to white at 255. With `alpha`, RGBA if it has any."""
    bits, is_signed = _jpeg_2000_depth(image)
    if is_signed or _SIGNED in _tag(image, Tag.SampleFormat):
        raise _no_white("signed integers", image)
    if image.mode.startswith(("I", "F")):  # Deep grey, which Pillow's own conversion would clip.
        pixels = _scaled(np.asarray(image), _white(image))
        if alpha and isinstance(clear := image.info.get("transparency"), int):
            return np.dstack([*[pixels] * 3, (np.asarray(image) != clear) * np.uint8(255)])
        return ~pixels if _is_white_zero(image) else pixels
    if image.mode == "La" and _IN_PLANES not in _tag(image, Tag.PlanarConfiguration):
        image = image.convert("LA")  # From planes Pillow loses the alpha, and so fails below.
    if alpha and image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    pixels = np.atleast_3d(np.asarray(image))
    return _scaled(pixels, 256 - (256 >> bits)) if 0 < bits < 8 else pixels


def as_given(image: Image.Image) -> Array:
    levels = np.asarray(image)
    # Pillow's True is the byte 255. As 0 and 1, it stacks with the masks of other files.
    return np.minimum(levels.view(np.uint8), 1) if image.mode == "1" else levels


def as_stored(image: Image.Image) -> Array:
    """Undo what Pillow does to make a picture of a file's integers."""
    bits, is_signed = _jpeg_2000_depth(image)
    top, white = _stretched_top(image), 65535 if image.mode.startswith("I") else 255
    if max(top or 0, 2**bits - 1) > white:
        raise _unreadable("more bits in a channel than Pillow keeps, as with several of 16 bits")
    if _PREMULTIPLIED in _tag(image, Tag.ExtraSamples) or (
        image.mode == "LA" and _IN_PLANES in _tag(image, Tag.PlanarConfiguration)
    ):
        raise _unreadable("an alpha channel with which Pillow would change its numbers")
    levels = as_given(image)
    if bits:  # Pillow makes these unsigned, and shifts them to the top.
        levels = levels >> (8 * levels.itemsize - bits)
        return (levels - (1 << bits - 1)).view(f"i{levels.itemsize}") if is_signed else levels
    if image.mode in ("1", "L") and _is_white_zero(image):
        levels = (1 if image.mode == "1" else 255) - levels
    if top and top < white:
        levels = np.rint(levels * (top / white)).astype(levels.dtype)
    if image.format == "TIFF" and image.mode in ("L", "I"):
        kind = "i" if _SIGNED in _tag(image, Tag.SampleFormat) else "u"
        return levels.view(f"{kind}{levels.itemsize}")
    return levels


def _stretched_top(image: Image.Image) -> int | None:
    """The largest integer that a file can hold, if Pillow may stretch it."""
    arguments = next((tile.args for tile in getattr(image, "tile", ())), None)
    layout, *others = arguments if isinstance(arguments, tuple) else (arguments,)
    if image.format == "PPM" and others and image.mode in ("L", "I", "RGB"):
        return others[0] or None
    depth = re.match(r"(?:L|LA|RGB.?|CMYK);(2|4|16[BLN])", str(layout))
    return (1 << int(depth[1].rstrip("BLN"))) - 1 if depth else None


def _white(image: Image.Image) -> int:
    """The level of white in a deep grey image. A guess would give a black or burnt picture."""
    if image.mode.startswith("I;16"):
        # Pillow stretches other depths to 16 bits, but not a TIFF's 12.
        return 4095 if _tag(image, Tag.BitsPerSample) == (12,) else 65535
    if image.mode == "I" and image.format == "PPM":  # Which holds at most 16 bits.
        return 65535
    raise _no_white("floats" if image.mode == "F" else "signed or 32-bit integers", image)


def _scaled(levels: Array, white: int) -> Pixels:
    levels = levels.astype(np.int32).clip(0, white)
    return np.atleast_3d(((levels * 255 + white // 2) // white).astype(np.uint8))


def _is_white_zero(image: Image.Image) -> bool:
    return _WHITE_IS_ZERO in _tag(image, Tag.PhotometricInterpretation)


def _tag(image: Image.Image, number: int) -> tuple[int, ...]:
    value = tags_of(image).get(number, ())
    return value if isinstance(value, tuple) else (value,)


def _jpeg_2000_depth(image: Image.Image) -> tuple[int, bool]:
    """Its bits, and whether it is signed. Other formats, and a user's own images, have 0."""
    contents = getattr(getattr(image, "fp", None), "getvalue", None)
    if image.format != "JPEG2000" or not contents or not (found := _CODESTREAM.search(contents())):
        return 0, False
    return (found[1][0] & 127) + 1, found[1][0] > 127


def _no_white(kind: str, image: Image.Image) -> SampleError:
    return SampleError(
        f"The image holds {kind} (Pillow's mode {image.mode}), so its level of white is unknown. "
        "Scale it to uint8, from 0 to 255, before decode_image."
    )


def _unreadable(cause: str) -> SampleError:
    return SampleError(
        f"The mask has {cause}. Store it with one channel, or decode it to an array with map first."
    )
