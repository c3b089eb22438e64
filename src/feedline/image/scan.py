"""Tells a complete baseline scan with stray bytes after it from a scan that has lost step.

libjpeg says "extraneous bytes" of both. Three signs tell them apart, when the codes are followed:

- Damage often makes a block that no encoder could have written.
- An encoder fills its last byte with ones. A scan that lost step stops at any bit.
- Huffman codes fall back into step, so what such a scan leaves over is more blocks, which end
  exactly where the data does. Stray bytes do so only by chance.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np
import simplejpeg

from feedline.image import _kernel

# Some encoders leave a few bytes before a marker. A scan that lost step usually leaves far more.
FEW_BYTES = 8

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_TABLES = b"\xff\xc4"
_TABLE_SIZE = 16 + 256


def block_tables(header: Sequence[bytes], sampling: bytes) -> list[bytes]:
    """The DC and AC tables of each block in a unit. The last segment is the scan's own header."""
    tables = dict(_standard_tables())
    for segment in header:
        if segment.startswith(_TABLES):
            tables.update(_tables(segment))
    blocks = []
    for choice, shape in zip(header[-1][6::2], sampling, strict=False):
        pair = [tables.get(name, b"") for name in (choice >> 4, 16 + (choice & 15))]
        count = (shape >> 4) * (shape & 15) if len(sampling) > 1 else 1
        blocks += [b"".join(table.ljust(_TABLE_SIZE, b"\0") for table in pair)] * count
    return blocks


def trimmed(coded: bytes, blocks: Sequence[bytes], units: int, interval: int) -> bytes | None:
    """The scan that starts `coded`, without stray bytes. None if it is not whole and in step."""
    if not blocks or not units:
        return None
    if len(set(blocks)) == 1:  # Then no block shows its place in a unit.
        blocks, units, interval = blocks[:1], units * len(blocks), interval * len(blocks)
    tables, parts, start = b"".join(blocks), [], 0
    for number, first in enumerate(range(0, units, interval or units)):
        if number:
            parts.append(bytes((0xFF, 0xD0 + (number - 1) % 8)))
            if coded[start - 2 : start] != parts[-1]:
                return None
        marker = _MARKER.search(coded, start)
        stop = marker.start() if marker else len(coded)
        run = coded[start:stop].rstrip(b"\xff").replace(b"\xff\0", b"\xff")
        if not (length := _length(run, tables, min(interval or units, units - first))):
            return None
        parts.append(run[:length].replace(b"\xff", b"\xff\0"))
        start = stop + 2
    return b"".join(parts)


def _length(run: bytes, tables: bytes, units: int) -> int | None:
    """How many bytes these units take, if the rest are stray."""
    done, bit = _kernel.walk(run, tables, 0, units)
    length = -(-bit // 8)
    # One byte over and over, where the last blocks were lost, can be read as blocks.
    if done < units or run[length - 1 : length] * 4 in run[max(length - 4, 0) : length + 3]:
        return None
    if len(run) - length <= FEW_BYTES:
        return length if length == len(run) or len(_filling(run, bit)) < 2 else None
    more, end = _kernel.walk(run, tables, bit, 8 * len(run))
    goes_on = more and 8 * len(run) - end < 8 and len(_filling(run, end)) < 2
    return None if goes_on or "0" in _filling(run, bit) else length


def _filling(run: bytes, bit: int) -> set[str]:
    """The digits from this bit to the end of its byte."""
    return set(f"{run[bit // 8]:08b}"[bit % 8 :]) if bit % 8 else set()


def _tables(segment: bytes) -> dict[int, bytes]:
    tables, start = {}, 4
    while start < len(segment):
        stop = start + 17 + sum(segment[start + 1 : start + 17])
        tables[segment[start]] = segment[start + 1 : stop][:_TABLE_SIZE]
        start = stop
    return tables


@functools.cache
def _standard_tables() -> dict[int, bytes]:
    """Frames of Motion JPEG leave these out. libjpeg writes them by default."""
    data = simplejpeg.encode_jpeg(np.zeros((1, 1, 3), np.uint8))
    tables: dict[int, bytes] = {}
    for found in re.finditer(_TABLES, data):
        length = int.from_bytes(data[found.end() : found.end() + 2])
        tables |= _tables(data[found.start() : found.end() + length])
    return tables
