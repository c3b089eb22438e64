"""An archive's file in pieces: by ranges, or as an open file."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import BinaryIO

from isal.isal_zlib import crc32

from feedline.core.limits import RECORD
from feedline.storage import files
from feedline.storage.archives import members
from feedline.storage.archives.members import Member, damaged_error
from feedline.storage.archives.methods import STORED, decompressor, unpack
from feedline.storage.cache.copies import local_copy
from feedline.storage.cache.mapped import LostError
from feedline.storage.identity import identity
from feedline.storage.names import File, changed_error, public_name, too_large_error
from feedline.storage.ranges import Pairs
from feedline.storage.recent import Recent
from feedline.storage.seekable import Seekable

_FIRST_PIECE, _LAST_PIECE = 64 * 1024, 4 << 20
_UNPACKED_PIECE = 1 << 20
_WORTH_A_COPY = 256 * 1024  # To reach a range that ends sooner, unpacking costs no more.

_starts: Recent[int] = Recent(4096)


def read_ranges(wanted: dict[File, Pairs]) -> list[list[bytes]]:
    """Ranges of each file, which must be sorted and lie within it."""
    found = members.find([file.path for file in wanted])
    for file in wanted:
        if file.path not in found or found[file.path].file != file:
            raise changed_error(file.path)
    return files.for_files(
        lambda file: ranges_of(found[file.path], wanted[file]), [*wanted], [*found]
    )


def ranges_of(member: Member, ranges: Pairs) -> list[bytes]:
    """Only a file that is read whole can be held to its checksum."""
    if [*ranges] == [(0, member.file.size)]:
        return members.read_rows(member.archive, [member.row])
    if member.entry.method == STORED:
        return _as_stored(member, ranges)
    if max(at + size for at, size in ranges) > _WORTH_A_COPY:
        key, opener = f"member {identity(member.file)}", functools.partial(open_file, member)
        with contextlib.suppress(LostError), local_copy(key, opener, member.file.size) as copy:
            if copy:
                return copy.read_ranges(ranges)
    chunks, start, held = [], 0, b""  # Ranges may overlap, and a step back would start again.
    with open_file(member) as file:
        for at, size in ranges:
            start, held = at, held[at - start :]
            file.seek(at + len(held))
            held += file.read(max(0, size - len(held)))
            chunks.append(held[:size])
    return chunks


def open_file(member: Member) -> BinaryIO:
    return io.BufferedReader(_Opened(member), _FIRST_PIECE)


def _as_stored(member: Member, ranges: Pairs) -> list[bytes]:
    archive = member.archive
    if (start := _starts.get(key := (archive.file, member.row))) is None:
        _starts.put(key, start := members.data_starts(archive, [member.row])[0])
    return files.read_ranges([(archive.file, start + at, size) for at, size in ranges])


def _stored_pieces(member: Member, start: int) -> Iterator[bytes]:
    """They grow, since many readers want only a file's start."""
    size, stop = _FIRST_PIECE, member.entry.packed
    while start < stop:
        yield from _as_stored(member, [(start, min(size, stop - start))])
        start, size = start + size, min(4 * size, _LAST_PIECE)


def _unpacked_pieces(member: Member) -> Iterator[bytes]:
    """They end early if the data is damaged."""
    unpacker, left = decompressor(member.entry.method), member.file.size
    packed = _stored_pieces(member, 0)
    while left and not unpacker.eof:
        data = next(packed, None) if unpacker.needs_input else b""
        if piece := unpack(unpacker, data or b"", min(left, _UNPACKED_PIECE)):
            left -= len(piece)
            yield piece
        elif data is None or piece is None:
            return


def _checked_pieces(member: Member) -> Iterator[bytes]:
    """All of a file. Its last piece is given only if the checksum is right."""
    entry, crc, left = member.entry, 0, member.file.size
    if max(entry.size, entry.packed) <= min(_FIRST_PIECE, RECORD.value):
        yield from members.read_rows(member.archive, [member.row])
    for piece in _stored_pieces(member, 0) if entry.method == STORED else _unpacked_pieces(member):
        crc, left = crc32(piece, crc), left - len(piece)
        if not left and crc != entry.crc:
            break
        yield piece
    raise damaged_error(member.file.path)  # Nobody asks for a piece after the last.


class _Opened(Seekable):
    """A step back in a compressed file starts it again."""

    def __init__(self, member: Member) -> None:
        self.name, self._member = public_name(member.file.path), member
        self._is_stored = member.entry.method == STORED
        self._start, self._held, self._pieces = 0, b"", _checked_pieces(member)

    def length(self) -> int:
        return self._member.file.size

    def piece(self, offset: int, size: int) -> bytes:
        if offset >= self.length():
            return b""
        self.raise_fault()
        is_far = offset > self._start + len(self._held) + _FIRST_PIECE
        if self._is_stored and offset and (is_far or offset < self._start):
            self._start, self._held = offset, b""
            self._pieces = _stored_pieces(self._member, offset)
        elif offset < self._start:
            self._start, self._held, self._pieces = 0, b"", _checked_pieces(self._member)
        with self.keeping_faults():
            while offset >= self._start + len(self._held):
                self._start, self._held = self._start + len(self._held), next(self._pieces)
        return self._held[offset - self._start : offset - self._start + size]

    def readall(self) -> bytes:
        if self.length() - self._position > RECORD.value:
            raise too_large_error(self._member.file.path, self.length())
        size = min(self.length(), _UNPACKED_PIECE)
        return b"".join(iter(functools.partial(self.read, size), b""))
