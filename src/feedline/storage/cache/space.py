"""The cache's folder: what lies in it, and how it stays within its limit.

Each kind of entry has a subfolder. A ledger holds their totals, so that storing costs the same
however many entries there are. Room is entered in the ledger before it is used, so a kill can only
leave a total too high, and a kind is counted afresh before any of it is evicted. A file that is
being written lies in `partial`, locked by its writer and as long as the room that it was given.
"""

import contextlib
import errno
import functools
import hashlib
import math
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from feedline.core.settings import cache_folder, cache_limit
from feedline.storage.cache import locks

KINDS = ("partial", "copies", "records", "indexes")  # In the order of eviction.
TEMPORARY = "-temporary"
HOLDERS = "holders"  # In a store of records, the file that its users lock.
LEDGER_SECONDS = 10.0

# The user may name any folder, so nothing is counted or removed unless it has such a name.
_OURS = re.compile(r"[0-9a-f]{40}(-[a-z]+)?\.feedline")
_LEDGER = struct.Struct(f"<d{len(KINDS)}q")  # When all kinds were last counted, and their totals.
_RECOUNT_SECONDS = 600
_BLOCK = 4096
_LEFT_FREE = 1 << 30  # Or a twentieth of a small disk. The trainer's checkpoints may lie there.
_SETTINGS = ("FEEDLINE_CACHE", "FEEDLINE_CACHE_SIZE", "XDG_CACHE_HOME", "HOME")

_frozen_ledgers: set[str] = set()


class Entry(NamedTuple):
    last_used: int
    path: str
    size: int


class Space(NamedTuple):
    folder: str
    limit: int

    @classmethod
    def current(cls) -> "Space":
        return _space(*map(os.environ.get, _SETTINGS))

    def path(self, kind: str, key: str | bytes, mark: str = "") -> str:
        return f"{self.folder}/{kind}/{name_of(key).hex()}{mark}.feedline"

    def prepare(self, kind: str) -> None:
        if not os.path.isdir(folder := f"{self.folder}/{kind}"):
            os.makedirs(folder, exist_ok=True)

    def spare_on_disk(self) -> float:
        """How many more bytes the disk may be given. It is below 0 if some should be given back."""
        disk = os.statvfs(self.folder)
        if not disk.f_blocks:  # Some file systems do not say.
            return math.inf
        return disk.f_bavail * disk.f_frsize - min(disk.f_blocks * disk.f_frsize // 20, _LEFT_FREE)

    def unwritten(self) -> int:
        """The room that partial files have been given, and have yet to take from the disk."""
        total = 0
        for entry in self.entries("partial"):
            with contextlib.suppress(OSError):
                total += max(0, entry.size - 512 * os.stat(entry.path).st_blocks)
        return total

    def turn(self, kind: str, key: str) -> contextlib.AbstractContextManager[None]:
        """Wait for whoever is making this entry."""
        with contextlib.suppress(OSError):
            self.prepare("partial")
        return locks.turn(self.path("partial", f"{kind} {key}", "-lock"))

    def entries(self, kind: str) -> list[Entry]:
        found = []
        for item in _scan(f"{self.folder}/{kind}"):
            if _OURS.fullmatch(item.name):
                with contextlib.suppress(OSError):
                    files = _scan(item.path) if kind == "records" else [item]
                    size = sum(on_disk(file.stat().st_size) for file in files)
                    # A folder is accessed by this very count.
                    used = item.stat().st_mtime_ns if kind == "records" else item.stat().st_atime_ns
                    found.append(Entry(used, item.path, size))
        return found

    def remove(self, kind: str, path: str) -> bool:
        """Remove an entry, unless it is being written or is a store that is in use."""
        try:
            if kind in ("copies", "indexes"):  # Those who have it open keep their bytes.
                os.unlink(path)
                return True
            is_store = kind == "records"
            held = locks.try_lock(f"{path}/{HOLDERS}" if is_store else path, create=is_store)
            if held is None:
                return False
            try:
                if is_store:
                    _empty_store(path)
                else:
                    os.unlink(path)
            finally:
                locks.unlock(held)
        except OSError:
            with contextlib.suppress(OSError):
                os.rmdir(path)  # An empty store, where nothing can be locked.
            return not os.path.lexists(path)
        return True

    def abandoned(self) -> list[tuple[str, str]]:
        """The kind and path of each entry that is of no use once its processes have ended."""
        return [
            (kind, item.path)
            for kind in ("partial", "records")
            for item in _scan(f"{self.folder}/{kind}")
            if _OURS.fullmatch(item.name) and (kind == "partial" or TEMPORARY in item.name)
        ]

    @contextlib.contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        path = f"{self.folder}/ledger.feedline"
        try:
            descriptor = locks.lock(path, 0 if path in _frozen_ledgers else LEDGER_SECONDS)
        except TimeoutError:
            _frozen_ledgers.add(path)  # It is waited for once, not at every store.
            raise
        try:
            _frozen_ledgers.discard(path)
            yield Ledger(self, descriptor)
        finally:
            locks.unlock(descriptor)


class Ledger:
    """The totals, while they are locked."""

    def __init__(self, space: Space, descriptor: int) -> None:
        self._space, self._descriptor = space, descriptor
        saved = os.pread(descriptor, _LEDGER.size + 1, 0)
        self._counted, *totals = _LEDGER.unpack(saved.ljust(_LEDGER.size, b"\0")[: _LEDGER.size])
        self._totals: dict[str, int] = dict(zip(KINDS, totals, strict=True))
        if not self._counted or min(totals) < 0:
            self.recount()
        self._spare = space.spare_on_disk() - self._totals["partial"]  # At the least.

    def add(self, kind: str, size: int) -> None:
        self._totals[kind] = max(0, self._totals[kind] + size)
        os.pwrite(self._descriptor, _LEDGER.pack(self._counted, *self._totals.values()), 0)

    def recount(self) -> None:
        self._counted = time.time()
        for kind in KINDS:
            self._count(kind)

    def make_room(self, size: int, purpose: str, victims: Sequence[str] = KINDS[1:]) -> bool:
        """Evict `victims` until `size` more bytes of the kind `purpose` fit. Say if they do.

        If it is the disk that lacks the room, that is an OSError.
        """
        limit = self._space.limit
        if self._excess(size) <= 0 or size > limit:
            return size <= limit
        for kind, path in self._space.abandoned():
            self._space.remove(kind, path)
        self._spare = self._space.spare_on_disk() - self._space.unwritten()
        if not 0 <= time.time() - self._counted < _RECOUNT_SECONDS:
            self.recount()  # People remove files too.
        self._count("partial")
        self._count("records")
        # Nothing is evicted in vain when others have filled the disk.
        if size > self._spare + sum(self._totals[kind] for kind in victims):
            victims = ()
        for kind in victims:
            # An index costs far more to make, byte for byte: nothing else takes all its room.
            kept = limit // 2 if kind == "indexes" != purpose else 0
            if self._excess(size) > 0 and self._totals[kind] > kept:
                self._evict(kind, size, kept)
        if size > self._spare:
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        return self._excess(size) <= 0

    def is_crowded(self, size: int, own: int = 0) -> bool:
        """Whether only others' partial files keep `size` more bytes out. That shortage passes.

        `own` is the room that the asker's partial file has.
        """
        return self._excess(size) <= self._totals["partial"] - own

    def _evict(self, kind: str, size: int, kept: int) -> None:
        entries = sorted(self._count(kind))
        if self._excess(size) <= 0:
            return
        # Freeing a share of them spreads the cost of counting over many stores.
        spare, removed = len(entries) // 10, 0
        for entry in entries:
            if self._totals[kind] <= kept or (self._excess(size) <= 0 and removed >= spare):
                break
            if self._space.remove(kind, entry.path):
                self._totals[kind] -= entry.size
                self._spare += entry.size
                removed += 1
        self.add(kind, 0)

    def _count(self, kind: str) -> list[Entry]:
        entries = self._space.entries(kind)
        self._totals[kind] = 0
        self.add(kind, sum(entry.size for entry in entries))
        return entries

    def _excess(self, size: int) -> float:
        return float(size - min(self._space.limit - sum(self._totals.values()), self._spare))


@functools.lru_cache(maxsize=1)
def _space(*settings: str | None) -> Space:
    """Working it out takes longer than reading a small file's index."""
    return Space(os.path.abspath(cache_folder()), cache_limit())


def name_of(key: str | bytes) -> bytes:
    """An entry's name, which shows no URL. It may be given in place of the key."""
    if isinstance(key, bytes):
        return key
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:20]


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _empty_store(path: str) -> None:
    # A newcomer makes new holders as soon as the old are gone, so the folder moves away first.
    doomed = f"{os.path.dirname(path)}/{os.urandom(20).hex()}{TEMPORARY}.feedline"
    os.rename(path, doomed)
    shutil.rmtree(doomed)


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError:
        return []
