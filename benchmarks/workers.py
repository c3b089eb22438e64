"""What worker processes cost to start and in memory.

start         a timm transform: from making a loader to its first batch, in a fresh interpreter
large_record  a worker's peak memory, for one record of 200 MB in each of several formats
"""

import argparse
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import feedline as fl
from harness import (
    Row,
    alternating,
    chosen_parts,
    descendants,
    megabytes,
    print_table,
    scratch_folder,
)

WORKERS, RECORD_BYTES = 8, 200_000_000


def first_batches(count: int) -> dict[str, float]:
    """For a fresh interpreter. Each worker has made a batch by the end of each time."""
    began = time.perf_counter()
    import timm.data
    from PIL import Image

    found = {"import": time.perf_counter() - began}
    transform = timm.data.create_transform(224, is_training=True)

    def sample(_: int) -> tuple[object, int]:
        time.sleep(0.01)  # Or the first worker might make every batch.
        return transform(Image.new("RGB", (256, 256))), os.getpid()

    for name in ("first", "later"):
        began, makers = time.perf_counter(), set()
        with fl.Loader(fl.source(range(10**6)).map(sample), workers=count) as loader:
            batches = iter(loader)
            while len(makers) < count:
                makers.add(int(next(batches)[1]))
            found[name] = time.perf_counter() - began
            found["memory"] = sum(megabytes(pid, "Pss_Anon") for pid in descendants(os.getpid()))
    return found


def start(folder: Path, rounds: int) -> Iterator[Row]:
    def fresh(count: int) -> dict[str, float]:
        program = f"import json, workers; print(json.dumps(workers.first_batches({count})))"
        environment = {name: value for name, value in os.environ.items() if "BYTECODE" not in name}
        options = {"cwd": Path(__file__).parent, "env": environment}
        return json.loads(subprocess.check_output([sys.executable, "-c", program], **options))

    results = alternating(rounds, lambda: fresh(1), lambda: fresh(WORKERS))
    for count, runs in zip((1, WORKERS), results, strict=True):
        found = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        target = f"under {found['import'] + 1:.2f} s, the trainer's own import and 1 s"
        yield f"Workers: {count}. Until each has made a batch", f"{found['first']:.2f} s", target
        yield "  The same for a second loader", f"{found['later']:.2f} s", ""
        yield "  Their memory, with the forker's", f"{found['memory']:.0f} MB", ""


def large_datasets(folder: Path) -> Iterator[tuple[str, fl.Dataset]]:
    array = np.zeros(RECORD_BYTES, np.uint8)
    np.save(npy := io.BytesIO(), array)
    for suffix, data in (("bin", array.data), ("npy", npy.getbuffer())):
        with tarfile.open(path := folder / f"{suffix}.tar", "w") as archive:
            member = tarfile.TarInfo(f"0.{suffix}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for kind, stream in (("indexed", False), ("as a stream", True)):
            yield f"A tar's .{suffix}, {kind}", fl.webdataset(path, stream=stream)
    (path := folder / "line.txt").write_bytes(b"x" * RECORD_BYTES + b"\n")
    yield "A line of text", fl.text_lines(path)
    yield "A file's bytes", fl.source([{"file": str(path)}]).read("file")


def large_record(folder: Path, rounds: int) -> Iterator[Row]:
    for name, data in large_datasets(folder):
        with fl.Loader(data.batch(1), workers=1) as loader:
            next(iter(loader))
            statuses = (Path(f"/proc/{pid}/status").read_text() for pid in descendants(os.getpid()))
            peak = max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses)
        yield name, f"{peak * 1024 / 1e6:.0f} MB", "under 450 MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = chosen_parts(parser, [start, large_record])
    with scratch_folder() as folder:
        rows = [row for part in arguments.parts for row in part(folder, arguments.rounds)]
    print_table(["Work", "Result", "Target"], rows)


if __name__ == "__main__":
    main()
