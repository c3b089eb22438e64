"""The files of the `np.memmap`s that a function holds, whose bytes change under it if they do."""

import contextlib
import os
from typing import Any, NamedTuple

import numpy as np

from feedline.code.digest import mapping
from feedline.code.generators import held_by
from feedline.storage import stamps
from feedline.storage.identity import this_run


class _Noted(NamedTuple):
    """A mapped file, as it was last seen."""

    status: os.stat_result
    is_writable: bool


class OwnMappings:
    """Those of one function. What has been found stays in its process.

    Unless `is_strict`, one that is mapped for writing is the program's to change: between loops,
    like any other object, or from the function itself if its first block does.
    """

    def __init__(self, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._by_run: dict[str, dict[str, _Noted]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnMappings, (self._is_strict,)

    def find(self, function: object, *, has_run: bool = False) -> None:
        """At the start of a loop, and again after its first block, which may open more."""
        known = self._by_run.setdefault(this_run(), {})
        for path, is_writable in _mapped_files(function).items():
            is_writable = is_writable and not self._is_strict
            with contextlib.suppress(OSError):
                if path not in known or (is_writable and not has_run):
                    stamps.flush(path)
                    known[path] = _Noted(os.stat(path), is_writable)
                elif is_writable and _was_written(path, known):
                    del known[path]

    def confirm(self) -> None:
        for path in (known := self._by_run.get(this_run(), {})):
            if _was_written(path, known):
                raise stamps.written_error(path)


def _mapped_files(function: object) -> dict[str, bool]:
    """Whether each is mapped for writing."""
    found: dict[str, bool] = {}
    for whole in map(mapping, held_by(function, _is_mapped)):
        path = os.fspath(whole.filename)
        found[path] = found.get(path) or whole.mode in ("r+", "w+")
    return found


def _is_mapped(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and mapping(value) is not None


def _was_written(path: str, known: dict[str, _Noted]) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    if not os.path.samestat(status, known[path].status):  # The mapping keeps the old file.
        return False
    if stamps.differ(stamps.of_status(known[path].status), stamps.of_status(status)):
        return True
    known[path] = known[path]._replace(status=status)
    return False
