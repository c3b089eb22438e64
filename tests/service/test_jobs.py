"""Several jobs on one service: sharing, modes, limits and draining."""

import itertools
import os
import random
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.core import limits
from feedline.pipeline.request import Chunk
from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import Address
from feedline.service.worker import Worker
from feedline.workers import sharing
from feedline.workers.wire.codec import encode
from formats.wire import framed
from services import PATIENCE
from support import (
    counter,
    frozen,
    ids,
    number_files,
    number_stream,
    numbers,
    run,
    wait_until,
    worker_processes,
)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    for name in PATIENCE:
        monkeypatch.setattr(name, 300)


def with_draw(sample):
    return {**sample, "draw": random.random()}


@pytest.mark.parametrize("kind", ["indexed", "filtered", "stream"])
def test_four_jobs_that_share_pay_once_for_a_sample(kind, service, tmp_path):
    def noting(sample):
        with open(tmp_path / "notes", "a") as notes:  # A draw tells a sample's passes apart.
            notes.write(f"{random.random()}\n")
        return sample["id"] % 5 if kind == "filtered" else sample

    data = number_stream(number_files(tmp_path, [90] * 5)) if kind == "stream" else numbers(450)
    data = (
        (data.filter(noting) if kind == "filtered" else data.map(noting)).shuffle().map(with_draw)
    )
    jobs = [data.batch(7), data.batch(64, remainder="pad"), data, data.batch(10).map(with_draw)]
    loaders = [fl.Loader(job, service=service, share="sweep") for job in jobs]
    found = [[] for _ in jobs]
    threads = [
        threading.Thread(target=f.extend, args=[x]) for f, x in zip(found, loaders, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(worker_processes()) == 2
    for loader in loaders:
        loader.close()
    calls = (tmp_path / "notes").read_text().split()
    assert 450 <= len(set(calls)) <= len(calls) <= 1.1 * len(set(calls))
    assert frozen(found) == frozen([run(job) for job in jobs])


SWEEP = f"""
import sys, numpy as np, feedline as fl, feedline.workers.pool.pool, settings
{" = ".join(PATIENCE)} = 300
settings.RATE, settings.SHIFT, size = float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])

class Step:
    names = {{"a", "b", "c"}}
    def __call__(self, n):
        with open(settings.NOTES, "a") as notes:
            notes.write("x")
        return n + settings.SHIFT

data = fl.source(range(640)).shuffle().map(Step()).repeat().batch(size)
batches = iter(fl.Loader(data, service=sys.argv[1], share="sweep"))
print(np.concatenate([next(batches) for _ in range(3200 // size)]).sum(), flush=True)
sys.stdin.read()
"""


def test_separate_programs_share_unless_their_pipelines_differ(service, start, tmp_path):
    (tmp_path / "settings.py").write_text(f"NOTES = {str(tmp_path / 'notes')!r}")
    (tmp_path / "train.py").write_text(SWEEP)

    def job(*arguments):
        return start(tmp_path / "train.py", service, *arguments, stdin=subprocess.PIPE)

    jobs = [job(0.1 * n, 0, size) for n, size in enumerate((10, 32))]
    assert [int(process.stdout.readline()) for process in jobs] == [5 * sum(range(640))] * 2
    assert 3200 <= (tmp_path / "notes").stat().st_size <= 1.1 * 3200
    other = job(0.1, 1, 8)
    assert "share nothing" in other.stdout.readline()
    assert int(other.stdout.readline()) == 5 * sum(range(1, 641))
    for process in (*jobs, other):
        process.stdin.close()


def test_workers_take_the_trainers_limits_and_jobs_with_others_share_nothing(monkeypatch, caplog):
    data = numbers(1).map(lambda _: limits.PIXELS.value)
    monkeypatch.setenv("FEEDLINE_MAX_PIXELS", "5")
    with fl.Service(workers=1) as service:
        monkeypatch.setenv("FEEDLINE_MAX_PIXELS", "7")
        with fl.Loader(data, service=service.address, share="s") as first:
            assert list(first) == [7]
            monkeypatch.delenv("FEEDLINE_MAX_PIXELS")
            assert run(data, service=service.address, share="s") == [limits.PIXELS.default]
    assert "share nothing" in caplog.text


def test_sharing_ranks_bad_samples_and_a_kill_change_nothing(service):
    def check(sample):
        if sample["id"] % 50 == 3:
            raise ValueError("spoilt")
        return with_draw(sample)

    data = numbers(300).shuffle().map(check).batch(global_size=12)
    for rank in (0, 1):
        options = {"rank": rank, "world_size": 2, "on_error": "mask"}
        with fl.Loader(data, service=service, share="s", **options) as loader:
            batches = []
            for step, batch in enumerate(loader):
                batches.append(batch)
                if step == 5:
                    worker_processes()[0].kill()
        assert frozen(batches) == frozen(run(data, **options))
    with pytest.raises(fl.FeedlineError, match=r"In sample \d*3: .*spoilt"):
        run(data, service=service, share="s")
    assert len(run(numbers(300).map(check).batch(3).take(1), service=service, share="s")) == 1


def test_a_sharing_trainer_that_freezes_holds_up_no_other(service, start_warm):
    script = f"""
import sys, numpy as np, feedline as fl
data = fl.source(range(10**6)).map(lambda n: np.full(100_000, n)).batch(16)
batches = iter(fl.Loader(data, service={service!r}, share="s"))
for step in range(int(sys.argv[1])):
    assert next(batches)[0, 0] == 16 * step
    print(step, flush=True)
"""

    stuck = start_warm(script, 10**4)
    stuck.stdout.readline(), stuck.stdout.readline()
    psutil.Process(stuck.pid).suspend()
    assert start_warm(script, 30).communicate()[0].split()[-1] == "29"


def test_a_sharing_job_tries_a_failed_sample_again(service, tmp_path):
    data = numbers(4).map(lambda sample: (tmp_path / "needed").read_text() and sample).batch(4)
    with fl.Loader(data, service=service, share="s") as other:
        assert len(other) == 1  # It keeps the shared processes alive.
        with pytest.raises(fl.FeedlineError, match="FileNotFoundError"):
            run(data, service=service, share="s")
        (tmp_path / "needed").write_text("now there")
        assert ids(run(data, service=service, share="s")) == [[0, 1, 2, 3]]


def test_kept_answers_are_bounded_and_the_oldest_go_first(monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_KEPT_BYTES", 350_000)
    answers, reads = sharing.Answers(), [Chunk((), seed, b"", b"", False) for seed in range(5)]
    for read in reads:
        answers.keep(read, encode(np.zeros(100_000, np.uint8)))
    assert [answers.find(read) is not None for read in reads] == [False] * 2 + [True] * 3


def test_parallel_epochs_is_a_pass_for_each_worker(anywhere):
    data = numbers(10).shuffle().map(with_draw).batch(4)
    passes = 1 if anywhere == {"workers": 0} else 2
    with fl.Loader(data, mode="parallel_epochs", **anywhere) as loader:
        assert (loader.passes, len(loader)) == (passes, 3 * passes)
        batches = [*loader, *loader]
    assert frozen(batches) == frozen(run(data.repeat(passes), epochs=2))


def test_a_state_keeps_its_passes():
    data = numbers(10).shuffle().batch(4)
    with fl.Loader(data, mode="parallel_epochs", passes=3, workers=0) as loader:
        batches = iter(loader)
        _, state = list(itertools.islice(batches, 4)), loader.state_dict()
        expected = ids(batches)
    with fl.Loader(data, mode="parallel_epochs", workers=0) as loader:
        assert len(loader) == 3
        loader.load_state_dict(state)
        assert (loader.passes, ids(loader)) == (3, expected)
    for options in ({}, {"mode": "parallel_epochs", "passes": 2}):
        with pytest.raises(fl.FeedlineError, match=r"repeat\(3\)"):
            fl.Loader(data, workers=0, **options).load_state_dict(state)


def test_a_workers_warning_reaches_the_trainers_log(tmp_path, anywhere, caplog):
    (tmp_path / "a.tfrecord").write_bytes(framed(b"record"))
    (tmp_path / "a.idx").write_text("0 99")
    run(fl.tfrecord(tmp_path / "a.tfrecord", parse=False), **anywhere)
    assert "a.idx does not fit" in caplog.text


@pytest.fixture
def hosts():
    """A dispatcher's address, and a function that starts a worker for it."""
    dispatcher, started = Dispatcher(Address("127.0.0.1", 0)), []

    def start_worker(**options):
        worker = Worker(dispatcher.address, 1, **options)
        started.append((worker, thread := threading.Thread(target=worker.run, args=[10])))
        thread.start()
        wait_until(lambda: worker.is_registered)
        return worker, thread

    yield str(dispatcher.address), start_worker
    for worker, thread in started:
        worker.stop()
        thread.join()
    dispatcher.close()


def test_a_draining_worker_finishes_its_requests_and_leaves(hosts, tmp_path, caplog):
    address, start_worker = hosts
    (leaver, thread), _ = start_worker(), start_worker()
    noting, noted = counter(tmp_path / "notes")
    data = numbers(10**6).map(noting).map(lambda s: time.sleep(0.05) or {**s, "by": os.getpid()})
    with fl.Loader(data.batch(2), service=address) as loader:
        batches, seen = iter(loader), []
        while len({batch["by"][0] for batch in seen}) < 2:
            seen.append(next(batches))
        leaver.drain()
        while thread.is_alive():
            seen.append(next(batches))
        seen += itertools.islice(batches, 8)
    count = 2 * len(seen)
    assert np.ravel(ids(seen)).tolist() == noted()[:count] == list(range(count))
    assert "goes to another" not in caplog.text


def test_a_full_worker_makes_a_job_wait_its_turn(hosts):
    address, start_worker = hosts
    worker, _ = start_worker(max_jobs=1)
    with fl.Loader(numbers(3), service=address) as first:
        assert ids(first) == [0, 1, 2]
        with pytest.raises(fl.FeedlineError, match=r"limit of 1 processes.*--max-jobs"):
            run(numbers(2), service=address, service_timeout=1)
    wait_until(lambda: not worker.process_ids)
    assert ids(run(numbers(2), service=address)) == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": "s"}, "needs service="),
        ({"share": 3, "service": "localhost:1"}, "share=3"),
        ({"mode": "off"}, "'distributed_epoch' or 'parallel_epochs'"),
        ({"passes": 2}, "needs mode='parallel_epochs'"),
        ({"mode": "parallel_epochs", "rank": 0, "world_size": 2}, "needs passes="),
        ({"sample_timeout": 0}, "sample_timeout=0"),
    ],
)
def test_mistakes_are_refused_with_the_fix(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(numbers(4), **options)
