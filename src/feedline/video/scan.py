"""Makes a video's index, in one pass over its packets. As a rule, one frame is decoded.

Headers say which packets give frames, and in which order. Where they leave a doubt, a plain decode
settles it. A video whose packets cannot be decoded apart from their container gets only its times.
"""

import struct
from typing import Any, NamedTuple

import av
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.media.read_ahead import ReadAhead
from feedline.storage.handles import Handle
from feedline.video import bitstream, matroska, plain
from feedline.video.index import FRAME, PACKET, Index, Setup

# EXIF's orientations, by the signs of a display matrix's first four numbers.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_MOST_REORDERED = 16  # Frames, in H.264 and HEVC.
_ROW = np.dtype(
    [
        *[(name, "i8") for name in ("offset", "size", "pts", "hidden")],
        *[(name, "i8") for name in bitstream.Facts._fields],
    ]
)


class _Pass(NamedTuple):
    first: av.VideoFrame | None
    rows: Array | None  # For each packet, unless some cannot be decoded apart.
    preface: bytes


def scan(file: Handle) -> Index:
    with plain.open_stream(buffered := ReadAhead(file, is_whole=True)) as stream:
        decoder, tick = stream.codec_context, stream.time_base or 1
        rate = float(stream.guessed_rate or 25)
        colours = decoder.colorspace, decoder.color_range
        first, rows, preface = _read(stream, buffered)
        start = decoder.name, decoder.extradata or b"", preface, *colours
        depth = decoder.reorder_depth
    if first is None:
        raise SampleError(f"the video has no frames. {plain.FIX}")
    picture = (first.height, first.width), _orientation(first)

    order = None if rows is None else _expected(rows, first, depth)
    if rows is None or order is None:
        stamps = [frame.pts for frame in plain.frames(file)]
        order = None if rows is None else _observed(rows, stamps, first)
        if rows is None or order is None:
            frames = np.zeros(len(stamps), FRAME)
            if None in stamps or _runs_back(np.array(stamps)):
                frames["time"] = np.arange(len(stamps)) / rate
            else:  # AVI stamps packets in the order of decoding.
                frames["time"] = _seconds(np.sort(np.array(stamps)), tick)
            return Index(*picture, None, frames, np.zeros(0, PACKET))

    frames, packets = np.zeros(len(order), FRAME), np.zeros(len(rows), PACKET)
    frames["time"], frames["packet"] = _seconds(rows["pts"][order], tick), order
    frames["entry"] = _entries(rows)[order]
    packets["offset"], packets["size"] = rows["offset"], rows["size"]
    packets["leaf"] = rows["is_leaf"] & (rows["layer"] == rows["layer"].max())
    # A decoder that is not told how far frames are reordered guesses, and may drop one.
    depth = max(depth, int((np.argsort(np.argsort(order)) - np.arange(len(order))).max()))
    return Index(*picture, Setup(*start, min(depth, _MOST_REORDERED)), frames, packets)


def _read(stream: av.VideoStream, file: ReadAhead) -> _Pass:
    decoder, container = stream.codec_context, stream.container.format.name.partition(",")[0]
    codec, extradata = decoder.codec.canonical_name, decoder.extradata or b""
    parse = bitstream.parser(codec, extradata) if container in ("mov", "matroska") else None
    ends = matroska.blocks(file) if container == "matroska" else None
    first, preface, end = None, b"", 0
    rows: list[tuple[Any, ...]] = []
    for packet in plain.packets(stream):
        first = first or next(iter(packet.decode()), None)
        if not (packet.size and parse):
            continue
        offset, data = packet.pos, bytes(packet)
        if ends and offset is not None:
            while end <= offset:
                end = next(ends, file.size + 1)
            offset = max(0, end - len(data))
        is_a_range = offset is not None and file.piece(offset, len(data)) == data
        has_new_header = packet.is_keyframe and packet.has_sidedata("new_extradata")
        if not is_a_range or packet.pts is None or has_new_header:
            parse = None
            continue
        try:
            facts = parse(data, packet.is_keyframe)
            if codec == "h264" and not rows:
                preface = bitstream.encoder_note(data, extradata)
        except (IndexError, ValueError):
            raise SampleError(f"the video is damaged at byte {offset:,}. {plain.FIX}") from None
        rows.append((offset, len(data), packet.pts, packet.is_discard, *facts))
    for _ in ends or ():
        pass
    if _stated_size(stream, file, container) > file.size:
        raise SampleError(f"the video is cut short, at {file.size:,} bytes. {plain.FIX}")
    return _Pass(first, np.array(rows, _ROW) if parse and rows else None, preface)


def _stated_size(stream: av.VideoStream, file: ReadAhead, container: str) -> int:
    """The least that the header promises. FFmpeg does not mind a cut between two packets."""
    if container == "avi":
        size = int.from_bytes(file.piece(4, 4), "little")
        return 0 if size == 2**32 - 1 else size  # The writer of a pipe cannot know it.
    if container == "mov" and len(listed := stream.index_entries):
        return listed[-1].pos + listed[-1].size
    return 0


def _expected(rows: Array, first: av.VideoFrame, depth: int) -> Array | None:
    """The packet of each frame, in the order shown, unless the headers leave a doubt."""
    shown = np.flatnonzero(rows["hidden"] == 0)  # An edit list hides those outside the cut.
    order: Array = shown[np.argsort(rows["pts"][shown], kind="stable")]
    times = rows["pts"][order]
    doubts = (
        not len(order) or rows["is_doubtful"].any(),
        first.interlaced_frame,  # Each field may have a packet.
        not rows["is_entry"][0],  # It was cut within a group,
        len(order) and (times[0] != first.pts or times[0] < rows["pts"][0]),  # or at an open one.
        (np.diff(times) == 0).any(),
        depth and (np.diff(order) > 0).all(),  # A bare stream was given times in the wrong order.
    )
    return None if any(doubts) else order


def _observed(rows: Array, stamps: list[int | None], first: av.VideoFrame) -> Array | None:
    """The same from a plain decode's frames, if their times say which packets they came from."""
    # VP8 has packets that only update a reference, each with the time of the next frame.
    is_unseen = (rows["is_doubtful"] == 1) & (rows["pts"] == np.roll(rows["pts"], -1))
    shown = np.flatnonzero((rows["hidden"] == 0) & ~is_unseen)
    packet_at = dict(zip(rows["pts"][shown].tolist(), shown.tolist(), strict=True))
    if len(packet_at) < len(shown) or not packet_at.keys() >= set(stamps):
        return None
    order = np.array([packet_at[stamp] for stamp in stamps], np.int64)
    has_fields = first.interlaced_frame and len(order) < len(shown)
    return None if has_fields or (np.diff(rows["pts"][order]) <= 0).any() else order


def _runs_back(stamps: Array) -> bool:
    """Whether the clock starts again, as where transport streams were joined."""
    places = np.argsort(stamps, kind="stable")
    return bool(np.abs(places - np.arange(len(stamps))).max(initial=0) > _MOST_REORDERED)


def _entries(rows: Array) -> Array:
    """For each packet, the one to start from. The stream's first will always do."""
    entries = np.union1d(np.flatnonzero(rows["is_entry"]), [0])
    latest = np.searchsorted(entries, np.arange(len(rows)), "right") - 1
    # In an open group, a frame that is shown before the entry also refers to the group before.
    leads = rows["pts"] < rows["pts"][entries[latest]]
    return np.asarray(entries[np.maximum(latest - leads, 0)])


def _seconds(stamps: Array, tick: Any) -> Array:
    return np.asarray(stamps * float(tick.numerator) / tick.denominator)


def _orientation(frame: av.VideoFrame) -> int:
    """Another angle than a right one is taken to the nearest."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _ORIENTATIONS.get(tuple(np.sign(kept).tolist()), 1)
