"""A remote file in order, of which no byte is given before its version has been asked again.

A web server states the version first and then reads its disk, for as long as the reply lasts. So a
file that is overwritten in place goes on with the new bytes, under the old ETag.
"""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

_AFTER_A_JUMP = 128 * 1024
_FIRST_WINDOW = 1 << 20
_LAST_WINDOW = 8 << 20  # To receive so much takes several times as long as to ask.


def confirmed(file: BinaryIO, confirm: Callable[[], None]) -> BinaryIO:
    """`confirm` raises if the file has changed. Closing the result closes `file`."""
    return io.BufferedReader(_Confirmed(file, confirm))


class _Confirmed(io.RawIOBase):
    def __init__(self, file: BinaryIO, confirm: Callable[[], None]) -> None:
        self.name, self._file, self._confirm = file.name, file, confirm
        self._held, self._start = memoryview(b""), 0
        self._position, self._window = 0, _FIRST_WINDOW
        self._size: int | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._size = self._file.seek(0, whence)
        if (position := offset + (0, self._position, self._size or 0)[whence]) < 0:
            raise OSError(22, "Invalid argument")  # As a file on disk does; zipfile relies on it.
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            self._receive()
        data = self._held[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()

    def _receive(self) -> None:
        if self._position != self._file.tell():
            self._file.seek(self._position)
            self._window = _AFTER_A_JUMP
        data = self._file.read(self._window)
        self._confirm()
        if len(data) < self._window and (data or not self.seekable()):
            self._size = self._position + len(data)
        self._held, self._start = memoryview(data), self._position
        self._window = min(2 * self._window, _LAST_WINDOW)
