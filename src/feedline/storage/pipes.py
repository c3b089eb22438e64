"""`pipe:COMMAND`: what a shell command writes, as a file."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import threading
from collections import deque
from typing import IO, Any

from feedline.core.errors import FeedlineError
from feedline.storage.disk import explained
from feedline.storage.names import quoted, shown

# `... | head` ends the commands before it with SIGPIPE, which a shell reports as 141.
_CLEAN_ENDS = (0, 128 + signal.SIGPIPE, -signal.SIGPIPE)
_KEPT_LINES, _LINE_CHARACTERS = 12, 1024
_SHOWN_CHARACTERS = 600


class Pipe(io.RawIOBase):
    _process: subprocess.Popen[bytes] | None = None

    def __init__(self, path: str) -> None:
        self.name = shown(path)  # Other libraries put it in their messages.
        self._path, self._owner = path, os.getpid()
        # Without pipefail, `curl URL | tr ...` would end cleanly when curl fails.
        # An sh that lacks the option refuses the command.
        bash = shutil.which("bash")
        shell = [bash or "/bin/sh", *["-o", "pipefail"] * bool(bash or "|" in path)]
        with explained(shown(path), "run"):
            self._process = subprocess.Popen(
                [*shell, "-c", path.removeprefix("pipe:")],
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._said: deque[str] = deque(maxlen=_KEPT_LINES)
        self._listener = threading.Thread(
            target=_keep_tail, args=(self._process.stderr, self._said), daemon=True
        )
        self._listener.start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        assert self._process is not None and self._process.stdout is not None
        if os.getpid() != self._owner:
            raise FeedlineError(f"{self.name} was opened before a fork. Open it again.")
        if count := os.readv(self._process.stdout.fileno(), [buffer]):
            return count
        if len(buffer) and (status := self._process.wait()) not in _CLEAN_ENDS:
            raise self._failure(status)
        return 0

    def close(self) -> None:
        process = self._process
        if not self.closed and process is not None and process.stdout is not None:
            process.stdout.close()
            # Once the shell has been waited for, its number may be another's.
            if process.returncode is None and os.getpid() == self._owner:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        super().close()

    def _failure(self, status: int) -> FeedlineError:
        self._listener.join(1)  # A child of the command may keep its stderr open.
        said = quoted("\n".join(self._said.copy()), self._path)
        end = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return FeedlineError(
            f"{self.name} {end}, so its output may be incomplete. Try the command in a "
            f"shell on the worker's machine. It said: {said[-_SHOWN_CHARACTERS:] or 'nothing'}"
        )


def _keep_tail(stream: IO[bytes], tail: deque[str]) -> None:
    """The last lines, each from its start, since only that may show that a secret follows."""
    with io.TextIOWrapper(stream, "utf-8", "replace") as lines:  # A meter's \r ends a line too.
        is_start = True
        while line := lines.readline(_LINE_CHARACTERS):
            if is_start:
                tail.append(line.removesuffix("\n"))
            is_start = line.endswith("\n")
