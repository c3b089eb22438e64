"""The ways in which a zip archive's members are compressed."""

from typing import Any

from isal import igzip_lib

from feedline.core.errors import FeedlineError
from feedline.storage import compression

STORED = 0
METHODS = {STORED: "", 8: "deflate", 9: "deflate64", 12: "bzip2", 14: "lzma", 93: "zstd", 95: "xz"}

_DEFLATE64_STEP = 1024  # Its library has no limit on its output. So much gives at most 30 MB.


def decompressor(method: int) -> Any:
    """With the interface of `bz2.BZ2Decompressor`."""
    if (kind := METHODS[method]) == "deflate":  # The usual one, and so the quickest way to it.
        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
    if kind == "deflate64":
        return _Deflate64()
    return _Lzma() if kind == "lzma" else compression.decompressor(kind)


def unpack(unpacker: Any, data: bytes, limit: int) -> bytes | None:
    """None if the data is damaged."""
    try:
        result: bytes = unpacker.decompress(data, limit)
    except MemoryError:
        raise
    except Exception:  # Each library has errors of its own.
        return None
    return result


class _Lzma:
    """The header differs from that of an .lzma file. The first piece must hold all of it."""

    def __init__(self) -> None:
        self._inner, self._has_begun = compression.decompressor("lzma"), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def decompress(self, data: bytes, limit: int) -> Any:
        if not self._has_begun:
            data, self._has_begun = data[4:9] + b"\xff" * 8 + data[9:], True
        return self._inner.decompress(data, limit)


class _Deflate64:
    """What Windows Explorer uses for large files."""

    def __init__(self) -> None:
        try:
            import inflate64
        except ImportError:
            raise FeedlineError(
                "This archive uses Deflate64, as Windows does for large files. Run "
                "`pip install 'feedline[deflate64]'` on every worker."
            ) from None
        self._inner = inflate64.Inflater()
        self._input, self._output = bytearray(), bytearray()

    @property
    def needs_input(self) -> bool:
        return not (self._input or self._output)

    @property
    def eof(self) -> bool:
        return bool(self._inner.eof) and not self._output

    def decompress(self, data: bytes, limit: int) -> bytes:
        self._input += data
        while self._input and len(self._output) < limit and not self._inner.eof:
            self._output += self._inner.inflate(bytes(self._input[:_DEFLATE64_STEP]))
            del self._input[:_DEFLATE64_STEP]
        result = bytes(self._output[:limit])
        del self._output[:limit]
        return result
