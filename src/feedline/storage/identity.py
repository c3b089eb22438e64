"""What the cache knows a file by: one version of it, at one place."""

import functools
import os

from feedline.storage.names import File, is_remote

_run = ""


def begin_run(name: str) -> None:
    """Say which loader this process now works for."""
    global _run
    _run = name


def this_run() -> str:
    """In a key, it keeps what cannot be shown to be current from every later loader."""
    return _run


def identity(file: File) -> str:
    """The same by whatever link the file is reached. Without a version, it is so for one run."""
    return _identity(file, _run)


@functools.lru_cache(maxsize=1024)
def _identity(file: File, run: str) -> str:
    location = file.path if is_remote(file.path) else _real_path(file.path, run)
    return f"{file.size} {file.version or run} {location}"


def _real_path(path: str, run: str) -> str:
    if os.path.islink(path):
        return os.path.realpath(path)
    folder, name = os.path.split(path)
    return os.path.join(_real_folder(folder, run), name)


@functools.lru_cache(maxsize=1024)
def _real_folder(folder: str, run: str) -> str:
    return os.path.realpath(folder)
