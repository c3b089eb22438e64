"""The scheduler, against workers that exist only as queues."""

import itertools
import random
from collections import Counter, deque

import pytest

from feedline.pipeline.request import Answer
from feedline.pipeline.workers import Affinity, Task
from feedline.service.scheduler import DEPTH, MAX_CRASHES, WINDOW_PER_WORKER, Scheduler


def with_workers(*workers, window_bytes=10**9):
    scheduler = Scheduler(window_bytes)
    for worker in workers:
        scheduler.joined(worker)
    return scheduler


def submit(scheduler, request, affinity=None):
    scheduler.submit(task := Task(request, affinity))
    return task


def answer(value, size=1):
    return Answer(value, 0.1, size)


@pytest.mark.parametrize("seed", range(100))
def test_every_task_gets_its_own_answer_under_faults(seed):
    rng, names = random.Random(seed), itertools.count()
    scheduler, queues, frozen = Scheduler(10**9), {}, set()
    files = [Affinity() for _ in range(5)] if seed % 2 else [None]
    requests, out, taken = deque(range(200)), deque(), []
    for now in range(20_000):
        if len(queues) - len(frozen) < 2 or rng.random() < 0.01:
            queues[name := next(names)] = []
            scheduler.joined(name)
        while requests and len(out) < scheduler.window():
            out.append(submit(scheduler, requests.popleft(), rng.choice(files)))
        for worker, ticket, request, _ in scheduler.assign(now):
            queues[worker].append((ticket, request))
        running = [ticket for w in queues.keys() - frozen for ticket, _ in queues[w]]
        assert seed % 2 or max(map(len, queues.values())) <= DEPTH
        assert all(running.count(ticket) <= 2 for ticket in running)
        worker, event = rng.choice(list(queues)), rng.random()
        if event < 0.02:
            assert scheduler.lost(worker) is None
            del queues[worker]
            frozen.discard(worker)
        elif event < 0.04:
            frozen.add(worker)
            scheduler.set_silent(worker, True)
        elif queues[worker] and worker not in frozen:
            ticket, request = queues[worker].pop(0)
            scheduler.answered(worker, ticket, answer(f"answer {request}"))
        while out and out[0].outcome:
            taken.append(out.popleft().outcome.value)
        if len(taken) == 200:
            break
    assert taken == [f"answer {n}" for n in range(200)]


def test_the_least_busy_worker_is_preferred():
    scheduler = with_workers("a", "b")
    for request in range(5):
        submit(scheduler, request)
    assert [worker for worker, *_ in scheduler.assign(0)] == ["a", "b", "a", "b"]
    scheduler.answered("b", 1, answer("one"))
    assert scheduler.assign(0) == [("b", 4, 4, False)]


@pytest.mark.parametrize(("size", "window"), [(1, 4 * WINDOW_PER_WORKER), (250, 4), (5000, 1)])
def test_the_window_is_bounded_in_bytes(size, window):
    scheduler = with_workers(*"abcd", window_bytes=1000)
    submit(scheduler, 0)
    scheduler.assign(0)
    scheduler.answered("a", 0, answer("zero", size))
    assert scheduler.window() == window


def test_a_late_request_gets_one_more_attempt_and_the_first_answer_wins():
    scheduler = with_workers("a", "b", "c")
    task = submit(scheduler, "request")
    assert scheduler.assign(0) == [("a", 0, "request", False)]
    assert scheduler.assign(1) == []
    assert scheduler.assign(100) == [("b", 0, "request", False)]
    assert scheduler.assign(1000) == []
    scheduler.answered("b", 0, answer("first"))
    scheduler.answered("a", 0, answer("second"))
    assert task.outcome.value == "first"


def test_answers_from_before_a_clear_are_dropped():
    scheduler = with_workers("a")
    old = submit(scheduler, "old")
    scheduler.assign(0)
    scheduler.clear()
    new = submit(scheduler, "new")
    scheduler.answered("a", 0, answer("old answer"))
    assert old.outcome is new.outcome is None
    assert scheduler.assign(0) == [("a", 1, "new", False)]


def test_a_lost_host_blames_no_request_but_fresh_crashes_do():
    scheduler = with_workers(*range(20))
    submit(scheduler, "request")
    for _ in range(20):
        ((worker, *_),) = scheduler.assign(0)
        assert scheduler.lost(worker) is None
    verdicts = []
    for fresh in range(20, 19 + MAX_CRASHES):
        scheduler.joined(fresh)
        scheduler.assign(0)
        verdicts.append(scheduler.lost(fresh))
    assert verdicts == [None] * (MAX_CRASHES - 2) + [(0, "request")]


def test_silent_workers_get_no_work_and_their_attempts_do_not_count():
    scheduler = with_workers(*"abcd")
    submit(scheduler, "request")
    assert [worker for now in (0, 100) for worker, *_ in scheduler.assign(now)] == ["a", "b"]
    for worker in "abcd":
        scheduler.set_silent(worker, True)
    assert scheduler.assign(101) == []
    scheduler.set_silent("d", False)
    assert scheduler.assign(101) == [("d", 0, "request", False)]


def test_a_file_stays_with_its_worker_until_that_is_lost_or_another_joins():
    scheduler, files = with_workers("a", "b"), [Affinity() for _ in range(6)]

    def read_a_block_of_each():
        for number, file in enumerate(files):
            submit(scheduler, number, file)
        homes = {}
        while orders := scheduler.assign(0):
            for worker, ticket, number, _ in orders:
                homes[number] = worker
                scheduler.answered(worker, ticket, answer("block"))
        return homes

    first = read_a_block_of_each()
    assert Counter(first.values()) == {"a": 3, "b": 3}
    assert read_a_block_of_each() == first
    scheduler.joined("c")
    second = read_a_block_of_each()
    assert Counter(second.values()) == {"a": 2, "b": 2, "c": 2}
    assert sum(first[n] != second[n] for n in first) == 2
    scheduler.lost("a")
    third = read_a_block_of_each()
    assert Counter(third.values()) == {"b": 3, "c": 3}
    assert all(third[n] == home for n, home in second.items() if home != "a")
