"""JPEGs' seek tables, kept in this host's cache.

A table is found by a hash of the whole file, so none is ever stale, and wherever the file lies.
One that is missing or damaged is made again, which costs only time.
"""

from collections.abc import Sequence

import xxhash

from feedline.image.jpeg import SIGNATURE, Scan
from feedline.storage.cache.records import RollingStore

_FORMAT = 1  # Of `kernel/seek.c`.
SHARE_OF_CACHE = 0.25
_SMALL_BYTES = 16_000  # Scanning less is about as quick as asking the cache.


class SeekTables:
    def __init__(self) -> None:
        self._store: RollingStore | None = None
        self._new: list[tuple[bytes, bytes]] = []
        self._expected: Sequence[object] = ()
        self._found: dict[int, tuple[bytes, bytes, bytes | memoryview | None]] = {}

    def expect(self, values: Sequence[object]) -> None:
        """Until `save`, the first look-up is for all of these, which is cheaper."""
        self._expected = values

    def of(self, data: bytes, scan: Scan) -> bytes | None:
        """None if the file cannot have one."""
        if len(data) < _SMALL_BYTES:
            return scan(data)
        if id(data) not in self._found:
            self._look_up(data)
        _, key, table = self._found[id(data)]
        if table is None:
            table = scan(data) or b""
            self._new.append((key, table))
            self._found[id(data)] = data, key, table
        return bytes(table) or None

    def save(self) -> None:
        """Store the new tables, together, since each write has a cost of its own."""
        new, self._new, self._expected, self._found = self._new, [], (), {}
        if self._store is not None:
            self._store.put(new)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()

    def _look_up(self, data: bytes) -> None:
        if self._store is None:
            self._store = RollingStore(f"seek tables {_FORMAT}", share=SHARE_OF_CACHE)
        others = [v for v in self._expected if type(v) is bytes and len(v) >= _SMALL_BYTES]
        files = [data, *(v for v in others if v.startswith(SIGNATURE) and v is not data)]
        self._expected = ()
        keys = list(map(xxhash.xxh3_128_digest, files))
        # Each entry holds its file, so that no other can come to have the same id.
        self._found = {id(e[0]): e for e in zip(files, keys, self._store.get(keys), strict=True)}
