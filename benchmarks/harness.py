"""What the benchmarks share. It reads /proc, so it needs Linux."""

import argparse
import contextlib
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

TESTS = Path(__file__).resolve().parents[1] / "tests"
CORES = len(os.sched_getaffinity(0))

Row = tuple[str, str, str]  # What was measured, the result, and the target.


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """With a cache and a token of its own, for this process and those that it starts."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FEEDLINE_CACHE=f"{scratch}/.cache", FEEDLINE_TOKEN=os.urandom(16).hex())
        os.environ["no_proxy"] = "127.0.0.1"
        yield Path(scratch)


@contextlib.contextmanager
def inputs_folder() -> Iterator[Path]:
    """Where inputs are made. The processes that start meanwhile use the same folder."""
    with tempfile.TemporaryDirectory() as own:
        yield Path(os.environ.setdefault("BENCHMARK_INPUTS", own))


def steady_rate(amounts: Iterator[float], seconds: float) -> float:
    """Their sum for each second, after the first and a warm-up, which uses what was made ahead."""
    next(amounts)
    for limit in (seconds / 3, seconds):
        total, start = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < limit:
            total += next(amounts)
    return total / elapsed


def chosen_parts(parser: argparse.ArgumentParser, parts: Sequence[Callable]) -> argparse.Namespace:
    """The command line, whose `parts` are the functions that it names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    arguments = parser.parse_args()
    arguments.parts = [by_name[name] for name in arguments.only]
    return arguments


def alternating(rounds: int, *runs: Callable[[], float]) -> list[list[float]]:
    """Each run's results. Machines drift, so the order turns round every time."""
    results: list[list[float]] = [[] for _ in runs]
    for number in range(rounds):
        for run, found in list(zip(runs, results, strict=True))[:: -1 if number % 2 else 1]:
            found.append(run())
    return results


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of each round's ratio, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def print_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(titles[0], box=None)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(str, row))
    Console(highlight=False, markup=False, width=max(120, Console().width)).print(table)


def descendants(pid: int) -> list[int]:
    """A worker comes after the process that it was forked from."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread has ended.
            found += map(int, listing.read_text().split())
    return found + [below for child in found for below in descendants(child)]


def megabytes(pid: int, kind: str) -> float:
    """A process's memory of a kind that smaps_rollup names, such as Pss or Anonymous."""
    summary = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.search(rf"^{kind}: +(\d+)", summary, re.MULTILINE)[1]) * 1024 / 1e6


def send(pids: Sequence[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Commands(contextlib.ExitStack):
    """`feedline dispatcher` and `feedline worker` on loopback, ended with the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as holder:
            self._port = holder.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"

    def dispatcher(self) -> subprocess.Popen:
        process = self._start("dispatcher", "--port", self._port)
        process.stdout.readline()  # It is listening.
        return process

    def worker(self, processes: int) -> subprocess.Popen:
        return self._start("worker", self.address, "--processes", processes)

    def _start(self, *arguments: object) -> subprocess.Popen:
        command = [sys.executable, "-m", "feedline", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.enter_context(process)
        self.callback(process.kill)  # A worker's processes end with it.
        return process
