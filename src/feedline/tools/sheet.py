"""Draws samples' pictures in a grid, each above its captions."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.core.buffers import Array
from feedline.tools.recognise import is_picture

_LEAST_SIDE = 8  # A smaller array is more likely a table of numbers.
_SMALL, _LARGE = 128, 256
_GAP, _LINE, _WIDTH = 8, 16, 1900
_PAPER, _INK, _BOX = (245, 245, 245), (20, 20, 20), (0, 255, 80)


class Cell(NamedTuple):
    pictures: list[Image.Image]
    boxes: list[Array]  # Each (n, 4), in the first picture's pixels.
    captions: list[str]


def as_pixels(value: Any) -> Array | None:
    """(height, width, 1 or 3) in the value's own type, if it is a picture."""
    if isinstance(value, bytes) and is_picture(value):
        try:
            with Image.open(io.BytesIO(value)) as image:
                is_deep = image.mode[0] in "IF"  # Conversion would clip these.
                return np.atleast_3d(np.asarray(image if is_deep else image.convert("RGB")))
        except Exception:  # Each of Pillow's formats has errors of its own.
            return None
    if not (isinstance(value, np.ndarray) and value.ndim in (2, 3) and value.dtype.kind != "c"):
        return None
    pixels = np.atleast_3d(value)
    if pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4) or min(pixels.shape[:2]) < _LEAST_SIDE:
        return None
    return pixels[..., :3]


def as_photographs(column: Sequence[Array]) -> list[Image.Image]:
    """Other types than uint8 are stretched, all alike, so that normalised images can be seen."""
    if any(pixels.dtype != np.uint8 for pixels in column):
        floats = [np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) for pixels in column]
        low, high = min(each.min() for each in floats), max(each.max() for each in floats)
        column = [((each - low) * 255 / (high - low or 1)).round().astype("u1") for each in floats]
    return [Image.fromarray(np.broadcast_to(p, (*p.shape[:2], 3)).copy()) for p in column]


def as_masks(column: Sequence[Array]) -> list[Image.Image]:
    """A colour for each number, and black for 0."""
    colours = (pixels.astype(np.int64) * [97, 57, 173] % 256 for pixels in column)
    return [Image.fromarray(each.astype(np.uint8)) for each in colours]


def draw(cells: Sequence[Cell]) -> Image.Image:
    longest = max(max(picture.size) for cell in cells for picture in cell.pictures)
    side = min(_LARGE, longest * math.ceil(_SMALL / longest))
    width = max(len(cell.pictures) for cell in cells) * (side + 2) - 2 + _GAP
    height = side + max(len(cell.captions) for cell in cells) * _LINE + _GAP
    columns = max(1, min(len(cells), 8, _WIDTH // width))
    size = (columns * width + _GAP, math.ceil(len(cells) / columns) * height + _GAP)
    sheet, font = Image.new("RGB", size, _PAPER), ImageFont.load_default(12)
    pen = ImageDraw.Draw(sheet)
    for number, cell in enumerate(cells):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        for place, picture in enumerate(cell.pictures):
            fitted = _fitted(picture, side, cell.boxes if place == 0 else [])
            sheet.paste(fitted, (left + place * (side + 2), top + side - fitted.height))
        for line, caption in enumerate(cell.captions):
            while pen.textlength(caption, font) > width - _GAP:
                caption = f"{caption[:-4]}..."
            pen.text((left, top + side + 1 + line * _LINE), caption, _INK, font)
    return sheet


def _fitted(picture: Image.Image, side: int, boxes: Sequence[Array]) -> Image.Image:
    scale = side / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    # Enlarged pixels stay square, so that what is seen is the data and not a filter.
    filtering = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    fitted = picture.resize(size, filtering)
    for group in boxes:
        for x1, y1, x2, y2 in np.clip(group * scale, -side, 2 * side).tolist():
            if x1 < x2 and y1 < y2:  # Padding, and boxes that a crop left out, are empty.
                ImageDraw.Draw(fitted).rectangle((x1, y1, x2, y2), outline=_BOX, width=2)
    return fitted
