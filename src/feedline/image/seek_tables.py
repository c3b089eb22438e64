"""JPEGs' seek tables, kept in this host's cache.

A table is found by a hash of the whole file, so none is ever stale, and wherever the file lies.
One that is missing or damaged is made again, which costs only time.
"""

import xxhash

from feedline.image.jpeg import Scan
from feedline.storage.cache.records import RollingStore

_FORMAT = 1  # Of `kernel/seek.c`.
SHARE_OF_CACHE = 0.25
_SMALL_BYTES = 16_000  # Scanning less is about as quick as asking the cache.


class SeekTables:
    def __init__(self) -> None:
        self._store: RollingStore | None = None
        self._new: list[tuple[bytes, bytes]] = []

    def of(self, data: bytes, scan: Scan) -> bytes | None:
        """None if the file cannot have one."""
        if len(data) < _SMALL_BYTES:
            return scan(data)
        if self._store is None:
            self._store = RollingStore(f"seek tables {_FORMAT}", share=SHARE_OF_CACHE)
        key = xxhash.xxh3_128_digest(data)
        (table,) = self._store.get([key])
        if table is None:
            table = scan(data) or b""
            self._new.append((key, table))
        return bytes(table) or None

    def save(self) -> None:
        """Store the new tables, together, since each write has a cost of its own."""
        new, self._new = self._new, []
        if self._store is not None:
            self._store.put(new)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
