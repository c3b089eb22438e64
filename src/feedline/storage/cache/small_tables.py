"""The tables of small files, which share one store of records.

For those, a file in the cache would cost more than the scan does, and a mapping more than the
table. A row's key is the name that the table's own file would have, and its value those bytes.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from feedline.core import linux
from feedline.storage.cache.records import RollingStore
from feedline.storage.cache.space import Space

SHARE_OF_CACHE = 0.25
_MIN_CACHE_BYTES = 32 << 20  # In a smaller one, the database's own pages would crowd out the rest.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


class _Store(RollingStore):
    def _host(self) -> str:
        """Only one kernel can use a local disk, whatever names its containers have."""
        with contextlib.suppress(OSError):
            self._space.prepare("records")
            if linux.file_system(os.stat(self._space.folder).st_dev) in _LOCAL_FILE_SYSTEMS:
                return ""
        return super()._host()

    def _warn(self, reason: str, fix: str) -> None:
        """Each table then gets a file of its own, and if that fails too, a warning."""

    def takes_more(self) -> bool:
        return self._writable

    def rest(self) -> None:
        with self._guard, self._faults():
            self._disconnect()


class _Group:
    """Files that are scanned together. They take one turn, and make one write."""

    def __init__(self, key: str, stack: contextlib.ExitStack) -> None:
        self.new: dict[bytes, bytes] = {}
        self.space = Space.current()
        self._key, self._stack, self._lock = key, stack, threading.Lock()
        self._has_turn = False

    def take_turn(self, space: Space) -> None:
        with self._lock:
            if not self._has_turn:
                self._stack.enter_context(space.turn("indexes", self._key))
                self._has_turn = True


_open: dict[Space, _Store] = {}
_opening = threading.Lock()
_group: ContextVar[_Group | None] = ContextVar("group", default=None)


@contextlib.contextmanager
def together(key: str) -> Iterator[None]:
    """Processes that do the same work give the same `key`."""
    with contextlib.ExitStack() as stack:
        token = _group.set(group := _Group(key, stack))
        try:
            yield
        finally:
            _group.reset(token)
            if group.new:
                _store(group.space).put([*group.new.items()], replace=True)


def current_space() -> Space:
    """A group reads the settings once for all its files."""
    return group.space if (group := _group.get()) else Space.current()


def turn(space: Space, key: str) -> contextlib.AbstractContextManager[None]:
    if group := _group.get():
        group.take_turn(space)
        return contextlib.nullcontext()
    return space.turn("indexes", key)


def load(space: Space, name: bytes) -> bytes:
    """Empty if it is absent."""
    if space.limit < _MIN_CACHE_BYTES:
        return b""
    (data,) = _store(space).get([name])
    return bytes(data or b"")


def store(space: Space, name: bytes, data: bytes) -> bool:
    """Whether the store takes it."""
    if space.limit < _MIN_CACHE_BYTES:
        return False
    held = _store(space)
    if group := _group.get():
        group.new[name] = data
    else:
        held.put([(name, data)], replace=True)
    return held.takes_more()


def close() -> None:
    """Let go of the store, which cannot be cleared or evicted while it is open."""
    with _opening:
        _close()


def _store(space: Space) -> _Store:
    with _opening:
        if space not in _open:
            _close()
            _open[space] = _Store("small tables", SHARE_OF_CACHE)
        return _open[space]


def _close() -> None:
    while _open:
        _open.popitem()[1].rest()  # Another thread may still use it, which opens it again.


def _forget_the_parents_store() -> None:
    global _opening
    _opening = threading.Lock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_the_parents_store)
