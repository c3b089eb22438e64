"""A PNG's pixels, apart from its metadata.

Pillow refuses a file for a wrong checksum or a large profile in a chunk that no pixel depends on,
yet never looks at the checksums of the pixels. So it is given only the chunks that matter, checked.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from feedline.core.errors import SampleError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INDEXED = b"\x03"  # A colour type, in the header.
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


class _Chunk(NamedTuple):
    kind: bytes
    body: bytes
    checksum: bytes

    def is_sound(self) -> bool:
        return self.checksum == zlib.crc32(self.body, zlib.crc32(self.kind)).to_bytes(4)

    def encoded(self) -> bytes:
        return len(self.body).to_bytes(4) + self.kind + self.body + self.checksum


def without_metadata(data: bytes, alpha: bool = False) -> bytes:
    """A PNG of the same pixels and nothing else. One whose pixels are not all sound is refused.

    With `alpha`, the chunk that makes some colours transparent counts among them.
    """
    chunks = list(_chunks(data))
    kinds = {chunk.kind for chunk in chunks}
    if b"CgBI" in kinds:
        raise SampleError(
            "The PNG is in Apple's own variant (CgBI), made for iOS apps. Convert it to a plain "
            "PNG, or leave it out."
        )
    wanted = (b"IHDR", b"PLTE", b"tRNS")[: 2 + alpha]
    header = [chunk for chunk in chunks if chunk.kind in wanted]
    pixels = [chunk for chunk in chunks if chunk.kind == b"IDAT"]
    stream = b"".join(chunk.body for chunk in pixels)
    # The compressed stream has a checksum of its own, which settles any doubt about its chunks.
    is_whole = (b"IEND" in kinds and all(map(_Chunk.is_sound, pixels))) or _inflates(stream)
    if not is_whole and b"IEND" not in kinds:
        raise SampleError(
            f"The PNG is truncated or damaged: its {len(data):,} bytes do not lead to the end of "
            "the image. Copy the file again, or leave it out."
        )
    lacks_palette = data[25:26] == _INDEXED and b"PLTE" not in kinds  # Pillow would show black.
    if not is_whole or lacks_palette or not all(map(_Chunk.is_sound, header)):
        raise SampleError(
            "The PNG is damaged (its header, palette or pixels are missing or fail their "
            "checksum). Replace the file, or leave it out."
        )
    return _file(*header, _sound(b"IDAT", stream))


def orientation_carriers(data: bytes) -> Iterator[bytes]:
    """For each chunk that may hold an orientation, the likeliest first, a PNG of one pixel with it.

    They are apart so that one which Pillow refuses does not hide another.
    """
    header = _sound(b"IHDR", (1).to_bytes(4) * 2 + b"\x08\0\0\0\0")
    for kind, body, _ in sorted(_chunks(data), key=lambda chunk: chunk.kind != b"eXIf"):
        if kind == b"eXIf" or (kind in _TEXT and body.startswith(_ORIENTATION_KEYS)):
            yield _file(header, _sound(kind, body), _sound(b"IDAT", zlib.compress(b"\0\0")))


def _chunks(data: bytes) -> Iterator[_Chunk]:
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and len(kind := data[start + 4 : start + 8]) == 4 and kind.isalpha():
        stop = start + 8 + int.from_bytes(data[start : start + 4])
        yield _Chunk(kind, data[start + 8 : stop], data[stop : stop + 4])
        start = stop + 4


def _sound(kind: bytes, body: bytes) -> _Chunk:
    return _Chunk(kind, body, zlib.crc32(kind + body).to_bytes(4))


def _file(*chunks: _Chunk) -> bytes:
    return b"".join([SIGNATURE, *map(_Chunk.encoded, chunks), _sound(b"IEND", b"").encoded()])


def _inflates(stream: bytes) -> bool:
    inflater, piece = zlib.decompressobj(), 16_384  # Each grows at most a thousand times.
    try:
        for start in range(0, len(stream), piece):
            inflater.decompress(stream[start : start + piece])
            if inflater.eof:
                return True
    except zlib.error:
        pass
    return False
