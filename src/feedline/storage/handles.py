"""A record's field as a file, of which only the ranges that a stage asks for are fetched."""

import functools
import os
import stat as modes
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.storage import disk, files
from feedline.storage.identity import identity
from feedline.storage.names import File, NoRangesError, changed_error, is_remote, on_disk
from feedline.storage.ranges import Pairs
from feedline.storage.seekable import Seekable

Read = Callable[[Pairs], list[bytes]]
Opened = tuple["Handle | bytes", File, disk.Status | None]

_WORTH_A_HANDLE = 16 * 1024  # A smaller member of an archive is read whole, and so is checked.


class Handle(Seekable):
    """`size` bytes, to be read as a file or by `read_ranges`. It has no buffer.

    `read` gets only ranges that lie within them, and must refuse a file that has changed. Unless
    they are in memory, `origin` is their file and their offset in it. `path` is for messages,
    where a sample has named the file.
    """

    def __init__(
        self, size: int, read: Read, origin: tuple[File, int] | None = None, path: str = ""
    ) -> None:
        self.size, self._read, self._origin, self.path = size, read, origin, path

    @property
    def is_remote(self) -> bool:
        return self._origin is not None and is_remote(self._origin[0].path)

    def cache_key(self) -> bytes:
        """For what is worked out from these bytes, such as an index. It changes when they do."""
        if self._origin is None:
            return xxhash.xxh3_128_digest(self.piece(0, self.size))
        name = f"{self._origin[1]} {self.size} {identity(self._origin[0])}"
        return xxhash.xxh3_128_digest(name.encode("utf-8", "surrogatepass"))

    def read_ranges(self, ranges: Pairs) -> list[bytes]:
        """The bytes at each (offset, size), fetched at once. A range stops at the field's end."""
        inside = []
        for offset, size in ranges:
            if offset < 0 or size < 0:  # Like any error of a decoder, it may be the sample's fault.
                raise ValueError(f"cannot read {size} bytes at {offset}")
            inside.append((start := min(int(offset), self.size), min(int(size), self.size - start)))
        with self.keeping_faults():
            if (total := sum(size for _, size in inside)) > RECORD.value:
                raise FeedlineError(f"One read of a record asks for {RECORD.refusal(total)}")
            return self._read(inside) if total else [b""] * len(inside)

    def length(self) -> int:
        return self.size

    def piece(self, offset: int, size: int) -> bytes:
        return self.read_ranges([(offset, size)])[0]

    def read(self, size: int | None = -1) -> bytes:
        data = self.piece(self._position, self.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()


def as_handle(value: Any, path: str = "") -> Handle | None:
    """A new one at its start, for a handle or for bytes."""
    if isinstance(value, Handle):
        return Handle(value.size, value._read, value._origin, path or value.path)
    if isinstance(value, bytes | bytearray | memoryview):
        return Handle(len(data := bytes(value)), functools.partial(_cut, data), path=path)
    return None


def field_named(field: str | int, handles: Sequence[Handle]) -> str:
    """For a message about a bad sample, with the files that the field has named."""
    paths = ", ".join(files.shown(handle.path) for handle in handles if handle.path)
    return f"field {field!r}" + f" ({paths})" * bool(paths)


def open_versions(paths: Sequence[str]) -> list[Opened]:
    """Like `files.read_versions`, but a file is read now only if it cannot be read in part."""
    opened: dict[str, Opened] = {}
    if archived := files.members_among(paths):
        from feedline.storage.archives import methods, pieces

        for path, member in archived.items():
            if member.file.size > _WORTH_A_HANDLE and member.entry.method == methods.STORED:
                read = functools.partial(pieces.ranges_of, member)
                opened[path] = Handle(member.file.size, read, (member.file, 0)), member.file, None
        whole = [path for path in archived if path not in opened]
        opened.update(zip(whole, files.read_versions(whole), strict=True))
    rest = [path for path in paths if path not in opened]
    others = iter(files.for_files(_open_version, rest, rest))
    return [opened.get(path) or next(others) for path in paths]


def _open_version(path: str) -> Opened:
    if is_remote(path):
        file, status = files.stat(path), None
    else:
        with disk.explained(path):
            file = disk.described(on_disk(path), status := disk.status_of(os.stat(on_disk(path))))
    # Without a version, two ranges could be of different contents.
    if file.size <= 0 or not file.version or (status and not modes.S_ISREG(status[3])):
        return files.read_versions([path])[0]
    return Handle(file.size, _FileRanges(file).read, (file, 0)), file, status


class _FileRanges:
    """Those of a whole file. If its server turns out to have none, it is downloaded once."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._whole: bytes | None = None

    def read(self, ranges: Pairs) -> list[bytes]:
        if self._whole is None:
            try:
                return files.read_ranges([(self._file, *span) for span in ranges])
            except NoRangesError:
                ((data, file, _),) = files.read_versions([self._file.path])
            if file != self._file:
                raise changed_error(file.path)
            self._whole = data
        return _cut(self._whole, ranges)


def _cut(data: bytes, ranges: Pairs) -> list[bytes]:
    return [data[offset : offset + size] for offset, size in ranges]
