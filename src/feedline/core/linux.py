"""All that Feedline uses of what only Linux has, each with a stand-in for systems such as macOS.

No other module may use such calls. The tests turn `IS_LINUX` off to run the stand-ins.
"""

import contextlib
import ctypes
import mmap
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

IS_LINUX = sys.platform == "linux"

# For every send. Many programs restore SIGPIPE's default, and would end with any of their peers.
NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)

_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)


def _proc(name: str) -> bytes:
    """A file in /proc, which is empty if it cannot be read."""
    if IS_LINUX:
        with contextlib.suppress(OSError), open(f"/proc/{name}", "rb") as file:
            return file.read()
    return b""


def _stat(pid: int | str, field: int) -> int | None:
    """Fields count from 1, as in proc(5). The second is a name, which may hold anything."""
    fields = _proc(f"{pid}/stat").rpartition(b")")[2].split()
    return int(fields[field - 3]) if fields else None


# The machine.


def allowed_cores(pid: int = 0) -> int:
    if IS_LINUX:
        with contextlib.suppress(OSError):
            return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def control_groups(controller: str) -> list[Path]:
    """The folders of this process's group and of each above it.

    Version 1 of cgroups has a tree for each controller; version 2 has one, with no name.
    """
    lines = [line.split(":", 2) for line in os.fsdecode(_proc("self/cgroup")).splitlines()]
    own = [Path(path.lstrip("/")) for _, names, path in lines if controller in names.split(",")]
    return [_CGROUPS / controller / level for path in own for level in (path, *path.parents)]


def boot_id() -> str:
    return _proc("sys/kernel/random/boot_id").decode()


def mount_namespace() -> str:
    if IS_LINUX:
        with contextlib.suppress(OSError):
            return os.readlink("/proc/self/ns/mnt")
    return ""


def file_system(device: int) -> str:
    """Its type, such as "nfs4"."""
    for line in _proc("self/mountinfo").decode(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return ""


def kills_for_memory() -> int | None:
    """How many processes the kernel has killed for lack of memory, in containers too."""
    found = re.search(rb"^oom_kill (\d+)", _proc("vmstat"), re.MULTILINE)
    return int(found[1]) if found else None


# Processes.


def parent_if_set(pid: int, variable: str) -> int | None:
    """The parent of a process that was started with this environment variable."""
    is_set = f"\0{variable}=".encode() in b"\0" + _proc(f"{pid}/environ")
    return _stat(pid, 4) if is_set else None


def start_time() -> float:
    """When this process started, or 0 if that is not known."""
    if (ticks := _stat("self", 22)) is None:
        return 0.0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def bytes_read() -> tuple[int, int] | None:
    """By this process so far, and by this call."""
    text = _proc("self/io")
    return (int(text.split()[1]), len(text)) if text else None


def can_fork() -> bool:
    """Whether a forked process may go on without `exec`. macOS's own libraries forbid that."""
    return IS_LINUX


def inherited() -> list[bytes]:
    """The umask, privileges, cores and control groups that this thread would give a process."""
    wanted = rb"^(?:Umask|Cap|NoNewPrivs|Seccomp|Cpus_allowed|Mems_allowed).*"
    return [*re.findall(wanted, _proc("thread-self/status"), re.MULTILINE), _proc("self/cgroup")]


def threads() -> dict[str, str]:
    """The name of each, by its id. Without /proc, this and `open_files` raise an OSError."""
    tasks = Path("/proc/self/task").iterdir()
    return {task.name: (task / "comm").read_text().rstrip("\n") for task in tasks}


def open_files() -> list[str]:
    return [os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]


def end_with_parent() -> None:
    """Elsewhere a thread watches, and so has to wait for a call that holds the GIL."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    if IS_LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def be_killed_first() -> None:
    """Ask the kernel to choose this process when memory runs out."""
    if IS_LINUX:
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


# Memory.


def memory_file() -> int:
    """A descriptor of a file with no name. Elsewhere, it lies in the temporary folder."""
    if IS_LINUX and hasattr(os, "memfd_create"):  # A Python built for an old glibc lacks it.
        return os.memfd_create("feedline")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def free_pages(address: int, size: int) -> None:
    """Give a shared mapping's pages back to the system, though other processes map it too."""
    if IS_LINUX:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_REMOVE)


def keep_freed_memory(size: int) -> None:
    """Have glibc keep up to `size` bytes for later allocations."""
    if IS_LINUX and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, size // 2)
        _libc.mallopt(_M_TRIM_THRESHOLD, size)


def release_freed_memory() -> None:
    if IS_LINUX and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


# Sockets.


def receive_descriptors(
    connection: socket.socket, view: memoryview, most: int
) -> tuple[int, list[int]]:
    """The number of bytes read, and descriptors that no program which is started will inherit."""
    flags = socket.MSG_CMSG_CLOEXEC if IS_LINUX else 0
    count, extras, _, _ = connection.recvmsg_into([view], socket.CMSG_SPACE(4 * most), flags)
    descriptors = [number for _, _, data in extras for number in memoryview(data).cast("i")]
    for descriptor in () if IS_LINUX else descriptors:
        os.set_inheritable(descriptor, False)
    return count, descriptors


def notice_a_lost_peer(connection: socket.socket) -> None:
    """A host that vanishes sends no reset. With these, the kernel ends its connections."""
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # macOS's name.
    options = {idle: 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 9}  # One minute in all.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (options | {"TCP_USER_TIMEOUT": 60_000} if IS_LINUX else options).items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def wake_at(connection: socket.socket, size: int) -> None:
    """Let a reader sleep until `size` bytes have come."""
    if IS_LINUX:
        with contextlib.suppress(OSError):  # A sandbox may not know the option.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)


def turn_off_pacing(listener: socket.socket) -> None:
    """Where BBR is the default, it only costs time on loopback. Connections inherit this."""
    if IS_LINUX:
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def interrupt_accept(listener: socket.socket) -> None:
    """Elsewhere a listening socket cannot be shut down, so it is given a last connection."""
    with contextlib.suppress(OSError):
        if IS_LINUX:
            listener.shutdown(socket.SHUT_RDWR)
        else:
            socket.create_connection(listener.getsockname()[:2], 1).close()
