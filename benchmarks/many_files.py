"""What many files cost. Times are CPU time, with workers=0, in new processes.

joined: 300 files of about 1,000 JSON lines as a concat and as a mix, against them as one source.
Shuffled batches of 64 are timed, after 100 that have opened the files.

shards: tar shards of 8 tiny samples. For the first number of them, the first batch is timed with an
empty cache and with a full one. Each number then has one process, whose cache is full. It reads
half of a shuffled epoch, in which nearly every index is loaded, and then takes turns with the
others at later batches. Those are timed as they are, when many are read at once, and with a map.
The shards and their full caches are kept in BENCHMARK_INPUTS, if that is set. 200,000 take 2.6 GB.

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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import feedline as fl
from feedline.storage.files import read_ranges, stat
from harness import (
    TESTS,
    Row,
    alternating,
    chosen_parts,
    inputs_folder,
    print_table,
    ratio,
    scratch_folder,
)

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


def first_batch(shards: Path, cache: Path) -> float:
    os.environ["FEEDLINE_CACHE"] = str(cache)
    start = time.process_time()
    with fl.Loader(fl.webdataset(shards).shuffle().batch(BATCH), workers=0) as loader:
        next(iter(loader))
        return time.process_time() - start


def cold_and_warm(shards: Path, folder: Path) -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        cold, warm = (run() for run in runs(first_batch, [(shards, cache)] * 2))
        return cold, warm, sum(path.is_file() for path in Path(cache).rglob("*"))


def made_shards(inputs: Path, count: int) -> Path:
    """A folder with `shards` and their `cache`."""
    if not (folder := inputs / f"shards-{count}").exists():
        partial = Path(tempfile.mkdtemp(dir=inputs))
        write_shards(partial / "shards", count, 8)
        partial.rename(folder)
    return folder


def read_in_turns(folder: Path, count: int, turns: Connection) -> None:
    """Answers each turn with the times of its batches."""
    os.environ["FEEDLINE_CACHE"] = str(folder / "cache")
    data = fl.webdataset(folder / "shards").shuffle().repeat()
    plain, mapped = (iter(fl.Loader(d.batch(BATCH), workers=0)) for d in (data, data.map(same)))
    next(plain)
    first = microseconds_each(itertools.islice(plain, max(count * 4 // BATCH, 512)))
    microseconds_each(itertools.islice(mapped, 100))
    turns.send(first)
    while turns.recv():
        wanted = ((plain, 2048), (mapped, 256))
        turns.send([microseconds_each(itertools.islice(*each)) for each in wanted])


@contextlib.contextmanager
def reader(folder: Path, count: int) -> Iterator[tuple[float, Callable[[], Any]]]:
    """The time of its first batches, and a function that gives it a turn."""
    in_new_processes((first_batch, folder / "shards", folder / "cache"))
    ours, theirs = (context := multiprocessing.get_context("fork")).Pipe()
    (process := context.Process(target=read_in_turns, args=(folder, count, theirs))).start()
    theirs.close()
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()
        process.join()


def shards(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    with inputs_folder() as inputs, contextlib.ExitStack() as stack:
        made = {count: made_shards(inputs, count) for count in (FEW_SHARDS, *arguments.shards)}
        count = arguments.shards[0]
        starts = [cold_and_warm(made[count] / "shards", folder) for _ in range(arguments.rounds)]
        cold, warm, files = map(statistics.median, zip(*starts, strict=True))
        title, target = f"{count:,} shards", "20 and 3 s" * (count == 40_000)
        yield f"{title}: the first batch, cold and warm", f"{cold:.1f} and {warm:.1f} s", target
        yield f"{title}: files in the cache", f"{files:.0f}", ""
        readers = [stack.enter_context(reader(each, count)) for count, each in made.items()]
        rounds = alternating(arguments.rounds, *(turn for _, turn in readers))
    few, *others = (
        [[first], *zip(*times, strict=True)]
        for (first, _), times in zip(readers, rounds, strict=True)
    )
    kinds = ("the next batches (one run)", "later batches", "later batches with a map")
    for count, found in zip(arguments.shards, others, strict=True):
        for kind, times, base in zip(kinds, found, few, strict=True):
            result = f"{statistics.median(times):.0f} µs, {ratio(times, base)} x"
            yield f"{count:,} shards: {kind}, against {FEW_SHARDS:,}", result, "under 1.5 x"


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
    parser.add_argument("--shards", type=int, nargs="+", default=[40_000, 200_000])
    arguments = chosen_parts(parser, [joined, shards, ranges, hosts])
    logging.getLogger("feedline").setLevel(logging.ERROR)  # No trainer waits for these batches.
    for part in arguments.parts:
        with scratch_folder() as folder:
            print_table(["", "Result", "Target"], list(part(folder, arguments)))
