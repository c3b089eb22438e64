"""Compressed files: known by their first bytes, and unpacked as they are read."""

import io
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD, UNPACKED
from feedline.storage.names import shown, too_large_error

KINDS = ("gzip", "zlib", "zstd", "bzip2", "xz")
SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_CHUNK_BYTES = 64 * 1024
# What `zstd --long=31` needs, and more than xz ever writes. A window's pages are touched only as
# they are filled, so a small file cannot spend them.
_WINDOW_BITS = 31
_GZIP = re.compile(rb"\x1f\x8b\x08[\x00-\x1f]")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)")  # A block, or the end.
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")


class DamagedError(FeedlineError):
    """The bytes are not valid in their kind of compression."""


def with_compressed(*suffixes: str) -> tuple[str, ...]:
    return (*suffixes, *(suffix + end for suffix in suffixes for end in SUFFIXES))


def detect(head: bytes, kinds: Sequence[str]) -> str | None:
    """Which of `kinds` a file that starts with `head` is compressed in. 512 bytes are enough."""
    return next((kind for kind in kinds if _TESTS[kind](head)), None)


def unpacked(file: BinaryIO, kind: str, path: str) -> BinaryIO:
    """The contents of all of a file's members or frames. Closing the result closes `file`.

    They are refused past the limit UNPACKED, or if they are read in one call, past RECORD.
    """
    return io.BufferedReader(_Unpacker(file, kind, path), _CHUNK_BYTES)


def _is_zlib(head: bytes) -> bool:
    # Two bytes are all its header, and "x^" is one: what follows must inflate, and not be text.
    try:
        zlib.decompressobj().decompress(head, _CHUNK_BYTES)
    except zlib.error:
        return False
    return len(head) >= 8 and _CONTROL_CHARACTER.search(head) is not None


def _is_zstd(head: bytes) -> bool:
    while len(head) >= 8 and _SKIPPABLE_FRAME.match(head):
        head = head[8 + int.from_bytes(head[4:8], "little") :]
        if len(head) < 8:
            return True
    return head.startswith(b"\x28\xb5\x2f\xfd")


_TESTS: dict[str, Callable[[bytes], object]] = {
    "gzip": _GZIP.match,
    "zlib": _is_zlib,
    "zstd": _is_zstd,
    "bzip2": _BZIP2.match,
    "xz": lambda head: head.startswith(b"\xfd7zXZ\x00"),
}


def _has_whole_gzip_header(start: bytes) -> bool:
    if len(start) < 12 or not _GZIP.match(start) or len(start) > 16 * _CHUNK_BYTES:
        return len(start) >= 12  # Damage is for the decompressor to name.
    flags = start[3]
    end = 12 + int.from_bytes(start[10:12], "little") if flags & 4 else 10
    for flag in (8, 16):  # A name and a comment.
        if flags & flag and not (end := start.find(b"\0", end) + 1):
            return False
    return end + (flags & 2) <= len(start)


def decompressor(kind: str) -> Any:
    """One for a single member, with the interface of `bz2.BZ2Decompressor`."""
    if kind in ("gzip", "zlib"):
        from isal import igzip_lib

        flag = igzip_lib.DECOMP_GZIP if kind == "gzip" else igzip_lib.DECOMP_ZLIB
        return igzip_lib.IgzipDecompressor(flag)
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor()
    if kind in ("xz", "lzma"):
        import lzma

        container = lzma.FORMAT_XZ if kind == "xz" else lzma.FORMAT_ALONE
        return lzma.LZMADecompressor(container, memlimit=1 << _WINDOW_BITS)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WINDOW_BITS})


class _Unpacker(io.RawIOBase):
    def __init__(self, file: BinaryIO, kind: str, path: str) -> None:
        self.name = shown(path)
        self._file, self._kind = file, kind
        self._read = getattr(file, "read1", file.read)  # Takes what a pipe has, without waiting.
        self._member: Any = None
        self._ended = False
        self._position, self._most = 0, UNPACKED.value
        self._failure: FeedlineError | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._unpack(min(len(buffer), 16 * _CHUNK_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        contents, limit = io.BytesIO(), RECORD.value
        while contents.write(self._unpack(16 * _CHUNK_BYTES)):
            if contents.tell() > limit:
                raise self._fail(too_large_error(self.name))
        return contents.getvalue()

    def close(self) -> None:
        super().close()
        self._file.close()

    def _unpack(self, limit: int) -> bytes:
        if self._failure:
            raise self._failure
        while limit and not self._ended:
            packed, starved = b"", False
            if self._member is None or self._member.eof:
                if not (packed := self._next_member()):
                    break
            elif self._member.needs_input:
                packed = self._read(_CHUNK_BYTES)
                starved = not packed
            try:
                data: bytes = self._member.decompress(packed, limit)
            except Exception as error:  # Each library has errors of its own.
                raise self._explained(error) from None
            if data:
                self._position += len(data)
                if self._position > self._most:
                    raise self._fail(FeedlineError(f"{self.name} unpacks to {UNPACKED.refusal()}"))
                return data
            if starved and not self._member.eof:
                raise self._damaged("is cut short")
        return b""

    def _next_member(self) -> bytes:
        """Start on the next member and give its first bytes, or none at the end."""
        start: bytes
        if self._member is None:
            if not (start := self._read(_CHUNK_BYTES)):
                raise self._damaged("is cut short")
        else:  # Tapes, and xz itself, pad with zeros between members and after the last.
            start = self._member.unused_data.lstrip(b"\0")
            while not start and (more := self._read(_CHUNK_BYTES)):
                start = more.lstrip(b"\0")
        # ISA-L loses its place in a header with several optional fields that comes in two parts.
        while start and self._kind == "gzip" and not _has_whole_gzip_header(start):
            if not (more := self._read(_CHUNK_BYTES)):
                raise self._damaged("is cut short")
            start += more
        self._member, self._ended = decompressor(self._kind), not start
        return start

    def _explained(self, error: Exception) -> FeedlineError:
        if not isinstance(error, MemoryError) and "memory" not in str(error).lower():
            return self._damaged(f"is damaged ({error})")
        return self._fail(
            FeedlineError(
                f"{self.name} asks for a {self._kind} window of more than 2 GiB, or more than this "
                "process has memory for. Copy or make the file again, with a smaller window."
            )
        )

    def _damaged(self, what: str) -> FeedlineError:
        return self._fail(
            DamagedError(
                f"{self.name} {what}: its {self._kind} data cannot be unpacked beyond byte "
                f"{self._position:,} of the contents. Copy or make the file again."
            )
        )

    def _fail(self, error: FeedlineError) -> FeedlineError:
        self._failure = error  # Every later read gives it too, and none an end.
        return error
