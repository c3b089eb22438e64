"""The disk cache: bounded, shared by a host's processes, and never needed for a right answer."""

import contextlib
import errno
import functools
import logging
import os
import time
from typing import BinaryIO, NamedTuple

from feedline.core.settings import size_text
from feedline.storage.cache import locks
from feedline.storage.cache.space import KINDS, Space, on_disk

_FREE_THE_DISK = "Set FEEDLINE_CACHE to a folder on a disk with room, or make room on this one"

log = logging.getLogger("feedline")
_unusable: dict[str, str] = {}  # Folders that could not be written to, each with its fix.


class Amount(NamedTuple):
    bytes: int
    entries: int


class Usage(NamedTuple):
    folder: str
    limit: int
    kinds: dict[str, Amount]  # Of "indexes", "records", "copies" and "partial".

    @property
    def total(self) -> int:
        return sum(amount.bytes for amount in self.kinds.values())


def usage() -> Usage:
    space = Space.current()
    found = {kind: space.entries(kind) for kind in reversed(KINDS)}
    kinds = {kind: Amount(sum(e.size for e in each), len(each)) for kind, each in found.items()}
    return Usage(space.folder, space.limit, kinds)


def clear() -> None:
    """Remove every entry that is not being written or held, and nothing else in the folder."""
    space = Space.current()
    removed = [space.remove(kind, e.path) for kind in KINDS for e in space.entries(kind)]
    if any(removed):
        with contextlib.suppress(OSError), space.ledger() as ledger:
            ledger.recount()


def sweep() -> None:
    """Remove what ended processes left: partial files, and temporary stores of records."""
    space = Space.current()
    for kind, path in space.abandoned():
        space.remove(kind, path)


def open_entry(space: Space, kind: str, key: str | bytes) -> BinaryIO | None:
    if not space.limit:
        return None
    try:
        file = open(space.path(kind, key), "rb")  # noqa: SIM115
    except OSError:
        return None
    mark_used(file)
    return file


def mark_used(file: BinaryIO) -> None:
    """By its time of access, so that its time of writing can show damage."""
    with contextlib.suppress(OSError):
        now = time.time_ns()  # The system's own stamp moves in steps of milliseconds.
        os.utime(file.fileno(), ns=(now, os.fstat(file.fileno()).st_mtime_ns))


class Draft:
    """An entry that is being written. A fault costs a warning, and it takes nothing more."""

    def __init__(self, space: Space, kind: str, key: str | bytes) -> None:
        self._space, self._kind, self._key = space, kind, key
        self._path = space.path("partial", os.urandom(16).hex())
        self._descriptor: int | None = None
        self._room = self.size = 0
        self.is_crowded_out = False  # A copy that can be made once others are done: no fault.

    def reserve(self, size: int) -> bool:
        """Make room for `size` bytes in all."""
        if self._descriptor is not None and size <= self._room:
            return True
        room = on_disk(size)
        try:
            if self._descriptor is None:
                self._space.prepare("partial")
                self._descriptor = locks.lock(self._path, 1)
            with self._space.ledger() as ledger:
                more = room - self._room
                if room <= self._space.limit and ledger.make_room(more, self._kind):
                    ledger.add("partial", more)
                    self._room = room
                    os.ftruncate(self._descriptor, room)
                    return True
                self.is_crowded_out = self._kind == "copies" and ledger.is_crowded(more, self._room)
            if not self.is_crowded_out:
                warn_full(self._space)
        except OSError as error:
            self._warn(error)
        return False

    def write(self, data: bytes | memoryview) -> bool:
        view = memoryview(data)
        if not self.reserve(self.size + len(view)) or self._descriptor is None:
            return False
        try:
            while view:
                count = os.pwrite(self._descriptor, view, self.size)
                view, self.size = view[count:], self.size + count
        except OSError as error:
            self._warn(error)
        return not view

    def publish(self) -> BinaryIO | None:
        """Give the entry its name, and open it. Nothing is synced, so it needs a checksum."""
        if not self.reserve(self.size) or self._descriptor is None:
            return None
        try:
            os.ftruncate(self._descriptor, self.size)
            now = time.time_ns()
            os.utime(self._descriptor, ns=(now, now))
            self._space.prepare(self._kind)
            with self._space.ledger() as ledger:
                ledger.add(self._kind, on_disk(self.size))
                os.replace(self._path, path := self._space.path(self._kind, self._key))
                ledger.add("partial", -self._room)
                self._room = 0
                return open(path, "rb")
        except OSError as error:
            self._warn(error)
        return None

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)  # Its room is found again when the ledger runs out.
            locks.unlock(self._descriptor)
            self._descriptor = None

    def _warn(self, error: OSError) -> None:
        if (folder := self._space.folder) not in _unusable:
            _unusable[folder] = fix_for(error)
            log.warning(
                "Cannot write to the cache %s (%s), so every worker scans for itself, at every "
                "start. %s.",
                folder,
                error.strerror or error,
                _unusable[folder],
            )


def fix_for(error: Exception) -> str:
    """What to do about a fault in writing to the cache."""
    is_full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
    if is_full or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
        return _FREE_THE_DISK
    if getattr(error, "errno", 0) == errno.EMFILE:
        return "Raise `ulimit -n` for the workers"
    return "Set FEEDLINE_CACHE to a writable folder on a local disk"


def how_to_make_room(space: Space) -> str:
    """A higher limit helps only if it is the limit, and not the disk, that keeps entries out."""
    if space.limit and space.folder in _unusable:
        return _unusable[space.folder]
    with contextlib.suppress(OSError):
        used = sum(entry.size for kind in KINDS for entry in space.entries(kind))
        if space.spare_on_disk() + used < space.limit:
            return _FREE_THE_DISK
    return "Raise FEEDLINE_CACHE_SIZE"


@functools.cache
def warn_full(space: Space) -> None:
    log.warning(
        "The cache %s, whose limit is %s, has no room, so some files are scanned or unpacked "
        "again when they are needed. %s.",
        space.folder,
        size_text(space.limit),
        how_to_make_room(space),
    )
