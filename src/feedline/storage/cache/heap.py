"""Large values, end to end in a file that only grows, and read through a memory map."""

import contextlib
import os
from collections.abc import Iterable

from feedline.storage.cache.mapped import map_entry

_ALIGNMENT = 64


class Heap:
    def __init__(self, path: str) -> None:
        self._path = path
        self._mapped = memoryview(b"")

    def append(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Where they start. The caller must keep other writers out meanwhile."""
        # Writers from before and after the cache was deleted share no lock. By appending, they
        # can at worst be wrong about the start, and never change what a reader has checked.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            start = file.tell()
            start += file.write(bytes(-start % _ALIGNMENT))
            file.writelines(pieces)
        return start

    def view(self, start: int, size: int) -> memoryview:
        """Read-only, and short if the file is."""
        if start + size > len(self._mapped):
            with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
                if os.fstat(file.fileno()).st_size:
                    self._mapped = map_entry(file, grows=True)
        return self._mapped[start : start + size]

    def close(self) -> None:
        self._mapped = memoryview(b"")  # The map goes with its last view.
