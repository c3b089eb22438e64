"""Every clip holds the frames of a plain decode from the start."""

import itertools

import av
import numpy as np
import pytest

import feedline as fl
from feedline.image.geometry import Box
from feedline.storage.handles import as_handle
from feedline.video import _kernel, decode
from feedline.video.colour import Picture
from feedline.video.scan import scan
from support import run
from videos import assert_same, clips, encoded, plain_decode, remuxed

SQUARE = {"size": (64, 64)}  # The least that some encoders take.
OPEN, HEADERS = {"params": "open-gop=1"}, {"params": "repeat-headers=1"}


def edited(start):
    """As `ffmpeg -ss` cuts with no encoding: an edit list hides the frames before the start."""

    def change(packets):
        for packet in packets:
            shift = start * packet.duration
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    return change


def from_second_key(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def stamped_in_decoding_order(packets):
    for packet in packets:
        packet.pts = packet.dts
    return packets


def with_unseen_frames(packets):
    """As libvpx writes in two passes: a frame that is never shown has the time of the next."""
    for number, packet in enumerate(packets):
        if number % 12 == 3:
            data = bytes(packet)
            unseen = av.Packet(len(data))
            unseen.update(bytes([data[0] & ~16]) + data[1:])
            unseen.stream, unseen.time_base = packet.stream, packet.time_base
            unseen.pts = unseen.dts = packet.pts
            yield unseen
        yield packet


def by_an_old_x264():
    """FFmpeg predicts lossless blocks otherwise if the first packet names such a version."""

    def noise(count, height, width, seed):
        return np.random.default_rng(seed).integers(0, 32, (count, height, width, 3), np.uint8)

    data = encoded(qp="0", pictures=noise, count=26)
    at = data.index(b"x264 - core ") + 12
    return data[:at] + b"148" + data[at + 3 :]


IN_PART = {
    "h264 with sound and its index at the end": lambda: encoded(sound=True),
    "h264 in mkv": lambda: encoded("h264", "matroska", sound=True),
    "fragments": lambda: encoded(movflags="frag_keyframe+empty_moov"),
    "hevc with open groups": lambda: encoded("hevc", **SQUARE),
    "hevc in mkv": lambda: encoded("hevc", "matroska", params="open-gop=0:radl=2", **SQUARE),
    "hevc with layers": lambda: encoded("hevc", params="temporal-layers=3", **SQUARE),
    "vp8": lambda: encoded("vp8", "webm"),
    "vp8 with unseen frames": lambda: remuxed([encoded("vp8", "webm")], with_unseen_frames, "webm"),
    "vp9": lambda: encoded("vp9", "webm"),
    "vp9 in mp4 with odd sides": lambda: encoded("vp9", size=(47, 61)),
    "av1": lambda: encoded("av1", **SQUARE),
    "av1 in webm": lambda: encoded("av1", "webm", **SQUARE),
    "open groups": lambda: encoded(**OPEN),
    "interlaced": lambda: encoded(params="interlaced=1"),
    "a variable rate": lambda: encoded(stamps=tuple(n + n * n // 8 for n in range(40))),
    "an edit list": lambda: remuxed([encoded()], edited(17)),
    "an edit list and open groups": lambda: remuxed([encoded(**OPEN)], edited(11)),
    "cut at an open group": lambda: remuxed([encoded(**OPEN)], from_second_key),
    "hevc cut at an open group": lambda: remuxed([encoded("hevc", **SQUARE)], from_second_key),
    "cut within a group": lambda: remuxed([encoded()], lambda all_: all_[5:], "matroska"),
    "an old x264": by_an_old_x264,
    "bt709": lambda: encoded(colours=(1, 1)),
    "bt601 in full range": lambda: encoded(colours=(5, 2)),
    "bt2020": lambda: encoded(colours=(9, 1)),
    "vp9 with bt709 in full range": lambda: encoded("vp9", "webm", colours=(1, 2)),
    "4:2:2": lambda: encoded(pix_fmt="yuv422p"),
    "10 bits": lambda: encoded(pix_fmt="yuv420p10le", colours=(1, 1)),
    "gray": lambda: encoded(pix_fmt="gray"),
}
FROM_THE_START = {
    "intra refresh": lambda: encoded(params="intra-refresh=1:bframes=0"),
    "mpeg4 in avi": lambda: encoded("mpeg4", "avi"),
    "h264 in avi": lambda: encoded("h264", "avi"),
    "a transport stream": lambda: encoded("h264", "mpegts"),
    "motion jpeg": lambda: encoded("mjpeg", "mov", pix_fmt="yuvj422p"),
    "times in the wrong order": lambda: remuxed([encoded()], stamped_in_decoding_order),
}


def rgb(frame):
    picture = Picture(frame, av.video.reformatter.VideoReformatter())
    return picture.read(Box(0, 0, *picture.size))


@pytest.mark.parametrize("name", [*IN_PART, *FROM_THE_START])
def test_frames_are_those_of_a_plain_decode_wherever_a_clip_starts(name):
    data = (IN_PART | FROM_THE_START)[name]()
    frames, times = plain_decode(data)
    index = scan(file := as_handle(data))
    assert index.frames["entry"].any() == (name in IN_PART)
    if None not in times:
        assert index.frames["time"] == pytest.approx(sorted(times))
    every = np.arange(len(frames))
    starts = every if name in IN_PART else every[::9]
    for numbers in [every, every[::19], *(every[start::3][:2] for start in starts)]:
        found = list(map(rgb, decode.frames(file, index, numbers)))
        assert_same(found, [frames[n] for n in numbers])


def test_times_rise_where_joined_streams_start_their_clock_again():
    data = remuxed([encoded()], container="mpegts", mpegts_flags="initial_discontinuity") * 2
    (sample,) = clips(data, frames=6, fps=2, clip="center")
    assert sample["video_times"] == pytest.approx(np.arange(2, 80, 15) / 30)
    assert_same(sample["video"], plain_decode(data)[0][2::15])


def test_the_public_files(shared_data):
    paths = sorted((shared_data / "video").iterdir())
    assert len(paths) >= 6
    for path in paths:
        found = clips(path, 2, frames=4, stride=3) + clips(path, frames=3, clip="uniform")
        shown = {time for sample in found for time in sample["video_times"].round(6)}
        with av.open(path) as container:
            decoded = container.decode(container.streams.best("video"))
            wanted = (frame for frame in decoded if np.round(frame.time, 6) in shown)
            frames = {np.round(f.time, 6): f.to_ndarray(format="rgb24", threads=1) for f in wanted}
        assert found[-1]["video_times"].round(6)[[0, -1]].tolist() == [min(frames), max(frames)]
        for sample in found:
            assert_same(sample["video"], [frames[time] for time in sample["video_times"].round(6)])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_video_is_turned_as_a_player_turns_it(container):
    stored = np.stack(plain_decode(encoded(count=2))[0])
    for quarters, is_mirrored in itertools.product(range(4), (False, True)):
        data = encoded("h264", container, count=2, turn=(90 * quarters, is_mirrored))
        expected = np.rot90(stored, quarters, (1, 2))
        (sample,) = clips(data, frames=2)
        assert_same(sample["video"], expected[:, :, ::-1] if is_mirrored else expected)


def test_colours_that_only_the_container_states_are_used():
    # BT.709 in full range, in place of the box of bit rates, which is as long.
    at, box = encoded().index(b"btrt"), b"colrnclx\0\1\0\1\0\1\x80\0"
    data = encoded()[:at] + box + encoded()[at + len(box) :]
    (sample,) = clips(data, frames=40)
    assert_same(sample["video"], plain_decode(data)[0])
    assert np.abs(sample["video"].astype(int) - plain_decode(encoded())[0]).max() > 20


def test_frames_of_another_size_are_resized_to_the_first():
    data = remuxed([encoded(**HEADERS), encoded(size=(32, 48), **HEADERS)])
    frames = [{"image": frame} for frame in plain_decode(data)[0]]
    expected = run(fl.source(frames).decode_image("image", fl.image.Resize((48, 64))))
    for sample in clips(data, 8, frames=4, stride=5):
        numbers = (sample["video_times"] * 30).round().astype(int)
        assert_same(sample["video"], [expected[n]["image"] for n in numbers])


def test_only_the_packets_that_a_clip_needs_are_decoded(monkeypatch):
    given, decoded = [], decode._decoded
    monkeypatch.setattr(decode, "_decoded", lambda *a: given.append(a[1]) or decoded(*a))
    index = scan(file := as_handle(encoded()))
    # Each group is I P B b b P B b b P B b, and no frame refers to a b.
    assert len(list(decode.frames(file, index, np.array([13, 20, 36])))) == 3
    assert given == [[12, 13, 14, 15, 17], [36]]


def test_any_box_has_the_colours_of_the_whole_frame_by_vectors_or_without():
    planes = np.random.default_rng(0).integers(0, 256, (36, 100), np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    whole, picture = rgb(frame), Picture(frame, None)
    for left, width in itertools.product((0, 1, 30, 33), (1, 31, 32, 33, 34, 67)):
        box = Box(left % 7, left, 9, width)
        assert np.array_equal(picture.read(box), box.of(whole))
    for box in ((0, 0, 3, 2), (0, 1, 2, 2), (-1, 0, 2, 2)):
        with pytest.raises(ValueError, match="within the planes"):
            out = bytearray(3 * box[2] * box[3])
            _kernel.convert(bytes(4), 2, b"0", 1, b"0", 1, True, False, (0,) * 6, box, out)
