"""Reads a part of the sound in a container that can seek by time, such as MP4 or Matroska.

A time names a sample only if no frame before it was lost or repeated, as happens where files were
joined. MP4 lists its frames, which settles that. In any other container the first visit counts
them, without decoding. Its index is two numbers: 1 if the clock keeps step, and the length.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, TypeVar

import av
import numpy as np

from feedline.audio.ffmpeg import Placed, Track, between, counted, open_track
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.recording import PREROLL
from feedline.core.buffers import Array
from feedline.media.containers import demux
from feedline.media.read_ahead import ReadAhead

T = TypeVar("T")

_ROUNDING = 0.0015  # Seconds. Matroska's times are whole milliseconds.
_CLOCKED = ("mov", "matroska", "flv", "mpegts", "flac")  # In the rest, FFmpeg counts the samples.


class _IrregularError(Exception):
    """The frames' times do not tell which samples they hold."""


class Timed:
    """Times may be rounded, but most codings have frames of one size, which gives the sample.

    With any other, or with times that jump, the file is decoded from its start.
    """

    def __init__(self, file: ReadAhead, track: Track, indexes: FrameIndexes) -> None:
        self._file, self._track = file, track
        # The first frame is short by the encoder's delay, so the second is the measure.
        self._second = list(itertools.islice(counted(track.frames()), 2))[-1]
        self.rate, self.channels = self._second.frame.rate, self._second.frame.layout.nb_channels
        self._seconds = track.stated_seconds or (track.container.duration or 0) / av.time_base
        self._can_seek = track.format not in _CLOCKED or self._lists_even_times()
        if self._can_seek:
            self.length = self._measured()
        else:
            index = indexes.of(file.handle, self._index, av.ffmpeg_version_info)
            can_seek, self.length = index.tolist()
            self._can_seek = bool(can_seek)

    def read(self, start: int, stop: int) -> Array:
        def part(placed: Iterator[Placed]) -> Array:
            return between(placed, start, stop, self.channels)

        return self._from(start, part, (stop - start + PREROLL * self.rate) / self.length)

    def _lists_even_times(self) -> bool:
        track = self._track
        if track.format != "mov" or len(listed := track.stream.index_entries) < 2:
            return False
        if track.codec.name.startswith("pcm_"):  # Its times are its samples' numbers.
            return True
        second, last = listed[1].timestamp, listed[-1].timestamp
        is_all = last * track.tick > self._seconds - 1  # Later fragments may not be listed yet.
        return is_all and self._keeps_step(last - second, len(listed) - 2)

    def _index(self) -> Array:
        with open_track(self._file) as track:
            self._file.expect(1)
            times: list[Any] = [packet.pts for packet in demux(track.stream) if packet.size]
        if len(times) > 1 and None not in times and self._track.codec.name != "vorbis":
            self._can_seek = self._keeps_step(times[-1] - times[1], len(times) - 2)
        return np.array([self._can_seek, self._measured()])

    def _keeps_step(self, ticks: int, frames: int) -> bool:
        seconds = Fraction(frames * self._second.frame.samples, self.rate)
        return bool(abs(ticks * self._track.tick - seconds) <= _ROUNDING)

    def _measured(self) -> int:
        near_end = int(self._seconds * self.rate)
        return self._from(near_end, lambda placed: deque(placed, maxlen=1)[0].stop)

    def _from(self, start: int, use: Callable[[Iterator[Placed]], T], share: float = 0) -> T:
        if start > 2 * PREROLL * self.rate and self._can_seek:
            with contextlib.suppress(_IrregularError):
                return use(self._sought(start, share))
        with open_track(self._file) as track:
            return use(counted(track.frames()))

    def _sought(self, start: int, share: float) -> Iterator[Placed]:
        track, origin = self._track, self._second.frame.pts
        # Matroska lists only where its pictures are.
        videos = track.container.streams.video if track.format == "matroska" else ()
        listed = (*videos, track.stream)[0]
        if origin is None or not listed.time_base:
            raise _IrregularError
        seconds = origin * track.tick + Fraction(start, self.rate) - PREROLL
        try:
            track.container.seek(int(seconds / listed.time_base), stream=listed)
        except av.FFmpegError:
            raise _IrregularError from None
        self._file.expect(share)
        last = None
        for frame in track.frames(may_be_empty=True):
            placed = Placed(self._start_of(frame, origin), frame)
            is_late = placed.start > start - PREROLL * self.rate // 2
            if placed.start != last.stop if last else is_late:
                raise _IrregularError
            yield (last := placed)
        if last is None:
            raise _IrregularError

    def _start_of(self, frame: av.AudioFrame, origin: int) -> int:
        track, size = self._track, self._second.frame.samples
        if frame.pts is None or frame.rate != self.rate or not size:
            raise _IrregularError
        samples = float((frame.pts - origin) * track.tick * self.rate)
        if track.is_lossless and track.tick * self.rate <= 1:
            return self._second.start + round(samples)
        if abs((nearest := round(samples / size) * size) - samples) > _ROUNDING * self.rate:
            raise _IrregularError
        return self._second.start + nearest
