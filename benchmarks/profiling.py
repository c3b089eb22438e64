"""Whether `stats()` sizes the workers rightly, and what keeping the statistics costs.

Sizing: a function that waits stands in for work, so that two cores can play many. The count that
`stats()` gives after a run on two workers is set beside the least number with which the trainer
waits under 5% of its time, found by trying.

Cost: the time that all the bookkeeping of one batch takes, repeated in a loop, as a share of the
time that a worker takes for a batch of the training recipe, and for one of tiny rows. A difference
of whole runs would be lost in a machine's noise.
"""

import argparse
import itertools
import time
import timeit
from pathlib import Path

import msgspec
import numpy as np

import feedline as fl
from feedline.core import timing
from feedline.loader.statistics import Statistics
from feedline.pipeline.request import Answer
from feedline.pipeline.tally import Tally
from feedline.pipeline.workers import Task

IMAGES = Path(__file__).resolve().parents[2] / "shared/data/imagenet/images"
STEP_SECONDS = 0.02


def stats_of(data: fl.Dataset, workers: int, steps: int, step_seconds: float = 0.0) -> dict:
    with fl.Loader(data, workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.25 * workers)  # For all of them to start.
        for _ in itertools.islice(batches, 6 * workers):  # And to use up what they made meanwhile.
            time.sleep(step_seconds)
        start = loader._statistics.totals()
        for _ in itertools.islice(batches, steps):
            time.sleep(step_seconds)
        return {**loader._statistics.report(start), "steps": steps}


def sizing(work_seconds: float) -> tuple[int, int]:
    data = fl.source(range(10**6)).map(lambda n: time.sleep(work_seconds) or n).batch(1)
    told = stats_of(data, 2, 40, STEP_SECONDS)["enough_workers"]
    counts = itertools.count(max(1, told - 3))
    return told, next(
        n for n in counts if stats_of(data, n, 150, STEP_SECONDS)["waited_share"] < 0.05
    )


def bookkeeping_seconds(stages: int) -> float:
    tally = Tally()
    statistics, decoder = Statistics(tally), msgspec.msgpack.Decoder(list[timing.Span])

    def one_batch() -> None:
        with timing.recording() as spans:
            for _ in range(stages):
                timing.record("function", "the map function step", time.perf_counter())
        tally.follow(Task(None))
        tally.count(Answer(None, 0.0, 0, decoder.decode(msgspec.msgpack.encode(spans))), "")
        with tally.waiting():
            statistics.took(time.perf_counter())

    return min(timeit.repeat(one_batch, number=2000, repeat=5)) / 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=IMAGES)
    images = parser.parse_args().images
    for work_seconds in (0.05, 0.11, 0.23):
        told, found = sizing(work_seconds)
        print(f"{work_seconds * 1000:.0f} ms a batch: stats() says {told} workers, trials {found}")
    ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
    for name, data, steps in [
        ("the training recipe", fl.image_folder(images).decode_image("image", *ops), 20),
        ("64 integers", fl.arrays({"n": np.arange(10**6)}), 3000),
    ]:
        stats = stats_of(data.shuffle().repeat().batch(64), 1, steps)
        cost, step = bookkeeping_seconds(len(stats["stage_seconds"])), stats["seconds"] / steps
        print(f"Statistics take {cost * 1e6:.1f} µs a batch: {cost / step:.2%} of {name}")


if __name__ == "__main__":
    main()
