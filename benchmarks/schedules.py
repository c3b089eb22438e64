"""The scheduler under random faults, and what it costs a rank as a service grows.

faults: tests/simulation.py plays seeds 0 to N - 1. Each is 48 batches of an indexed, shared,
streamed or shared and streamed job, or 240 quick ones in chunks, with 1 to 16 faults. The exit
status is 1 if one fails.

cost: CPU time for one batch in the real planner and scheduler, with workers that answer at once,
oldest request first. The data is 10^12 shuffled samples in batches of 64, and the window is full
before timing starts. 1,000 workers and 512 ranks are compared with 10 and 8: first with the rank's
share of the workers in its scheduler, as in a real job, and then with all of them.

directory: CPU time that a rank spends on the dispatcher's answer, which comes four times a second,
when each worker offers 32 processes. It includes decoding the answer.
"""

import argparse
import itertools
import math
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from types import SimpleNamespace

import msgspec

import feedline as fl
from feedline.pipeline.request import Answer, Block
from feedline.planning.indexed.shared import BLOCK_SIZE
from feedline.planning.plan import Position
from feedline.planning.planning import make_plan, planned_here
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.service import remote
from feedline.service.net.listener import Address
from feedline.stages.bad_samples import Policy
from feedline.workers.pool.scheduler import Scheduler
from feedline.workers.sharing import number_of, routing_key
from feedline.workers.wire.reports import Directory, Offer
from feedline.workers.wire.transport import Reply
from harness import TESTS, alternating, chosen_parts, print_table, ratio, scratch_folder

sys.path.append(str(TESTS))

import simulation

SMALL, LARGE = (10, 8), (1000, 512)  # Workers and ranks.
TITLES = [f"{workers:,} workers, {ranks} ranks" for workers, ranks in (SMALL, LARGE)]
PROCESSES = 32


def faults(arguments: argparse.Namespace) -> None:
    struck, failed = Counter(), 0
    for seed in range(arguments.schedules):
        try:
            struck += simulation.play(seed).faults
        except Exception as error:
            failed += 1
            print(f"Seed {seed}: {error!r}")
    print(f"{arguments.schedules:,} schedules, {failed} failed")
    print("Faults:", ", ".join(f"{count:,} {name}" for name, count in sorted(struck.items())))
    if failed:
        sys.exit(1)


class Instant(Workers):
    """Tells a scheduler what `Pool` would."""

    def __init__(self, count: int, is_shared: bool) -> None:
        self._scheduler, self._orders, self._is_shared = Scheduler(2**40), deque(), is_shared
        size = BLOCK_SIZE if is_shared else 1
        self._answer = Answer(Block([0] * size, size, []), 0.1, 10**6)
        for worker in range(count):
            self._scheduler.joined(worker, number_of(worker))

    def count(self):
        return self._scheduler.workers

    def window(self):
        return self._scheduler.window()

    def submit(self, task):
        key = routing_key(task.request) if self._is_shared else None
        self._scheduler.submit(task, key)
        self._orders += self._scheduler.assign(0)
        return task

    def wait(self, poll):
        while (result := poll()) is None:
            worker, ticket, *_ = self._orders.popleft()
            self._scheduler.set_silent(worker, False)
            self._scheduler.answered(worker, Reply(ticket, self._answer))
            self._scheduler.has_finished(worker)
            self._orders += self._scheduler.assign(0)
        return result

    def clear(self):
        self._scheduler.clear()

    def close(self):
        pass


def timer(action: Callable[[], object], calls: int) -> Callable[[], float]:
    def microseconds() -> float:
        start = time.process_time()
        for _ in range(calls):
            action()
        return (time.process_time() - start) / calls * 1e6

    return microseconds


def compared(name: str, rounds: int, *timers: Callable[[], float]) -> list[str]:
    small, large = alternating(rounds, *timers)
    medians = [f"{statistics.median(times):,.0f} µs" for times in (small, large)]
    return [name, *medians, ratio(large, small)]


def batch_timer(workers: int, ranks: int, policy: Policy) -> Callable[[], float]:
    pipeline = fl.source(range(10**12)).shuffle().batch(64, remainder="drop")._pipeline
    with planned_here(pipeline) as (known, here):
        survey = Survey(known.pipeline, known.survey.manifest, here, 0, policy)
    feed = make_plan(survey, 0, ranks).feed(Instant(workers, policy.is_shared), Position(0, 0))
    deque(itertools.islice(feed, 64), 0)
    return timer(feed.__next__, 512)


def cost(arguments: argparse.Namespace) -> None:
    shares = [(math.ceil(workers / ranks), ranks) for workers, ranks in (SMALL, LARGE)]
    cases = {
        "The rank's share": (shares, Policy()),
        "All workers": ((SMALL, LARGE), Policy()),
        'All workers, on_error="replace"': ((SMALL, LARGE), Policy(on_error="replace")),
        "All workers, ordered=False": ((SMALL, LARGE), Policy(ordered=False)),
        "All workers, share=": ((SMALL, LARGE), Policy(is_shared=True)),
    }
    rows = [
        compared(name, arguments.rounds, *(batch_timer(*size, policy) for size in sizes))
        for name, (sizes, policy) in cases.items()
    ]
    print_table(["Cost of a batch", *TITLES, "Ratio (target: at most 2)"], rows)


def directory_timer(workers: int, ranks: int, changes: bool) -> Callable[[], float]:
    # A pool that starts no threads: each slot stays taken, and nothing connects.
    pool = SimpleNamespace(all_are_silent=lambda: False, start_thread=lambda *_, **__: None)
    pool.closing = threading.Event()
    client = remote.ServiceClient(pool, Address("127.0.0.1", 1), 0, ranks, None, None)
    offers = [Offer(f"{number_of(n):016x}", "", n + 1, PROCESSES) for n in range(workers)]
    client.follow(Directory(offers))
    answer = msgspec.msgpack.encode(Directory(offers if changes else None))
    return timer(lambda: client.follow(msgspec.msgpack.decode(answer, type=Directory)), 20)


def directory(arguments: argparse.Namespace) -> None:
    rows = [
        compared(name, arguments.rounds, *(directory_timer(*s, changes) for s in (SMALL, LARGE)))
        for name, changes in (("Unchanged", False), ("Changed", True))
    ]
    print_table(["Cost of a directory", *TITLES, "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = chosen_parts(parser, [cost, directory, faults])
    with scratch_folder():
        for part in arguments.parts:
            part(arguments)
