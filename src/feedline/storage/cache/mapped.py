"""The cache's entries, mapped into memory, where they may be lost at any moment.

A file that another host removes from NFS, or that someone cuts short, raises SIGBUS in whoever
touches it. Within `surviving` the kernel puts zeros in its place and counts a loss, and the work
is done again. Whoever keeps a mapping for later files it under `losses()`, and so never meets a
lost one twice.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.storage import _kernel
from feedline.storage._kernel import losses

__all__ = ["LostError", "confirm", "is_trusted", "losses", "map_entry", "surviving"]

T = TypeVar("T")

_ATTEMPTS = 8


class LostError(FeedlineError):
    """Work that raises this may succeed if it is done again."""

    def __init__(self) -> None:
        super().__init__(
            "Entries of the cache are removed or damaged while they are read. Set FEEDLINE_CACHE "
            "to a folder on a healthy local disk, or set FEEDLINE_CACHE_SIZE=0."
        )


class _Entry(_kernel.Mapped):
    path: str
    status: os.stat_result | None  # None once its loss is counted.

    def look(self) -> bool:
        """Whether it has just turned out to be written to, which may raise no SIGBUS."""
        if then := self.status:
            with contextlib.suppress(OSError):  # One that is only removed keeps its bytes.
                now = os.stat(self.path)
                is_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                if is_written and os.path.samestat(now, then):
                    self.status = None
                    _kernel.count_a_loss()
                    return True
        return False


class _Attempt(threading.local):
    losses: int | None = None  # When it began.


_entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()
_attempt = _Attempt()


def map_entry(file: BinaryIO, *, grows: bool = False) -> memoryview:
    """All of a file that is not empty, read-only. It stays mapped until its last view is gone."""
    status = os.fstat(file.fileno())
    entry = _Entry(file.fileno(), status.st_size)
    entry.path, entry.status = file.name, None if grows else status
    _entries[id(entry)] = entry
    return memoryview(entry)


def confirm(view: Any) -> None:
    """Refuse to go on with a view of an entry that has been written to. It costs a system call."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if isinstance(view, _Entry) and view.look():
        raise LostError


def surviving(work: Callable[[], T]) -> T:
    """The result of a call during which no entry was lost."""
    outer = _attempt.losses
    try:
        for _ in range(_ATTEMPTS):
            _attempt.losses = before = losses()
            try:
                result = _kernel.guarded(work)
            except LostError:
                continue
            except Exception:  # Damage to an index shows as an error that blames its file.
                for reference in _entries.valuerefs():
                    if entry := reference():
                        entry.look()
                if losses() == before:
                    raise
            if losses() == before:
                return result
    finally:
        _attempt.losses = outer
    raise LostError


def is_trusted() -> bool:
    """Whether this thread's work may be stored: nothing has been lost since it began."""
    return _attempt.losses in (None, losses())
