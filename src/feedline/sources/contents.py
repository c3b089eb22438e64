"""The bytes in a file, which may be compressed or remote: in order, or from any place."""

import contextlib
import functools
import hashlib
import io
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

from feedline.core.errors import FeedlineError
from feedline.core.settings import size_text
from feedline.formats.refusals import cut_short
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Source
from feedline.sources.versions import open_part
from feedline.storage import disk
from feedline.storage.cache.cache import how_to_make_room
from feedline.storage.cache.copies import local_copy
from feedline.storage.cache.mapped import LostError
from feedline.storage.cache.space import Space
from feedline.storage.compression import SUFFIXES, unpacked
from feedline.storage.files import (
    File,
    changed_error,
    in_parallel,
    is_pipe,
    is_remote,
    open_file,
    read_ranges,
    refuse_a_change,
    shown,
)
from feedline.storage.handles import Handle
from feedline.storage.identity import identity
from feedline.storage.names import is_member
from feedline.storage.ranges import Pairs, Ranges
from feedline.storage.recent import Recent

HEAD_BYTES = 512
_PROBE_BYTES = 16 * 1024  # At each end. That is more than the zeros that end a tar.
_CHUNK_BYTES = 1 << 20
# A copy that is evicted this often, each time within so many blocks of its last use, does not fit
# beside the others that are in use. To make it again and again would cost more than to do without.
_EVICTIONS, _BLOCKS = 2, 64

log = logging.getLogger("feedline")

_warning = threading.Lock()
_blocks = itertools.count()
_uses: Recent[tuple[int, int]] = Recent(4096)  # Of a copy: the last block, and its evictions.
_readers: Recent[BinaryIO] = Recent(8)  # Compressed files with no copy, where they were left.
_mappings: weakref.WeakKeyDictionary[Source, disk.Mappings] = weakref.WeakKeyDictionary()


class Contents(NamedTuple):
    file: File
    compression: str | None
    size: int  # Unpacked.
    is_on_disk: bool  # And plain. It is kept, since a block may ask it of thousands.

    @classmethod
    def of(cls, file: File, compression: str | None, size: int) -> "Contents":
        is_on_disk = file.path[:1] == "/" and not (compression or is_member(file))
        return cls(file, compression, size, is_on_disk)


class Probe(NamedTuple):
    digest: bytes
    head: bytes


def read_head(file: File, size: int = HEAD_BYTES) -> bytes:
    return read_ranges([(file, 0, min(size, file.size))])[0]


def probe(file: File) -> Probe:
    """A digest of a file's size and its two ends, which tells files apart at little cost."""
    first = min(_PROBE_BYTES, file.size)
    last = min(_PROBE_BYTES, file.size - first)
    head, tail = read_ranges([(file, 0, first), (file, file.size - last, last)])
    return Probe(hashlib.sha256(b"%d %b%b" % (file.size, head, tail)).digest()[:16], head)


def refuse_unwritten(path: str, size: int) -> None:
    """Plain records may be none at all, but these kinds of file have a header even then."""
    if not (size or is_pipe(path)) and shown(path).lower().endswith((*SUFFIXES, ".zlib", ".npy")):
        raise cut_short(shown(path), 0, "with no header")


def open_in_order(
    source: str | Part, compression: Callable[[bytes], str | None], head_size: int = HEAD_BYTES
) -> BinaryIO:
    """Any file or pipe, or a stream's part, unpacked as `compression` says of its first bytes."""
    path = source if isinstance(source, str) else source.path
    file = open_file(source) if isinstance(source, str) else open_part(source)
    try:
        head = file.read(head_size)
        refuse_unwritten(path, len(head))
        if file.seekable():
            file.seek(0)
        else:
            file = io.BufferedReader(_Rejoined(head, file))
        return unpacked(file, kind, path) if (kind := compression(head)) else file
    except BaseException:
        file.close()
        raise


@contextlib.contextmanager
def open_to_scan(file: File, compression: str | None, copy_remote: bool) -> Iterator[BinaryIO]:
    """The contents, by way of the cache if they must be unpacked, so that that is done once."""
    opener = functools.partial(_unchanged, file, compression)
    with contextlib.ExitStack() as stack:
        copy = None
        if compression or (copy_remote and is_remote(file.path)):
            key = _copy_key(file, compression)
            copy = stack.enter_context(local_copy(key, opener, file.size, whole=True))
        yield io.BufferedReader(copy) if copy else stack.enter_context(opener())


def size_at_end(stream: BinaryIO) -> int:
    if stream.seekable():
        return stream.seek(0, os.SEEK_END)
    while stream.read(_CHUNK_BYTES):
        pass
    return stream.tell()


@dataclass(frozen=True)
class BlockReader:
    """Reads ranges of a block's files. One that is no longer that version is refused."""

    contents: Sequence[Contents]
    source: Source
    places: Places

    @property
    def lazy(self) -> Collection[str | int]:
        # To step back in a compressed file may mean to unpack it again.
        is_read_now = self.places.lazy and any(each.compression for each in self.contents)
        return () if is_read_now else self.places.lazy

    @functools.cached_property
    def files(self) -> tuple[File, ...]:
        return tuple(map(attrgetter("file"), self.contents))

    @property
    def is_on_disk(self) -> bool:
        return all(map(attrgetter("is_on_disk"), self.contents))

    def handles(self, ranges: Ranges) -> list[Handle]:
        return [
            Handle(
                size,
                functools.partial(replace(self, contents=[contents])._within, offset),
                (contents.file, offset),
            )
            for contents, pairs in zip(self.contents, ranges.by_file(), strict=True)
            for offset, size in pairs
        ]

    def each(self, ranges: Ranges) -> list[bytes]:
        chunks: list[bytes] = self._read(ranges, joined=False)
        return chunks

    def joined(self, ranges: Ranges) -> bytes:
        data: bytes = self._read(ranges, joined=True)
        return data

    def _within(self, start: int, pairs: Pairs) -> list[bytes]:
        return self.each(Ranges.of([[(start + offset, size) for offset, size in pairs]]))

    def _read(self, ranges: Ranges, joined: bool) -> Any:
        ranges.refuse_beyond(files := self.files, [*map(attrgetter("size"), self.contents)])
        if (limit := self.places.max_bytes) is not None and ranges.sizes.sum() > limit:
            raise FeedlineError("These records are too large to be read together.")
        if self.is_on_disk:
            mappings = _mappings_of(self.source)
            return disk.read_ranges(files, ranges, joined=joined, mappings=mappings)
        wanted = list(zip(self.contents, ranges.by_file(), strict=True))
        chunks = itertools.chain.from_iterable(_from_anywhere(wanted, self.places.whole_files))
        return b"".join(chunks) if joined else list(chunks)


def _mappings_of(source: Source) -> disk.Mappings:
    """They go with their source, or a file that was deleted would keep its space for good."""
    return _mappings.get(source) or _mappings.setdefault(source, disk.Mappings())


def _from_anywhere(wanted: list[tuple[Contents, Pairs]], copy_remote: bool) -> list[list[bytes]]:
    block, results = next(_blocks), {}
    uncopied = []
    for number, (contents, ranges) in enumerate(wanted):
        if contents.compression or is_remote(contents.file.path):
            if (chunks := _from_copy(contents, ranges, block, make=False)) is not None:
                results[number] = chunks
            elif contents.compression or copy_remote:
                uncopied.append(number)

    def copy_and_read(number: int) -> None:
        contents, ranges = wanted[number]
        if (chunks := _from_copy(contents, ranges, block, make=True)) is not None:
            results[number] = chunks
        elif contents.compression:
            results[number] = _in_one_pass(contents, ranges)

    in_parallel(copy_and_read, uncopied)
    rest = [(n, each.file, ranges) for n, (each, ranges) in enumerate(wanted) if n not in results]
    found = iter(read_ranges([(file, *span) for _, file, ranges in rest for span in ranges]))
    for number, _, ranges in rest:
        results[number] = list(itertools.islice(found, len(ranges)))
    return [results[number] for number in range(len(wanted))]


def _from_copy(contents: Contents, ranges: Pairs, block: int, make: bool) -> list[bytes] | None:
    file, compression, size, _ = contents
    if compression and not is_remote(file.path):
        refuse_a_change(file)
    key = _copy_key(file, compression)
    history = (Space.current().folder, key)
    last_block, evictions = _uses.get(history) or (0, -1)
    if block - last_block > _BLOCKS:
        evictions = -1
    evictions += make
    # To lack a copy once costs one pass, as making it would. Only a file that is asked for again
    # and again is slow without one.
    if make and compression and evictions >= _EVICTIONS:
        with _warning:  # Or threads that arrive together would each warn.
            _warn_no_room(Space.current())
    opener = functools.partial(_unchanged, file, compression)
    with local_copy(key, opener if make and evictions < _EVICTIONS else None, size) as copy:
        if make or copy:
            _uses.put(history, (block, max(evictions, 0)))
        try:
            return copy.read_ranges(ranges) if copy and copy.size == size else None
        except LostError:
            return None


def _in_one_pass(contents: Contents, ranges: Pairs) -> list[bytes]:
    """The reader stays open, so a file that is read in order is still unpacked only once."""
    rows = sorted(range(len(ranges)), key=ranges.__getitem__)
    chunks = [b""] * len(ranges)
    reader = _readers.pop(contents.file)
    if reader and rows and reader.tell() > ranges[rows[0]][0]:
        reader.close()
        reader = None
    reader = reader or _open(contents.file, contents.compression)
    try:
        start, held = reader.tell(), b""  # Ranges may repeat or overlap.
        for row in rows:
            offset, size = ranges[row]
            while (gap := offset - reader.tell()) > 0 and reader.read(min(gap, _CHUNK_BYTES)):
                pass
            start, held = offset, held[offset - start :]
            held += reader.read(max(0, size - len(held)))
            if len(held) < size:
                raise changed_error(contents.file.path)
            chunks[row] = held[:size]
        refuse_a_change(contents.file)
    except BaseException:
        reader.close()
        raise
    for evicted in _readers.put(contents.file, reader):
        evicted.close()
    return chunks


def _open(file: File, compression: str | None) -> BinaryIO:
    stream = open_file(file.path)
    return unpacked(stream, compression, file.path) if compression else stream


@contextlib.contextmanager
def _unchanged(file: File, compression: str | None) -> Iterator[BinaryIO]:
    """The version is checked last, so that it vouches for every byte that was read."""
    with _open(file, compression) as stream:
        yield stream
    refuse_a_change(file)


def _copy_key(file: File, compression: str | None) -> str:
    return f"{compression or 'plain'} contents of {identity(file)}"


@functools.cache
def _warn_no_room(space: Space) -> None:
    log.warning(
        "The compressed files in use do not fit unpacked in the cache %s, of %s, so reading them "
        "out of order is slow. %s. Or read fewer at a time with shuffle(window_files=N), or pass "
        "stream=True.",
        space.folder,
        size_text(space.limit),
        how_to_make_room(space),
    )


class _Rejoined(io.RawIOBase):
    """A file that cannot seek, with the bytes that were taken from its start put back."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest
        self._read = getattr(rest, "read1", rest.read)  # Takes what a pipe has, without waiting.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._rest.close()
