"""What only Linux has lies in one module, and Feedline works without it, as it must on macOS."""

import re
from pathlib import Path

import psutil
import pytest

import feedline as fl
from support import is_alive, wait_until

SOURCE = Path(fl.__file__).parent
ONLY_LINUX = re.compile(
    r"""["']/(proc|sys)/\w|sys\.platform|\b(prctl|memfd_create|sched_[gs]etaffinity|mallopt|"""
    r"malloc_trim|O_TMPFILE|O_NOATIME|O_PATH|O_DIRECT|\w*fallocate|posix_fadvise|CLOCK_BOOTTIME|"
    r"MADV_(REMOVE|HUGEPAGE|POPULATE\w+)|MAP_POPULATE|MSG_MORE|MSG_NOSIGNAL|MSG_CMSG_CLOEXEC|"
    r"TCP_(CONGESTION|KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK)|SO_PEERCRED|SOCK_SEQPACKET|F_SETPIPE_SZ|"
    r"pidfd_\w+|eventfd|epoll|pipe2|fdatasync|copy_file_range|mremap|statx|_GNU_SOURCE)\b"
)

# Python runs this as it starts, so it reaches the workers too.
NOT_LINUX = """
import mmap, os, socket, sys, time
from feedline.core import linux

linux.IS_LINUX = False
del os.memfd_create, os.sched_getaffinity, mmap.MADV_REMOVE, time.CLOCK_BOOTTIME
del socket.MSG_MORE, socket.MSG_CMSG_CLOEXEC, socket.TCP_CONGESTION, socket.TCP_USER_TIMEOUT

def hide(event, arguments):
    if event in ("open", "os.scandir", "os.listdir"):
        if str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(2, "No such file or directory")

sys.addaudithook(hide)
"""

TRAINER = """
import os, signal, threading
import numpy as np
import feedline as fl
from feedline.core import linux
import own

def prepare(sample):
    assert not linux.IS_LINUX
    if sample["text"] == "5" and os.getpid() != trainer and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if sample["text"] == "7" and crashes:
        os.abort()
    return own.row(int(sample["text"]))

def batches(**options):
    with fl.Loader(data, **options) as loader:
        return [batch.tobytes() for batch in loader]

trainer, crashes = os.getpid(), False
data = fl.text_lines("numbers.txt").map(prepare).cache(name="rows").shuffle().batch(4)
with fl.Service(workers=1) as service:
    assert batches(workers=2) == batches(service=service.address) == batches(workers=0)
assert os.path.exists("killed")
crashes = True  # Spare processes then find the sample.
data = fl.source([{"text": "6"}, {"text": "7"}]).map(prepare).batch(2)
assert batches(workers=1, on_error="replace") == [own.row(6).tobytes() * 2]
assert not [thread for thread in threading.enumerate() if "accept" in thread.name]
"""


@pytest.fixture
def start_elsewhere(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOT_LINUX)
    return lambda code: start("-c", code, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})


def test_no_other_module_uses_what_only_linux_has():
    paths = {*SOURCE.rglob("*.py"), *SOURCE.rglob("*.[ch]")} - {SOURCE / "core" / "linux.py"}
    assert not [
        (path, found[0]) for path in paths for found in ONLY_LINUX.finditer(path.read_text())
    ]


def test_workers_and_a_service_give_the_same_batches_without_linux(start_elsewhere, tmp_path):
    (tmp_path / "numbers.txt").write_text("\n".join(map(str, range(12))))
    (tmp_path / "own.py").write_text("import numpy\ndef row(n): return numpy.full(100_000, n)")
    trainer = start_elsewhere(TRAINER)
    output = trainer.communicate()[0]
    assert trainer.returncode == 0, output
    assert "this system does not show what a function reads" in output


@pytest.mark.parametrize("victim", ["trainer", "forker"])
def test_a_busy_worker_ends_with_those_above_it_without_linux(victim, start_elsewhere):
    trainer = start_elsewhere(
        "import os, time, feedline as fl\n"
        "data = fl.source([0]).map(lambda _: print(os.getpid()) or time.sleep(600))\n"
        "list(fl.Loader(data, workers=1))"
    )
    worker = psutil.Process(int(trainer.stdout.readline()))
    assert "_work(" in worker.cmdline()[-1]  # It is a new interpreter, and not only a fork.
    psutil.Process(trainer.pid).suspend()  # So that it cannot end the worker itself.
    (trainer if victim == "trainer" else worker.parent()).kill()
    wait_until(lambda: not is_alive(worker))
