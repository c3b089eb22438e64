"""Two jobs on a real service under random faults, each batch compared with one made here.

An indexed job and a stream, with a function that mostly waits, run epoch after epoch on a
dispatcher and two to five workers, all started by their commands. Every three seconds or so one
fault strikes. Lost and repeated count samples by their ids; changed counts batches whose bytes
differ. The exit status is 1 on any difference or error.

Memory is each process's anonymous pages, a fifth of the way in and at the end. So that a leak can
show, the first worker and its processes are frozen like the rest but never killed. The dispatcher
is whichever runs then. The trainer's figure includes making the batches to compare with.
"""

import argparse
import functools
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import feedline as fl
from harness import Commands, descendants, megabytes, print_table, scratch_folder, send

FILES, LINES, WAIT_SECONDS = 12, 250, 0.004
MIN_WORKERS, MAX_WORKERS = 2, 5
FAULTS = ("kill_process", "kill_worker", "freeze", "join", "drain", "restart_dispatcher")


def prepare(wait: float, sample: dict, rng: np.random.Generator) -> dict:
    if wait:
        time.sleep(wait)
    return {"id": int(sample["text"]), "noise": rng.random(2000)}


def pipeline(folder: Path, is_stream: bool, wait: float) -> fl.Dataset:
    data = fl.text_lines(folder / "*.txt", stream=is_stream and fl.Streaming(4, block_size=16))
    # Two threads make batches here at once, so neither may use the global generators.
    step = functools.partial(prepare, wait)
    return data.shuffle().map(step, rng=True, seed_globals=False).batch(16)


def train(folder: Path, is_stream: bool, address: str, over: threading.Event) -> list[float]:
    """The batches, the samples lost and repeated, the batches changed, and the longest stall."""
    surplus, count, changed, stall = Counter(), 0, 0, 0.0
    with (
        fl.Loader(pipeline(folder, is_stream, WAIT_SECONDS), service=address) as remote,
        fl.Loader(pipeline(folder, is_stream, 0), workers=0) as here,
    ):
        theirs, ours = (itertools.chain.from_iterable(itertools.repeat(x)) for x in (remote, here))
        while not over.is_set():
            start, batch = time.monotonic(), next(theirs)
            stall = max(stall, time.monotonic() - start) if count else 0
            expected, count = next(ours), count + 1
            changed += contents(batch) != contents(expected)
            surplus.update(batch["id"].tolist())
            surplus.subtract(expected["id"].tolist())
    return [count, (-surplus).total(), (+surplus).total(), changed, stall]


def contents(batch: dict) -> list[tuple]:
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in batch.items()]


class Havoc:
    def __init__(self, commands: Commands, seed: int) -> None:
        self.struck = Counter()
        self._commands, self._rng = commands, random.Random(seed)
        self._dispatcher, self._first = commands.dispatcher(), commands.worker(1)
        self._others = [commands.worker(1) for _ in range(MIN_WORKERS)]
        self._frozen: dict[int, float] = {}  # Until when.

    def run_until(self, end: float, has_failed: Callable[[], bool]) -> None:
        strike_at = time.monotonic() + 3
        while (now := time.monotonic()) < end and not has_failed():
            for pid in [pid for pid, until in self._frozen.items() if until < now]:
                send([pid], signal.SIGCONT)
                del self._frozen[pid]
            if now > strike_at:
                self._strike()
                strike_at = now + self._rng.uniform(0.2, 6)
            time.sleep(0.05)
        send(list(self._frozen), signal.SIGCONT)

    def memory(self) -> dict[str, float]:
        processes = {
            "Trainer": [os.getpid()],
            "Dispatcher": [self._dispatcher.pid],
            "First worker": [self._first.pid],
            "Its processes": descendants(self._first.pid),
        }
        return {
            name: sum(megabytes(pid, "Anonymous") for pid in pids)
            for name, pids in processes.items()
        }

    def _strike(self) -> None:
        has_room = 1 + len(self._others) < MAX_WORKERS
        self._do(self._rng.choice([fault for fault in FAULTS if fault != "join" or has_room]))
        if 1 + len(self._others) < MIN_WORKERS:
            self._do("join")

    def _do(self, fault: str) -> None:
        if getattr(self, fault)() is not False:  # There was nothing to strike.
            self.struck[fault.replace("_", " ")] += 1

    def kill_process(self) -> bool:
        pids = [pid for worker in self._others for pid in descendants(worker.pid)]
        send(self._rng.sample(pids, min(1, len(pids))), signal.SIGKILL)
        return bool(pids)

    def kill_worker(self) -> None:
        self._others.pop(self._rng.randrange(len(self._others))).kill()

    def freeze(self) -> None:
        """A whole worker or one process. After 10 s the dispatcher forgets a worker."""
        worker = self._rng.choice([self._first, *self._others]).pid
        pids = [worker, *descendants(worker)]
        pids = pids if self._rng.random() < 0.5 else pids[-1:]
        send(pids, signal.SIGSTOP)
        self._frozen |= dict.fromkeys(pids, time.monotonic() + self._rng.choice([0.5, 3, 6, 12]))

    def join(self) -> None:
        self._others.append(self._commands.worker(self._rng.randint(1, 2)))

    def drain(self) -> None:
        self._others.pop(self._rng.randrange(len(self._others))).terminate()

    def restart_dispatcher(self) -> None:
        self._dispatcher.kill()
        self._dispatcher.wait()
        time.sleep(self._rng.uniform(0, 1))
        self._dispatcher = self._commands.dispatcher()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    arguments = parser.parse_args()
    logging.getLogger("feedline").setLevel(logging.ERROR)
    over, jobs = threading.Event(), {"Indexed": False, "Stream": True}
    with scratch_folder() as folder, ThreadPoolExecutor() as threads, Commands() as commands:
        for file in range(FILES):
            lines = range(file * LINES, (file + 1) * LINES)
            (folder / f"{file:02}.txt").write_text("".join(f"{n}\n" for n in lines))
        havoc, memory, start = Havoc(commands, arguments.seed), [], time.monotonic()
        runs = [threads.submit(train, folder, job, commands.address, over) for job in jobs.values()]
        try:
            for part in (0.2, 1):
                end = start + 60 * arguments.minutes * part
                havoc.run_until(end, lambda: any(run.done() for run in runs))
                memory.append(havoc.memory())
        finally:
            over.set()
        results = [run.result(timeout=60) for run in runs]
    print_table(
        ["Job", "Batches", "Lost", "Repeated", "Changed", "Longest stall"],
        [[job, *row[:4], f"{row[4]:.1f} s"] for job, row in zip(jobs, results, strict=True)],
    )
    print("\nFaults:", ", ".join(f"{n} {name}" for name, n in sorted(havoc.struck.items())), "\n")
    rows = [[name, *(f"{found[name]:.1f}" for found in memory)] for name in memory[0]]
    print_table(["Memory in MB", "Early", "Late"], rows)
    sys.exit(any(any(row[1:4]) for row in results))


if __name__ == "__main__":
    main()
