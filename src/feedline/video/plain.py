"""A plain decode from the start, through the container. It defines what a video's frames are."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import av
from av.stream import Discard, Disposition

from feedline.core import limits
from feedline.core.errors import SampleError
from feedline.image.geometry import Size
from feedline.media.containers import demux, open_container
from feedline.media.read_ahead import ReadAhead
from feedline.storage.handles import Handle

Frames = Generator[av.VideoFrame, None, None]

FIX = "Replace it, or leave it out."


@contextlib.contextmanager
def open_stream(file: ReadAhead) -> Iterator[av.VideoStream]:
    """The stream that a player would show, ready to decode."""
    with open_container(file.file(), max_pixels=_most_pixels()) as container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.disposition & Disposition.attached_pic:
            raise SampleError(f"the file holds no video. {FIX}")
        if stream.codec_context is None:
            raise SampleError("FFmpeg has no decoder for the video's codec. Convert it to H.264.")
        check_size((stream.height, stream.width))
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        configure(stream.codec_context)
        yield stream


def configure(decoder: av.VideoCodecContext) -> None:
    decoder.thread_count = 1  # Workers already use every core.
    decoder.options = {"max_pixels": _most_pixels(), "flags": "+bitexact"}
    # Otherwise it passes over damage, and leaves whatever was in memory. The others flag the frame.
    if decoder.name == "hevc":
        decoder.options["err_detect"] = "explode"


def packets(stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    """The last one is empty, and flushes the decoder."""
    most = limits.VIDEO_FRAMES.value
    for count, packet in enumerate(demux(stream)):
        if packet.is_corrupt:
            raise SampleError(f"the video is cut short or damaged, after {count:,} frames. {FIX}")
        if count >= most and packet.size:
            raise SampleError(f"the video has {limits.VIDEO_FRAMES.refusal()}")
        yield packet


def frames(file: Handle) -> Frames:
    with open_stream(ReadAhead(file, is_whole=False)) as stream:
        for packet in packets(stream):
            yield from map(checked, packet.decode())


def checked(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise SampleError(f"a frame of the video is damaged. {FIX}")
    return frame


def check_size(size: Size) -> None:
    if (pixels := size[0] * size[1]) > limits.VIDEO_PIXELS.value:
        raise SampleError(f"a frame of the video has {limits.VIDEO_PIXELS.refusal(pixels)}")


def _most_pixels() -> str:
    """A bound on FFmpeg's memory, if the header lies. It counts the padding of rows too."""
    return str(min(2 * limits.VIDEO_PIXELS.value + (1 << 20), 2**31 - 1))
