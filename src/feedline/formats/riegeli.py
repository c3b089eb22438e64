"""Riegeli's chunks, of which ArrayRecord's files are made.

A chunk is a header and a group of records. A marker interrupts it at every 64 KiB of the file.
"""

import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.formats._kernel import riegeli_hash
from feedline.formats.refusals import too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
BLOCK = 1 << 16

_MARKER = 24
# Its own hash, the data's size and hash, the type in the low byte of the count, the decoded size.
_HEADER = struct.Struct("<5Q")
_SIMPLE, _TRANSPOSED = b"rt"
_NONE, _BROTLI, _SNAPPY, _ZSTD = b"\0bsz"


class Group(NamedTuple):
    values: bytes
    bounds: Any  # Where each record starts in those, and the last ends.

    def record(self, number: int) -> bytes:
        return self.values[self.bounds[number] : self.bounds[number + 1]]


def decode(stored: bytes, offset: int, path: str, limit: int) -> Group:
    """The chunk at the start of `stored`, which lies at `offset` of its file."""
    if -offset % BLOCK < len(stored):
        view, first = memoryview(stored), -offset % BLOCK
        pieces = (view[at + _MARKER : at + BLOCK] for at in range(first, len(view), BLOCK))
        stored = b"".join([view[:first], *pieces])
    try:
        own_hash, size, data_hash, kind_and_count, decoded = _HEADER.unpack_from(stored)
        data, count = memoryview(stored)[_HEADER.size : _HEADER.size + size], kind_and_count >> 8
        if own_hash != riegeli_hash(stored[8 : _HEADER.size]) or data_hash != riegeli_hash(data):
            raise ValueError("its checksum is wrong")
        if kind_and_count & 0xFF == _TRANSPOSED:
            raise FeedlineError(
                f"{path} was written with the option 'transpose', which Feedline cannot read. "
                "Write it again without that."
            )
        if kind_and_count & 0xFF != _SIMPLE:
            raise ValueError("it holds no records")
        if decoded + count > limit:
            raise too_large(path, f"the group of records at byte {offset:,}", decoded + count)
        length, at = _varint(data, 1)
        values = _unpacked(data[0], data[at + length :], decoded)
        bounds: Any = (0, decoded)
        if count != 1:
            sizes = varints(_unpacked(data[0], data[at : at + length], 10 * count))
            bounds = np.concatenate([[0], sizes.cumsum()])
        if len(bounds) != count + 1 or not len(values) == decoded == bounds[-1]:
            raise ValueError("its sizes do not add up")
        return Group(values, bounds)
    except (ValueError, IndexError, struct.error, zstd.ZstdError) as error:
        raise damaged(path, f"at the chunk at byte {offset:,}, {error}") from None


def damaged(path: str, cause: str) -> FeedlineError:
    return FeedlineError(f"{path} is damaged: {cause}. Copy it again.")


def varints(data: bytes) -> Array:
    """All the numbers in some bytes. Each byte has seven bits of one, and says if more follow."""
    codes = np.frombuffer(data, np.uint8)
    if not len(lasts := np.flatnonzero(codes < 128)):
        return lasts
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    places = np.arange(lasts[-1] + 1) - firsts.repeat(lasts + 1 - firsts)
    return np.add.reduceat((codes[: len(places)] & 127).astype(np.int64) << 7 * places, firsts)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 127) << shift
        if data[(at := at + 1) - 1] < 128:
            break
    return number, at


def _unpacked(compression: int, data: memoryview, most: int) -> bytes:
    if compression == _NONE:
        return bytes(data)
    size, at = _varint(data, 0)
    if size > most:
        raise ValueError("its sizes do not add up")
    if compression == _ZSTD:
        return zstd.ZstdDecompressor().decompress(data[at:], size)
    if compression not in (_BROTLI, _SNAPPY):
        raise ValueError(f"its compression, {compression}, is unknown")
    try:
        import cramjam
    except ImportError as error:
        raise FeedlineError(
            f"Records that are compressed with Brotli or Snappy need cramjam on every worker "
            f"({error}). Run `pip install 'feedline[array_record]'`."
        ) from None
    unpack = cramjam.brotli.decompress_into
    unpack = cramjam.snappy.decompress_raw_into if compression == _SNAPPY else unpack
    try:
        return bytes((result := memoryview(bytearray(size)))[: unpack(data[at:], result)])
    except cramjam.DecompressionError as error:
        raise ValueError(error) from None
