"""Feedline on the ImageNet training recipe, measured as the peers' script measures them.

Prints one JSON line. The recipe: shuffle, decode, random resized crop to 224, random flip, uint8
batches of 64, on every core. Nothing is remembered from one visit to a photograph to the next.
"""

import argparse
import contextlib
import json
import os
import re
import tarfile
import tempfile
import time
from pathlib import Path

import feedline as fl

BATCH, WARM_UP_BATCHES, SHARDS = 64, 20, 4
VARIANTS = ("feedline", "feedline-folder", "feedline-service")


def packed(folder: Path, scratch: str) -> fl.Dataset:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpeg", ".jpg"))
    label = Path(scratch, "label")
    label.write_text("0")
    for shard in range(SHARDS):
        with tarfile.open(f"{scratch}/{shard}.tar", "w", dereference=True) as archive:
            for number, file in enumerate(files[shard::SHARDS]):
                archive.add(file, f"{number}.jpg")
                archive.add(label, f"{number}.cls")
    return fl.webdataset(scratch, fields={"image": "jpg", "label": "cls"})


def largest_worker_megabytes() -> float:
    """Private memory: the pages that no other process maps."""
    threads = Path("/proc/self/task").iterdir()
    workers = [pid for thread in threads for pid in (thread / "children").read_text().split()]
    summaries = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in workers]
    kibibytes = [sum(map(int, re.findall(r"Private_\w+: +(\d+)", text))) for text in summaries]
    return max(kibibytes) * 1024 / 1e6


def measure(variant: str, folder: Path, seconds: float) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(FEEDLINE_CACHE=f"{scratch}/.cache", FEEDLINE_TOKEN=os.urandom(16).hex())
        data = fl.image_folder(folder) if variant == "feedline-folder" else packed(folder, scratch)
        ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
        data = data.shuffle().repeat().decode_image("image", *ops).batch(BATCH)
        service = stack.enter_context(fl.Service()) if variant == "feedline-service" else None
        batches = iter(stack.enter_context(fl.Loader(data, service=service and service.address)))
        for _ in range(WARM_UP_BATCHES):
            next(batches)
        count, start, cpu_start = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            count += BATCH
        return {
            "peer": variant,
            "images_per_s": round(count / elapsed),
            "antialias": True,
            "trainer_core_share": (time.process_time() - cpu_start) / elapsed,
            "worker_private_mb": largest_worker_megabytes(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=6)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.variant, arguments.folder, arguments.seconds)))
