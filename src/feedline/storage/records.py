"""Values by key, for `Dataset.cache()`: an SQLite file that a host's workers share.

The write-ahead log lets any of them be killed at any moment. Nothing is synced, so a power cut can
damage the file; a checksum of each key and value turns that into a miss.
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

import google_crc32c

from feedline.core.settings import size_text
from feedline.storage import locks
from feedline.storage.space import HOLDERS, TEMPORARY, Space

BUSY_SECONDS = 10.0

_PAGE_BYTES = 16 * 1024
_ROW_BYTES = 32  # What SQLite adds to a key and a value, about.

log = logging.getLogger("feedline")

_stores: "weakref.WeakSet[RecordStore]" = weakref.WeakSet()
_inherited: list[sqlite3.Connection] = []


class RecordStore:
    """A temporary store lasts while some process has it open, and others until they are evicted.

    Faults cost one warning and are never raised: whatever is absent can be computed again.
    """

    def __init__(self, key: str, *, temporary: bool) -> None:
        self._space = Space.current()
        # The log's index is shared memory, which hosts with one network disk do not share.
        owner = f"{socket.gethostname()} {os.geteuid()} {key}"
        self._folder = self._space.path("records", owner, TEMPORARY if temporary else "")
        self._guard = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._release: weakref.finalize[[int], RecordStore] | None = None
        self._readable = self._writable = self._space.limit > 0
        _stores.add(self)
        with self._guard, self._faults():
            if self._readable:
                self._connection()

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = [None] * len(keys)
        with self._guard, self._faults():
            if self._readable:
                execute = self._connection().execute
                for row, key in enumerate(keys):
                    found = execute("SELECT checksum, value FROM records WHERE key = ?", (key,))
                    for checksum, value in found.fetchall():
                        if not isinstance(value, bytes) or checksum != _checksum(key, value):
                            raise sqlite3.DatabaseError("a value is damaged")
                        values[row] = value
        return values

    def put(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        """Keep these values. A key that has one already keeps that."""
        with self._guard, self._faults():
            if not (items and self._writable):
                return
            database = self._connection()
            rows = [(key, _checksum(key, value), value) for key, value in items]
            # The lock for writing comes first, so that one put at most is not yet in the files.
            database.execute("BEGIN IMMEDIATE")
            with database:
                if self._reserve(sum(2 * len(k) + len(v) + _ROW_BYTES for k, v in items)):
                    database.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        with self._guard:
            self._close()

    def _close(self) -> None:
        self._readable = self._writable = False
        if self._database is not None:
            with contextlib.suppress(sqlite3.Error):
                self._database.close()
            self._database = None
        if self._release is not None:
            self._release()

    def _reserve(self, size: int) -> bool:
        size = 2 * (size + 4 * _PAGE_BYTES)  # In the log, and then in the file as well.
        pending = 0  # What the log holds has yet to be copied to the file.
        with contextlib.suppress(FileNotFoundError):
            pending = os.path.getsize(f"{self._folder}/records.sqlite-wal")
        with self._space.ledger() as ledger:
            if ledger.make_room(size + pending, "records"):
                ledger.add("records", size)
                return True
        self._writable = False
        limit = size_text(self._space.limit)
        _warn(self._folder, f"its {limit} are used up", "Raise FEEDLINE_CACHE_SIZE")
        return False

    def _connection(self) -> sqlite3.Connection:
        if self._database is None:
            if self._release is None:
                self._release = weakref.finalize(self, os.close, self._hold())
            self._database = _connect(f"{self._folder}/records.sqlite")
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
        raise AssertionError

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, OverflowError) as error:
            self._writable = False
            reason = getattr(error, "strerror", None) or str(error)
            _warn(self._folder, reason, "Check FEEDLINE_CACHE and its disk")
            if type(error) is sqlite3.DatabaseError:  # Damage, which the next run must not meet.
                self._close()
                self._space.remove("records", self._folder)
            elif self._database is None:
                self._close()


def _connect(path: str) -> sqlite3.Connection:
    # Closing a descriptor drops this process's locks on the file, so an old one is never opened.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    for name in (path, f"{path}-wal", f"{path}-shm"):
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
                PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 64;
                PRAGMA journal_size_limit = {64 * _PAGE_BYTES};
                CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, checksum, value)"""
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


def _checksum(key: bytes, value: bytes) -> int:
    return int(google_crc32c.extend(google_crc32c.value(key), value))


_warned: set[str] = set()


def _warn(folder: str, reason: str, fix: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        log.warning(
            "cache() stores nothing more in %s (%s), so the rest is computed at every pass. %s.",
            os.path.dirname(os.path.dirname(folder)),
            reason,
            fix,
        )


def _forget_the_parents_stores() -> None:
    # SQLite's locks do not survive a fork, so the child must neither use nor close a connection.
    for store in _stores:
        if store._database is not None:
            _inherited.append(store._database)
        store._database, store._guard = None, threading.Lock()
        store._close()


os.register_at_fork(after_in_child=_forget_the_parents_stores)
