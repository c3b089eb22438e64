"""The index of a video's frames, and its place in this host's cache.

An index is found by the version of the file that holds the video, or by a hash of the video if that
is in memory. One that is missing or damaged is made again, which costs only time.
"""

from collections.abc import Callable
from typing import NamedTuple

import av
import msgspec
import numpy as np

from feedline.core import limits
from feedline.core.buffers import Array
from feedline.image.geometry import Size
from feedline.storage.cache.records import RollingStore
from feedline.storage.handles import Handle

FORMAT = 1
SHARE_OF_CACHE = 0.25

# Packets are in the order of decoding. No other needs a `leaf`.
PACKET = np.dtype([("offset", "<i8"), ("size", "<i4"), ("leaf", "?")])
# Frames are in the order in which they are shown. Decoding starts at the packet `entry`.
FRAME = np.dtype([("time", "<f8"), ("packet", "<i4"), ("entry", "<i4")])


class Setup(msgspec.Struct, frozen=True, array_like=True):
    """What a decoder would have learnt from the container, and from the stream's start."""

    codec: str
    extradata: bytes
    preface: bytes  # Goes before the first packet that it gets.
    colorspace: int
    color_range: int
    reorder_depth: int


class Index(NamedTuple):
    size: Size  # Of the first frame, as it is stored.
    orientation: int  # As EXIF numbers them.
    setup: Setup | None  # Without it, only the times are known, and decoding starts at the start.
    frames: Array
    packets: Array

    def serialise(self) -> bytes:
        return msgspec.msgpack.encode((*self[:3], self.frames.tobytes(), self.packets.tobytes()))


_decode = msgspec.msgpack.Decoder(tuple[Size, int, Setup | None, bytes, bytes]).decode


def deserialise(data: bytes | memoryview) -> Index:
    size, orientation, setup, frames, packets = _decode(data)
    arrays = np.frombuffer(frames, FRAME), np.frombuffer(packets, PACKET)
    return Index(size, orientation, setup, *arrays)


class Indexes:
    def __init__(self) -> None:
        # Another FFmpeg may read an edit list otherwise, and would then make another index.
        name = f"video indexes {FORMAT} {av.ffmpeg_version_info}"
        self._store = RollingStore(name, share=SHARE_OF_CACHE)

    def of(self, file: Handle, scan: Callable[[Handle], Index]) -> Index:
        # An index that was made under a higher limit must let nothing past a lower one.
        most = limits.VIDEO_FRAMES.value, limits.VIDEO_PIXELS.value
        key = file.cache_key() + b"%d %d" % most
        (data,) = self._store.get([key])
        if data is None:
            data = scan(file).serialise()
            file.raise_fault()  # FFmpeg may have taken it for the file's end.
            self._store.put([(key, data)])
        return deserialise(data)

    def close(self) -> None:
        self._store.close()
