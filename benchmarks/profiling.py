"""Whether `feedline profile` finds a planted cause and sizes the workers, and what statistics cost.

Sizing: the count in the command's verdict is set beside the least number of workers with which a
trainer, by its own clock, waits under 5% of its time. That is found by trying. Decoding is real
work, so its case needs no more workers than there are cores. Storage is nginx behind a delay. The
other two cases use a function that sleeps, so that two cores can play many.

Cost: all the bookkeeping of one batch, on the worker and in the trainer, repeated in a loop, as a
share of the CPU time that those two spend on a batch. A difference of whole runs would be lost in a
machine's noise.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tarfile
import time
import timeit
from pathlib import Path

import msgspec
import numpy as np
import psutil

import feedline as fl
from feedline.core import timing
from feedline.loader.statistics import Statistics
from feedline.pipeline.request import Answer
from feedline.planning.tally import Tally
from feedline.planning.workers import Task
from feedline.tools.pipelines import load_pipeline
from harness import TESTS, chosen_parts, print_table, scratch_folder
from inputs import photographs

sys.path.append(str(TESTS))

import servers

SECONDS, FED = 3, 0.05
RECIPE = "decode_image('image', fl.image.RandomResizedCrop(224), fl.image.RandomFlip())"


def planted(folder: Path, expression: str) -> str:
    prelude = "import time, feedline as fl\ndef slow(n): return time.sleep(0.15) or n"
    (folder / "planted.py").write_text(f"{prelude}\ndata = {expression}")
    return f"{folder}/planted.py:data"


def verdict(pipeline: str, workers: int, step_seconds: float) -> str:
    options = [f"--workers={workers}", f"--step-seconds={step_seconds}", f"--seconds={SECONDS}"]
    command = [sys.executable, "-m", "feedline", "profile", pipeline, *options]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def timed_steps(data: fl.Dataset, workers: int, step_seconds: float) -> tuple[float, float]:
    """The seconds from one step to the next, and the share of them spent waiting."""
    with fl.Loader(data, workers=workers) as loader:
        batches = iter(loader)
        while next(batches) is not None and loader.stats()["workers"] < workers:
            pass
        # Taking all that was made ahead keeps it from hiding a shortfall.
        for _ in itertools.islice(batches, 4 * workers):
            pass
        for duration in (1, SECONDS):  # The first is the warm-up.
            start, waited, steps = time.perf_counter(), 0.0, 0
            while (asked_at := time.perf_counter()) < start + duration:
                next(batches)
                waited, steps = waited + time.perf_counter() - asked_at, steps + 1
                if step_seconds:
                    time.sleep(step_seconds)
        return (asked_at - start) / steps, waited / (asked_at - start)


def least_that_feeds(data: fl.Dataset, guess: int, step_seconds: float) -> int | None:
    """The guess only says where the search begins. None if twice as many do not do."""

    def feeds(workers: int) -> bool:
        return timed_steps(data, workers, step_seconds)[1] < FED

    if feeds(guess):
        return next((n for n in range(guess - 1, 0, -1) if not feeds(n)), 0) + 1
    return next(filter(feeds, range(guess + 1, 2 * guess + 1)), None)


def causes(folder: Path, images: Path) -> None:
    with tarfile.open(folder / "shard.tar", "w") as archive:
        (folder / "label").write_text("1")
        for number in range(100):
            archive.add(folder / "label", f"{number}.cls")
    photographs = f"fl.image_folder({str(images)!r}).repeat().{RECIPE}.batch(32)"
    decoding, _ = timed_steps(load_pipeline(planted(folder, photographs)), 1, 0)
    busy_cores = 0.7 * min(len(os.sched_getaffinity(0)), 8)
    sleeping, rows = "fl.source(range(10**6)).map(slow).batch(1)", []
    with servers.Nginx(folder / "nginx") as nginx, servers.Proxy(nginx.url, delay=0.2) as proxy:
        url = proxy.through(nginx.publish(folder / "shard.tar"))
        remote = f"fl.webdataset({url!r}).shuffle().repeat().batch(1)"
        for name, expression, workers, step_seconds, words in [
            ("Slow storage", remote, 2, 0.018, "mostly for storage"),
            ("Slow decoding", photographs, 1, decoding / busy_cores, "mostly for decoding"),
            ("A slow function", sleeping, 2, 0.02, "mostly for your code"),
            ("A slow trainer", sleeping, 8, 0.035, "The trainer is the limit"),
        ]:
            pipeline = planted(folder, expression)
            print(f"{name}: {(said := verdict(pipeline, workers, step_seconds))}", flush=True)
            told = int(match[1]) if (match := re.search(r"(\d+) workers? would", said)) else None
            found = least_that_feeds(load_pipeline(pipeline), told or workers, step_seconds)
            error = f"{told / found - 1:+.0%}" if told and found else "-"
            rows.append([name, "yes" if words in said else "NO", told, found, error, "25%"])
    print_table(["Planted", "Named", "Workers said", "By trial", "Error", "Target"], rows)


def bookkeeping_seconds(stages: int) -> float:
    tally = Tally()
    statistics, decoder = Statistics(tally), msgspec.msgpack.Decoder(list[timing.Span])

    def one_batch() -> None:
        with timing.Recording() as spans:
            for _ in range(stages):
                timing.record("function", "the map function step", time.perf_counter())
        tally.follow(Task(None))
        tally.count([Answer(None, 0.0, 0, decoder.decode(msgspec.msgpack.encode(spans)))], "")
        with tally.waiting:
            statistics.took(time.perf_counter())

    return timeit.timeit(one_batch, timer=time.process_time, number=20_000) / 20_000


def cpu_seconds_and_stages(data: fl.Dataset) -> tuple[float, int]:
    def spent() -> float:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    with fl.Loader(data, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        for duration in (1, SECONDS):  # The first is the warm-up.
            before, steps, deadline = spent(), 0, time.perf_counter() + duration
            while time.perf_counter() < deadline:
                next(batches)
                steps += 1
        return (spent() - before) / steps, len(loader.stats()["stage_seconds"])


def cost(folder: Path, images: Path) -> None:
    photographs = load_pipeline(planted(folder, f"fl.image_folder({str(images)!r}).{RECIPE}"))
    rows = []
    for name, data in [
        ("64 photographs", photographs),
        ("64 rows of 2,048 tokens", fl.arrays({"tokens": np.zeros((1000, 2048), "i4")})),
        ("64 integers", fl.arrays({"n": np.arange(10**6)})),
    ]:
        step, stages = cpu_seconds_and_stages(data.shuffle().repeat().batch(64))
        spent = bookkeeping_seconds(stages)
        rows.append([name, f"{step * 1e6:,.0f}", f"{spent * 1e6:.1f}", f"{spent / step:.2%}", "2%"])
    print_table(["A batch of", "CPU (µs)", "Statistics (µs)", "Share", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=photographs, default="")
    arguments = chosen_parts(parser, [causes, cost])
    with scratch_folder() as folder:
        for part in arguments.parts:
            part(folder, arguments.images.resolve())


if __name__ == "__main__":
    main()
