"""Feedline on the ImageNet training recipe, with an empty cache at the start.

Prints one JSON line. The recipe: shuffle, decode, random resized crop to 224, random flip, uint8
batches of 64, on every core. The first epoch is timed from its first batch, and then later ones.

    local     tar shards, read by the loader's own workers
    service   the same, by a service on loopback, over TCP
    cached    decoded once and kept by `cache()`, so that later epochs only crop and resize
"""

import argparse
import contextlib
import itertools
import json
import os
import tarfile
import time
from pathlib import Path

import feedline as fl
from harness import descendants, megabytes, scratch_folder

BATCH, SHARDS = 64, 4


def jpegs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpeg", ".jpg"))


def packed(files: list[Path], scratch: Path) -> fl.Dataset:
    (label := scratch / "label").write_text("0")
    for shard in range(SHARDS):
        with tarfile.open(scratch / f"{shard}.tar", "w", dereference=True) as archive:
            for number, file in enumerate(files[shard::SHARDS]):
                archive.add(file, f"{number}.jpg")
                archive.add(label, f"{number}.cls")
    os.sync()  # Or the disk's writing would take the cores' time.
    return fl.webdataset(scratch, fields={"image": "jpg", "label": "cls"})


def measure(case: str, folder: Path, seconds: float) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        # FFCV's script stores each of its photographs four times.
        files = jpegs(folder) * (4 if case == "cached" else 1)
        data = packed(files, stack.enter_context(scratch_folder()))
        if case == "cached":
            data = data.decode_image("image").cache()
        ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
        data = data.shuffle().decode_image("image", *ops)
        service = stack.enter_context(fl.Service()).address if case == "service" else None
        loader = stack.enter_context(
            fl.Loader(data.batch(BATCH, remainder="drop"), service=service)
        )

        arrivals = [time.perf_counter() for _ in loader]
        first_epoch = BATCH * (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(20):  # Those that were made ahead.
            next(batches)
        count, start, cpu_start = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - start) < seconds:
            count += len(next(batches)["image"])
        return {
            "rate": round(count / elapsed),
            "first_epoch": round(first_epoch),
            "trainer_core_share": (time.process_time() - cpu_start) / elapsed,
            "worker_mb": max(megabytes(pid, "Anonymous") for pid in descendants(os.getpid())),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("local", "service", "cached"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=6)
    given = parser.parse_args()
    print(json.dumps(measure(given.case, given.folder, given.seconds)))
