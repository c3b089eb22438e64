"""Clips of videos, against torchcodec and decord in a DataLoader, and the bytes of one over HTTP.

clips: 16 frames at stride 4, through RandomResizedCrop(224), on one worker. The videos are two of
the public files, scaled to 360p or 720p and encoded for ten seconds with x264's defaults. The peers
get the very frames that Feedline drew. They have one thread, and torchcodec seeks approximately,
which spares it a scan. A run is timed from its first batch to its last. Before a first visit the
files are touched, so that each clip has to make its index.

http: what nginx sends for one clip of a ten-minute video whose index is in the cache, as the most
of 20 random clips. The video is the 360p one, 60 times over.

torchcodec needs FFmpeg's libraries, from the system or from a folder in LD_LIBRARY_PATH.
"""

import argparse
import functools
import itertools
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import psutil

import feedline as fl
from environments import variables_for
from harness import TESTS, Row, alternating, chosen_parts, print_table, ratio, scratch_folder

sys.path.append(str(TESTS))
import servers
from videos import remuxed

PUBLIC = TESTS.parents[1] / "shared" / "data" / "video"
SOURCES = ("nasa_13013.mp4", "big_buck_bunny_small.mp4")
RATE, FRAMES, STRIDE, SIDE, BATCH = 30, 16, 4, 224, 2


def ten_seconds(folder: Path, source: str, height: int) -> Path:
    """The source plays forwards and then backwards, so that its end makes no cut."""
    if (path := folder / f"{height}-{source}").exists():
        return path
    with av.open(PUBLIC / source) as container:
        frames = list(container.decode(container.streams.best("video")))
    with av.open(path, "w") as out:
        stream = out.add_stream("libx264", RATE, height=height, width=height * 16 // 9)
        stream.thread_type = "FRAME"  # As the ffmpeg command has it. PyAV's default cuts slices.
        for number, frame in zip(range(10 * RATE), itertools.cycle(frames + frames[::-1])):
            frame = frame.reformat(stream.width, height, interpolation="BICUBIC")
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, RATE), 0
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def decoded(names: Iterable[Any]) -> fl.Dataset:
    data = fl.source([{"video": str(name)} for name in names])
    return data.decode_video(
        "video", fl.image.RandomResizedCrop(SIDE), frames=FRAMES, stride=STRIDE
    )


def by_torchcodec(path: Path, numbers: range) -> Any:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    return decoder.get_frames_in_range(numbers.start, numbers.stop, numbers.step).data


def by_decord(path: Path, numbers: range) -> Any:
    import decord

    decord.bridge.set_bridge("torch")
    reader = decord.VideoReader(str(path), num_threads=1)
    return reader.get_batch(list(numbers)).permute(0, 3, 1, 2)


class PeersClips:
    def __init__(self, decode: Callable[[Path, range], Any], wanted: list[tuple[Path, range]]):
        from torchvision.transforms import v2

        self.decode, self.wanted, self.crop = decode, wanted, v2.RandomResizedCrop(SIDE)

    def __len__(self) -> int:
        return len(self.wanted)

    def __getitem__(self, number: int) -> Any:
        return self.crop(self.decode(*self.wanted[number]))


def timed(batches: Iterator[Any], count: int, cpu: bool) -> float:
    """Clips for each second, after the first batch."""

    def clock() -> float:
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(each.cpu_times()[:2]) for each in everyone) if cpu else time.perf_counter()

    next(batches)
    start = clock()
    for _ in range(count // BATCH - 1):
        next(batches)
    return (count - BATCH) / (clock() - start)


def clips(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    sys.path.append(variables_for("video")["PYTHONPATH"])
    import torch.utils.data
    import torchcodec.decoders  # noqa: F401  (Workers are forked, and then have it.)

    count, cpu = arguments.clips, arguments.cpu_time

    def ours(paths: list[Path], is_first_visit: bool) -> float:
        for path in paths if is_first_visit else ():
            os.utime(path)
        with fl.Loader(decoded(paths).batch(BATCH), workers=1, to="torch") as loader:
            return timed(iter(loader), count, cpu)

    def theirs(data: PeersClips) -> float:
        return timed(iter(torch.utils.data.DataLoader(data, BATCH, num_workers=1)), count, cpu)

    for height in arguments.heights:
        videos = [ten_seconds(arguments.videos or folder, source, height) for source in SOURCES]
        paths, unseen = (
            [Path(shutil.copy(videos[n % 2], folder / f"{kind}{n}.mp4")) for n in range(count)]
            for kind in ("seen", "unseen")
        )
        with fl.Loader(decoded(paths), workers=0) as loader:
            starts = [round(sample["video_times"][0] * RATE) for sample in loader]
        numbers = [range(start, start + (FRAMES - 1) * STRIDE + 1, STRIDE) for start in starts]
        wanted = list(zip(paths, numbers, strict=True))
        runs = {
            "Feedline": functools.partial(ours, paths, False),
            "Feedline, on a first visit": functools.partial(ours, unseen, True),
            "torchcodec": functools.partial(theirs, PeersClips(by_torchcodec, wanted)),
            "decord": functools.partial(theirs, PeersClips(by_decord, wanted)),
        }
        later, first, *peers = results = alternating(arguments.rounds, *runs.values())
        for name, rates in zip(runs, results, strict=True):
            yield f"{height}p: {name}", f"{statistics.median(rates):.2f} clips/s", ""
        faster = max(peers, key=statistics.median)
        yield f"{height}p: Feedline over the faster peer", ratio(later, faster), "at least 1.5"
        yield f"{height}p: the same on a first visit", ratio(first, faster), ""


def http(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    short = ten_seconds(arguments.videos or folder, SOURCES[1], 360).read_bytes()
    size = (path := folder / "long.mp4").write_bytes(remuxed([short] * 60))
    with servers.Nginx(folder / "nginx") as nginx, servers.Proxy(nginx.url) as proxy:
        visits = []
        with fl.Loader(decoded([proxy.through(nginx.publish(path))]), workers=0) as loader:
            for _ in range(21):
                proxy.reset()
                list(loader)
                visits.append((proxy.bytes / size, len(proxy.requests)))
    yield f"First visit to {size / 1e6:.0f} MB", f"{visits[0][0]:.1%}, {visits[0][1]} requests", ""
    share, requests = map(max, zip(*visits[1:], strict=True))
    yield "A later visit, at most", f"{share:.1%}, {requests} requests", "under 5%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clips", type=int, default=48, help="in a run")
    parser.add_argument("--heights", type=int, nargs="+", default=[360, 720])
    parser.add_argument("--videos", type=Path, help="a folder that keeps the encoded videos")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = chosen_parts(parser, [clips, http])
    with scratch_folder() as folder:
        rows = [row for part in arguments.parts for row in part(folder, arguments)]
    print_table(["Measured", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
