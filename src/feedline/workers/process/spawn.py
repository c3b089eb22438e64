"""Starts worker processes: fresh interpreters, so no fork and no `__main__` guard."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from feedline.code.installed import search_path, working_folder
from feedline.core.errors import WorkersError
from feedline.core.shortage import with_fix
from feedline.storage import first_read
from feedline.workers.wire.channel import Channel

OUT_OF_MEMORY = os.EX_OSERR  # The status with which a process exits after a MemoryError.

# Imports make no garbage worth looking for. `main` turns the collector on again. The search path
# is not put in PYTHONPATH, where it would mislead other Pythons, such as a `pipe:` command's.
_ENTRY = (
    "import gc, marshal, sys; gc.disable(); "
    "sys.path[:], arguments = marshal.loads(sys.stdin.buffer.read()); "
    "from feedline.workers.process.process import main; main(*arguments)"
)
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")


# A file and one of its bytes, which is locked while computing. So loaders take turns on a core.
CoreLock = tuple[int, int]


class Child(NamedTuple):
    """A worker process, as its parent holds it."""

    process: subprocess.Popen[bytes]
    channel: Channel

    def ending(self) -> str:
        """How it ended, once its connection has."""
        try:
            code = self.process.wait(1)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if code == OUT_OF_MEMORY:
            return "ran out of memory"
        if code >= 0:
            return f"exited with status {code}"
        if code == -signal.SIGALRM:
            return "ran past sample_timeout"
        hint = ", most likely for want of memory" if code == -signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def has_crashed(self) -> bool:
        """Whether its `ending` was its own doing, and so would be the same on another machine."""
        code = self.process.returncode
        return code is not None and code != OUT_OF_MEMORY and -code not in _OUTSIDE_SIGNALS


class Spawner:
    """Keeps the surroundings of this moment, so that a replacement is like the original."""

    def __init__(self) -> None:
        self._folder, self._search_path = working_folder(), search_path()
        self._environment = {
            **os.environ,
            # There is a process for each core, so more threads would only fight over them.
            **{f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD},
            "OPENCV_FOR_THREADS_NUM": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONHASHSEED": "0",
        }

    @contextlib.contextmanager
    def child(
        self, core_lock: CoreLock | None = None, *, is_hosted: bool = False
    ) -> Iterator[Child]:
        """A process and the connection to it. It ends with this block, and with this thread."""
        with contextlib.ExitStack() as stack:
            try:
                ours, theirs = socket.socketpair()
                stack.enter_context(ours).settimeout(None)  # Whatever default the trainer has set.
                with theirs:  # Once this is closed, the process's death closes the connection.
                    table = None if is_hosted else first_read.descriptor()
                    arguments = (theirs.fileno(), is_hosted, core_lock, table)
                    process = self._run(theirs.fileno(), table, core_lock and core_lock[0])
                    stack.callback(_kill, process)
            except OSError as error:
                raise WorkersError(f"Cannot start a worker process: {with_fix(error)}") from None
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(marshal.dumps((self._search_path, arguments)))
            yield Child(process, Channel(ours, None))

    def _run(self, *passed: int | None) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", "-c", _ENTRY],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor for descriptor in passed if descriptor is not None],
            cwd=self._folder if os.path.isdir(self._folder) else None,
            env=self._environment,
            # Ctrl-C is for the parent, which decides what follows. Not a new session: Linux
            # shares the cores equally among sessions, whatever their processes' `nice`.
            process_group=0,
        )


def _kill(process: subprocess.Popen[bytes]) -> None:
    # It holds nothing that needs saving. Its group is whatever users' code has started.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
