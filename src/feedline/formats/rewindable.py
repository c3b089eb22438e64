"""Any file or pipe as one that can seek, read from its source about once."""

import contextlib
import io
import tempfile
from typing import BinaryIO

from feedline.formats.cursor import no_room_to_copy
from feedline.storage.recent import Recent
from feedline.storage.seekable import Seekable

_BLOCK_BYTES, _BLOCKS = 64 * 1024, 64


class Rewindable(Seekable):
    """Recent blocks are kept, since to step back would cost a download its connection.

    What has been read of a source that cannot seek is kept in a temporary file.
    """

    def __init__(self, source: BinaryIO, path: str, stack: contextlib.ExitStack) -> None:
        self.name, self._source, self._copied = path, source, 0
        self._blocks: Recent[bytes] = Recent(_BLOCKS)
        self._file = source
        if not source.seekable():
            with no_room_to_copy(path):
                self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def piece(self, offset: int, size: int) -> bytes:
        number, start = divmod(offset, _BLOCK_BYTES)
        if (block := self._blocks.get(number)) is None:
            self._blocks.put(number, block := self._block(number * _BLOCK_BYTES))
        return block[start : start + size]

    def length(self) -> int:
        with self.keeping_faults():
            self._copy_to(2**63)
            return self._file.seek(0, io.SEEK_END)

    def _block(self, offset: int) -> bytes:
        with self.keeping_faults():
            self._copy_to(offset + _BLOCK_BYTES)
            try:
                self._file.seek(offset)
            except (OSError, OverflowError, ValueError):  # No file is so long.
                return b""
            return self._file.read(_BLOCK_BYTES)

    def _copy_to(self, stop: int) -> None:
        if self._file is self._source:
            return
        with no_room_to_copy(self.name):
            self._file.seek(self._copied)
            while self._copied < stop and (data := self._source.read(_BLOCK_BYTES)):
                self._copied += self._file.write(data)
            self._file.flush()
