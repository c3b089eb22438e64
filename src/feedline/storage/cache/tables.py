"""Named arrays in one file of the cache, mapped so that all of a host's workers share one copy.

Layout, little-endian: MAGIC, a uint32 version, the CRC-32 of all that follows, the uint64 length
of a JSON header `{name: [dtype, offset, count]}`, the header, and the arrays. Offsets count from
the header's end, and spaces and zeros keep every array on a multiple of eight bytes.
"""

import contextlib
import itertools
import json
import os
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.storage.cache.cache import Draft, open_entry
from feedline.storage.cache.mapped import map_entry
from feedline.storage.cache.space import Space

Table = dict[str, Array]

MAGIC = b"FEEDLINE"
FORMAT_VERSION = 2
_PREFIX = struct.Struct("<8sIIQ")
_SMALL_BYTES = 4096  # To map so little costs more, in time and in memory, than to read it.


def load(key: str) -> Table | None:
    """The table kept under `key`, or None if it is absent or damaged: it can be made again."""
    return _mapped(open_entry(Space.current(), "indexes", key))


def store(key: str, table: Table) -> Table:
    """Publish a table atomically and return the shared copy, or `table` if the cache is no use."""
    space = Space.current()
    if not space.limit:
        return table
    chunks = _chunks(table)
    if (size := sum(map(len, chunks))) <= _SMALL_BYTES:
        chunks = [b"".join(chunks)]
    with contextlib.closing(Draft(space, "indexes", key)) as draft:
        if draft.reserve(size) and all(map(draft.write, chunks)):
            return _mapped(draft.publish()) or table
    return table


def load_or_build(key: str, build: Callable[[], Table]) -> Table:
    """The table kept under `key`. Of the processes that lack it, one builds and the rest wait."""
    if (table := load(key)) is not None:
        return table
    space = Space.current()
    if not space.limit:
        return build()
    with space.turn("indexes", key):
        table = load(key)
        return store(key, build()) if table is None else table


def serialise(table: Table) -> bytes:
    return b"".join(_chunks(table))


def deserialise(data: bytes | memoryview | Array) -> Table | None:
    """A table of views of `data`, or None if that is damaged or is something else."""
    whole = np.frombuffer(data, np.uint8)
    body = whole[_PREFIX.size :]
    try:
        magic, version, checksum, length = _PREFIX.unpack_from(whole.data)
        if (magic, version) != (MAGIC, FORMAT_VERSION) or checksum != zlib.crc32(body.data):
            return None
        return {
            name: np.frombuffer(body, dtype, count, length + offset)
            for name, (dtype, offset, count) in json.loads(bytes(body[:length])).items()
        }
    except (struct.error, ValueError, TypeError, AttributeError, OverflowError):
        return None


def _mapped(file: BinaryIO | None) -> Table | None:
    if file is None:
        return None
    try:
        with file:
            if os.fstat(file.fileno()).st_size <= _SMALL_BYTES:
                return deserialise(file.read())
            return deserialise(map_entry(file))
    except OSError:
        return None


def _chunks(table: Table) -> list[bytes | memoryview]:
    """The file's parts. The arrays are not copied, since they can be most of a worker's memory."""
    layout, offset = {}, 0
    chunks: list[bytes | memoryview] = []
    for name, array in table.items():
        layout[name] = [array.dtype.str, offset, array.size]
        padding = bytes(-array.nbytes % 8)
        chunks += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding]
        offset += array.nbytes + len(padding)
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    checksum = zlib.crc32(header)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return [_PREFIX.pack(MAGIC, FORMAT_VERSION, checksum, len(header)) + header, *chunks]


def pack_names(names: list[bytes]) -> tuple[Array, Array]:
    """Many strings as two arrays: their bytes, and where each starts and the last ends."""
    bounds = np.fromiter(itertools.chain([0], map(len, names)), "<i8", len(names) + 1)
    np.cumsum(bounds, out=bounds)
    return np.frombuffer(b"".join(names), np.uint8), bounds


def unpack_name(text: Array, bounds: Array, number: int) -> bytes:
    return text[bounds[number] : bounds[number + 1]].tobytes()
