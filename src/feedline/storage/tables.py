"""Named arrays in one file of the cache, mapped so that all of a host's workers share one copy.

Layout, little-endian: MAGIC, a uint32 version, the CRC-32 of all that follows, the uint64 length
of a JSON header `{name: [dtype, offset, count]}`, the header, and the arrays. Offsets count from
the header's end, and spaces and zeros keep every array on a multiple of eight bytes.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np

from feedline.core.buffers import Array, map_file
from feedline.core.settings import cache_folder

Table = dict[str, Array]

MAGIC = b"FEEDLINE"
FORMAT_VERSION = 1
_PREFIX = struct.Struct("<8sIIQ")

log = logging.getLogger("feedline")


def load(key: str) -> Table | None:
    """The table kept under `key`, or None if it is absent or damaged: it can be made again."""
    try:
        with open(_path(key), "rb") as file:
            data = map_file(file.fileno(), shared=False)
        magic, version, checksum, length = _PREFIX.unpack_from(data.data)
    except (OSError, struct.error):
        return None
    body = data[_PREFIX.size :]
    if (magic, version, checksum) != (MAGIC, FORMAT_VERSION, zlib.crc32(body.data)):
        return None
    return {
        name: np.frombuffer(body, dtype, count, length + offset)
        for name, (dtype, offset, count) in json.loads(bytes(body[:length])).items()
    }


def store(key: str, table: Table) -> Table:
    """Publish a table atomically and return the shared copy, or `table` if the cache is no use."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_serialised(table))
            os.replace(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
    except OSError as error:
        _warn_once(cache_folder(), error.strerror)
    return load(key) or table


def _serialised(table: Table) -> bytes:
    layout, chunks, offset = {}, [], 0
    for name, array in table.items():
        layout[name] = [array.dtype.str, offset, array.size]
        chunks.append(array.tobytes() + bytes(-array.nbytes % 8))
        offset += len(chunks[-1])
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    body = b"".join([header, *chunks])
    return _PREFIX.pack(MAGIC, FORMAT_VERSION, zlib.crc32(body), len(header)) + body


def _path(key: str) -> Path:
    return cache_folder() / "indexes" / hashlib.sha256(os.fsencode(key)).hexdigest()[:40]


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning(
        "Cannot write to the cache %s (%s), so every worker scans for itself, at every start. "
        "Set FEEDLINE_CACHE to a writable folder.",
        folder,
        reason,
    )


def pack_names(names: list[bytes]) -> tuple[Array, Array]:
    """Many strings as two arrays: their bytes, and where each starts and the last ends."""
    bounds = np.cumsum([0, *map(len, names)], dtype="<i8")
    return np.frombuffer(b"".join(names), np.uint8), bounds


def unpack_name(text: Array, bounds: Array, number: int) -> bytes:
    return text[bounds[number] : bounds[number + 1]].tobytes()
