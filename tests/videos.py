"""Small videos with each of the traps, and a plain decode to hold clips against."""

import functools
import io
import itertools
import platform
from fractions import Fraction

import av
import numpy as np

import feedline as fl
from support import run

X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = f"{X264}:log-level=none:pools=none:frame-threads=1:ctu=16"
CODECS = {
    "h264": ("libx264", "x264-params", X264),
    "hevc": ("libx265", "x265-params", X265),
    "vp8": ("libvpx", "g", "12"),
    "vp9": ("libvpx-vp9", "g", "20"),
    "av1": ("libsvtav1", "svtav1-params", "keyint=17:lp=1:preset=11"),
    "mpeg4": ("mpeg4", "bf", "2"),
    "mjpeg": ("mjpeg", "g", "1"),
}


def scenes(count, height=48, width=64, seed=0):
    """A texture that drifts, so that every frame differs and depends on its neighbours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 16, width // 4 + 16, 3))
    texture = coarse.astype(np.uint8).repeat(4, 0).repeat(4, 1)
    for n in range(count):
        top, left = abs(n % 112 - 56), abs(n * 2 % 100 - 50)
        yield np.ascontiguousarray(texture[top : top + height, left : left + width])


@functools.cache
def encoded(
    codec="h264",
    container="mp4",
    *,
    count=40,
    size=(48, 64),
    seed=0,
    pictures=scenes,
    params="",
    pix_fmt="yuv420p",
    colours=None,
    turn=None,
    stamps=None,
    sound=False,
    movflags="",
    **options,
):
    """30 frames a second. `colours` is a matrix and a range, and `turn` degrees and a mirror."""
    name, option, value = CODECS[codec]
    file = io.BytesIO()
    with av.open(file, "w", container, options={"movflags": movflags} if movflags else {}) as out:
        options[option] = f"{value}:{params}" if params else value
        stream = out.add_stream(name, 30, options, pix_fmt=pix_fmt, height=size[0], width=size[1])
        stream.thread_count = 1
        audio = out.add_stream("aac", 8000, layout="mono") if sound else None
        if colours:
            stream.colorspace, stream.color_range = colours
        if turn:
            stream.set_display_rotation(*turn)
        for n, pixels in enumerate(pictures(count, *size, seed)):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(format=pix_fmt, threads=1)
            frame.pts, frame.time_base = stamps[n] if stamps else n, Fraction(1, 30)
            out.mux(stream.encode(frame))
            if audio:
                hum = av.AudioFrame.from_ndarray(np.full((1, 266), n / 99, "f4"), "fltp", "mono")
                hum.rate, hum.pts = 8000, 266 * n
                out.mux(audio.encode(hum))
        for each in filter(None, (stream, audio)):
            out.mux(each.encode())
    return file.getvalue()


def remuxed(videos, change=lambda packets: packets, container="mp4", **options):
    """Their packets, one video after another and then through `change`, as a cut leaves them."""
    file, packets, start = io.BytesIO(), [], 0
    sources = [av.open(io.BytesIO(data)) for data in videos]
    with av.open(file, "w", container, options=options) as out:
        stream = out.add_stream_from_template(sources[0].streams.video[0])
        for source in sources:
            own = [packet for packet in source.demux(video=0) if packet.size]
            for packet in own:
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + start,
                    packet.dts + start,
                    stream,
                )
            packets += own
            start = max(packet.pts + packet.duration for packet in packets)
        out.mux(list(change(packets)))
    return file.getvalue()


def plain_decode(data):
    """Every frame in RGB, as PyAV gives it from the start, and its time."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.best("video")
        stream.thread_count = 1
        frames = list(container.decode(stream))
    return [f.to_ndarray(format="rgb24", threads=1) for f in frames], [f.time for f in frames]


def write_classes(folder, count=12, classes=("jump", "run", "swim")):
    videos = [encoded(seed=seed) for seed in range(len(classes))]
    for n, (name, data) in zip(range(count), itertools.cycle(zip(classes, videos, strict=True))):
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / f"{n:02}.mp4").write_bytes(data)
    return folder


def clips(video, count=1, *ops, **options):
    """Samples, each with a clip of this video."""
    return run(fl.source([{"video": video}] * count).decode_video("video", *ops, **options))


def assert_same(found, expected):
    """Elsewhere than on x86, it is FFmpeg that rounds its colours otherwise."""
    slack = 0 if platform.machine() == "x86_64" else 3
    assert np.shape(found) == np.shape(expected)
    assert np.abs(np.asarray(found, np.int16) - expected).max() <= slack
