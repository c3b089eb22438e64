"""Checks the structure of a Matroska or WebM file, and finds the data of its blocks.

FFmpeg passes over damage in silence, and takes a file that was cut short for a whole one.
"""

from collections.abc import Iterator

from feedline.core.errors import SampleError
from feedline.media.read_ahead import ReadAhead
from feedline.video.plain import FIX

_SEGMENT, _CLUSTER, _GROUP = 0x18538067, 0x1F43B675, 0xA0
_BLOCKS = (0xA3, 0xA1)


def blocks(file: ReadAhead) -> Iterator[int]:
    """Where each block ends, of any track. That is also where its packet does."""
    at, ends, has_begun = 0, [file.size], False
    while True:
        while ends and at == ends[-1]:
            ends.pop()
        if not ends or (has_begun and len(ends) == 1):  # Whatever follows the segment is not used.
            return
        head = file.piece(at, 12)
        name_size = 9 - head[0].bit_length()
        width = 9 - head[name_size].bit_length() if name_size < min(5, len(head)) else 9
        if width > 8:
            raise _damaged(at)
        name, unknown = int.from_bytes(head[:name_size]), (1 << 7 * width) - 1
        size = int.from_bytes(head[name_size : name_size + width]) & unknown
        start = at + name_size + width
        if size == unknown and name in (_SEGMENT, _CLUSTER):  # As browsers record.
            size = ends[-1] - start if name == _SEGMENT else 0
        if not start <= start + size <= ends[-1]:
            raise _damaged(at)
        if name in (_SEGMENT, _CLUSTER, _GROUP):
            at, has_begun = start, True
            ends.append(start + size)
            continue
        at = start + size
        if name in _BLOCKS:
            yield at


def _damaged(at: int) -> SampleError:
    return SampleError(f"the video is cut short, or damaged at byte {at:,}. {FIX}")
