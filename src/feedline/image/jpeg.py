"""Common JPEGs, decoded by libjpeg-turbo no further down than they are needed.

simplejpeg cannot crop, but it believes the header. Given a smaller height, it stops at that row and
skips the rest as extraneous bytes. It then never learns whether the file was cut short, so the end
of the image is looked for here, beforehand, whatever the crop.
"""

import re
from dataclasses import dataclass

import numpy as np
import simplejpeg

from feedline.core.errors import SampleError
from feedline.image.geometry import Box, Pixels, Size

SIGNATURE = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # A marker that a length follows.
_SEQUENTIAL = (0xC0, 0xC1)
_PROGRESSIVE = 0xC2
_SCAN = 0xDA

# Subsampled colour is interpolated from the next row of its own, two pixels down.
_SPARE_ROWS = 2
# After these warnings libjpeg has still written every row, although simplejpeg raises.
_HARMLESS = ("extraneous bytes before marker", "Invalid SOS parameters")


@dataclass(frozen=True, slots=True)
class Jpeg:
    data: bytes
    size: Size
    gray: bool
    height_at: int | None  # Where the header holds the height, if that may be lowered.

    def read(self, box: Box) -> Pixels:
        data: bytes | bytearray = self.data
        height, width = self.size
        needed = box.top + box.height + _SPARE_ROWS
        if self.height_at is not None and needed < height:
            data, height = bytearray(data), needed
            data[self.height_at : self.height_at + 2] = height.to_bytes(2, "big")
        pixels = np.empty((height, width, 1 if self.gray else 3), np.uint8)
        try:
            simplejpeg.decode_jpeg(data, "GRAY" if self.gray else "RGB", buffer=pixels)
        except ValueError as error:
            if not any(warning in str(error) for warning in _HARMLESS):
                raise SampleError(
                    f"The JPEG is damaged ({error}). Replace the file, or leave it out."
                ) from error
        return box.of(pixels)


def open_jpeg(data: bytes) -> Jpeg | None:
    """Refuse a truncated JPEG. Give None for an unusual one, such as CMYK: Pillow takes it."""
    kind, frame = _find_frame(data)
    if kind is None or data[frame + 4] != 8:  # Bits to a sample.
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # A warning, or a subsampling that it has no name for.
        return None
    if colours in ("CMYK", "YCCK"):
        return None
    return Jpeg(
        data, (height, width), colours == "Gray", frame + 5 if kind in _SEQUENTIAL else None
    )


def _find_frame(data: bytes) -> tuple[int | None, int]:
    """The frame header's marker, if it is a common one, and offset. Checks that the image ends."""
    kind, frame, position = None, 0, 2
    while found := _SEGMENT.search(data, position):
        start = found.start()
        marker = data[start + 1]
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            kind, frame = marker, start
        elif marker == _SCAN:
            # Only an end after this point counts: a thumbnail in the header has its own.
            if data.rfind(_END, position) >= 0:
                return kind, frame
            break
    raise SampleError(
        f"The JPEG is truncated: its {len(data):,} bytes stop before the end of the image. "
        "Copy the file again, or leave it out."
    )
