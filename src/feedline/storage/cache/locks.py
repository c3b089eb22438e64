"""Locks between the processes that share a cache. The system frees those of a dead process."""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator

BEAT_SECONDS = 1.0
FROZEN_SECONDS = 15.0  # With no beat from the holder.
HUNG_SECONDS = 900.0  # Even with beats.

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_beating: set[int] = set()
_heart: threading.Thread | None = None
_guard = threading.Lock()


def try_lock(path: str, *, shared: bool = False, create: bool = True) -> int | None:
    """A locked descriptor of the file now at `path`, or None if another holds it."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT * create), 0o600)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if is_at(descriptor, path):  # The last holder may have removed it.
                return descriptor
        except BlockingIOError:
            os.close(descriptor)
            return None
        except OSError as error:
            with contextlib.suppress(OSError):
                # It could never be locked, and so no sweep would ever remove it.
                if error.errno in _NO_LOCKS and not os.fstat(descriptor).st_size:
                    os.unlink(path)
            os.close(descriptor)
            if error.errno in _NO_LOCKS:
                raise OSError(error.errno, "its file system has no flock") from None
            raise
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def lock(path: str, seconds: float, *, shared: bool = False) -> int:
    deadline = time.monotonic() + seconds
    pause = 0.0002
    while (descriptor := try_lock(path, shared=shared)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(0, "a process that does not answer has locked it")
        time.sleep(pause := min(2 * pause, 0.01))
    return descriptor


def unlock(descriptor: int) -> None:
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
    finally:
        close(descriptor)


def close(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # On NFS it fails if another host has removed the file.
        os.close(descriptor)


def is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def turn(path: str) -> Iterator[None]:
    """Wait for whoever does the same work. This only spares effort, so it never fails.

    The holder touches the file as it works, which tells a slow one from a frozen one.
    """
    try:
        descriptor = _wait_for(path)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield
        return
    try:
        _start_beating(descriptor)
        yield
    finally:
        with _guard:
            _beating.discard(descriptor)
        with contextlib.suppress(OSError):
            if is_at(descriptor, path):
                os.unlink(path)
        unlock(descriptor)


def _wait_for(path: str) -> int | None:
    started = last_change = time.monotonic()
    last_beat, pause = None, 0.001
    while (descriptor := try_lock(path)) is None:
        now = time.monotonic()
        if now - started > HUNG_SECONDS:
            return None
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if (beat := (status.st_ino, status.st_mtime_ns)) != last_beat:
                last_beat, last_change = beat, now
            elif now - last_change > FROZEN_SECONDS:
                os.unlink(path)  # So that one of those who wait takes over, and not all.
        time.sleep(pause := min(2 * pause, 0.05))
    return descriptor


def _start_beating(descriptor: int) -> None:
    global _heart
    with _guard:
        _beating.add(descriptor)
        if _heart is None:
            _heart = threading.Thread(target=_beat, name="feedline-locks", daemon=True)
            _heart.start()


def _beat() -> None:
    global _heart
    while True:
        time.sleep(BEAT_SECONDS)
        with _guard:
            if not _beating:
                _heart = None
                return
            for descriptor in _beating:
                with contextlib.suppress(OSError):
                    os.utime(descriptor)


def _forget_the_parents_locks() -> None:
    global _beating, _heart, _guard
    _beating, _heart, _guard = set(), None, threading.Lock()


os.register_at_fork(after_in_child=_forget_the_parents_locks)
