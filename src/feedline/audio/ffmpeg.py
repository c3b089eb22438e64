"""Decodes a file's first track of sound with FFmpeg, through PyAV."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from feedline.audio.recording import TOLERANCE, Decoded, damaged, refuse_long
from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.media.containers import demux, open_container
from feedline.media.read_ahead import ReadAhead

BARE = ("mp3", "aac")  # Formats that are only a row of frames, with no times and no index.

_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", re.S)  # An MP3's size.
_CLOCK = re.compile(r"(\d{1,6}):(\d\d):(\d\d(\.\d+)?)")


class Placed(NamedTuple):
    start: int  # The number of its first sample, in a whole decode.
    frame: av.AudioFrame

    @property
    def stop(self) -> int:
        return self.start + self.frame.samples


class Track:
    def __init__(self, container: av.container.InputContainer, file: ReadAhead) -> None:
        self._file = file
        if not container.streams.audio:
            raise SampleError("the file has no sound. Leave it out with filter.")
        self.container, self.stream = container, container.streams.audio[0]
        self.format = container.format.name.partition(",")[0]
        self.codec: Any = self.stream.codec_context
        if self.codec is None or not self.stream.time_base:
            raise SampleError("its sound is in a coding that FFmpeg lacks. Convert it to FLAC.")
        self.codec.options = {"err_detect": "crccheck+explode"} if self.is_lossless else {}
        self.tick = self.stream.time_base
        for stream in container.streams:
            if stream.index != self.stream.index:
                stream.discard = av.stream.Discard.all

    @property
    def is_lossless(self) -> bool:
        return bool(self.codec.codec.lossless and not self.codec.codec.lossy)

    @property
    def stated_seconds(self) -> float | None:
        """What the file itself says. FFmpeg's other durations are guesses from the bit rate."""
        stream, container = self.stream, self.container
        # An MP3's header also gives the encoder's delay, which is the start time.
        has_header = self.format == "mp3" and stream.start_time and not self._is_joined()
        if stream.duration and (has_header or self.format in ("mov", "flac", "nistsphere")):
            return float(stream.duration * self.tick)
        if self.format != "matroska":
            return None
        if clock := _CLOCK.fullmatch(stream.metadata.get("DURATION", "")):
            seconds = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
            return min(seconds, (container.duration or 0) / av.time_base)  # A tag may be stale.
        return None

    def _is_joined(self) -> bool:
        """Whether an MP3 is a sixteenth larger than its header says. FFmpeg then ignores that."""
        start = _tag_size(self._file.piece(0, 10))
        stated = _XING.search(self._file.piece(start, 64))
        return bool(stated and 16 * (self._file.size - start) > 17 * int.from_bytes(stated[1]))

    def frames(self, *, may_be_empty: bool = False) -> Iterator[av.AudioFrame]:
        """From where the file stands to its end, which must be where the file says that it is."""
        frame = None
        for frame in decoded(self.codec, demux(self.stream), self.format in BARE):
            yield frame
        if frame is None and not may_be_empty:
            raise damaged("none of its sound can be decoded")
        if frame is not None and frame.pts is not None:
            self.refuse_early_end(float(frame.pts * self.tick) + frame.samples / frame.rate)

    def refuse_early_end(self, seconds: float) -> None:
        if (stated := self.stated_seconds) and seconds < stated - TOLERANCE:
            raise damaged(f"it ends at {seconds:.2f} s, though its header promises {stated:.2f} s")


@contextlib.contextmanager
def open_track(file: ReadAhead) -> Iterator[Track]:
    with open_container(file.file(), codec_whitelist=_audio_decoders()) as container:
        yield Track(container, file)


@functools.cache
def _audio_decoders() -> str:
    """FFmpeg would otherwise decode a video's first pictures, to learn about them."""
    names = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # It only encodes.
            names += [name] * (av.Codec(name, "r").type == "audio")
    return ",".join(names)


def decoded(codec: Any, packets: Iterable[Any], is_bare: bool) -> Iterator[av.AudioFrame]:
    """A bare file may end in tags or half a frame. There, an error counts if sound follows."""
    failure, form = None, None
    for packet in packets:
        try:
            frames = codec.decode(_untagged(packet) if is_bare and packet else packet)
        except av.FFmpegError as error:
            if not is_bare:
                raise
            failure, frames = error, []
        for frame in frames:
            if failure:
                raise failure
            own = (frame.rate, frame.layout.nb_channels, frame.format.name)
            if own != (form := form or own) or not frame.rate:
                raise SampleError("its rate or its channels change midway. Convert it to FLAC.")
            yield frame


def _untagged(packet: Any) -> Any:
    """Where files were joined, their tags lie before a frame, which the decoder would lose."""
    data, start = memoryview(packet), 0
    while size := _tag_size(data[start : start + 10]):
        start += size
    if not 0 < start < len(data):
        return packet
    rest: Any = av.Packet(len(data) - start)
    rest.update(data[start:])
    return rest


def _tag_size(head: bytes | memoryview) -> int:
    """Of the ID3 tag that starts with these ten bytes, or 0."""
    if head[:3] == b"ID3" and len(head) == 10:
        return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    return 128 if head[:3] == b"TAG" else 0


def counted(frames: Iterable[av.AudioFrame], start: int = 0) -> Iterator[Placed]:
    for frame in frames:
        yield Placed(start, frame)
        start += frame.samples


def whole(track: Track) -> Decoded:
    frames = []
    for placed in counted(track.frames()):
        refuse_long(placed.stop * placed.frame.layout.nb_channels, is_all=False)
        frames.append(placed.frame)
    return Decoded(frames[0].rate, _samples(frames))


def between(placed: Iterable[Placed], start: int, stop: int, channels: int) -> Array:
    """Some samples of frames that follow each other. No later frame is decoded."""
    found = []
    for each in itertools.dropwhile(lambda each: each.stop <= start, placed):
        found.append(each)
        if each.stop >= stop:
            break
    if not found or found[0].start > start or found[-1].stop < stop:
        raise damaged("a part of its sound is missing")
    if (samples := _samples([each.frame for each in found])).shape[1] != channels:
        raise SampleError("its channels change midway. Convert it to FLAC.")
    return samples[start - found[0].start : stop - found[0].start]


def _samples(frames: list[av.AudioFrame]) -> Array:
    """float32 (samples, channels), in which integers are scaled as libsndfile scales them."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # The queue would refuse times that were rounded.
        queue.write(frame)
    if (joined := queue.read()) is None:
        raise damaged("none of its sound can be decoded")
    kind = np.dtype(_TYPES[joined.format.packed.name])
    each = joined.samples * joined.layout.nb_channels // len(joined.planes)
    planes = [np.frombuffer(plane, kind, each) for plane in joined.planes]  # type: ignore[call-overload]
    samples: Array = np.stack(planes, axis=1, dtype=np.float32).reshape(joined.samples, -1)
    if kind.kind != "f":
        samples -= 128 * (kind.kind == "u")
        samples *= 2.0 ** (1 - 8 * kind.itemsize)
    return samples
