"""One remote file's bytes in order, through any number of requests and faults."""

import io
import math
import os
import zlib
from collections.abc import Callable
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.core.settings import io_retries
from feedline.storage.names import (
    UNKNOWN_SIZE,
    File,
    changed_error,
    no_ranges_error,
    shown,
    too_large_error,
)
from feedline.storage.remote.replies import Fault, Reply, Retries, WholeReply, is_encoded

Get = Callable[[str, int, int | None], Reply]

_PIECE_BYTES = 1 << 20
_SKIP_BYTES = 1 << 20  # Reading this much takes about as long as another request.
_FIRST_WINDOW = 128 * 1024
_LAST_WINDOW = 32 << 20
_WHOLE_REPLIES = 4  # In a row. They show that a server has no ranges.


class Download:
    """The whole of `url`, or the bytes from `start` to `stop` of a version that is known.

    A file of more than `limit` bytes is refused.
    """

    def __init__(
        self,
        get: Get,
        url: str,
        start: int = 0,
        stop: int | None = None,
        known: File | None = None,
        limit: float = math.inf,
    ) -> None:
        self._get, self.url, self._limit = get, url, limit
        self.position, self.stop = start, stop
        self.size = known.size if known else None
        self._version = known.version if known else None
        self.has_ranges, self.encoding = True, ""
        self.retries = Retries(url)
        self._reply: Reply | None = None
        self._at = self._asked = 0  # Where the reply is in the file, and where it was wanted.
        self._window: int | None = None  # How much to ask for, once reads have jumped.
        # Without ranges a fault means starting again, and these show that the bytes are the same.
        self._checksum = self._checksum_so_far = 0
        self._pieces: list[bytes] = []
        self._whole_replies = 0
        self._unmarked_end: int | None = None  # Where a reply ended that may have been cut.

    @property
    def is_done(self) -> bool:
        end = self.size if self.stop is None else self.stop
        return end is not None and self.position >= end

    @property
    def file(self) -> File:
        """The version that has come."""
        return File(self.url, UNKNOWN_SIZE if self.size is None else self.size, self._version or "")

    @property
    def is_open(self) -> bool:
        return self._reply is not None

    @property
    def _may_pass(self) -> bool:
        """Whether one more whole file, in place of a range, is taken for a passing fault."""
        return self._whole_replies < min(_WHOLE_REPLIES - 1, io_retries())

    def open(self) -> None:
        while self._reply is None:
            self.retries.wait()
            stop = self.stop
            if self._window and self.size is not None:
                stop = min(self.position + self._window, self.size)
            try:
                self.accept(self._get(self.url, self.position if self.has_ranges else 0, stop))
            except Fault as fault:
                self.fail(fault)

    def accept(self, reply: Reply) -> None:
        self.close()
        self._reply, self._at, self._asked, self._checksum = reply, reply.start, self.position, 0
        resized = None not in (self.size, reply.size) and self.size != reply.size
        is_other = resized or self._version not in (None, reply.version)
        if self.has_ranges and not reply.has_ranges:
            is_useless = self.stop is not None and (self.position or reply.encoding)
            if (is_other or is_useless) and self._may_pass:
                raise WholeReply
        if self.stop is not None and is_encoded(self.url, reply.encoding):
            raise no_ranges_error(self.url, f"its server sends it encoded as {reply.encoding!r}")
        if is_other:
            raise changed_error(self.url)
        if self.stop is not None and not reply.has_ranges and self.position:
            raise no_ranges_error(self.url, "its server does not answer range requests")
        if reply.start > self.position:
            raise Fault("the server sent other bytes than were asked for")
        if (reply.size or 0) > self._limit:
            raise too_large_error(self.url, reply.size)
        if self._version is None:
            self.has_ranges, self.encoding = reply.has_ranges or reply.size == 0, reply.encoding
        self.size = reply.size if self.size is None else self.size
        self._version, self._whole_replies = reply.version, 0

    def fail(self, fault: Fault) -> None:
        self.close()
        if isinstance(fault, WholeReply):
            if not self._may_pass:
                raise no_ranges_error(self.url, str(fault)) from None
            self._whole_replies += 1
        self.retries.note(Fault(f"{fault}, at byte {self.position:,}", fault.pause))

    def read(self, limit: int) -> bytes:
        """What comes next. No bytes means the end."""
        while limit and not self.is_done:
            self.open()
            try:
                if data := self._step(limit):
                    return data
            except Fault as fault:
                self.fail(fault)
        return b""

    def collect(self) -> None:
        """Keep the piece that has arrived for `rest`. A `Fault` is the caller's to note."""
        self._pieces.append(self._step(_PIECE_BYTES))

    def rest(self) -> bytes:
        try:
            while data := self.read(_PIECE_BYTES):
                self._pieces.append(data)
        finally:
            self.close()
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def seek(self, position: int) -> None:
        self.position = position
        if self._reply is None or not 0 <= position - self._at <= _SKIP_BYTES:
            self.close()
            self._window = _FIRST_WINDOW  # A request that is read to its end keeps its connection.

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
            self._reply = None

    def _step(self, limit: int) -> bytes:
        assert self._reply is not None
        behind = self.position - self._at
        limit = limit if self.stop is None else min(limit, self.stop - self.position)
        data = self._reply.read(min(behind or limit, _PIECE_BYTES))
        if not data:
            self._at_end_of_reply()
            return b""
        self._at += len(data)
        if self._at > self._limit:
            raise too_large_error(self.url)
        if not self.has_ranges:
            self._checksum = zlib.crc32(data, self._checksum)
            if behind == len(data) and self._checksum != self._checksum_so_far:
                raise changed_error(self.url)
        if behind:
            return b""
        self.position, self._checksum_so_far, self.retries.count = self._at, self._checksum, 0
        return data

    def _at_end_of_reply(self) -> None:
        assert self._reply is not None
        was_range, is_marked = self._reply.has_ranges, self._reply.has_marked_end
        self.close()
        if self.size is None and self._at >= self.position:
            if is_marked or self._unmarked_end == self._at:  # Or else it is fetched again.
                self.size = self._at
            self._unmarked_end = self._at
        elif not was_range or self._at <= self._asked:
            raise Fault("the file ends early")
        elif self._window:
            self._window = 4 * self._window if self._window < _LAST_WINDOW else None


class RemoteFile(io.RawIOBase):
    def __init__(self, download: Download) -> None:
        self.name = shown(download.url)  # Other libraries put it in their messages.
        self._download = download
        self._owner = os.getpid()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._download.has_ranges and self._download.size is not None

    def tell(self) -> int:
        return self._download.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if not self.seekable():
            raise io.UnsupportedOperation(f"{self.name} cannot seek: its server has no ranges")
        position = offset + (0, self._download.position, self._download.size or 0)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")  # As a file on disk does; zipfile relies on it.
        if position != self._download.position:
            self._own().seek(position)
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._own().read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._own().rest()

    def close(self) -> None:
        self._download.close()
        super().close()

    def _own(self) -> Download:
        if os.getpid() != self._owner:
            raise FeedlineError(f"{self.name} was opened before a fork. Open it again.")
        return self._download
