"""Where the indexes of recordings are kept. One that is lost is made again.

An index is little-endian int64 numbers. Each reader says what its own mean.
"""

import threading
from collections.abc import Callable

import numpy as np

from feedline.core.buffers import Array
from feedline.storage.cache.records import RollingStore
from feedline.storage.handles import Handle

_FORMAT = 1
_SHARE_OF_CACHE = 0.05


class FrameIndexes:
    """A worker's way to the cache, which it opens when a file first needs it."""

    def __init__(self) -> None:
        self._store: RollingStore | None = None
        self._opening = threading.Lock()

    @property
    def store(self) -> RollingStore:
        name = f"sound indexes {_FORMAT}"
        with self._opening:
            self._store = self._store or RollingStore(name, _SHARE_OF_CACHE)
        return self._store

    def of(self, file: Handle, make: Callable[[], Array], maker: str = "") -> Array:
        """`maker` is the version of any library that counts, since another may count otherwise."""
        (index,) = self.store.get([key := file.cache_key() + maker.encode()])
        if index is None:
            index = make().astype("<i8").tobytes()
            file.raise_fault()  # To FFmpeg it looked like the file's end.
            self.store.put([(key, index)])
        return np.frombuffer(index, "<i8")

    def close(self) -> None:
        if self._store:
            self._store.close()
