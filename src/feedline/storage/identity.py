"""What the cache knows a file by: one version of it, at one place."""

import functools
import os
from collections.abc import Iterable, Mapping

from feedline.storage.names import File, is_remote

_run = ""
_commits: Mapping[str, str] = {}


def begin_run(name: str, commits: Iterable[tuple[str, str]] = ()) -> None:
    """Say which loader this process now works for, and at which commits that reads the hub."""
    global _run, _commits
    _run, _commits = name, dict(commits)


def fixed_commits() -> Mapping[str, str]:
    return _commits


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
    folder, slash, name = path.rpartition("/")
    return f"{_real_folder(folder + slash, run)}/{name}"


@functools.lru_cache(maxsize=1024)
def _real_folder(folder: str, run: str) -> str:
    return os.path.realpath(folder).rstrip("/")
