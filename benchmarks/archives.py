"""Reading a zip archive's files under a full shuffle, against `zipfile`, on one thread.

Each side opens the archive and takes one epoch of bytes, in batches of 256, and both are timed.
Feedline's cache is emptied first, so it reads the archive's directory every time, as zipfile does.
For `read`, Feedline also scans and parses a CSV of the names, which zipfile is given as a list.
From a URL, nginx serves the archive, and zipfile reads it through fsspec with a block that holds
a usual file, so that each takes one request.
"""

import argparse
import functools
import os
import random
import statistics
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import fsspec

import feedline as fl
from harness import TESTS, alternating, print_table, ratio, scratch_folder

sys.path.append(str(TESTS))

import servers

BATCH = 256
PHOTOGRAPHS = TESTS.parents[1] / "shared" / "data" / "imagenet" / "images"


def write(path: Path, contents: list[bytes], count: int, method: int) -> list[str]:
    names = [f"class{n % 100}/{n}.jpg" for n in range(count)]
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for number, name in enumerate(names):
            archive.writestr(name, contents[number % len(contents)])
    return names


def with_zipfile(place: str, names: list[str], block: int) -> int:
    order, total = random.sample(names, len(names)), 0
    options = {"block_size": block, "cache_type": "readahead"}
    file = fsspec.filesystem("http").open(place, **options) if "://" in place else place
    with zipfile.ZipFile(file) as archive:
        for first in range(0, len(order), BATCH):
            total += sum(map(len, [archive.read(name) for name in order[first : first + BATCH]]))
    return total


def with_feedline(data: fl.Dataset, scratch: Path) -> int:
    os.environ["FEEDLINE_CACHE"] = tempfile.mkdtemp(dir=scratch)
    with fl.Loader(data.shuffle().batch(BATCH, remainder="keep"), workers=0) as loader:
        return sum(sum(map(len, batch["image"])) for batch in loader)


def rate(read: Callable[[], int], count: int, size: int, clock: Callable[[], float]) -> float:
    start = clock()
    assert read() == size
    return count / (clock() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=PHOTOGRAPHS, help="a folder of JPEGs")
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    found = sorted(p for p in options.images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    photographs = [path.read_bytes() for path in found[:256]]
    small = [data[:3000] for data in photographs]
    cases = [
        ("photographs, deflated", photographs, 4000, zipfile.ZIP_DEFLATED, False),
        ("photographs, stored", photographs, 4000, zipfile.ZIP_STORED, False),
        ("3 kB files, deflated", small, 50_000, zipfile.ZIP_DEFLATED, False),
        ("3 kB files, stored", small, 50_000, zipfile.ZIP_STORED, False),
        ("photographs, deflated, URL", photographs, 2000, zipfile.ZIP_DEFLATED, True),
    ]
    rows = []
    with scratch_folder() as scratch, servers.Nginx(scratch / "nginx") as nginx:
        for number, (title, contents, count, method, is_remote) in enumerate(cases):
            count, path = int(count * options.scale), scratch / f"{number}.zip"
            names = write(path, contents, count, method)
            size = sum(len(contents[n % len(contents)]) for n in range(count))
            place = nginx.publish(path) if is_remote else str(path)
            (table := scratch / f"{number}.csv").write_text("\n".join(["image", *names]))
            named = fl.csv(table).read("image", root=place)
            reads = [
                functools.partial(with_zipfile, place, names, 2 * size // count),
                functools.partial(with_feedline, fl.image_folder(place), scratch),
                functools.partial(with_feedline, named, scratch),
            ]
            runs = [functools.partial(rate, read, count, size, clock) for read in reads]
            theirs, *ours = alternating(options.rounds, *runs)
            rows.append(
                [title, f"{statistics.median(theirs):,.0f}", *(ratio(o, theirs) for o in ours)]
            )
            path.unlink()
    print_table(["Archive", "zipfile, files/s", "image_folder", "csv and read"], rows)


if __name__ == "__main__":
    main()
