"""Reading from a slow web server, scanning, and the memory of large indexes.

latency: the recipe of recipe.py on one worker, with the cache off, from disk and from nginx behind
a proxy that adds 30 ms to every request. Trainer and worker have one core, and nginx and the proxy
another. The photographs are packed into tar shards again and again, under distinct keys, and one
epoch is timed after its first 10 batches, so nothing is read twice. Requests and bytes are those
of the timed batches, and leave out the scan.

scanning: the time until a loader knows its length, for N and 10 N tar shards of 100 samples, with
an empty cache. It is made with workers=0, so that no fixed cost of starting processes hides the
growth. A second start, in a new process, counts the files that are opened for a scan.

memory: what 10 million records add, over 1,000, to the private (anonymous) memory of the larger of
two workers, after 20,000 shuffled reads. In the first start they scan; in the second they find the
index, which is mapped from the cache and so held once. Text is one file, and TFRecord ten.
"""

import argparse
import functools
import io
import multiprocessing
import os
import statistics
import struct
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import google_crc32c

import feedline as fl
from feedline.sources import scans
from harness import (
    TESTS,
    Row,
    alternating,
    chosen_parts,
    descendants,
    megabytes,
    print_table,
    ratio,
    scratch_folder,
)
from inputs import photographs
from recipe import BATCH

sys.path.append(str(TESTS))

import servers

DELAY_SECONDS, SHARDS, SHARD_SAMPLES, WARM_UP_BATCHES = 0.03, 16, 256, 10
FEW_FILES, RECORDS = 100, 10_000_000


def in_new_process(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_shard(path: Path, images: list[bytes]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, image in enumerate(images):
            for extension, data in (("jpg", image), ("cls", b"0")):
                member = tarfile.TarInfo(f"{path.stem}-{number}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def train(shards: str, core: int) -> tuple[float, float, int]:
    """When the timed batches began and ended, and their samples."""
    os.sched_setaffinity(0, {core})
    os.environ["FEEDLINE_CACHE_SIZE"] = "0"
    data = fl.webdataset(shards, fields={"image": "jpg", "label": "cls"}).shuffle()
    ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
    with fl.Loader(data.decode_image("image", *ops).batch(BATCH), workers=1) as loader:
        times = [time.monotonic() for _ in loader][WARM_UP_BATCHES - 1 :]
    return times[0], times[-1], BATCH * (len(times) - 1)


def latency(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    cores = sorted(os.sched_getaffinity(0))
    files = sorted(p for p in arguments.images.rglob("*") if p.suffix.lower() in (".jpeg", ".jpg"))
    if len(cores) < 2 or not files or not servers.find_program("nginx"):
        sys.exit(f"latency needs two cores, nginx, and JPEGs in {arguments.images} (set DATA).")
    images = [files[n % len(files)] for n in range(SHARDS * SHARD_SAMPLES)]
    (shards := folder / "shards").mkdir()
    for shard in range(SHARDS):
        write_shard(shards / f"{shard:02}.tar", [p.read_bytes() for p in images[shard::SHARDS]])
    passed: list[tuple[float, int]] = []  # For each request: when, and the bytes sent so far.
    traffic: list[tuple[float, float]] = []

    def rate(place: str) -> float:
        start, end, samples = in_new_process(train, f"{place}/{{00..{SHARDS - 1}}}.tar", cores[0])
        if sent := [size for moment, size in passed if start < moment < end]:
            traffic.append((len(sent) / samples, (sent[-1] - sent[0]) / samples))
        return samples / (end - start)

    os.sched_setaffinity(0, {cores[-1]})  # For nginx, and for the proxy's threads.
    with servers.Nginx(folder) as nginx, servers.Proxy(nginx.url, DELAY_SECONDS) as proxy:
        proxy.rule = lambda _: passed.append((time.monotonic(), proxy.bytes))
        places = (str(shards), proxy.through(nginx.publish(shards)))
        disk, web = alternating(arguments.rounds, *(functools.partial(rate, p) for p in places))
    os.sched_setaffinity(0, cores)
    requests, size = map(statistics.median, zip(*traffic, strict=True))
    stored = statistics.mean(path.stat().st_size for path in images)
    rates = " and ".join(f"{statistics.median(found):,.0f}" for found in (disk, web))
    yield "Images/s from disk and over HTTP", rates, ""
    yield "Their ratio", ratio(web, disk), "at least 0.8"
    yield "Requests for each sample", f"{requests:.2f}", ""
    yield "Bytes for each sample", f"{size:,.0f}, for an image of {stored:,.0f}", ""


def start_loader(shards: Path, cache: str) -> tuple[float, int]:
    """Its seconds, and how many files it scanned."""
    os.environ["FEEDLINE_CACHE"] = cache
    loader = fl.Loader(fl.webdataset(shards), workers=0)
    with loader, mock.patch.object(scans, "open_to_scan", wraps=scans.open_to_scan) as opening:
        start = time.perf_counter()
        len(loader)
        return time.perf_counter() - start, opening.call_count


def scanning(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    def first_start(count: int) -> float:
        caches.append(tempfile.mkdtemp(dir=folder))
        seconds, scanned = in_new_process(start_loader, folder / str(count), caches[-1])
        assert scanned == count
        return seconds

    caches, counts = [], (FEW_FILES, 10 * FEW_FILES)
    write_shard(shard := folder / "shard.tar", [b"image"] * 100)
    for count in counts:
        (folder / str(count)).mkdir()
        for number in range(count):
            (folder / f"{count}/{number}.tar").write_bytes(shard.read_bytes())
    few, many = alternating(arguments.rounds, *(functools.partial(first_start, n) for n in counts))
    again, scanned = in_new_process(start_loader, folder / str(counts[1]), caches[1])
    times = " and ".join(f"{statistics.median(found):.2f}" for found in (few, many))
    yield f"Scanning {counts[0]:,} and {counts[1]:,} files", f"{times} s", ""
    yield "Their ratio", ratio(many, few), "at most 12"
    yield "Files scanned by a second start", f"{scanned}, in {again:.2f} s", "0"


def tfrecord(payload: bytes) -> bytes:
    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def memory(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    def worker_megabytes(data: fl.Dataset) -> float:
        others = set(descendants(os.getpid()))
        with fl.Loader(data.shuffle().repeat().take(20_000).batch(100), workers=2) as loader:
            list(loader)
            return max(
                megabytes(pid, "Anonymous") for pid in set(descendants(os.getpid())) - others
            )

    formats = {
        "Text": (fl.text_lines, b"a line of some text\n", 1),
        "TFRecord": (functools.partial(fl.tfrecord, parse=False), tfrecord(b"a record"), 10),
    }
    for name, (source, record, files) in formats.items():
        os.environ["FEEDLINE_CACHE"] = str(cache := folder / f"{name}-cache")
        paths = [folder / f"{name}-{number}" for number in range(files)]
        for path in paths:
            path.write_bytes(record * (RECORDS // files))
        (small := folder / name).write_bytes(record * 1000)
        base = worker_megabytes(source([small]))
        first, second = (worker_megabytes(source(paths)) - base for _ in range(2))
        index = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) / 1e6
        title = f"{name}: private memory added in a first and second start"
        yield title, f"{first:.1f} and {second:.1f} MB (index {index:.0f} MB)", "under 50 MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=photographs, default="")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = chosen_parts(parser, [latency, scanning, memory])
    rows: list[Row] = []
    for part in arguments.parts:
        with scratch_folder() as folder:
            rows += part(folder, arguments)
    print_table(["", "Result", "Target"], rows)
