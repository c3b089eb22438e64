"""The scheduler, against workers that exist only as queues."""

import itertools
import random

import pytest

from feedline.service.scheduler import DEPTH, MAX_CRASHES, WINDOW_PER_WORKER, Scheduler


def with_workers(*workers, window_bytes=10**9):
    scheduler = Scheduler(window_bytes)
    for worker in workers:
        scheduler.joined(worker)
    return scheduler


@pytest.mark.parametrize("seed", range(100))
def test_every_answer_comes_once_and_in_order_under_faults(seed):
    rng, names = random.Random(seed), itertools.count()
    scheduler, queues, frozen = Scheduler(10**9), {}, set()
    submitted, taken = 0, []
    for now in range(20_000):
        if len(queues) - len(frozen) < 2 or rng.random() < 0.01:
            queues[name := next(names)] = []
            scheduler.joined(name)
        while submitted < 200 and scheduler.has_room():
            scheduler.submit(submitted)
            submitted += 1
        for worker, ticket, request in scheduler.assign(now):
            queues[worker].append((ticket, request))
        running = [ticket for w in queues.keys() - frozen for ticket, _ in queues[w]]
        assert max(map(len, queues.values())) <= DEPTH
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
            scheduler.answered(worker, ticket, f"answer {request}", 1, 0.1)
        taken += iter(scheduler.take, None)
        if len(taken) == 200:
            break
    assert taken == [f"answer {n}" for n in range(200)]


def test_the_least_busy_worker_is_preferred():
    scheduler = with_workers("a", "b")
    for request in range(5):
        scheduler.submit(request)
    assert [worker for worker, _, _ in scheduler.assign(0)] == ["a", "b", "a", "b"]
    scheduler.answered("b", 1, "one", 1, 0.1)
    assert scheduler.assign(0) == [("b", 4, 4)]


@pytest.mark.parametrize(("size", "window"), [(1, 4 * WINDOW_PER_WORKER), (250, 4), (5000, 1)])
def test_the_window_is_bounded_in_bytes(size, window):
    scheduler = with_workers(*"abcd", window_bytes=1000)
    scheduler.submit(0)
    scheduler.assign(0)
    scheduler.answered("a", 0, "zero", size, 0.1)
    scheduler.take()
    for _ in range(window):
        assert scheduler.has_room()
        scheduler.submit(1)
    assert not scheduler.has_room()


def test_a_late_request_gets_one_more_attempt_and_the_first_answer_wins():
    scheduler = with_workers("a", "b", "c")
    scheduler.submit("request")
    assert scheduler.assign(0) == [("a", 0, "request")]
    assert scheduler.assign(1) == []
    assert scheduler.assign(100) == [("b", 0, "request")]
    assert scheduler.assign(1000) == []
    scheduler.answered("b", 0, "first", 1, 0.1)
    scheduler.answered("a", 0, "second", 1, 0.1)
    assert [scheduler.take(), scheduler.take()] == ["first", None]


def test_answers_from_before_a_clear_are_dropped():
    scheduler = with_workers("a")
    scheduler.submit("old")
    scheduler.assign(0)
    scheduler.clear()
    scheduler.submit("new")
    scheduler.answered("a", 0, "old answer", 1, 0.1)
    assert scheduler.take() is None
    assert scheduler.assign(0) == [("a", 1, "new")]


def test_a_lost_host_blames_no_request_but_fresh_crashes_do():
    scheduler = with_workers(*range(20))
    scheduler.submit("request")
    for _ in range(20):
        ((worker, _, _),) = scheduler.assign(0)
        assert scheduler.lost(worker) is None
    verdicts = []
    for fresh in range(20, 19 + MAX_CRASHES):
        scheduler.joined(fresh)
        scheduler.assign(0)
        verdicts.append(scheduler.lost(fresh))
    assert verdicts == [None] * (MAX_CRASHES - 2) + [(0, "request")]


def test_silent_workers_get_no_work_and_their_attempts_do_not_count():
    scheduler = with_workers(*"abcd")
    scheduler.submit("request")
    assert [worker for now in (0, 100) for worker, _, _ in scheduler.assign(now)] == ["a", "b"]
    for worker in "abcd":
        scheduler.set_silent(worker, True)
    assert scheduler.assign(101) == []
    scheduler.set_silent("d", False)
    assert scheduler.assign(101) == [("d", 0, "request")]
