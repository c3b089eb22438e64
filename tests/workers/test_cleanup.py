"""However a trainer ends, it leaves no process, socket file or shared memory."""

import contextlib
import gc
import os
import re
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from services import in_dev_shm
from support import capped, ids, is_alive, numbers, run, wait_until, worker_processes

TRAINER = """
import os, subprocess, sys, time
import numpy as np
import feedline as fl

is_interrupted, stuck = sys.argv[2] == "interrupt", sys.argv[3]

def prepare(i):
    if i >= 4:
        # A child of the worker's own, then a call that never gives up the GIL.
        if is_interrupted:
            subprocess.Popen(["sleep", "600"])
        open(f"{stuck}/{os.getpid()}", "w").close()
        sum(range(10**15))
    return np.zeros(100_000)

options = {"workers": 2} if sys.argv[1] == "local" else {"service": sys.argv[1]}
if sys.argv[1] == "own service":
    options = {"service": fl.Service(workers=2).address}
kept = list(fl.Loader(fl.source(range(100)).map(prepare).batch(1), **options))
"""


def held():
    """Each thing by name, since counts also fall as what earlier tests began comes to an end."""
    me, descriptors = psutil.Process(), []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.append((number, os.readlink(f"/proc/self/fd/{number}")))
    shared = [m.addr for m in me.memory_maps(grouped=False) if "memfd:feedline" in m.path]
    return {*descriptors, *shared, *threading.enumerate(), *me.children()}


def large_batches():
    return numbers(50).map(lambda sample: np.zeros(100_000)).batch(2)


@pytest.mark.parametrize("ending", ["interrupt", "kill -9"])
@pytest.mark.parametrize("place", ["local", "own service", "another's service"])
def test_nothing_outlives_a_trainer(place, ending, start, service, tmp_path, tmp_path_factory):
    where = service if place == "another's service" else place
    options = {"cwd": tmp_path, "env": {"TMPDIR": str(tmp_path)}, "start_new_session": True}
    trainer = start("-c", TRAINER, where, ending, stuck := tmp_path_factory.mktemp("w"), **options)
    wait_until(lambda: len(list(stuck.iterdir())) >= 2)
    # Not all of this process's children, since servers that other tests share are among them.
    family = [process := psutil.Process(trainer.pid), *process.children(recursive=True)]
    family += worker_processes()
    assert not any(map(in_dev_shm, family))
    if ending == "interrupt":
        os.killpg(trainer.pid, signal.SIGINT)  # As a terminal does.
    else:
        trainer.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    said = trainer.communicate()[0]
    # Ctrl-C may strike as a wait times out, and is then shown after that exception.
    errors = said.count("Traceback") - said.count("During handling of the above")
    assert errors == said.count("\nKeyboardInterrupt") == (ending == "interrupt"), said
    assert list(tmp_path.iterdir()) == []


def test_close_returns_every_process_thread_descriptor_and_mapping():
    run(numbers(1), workers=1)  # The forker and the table of first reads stay for later loaders.
    gc.collect()
    before = held()
    with fl.Service(workers=2) as service:
        for options in ({"workers": 2}, {"service": service.address}):
            with fl.Loader(large_batches(), **options) as loader:
                next(iter(loader))
                assert held() - before
            if "workers" in options:
                assert worker_processes() == []
    assert worker_processes() == []
    with contextlib.suppress(AssertionError):  # The next line says what is left.
        wait_until(lambda: held() <= before)
    assert not held() - before


def test_a_dropped_loader_ends_its_workers():
    loader = fl.Loader(large_batches(), workers=2)
    batch = next(iter(loader))
    wait_until(lambda: len(worker_processes()) == 2)
    del loader
    wait_until(lambda: not worker_processes())
    assert not batch.any()


def test_a_dropped_loaders_data_is_freed_before_python_ends():
    """A thread that is ended while it frees a tensor aborts the process."""
    output = capped(
        """
        import os, time, feedline as fl
        class Slow(list):
            def __del__(self, trainer=os.getpid()):
                if os.getpid() == trainer and self:
                    time.sleep(0.2)
                    print("freed", flush=True)
        list(fl.Loader(fl.source(Slow([1, 2])), workers=1))
        """
    )
    assert "freed" in output


def test_an_interrupted_loader_goes_on_where_it_was(tmp_path):
    trainer, flag = os.getpid(), tmp_path / "interrupted"

    def interrupt_once(sample):
        if sample["id"] == 30 and not flag.exists():
            flag.touch()
            while True:  # One that strikes while the collector runs others' callbacks is lost.
                os.kill(trainer, signal.SIGINT)
                time.sleep(10)
        return sample

    with fl.Loader(numbers(50).map(interrupt_once).batch(1), workers=1) as loader:
        batches = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            while True:
                next(batches)
        taken = loader.state_dict()["samples"]
        assert ids(batches) == [[n] for n in range(taken, 50)]


def test_workers_outlive_the_thread_that_first_used_the_loader(caplog):
    with fl.Loader(numbers(20).batch(2), workers=1) as loader:
        thread = threading.Thread(target=len, args=(loader,))
        thread.start()
        thread.join()
        assert len(list(loader)) == 10
    assert caplog.text == ""


def test_a_forked_child_is_refused_and_harms_nothing(start_warm):
    script = """
import os, sys, warnings, feedline as fl
warnings.simplefilter("ignore")
with fl.Service(workers=1) as service:
    with fl.Loader(fl.source(range(99)).batch(1), service=service.address) as loader:
        batches = iter(loader)
        next(batches)
        if os.fork() == 0:
            try:
                next(batches)
            except fl.FeedlineError as error:
                sys.exit(str(error)[:50])
        os.wait()
        print(len(list(batches)))
"""
    output = start_warm(script).communicate()[0]
    assert output == "This loader's workers belong to the process that t\n98\n"


def test_interrupts_at_any_moment_leave_a_loader_usable(start_warm):
    script = """
import faulthandler, random, signal, feedline as fl
faulthandler.dump_traceback_later(100, exit=True)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
with fl.Loader(fl.source(range(10**9)).repeat().batch(1), workers=1) as loader:
    for _ in range(12):
        expected = loader.state_dict()["samples"]
        batches = iter(loader)
        assert next(batches)[0] == expected
        try:
            # It repeats: Python drops one that strikes while it frees the last workers' threads.
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01), 5)
            for batch in batches:
                pass
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
print("done")
"""
    assert start_warm(script).communicate()[0].endswith("done\n")


def test_workers_share_the_trainers_session_but_not_its_terminal(start):
    script = """
import os, feedline as fl
os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)  # A session's leader takes the first that it opens.

def surroundings(_=None):
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return os.getsid(0), False
    return os.getsid(0), True

((session, has_terminal),) = fl.Loader(fl.source([0]).map(surroundings), workers=1)
print(surroundings() == (session, True), has_terminal)
"""
    assert start("-c", script, start_new_session=True).communicate()[0] == "True False\n"


def test_letting_go_of_a_batch_runs_no_python_in_which_ctrl_c_would_be_lost(anywhere):
    called = set()

    def note(frame, event, argument):
        if event == "call":
            called.add(frame.f_code.co_qualname)

    with fl.Loader(large_batches(), **anywhere) as loader:
        batches = iter(loader)
        next(batches)
        gc.collect()
        sys.setprofile(note)
        try:
            for _ in range(20):
                next(batches)
        finally:
            sys.setprofile(None)
    assert "Loader._next" in called
    # Python prints and drops an exception that is raised in a weak reference's callback.
    assert not {name for name in called if re.search("finalize|_remove|SlotPool", name)}
