"""Values by key, for `cache()` and seek tables: an SQLite file that a host's workers share.

The write-ahead log lets any of them be killed at any moment. Nothing is synced, so a power cut can
damage the files; a checksum of each key and value turns that into a miss.

A store is a folder, whose name depends on FORMAT_VERSION, so releases that differ keep apart. In
`records.sqlite`, a row's value is the bytes themselves, or where they start in the file `heap`.
"""

import contextlib
import logging
import os
import socket
import sqlite3
import stat
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import xxhash

from feedline.core.settings import size_text
from feedline.storage import _kernel
from feedline.storage.cache import locks
from feedline.storage.cache.cache import fix_for, how_to_make_room
from feedline.storage.cache.heap import Heap
from feedline.storage.cache.space import HOLDERS, KINDS, TEMPORARY, Space

FORMAT_VERSION = 1
BUSY_SECONDS = 10.0
LARGE_BYTES = 32 * 1024  # From here on, a value is mapped and not copied.

_PAGE_BYTES = 16 * 1024
_ROW_BYTES = 32  # What SQLite adds to a key and a value, about.
_KEYS_AT_ONCE = 128
_DROP_ROUNDS = 6  # For each put, so that a store far over its share shrinks without a stall.

Pieces = list[bytes | memoryview]  # A value in parts, which saves the copy that would join them.

log = logging.getLogger("feedline")

_stores: "weakref.WeakSet[RecordStore]" = weakref.WeakSet()
_inherited: list[sqlite3.Connection] = []
_warned: set[str] = set()


class RecordStore:
    """A temporary store lasts while some process has it open, and others until they are evicted.

    Reading waits for no writer. Faults cost one warning and are never raised: whatever is absent
    can be computed again.
    """

    _victims: Sequence[str] = KINDS[1:]  # What may be evicted for its sake.
    _has_heap = True

    def __init__(self, key: str, *, temporary: bool = False) -> None:
        self._space = Space.current()
        owner = f"{FORMAT_VERSION} {self._host()} {os.geteuid()} {key}"
        self._folder = self._space.path("records", owner, TEMPORARY if temporary else "")
        self._heap = Heap(f"{self._folder}/heap")
        self._guard = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._holders = -1  # A descriptor, which `_release` closes.
        self._release: weakref.finalize[[int], RecordStore] | None = None
        self._readable = self._writable = self._space.limit > 0
        self._losses = _kernel.losses()
        _stores.add(self)
        with self._guard, self._faults():
            if self._readable:
                self._connection()

    def get(self, keys: Sequence[bytes]) -> list[bytes | memoryview | None]:
        values: list[bytes | memoryview | None] = [None] * len(keys)
        with self._guard, self._faults():
            if self._readable:
                values = list(map(self._found(keys).get, keys))
        return values

    def put(self, items: Sequence[tuple[bytes, bytes | Pieces]], *, replace: bool = False) -> None:
        """Keep these values. Unless they `replace` it, a key that has one already keeps that."""
        with self._guard, self._faults():
            if not (items and self._writable):
                return
            if self._is_deleted():
                self._disconnect()  # It would grow where no one counts it.
            database = self._connection()
            values = [(key, v if isinstance(v, list) else Pieces([v])) for key, v in items]
            checksums = [_checksum(key, *value) for key, value in values]
            size = sum(2 * len(key) + sum(map(len, value)) + _ROW_BYTES for key, value in values)
            if not self._make_way(size, len(items)):
                return
            # The lock for writing comes first, so that one put at most is not yet in the files.
            database.execute("BEGIN IMMEDIATE")
            with database:
                if self._reserve(size):
                    kept = set(() if replace else self._found([key for key, _ in values]))
                    for (key, value), checksum in zip(values, checksums, strict=True):
                        if replace or key not in kept:  # Absent or damaged.
                            self._insert(key, value, checksum)
                            kept.add(key)

    def close(self) -> None:
        with self._guard, self._faults():
            self._close()

    def _host(self) -> str:
        """The log's index is shared memory, which hosts with one network disk do not share."""
        return socket.gethostname()

    def _is_deleted(self) -> bool:
        try:
            return not (self._release and locks.is_at(self._holders, f"{self._folder}/{HOLDERS}"))
        except OSError:  # On NFS, by another host.
            return True

    def _found(self, keys: Sequence[bytes]) -> dict[bytes, bytes | memoryview]:
        """The sound values. Each query takes a lock, so one asks for many."""
        found = {}
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            query = f"SELECT * FROM records WHERE key IN (?{',?' * (len(some) - 1)})"
            for key, checksum, value, size in self._connection().execute(query, some).fetchall():
                if isinstance(value, int) and isinstance(size, int):
                    value = self._heap.view(value, size)
                is_whole = isinstance(key, bytes) and isinstance(value, bytes | memoryview)
                if is_whole and checksum == _checksum(key, value):
                    found[key] = value
        return found

    def _insert(self, key: bytes, value: Pieces, checksum: bytes) -> None:
        size = sum(map(len, value))
        is_mapped = self._has_heap and size >= LARGE_BYTES
        row = key, checksum, self._heap.append(value) if is_mapped else b"".join(value), size
        self._connection().execute("REPLACE INTO records VALUES (?, ?, ?, ?)", row)

    def _make_way(self, size: int, count: int) -> bool:
        return True

    def _close(self) -> None:
        self._readable = self._writable = False
        self._disconnect()

    def _disconnect(self) -> None:
        self._heap.close()
        if self._database is not None:
            with contextlib.suppress(sqlite3.Error):
                self._database.close()
            self._database = None
        if self._release is not None:
            self._release()
            self._release = None

    def _reserve(self, size: int) -> bool:
        size = 2 * (size + 4 * _PAGE_BYTES)  # In the log, and then in the file as well.
        pending = 0  # What the log holds has yet to be copied to the file.
        with contextlib.suppress(FileNotFoundError):
            pending = os.path.getsize(f"{self._folder}/records.sqlite-wal")
        with self._space.ledger() as ledger:
            if ledger.make_room(size + pending, "records", self._victims):
                ledger.add("records", size)
                return True
            if ledger.is_crowded(size + pending):
                return False
        self._writable = False
        limit = size_text(self._space.limit)
        self._warn(f"its {limit} are used up", how_to_make_room(self._space))
        return False

    def _connection(self) -> sqlite3.Connection:
        if self._database is None:
            self._holders = self._hold()
            self._release = weakref.finalize(self, locks.close, self._holders)
            self._database = _connect(self._folder)
        return self._database

    def _hold(self) -> int:
        for last in (False, False, True):  # A sweep may remove the folder before it is held.
            self._space.prepare("records")
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder, 0o700)
            try:
                _require_private(self._folder)
                os.utime(self._folder)
                return locks.lock(f"{self._folder}/{HOLDERS}", BUSY_SECONDS, shared=True)
            except FileNotFoundError:
                if last:
                    raise
            except OSError:
                with contextlib.suppress(OSError):
                    os.rmdir(self._folder)  # If it is empty, as where nothing can be locked.
                raise
        raise AssertionError

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            _kernel.enter_database()
            if self._losses != (losses := _kernel.losses()):
                self._losses = losses
                self._disconnect()  # The heap, or the log's index, may be zeros by now.
            yield
        except (OSError, sqlite3.Error, OverflowError) as error:
            self._writable = False
            reason = getattr(error, "strerror", None) or str(error)
            self._warn(reason, fix_for(error))
            if type(error) is sqlite3.DatabaseError:  # Damage, which the next run must not meet.
                self._close()
                self._space.remove("records", self._folder)
            elif self._database is None:
                self._close()
        finally:
            _kernel.leave_database()

    def _warn(self, reason: str, fix: str) -> None:
        if self._space.folder not in _warned:
            _warned.add(self._space.folder)
            log.warning(
                "The cache %s takes no more records (%s), so what cache() or decode_image() would "
                "keep there is computed at every pass. %s.",
                self._space.folder,
                reason,
                fix,
            )


class RollingStore(RecordStore):
    """Stays within a `share` of the cache, by dropping its oldest values for new ones."""

    _victims = ("copies",)  # Its values are cheaper to make again than other records or indexes.
    _has_heap = False  # A heap cannot give room back.

    def __init__(self, key: str, share: float) -> None:
        super().__init__(key)
        self._share = share

    def _make_way(self, size: int, count: int) -> bool:
        """Drop the oldest values, `count` and then ever more, to fit `size` bytes in the share."""
        pages = (self._share * self._space.limit - size) // _PAGE_BYTES
        execute = self._connection().execute
        used = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        oldest = "DELETE FROM records WHERE rowid < (SELECT min(rowid) FROM records) + ?"
        for round_ in range(_DROP_ROUNDS if pages > 0 else 0):
            if execute(used).fetchone()[0] <= pages:
                return True
            execute(oldest, (count << round_,))
        return False


def _connect(folder: str) -> sqlite3.Connection:
    path = f"{folder}/records.sqlite"
    # Closing a descriptor drops this process's locks on the file, so an old one is never opened.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    for name in (path, f"{path}-wal", f"{path}-shm", f"{folder}/heap"):
        with contextlib.suppress(FileNotFoundError):
            _require_private(name)
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        database = sqlite3.connect(
            path, BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            database.executescript(
                f"""PRAGMA page_size = {_PAGE_BYTES}; PRAGMA synchronous = OFF;
                PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = {64 * _PAGE_BYTES}"""
            )
            # These last in the file, and setting them again would wait for any writer.
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.executescript(
                    """PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; CREATE TABLE
                    IF NOT EXISTS records (key BLOB PRIMARY KEY, checksum, value, size)"""
                )
        except sqlite3.Error as error:
            database.close()
            # SQLite does not wait when two processes both turn the log on.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return database


def _require_private(path: str) -> None:
    status = os.lstat(path)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(0, f"another user can write to {path}, so it is not trusted")


def _checksum(key: bytes, *pieces: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(key))
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _forget_the_parents_stores() -> None:
    # SQLite's locks do not survive a fork, so the child must neither use nor close a connection.
    for store in _stores:
        if store._database is not None:
            _inherited.append(store._database)
        store._database, store._guard = None, threading.Lock()
        store._close()


os.register_at_fork(after_in_child=_forget_the_parents_stores)
