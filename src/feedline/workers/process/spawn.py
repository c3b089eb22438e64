"""Starts worker processes, by asking a forker: a fresh interpreter that has made their imports.

The trainer is never forked, so it may have threads, and needs no `__main__` guard. It keeps its
forkers for later loaders, for as long as a new one would be the same.
"""

import atexit
import contextlib
import copy
import marshal
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection
from typing import NamedTuple, Self

from feedline.code.installed import search_path, working_folder
from feedline.core import linux
from feedline.core.errors import WorkersError
from feedline.core.shortage import with_fix
from feedline.storage import first_read
from feedline.workers.wire.channel import Channel, hang_up
from feedline.workers.wire.stream import Stream, is_readable

OUT_OF_MEMORY = os.EX_OSERR  # The status with which a process exits after a MemoryError.
NUMBER = struct.Struct("q")
OPTIONS = ("-u", "-X", "faulthandler")  # Python's.
# No import reads these variables, so a change to them needs no new forker.
READ_LATER = ("FEEDLINE_", "PYTEST_CURRENT_TEST")

# Imports make no garbage worth looking for. A worker turns the collector on again. The search path
# is not put in PYTHONPATH, where it would mislead other Pythons, such as a `pipe:` command's.
_ENTRY = (
    "import gc, marshal, sys; gc.disable(); "
    "sys.path[:], *arguments = marshal.load(sys.stdin.buffer); "
    "from feedline.workers.process.forker import main; main(*arguments)"
)
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
_MAX_FORKERS = 3  # That are kept with large packages, and as many without.
_MAX_TRIES = 4

# A file and one of its bytes, which is locked while computing. So loaders take turns on a core.
CoreLock = tuple[int, int]


class Orders(NamedTuple):
    """What a new process reads first from its connection."""

    variables: dict[str, str]  # Those that are `READ_LATER`.
    folder: str
    roles: list[str]  # Of the other descriptors that came with that connection.
    is_hosted: bool
    has_packages: bool
    core: int


class Child:
    """A worker process. Its forker sends its id and its exit status over `news`."""

    def __init__(self, channel: Channel, news: socket.socket, pid: int) -> None:
        self.channel, self.pid, self._news = channel, pid, news
        self.siblings: set[Child] = set()  # Its forker's that are in use.
        self._code: int | None = None
        self._kills_for_memory = linux.kills_for_memory()  # People and schedulers kill too.

    def ending(self) -> str:
        """How it ended, once its connection has."""
        code = self._wait(1)
        if code == -signal.SIGKILL and linux.kills_for_memory() != self._kills_for_memory:
            return f"{_described(code)}, most likely because memory ran out"
        return "closed its connection" if code is None else _described(code)

    def has_crashed(self) -> bool:
        """Whether its `ending` was its own doing, and so would be the same on another machine."""
        code = self._code
        return code is not None and code != OUT_OF_MEMORY and -code not in _OUTSIDE_SIGNALS

    def close(self) -> None:
        """Kill it, for it holds nothing that needs saving."""
        with self.channel.socket, self._news:
            kill_group(self.pid)
            self._wait(None)
        self.siblings.discard(self)

    def _wait(self, seconds: float | None) -> int | None:
        if self._code is None and is_readable(self._news, seconds):
            code = read_number(self._news)
            self._code = -signal.SIGKILL if code is None else code  # It dies with its forker.
        return self._code


class Forker:
    """The other end of `forker.py`, which exits when this is dropped."""

    def __init__(self, spawner: "Spawner", modules: Collection[str]) -> None:
        self.surroundings, self.packages = spawner.surroundings, _packages(modules)
        self.in_use: set[Child] = set()
        self.has_served = False
        self.requests, theirs = _socket_pair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self.requests)
            outputs = _outputs().values()
            self.process = subprocess.Popen(
                [sys.executable, *OPTIONS, "-c", _ENTRY],
                stdin=theirs.fileno(),
                stdout=None if 1 in outputs else subprocess.DEVNULL,
                stderr=None if 2 in outputs else subprocess.DEVNULL,
                cwd=spawner.folder if os.path.isdir(spawner.folder) else None,
                env=spawner.environment,
                # Ctrl-C is for the trainer, which decides what follows. Not a new session: Linux
                # shares the cores equally among sessions, whatever their processes' `nice`.
                process_group=0,
            )
            on_failure.pop_all()
        weakref.finalize(self, _end, self.process, self.requests, os.getpid()).atexit = False
        _forkers.add(self)
        start = spawner.search_path, list(modules), spawner.idle_seconds
        with contextlib.suppress(ConnectionError):
            Stream(self.requests).send(marshal.dumps(start))

    def end(self) -> int:
        """Returns its exit status."""
        return _end(self.process, self.requests, os.getpid(), closes=False)


_forkers: weakref.WeakSet[Forker] = weakref.WeakSet()
_kept: list[Forker] = []  # The one that was last wanted is last.
_keeping = threading.Lock()
_own_forker: socket.socket | None = None  # In a worker: the way to the one that it came from.


class Spawner:
    """Keeps the surroundings of this moment, so that a replacement is like the original.

    Its processes start with `modules` imported, unless that proves unsafe.
    """

    def __init__(self, modules: Collection[str] = (), *, is_for_spares: bool = False) -> None:
        self.folder, self.search_path = working_folder(), search_path()
        self.environment = {
            **os.environ,
            # There is a process for each core, so more threads would only fight over them.
            **{f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD},
            "OPENCV_FOR_THREADS_NUM": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONHASHSEED": "0",
        }
        self._variables = {k: v for k, v in self.environment.items() if k.startswith(READ_LATER)}
        fixed = self.environment.items() - self._variables.items()
        self.surroundings: list[object] = [sys.executable, self.search_path, fixed, _inherited()]
        self._modules = modules if linux.can_fork() else ()
        self._is_for_spares = is_for_spares
        self.idle_seconds: float | None = None  # After which its forker exits.
        self._forker: Forker | None = None
        self._turn = threading.Lock()  # The kernel limits how many descriptors are on their way.

    def importing(self, packages: Collection[str], idle_seconds: float) -> Self:
        """One like this, whose processes start with these packages and no others."""
        other = copy.copy(self)
        if packages and linux.can_fork():
            other._modules, other._forker, other.idle_seconds = packages, None, idle_seconds
            other.surroundings = [*self.surroundings, packages]
        return other

    def begin(self, seconds: float = 0.0) -> bool:
        """Start the imports, and wait up to so long for them. Says whether the wait is over."""
        try:
            return is_readable(self._running_forker().requests, seconds)
        except OSError:  # It is reported if it lasts until a process is needed.
            return True

    def child(
        self,
        core_lock: CoreLock | None = None,
        *,
        is_hosted: bool = False,
        unless: threading.Event | None = None,
    ) -> Child:
        """A process and the connection to it, which the caller must close."""
        try:
            passed = _outputs()
            if not is_hosted:  # A service has many trainers, so no one's table.
                passed["first reads"] = first_read.descriptor()
            if core_lock:
                passed["core lock"] = core_lock[0]
            with self._turn:
                child, has_packages = self._forked(passed.values(), unless)
        except OSError as error:
            raise WorkersError(f"Cannot start a worker process: {with_fix(error)}") from None
        folder = self.folder if os.path.isdir(self.folder) else working_folder()
        core = core_lock[1] if core_lock else 0
        orders = Orders(self._variables, folder, [*passed], is_hosted, has_packages, core)
        data = marshal.dumps(tuple(orders))
        with contextlib.suppress(ConnectionError):
            Stream(child.channel.socket).send(NUMBER.pack(len(data)) + data)
        return child

    def _running_forker(self) -> Forker:
        """It may still be importing. Raises `OSError`."""
        with _keeping:
            if self._forker is None or self._forker.process.poll() is not None:
                self._forker = self._kept_or_new(self._modules)
            return self._forker

    def _kept_or_new(self, modules: Collection[str]) -> Forker:
        wanted = _packages(modules)
        alike = [forker for forker in _kept if forker.surroundings == self.surroundings]
        for forker in alike:
            code = forker.process.poll()
            if code is None and _serves(forker.packages, wanted):
                _kept.append(_kept.pop(_kept.index(forker)))
                return forker
            if code and -code not in _OUTSIDE_SIGNALS and wanted and wanted == forker.packages:
                return self._kept_or_new(())  # Its imports failed, or made it unsafe to fork.
        # Surroundings often change back. But an import that was begun too early is dropped.
        _kept[:] = [
            f for f in _kept if (not _serves(wanted, f.packages) if f in alike else f.has_served)
        ]
        _kept.append(new := Forker(self, modules))
        if len(same_kind := [f for f in _kept if bool(f.packages) == bool(wanted)]) > _MAX_FORKERS:
            _kept.remove(same_kind[0])
        return new

    def _forked(
        self, passed: Collection[int], unless: threading.Event | None
    ) -> tuple[Child, bool]:
        """A new process, and whether it has large packages."""
        for _ in range(_MAX_TRIES):
            forker = None if self._is_for_spares else self._running_forker()
            requests = forker.requests if forker else _own_forker
            assert requests is not None
            while not is_readable(requests, 0.1):  # It sends a number, which no one takes.
                if unless and unless.is_set():
                    raise WorkersError("The loader was closed while its workers were starting.")
            if child := _ask(requests, passed):
                if forker:
                    forker.has_served, child.siblings = True, forker.in_use
                    forker.in_use.add(child)
                return child, bool(forker and forker.packages)
            code = forker.end() if forker else -signal.SIGKILL
        raise WorkersError(
            f"The process that starts workers {_described(code)} before it was ready. Its own "
            "output may say why; workers=0 runs the pipeline in this process."
        )


def use_for_spares(requests: socket.socket) -> None:
    global _own_forker
    _own_forker = requests


def read_number(connection: socket.socket) -> int | None:
    try:
        return int(NUMBER.unpack(Stream(connection).read(NUMBER.size))[0])
    except ConnectionError:
        return None


def kill_group(pid: int) -> None:
    """A worker, and whatever users' code has started in it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _ask(requests: socket.socket, passed: Collection[int]) -> Child | None:
    """None if the forker has died."""
    with contextlib.ExitStack() as on_failure:
        news, their_news = map(on_failure.enter_context, _socket_pair())
        ours, theirs = map(on_failure.enter_context, _socket_pair())
        # Once their ends are closed here, a process's death closes the connection to it.
        with their_news, theirs, contextlib.suppress(ConnectionError):
            Stream(requests).send(b".", descriptors=[their_news.fileno(), theirs.fileno(), *passed])
        if (pid := read_number(news)) is None:
            return None
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        on_failure.pop_all()
    return Child(Channel(ours, None), news, pid)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    for end in (pair := socket.socketpair()):
        end.settimeout(None)  # Whatever default the trainer has set.
    return pair


def _outputs() -> dict[str, int]:
    """Those that are open. The number of a closed one may have gone to any file."""
    found = {}
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with contextlib.suppress(OSError):
            if os.get_inheritable(descriptor):
                found[name] = descriptor
    return found


def _inherited() -> list[object]:
    """What a new process would take from this thread, besides what `Orders` has."""
    found: list[object] = [*map(resource.getrlimit, _LIMITS), os.getpriority(os.PRIO_PROCESS, 0)]
    found += [os.getsid(0), os.getuid(), os.geteuid(), os.getgid(), os.getegid(), os.getgroups()]
    return [*found, *linux.inherited()]


def _packages(modules: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules}


def _serves(imported: set[str], wanted: set[str]) -> bool:
    """A pipeline that needs no large package gets none, since torch must be seeded if present."""
    return wanted <= imported and bool(wanted) == bool(imported)


def _described(code: int) -> str:
    if code == OUT_OF_MEMORY:
        return "ran out of memory"
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGALRM:
        return "ran past sample_timeout"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


def _end(
    process: subprocess.Popen[bytes], requests: socket.socket, owner: int, closes: bool = True
) -> int:
    if os.getpid() != owner:
        return process.poll() or 0
    hang_up(requests)
    if closes:
        requests.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.2)
    process.kill()
    return process.wait()


@atexit.register
def _end_idle_forkers() -> None:
    """So that their time, and that of their workers, is counted as the trainer's."""
    for forker in list(_forkers):
        if not forker.in_use:
            forker.end()
            forker.requests.close()


def _forget_the_parents_forkers() -> None:
    """A copy of a connection would hide the parent's death from them."""
    global _keeping
    _keeping = threading.Lock()
    for forker in list(_forkers):
        forker.requests.close()
    _forkers.clear()
    _kept.clear()


os.register_at_fork(after_in_child=_forget_the_parents_forkers)
