"""The scheduler, against workers that exist only as queues."""

import inspect
from collections import Counter

import pytest

from feedline.pipeline.request import Answer
from feedline.planning.workers import Affinity, Task
from feedline.workers.pool.pace import WINDOW_PER_WORKER
from feedline.workers.pool.scheduler import MAX_CRASHES, Scheduler
from feedline.workers.wire.transport import Reply
from simulation import FAULTS, MISHAPS, play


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


def test_each_batch_comes_once_and_in_order_under_faults():
    faults = Counter()
    for seed in range(400):
        faults += play(seed).faults
    assert all(faults[fault] > 100 for fault in FAULTS)
    assert all(faults[mishap] > 20 for mishap in MISHAPS)


def test_a_seed_decides_its_schedule():
    assert play(5).now == play(5).now != play(9).now


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("if live == 0 or (live == 1 and", "if live == 0 or (live >= 1 and", "three live"),
        ("if self._by_load[0] and (late", "if False and (late", "no end in sight"),
        ("(self.is_silent or self.is_leaving", "(self.is_leaving", "a silent worker"),
        ("(self.is_silent or self.is_leaving", "(self.is_silent", "a leaving worker"),
        ("or self.is_overtaken)", ")", "a worker that is stuck"),
        ("state.is_leaving and not any(", "state.is_leaving and bool(", "before an answer"),
        ("outcome = reply.outcome", "outcome = vars(self).setdefault('a', reply.outcome)", "once"),
        ("        self._pending.clear()\n", "", "needless|first answer"),
        ("filter(None, self._by_load[:DEPTH])", "filter(None, self._by_load)", "a long queue"),
        ("self._pace.window(len(self._workers))", "self._pace.fit or 1", "window"),
        (
            "            self._unplaced.append(ticket)\n            if was",
            "            if was",
            "no end",
        ),
    ],
)
def test_the_simulation_notices_a_broken_scheduler(right, wrong, complaint):
    source = inspect.getsource(inspect.getmodule(Scheduler))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), broken := {"__name__": Scheduler.__module__})
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(400):
            play(seed, broken["Scheduler"])


def test_the_least_busy_worker_is_preferred():
    scheduler = with_workers("a", "b")
    for request in range(5):
        submit(scheduler, request)
    assert [worker for worker, *_ in scheduler.assign(0)] == ["a", "b", "a", "b"]
    scheduler.answered("b", Reply(1, answer("one")))
    assert scheduler.assign(0) == [("b", 4, 4, False)]


@pytest.mark.parametrize(("size", "window"), [(1, 4 * WINDOW_PER_WORKER), (250, 4), (5000, 1)])
def test_the_window_is_bounded_in_bytes(size, window):
    scheduler = with_workers(*"abcd", window_bytes=1000)
    submit(scheduler, 0)
    scheduler.assign(0)
    scheduler.answered("a", Reply(0, answer("zero", size)))
    assert scheduler.window() == window


def test_a_late_request_gets_one_more_attempt_and_the_first_answer_wins():
    scheduler = with_workers("a", "b", "c")
    task = submit(scheduler, "request")
    assert scheduler.assign(0) == [("a", 0, "request", False)]
    assert scheduler.assign(1) == []
    assert scheduler.assign(100) == [("b", 0, "request", False)]
    assert scheduler.assign(1000) == []
    scheduler.answered("b", Reply(0, answer("first")))
    scheduler.answered("a", Reply(0, answer("second")))
    assert task.outcome.value == "first"


def test_a_worker_that_hangs_gives_up_its_keys_until_it_answers():
    scheduler = Scheduler(10**9)
    scheduler.joined("a", 1), scheduler.joined("b", 2)

    def worker_for_the_key(now):
        scheduler.submit(Task("request"), key=7)
        return scheduler.assign(now)[0].worker

    hung = worker_for_the_key(0)
    ((other, *_),) = scheduler.assign(100)
    scheduler.answered(other, Reply(0, answer("first")))
    assert worker_for_the_key(100) == other
    scheduler.answered(hung, Reply(0, answer("second")))
    assert worker_for_the_key(100) == hung


def test_answers_from_before_a_clear_are_dropped():
    scheduler = with_workers("a")
    old = submit(scheduler, "old")
    scheduler.assign(0)
    scheduler.clear()
    new = submit(scheduler, "new")
    scheduler.answered("a", Reply(0, answer("old answer")))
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
                scheduler.answered(worker, Reply(ticket, answer("block")))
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


def test_a_home_waits_for_a_worker_of_its_own_and_stays_until_that_is_lost():
    def sent(now, expected):
        return [(order.worker, order.request) for order in scheduler.assign(now, expected)]

    scheduler = with_workers("a")
    for request, home in [("first", 0), ("other", 1), ("second", 0)]:
        scheduler.submit(Task(request, home=home))
    assert sent(0, 3) == [("a", "first"), ("a", "second")]
    scheduler.joined("b")
    scheduler.joined("idle")
    assert sent(1, 3) == [("b", "other")]
    scheduler.set_silent("a", True)
    assert sent(1000, 3) == []
    scheduler.lost("a")
    assert sent(1001, 3) == [("idle", "first"), ("idle", "second")]
    scheduler.lost("b")
    assert sent(1002, 3) == []
    assert sent(1100, 3) == [("idle", "other")]
