"""Do time and memory grow no faster than the job, at ten times the files, samples or workers?

Each run is a new process with an empty cache, which reads one shuffled epoch. It counts CPU time
and peak resident memory beyond what Python and the imports take. Workers are counted whole. Mapped
files are left out, since their pages are the system's cache, which every worker would count again.
So is shared memory, since files on tmpfs count as that.
"""

import argparse
import functools
import io
import multiprocessing
import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from harness import TESTS, alternating, chosen_parts, descendants, print_table, scratch_folder

sys.path.append(str(TESTS))

from formats.wire import example, framed, ints
from support import write_tar

GROWTH, BATCH = 10, 64
PLANNERS = ("webdataset", "text_lines, stream")  # A source for each way of planning.


def tar(count: int) -> bytes:
    write_tar(None, {f"{n}.cls": b"1" for n in range(count)}, fileobj=(file := io.BytesIO()))
    return file.getvalue()


def parquet(count: int) -> bytes:
    pq.write_table(pa.table({"id": np.arange(count)}), file := io.BytesIO(), row_group_size=1000)
    return file.getvalue()


def lines(count: int) -> bytes:
    return b"".join(b"line %d\n" % n for n in range(count))


def linked_images(root: Path) -> fl.Dataset:
    """A class's images are links to one file, which is read only if the classes are named."""
    return fl.image_folder(root, classes=sorted(os.listdir(root)))


# For each source: a file of so many samples, and the usual number of samples in one.
SOURCES = {
    "webdataset": (fl.webdataset, "tar", tar, 1_000),
    "tfrecord": (fl.tfrecord, "tfr", lambda count: framed(example(id=ints(1))) * count, 3_000),
    "text_lines": (fl.text_lines, "txt", lines, 20_000),
    "text_lines, stream": (functools.partial(fl.text_lines, stream=True), "txt", lines, 5_000),
    "parquet": (fl.parquet, "pq", parquet, 1_000),
    "image_folder": (linked_images, "jpg", None, 200),
}


def write_set(folder: Path, name: str, files: int, each: int) -> Path:
    """For `image_folder`, a class stands in for a file."""
    _, extension, contents, _ = SOURCES[name]
    folder.mkdir()
    data = contents(each) if contents else b"image"
    for number in range(files):
        if contents:
            (folder / f"{number}.{extension}").write_bytes(data)
            continue
        (inner := folder / str(number)).mkdir()
        (inner / "0.jpg").write_bytes(data)
        for image in range(1, each):
            os.link(inner / "0.jpg", inner / f"{image}.jpg")
    return folder


def used() -> np.ndarray:
    """CPU seconds and peak megabytes, of this process and all below it."""
    total, pids = np.array([time.process_time(), 0]), [os.getpid(), *descendants(os.getpid())]
    for pid in pids:
        status = Path(f"/proc/{pid}/status").read_text()
        names = ("VmHWM", "RssFile", "RssShmem")
        peak, *mapped = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in names)
        total[1] += (peak - sum(mapped)) * 1024 / 1e6
        if pid != pids[0]:
            ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            total[0] += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return total


def epoch(name: str, folder: Path, workers: int) -> list[float]:
    """Seconds and megabytes up to the first batch, and then up to the last."""
    source = SOURCES[name][0]
    os.environ["FEEDLINE_CACHE"] = str(cache := folder.with_name("cache"))
    with fl.Loader(source(folder.with_name("tiny")).shuffle().batch(BATCH), workers=0) as loader:
        list(loader)  # Loads all the code.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    start = used()
    with fl.Loader(source(folder).shuffle().batch(BATCH), workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        first = used() - start
        for _ in batches:
            pass
        whole = used() - start
    shutil.rmtree(cache, ignore_errors=True)  # A stream makes none.
    return [*first, *whole]


def in_a_new_process(*arguments) -> list[float]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(epoch(*arguments)))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("A run failed.")
    return receiver.recv()


def compare(name: str, rounds: int, *jobs: tuple[int, int, int]) -> list[str]:
    """The usual job and the larger, each as its files, the samples in each, and its workers."""
    with scratch_folder() as scratch:
        write_set(scratch / "tiny", name, 2, BATCH)
        runs = [
            functools.partial(
                in_a_new_process, name, write_set(scratch / str(n), name, *size), workers
            )
            for n, (*size, workers) in enumerate(jobs)
        ]
        usual, larger = (np.array(results).T for results in alternating(rounds, *runs))
    cells = [name]
    for column, (a, b) in enumerate(zip(usual, larger, strict=True)):
        if column % 2:  # Megabytes, of which the usual job may take none.
            cells.append(f"{np.median(a):.1f} to {np.median(b):.1f}")
        else:
            cells.append(f"{np.median(a):.3g} to {np.median(b):.3g}: x{np.median(b / a):.1f}")
    return cells


def files(name: str, rounds: int) -> list[str]:
    """From 1,000 files of 8 samples, with workers=0"""
    return compare(name, rounds, (1000, 8, 0), (1000 * GROWTH, 8, 0))


def samples(name: str, rounds: int) -> list[str]:
    """From 10 files of 200 to 20,000 samples, with workers=0"""
    each = SOURCES[name][3]
    return compare(name, rounds, (10, each, 0), (10, each * GROWTH, 0))


def workers(name: str, rounds: int) -> list[str] | None:
    """From 1 worker, with 200 samples for each in each of 100 files"""
    if name in PLANNERS:
        return compare(name, rounds, (100, 200, 1), (100, 200 * GROWTH, GROWTH))
    return None


def workers_and_files(name: str, rounds: int) -> list[str] | None:
    """From 1 worker, with 100 files of 200 samples for each"""
    if name in PLANNERS:
        return compare(name, rounds, (100, 200, 1), (100 * GROWTH, 200, GROWTH))
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    arguments = chosen_parts(parser, [files, samples, workers, workers_and_files])
    for part in arguments.parts:
        print(f"\n{GROWTH} times the {part.__name__.replace('_', ' ')}. {part.__doc__}")
        rows = [row for name in arguments.sources if (row := part(name, arguments.rounds))]
        print_table(["", "First batch, CPU s", "Peak MB", "Epoch, CPU s", "Peak MB"], rows)
