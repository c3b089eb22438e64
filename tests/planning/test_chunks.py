"""Small batches travel several to a message, and a fault in one of them changes no other."""

import itertools
import os
import signal
import time

import numpy as np
import pytest

import feedline as fl
from support import frozen, number_files, number_stream, numbers, run

STEPS, FAULTY = 400, 300


def at_faulty_step(action):
    def stage(batch):
        return (action() if batch["id"][0] == FAULTY else None) or batch

    return numbers(STEPS).batch(1).map(stage, seed_globals=False)


def steps_of(batches):
    return [int(batch["id"][0]) for batch in batches]


def test_small_batches_are_read_far_ahead_and_large_ones_are_not():
    def queued(width):
        data = fl.arrays({"x": np.zeros((4, width), np.uint8)}).repeat().batch(1)
        with fl.Loader(data, workers=1) as loader:
            batches = iter(loader)
            return max(
                sum(loader.stats()["queues"].values()) for _ in itertools.islice(batches, 200)
            )

    assert queued(10) > 10 > queued(3 << 20)


def test_batches_of_changing_sizes_are_the_same_bytes_anywhere(anywhere):
    def grown(batch):
        step = int(batch["id"][0])
        size = 3_000_000 if 200 <= step < 210 else [10, 30_000, 70_000][step // 50 % 3]
        return {"array": np.full(size, step % 256, np.uint8), "text": [b"%d" % step * 300] * 8}

    data = numbers(STEPS).batch(1).map(grown, seed_globals=False)
    assert frozen(run(data, **anywhere)) == frozen(run(data, workers=0))


@pytest.mark.parametrize(
    ("harm", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), signal.SIGSEGV), "11")],
)
def test_an_error_or_a_crash_comes_at_its_own_step(harm, message):
    with fl.Loader(at_faulty_step(harm), workers=1) as loader:
        batches = []
        with pytest.raises(fl.FeedlineError, match=f"batch {FAULTY}.*{message}"):
            batches.extend(loader)
    assert steps_of(batches) == list(range(FAULTY))


def test_a_call_that_hangs_keeps_back_no_earlier_batch(tmp_path):
    def hang():
        while not (tmp_path / "go on").exists():
            pass

    with fl.Loader(at_faulty_step(hang), workers=1) as loader:
        batches = iter(loader)
        assert steps_of(next(batches) for _ in range(FAULTY)) == list(range(FAULTY))
        (tmp_path / "go on").touch()
        assert steps_of(batches) == list(range(FAULTY, STEPS))


def test_an_unordered_loader_goes_past_a_call_that_hangs():
    with fl.Loader(at_faulty_step(signal.pause), workers=2, ordered=False) as loader:
        steps = steps_of(itertools.islice(loader, STEPS - 2))  # One more waits behind it.
    assert len(set(steps) - {FAULTY}) == STEPS - 2


def test_the_rest_of_a_chunk_is_not_downloaded_twice(proxied, tmp_path):
    stalls = range(30, 150, 30)

    def stall(batch):
        time.sleep(0.1 * (batch["tokens"][0, 0] in stalls))  # Its worker hands back the rest.
        return batch

    np.arange(2000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    url, proxy = proxied("http", tmp_path / "a.bin")
    data = fl.byte_windows(url, 1, "uint16", stride=1).batch(1).map(stall, seed_globals=False)
    with fl.Loader(data, workers=1) as loader:
        assert [b["tokens"].item() for b in itertools.islice(loader, 150)] == list(range(150))
    ranges = [request.headers["range"] for request in proxy.requests if "range" in request.headers]
    assert len(ranges) >= 150 and len(ranges) - len(set(ranges)) <= 4 * len(stalls)


def test_the_queue_stays_bounded_when_batches_suddenly_grow():
    def grown(batch):
        return np.zeros(10 if batch["id"][0] < FAULTY else 9 << 20, np.uint8)

    most = 0
    with fl.Loader(numbers(STEPS).batch(1).map(grown, seed_globals=False), workers=1) as loader:
        for _ in itertools.islice(loader, FAULTY + 20):
            live = loader._runner.tally._live_tasks
            most = max(most, sum(getattr(task.outcome, "size", 0) for task in live()))
    assert 0 < most < 12 * (10 << 20)


def test_a_streams_collate_and_later_stages_run_on_workers(tmp_path, anywhere):
    def where(samples):
        return {"id": [sample["id"] for sample in samples], "collated": os.getpid()}

    def fail_late(batch):
        return {**batch, "mapped": os.getpid(), "x": 1 // (batch["id"][0] - 40)}

    data = number_stream(number_files(tmp_path, [60])).batch(4, collate=where).map(fail_late)
    batches = []
    with fl.Loader(data, **anywhere) as loader:
        with pytest.raises(fl.FeedlineError, match=r"batch 10.*ZeroDivisionError"):
            batches.extend(loader)
        assert loader.state_dict()["samples"] == 40
    assert steps_of(batches) == list(range(0, 40, 4))
    processes = {int(batch[name]) for batch in batches for name in ("collated", "mapped")}
    assert (os.getpid() in processes) == (anywhere == {"workers": 0})
