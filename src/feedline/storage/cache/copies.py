"""Unpacked, decoded and downloaded files in the cache. No byte of one is used unchecked.

Layout: the contents, the XXH3 of each page of them, their size as a little-endian uint64, and the
XXH3 of the entry's key. A reader checks only the pages that it takes.
"""

import contextlib
import io
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import xxhash

from feedline.storage.cache.cache import Draft, mark_used, open_entry, warn_full
from feedline.storage.cache.mapped import LostError, map_entry
from feedline.storage.cache.space import Space, on_disk
from feedline.storage.ranges import Pairs

FORMAT_VERSION = 2

_PAGE = 4096
_SUM = 8
_END = struct.Struct("<Q8s")
_CHUNK_BYTES = 256 * _PAGE
_RETRY_SECONDS = 300

Opener = Callable[[], contextlib.AbstractContextManager[BinaryIO]]  # Of a buffered file.

_refused: dict[tuple[Space, str], float] = {}  # When each copy last failed.


class Copy(io.RawIOBase):
    """One that turns out damaged, or cannot be read, is removed, and a `LostError` is raised."""

    def __init__(self, file: BinaryIO, key: str) -> None:
        self._file, self._position = file, 0
        with self._faults():
            length = os.fstat(file.fileno()).st_size
            end = os.pread(file.fileno(), _END.size, max(0, length - _END.size))
            self.size, name = _END.unpack(end.ljust(_END.size))
            if (length, name) != (_stored_size(self.size), _name(key)):
                raise LostError

    def read_ranges(self, ranges: Pairs) -> list[bytes]:
        chunks, start, held = [], 0, b""
        with self._faults():
            for offset, size in ranges:
                if not start <= offset <= start + len(held) - size:
                    start = offset - offset % _PAGE
                    held = b"".join(self._pages(start, offset + size))
                chunks.append(held[offset - start : offset - start + size])
        return chunks

    def check(self) -> None:
        with self._faults():
            for _ in self._pages(0, self.size):
                pass

    def mapped(self) -> memoryview:
        """The contents of one that was asked for `whole`."""
        with self._faults():
            return map_entry(self._file)[: self.size]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self.size - self._position)) <= 0:
            return 0
        (buffer[:size],) = self.read_ranges([(self._position, size)])
        self._position += size
        return size

    def close(self) -> None:
        if not self.closed:
            mark_used(self._file)
            self._file.close()
        super().close()

    def _pages(self, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop + -stop % _PAGE, self.size)
        for first in range(start, stop, _CHUNK_BYTES):
            data = os.pread(self._file.fileno(), size := min(_CHUNK_BYTES, stop - first), first)
            sums, place = _sums(data), self.size + first // _PAGE * _SUM
            if len(data) < size or os.pread(self._file.fileno(), len(sums), place) != sums:
                raise LostError
            yield data

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LostError):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._file.name)):
                    os.unlink(self._file.name)  # Unless another process has made it again.
            self.close()
            raise LostError from None


@contextlib.contextmanager
def local_copy(
    key: str, open_source: Opener | None, size: int | None = None, *, whole: bool = False
) -> Iterator[Copy | None]:
    """The bytes of `open_source()` on disk, made once, or None if they cannot be kept.

    Without `open_source`, only a copy that exists is given. `size` is the size to expect. With
    `whole`, a copy that exists is checked at once, and made again if any of it is damaged.
    """
    space, key = Space.current(), f"{FORMAT_VERSION} {key}"
    copy = _opened(open_entry(space, "copies", key), key, whole)
    if copy is None and open_source is not None and _worth_trying(space, key, size or 0):
        with space.turn("copies", key):
            copy = _opened(open_entry(space, "copies", key), key, whole)
            if copy is None and _worth_trying(space, key, size or 0):
                copy = _opened(_written(space, key, open_source, size or 0), key, whole=False)
    with copy or contextlib.nullcontext():
        yield copy


def _opened(file: BinaryIO | None, key: str, whole: bool) -> Copy | None:
    if file is None:
        return None
    try:
        copy = Copy(file, key)
        if whole:
            copy.check()
    except LostError:
        return None
    return copy


def _worth_trying(space: Space, key: str, size: int) -> bool:
    if space.limit and size > space.limit:
        warn_full(space)
    return (
        max(size, 1) <= space.limit
        and time.monotonic() > _refused.get((space, key), -_RETRY_SECONDS) + _RETRY_SECONDS
        and not os.path.exists(space.path("copies", _too_large(space, key)))
    )


def _written(space: Space, key: str, open_source: Opener, size: int) -> BinaryIO | None:
    file, sums = None, []
    with contextlib.closing(Draft(space, "copies", key)) as draft:
        if draft.reserve(size and _stored_size(size)):
            with open_source() as source:
                while (chunk := source.read(_CHUNK_BYTES)) and draft.write(chunk):
                    sums.append(_sums(chunk))
            size = draft.size + len(chunk)
            if not chunk and draft.write(b"".join([*sums, _END.pack(size, _name(key))])):
                file = draft.publish()
            elif on_disk(_stored_size(size)) > space.limit:
                _mark_too_large(space, key)
    if file is None and not draft.is_crowded_out:
        _refused[space, key] = time.monotonic()
    return file


def _sums(data: bytes) -> bytes:
    view, digest = memoryview(data), xxhash.xxh3_64_digest
    return b"".join([digest(view[start : start + _PAGE]) for start in range(0, len(data), _PAGE)])


def _name(key: str) -> bytes:
    return xxhash.xxh3_64_digest(key.encode(errors="surrogatepass"))


def _stored_size(size: int) -> int:
    return size + -(-size // _PAGE) * _SUM + _END.size


def _mark_too_large(space: Space, key: str) -> None:
    # Finding that out has evicted every other copy, so no other process should try.
    with contextlib.suppress(OSError):
        space.prepare("copies")
        os.close(os.open(space.path("copies", _too_large(space, key)), os.O_CREAT, 0o600))


def _too_large(space: Space, key: str) -> str:
    return f"larger than {space.limit}: {key}"
