"""Common JPEGs, with the pixels that libjpeg-turbo gives.

The kernel decodes the commonest kinds itself. For a crop of another, it splices the blocks into a
smaller JPEG for libjpeg. It does either only for a file that it has found sound from end to end,
and libjpeg decodes any other whole. So whether a file is refused never depends on the crop.

libjpeg decodes through damage with a warning, and tells only its first. So a harmless oddity is
never excused, since it would hide the rest: it is mended in a copy, which must then decode cleanly.
A missing end marker is such an oddity if the image is provably complete without it.
"""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import simplejpeg
from PIL import Image

from feedline.core.errors import SampleError
from feedline.image import _kernel
from feedline.image.geometry import Box, Pixels, Size
from feedline.image.scan import FEW_BYTES, block_tables, trimmed

SIGNATURE = b"\xff\xd8\xff"
_START = b"\xff\xd8"
_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # A marker that a length follows.
_SEGMENT_OR_END = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_SEQUENTIAL = (0xC0, 0xC1)
_SCAN = 0xDA
_EVERY_COEFFICIENT = b"\x00\x3f\x00"  # How the header of a sequential scan must end.
_COLOURS = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_USUAL_SAMPLING = (b"\x22\x11\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x11")

_LONGEST_SIDE = 65_500
_NEARLY_ALL = 0.9  # Of an image: for more than this, a seek table saves less than it costs.
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")

Scan = Callable[[bytes], bytes | None]  # Makes a file's seek table, if it can have one.
SeekTable = Callable[[bytes, Scan], bytes | None]  # Finds it, or has it made.


@dataclass(slots=True)  # Never changed, but a frozen one is slow to make.
class Jpeg:
    data: bytes
    size: Size
    sampling: bytes  # For each channel, its blocks across and down in a unit, a nibble each.
    frame: int  # Where the frame's header starts.
    scan: int  # Where the first scan's compressed data starts.
    interval: int  # Units between restart markers, or 0.
    one_scan: bool
    seek_table: SeekTable | None
    may_be_cut: bool = False  # The end marker is ours, and the last scan is not yet checked.

    def pitch(self, most: int) -> int:
        """The largest factor by which libjpeg can shrink this image, up to `most`."""
        # Less than a block could be mistaken for another scale.
        most = min(most, min(self.size) // 8)
        return next((pitch for pitch in (8, 4, 2) if pitch <= most), 1)

    def read(self, box: Box, pitch: int = 1, spare: Pixels | None = None) -> Pixels:
        """That part of the image, shrunk by the factor `pitch`. It may be written to `spare`."""
        shape = (box.height, box.width, len(self.sampling))
        if spare is None or spare.shape != shape or not spare.flags.c_contiguous:
            spare = np.empty(shape, np.uint8)
        pixels = self._part(box, pitch, spare) if self.one_scan else None
        pixels = box.of(self._whole(pitch)) if pixels is None else pixels
        if len(self.sampling) == 4:  # Stored inverted, as Adobe's marker says.
            inks = Image.frombytes("CMYK", (box.width, box.height), (~pixels).tobytes())
            return np.asarray(inks.convert("RGB"))
        return pixels

    def metadata(self) -> list[bytes]:
        """The contents of the segments that hold EXIF and XMP."""
        return [segment[4:] for segment in _header(self.data) if segment[1] == 0xE1]

    def completed(self) -> Jpeg | None:
        """With an end marker right after the data, unless some of that is seen to be missing."""
        if not self.one_scan:  # Always decoded whole, so libjpeg will tell if the last is short.
            data = self.data.rstrip(b"\xff") + _END
            is_whole = _has_every_scan(data, self.frame)
            return replace(self, data=data, may_be_cut=True) if is_whole else None
        (height, width), (unit_height, unit_width) = self.size, self._unit()
        units = -(-height // unit_height) * -(-width // unit_width)
        blocks = block_tables(_header(self.data), self.sampling)
        coded = trimmed(self.data[self.scan :], blocks, units, self.interval)
        return replace(self, data=self.data[: self.scan] + coded + _END) if coded else None

    def _part(self, box: Box, pitch: int, pixels: Pixels) -> Pixels | None:
        """None if libjpeg must decode the whole image to get the box or to trust it."""
        made = None

        def decode(table: bytes | None) -> bytes | None:
            return _kernel.decode(self.data, table, box, pixels, pitch) if _kernel.DECODES else None

        def scan(data: bytes) -> bytes | None:
            nonlocal made
            return (made := decode(None)) or _kernel.seek_table(data)

        if box.height * box.width * pitch**2 > _NEARLY_ALL * self.size[0] * self.size[1]:
            return pixels if decode(None) else None
        table = self.seek_table(self.data, scan) if self.seek_table else scan(self.data)
        if made or (table and decode(table)):
            return pixels
        return self._spliced(box, pitch, table) if table else None

    def _spliced(self, box: Box, pitch: int, table: bytes) -> Pixels | None:
        (height, width), (unit_height, unit_width) = self.size, self._unit()
        top, rows = _span(box.top, box.height, pitch, unit_height, height)
        left, columns = _span(box.left, box.width, pitch, unit_width, width)
        part = _kernel.splice(self.data, table, (top, left, rows, columns))
        pixels = self._blank((rows, columns), pitch)
        if part is None or _decode(part, pixels, pitch):
            return None
        return box.moved(-top // pitch, -left // pitch).of(pixels)

    def _blank(self, size: Size, pitch: int) -> Pixels:
        return np.empty((-(-size[0] // pitch), -(-size[1] // pitch), len(self.sampling)), np.uint8)

    def _unit(self) -> Size:
        """The size of the tiles in which a scan is coded."""
        if len(self.sampling) == 1:
            return 8, 8
        return 8 * max([blocks & 15 for blocks in self.sampling]), 8 * (max(self.sampling) >> 4)

    def _whole(self, pitch: int) -> Pixels:
        data, pixels = self.data, self._blank(self.size, pitch)
        warning = _decode(data, pixels, pitch)
        if warning and (mended := _mended(data)) != data:
            data, warning = mended, _decode(mended, pixels, pitch)
        if warning and self.may_be_cut:
            raise _truncated(self.data[:-2])
        first = warning
        if warning and self.one_scan and (completed := self.completed()):
            warning = warning if _decode(_mended(completed.data), pixels, pitch) else ""
        for _ in range(3):  # Padding, a few other bytes, and those that libjpeg had read ahead.
            if not (stray := _STRAY.search(warning)):
                break
            few = stray[2] == "d9" and int(stray[1]) <= FEW_BYTES
            data = _without_last(data, int(stray[1])) if few else _without_padding(data)
            warning = _decode(data, pixels, pitch)
        if warning and _STRAY.search(first):
            raise SampleError(
                f"The JPEG is damaged, or has stray bytes that cannot be told from damage ({first})"
                ". If it looks right, save it again with Pillow; if not, leave it out."
            )
        if warning:
            raise SampleError(f"The JPEG is damaged ({first}). Replace the file, or leave it out.")
        return pixels


def open_jpeg(data: bytes, seek_table: SeekTable | None = None) -> Jpeg | None:
    """Refuse a truncated JPEG. Give None for one that simplejpeg cannot read: Pillow takes it."""
    frame, scan, interval, in_scan = _kernel.outline(data)
    if not scan:
        raise _truncated(data)
    source = _common_jpeg(data, frame, scan, interval, in_scan, seek_table)
    # Only an end after the header counts: a thumbnail in it has its own.
    if data.rfind(_END, scan) >= 0:
        return source
    if source and (source := source.completed()):
        return source
    raise _truncated(data)


def _common_jpeg(
    data: bytes,
    frame: int,
    scan: int,
    interval: int,
    in_scan: int,
    seek_table: SeekTable | None,
) -> Jpeg | None:
    if not frame or scan < frame + 10:
        return None
    kind, bits, height, width, channels = struct.unpack_from(">xB2xBHHB", data, frame)
    if bits != 8 or channels not in _COLOURS:
        return None
    if channels == 4 and not any(map(_is_adobes, _header(data))):
        raise unknown_polarity()
    if max(height, width) > _LONGEST_SIDE:
        raise SampleError(
            f"The JPEG is {height:,} high and {width:,} wide, and libjpeg reads no side longer "
            f"than {_LONGEST_SIDE:,} pixels. Store it as a PNG, or leave it out."
        )
    sampling = data[frame + 11 : frame + 10 + 3 * channels : 3]
    if sampling not in _USUAL_SAMPLING and not _header_is_readable(_mended(data)):
        return None
    sequential = kind in _SEQUENTIAL
    if sequential and data[scan - 3 : scan] != _EVERY_COEFFICIENT:
        # Some cameras always write this, and it would otherwise cost a decode to find out.
        data = data[: scan - 3] + _EVERY_COEFFICIENT + data[scan:]
    one_scan = sequential and in_scan == channels
    return Jpeg(data, (height, width), sampling, frame, scan, interval, one_scan, seek_table)


def _span(first: int, count: int, pitch: int, unit: int, side: int) -> tuple[int, int]:
    """Along one axis: where to start a splice, and its length, for some of the shrunk pixels."""
    # Subsampled colour is interpolated from its neighbours, but not in a very narrow image.
    spare = 1 if unit > 8 else 0
    stop = min(side, max(first + count + spare, 8) * pitch)
    start = max(0, min((first - spare) * pitch, stop - 8 * pitch)) // unit * unit
    return start, stop - start


def _decode(data: bytes, pixels: Pixels, pitch: int) -> str:
    """Fill `pixels`, and give libjpeg's error or first warning, if there is one."""
    height, width, channels = pixels.shape
    size = {"min_height": height, "min_width": width} if pitch > 1 else {}
    try:
        simplejpeg.decode_jpeg(data, _COLOURS[channels], buffer=pixels, **size)
    except ValueError as error:
        return str(error)
    return ""


def _header_is_readable(data: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError:
        return False
    except KeyError:  # A subsampling that it decodes, but has no name for.
        pass
    return True


def _is_adobes(segment: bytes) -> bool:
    return segment[1] == 0xEE and segment[4:9] == b"Adobe"


def unknown_polarity() -> SampleError:
    return SampleError(
        "The JPEG is CMYK without Adobe's marker, so nothing says whether 0 is no ink or full ink. "
        "If Pillow shows it correctly, open it with Pillow in a map before decode_image."
    )


def _truncated(data: bytes) -> SampleError:
    return SampleError(
        f"The JPEG is truncated: its {len(data):,} bytes stop before the end of the image. "
        "Copy the file again, or leave it out."
    )


def _segments(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each segment up to the end of the image, and the bytes between it and the next.

    Before the first scan those are stray, and left out. After it they may be a scan that has lost
    its marker, so they stay for libjpeg to report.
    """
    found, scanning = _SEGMENT.search(data, 2), False
    while found and found[0] != _END:
        start = found.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        scanning = scanning or data[start + 1] == _SCAN
        found = (_SEGMENT_OR_END if scanning else _SEGMENT).search(data, end)
        yield data[start:end], data[end : found.start() if found else None] if scanning else b""


def _header(data: bytes) -> list[bytes]:
    """The segments up to the first scan's own header."""
    segments = []
    for segment, _ in _segments(data):
        segments.append(segment)
        if segment[1] == _SCAN:
            break
    return segments


def _has_every_scan(data: bytes, frame: int) -> bool:
    """Whether the scans bring every coefficient to its last bit. Progressive files need many."""
    channels = data[frame + 10 : frame + 10 + 3 * data[frame + 9] : 3]
    missing = set(itertools.product(channels, range(64)))
    for segment, _ in _segments(data):
        if segment[1] == _SCAN and len(segment) > 7 and not segment[-1] & 15:
            missing -= set(itertools.product(segment[5:-3:2], range(segment[-3], segment[-2] + 1)))
    return not missing


def _mended(data: bytes) -> bytes:
    """With the values that libjpeg assumes anyway in place of those that it warns of."""
    frame = _kernel.outline(data)[0]
    sequential, channels = data[frame + 1] in _SEQUENTIAL, data[frame + 9]
    parts = [_START]
    for segment, after in _segments(data):
        if segment[1] == _SCAN and sequential and len(segment) > 7:
            segment = segment[:-3] + _EVERY_COEFFICIENT
        elif segment[1] == 0xE0 and segment[4:9] == b"JFIF\0" and len(segment) > 9:
            segment = segment[:9] + b"\x01" + segment[10:]  # The major version.
        elif _is_adobes(segment) and any(segment[15:16]):
            segment = segment[:15] + (b"\x02" if channels == 4 else b"\x01") + segment[16:]
        elif segment[1] == 0xE2:  # A colour profile, which is not used.
            segment = b""
        parts += segment, after
    return b"".join([*parts, _END])


def _without_last(data: bytes, count: int) -> bytes:
    body = b"".join(segment + after for segment, after in _segments(data))
    return _START + body.rstrip(b"\xff")[:-count] + _END  # libjpeg does not count 0xff fill.


def _without_padding(data: bytes) -> bytes:
    """Without zeros before markers. If they stood in place of data, libjpeg will now miss it."""
    parts = [_START]
    for segment, after in _segments(data):
        *runs, last = _RESTART.split(after)
        # The data itself may end in a zero. Spare ones pass unnoticed only at the end of a scan.
        runs = [_without_zeros(run) if run.endswith(b"\0\0") else run for run in runs]
        parts += segment, *runs, last[: len(_without_zeros(last)) + 2]
    return b"".join([*parts, _END])


def _without_zeros(run: bytes) -> bytes:
    kept = run.rstrip(b"\0")
    return run[: len(kept) + kept.endswith(b"\xff")]  # The zero after 0xff marks it as data.
