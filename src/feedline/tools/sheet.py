"""Draws samples' pictures in a grid, each above its captions."""

import bisect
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
_FONT_SIZE, _MOST_LINES, _LONGEST = 12, 3, 1000
_PAPER, _INK, _BOX = (245, 245, 245), (20, 20, 20), (0, 255, 80)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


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
    room = max(_LEAST_SIDE, _WIDTH // max(len(cell.pictures) for cell in cells) - 2)
    side, font = min(_LARGE, longest * math.ceil(_SMALL / longest), room), _font()
    pictures = [
        [_fitted(each, side, [] if n else cell.boxes) for n, each in enumerate(cell.pictures)]
        for cell in cells
    ]
    width = max(map(len, pictures)) * (side + 2) - 2
    texts = [[line for text in c.captions for line in _lines(text, font, width)] for c in cells]
    tallest = max(picture.height for row in pictures for picture in row)
    across, down = width + _GAP, tallest + max(map(len, texts)) * _LINE + _GAP
    columns = max(1, min(len(cells), 8, _WIDTH // across))
    size = (columns * across + _GAP, math.ceil(len(cells) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    pen = ImageDraw.Draw(sheet)
    for number, (row, lines) in enumerate(zip(pictures, texts, strict=True)):
        left, base = _GAP + number % columns * across, _GAP + number // columns * down + tallest
        for place, picture in enumerate(row):
            sheet.paste(picture, (left + place * (side + 2), base - picture.height))
        for place, line in enumerate(lines):
            pen.text((left, base + 1 + place * _LINE), line, _INK, font)
    return sheet


def _font() -> Font:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", _FONT_SIZE)  # Pillow's own has only ASCII.
    except OSError:
        return ImageFont.load_default(_FONT_SIZE)


def _lines(caption: str, font: Font, width: float) -> list[str]:
    """A few that fit. What the font lacks is escaped, or unlike labels would all be like boxes."""
    lacking = bytes(font.getmask("\uffff"))
    rest = "".join(
        c if c.isprintable() and (c.isascii() or bytes(font.getmask(c)) != lacking) else _escape(c)
        for c in caption[:_LONGEST]
    )
    lines: list[str] = []
    while rest and len(lines) < _MOST_LINES:
        end = bisect.bisect(range(1, len(rest) + 1), width, key=lambda n: font.getlength(rest[:n]))
        if end < len(rest) and (space := rest.rfind(" ", end // 2, end + 1)) > 0:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], f"{lines[-1][:-3]}..."] if rest else lines


def _escape(character: str) -> str:
    return " " if character == "\n" else ascii(character)[1:-1]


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
