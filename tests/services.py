"""What keeps tests of the service sound beside other tests, on busy cores."""

import contextlib
import re
import secrets
import socket
import subprocess
import time
import types

# A starved process looks frozen or late, and its work is done again. Tests that count raise these.
PATIENCE = [
    "feedline.workers.pool.pace._FIRST_SILENT_SECONDS",
    "feedline.workers.pool.pace._MIN_SILENT_SECONDS",
    "feedline.workers.pool.pace._MIN_LATE_SECONDS",
    "feedline.workers.pool.pool._FROZEN_SECONDS",
    "feedline.workers.pool.pool._GATHER_SECONDS",
]


def hurry(monkeypatch):
    """Notice a freeze soon. A starved process may then look frozen too, which must do no harm."""
    for name in ("pace._MIN_SILENT_SECONDS", "pace._FIRST_SILENT_SECONDS"):
        monkeypatch.setattr(f"feedline.workers.pool.{name}", 0.5)
    monkeypatch.setattr("feedline.service.remote._RETRY_SECONDS", 0.2)


def shorten_waits(monkeypatch):
    """Each of a waiting trainer's ticks counts as a second towards its service_timeout."""
    clock = types.SimpleNamespace(monotonic=lambda: 100 * time.monotonic())
    monkeypatch.setattr("feedline.workers.pool.waiting.time", clock)


@contextlib.contextmanager
def held_port():
    """A port that the kernel gives to no one else, though a server may listen on it, and again."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def network_namespace(ip):
    """The name of one that has only loopback, or None where making one is not allowed."""
    name = f"feedline-{secrets.token_hex(6)}"
    if not ip or subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
        yield None
        return
    try:
        subprocess.run([ip, "-n", name, "link", "set", "lo", "up"], check=True)
        yield name
    finally:
        subprocess.run([ip, "netns", "delete", name], check=False)


def said(process, pattern):
    """Read a process's output up to the first line that matches."""
    return next(filter(None, (re.search(pattern, line) for line in process.stdout)))


def in_dev_shm(process):
    """The files there that a process uses. A listing would show those of other tests too."""
    paths = [each.path for each in (*process.memory_maps(), *process.open_files())]
    return [path for path in paths if path.startswith("/dev/shm/")]
