"""Trainers, workers and dispatchers that run short of memory, descriptors, threads or disk."""

import contextlib
import itertools
import os
import re
import resource
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
from services import said
from support import ids, numbers, run, wait_until


def cap_memory(room):
    cap = psutil.Process().memory_info().vms + room
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def test_a_process_that_leaks_up_to_its_cap_is_replaced_and_no_sample_is(caplog):
    leaked = []

    def leak(sample):
        cap_memory(room=5 << 28)
        leaked.append(np.empty(1 << 29, np.uint8))
        return sample

    batches = run(numbers(4).map(leak).batch(1), workers=1, on_error="replace")
    assert ids(batches) == [[0], [1], [2], [3]]
    assert "ran out of memory. Its work goes to another" in caplog.text


def test_a_sample_that_never_fits_is_an_error_whatever_on_error_says(service):
    def greedy(sample):
        cap_memory(room=1 << 30)
        np.empty(2 << 30 if sample["id"] == 1 else 0, np.uint8)
        return sample

    with fl.Loader(numbers(2).map(greedy).batch(1), service=service, on_error="mask") as loader:
        batches = []
        with pytest.raises(fl.FeedlineError, match=r"(?s)sample 1.*Unable to allocate.*memory"):
            batches.extend(loader)
    assert ids(batches) == [[0]]


def test_the_kernel_is_asked_to_kill_a_worker_before_the_trainer():
    data = numbers(1).map(lambda _: Path("/proc/self/oom_score_adj").read_text())
    assert run(data, workers=1) == ["1000\n"]


def test_a_trainer_with_few_descriptors_gets_the_fix_and_leaks_none(start):
    script = """
import resource, feedline as fl
list(fl.Loader(fl.source([1]), workers=0))
for limit in range(4, 20):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 100))
    try:
        with fl.Loader(fl.source([1]), workers=2) as loader:
            print(list(loader))
            break
    except fl.FeedlineError as error:
        print(error)
"""
    *refusals, last = start("-c", script).communicate()[0].splitlines()
    assert refusals and all("Raise `ulimit -n`" in line for line in refusals), refusals
    assert last == "[1]"


def test_a_services_trainer_with_few_descriptors_says_so_and_goes_on(service, start):
    script = f"""
import sys, feedline as fl
list(fl.Loader(fl.source([1]), service={service!r}))
print("ready", flush=True), input()
print(list(fl.Loader(fl.source([1]), service={service!r})))
"""
    trainer = start("-c", script, stdin=subprocess.PIPE)
    said(trainer, "ready")
    wait_until(lambda: psutil.Process(trainer.pid).num_fds() == 3)
    with descriptors_left(2, trainer):  # For the pipeline, and the dispatcher.
        trainer.stdin.write("\n"), trainer.stdin.flush()
        said(trainer, "Cannot connect to all the workers: Too many open files. Raise `ulimit -n`")
    assert trainer.communicate()[0].endswith("[1]\n")


@contextlib.contextmanager
def descriptors_left(count, process):
    server = psutil.Process(process.pid)
    used = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
    free = (number for number in itertools.count() if number not in used)
    old = server.rlimit(resource.RLIMIT_NOFILE)
    server.rlimit(resource.RLIMIT_NOFILE, (next(itertools.islice(free, count, None)), old[1]))
    yield server
    server.rlimit(resource.RLIMIT_NOFILE, old)


def test_servers_without_descriptors_say_so_and_neither_spin_nor_end(launch, monkeypatch):
    monkeypatch.setattr("feedline.service.remote._RETRY_SECONDS", 0.1)
    dispatcher = launch("dispatcher", "--port=0", "--metrics-port=0")
    port = int(said(dispatcher, r"listening on .*:(\d+)")[1])
    metrics_port = int(said(dispatcher, r":(\d+)/metrics")[1])
    with descriptors_left(0, dispatcher) as server, contextlib.ExitStack() as stack:
        for each in (port, port, metrics_port):  # A waiting `accept` has a descriptor in hand.
            stack.enter_context(socket.create_connection(("127.0.0.1", each)))
        said(dispatcher, "Too many open files. Raise `ulimit -n`")
        before = sum(server.cpu_times()[:2])
        time.sleep(0.5)
        assert sum(server.cpu_times()[:2]) - before < 0.1
    with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/healthz") as page:
        assert page.read() == b"ok\n"

    worker = launch("worker", address := f"127.0.0.1:{port}", "--processes=1")
    said(worker, "joined")
    with fl.Loader(numbers(2), service=address) as loader:
        with descriptors_left(2, worker):
            (trainer := threading.Thread(target=len, args=[loader])).start()
            said(worker, "Cannot start a worker process: Too many open files")
        trainer.join()
        assert ids(loader) == [0, 1]


def test_a_trainer_is_told_why_a_worker_cannot_start_a_process(service, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr("feedline.workers.process.spawn._ask", refuse)
    monkeypatch.setattr("feedline.service.remote._RETRY_SECONDS", 0.1)
    monkeypatch.setattr("feedline.workers.pool.waiting._OUTAGE_NOTICE_SECONDS", 0)
    message = "Cannot start a worker process: Resource temporarily unavailable. Raise `ulimit -u`"
    with pytest.raises(fl.FeedlineError, match=message):
        run(numbers(2), workers=1)
    with fl.Loader(numbers(2), service=service) as loader:
        (trainer := threading.Thread(target=len, args=[loader])).start()
        wait_until(lambda: f"has no process to give. {message}" in caplog.text)
        monkeypatch.undo()
        trainer.join()
        assert ids(loader) == [0, 1]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_whichever_thread_cannot_start_there_are_batches_or_the_fix(monkeypatch):
    real_start, starts, outcomes = threading.Thread.start, None, []

    def start_but_one(thread):
        if next(starts) == failing:
            raise RuntimeError("can't start new thread")
        real_start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_but_one)
    monkeypatch.setattr("feedline.service.remote._RETRY_SECONDS", 0)
    monkeypatch.setattr("feedline.service.worker._RETRY_SECONDS", 0)
    for failing in itertools.count():
        starts = itertools.count()
        try:
            with fl.Service(workers=1) as service:
                outcomes.append(ids(run(numbers(2), service=service.address)))
        except fl.FeedlineError as error:
            outcomes.append(str(error).partition("`")[0])
        if next(starts) <= failing:
            break
    assert set(map(str, outcomes)) == {"[0, 1]", "Cannot start a thread. Raise "}


@pytest.mark.parametrize("mount_options", ["ro", "size=4k"])
def test_workers_need_no_disk_and_a_service_only_a_token(mount_options, program, start, tmp_path):
    unshare, mount = program("unshare"), program("mount")
    if subprocess.run([unshare, "--mount", "true"], capture_output=True).returncode:
        pytest.skip("Making mount namespaces is not allowed")
    fill = f'{mount} -t tmpfs -o {mount_options} none "$HOME" && (yes > "$HOME/full") 2> /dev/null'
    script = """
import os, tempfile, numpy as np, feedline as fl
tempfile.tempdir = os.environ["HOME"]
data = fl.source([7]).map(lambda n: np.full(100_000, n))
print(next(iter(fl.Loader(data, workers=1)))[-1])
try:
    fl.Service(workers=1)
except fl.FeedlineError as error:
    print(error)
os.environ["FEEDLINE_TOKEN"] = "a token"
print(next(iter(fl.Loader(data, service=fl.Service(workers=1).address)))[-1])
"""
    folders = dict.fromkeys(["HOME", "TMPDIR", "XDG_CONFIG_HOME", "FEEDLINE_CACHE"], str(tmp_path))
    prefix = [unshare, "--mount", "sh", "-c", f'{fill}; exec "$@"', "sh"]
    trainer = start("-c", script, env={**folders, "FEEDLINE_TOKEN": ""}, prefix=prefix)
    cause = "Read-only file system" if mount_options == "ro" else "No space left on device"
    expected = rf"7\nCannot keep a token in {tmp_path}\S+: {cause}. Set FEEDLINE_TOKEN.*\n7\n"
    assert re.fullmatch(expected, output := trainer.communicate()[0]), output


def test_workers_keep_the_entry_by_which_setuptools_finds_an_editable_namespace(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, entry := "__editable__.a-1.finder.__path_hook__"])
    assert run(numbers(1).map(lambda _: sys.path[-1]), workers=1) == [entry]


def test_workers_start_from_a_deleted_folder_with_the_trainers_search_path(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    monkeypatch.setattr(sys, "path", ["", *sys.path, odd := f"{tmp_path}/12:30"])
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would reach any Python that they start.
    data = numbers(1).map(lambda _: (sys.path[-1], os.environ.get("PYTHONPATH")))
    assert run(data, workers=1) == [(odd, None)]
