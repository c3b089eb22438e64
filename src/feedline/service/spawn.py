"""Starts worker processes: fresh interpreters, so no fork and no `__main__` guard."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

import msgspec

from feedline.core.errors import WorkersError

# Imports make no garbage worth looking for. `main` turns the collector on again.
_ENTRY = "import gc; gc.disable(); from feedline.service.process import main; main()"
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")


class Seat(msgspec.Struct, frozen=True):
    """A byte of a file, locked while computing, by which loaders take turns on a core."""

    descriptor: int
    number: int


class Start(msgspec.Struct, frozen=True):
    """Sent on standard input."""

    descriptor: int
    is_hosted: bool  # Whether that leads to a service's worker, and not to a trainer.
    seat: Seat | None


class Spawner:
    """Keeps the surroundings of this moment, so that a replacement is like the original."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._environment = {
            **os.environ,
            # There is a process for each core, so more threads would only fight over them.
            **{f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD},
            "OPENCV_FOR_THREADS_NUM": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }

    @contextlib.contextmanager
    def process(
        self, connection: socket.socket, seat: Seat | None = None, *, is_hosted: bool = False
    ) -> Iterator[subprocess.Popen[bytes]]:
        """A process on `connection`. It ends with this block, and with the calling thread."""
        start = Start(connection.fileno(), is_hosted, seat)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _ENTRY],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[start.descriptor, *([seat.descriptor] if seat else [])],
                cwd=self._folder if os.path.isdir(self._folder) else None,
                env=self._environment,
                # Ctrl-C is for the parent, which decides what follows. Not a new session: Linux
                # shares the cores equally among sessions, whatever their processes' `nice`.
                process_group=0,
            )
        except OSError as error:
            raise WorkersError(
                f"Cannot start a worker process: {error.strerror}. Use fewer workers, or raise "
                "the limit (see `ulimit -a`)."
            ) from None
        try:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(msgspec.msgpack.encode(start))
            yield process
        finally:
            # It holds nothing that needs saving. Its group is whatever users' code has started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def how_it_ended(process: subprocess.Popen[bytes]) -> str:
    try:
        code = process.wait(1)
    except subprocess.TimeoutExpired:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGALRM:
        return "ran past sample_timeout"
    hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
