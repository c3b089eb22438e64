"""Samples that end or hang a worker's process."""

import ctypes
import os
import signal
import sys
import threading
import time

import pytest

import feedline as fl
from feedline.core import linux
from support import ids, number_files, number_stream, numbers, run


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when memory runs out.


def doing(harm, *victims):
    return lambda sample: harm() if sample["id"] in victims else sample


def raising():
    raise ValueError


def exit_beside_a_thread():
    threading.Thread(target=time.sleep, args=[600]).start()  # Python would wait for it.
    sys.exit(3)


@pytest.mark.parametrize(
    ("harm", "ending"), [(segfault, "signal 11"), (exit_beside_a_thread, "status 3")]
)
def test_a_sample_that_crashes_workers_is_named_at_its_step(harm, ending):
    with fl.Loader(numbers(80).map(doing(harm, 5)).batch(2), workers=2) as loader:
        batches = []
        with pytest.raises(fl.FeedlineError, match=f"In sample 5: each fresh process.*{ending}"):
            batches.extend(loader)
    assert ids(batches) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("kind", ["indexed", "stream", "filter"])
def test_on_error_treats_it_as_any_bad_sample(kind, service, tmp_path, caplog):
    def build(harm):
        if kind == "filter":
            return numbers(8).filter(doing(harm, 5)).batch(8)
        data = numbers(800) if kind == "indexed" else number_stream(number_files(tmp_path, [800]))
        return data.map(doing(harm, 5, 7)).batch(8)

    def first_batch(harm, **options):
        with fl.Loader(build(harm), on_error="mask", **options) as loader:
            return next(iter(loader))

    batch = first_batch(segfault, service=service)
    assert "sample 5" in caplog.text and "signal 11" in caplog.text
    expected = first_batch(raising, workers=0)
    assert batch["id"].tolist() == expected["id"].tolist()
    assert batch["__valid__"].tolist() == expected["__valid__"].tolist()


def test_a_crash_that_no_one_sample_causes_is_an_error_whatever_on_error_says():
    data = numbers(4).batch(2, collate=lambda _: segfault())
    with pytest.raises(fl.FeedlineError, match=r"batch 0 \(samples 0, 1\).*11.*No one sample"):
        run(data, workers=1, on_error="replace")


def test_sample_timeout_ends_a_call_that_hangs_though_it_holds_the_gil():
    data = numbers(40).map(doing(lambda: ctypes.PyDLL(None).sleep(600), 2)).batch(4)
    with pytest.raises(fl.FeedlineError, match=r"In sample 2: .*ran past sample_timeout"):
        run(data, workers=1, sample_timeout=0.3)


def test_signals_that_a_trainer_ignores_or_blocks_work_in_its_workers(start):
    script = """
import signal, subprocess, feedline as fl
signal.signal(signal.SIGCHLD, signal.SIG_IGN), signal.signal(signal.SIGALRM, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])

def look(_):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    is_deadly = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    return subprocess.call("false"), is_deadly, len(blocked)

print(*fl.Loader(fl.source([0]).map(look), workers=1))
"""
    assert start("-c", script).communicate()[0] == "(1, True, 0)\n"


def test_sample_timeout_counts_each_call_and_not_the_batch():
    data = numbers(15).map(lambda sample: time.sleep(0.1) or sample).batch(15)
    assert ids(run(data, workers=1, sample_timeout=1)) == [list(range(15))]


def test_a_few_kills_in_one_sample_change_nothing(tmp_path, caplog):
    def kill_six_times():  # Two workers, and then four spare processes.
        if len(list(tmp_path.iterdir())) < 6:
            (tmp_path / str(os.getpid())).touch()
            kill()
        return {"id": 2}

    batches = run(numbers(4).map(doing(kill_six_times, 2)).batch(4), workers=1, on_error="replace")
    assert len(list(tmp_path.iterdir())) == 6
    assert ids(batches) == [[0, 1, 2, 3]]
    assert "signal 9" in caplog.text and "Replaced" not in caplog.text


@pytest.mark.parametrize("by_the_kernel", [False, True])
def test_memory_is_blamed_only_for_the_kernels_kills(by_the_kernel, tmp_path, monkeypatch, caplog):
    mark = tmp_path / "killed"
    assert linux.kills_for_memory() >= 0
    monkeypatch.setattr(linux, "kills_for_memory", lambda: int(by_the_kernel and mark.exists()))
    run(numbers(1).map(lambda s: s if mark.exists() else mark.touch() or kill()), workers=1)
    assert "signal 9" in caplog.text and ("memory ran out" in caplog.text) == by_the_kernel


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_kills_that_never_stop_are_laid_to_memory_and_replace_nothing(kind, service, tmp_path):
    data = numbers(8) if kind == "indexed" else number_stream(number_files(tmp_path, [8]))
    place = {"workers": 1} if kind == "indexed" else {"service": service}
    with fl.Loader(data.map(doing(kill, 5)).batch(4), on_error="replace", **place) as loader:
        batches = []
        with pytest.raises(fl.FeedlineError, match=r"In sample 5.*signal 9.*If memory ran out"):
            batches.extend(loader)
    assert ids(batches) == [[0, 1, 2, 3]]
