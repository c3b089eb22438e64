"""Opens one file with FFmpeg, through PyAV, so that it can open nothing else.

FFmpeg knows hundreds of formats, and some of them, such as playlists, name other files and URLs.
So only a few self-contained ones are allowed, and no protocol at all.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import av

from feedline.core import signatures
from feedline.core.errors import SampleError

# FFmpeg's names. `mov` also reads MP4 and M4A, and `matroska` also WebM.
_FORMATS = "mov,matroska,avi,flv,mpegts,ogg,aac,mp3,flac,wav,w64,aiff,caf,nistsphere"
_CONFINED = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


@contextlib.contextmanager
def open_container(
    file: Any, *, buffer_size: int = 32768, **options: str
) -> Iterator[av.container.InputContainer]:
    """`file` is seekable, and is read `buffer_size` bytes at a time. `options` are FFmpeg's.

    An error of FFmpeg's, while opening or in the block, becomes a `SampleError`.
    """
    file.seek(0)
    try:
        container = av.open(
            file,
            "r",
            options=options,
            container_options=_CONFINED,
            buffer_size=buffer_size,
            metadata_errors="replace",  # Tags are often in some old encoding, and are not used.
        )
    except (av.FFmpegError, OSError) as error:  # A seek before the start is the file's OSError.
        file.seek(0)
        head = bytes(file.read(signatures.HEAD_BYTES))
        what = signatures.in_place_of_media(head) or (
            f"damaged, or is in no format that Feedline decodes ({error.strerror}). Replace it, or "
            "leave it out"
        )
        raise SampleError(f"the file, which starts with {head[:12]!r}, is {what}.") from None
    try:
        with container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise SampleError(
            f"the file is damaged ({error.strerror}). Replace it, or leave it out."
        ) from None


def demux(stream: Any) -> Iterator[Any]:
    """A stream's packets, from where its file stands. The last is empty, and flushes a decoder."""
    # After that one, PyAV may fail to flush another stream that began late, as in FLV or MPEG-TS.
    with contextlib.suppress(IndexError):
        yield from stream.container.demux(stream)
