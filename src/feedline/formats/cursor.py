"""Forward reading of a file that may not be seekable, and whose stated sizes may be lies."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from feedline.core.errors import FeedlineError

_PIECE = 1 << 24  # Memory is taken as bytes arrive, never on a header's word.
_STEP = 1 << 20
_SHORT = 1 << 13  # Reading this much costs no more than a seek.


class Cursor:
    """After a read or a skip that falls short, `offset` is the file's length."""

    def __init__(self, file: BinaryIO, start: int = 0) -> None:
        self._file = file
        self._length: int | None = None
        self.seekable = file.seekable()
        self.offset = file.seek(start) if start else 0

    def read(self, size: int) -> bytes:
        """That many bytes, or fewer if the file ends first."""
        if size <= _PIECE:
            data = self._file.read(size)
        elif self.seekable and self.offset + size > self._end():
            self.skip(size)
            return b""
        else:
            data = self._file.read(size if self.seekable else _STEP)
        if len(data) < size:
            whole = io.BytesIO()
            while data:
                whole.write(data)
                data = self._file.read(min(size - whole.tell(), _STEP))
            data = whole.getvalue()
        self.offset += len(data)
        return data

    def skip(self, size: int) -> bool:
        """Pass over that many bytes, and say whether the file has them."""
        target = self.offset + size
        if self.seekable and size > _SHORT:
            # The last byte is read to see that it is there. To ask for the file's length would
            # drop a download's connection, but a lying size can be more than `seek` takes.
            self._file.seek((target if size <= _PIECE else min(target, self._end())) - 1)
            self.offset = self._file.tell() if self._file.read(1) else self._end()
        else:
            while self.offset < target and self.read(min(target - self.offset, _STEP)):
                pass
        return self.offset == target

    def _end(self) -> int:
        if self._length is None:
            here = self._file.tell()
            self._length = self._file.seek(0, io.SEEK_END)
            self._file.seek(here)
        return self._length


@contextlib.contextmanager
def temporary_copy(source: BinaryIO, path: str) -> Iterator[BinaryIO]:
    """For a file that cannot seek, and has to."""
    with contextlib.ExitStack() as stack:
        with no_room_to_copy(path):
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(source, writer)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def no_room_to_copy(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FeedlineError(
            f"{path} cannot seek, and cannot be copied to a temporary file ({error.strerror}). "
            "Set TMPDIR to a folder with room, or put the file on a disk or in a bucket."
        ) from None
