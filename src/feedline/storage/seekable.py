"""A file with a position, over anything that can be read at an offset."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any


class Seekable(io.RawIOBase):
    """For a foreign parser, which may take a fault in reading for damage or for the file's end.

    So the fault is kept, and whoever lent the file calls `raise_fault` afterwards.
    """

    _position = 0
    _fault: Exception | None = None

    def length(self) -> int:
        raise NotImplementedError

    def piece(self, offset: int, size: int) -> bytes:
        """The start of a range, which is empty only at the file's end. It moves no position."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self.length()
        if offset < 0:  # As a file on disk does; zipfile relies on it.
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.piece(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def raise_fault(self) -> None:
        if self._fault:
            raise self._fault

    @contextlib.contextmanager
    def keeping_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fault = self._fault or error
            raise
