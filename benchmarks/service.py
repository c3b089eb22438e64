"""A service on loopback: stalls after faults, scaling, sharing, fairness, and memory.

stalls: two `feedline worker` commands of two processes each, a function that waits 40 ms a batch,
and a trainer that only takes batches. A stall is the longest time between two batches from the
fault until 50 batches later, which is more than can have been made ahead. Before each trial all
four processes are at work again.

scaling: 32 worker commands of one process against one, with a function that waits 100 ms a batch.
Each run is timed for 3 s, after the batches that were made ahead have been taken.

sharing: four jobs with one share= name, and batch sizes and paces of their own, take an epoch of
10,000 samples. Calls for the next epoch, made ahead, are counted too.

fairness: two jobs spin for 1 ms of CPU time a sample, in batches of 8 and of 128, on a service
with a process for each core. A share is the job's part of all the samples in 5 s.

memory: a shuffled epoch of an image folder of 2 million paths, on 4 local workers. Its 1,000 class
folders are links to one of 2,000 files, and each has its own index. The figure is the proportional
set size of trainer and workers together, beside that for 2,000 paths.
"""

import argparse
import functools
import itertools
import logging
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import feedline as fl
from harness import (
    Commands,
    Row,
    alternating,
    chosen_parts,
    descendants,
    megabytes,
    print_table,
    ratio,
    scratch_folder,
    send,
)

BATCH = 4


def waiting(seconds: float, sample: object) -> int:
    time.sleep(seconds / BATCH)
    return os.getpid()


def until_all_work(batches: Iterator, count: int) -> list[int]:
    """The ids of so many processes, once each has made a batch since this call."""
    makers, fresh = set(), itertools.islice(batches, 5 * count, None)
    while len(makers) < count:
        makers.update(next(fresh).tolist())
    return list(makers)


def longest_gap(batches: Iterator) -> float:
    times = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(batches, 50))]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def stalls(folder: Path, rounds: int) -> Iterator[Row]:
    for number in range(8):
        (folder / f"{number}.txt").write_text("line\n" * 10_000)
    stream = fl.text_lines(folder / "*.txt", stream=fl.Streaming(block_size=BATCH))
    targets = {"with no fault": "", "when a process is killed": "under 0.5 s"}
    targets |= {"when a worker is killed": "under 0.5 s", "when a process freezes": "under 3 s"}
    for kind, data in (("Indexed", fl.source(range(10**9))), ("Stream", stream)):
        data = data.repeat().map(functools.partial(waiting, 0.04)).batch(BATCH)
        gaps: list[list[float]] = []
        with Commands() as commands, fl.Loader(data, service=commands.address) as loader:
            commands.dispatcher(), commands.worker(2)
            worker, batches = commands.worker(2), iter(loader)
            for _ in range(rounds):
                victim = random.choice(until_all_work(batches, 4))
                calm = longest_gap(batches)
                send([victim], signal.SIGKILL)
                killed = longest_gap(batches)
                send([victim := random.choice(until_all_work(batches, 4))], signal.SIGSTOP)
                frozen = longest_gap(batches)
                send([victim], signal.SIGKILL)  # A stream's files would not return to it.
                until_all_work(batches, 4)
                worker.kill()
                gaps.append([calm, killed, longest_gap(batches), frozen])
                worker = commands.worker(2)
        for (fault, target), found in zip(targets.items(), zip(*gaps, strict=True), strict=True):
            result = f"{max(found):.2f} s (median {statistics.median(found):.2f})"
            yield f"{kind}: longest stall {fault}", result, target


def scaling(folder: Path, rounds: int) -> Iterator[Row]:
    def rate(batches: Iterator, workers: int) -> float:
        for _ in range(4 * workers):
            next(batches)
        count, start = 0, time.perf_counter()
        # Whole turns of all the workers, since they tend to answer together.
        while (elapsed := time.perf_counter() - start) < 3:
            count += len(list(itertools.islice(batches, workers)))
        return count / elapsed

    data = fl.source(range(10**9)).shuffle().map(functools.partial(waiting, 0.1)).batch(BATCH)
    with Commands() as few, Commands() as many:
        runs = []
        for commands, workers in ((few, 1), (many, 32)):
            commands.dispatcher()
            loader = fl.Loader(data, service=commands.address, service_timeout=120)
            for _ in range(workers):
                commands.worker(1)
            until_all_work(batches := iter(commands.enter_context(loader)), workers)
            runs.append(functools.partial(rate, batches, workers))
        one, all_32 = alternating(rounds, *runs)
    rates = " and ".join(f"{statistics.median(found):.1f}" for found in (one, all_32))
    yield "Batches/s of 1 and of 32 workers", rates, ""
    yield "Their ratio", ratio(all_32, one), "at least 28"


def sharing(folder: Path, rounds: int) -> Iterator[Row]:
    notes, length = folder / "calls", 10_000

    def noting(sample: int) -> int:
        with open(notes, "a") as file:
            file.write("x")
        return sample

    def train(loader: fl.Loader, pause: float) -> int:
        return sum(time.sleep(pause) or len(batch) for batch in loader)

    data = fl.source(range(length)).shuffle().map(noting)
    with fl.Service(workers=2) as service, ThreadPoolExecutor() as threads:
        options = {"service": service.address, "share": "sweep"}
        loaders = [fl.Loader(data.batch(size), **options) for size in (16, 50, 64, 100)]
        assert list(threads.map(train, loaders, (0, 0.002, 0.01, 0.03))) == [length] * 4
        for loader in loaders:
            loader.close()
    calls = f"{notes.stat().st_size / length:.3f}"
    yield "Calls for each sample, of four jobs that share", calls, "at most 1.1"


def spinning(sample: int) -> int:
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return sample


def fairness(folder: Path, rounds: int) -> Iterator[Row]:
    def samples(loader: fl.Loader, start: float) -> int:
        batches = itertools.takewhile(lambda _: time.monotonic() < start + 5, loader)
        return sum(len(batch) for batch in batches if time.monotonic() > start)

    data = fl.source(range(10**9)).map(spinning)
    with fl.Service() as service, ThreadPoolExecutor() as threads:
        loaders = [fl.Loader(data.batch(size), service=service.address) for size in (8, 128)]
        list(threads.map(len, loaders))
        counts = list(threads.map(samples, loaders, [time.monotonic() + 1] * 2))
        for loader in loaders:
            loader.close()
    shares = " and ".join(f"{count / sum(counts):.0%}" for count in counts)
    yield "Shares of two CPU-bound jobs", shares, "about equal"


def memory(folder: Path, rounds: int) -> Iterator[Row]:
    def through_an_epoch(classes: int, repeats: int) -> list[float]:
        (root := folder / f"{classes}-classes").mkdir()
        for number in range(classes):
            (root / f"n{number:08}").symlink_to(images)
        data = (
            fl.image_folder(root, classes=sorted(os.listdir(root)))
            .shuffle()
            .repeat(repeats)
            .batch(1000)
        )
        with fl.Loader(data, workers=4) as loader:
            quarter = len(loader) // 4
            return [
                sum(megabytes(pid, "Pss") for pid in (os.getpid(), *descendants(os.getpid())))
                for step, _ in enumerate(loader)
                if step in (quarter // 5, quarter, 2 * quarter, 3 * quarter, 4 * quarter - 1)
            ]

    (images := folder / "images").mkdir()
    for number in range(2000):
        (images / f"ILSVRC2012_{number:08}.JPEG").write_bytes(b"x")
    yield "Memory with 2,000 paths", f"{through_an_epoch(1, 100)[-1]:.0f} MB", ""
    found = ", ".join(f"{size:.0f}" for size in through_an_epoch(1000, 1))
    yield "With 2 million, at 5, 25, 50, 75 and 100% of an epoch", f"{found} MB", "flat"
    size = sum(path.stat().st_size for path in (folder / ".cache").rglob("*") if path.is_file())
    yield "Their index, which is mapped", f"{size / 1e6:.0f} MB", "held once"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = chosen_parts(parser, [stalls, scaling, sharing, fairness, memory])
    logging.getLogger("feedline").setLevel(logging.ERROR)
    rows: list[Row] = []
    for part in arguments.parts:
        with scratch_folder() as folder:
            rows += part(folder, arguments.rounds)
    print_table(["", "Result", "Target"], rows)
