"""Decodes chosen frames, from only the packets that they depend on."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.storage.handles import Handle
from feedline.video import plain
from feedline.video.index import Index, Setup

_GAP_BYTES = 128 << 10  # To fetch so much in vain is quicker than another request.
_FETCH_BYTES = 32 << 20  # How much is in memory at once.

_Run = tuple[Array, set[int]]  # What one decoder gets: packets' numbers, and which are wanted.


def frames(file: Handle, index: Index, numbers: Array) -> Iterator[av.VideoFrame]:
    """The frames with these numbers, which rise, as a plain decode from the start gives them.

    The first bytes are fetched at once, and decoding waits for the first `next`.
    """
    if index.setup is None:
        return _all_of(len(numbers), _from_the_start(file, numbers))
    runs = _runs(index, numbers)
    contents = _fetched(file, index.packets[np.concatenate([needed for needed, _ in runs])])
    return _all_of(
        len(numbers), _by_index(index, runs, itertools.chain([next(contents)], contents))
    )


def _all_of(count: int, decoded: plain.Frames) -> Iterator[av.VideoFrame]:
    try:
        with contextlib.closing(decoded):
            for frame in decoded:
                count -= 1
                yield frame
    except av.FFmpegError as error:
        raise SampleError(f"the video is damaged ({error.strerror}). {plain.FIX}") from None
    if count:
        raise _lost()


def _from_the_start(file: Handle, numbers: Array) -> plain.Frames:
    wanted = set(numbers.tolist())
    with contextlib.closing(plain.frames(file)) as decoded:
        for number, frame in enumerate(itertools.islice(decoded, int(numbers[-1]) + 1)):
            if number in wanted:
                yield frame


def _by_index(index: Index, runs: list[_Run], contents: Iterator[memoryview]) -> plain.Frames:
    assert index.setup
    for needed, wanted in runs:
        # A frame that does not come, wanted or not, means that others refer to a wrong picture.
        in_run = np.isin(index.frames["packet"], needed) & (index.frames["entry"] >= needed[0])
        due = iter(index.frames["packet"][in_run].tolist())
        expected = next(due)
        for frame in map(plain.checked, _decoded(index.setup, needed.tolist(), contents)):
            if frame.pts == expected:
                if expected in wanted:
                    yield frame
                expected = next(due, -1)
        if expected != -1:
            raise _lost()


def _runs(index: Index, numbers: Array) -> list[_Run]:
    spans: list[tuple[int, int, set[int]]] = []
    for _, packet, entry in index.frames[numbers].tolist():
        first, last, wanted = entry, packet, {packet}
        while spans and first <= spans[-1][1]:
            earlier = spans.pop()
            earlier[2].update(wanted)
            first, last, wanted = min(first, earlier[0]), max(last, earlier[1]), earlier[2]
        spans.append((first, last, wanted))
    runs = []
    for first, last, wanted in spans:
        is_needed = ~index.packets["leaf"][first : last + 1]
        is_needed[[0, *(packet - first for packet in wanted)]] = True
        runs.append((first + np.flatnonzero(is_needed), wanted))
    return runs


def _fetched(file: Handle, packets: Array) -> Iterator[memoryview]:
    """Each packet's bytes. Neighbours come as one range, and ranges are fetched side by side."""
    ranges: list[list[int]] = []  # Each is a start and an end.
    places: list[
        tuple[int, int, int]
    ] = []  # A range's number, and a packet's start and size there.
    total = 0
    for count, (offset, size, _) in enumerate(packets.tolist(), 1):
        if not (ranges and 0 <= offset - ranges[-1][1] <= _GAP_BYTES):
            ranges.append([offset, offset])
        total += offset + size - ranges[-1][1]
        ranges[-1][1] = offset + size
        places.append((len(ranges) - 1, offset - ranges[-1][0], size))
        if total >= _FETCH_BYTES or count == len(packets):
            data = file.read_ranges([(start, end - start) for start, end in ranges])
            yield from (memoryview(data[n])[at : at + length] for n, at, length in places)
            ranges, places, total = [], [], 0


def _decoded(
    setup: Setup, numbers: list[int], contents: Iterator[memoryview]
) -> Iterator[av.VideoFrame]:
    """A frame's `pts` is its packet's number. The decoder is new, so no other video can show."""
    decoder: Any = av.CodecContext.create(setup.codec, "r")
    decoder.extradata, decoder.reorder_depth = setup.extradata or None, setup.reorder_depth
    decoder.colorspace, decoder.color_range = setup.colorspace, setup.color_range
    plain.configure(decoder)
    for number in numbers:
        data: Any = next(contents)
        if number == numbers[0] > 0:
            data = setup.preface + data
        packet: Any = av.Packet(
            len(data)
        )  # Only a packet of FFmpeg's own has the padding it needs.
        packet.update(data)
        packet.pts = number
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _lost() -> SampleError:
    return SampleError(f"the video is damaged, and a frame of it cannot be decoded. {plain.FIX}")
