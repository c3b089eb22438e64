"""Reads a part of an MP3 or a bare AAC file, by an index that is kept in this host's cache.

Their frames do not say when they sound, so the first visit counts them all, without decoding. An
index is pairs: a frame's offset and its first sample, about once a second, and then the file's size
and length.
"""

from collections import deque
from collections.abc import Iterator

import av
import numpy as np

from feedline.audio.ffmpeg import Placed, Track, between, counted, decoded
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.recording import PREROLL, TOLERANCE, damaged
from feedline.core.buffers import Array
from feedline.media.containers import demux
from feedline.media.read_ahead import ReadAhead

_FRAMES_APART = 32
_PIECE = 1 << 16


class Indexed:
    def __init__(self, file: ReadAhead, track: Track, indexes: FrameIndexes) -> None:
        self._file, self._codec = file, track.codec.name
        self.rate, self.channels = track.codec.sample_rate, track.codec.channels
        index = indexes.of(file.handle, lambda: self._index(track), av.ffmpeg_version_info)
        self._offsets, self._starts = index.reshape(-1, 2).T
        self.length = int(self._starts[-1])

    def read(self, start: int, stop: int) -> Array:
        first = max(0, int(self._starts.searchsorted(start - PREROLL * self.rate, "right")) - 1)
        offset, end = self._offsets[[first, int(self._starts.searchsorted(stop))]].tolist()
        self._file.expect((end - offset) / self._file.size)
        placed = self._decoded(offset, end, int(self._starts[first]))
        return between(placed, start, stop, self.channels)

    def _index(self, track: Track) -> Array:
        self._file.expect(1)
        delay, marks = track.stream.start_time or 0, []
        for number, packet in enumerate(demux(track.stream)):
            if number % _FRAMES_APART == 0 and packet.pos is not None and packet.pts is not None:
                marks.append((packet.pos, round((packet.pts - delay) * track.tick * self.rate)))
        offset, start = (marks[-2:] or [(0, 0)])[0]
        if not (last := deque(self._decoded(offset, self._file.size, start), maxlen=1)):
            raise damaged("its last frames cannot be decoded")
        track.refuse_early_end((length := last[0].stop) / self.rate)
        stated = round((track.stated_seconds or 0) * self.rate)
        if 0 < length - stated < TOLERANCE * self.rate:  # The rest is the encoder's padding.
            length = stated
        return np.array([*(mark for mark in marks if mark[1] < length), (self._file.size, length)])

    def _decoded(self, offset: int, end: int, start: int) -> Iterator[Placed]:
        codec = av.CodecContext.create(self._codec, "r")

        def packets() -> Iterator[av.Packet | None]:  # type: ignore[type-arg]
            for at in range(offset, end, _PIECE):
                yield from codec.parse(self._file.piece(at, min(_PIECE, end - at)))
            yield from (*codec.parse(None), None)

        return counted(decoded(codec, packets(), is_bare=True), start)
