"""Reads a part of a FLAC file with the kernel's decoder, which finds it without a seek table."""

import re
from typing import NamedTuple

import numpy as np

from feedline.audio import _kernel
from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.recording import damaged
from feedline.core.buffers import Array
from feedline.media.read_ahead import ReadAhead

_HEAD = 42  # The signature, a block's header, and STREAMINFO.
_MORE = re.compile(rb"\xff[\xf8\xf9]|fLaC")  # Where files were joined without encoding.
_MOST_BLOCKS = 1000
_MOST_AT_ONCE = 16 << 20
_NEAR = 4  # Frames that are quicker to decode than to search past.
_STRIDES = 4  # The fewest in which a search crosses a file.
_WORTH_A_REQUEST = 1 << 20  # Where strides are shorter, reading the whole file is quicker.


class _Place(NamedTuple):
    offset: int
    sample: int


class Flac:
    """Every frame says which sample it starts at, and has a checksum.

    Where files were joined, the frames' numbers start again, so a plain search could end in any of
    them. A file's index is the `_Place` of a frame near the end of its first recording.
    """

    def __init__(self, file: ReadAhead, indexes: FrameIndexes) -> None:
        self._file, self._indexes, head = file, indexes, file.piece(0, _HEAD)
        self._block, fields = int.from_bytes(head[10:12]), int.from_bytes(head[18:26])
        self.rate, self.length = fields >> 44, fields & (1 << 36) - 1
        self.channels, self._bits = (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
        self._stream = (self.channels, self._bits, self._block)
        # A frame is stored plainly if coding would make it larger, unless the header says more.
        plain = self._block * self.channels * (self._bits + 1) // 8 + 64
        stated = int.from_bytes(head[15:18])
        self._largest = max(plain, stated)
        frames = -(-self.length // max(1, int.from_bytes(head[8:10])))
        self._most_bytes = frames * (stated or plain)
        self._silent = 8 + 2 * self.channels  # No frame of any recording has fewer bytes.
        self._smallest = max(self._silent, int.from_bytes(head[12:15]))

    @property
    def is_usual(self) -> bool:
        """The others are left to FFmpeg.

        One that was written to a pipe has no length. One that was cut without encoding keeps its
        frames' numbers, so the first is not 0.
        """
        if not (self.length and self.rate and self._block) or self._bits > _kernel.MAX_BITS:
            return False
        return self._file.piece(self._after_metadata() + 4, 1) == b"\0"

    def read(self, start: int, stop: int) -> Array:
        samples = np.empty((stop - start, self.channels), np.float32)
        first = _Place(self._after_metadata(), 0)
        offset, sample = self._before(start, first) if start > _NEAR * self._block else first
        density = (self._file.size - first.offset) / self.length
        while sample < stop:
            size = min(int((stop - sample) * density * 1.1), _MOST_AT_ONCE) + self._largest
            data = self._file.piece(offset, size)
            used, sample = _kernel.decode_frames(self._stream, data, sample, samples, start)
            if not used:
                raise damaged(
                    f"it has no valid frame at {sample / self.rate:.2f} s, though its header "
                    f"promises {self.length / self.rate:.2f} s"
                )
            offset += used
        if stop == self.length and _MORE.match(self._file.piece(offset, 4)):
            raise damaged(f"it goes on past the {stop / self.rate:.2f} s that its header states")
        return samples

    def _after_metadata(self) -> int:
        offset = 4
        for _ in range(_MOST_BLOCKS):
            if len(header := self._file.piece(offset, 4)) < 4:
                break
            offset += 4 + int.from_bytes(header[1:])
            if header[0] & 0x80:
                return offset
        raise damaged("its metadata does not end")

    def _before(self, sample: int, first: _Place) -> _Place:
        """A frame of the first recording, shortly before a sample if the file can be searched."""
        last = _Place(*self._indexes.of(self._file.handle, lambda: self._index(first)).tolist())
        return self._search(sample, first, last) if sample < last.sample else last

    def _index(self, first: _Place) -> Array:
        if not self._fits_its_header(first):
            return np.array(first)
        if self._stride(first) < _WORTH_A_REQUEST:
            self._file.expect(1)
        return np.array(self._search(self.length, first))

    def _fits_its_header(self, first: _Place) -> bool:
        """Whether its size and its last frame do. Joined files of equal lengths can pass."""
        reach = 2 * self._largest
        tail = self._file.piece(max(first.offset, self._file.size - reach), reach)
        if not (found := _kernel.find_frame(self._stream, tail)):
            return False
        last = np.empty((1, self.channels), np.float32)
        frames = tail[found[0] :]
        used, end = _kernel.decode_frames(self._stream, frames, found[1], last, self.length - 1)
        size = self._file.size - first.offset - len(rest := frames[used:])
        return end == self.length and not _MORE.match(rest) and size <= self._most_bytes

    def _stride(self, place: _Place) -> int:
        """Too few bytes to get from this frame to one with a higher number in a later recording.

        Between them lie the rest of this recording, whose header states its smallest frame, and
        the start of that one, which may be silent.
        """
        rest, start = (self.length - place.sample) // self._block, place.sample // self._block
        return min(rest * self._smallest + start * self._silent - 1, self._file.size // _STRIDES)

    def _search(self, sample: int, low: _Place, last: _Place | None = None) -> _Place:
        """No frame from `high.offset` on is of use.

        Unless a `last` frame is known to be of the first recording, it goes by strides. One that
        lands in a later recording finds a lower number, and goes back.
        """
        high, turn = last or _Place(self._file.size, self.length), 0
        while sample - low.sample > _NEAR * self._block and high.offset - low.offset > 1:
            share = (sample - 2 * self._block - low.sample) / (high.sample - low.sample)
            if (turn := turn + 1) > 4 and turn % 2:  # Long silences can mislead every guess.
                share = 0.5
            step = int(share * (high.offset - low.offset))
            guess = low.offset + max(1, step if last else min(step, self._stride(low)))
            # A part of a frame, one that may be damaged, and a whole one.
            found = _kernel.find_frame(self._stream, self._file.piece(guess, 3 * self._largest))
            if found and low.sample < found[1] <= sample:
                low = _Place(guess + found[0], found[1])
            else:
                high = _Place(guess, found[1] if found and found[1] > sample else high.sample)
        return low
