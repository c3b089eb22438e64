"""Feedline on the ImageNet training recipe, with an empty cache at the start.

Prints one JSON line. The recipe: shuffle, decode, random resized crop to 224, random flip, uint8
batches of 64, on every core. The first epoch is timed from its first batch, and then later ones.

    local     tar shards, read by the loader's own workers
    service   the same, by a service on loopback, over TCP
    cached    decoded once and kept by `cache()`, so that later epochs only crop and resize
    decoded   the first epoch of that without `cache()`: every image is decoded whole
"""

import argparse
import contextlib
import itertools
import json
import os
import time
from pathlib import Path

import feedline as fl
from harness import descendants, inputs_folder, megabytes, scratch_folder, steady_rate
from inputs import jpegs, made, write_tar

BATCH, SHARDS = 64, 4


def write_shards(files: list[Path], folder: Path) -> None:
    for shard in range(SHARDS):
        samples = enumerate(
            {"jpg": file.read_bytes(), "cls": b"0"} for file in files[shard::SHARDS]
        )
        members = ((f"{n}.{kind}", data) for n, sample in samples for kind, data in sample.items())
        write_tar(folder / f"{shard}.tar", members)


def measure(case: str, folder: Path, seconds: float) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        shards = stack.enter_context(inputs_folder()) / f"shards-{folder.name}"
        made(shards, lambda place: write_shards(jpegs(folder), place))
        stack.enter_context(scratch_folder())
        data = fl.webdataset(shards, fields={"image": "jpg", "label": "cls"})
        if case in ("cached", "decoded"):
            data = data.decode_image("image")
        data = data.cache() if case == "cached" else data
        ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
        data = data.shuffle().decode_image("image", *ops)
        service = stack.enter_context(fl.Service()).address if case == "service" else None
        loader = stack.enter_context(
            fl.Loader(data.batch(BATCH, remainder="drop"), service=service)
        )

        arrivals = [time.perf_counter() for _ in loader]
        first_epoch = round(BATCH * (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]))
        if case == "decoded":
            return {"rate": first_epoch}
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        start, cpu_start = time.perf_counter(), time.process_time()
        return {
            "rate": round(steady_rate((len(batch["image"]) for batch in batches), seconds)),
            "first_epoch": first_epoch,
            "trainer_core_share": (time.process_time() - cpu_start) / (time.perf_counter() - start),
            "worker_mb": max(megabytes(pid, "Anonymous") for pid in descendants(os.getpid())),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("local", "service", "cached", "decoded"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=6)
    given = parser.parse_args()
    print(json.dumps(measure(given.case, given.folder, given.seconds)))
