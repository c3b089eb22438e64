"""Turns a library's many small reads of a file into a few large ones."""

import contextlib
from collections import deque

from feedline.storage.handles import Handle
from feedline.storage.seekable import Seekable

_LEAST, _MOST = 32 << 10, 4 << 20
_SMALL_FILE = 256 << 10  # One request for all of it costs less than three for its parts.
_KEPT = 8


class ReadAhead:
    """Reads that follow each other fetch ever more, or at once what is `expected`."""

    def __init__(self, handle: Handle, is_whole: bool) -> None:
        self.handle, self.size = handle, handle.size
        self._pieces: deque[tuple[int, bytes]] = deque(maxlen=_KEPT)
        self._expected = self.size if is_whole or self.size <= _SMALL_FILE else 0
        self._run = 0  # The bytes that have been fetched since the last jump.

    def expect(self, share: float) -> None:
        """About this share of the file is read next."""
        self._expected = int(share * self.size) + _LEAST

    def piece(self, offset: int, size: int) -> bytes:
        """A range, which is short only at the file's end."""
        found, stop = [], min(offset + size, self.size)
        while offset < stop:
            held = (each for each in self._pieces if 0 <= offset - each[0] < len(each[1]))
            start, data = next(held, None) or self._fetch(offset, stop - offset)
            found.append(data[offset - start : stop - start])
            offset += len(found[-1])
        return b"".join(found)

    def file(self) -> Seekable:
        """One more view of it, with a position of its own."""
        return _View(self)

    def _fetch(self, offset: int, size: int) -> tuple[int, bytes]:
        follows = any(start + len(data) == offset for start, data in self._pieces)
        self._run *= follows
        size = min(max(size, _LEAST, self._expected, self._run // 2), _MOST)
        self._run += 0 if self._expected else size
        self._expected = max(0, self._expected - size)
        self._pieces.append(fetched := (offset, self.handle.piece(offset, size)))
        return fetched


class _View(Seekable):
    """A library calls it from C, and would print an exception. So a fault ends the file, and a
    seek before its start stops there. The handle keeps the fault, which the executor raises.
    """

    def __init__(self, file: ReadAhead) -> None:
        self._file = file

    def length(self) -> int:
        return self._file.size

    def piece(self, offset: int, size: int) -> bytes:
        with contextlib.suppress(Exception), self._file.handle.keeping_faults():
            self._file.handle.raise_fault()
            return self._file.piece(offset, size)
        return b""

    def read(self, size: int | None = -1) -> bytes:
        data = self.piece(self._position, self._file.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        base = (0, self._position, self._file.size)[whence]
        self._position = min(max(0, base + offset), 2**62)
        return self._position
