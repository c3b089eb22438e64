"""The process that workers are forked from, so that they share its imports and their memory.

It has one thread, and runs none of the user's code. A request is one byte with descriptors: the
*news*, over which it sends the new process's id and later its exit status, then that process's
connection, and any others. A process is killed when its news is closed, and all of them are when
the trainer hangs up. It may be told to exit once it has had no processes for a while. `spawn.py` is
the other end.
"""

import contextlib
import errno
import fcntl
import functools
import gc
import importlib
import marshal
import os
import random
import select
import signal
import socket
import sys
import termios
from typing import Any

import numpy.random

from feedline.code import modules as user_code
from feedline.code.generators import torch_generator
from feedline.code.versions import versions
from feedline.core import linux
from feedline.storage import first_read
from feedline.workers.process import process, spawn
from feedline.workers.wire.channel import close_all
from feedline.workers.wire.stream import Stream, is_readable

_MAX_DESCRIPTORS = 8
_KEPT_BYTES = 64 << 20
_COMMON = "feedline.dataset.dataset"  # Every source's module imports it.
# The first workers do not wait for these. But once workers come and go, many would import them.
_USUAL = (
    *("sources.records", "sources.arrays", "sources.indexable", "sources.image_folder"),
    *("image.render", "image.seek_tables", "planning.stream.worker_lanes"),
)


def main(modules: list[str], idle_seconds: float | None) -> None:
    trainer = socket.socket(fileno=os.dup(0))
    _discard(0)
    _reset_signals()
    _leave_terminal()
    importlib.import_module(_COMMON)
    versions()
    if modules and not _import_safely(modules, trainer):
        os._exit(1)  # The trainer starts another, whose workers import for themselves.
    generators: list[Any] = [each for each in gc.get_objects() if type(each) is random.Random]
    gc.freeze()  # Or each worker's collector would touch, and so copy, all these pages.
    _discard(1, 2)  # Each worker is given the trainer's. A reader may wait for these to close.
    forker = os.getpid()
    descriptors = _serve(trainer, idle_seconds)
    # From here on, this is a new process.
    if not linux.can_fork():
        _work_in_a_new_interpreter(forker, descriptors)
    # No two may draw the same numbers.
    for generator in filter(None, [*generators, numpy.random, torch_generator()]):
        generator.seed()
    _work(forker, descriptors)


def _serve(trainer: socket.socket, idle_seconds: float | None) -> list[int]:
    """Returns only in a new process, with its way to ask for spares and its own descriptors."""
    workers, for_spares = socket.socketpair()
    endings, signalled = socket.socketpair()
    signalled.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(signalled.fileno(), warn_on_full_buffer=False)
    children: dict[int, socket.socket] = {}  # Each one's news, by its id.
    watched, has_seen_an_end = select.poll(), False
    for each in (trainer, workers, endings):
        watched.register(each, select.POLLIN)
    for asker in (trainer, workers):
        _tell(asker, 0)  # That this is ready.
    while True:
        ready = dict(watched.poll(None if children else idle_seconds and 1000 * idle_seconds))
        if not ready:
            os._exit(0)
        if endings.fileno() in ready:
            endings.recv(4096)
        for pid, news in list(children.items()):
            if is_unwanted := news.fileno() in ready:
                spawn.kill_group(pid)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended or is_unwanted:
                with contextlib.suppress(KeyError):
                    watched.unregister(news)
            if ended:
                has_seen_an_end = True
                with children.pop(pid):
                    _tell(news, os.waitstatus_to_exitcode(status))
        if not (askers := [each for each in (trainer, workers) if each.fileno() in ready]):
            continue
        if (request := _request(askers[0])) is None:
            for pid in children:
                spawn.kill_group(pid)
            os._exit(0)
        news, passed = request
        if has_seen_an_end:
            _import_the_usual()
        if (new := _fork(news, passed)) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (trainer, workers, endings, signalled, news, *children.values()):
                each.close()
            return [for_spares.detach(), *passed]
        if new:
            children[new] = news
            watched.register(news, select.POLLIN)


@functools.cache
def _import_the_usual() -> None:
    with contextlib.suppress(Exception):  # A worker that needs it meets it again, and reports it.
        for name in _USUAL if linux.can_fork() else ():
            importlib.import_module(f"feedline.{name}")
    gc.freeze()


def _request(asker: socket.socket) -> tuple[socket.socket, list[int]] | None:
    """None once the trainer has gone. If descriptors were lost, only the news is given."""
    with contextlib.suppress(ConnectionError):
        _, descriptors, flags, _ = socket.recv_fds(asker, 1, _MAX_DESCRIPTORS)
        if descriptors:
            news, *passed = descriptors
            if flags & socket.MSG_CTRUNC:
                close_all(passed)
                passed = []
            return socket.socket(fileno=news), passed
    return None


def _fork(news: socket.socket, passed: list[int]) -> int | None:
    """As `os.fork`, but a failure is sent as a negative id, and is None here."""
    try:
        pid = os.fork() if passed else -errno.EMFILE
    except OSError as error:
        pid = -(error.errno or errno.EAGAIN)
    if pid >= 0:
        with contextlib.suppress(OSError):  # In both processes, since either may run first.
            os.setpgid(pid, pid)
    if pid:
        close_all(passed)
        _tell(news, pid)
    if pid < 0:
        news.close()
        return None
    return pid


def _tell(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):
        connection.send(spawn.NUMBER.pack(number), linux.NO_SIGNAL)


def _work(forker: int, descriptors: list[int]) -> None:
    """Make a new process what a fresh interpreter would be, and then a worker."""
    linux.end_with_parent()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for_spares, connection = (socket.socket(fileno=number) for number in descriptors[:2])
    spawn.use_for_spares(for_spares)
    if os.getppid() != forker or (size := spawn.read_number(connection)) is None:
        os._exit(1)
    orders = spawn.Orders(*marshal.loads(Stream(connection).read(size)))
    passed = dict(zip(orders.roles, descriptors[2:], strict=True))
    for number, name in enumerate(("stdout", "stderr"), 1):
        if name in passed:
            os.dup2(passed[name], number)
            os.close(passed[name])
    with contextlib.suppress(OSError):
        os.chdir(orders.folder)
    for name in [name for name in os.environ if name.startswith(spawn.READ_LATER)]:
        del os.environ[name]
    os.environ.update(orders.variables)
    importlib.invalidate_caches()
    linux.be_killed_first()  # Or it is often the trainer, whose work is not made again.
    linux.keep_freed_memory(_KEPT_BYTES)  # Or each batch would fault its scratch memory in anew.
    gc.enable()
    if "first reads" in passed:
        first_read.adopt(passed["first reads"])
    core_lock = (passed["core lock"], orders.core) if "core lock" in passed else None
    process.main(connection.detach(), orders.is_hosted, orders.has_packages, core_lock)


def _work_in_a_new_interpreter(forker: int, descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    code = (
        f"import gc, sys; gc.disable(); sys.path[:] = {sys.path!a}; "
        f"from {__name__} import _work; _work({forker}, {descriptors})"
    )
    os.execv(sys.executable, [sys.executable, *spawn.OPTIONS, "-c", code])


def _discard(*standard: int) -> None:
    with open(os.devnull, "r+b") as nothing:
        for descriptor in standard:
            os.dup2(nothing.fileno(), descriptor)


def _reset_signals() -> None:
    """What a parent ignores or blocks is inherited. A timeout or an exit status would be lost."""
    for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGIO):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _leave_terminal() -> None:
    """Or a prompt, or under `stty tostop` any output, would stop this group of processes."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def _import_safely(modules: list[str], trainer: socket.socket) -> bool:
    """Whether the imports worked, and left nothing that forked processes must not share."""
    fcntl.fcntl(trainer, fcntl.F_SETOWN, os.getpid())
    flags = fcntl.fcntl(trainer, fcntl.F_GETFL)
    fcntl.fcntl(trainer, fcntl.F_SETFL, flags | os.O_ASYNC)  # So a hang-up ends this at once.
    try:
        if is_readable(trainer, 0):
            return False
        before = _unshareable()
        for name in modules:
            with contextlib.suppress(ModuleNotFoundError):  # It may have been made at run time.
                importlib.import_module(name)
        return _unshareable() <= before
    except Exception:  # A worker meets it again, and reports it.
        return False
    finally:
        fcntl.fcntl(trainer, fcntl.F_SETFL, flags)


def _unshareable() -> set[str]:
    """Threads, open files, which CUDA has too, and modules that the trainer would have sent."""
    own = filter(user_code.is_own, list(sys.modules))
    # pyarrow's allocator has a thread that is made to be left behind by a fork.
    threads = [thread for thread, name in linux.threads().items() if name != "jemalloc_bg_thd"]
    return {*threads, *linux.open_files(), *own} - {"/dev/urandom"}
