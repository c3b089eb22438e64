"""What Arrow's messages say that they unpack to. pyarrow takes that much memory before it tells.

A message is a length, a FlatBuffer that describes it, and a body. A stream is a run of messages,
and a file has a footer that lists where they lie.
"""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from feedline.core.limits import RECORD
from feedline.formats.cursor import Cursor
from feedline.formats.refusals import cut_short, too_large

FILE_MAGIC, STREAM_START = b"ARROW1", b"\xff\xff\xff\xff"
STREAM_END = STREAM_START + bytes(4)

# The numbers of fields in Arrow's Message.fbs and File.fbs.
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY, _BATCH = 2, 3  # Types of header, and also the footer's lists of those.
_DATA, _BUFFERS, _COMPRESSION = 1, 2, 3


class _Table:
    """Of a FlatBuffer. An offset that leads out of it is a `struct.error`."""

    def __init__(self, data: Any, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._number("<I", pointer)
        self._fields = self._at - self._number("<i", self._at)

    def place(self, field: int) -> int:
        """0 if the field is absent."""
        is_listed = 4 + 2 * field < self._number("<H", self._fields)
        offset = is_listed and self._number("<H", self._fields + 4 + 2 * field)
        return offset and self._at + offset

    def number(self, field: int, form: str) -> int:
        return (place := self.place(field)) and self._number(form, place)

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def structs(self, field: int, form: str) -> Iterator[tuple[int, ...]]:
        start = self.place(field) + self.number(field, "<I")
        size = start and self._number("<I", start) * struct.calcsize(form)
        return struct.iter_unpack(form, self._data[start + 4 : start + 4 + size])

    def _number(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self._data, at)[0])


def _compressed_batch(message: _Table) -> _Table | None:
    if (kind := message.number(_HEADER_TYPE, "B")) not in (_DICTIONARY, _BATCH):
        return None
    batch = message.table(_HEADER) if kind == _BATCH else message.table(_HEADER).table(_DATA)
    return batch if batch.place(_COMPRESSION) else None


def has_compression(data: memoryview) -> bool:
    """Of a whole file or stream, in any of its messages."""

    def message_at(at: int) -> tuple[_Table | None, int]:
        at += 4 * (data[at : at + 4] == STREAM_START)  # Before version 0.15, there was none.
        (size,) = struct.unpack_from("<I", data, at)
        return _Table(data[at + 4 : at + 4 + size]) if size else None, at + 4 + size

    def messages() -> Iterator[_Table | None]:
        if data[: len(FILE_MAGIC)] == FILE_MAGIC:
            (size,) = struct.unpack_from("<I", data, end := len(data) - len(FILE_MAGIC) - 4)
            footer = _Table(data[end - size : end])
            for field in (_DICTIONARY, _BATCH):
                yield from (message_at(at)[0] for at, *_ in footer.structs(field, "<3Q"))
            return
        message, body = message_at(0)
        while message:
            yield message
            message, body = message_at(body + message.number(_BODY_LENGTH, "<Q"))

    return any(message and _compressed_batch(message) for message in messages())


class CheckedMessages(io.RawIOBase):
    """A file for pyarrow, which gets each message only once its sizes are known to be in bounds."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._cursor = file, path, Cursor(file)
        self._start, self._message = 0, memoryview(b"")
        self._at = 0
        self.is_in_footer = False  # Which is no message.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or not self._start < offset <= self._cursor.offset:
            offset = self._file.seek(offset, whence)
            self._cursor.offset, self._start, self._message = offset, offset, memoryview(b"")
        self._at = offset
        return offset

    def read(self, size: int = -1) -> Any:
        if size and self._at == self._cursor.offset:
            self._start = self._at
            self._message = memoryview(
                self._cursor.read(size) if self.is_in_footer else self._next()
            )
        data = self._message[self._at - self._start :][:size]
        self._at += len(data)
        return data

    def _next(self) -> bytes:
        head = self._whole(4)
        head += self._whole(4) if head == STREAM_START else b""
        if not (stated := self._whole(int.from_bytes(head[-4:], "little"))):
            return head
        message = _Table(stated)
        body = self._whole(message.number(_BODY_LENGTH, "<Q"))
        if batch := _compressed_batch(message):
            # Each buffer starts with its unpacked size, or with -1 if it was left as it was.
            starts = [start for start, size in batch.structs(_BUFFERS, "<2Q") if size]
            total = sum(max(0, struct.unpack_from("<q", body, start)[0]) for start in starts)
            if total > RECORD.value:
                raise too_large(self._path, "a compressed batch", total)
        return b"".join([head, stated, body])

    def _whole(self, size: int) -> bytes:
        """pyarrow would take a stream that is cut for a whole one."""
        if len(data := self._cursor.read(size)) < size:
            raise cut_short(self._path, self._cursor.offset, "without the mark of its end")
        return data
