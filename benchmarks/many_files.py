"""What many files cost. Times are CPU time, with workers=0, and each run is a new process.

joined: 300 files of about 1,000 JSON lines as a concat and as a mix, against them as one source.
Shuffled batches of 64 are timed, after 100 that have opened the files.

shards: tar shards of 8 tiny samples. The first batch is timed with an empty cache and with a full
one. Then comes the rest of that shuffled epoch, in which each index is loaded, and more batches.
Those are timed as they are, when many are read at once, and with a map, which has them read singly.

hosts: the requests that ranks of torch.distributed make of a bucket, up to their first batches.
Each rank has a cache of its own. nginx plays the bucket, and its access log is counted.

ranges: blocks of 64 ranges from that bucket.
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import feedline as fl
from feedline.storage.files import read_ranges, stat
from harness import TESTS, Row, alternating, chosen_parts, print_table, ratio, scratch_folder

sys.path.append(str(TESTS))

import servers
from support import write_tar

BATCH, FILES, LINES, FEW_SHARDS = 64, 300, 1000, 1000
HOSTS, REMOTE_SHARDS = 8, 200


def in_new_processes(*calls: tuple[Any, ...]) -> list[Any]:
    with multiprocessing.get_context("fork").Pool(len(calls), maxtasksperchild=1) as pool:
        return [result.get() for result in [pool.apply_async(f, rest) for f, *rest in calls]]


def runs(function: Callable, cases: list[tuple[Any, ...]]) -> list[Callable[[], Any]]:
    return [lambda case=case: in_new_processes((function, *case))[0] for case in cases]


def microseconds_each(batches: Iterator[Any]) -> float:
    start = time.process_time()
    count = sum(1 for _ in batches)
    return (time.process_time() - start) * 1e6 / count


def same(sample: Any) -> Any:
    return sample


def joined_epoch(paths: list[Path], how: str, is_mapped: bool) -> float:
    def source(files: Any) -> fl.Dataset:
        return fl.jsonl(files).map(same) if is_mapped else fl.jsonl(files)

    if how == "mix":
        data = fl.mix([source(path).shuffle() for path in paths], [1] * len(paths))
    else:
        data = (fl.concat(map(source, paths)) if how == "concat" else source(paths)).shuffle()
    with fl.Loader(data.batch(BATCH), workers=0) as loader:
        list(itertools.islice(batches := iter(loader), 100))
        return microseconds_each(itertools.islice(batches, 200 if is_mapped else 2048))


def joined(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    paths = [folder / f"{number}.jsonl" for number in range(FILES)]
    lines = [json.dumps({"text": f"line {n}"}) + "\n" for n in range(LINES + FILES)]
    for number, path in enumerate(paths):
        path.write_text("".join(lines[: LINES + number]))
    for is_mapped in (False, True):
        cases = [(paths, how, is_mapped) for how in ("one", "concat", "mix")]
        one, *others = alternating(arguments.rounds, *runs(joined_epoch, cases))
        for how, times in zip(("concat", "mix"), others, strict=True):
            title = f"A {how} of {FILES} files{', each with a map' * is_mapped}: a batch"
            yield title, f"{statistics.median(times):.0f} µs, {ratio(times, one)} x", "under 2 x"


def write_shards(folder: Path, count: int, samples: int) -> Path:
    write_tar(None, {f"{n}.cls": b"1" for n in range(samples)}, fileobj=(file := io.BytesIO()))
    folder.mkdir(parents=True)
    for number in range(count):
        (folder / f"{number:06}.tar").write_bytes(file.getvalue())
    return folder


def first_batch(data: fl.Dataset) -> float:
    start = time.process_time()
    with fl.Loader(data.batch(BATCH), workers=0) as loader:
        next(iter(loader))
        return time.process_time() - start


def cold_start(shards: Path, cache: Path) -> tuple[float, int]:
    os.environ["FEEDLINE_CACHE"] = str(cache)
    seconds = first_batch(fl.webdataset(shards).shuffle())
    return seconds, sum(path.is_file() for path in cache.rglob("*"))


def warm_start(shards: Path, cache: Path, count: int) -> list[float]:
    os.environ["FEEDLINE_CACHE"] = str(cache)
    data = fl.webdataset(shards).shuffle().repeat()
    start = time.process_time()
    with fl.Loader(data.batch(BATCH), workers=0) as loader:
        next(batches := iter(loader))
        times = [time.process_time() - start]
        times.append(microseconds_each(itertools.islice(batches, max(count * 4 // BATCH, 512))))
        times.append(microseconds_each(itertools.islice(batches, 1024)))
    with fl.Loader(data.map(same).batch(BATCH), workers=0) as loader:
        microseconds_each(itertools.islice(batches := iter(loader), 300))
        return [*times, microseconds_each(itertools.islice(batches, 300))]


def shards(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    counts = [FEW_SHARDS, *arguments.shards]
    sets = [(write_shards(folder / str(n), n, 8), folder / f"cache-{n}", n) for n in counts]
    colds = [run() for run in runs(cold_start, [each[:2] for each in sets])]
    few, *others = (
        list(zip(*results, strict=True))
        for results in alternating(arguments.rounds, *runs(warm_start, sets))
    )
    for count, (cold, files), (warm, *later) in zip(counts[1:], colds[1:], others, strict=True):
        title, target = f"{count:,} shards", "20 and 3 s" * (count == 40_000)
        starts = f"{cold:.1f} and {statistics.median(warm):.1f} s"
        yield f"{title}: the first batch, cold (one run) and warm", starts, target
        yield f"{title}: files in the cache", str(files), ""
        kinds = ("the next batches", "later batches", "later batches with a map")
        for kind, times, base in zip(kinds, later, few[1:], strict=True):
            result = f"{statistics.median(times):.0f} µs, {ratio(times, base)} x"
            yield f"{title}: {kind}, against {FEW_SHARDS:,}", result, "under 1.5 x"


@contextlib.contextmanager
def bucket(folder: Path) -> Iterator[servers.NginxBucket]:
    """Serves `folder/root/bucket` as s3://bucket."""
    with servers.NginxBucket(folder) as nginx:
        os.environ.update(servers.cloud_settings(nginx.port, nginx.port))
        yield nginx


def host(folder: Path, rank: int, is_in_job: bool) -> None:
    import torch.distributed

    os.environ["FEEDLINE_CACHE"] = str(folder / str(rank))
    if is_in_job:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=HOSTS
        )
    data = fl.webdataset("s3://bucket/shards/").shuffle().batch(BATCH, remainder="drop")
    with fl.Loader(data, workers=0, rank=rank, world_size=HOSTS) as loader:
        next(iter(loader))
    if is_in_job:
        torch.distributed.barrier()


def hosts(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    import torch.distributed  # noqa: F401 - Once, for all the processes.

    write_shards(folder / "root/bucket/shards", REMOTE_SHARDS, 100)
    with bucket(folder) as nginx:
        for title, is_in_job in (("that cannot meet", False), ("of one job", True)):
            caches = Path(tempfile.mkdtemp(dir=folder))
            for state in ("cold", "warm"):
                (caches / "store").unlink(missing_ok=True)
                in_new_processes(*((host, caches, rank, is_in_job) for rank in range(HOSTS)))
                found = nginx.requests()
                result = ", ".join(f"{found[kind]:,} {kind}" for kind in servers.REQUEST_KINDS)
                yield f"{HOSTS} hosts {title}, {REMOTE_SHARDS} shards, {state}", result, ""


def range_microseconds(size: int) -> float:
    file, starts = stat("s3://bucket/large"), range(0, 64 << 20, 256 << 10)

    def blocks(count: int) -> Iterator[bytes]:
        for _ in range(count):
            yield from read_ranges([(file, start, size) for start in random.sample(starts, BATCH)])

    list(blocks(3))  # Opens the connections.
    return microseconds_each(blocks(20))


def ranges(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    (folder / "root/bucket").mkdir(parents=True)
    (folder / "root/bucket/large").write_bytes(os.urandom(64 << 20))
    sizes = (1_000, 110_000)
    with bucket(folder):
        found = alternating(arguments.rounds, *runs(range_microseconds, [(n,) for n in sizes]))
    for size, times in zip(sizes, found, strict=True):
        yield f"A range of {size:,} bytes", f"{statistics.median(times):.0f} µs", "250 µs"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shards", type=int, nargs="+", default=[40_000])
    arguments = chosen_parts(parser, [joined, shards, ranges, hosts])
    logging.getLogger("feedline").setLevel(logging.ERROR)  # No trainer waits for these batches.
    for part in arguments.parts:
        with scratch_folder() as folder:
            print_table(["", "Result", "Target"], list(part(folder, arguments)))
