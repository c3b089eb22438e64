"""Files on a disk, with the system's errors put into Feedline's words."""

import contextlib
import errno
import io
import itertools
import operator
import os
import resource
import shutil
import stat as modes
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from feedline.core.errors import FeedlineError
from feedline.storage import _kernel
from feedline.storage.names import (
    UNKNOWN_SIZE,
    File,
    changed_error,
    missing_error,
    shown,
    too_large_error,
)
from feedline.storage.ranges import Ranges, packed

# What tells a write from a change of attributes. An `os.stat_result` costs more than its call.
Status = tuple[int, int, int, int, int, int, int]
status_of = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_mode", "st_uid", "st_gid", "st_nlink"
)

_MAX_MAPPINGS = 8192
_WORTH_MAPPING = 4096  # Bytes in a range. Larger ones would fault a page at a time.
_PIECE_BYTES = 1 << 20
_FIXES = {
    errno.EMFILE: "Raise `ulimit -n` for the workers",
    errno.ENOSPC: "Make room on its disk",
    errno.EDQUOT: "Make room within your quota",
    errno.EACCES: "Check its permissions, and those of the folders above it",
    errno.EISDIR: "Name a file, and not a folder",
    errno.EROFS: "Choose a place that is not read-only",
    errno.EIO: "Check its disk or its mount",
}


@contextlib.contextmanager
def explained(path: str, action: str = "read") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # A ValueError is a name with a NUL in it.
        if isinstance(error, FeedlineError):
            raise
        if isinstance(error, FileNotFoundError) and action == "read":
            raise missing_error(path) from None
        cause, code = getattr(error, "strerror", None) or error, getattr(error, "errno", 0)
        fix = _FIXES.get(code, "Check the name, its permissions and its disk")
        raise FeedlineError(f"Cannot {action} {shown(path)}: {cause}. {fix}.") from None


def described(path: str, status: Status) -> File:
    # The change time catches a file that was replaced by one with its size and date. The
    # kernel reads this version too.
    return File(path, status[0], f"{status[1]} {status[2]}")


def dates(file: File) -> tuple[int, int]:
    """Of the last write, and of the last change of any kind."""
    written, changed = file.version.split()
    return int(written), int(changed)


def stat(path: str) -> File:
    return _regular(path, status_of(status(path)))


def status(path: str) -> os.stat_result:
    """Of anything but a folder."""
    try:  # `with explained` would cost as much as the call.
        found = os.stat(path)
        if modes.S_ISDIR(found.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    except (OSError, ValueError):
        with explained(path):
            raise
    return found


def _regular(path: str, status: Status) -> File:
    # A named pipe's size reads as 0, and its dates change with every write.
    return described(path, status) if modes.S_ISREG(status[3]) else File(path, UNKNOWN_SIZE, "")


class Mappings:
    """Files that stay mapped as long as this lives. Any thread may use it.

    A system call costs several times what copying a small record does. Nothing is evicted, since
    to map files again and again would cost more still: those that find no room are read by calls.
    """

    def __init__(self) -> None:
        self._made: dict[File, object | None] = {}
        # Under `ulimit -v` they would take the room that memory needs.
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        self._capacity = 0 if is_limited else _MAX_MAPPINGS

    def of(self, files: Sequence[File]) -> tuple[object | None, ...]:
        found = tuple(map(self._made.get, files))
        if len(self._made) >= self._capacity or None not in found:
            return found
        for file in files:
            if len(self._made) < self._capacity and file not in self._made:
                self._made[file] = _kernel.map(file)
        return tuple(map(self._made.get, files))


def read_ranges(
    files: Sequence[File],
    ranges: Ranges,
    *,
    joined: bool = False,
    mappings: Mappings | None = None,
) -> Any:
    """The bytes in each range, or all of them `joined`, if each file keeps its version."""
    are_small = mappings and ranges.sizes.sum() <= _WORTH_MAPPING * len(ranges.sizes)
    counts, offsets, sizes = map(packed, ranges)
    found = _kernel.read(
        tuple(files),
        mappings.of(files) if mappings and are_small else (None,) * len(files),
        counts,
        offsets,
        sizes,
        joined,
    )
    if not isinstance(found, tuple):
        return found
    number, fault = found
    if fault == _kernel.CHANGED:
        raise changed_error(files[number].path)
    with explained(files[number].path):
        raise OSError(fault, os.strerror(fault))


def read_file(path: str, limit: int) -> bytes:
    return read_versions([path], limit)[0][0]


def read_versions(paths: Sequence[str], limit: int) -> list[tuple[bytes, File, Status]]:
    """Whole files, each with the version that it had from first to last."""
    for path in paths:
        sys.audit("open", path, None, os.O_RDONLY)  # As `os.open` does, for `code.inputs`.
    found: list[Any] = []
    try:  # No Python runs between the files, since each one's bytes empty the processor's cache.
        found += map(_kernel.read_whole, paths, itertools.repeat(min(limit, sys.maxsize)))
    except (OSError, ValueError):
        with explained(paths[len(found)]):
            raise
    versions = []
    for path, (data, status) in zip(paths, found, strict=True):
        if type(data) is not bytes:
            size = status[0] if status[0] > limit else None
            raise changed_error(path) if data == _kernel.CHANGED else too_large_error(path, size)
        versions.append((data, _regular(path, status), status))
    return versions


def write_file(path: str, source: BinaryIO) -> None:
    folder, name = os.path.split(os.path.realpath(path))
    partial = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.partial")
    with explained(path, "write"):
        os.makedirs(folder, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                shutil.copyfileobj(source, file, _PIECE_BYTES)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, os.path.join(folder, name))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)


class DiskFile(io.FileIO):
    """A file whose end is not believed if it was written to while it was read."""

    def __init__(self, path: str) -> None:
        with explained(path):
            super().__init__(path)
            self._opened = os.fstat(self.fileno())

    def readinto(self, buffer: Any) -> int:
        try:
            count = super().readinto(buffer)
        except OSError:
            with explained(self.name):
                raise
        if not count:
            self._refuse_a_change()
        return count or 0

    def readall(self) -> bytes:
        with explained(self.name):
            data = super().readall()
        self._refuse_a_change()
        return data

    def _refuse_a_change(self) -> None:
        now = os.fstat(self.fileno())
        if status_of(now)[:2] != status_of(self._opened)[:2] and modes.S_ISREG(now.st_mode):
            raise changed_error(self.name)
