"""Workers are forked from one process, and must be as fresh interpreters would be."""

import importlib
import os
import random
import resource
import signal
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cloudpickle
import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.code import packages
from feedline.service import hosting
from support import ids, is_alive, numbers, run, wait_until, worker_processes

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def on_a_worker(function):
    return run(fl.source([0]).map(lambda _: function()), workers=1)[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package that counts as large. It notes each process that imports it."""

    def installed(code=""):
        (folder := tmp_path / "site-packages").mkdir()
        (folder / "large.py").write_text(
            f"import os, random\nwith open({str(tmp_path / 'log')!r}, 'a') as log:\n"
            "    print(os.getpid(), file=log)\n"
            f"own = random.Random()\ndef same(sample): return sample\n"
            f"if os.getpid() != {os.getpid()}:\n    {code or 'pass'}\n"
        )
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(packages, "_SHARED", ("large",))
        return __import__("large"), lambda: [*map(int, (tmp_path / "log").read_text().split())][1:]

    yield installed
    del sys.modules["large"]


def test_one_import_begins_with_the_loader_and_serves_every_worker_and_spare(install, tmp_path):
    large, importers = install()

    def crash(sample):
        return os.abort() if sample["id"] == 3 else large.same(sample)

    with fl.Loader(numbers(8).map(large.same).batch(1), workers=3) as loader:
        (forker,) = wait_until(importers)
        assert not worker_processes()
        assert len(list(loader)) == 8
        assert {worker.ppid() for worker in worker_processes()} == {forker}
    assert [3] not in ids(run(numbers(8).map(crash).batch(1), workers=1, on_error="replace"))
    assert importers() == [forker]
    assert not on_a_worker(lambda: "large" in sys.modules)


def test_a_services_processes_share_one_import_that_holds_up_no_other_job(install, tmp_path):
    gate = tmp_path / "gate"
    large, importers = install(
        f"while not os.path.exists({str(gate)!r}): __import__('time').sleep(0.01)"
    )
    data = fl.source([0, 1]).map(lambda _: large.same(os.getppid()))
    with fl.Service(workers=2) as service, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(run, data, service=service.address)
        (forker,) = wait_until(importers)
        plain = fl.source([0]).map(lambda _: "large" in sys.modules)
        assert run(plain, service=service.address) == [False]
        gate.touch()
        assert waiting.result() == run(data, service=service.address) == [forker] * 2
        assert importers() == [forker]


def test_a_service_ends_an_idle_import_and_makes_it_again(install, monkeypatch):
    monkeypatch.setattr(hosting, "_IDLE_SECONDS", 0.3)
    large, _ = install()
    data = fl.source([0]).map(lambda _: large.same(os.getppid()))
    with fl.Service(workers=1) as service:
        with fl.Loader(data, service=service.address) as loader:
            forker = psutil.Process(*loader)
            time.sleep(0.4)  # It stays while it has a process.
            assert list(loader) == [forker.pid]
        wait_until(lambda: not is_alive(forker))
        assert run(data, service=service.address) != [forker.pid]


def test_a_services_processes_import_for_themselves_what_cannot_be_shared(install):
    large, importers = install("file = open(__file__)")
    with fl.Service(workers=1) as service:
        data = fl.source([0]).map(lambda _: large.same(os.getpid()))
        assert run(data, service=service.address) == importers()[1:]


def test_a_variable_that_a_module_sets_before_its_imports_holds_on_a_service(
    install, tmp_path, monkeypatch
):
    _, importers = install("HOME = os.environ.get('LARGE_HOME')")
    (tmp_path / "site-packages" / "helper.py").write_text(
        "import os\ndef choose(**settings): os.environ.update(settings)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AS_IT_IS", "1")
    monkeypatch.setenv("QT_QPA_FONTDIR", "old")

    def seen(before, after="", **options):
        """The package's setting, and whether the process made its own import."""
        (tmp_path / "homely.py").write_text(
            f"import os, helper\n{before}\nimport large\n{after}\n"
            "def home(_): return large.HOME, os.getpid()\n"
        )
        importlib.invalidate_caches()
        with mock.patch.dict(os.environ):  # As on another host, the service lacks the variable.
            data = fl.source([0]).map(importlib.import_module("homely").home)
        try:
            ((home, pid),) = run(data, service=service.address, **options)
        finally:
            del sys.modules["homely"], sys.modules["helper"]
        return home, pid in importers()

    with fl.Service(workers=1) as service:
        assert seen("helper.choose(LARGE_HOME='ours')") == ("ours", True)
        assert seen("helper.choose(LARGE_HOME='shared')", share="s") == ("shared", True)
        undone = "del os.environ['LARGE_HOME']"
        assert seen("os.environ['LARGE_HOME'] = 'brief'", undone) == ("brief", True)
        assert seen("helper.choose(AS_IT_IS='1', QT_QPA_FONTDIR='new')") == (None, False)


def test_a_forker_outlasts_a_passing_change_of_the_environment(monkeypatch):
    first = on_a_worker(os.getppid)
    with monkeypatch.context() as patch:
        patch.setenv("LATER", "1")
        assert on_a_worker(os.getppid) != first
    assert on_a_worker(os.getppid) == first


def test_workers_share_no_generator(install, tmp_path):
    large, importers = install()

    def draw():
        with open(tmp_path / "draws", "a") as file:
            print(random.random(), np.random.rand(), large.own.random(), file=file)

    for _ in range(2):
        run(numbers(1), workers=1, worker_init=draw)
    assert len(importers()) == 1
    assert len(set((tmp_path / "draws").read_text().split())) == 6


@pytest.mark.parametrize(
    "code",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[600]).start()",
        "file = open(__file__)",
        "import support",  # One of the user's modules, which only the trainer may supply.
    ],
)
def test_no_worker_is_forked_after_an_import_that_leaves_what_cannot_be_shared(install, code):
    large, importers = install(code)
    workers = [on_a_worker(lambda: large.same(os.getpid())) for _ in range(2)]
    assert importers()[1:] == workers


def test_closing_a_loader_does_not_wait_for_its_imports(install):
    large, importers = install("import time; time.sleep(600)")
    loader = fl.Loader(numbers(1).map(large.same), workers=2)
    pool = loader._runner.workers((0, 1))
    forker = psutil.Process(wait_until(importers)[0])
    loader.close()
    assert not any(thread.is_alive() for thread in pool._awaited)
    forker.kill()


def test_an_import_ends_with_its_trainer(install, start, tmp_path):
    _, importers = install("import sys, time; time.sleep(600 * ('script' not in sys.argv))")
    script = f"""
import sys, time
sys.path.append({str(tmp_path / "site-packages")!r})
import feedline as fl, feedline.code.packages, large
feedline.code.packages._SHARED = ("large",)
fl.Loader(fl.source([0]).map(large.same), workers=1)
time.sleep(600)
"""
    trainer = start("-c", script, "script")
    forker = psutil.Process(wait_until(lambda: importers()[1:])[0])
    trainer.kill()
    wait_until(lambda: not is_alive(forker))


def test_a_later_loader_has_the_surroundings_of_its_own_time(tmp_path, monkeypatch, capfd):
    def surroundings():
        print("from a worker")
        with open("/proc/self/environ") as file:
            at_start = "LATER=1" in file.read()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return os.getppid(), os.getcwd(), os.environ.get("FEEDLINE_IO_RETRIES"), at_start, limit

    monkeypatch.setattr(sys, "path", [*filter(os.path.isabs, sys.path)])
    with capfd.disabled():
        forker = on_a_worker(os.getppid)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "3")
    assert on_a_worker(surroundings) == (forker, str(tmp_path), "3", False, soft)
    assert "from a worker\n" in capfd.readouterr().out
    monkeypatch.setenv("LATER", "1")
    assert on_a_worker(surroundings)[3]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    try:
        assert on_a_worker(surroundings)[4] == soft - 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_worker_holds_no_descriptor_of_another():
    with fl.Loader(numbers(2), workers=3) as loader:
        len(loader)
        wait_until(lambda: loader._runner._started.workers == 3)
        sockets = [
            {
                link
                for fd in os.scandir(f"/proc/{each.pid}/fd")
                if "socket" in (link := os.readlink(fd))
            }
            for each in worker_processes()
        ]
    # Its connection, and the way to the forker, which all have.
    assert [len(each) for each in sockets] == [2] * 3
    assert len(set.union(*sockets)) == 4


def test_a_run_outlives_its_forker(caplog):
    def slow(sample):
        time.sleep(0.002)
        return sample

    with fl.Loader(numbers(400).map(slow).batch(2), workers=2) as loader:
        batches = [next(rest := iter(loader))]
        workers = worker_processes()
        workers[0].parent().send_signal(signal.SIGKILL)
        assert ids([*batches, *rest]) == ids(run(numbers(400).batch(2)))
        assert not any(map(is_alive, workers))
    assert "was ended by signal 9" in caplog.text


def test_a_forker_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(fl.FeedlineError, match="starts workers exited with status 1 before"):
        run(numbers(1), workers=1)


def test_a_forked_trainer_has_its_own_forker_and_keeps_no_other_alive(start):
    script = """
import os, time, feedline as fl
def forker():
    with fl.Loader(fl.source([0]).map(lambda _: os.getppid()), workers=1) as loader:
        return next(iter(loader))
first = forker()
if os.fork() == 0:
    print(first, forker(), os.getpid(), flush=True)
time.sleep(600)
"""
    trainer = start("-W", "ignore", "-c", script)
    first, second, child = (psutil.Process(int(n)) for n in trainer.stdout.readline().split())
    try:
        assert (first.ppid(), second.ppid()) == (trainer.pid, child.pid)
        trainer.kill()
        wait_until(lambda: not is_alive(first))
    finally:
        child.kill()


def test_a_package_is_found_through_the_modules_that_import_it(install, monkeypatch):
    large, _ = install()
    monkeypatch.setitem(sys.modules, "wrapper", wrapper := types.ModuleType("wrapper"))
    exec("class Thing: pass", vars(wrapper))
    assert packages.large_imports([wrapper.Thing()]) == ()
    wrapper.same = large.same
    assert packages.large_imports([wrapper.Thing()]) == ("large",)
