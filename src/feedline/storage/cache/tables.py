"""Named arrays in one file of the cache, mapped so that all of a host's workers share one copy.

Layout, little-endian: MAGIC, a uint32 version, the CRC-32 of all that follows, the uint64 length
of a JSON header `{name: [dtype, offset, count]}`, the header, and the arrays. Offsets count from
the header's end, and spaces and zeros keep every array on a multiple of eight bytes.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, BinaryIO, cast

import numpy as np

from feedline.core.buffers import Array
from feedline.storage.cache import small_tables
from feedline.storage.cache.cache import Draft, open_entry
from feedline.storage.cache.mapped import map_entry
from feedline.storage.cache.space import name_of
from feedline.storage.names import File

Table = dict[str, Array]
Held = Table | bytes  # As it is kept in memory: a `Packed` as its bytes alone.

MAGIC = b"FEEDLINE"
FORMAT_VERSION = 2
_PREFIX = struct.Struct("<8sIIQ")
_START = struct.pack("<8sI", MAGIC, FORMAT_VERSION)
_SMALL_BYTES = 4096  # To map so little costs more, in time and in memory, than to read it.
SMALL_FILE_BYTES = 1 << 20
_PACKED_BYTES = 16 * 1024  # A small file's table that is larger is still mapped from its own file.


class Packed(Mapping[str, Array]):
    """A table that stays serialised. Its arrays would take several times the time and the memory.

    `formats/kernel/picks.c` finds an array in `data` in the same way.
    """

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __getitem__(self, name: str) -> Array:
        data = self.data
        start = _PREFIX.size + _PREFIX.unpack_from(data)[3]
        if not (found := _entry(name)(data, _PREFIX.size, start)):
            raise KeyError(name)
        dtype, offset, count = found.groups()
        return np.frombuffer(data, _dtype(dtype), int(count), start + int(offset))

    def __contains__(self, name: object) -> bool:
        start = _PREFIX.size + _PREFIX.unpack_from(self.data)[3]
        return _entry(name)(self.data, _PREFIX.size, start) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(deserialise(self.data) or ())

    def __len__(self) -> int:
        return len(deserialise(self.data) or ())


def held(table: Table) -> Held:
    return table.data if isinstance(table, Packed) else table


def opened(table: Held) -> Table:
    return cast(Table, Packed(table)) if isinstance(table, bytes) else table


_dtype = functools.cache(np.dtype)


@functools.cache
def _entry(name: str) -> Callable[[bytes, int, int], re.Match[bytes] | None]:
    return re.compile(rb'"%b": \["([^"]+)", (\d+), (\d+)\]' % name.encode()).search


together = small_tables.together

Name = tuple[bytes, bool]  # A table's `name_of`, and whether it is that of a small file.

_used: ContextVar[dict[Name, Table] | None] = ContextVar("used", default=None)


@contextlib.contextmanager
def noting() -> Iterator[dict[Name, Table]]:
    """The tables that are loaded or stored meanwhile, which another host would have to make."""
    token = _used.set(used := dict[Name, Table]())
    try:
        yield used
    finally:
        _used.reset(token)


def is_small(file: File) -> bool:
    """Whether its table is to be asked for as `small`."""
    return file.size <= SMALL_FILE_BYTES


def load(key: str | bytes, small: bool = False) -> Table | None:
    """The table kept under `key`, or None if it is absent or damaged: it can be made again."""
    space, name = small_tables.current_space(), name_of(key)
    if small and (data := small_tables.load(space, name)).startswith(_START):
        return _noted((name, small), opened(data))
    table = _mapped(open_entry(space, "indexes", name))
    return None if table is None else _noted((name, small), table)


def store(key: str | bytes, table: Table, small: bool = False) -> Table:
    """Publish a table atomically and return the shared copy, or `table` if the cache is no use."""
    space, name = small_tables.current_space(), name_of(key)
    _noted((name, small), table)
    if not space.limit:
        return table
    chunks = _chunks(table)
    if (size := sum(map(len, chunks))) <= _PACKED_BYTES:
        chunks = [data := b"".join(chunks)]
        if small and small_tables.store(space, name, data):
            return opened(data)
    with contextlib.closing(Draft(space, "indexes", name)) as draft:
        if draft.reserve(size) and all(map(draft.write, chunks)):
            return _mapped(draft.publish()) or table
    return table


def load_or_build(key: str | bytes, build: Callable[[], Table], small: bool = False) -> Table:
    """The table kept under `key`. Of the processes that lack it, one builds and the rest wait."""
    if (table := load(key, small)) is not None:
        return table
    space, name = small_tables.current_space(), name_of(key).hex()
    if not space.limit:
        return _noted((name_of(key), small), build())
    with small_tables.turn(space, name) if small else space.turn("indexes", name):
        table = load(key, small)
        return store(key, build(), small) if table is None else table


def _noted(name: Name, table: Table) -> Table:
    if (used := _used.get()) is not None:
        used[name] = table
    return table


def serialise(table: Table) -> bytes:
    return table.data if isinstance(table, Packed) else b"".join(_chunks(table))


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
    entries, offset = [], 0
    chunks: list[bytes | memoryview] = []
    for name, array in table.items():
        entries.append(b"%b%d, %d]" % (_entry_start(name, array.dtype), offset, array.size))
        padding = bytes(-(size := array.nbytes) % 8)
        if size <= _SMALL_BYTES:  # A view takes longer to make.
            chunks.append(array.tobytes() + padding)
        else:
            chunks += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding]
        offset += size + len(padding)
    header = b"{%b}" % b", ".join(entries)
    header += b" " * (-len(header) % 8)
    checksum = zlib.crc32(header)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return [_PREFIX.pack(MAGIC, FORMAT_VERSION, checksum, len(header)) + header, *chunks]


@functools.lru_cache(maxsize=256)
def _entry_start(name: str, dtype: "np.dtype[Any]") -> bytes:
    return f'{json.dumps(name)}: ["{dtype.str}", '.encode()


def pack_names(names: list[bytes]) -> tuple[Array, Array]:
    """Many strings as two arrays: their bytes, and where each starts and the last ends."""
    bounds = np.fromiter(itertools.accumulate(map(len, names), initial=0), "<i8", len(names) + 1)
    return np.frombuffer(b"".join(names), np.uint8), bounds


def unpack_name(text: Array, bounds: Array, number: int) -> bytes:
    return text[bounds[number] : bounds[number + 1]].tobytes()
