"""Text files that name other files, one a line, each perhaps after its size in bytes."""

import functools
import io
import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES, RECORD
from feedline.storage import compression, files
from feedline.storage.names import (
    UNKNOWN_SIZE,
    MissingError,
    is_pipe,
    is_remote,
    join,
    shown,
    too_large_error,
    too_many_error,
)

_SIZED = re.compile(r"\s*([0-9]{1,19})[ \t]+(\S.*)", re.DOTALL)
_LINES_ALONE = 3  # They settle where the files lie, before threads ask for the rest.
_LONGEST_LINE = 64 * 1024  # No path is longer, and no server takes such a URL.
_FOLDER = -2  # In place of a size.


class _Reading(NamedTuple):
    """One way to take a line."""

    name: str
    size: int | None


def read_list(path: str, working_directory: str) -> list[str]:
    """The whole paths and URLs that a list names, in its order. A folder's ends in a slash."""
    try:
        lines = [(n, line) for n, line in enumerate(_lines(path), 1) if line.strip()]
    except UnicodeError:
        raise FeedlineError(
            f"{shown(path)} is not a list of files: it is not text, or is cut within a character. "
            "Write it again as UTF-8. Pass a data file to the source itself, without file_list."
        ) from None
    finder = _Finder(path, working_directory)
    found = [finder.find(*line) for line in lines[:_LINES_ALONE]]
    if any(is_remote(name or "") for name in found):
        found += files.in_parallel(lambda line: finder.find(*line), lines[_LINES_ALONE:])
    else:
        found += [finder.find(*line) for line in lines[_LINES_ALONE:]]
    if not (paths := [name for name in found if name is not None]):
        raise FeedlineError(f"The list {shown(path)} is empty. Write one file's name on each line.")
    return _without_listed_folders(paths)


class _Finder:
    def __init__(self, path: str, working_directory: str) -> None:
        self._list = shown(path)
        folder = (path.partition("?")[0] if is_remote(path) else path).rpartition("/")[0] or "/"
        self._folders = list(dict.fromkeys([folder, working_directory]))
        # Once one name is found beside a remote list, the others cost no request.
        self._found_beside_list = False
        self._size = functools.lru_cache(1024)(_size)

    def find(self, number: int, line: str) -> str | None:
        """The file that a line names, or None for a comment or for the total that `wc` adds."""
        readings = _readings(line)
        if any(is_pipe(reading.name) for reading in readings):
            raise FeedlineError(
                f"{self._where(number)} is a pipe: command, which runs only if the program itself "
                "names it. Pass such commands to the source as a Python list."
            )
        name, listed = readings[-1]
        is_remark = line.lstrip().startswith("#") or (listed is not None and name == "total")
        if is_remote(name) and listed is None:
            return name
        if is_remote(self._folders[0]):  # Each try is a request, so the likely one leads.
            readings.reverse()
            if self._found_beside_list and listed is None and not is_remark and "\\" not in name:
                return join(self._folders[0], name)
        if "\\" in line:  # Windows wrote it.
            readings += [_Reading(each.replace("\\", "/"), size) for each, size in readings]
        mismatch = None
        for reading in readings:
            path, size = self._look_up(reading.name)
            if size == _FOLDER:
                return os.path.join(path, "")
            if size is not None and (reading.size in (None, size) or size == UNKNOWN_SIZE):
                return path
            if size is not None:
                mismatch = f"{shown(path)} {reading.size:,} bytes, but it has {size:,}"
        if is_remark:
            return None
        if mismatch:
            raise FeedlineError(
                f"{self._where(number)} gives {mismatch}. If the file is right, make the list "
                "again, with `wc -c` or `du -b`, or leave the sizes out."
            )
        whole = is_remote(name) or os.path.isabs(name)
        places = "" if whole else f" in {' or '.join(map(shown, self._folders))}"
        raise MissingError(
            f"{self._where(number)} names {shown(name)[:300]!r}, which does not exist{places}. "
            "Write one name on each line, perhaps after its size; with a service, the workers "
            "must see the files."
        )

    def _look_up(self, name: str) -> tuple[str, int | None]:
        for folder in self._folders:
            if (size := self._size(path := join(folder, name))) is not None:
                self._found_beside_list |= folder == self._folders[0] and path != name
                return path, size
        return name, None

    def _where(self, number: int) -> str:
        return f"Line {number:,} of {self._list}"


def _readings(line: str) -> list[_Reading]:
    """The ways to take a line, the most literal first."""
    if is_remote(line.strip()):
        return [_Reading(line.strip(), None)]
    if match := _SIZED.fullmatch(line):
        name, size = match[2], int(match[1])
        if is_remote(name):
            return [_Reading(name.strip(), size)]
        sized = [_Reading(name, size), _Reading(name.strip(), size)]
    else:
        sized = []
    return list(dict.fromkeys([_Reading(line, None), _Reading(line.strip(), None), *sized]))


def _size(path: str) -> int | None:
    if not files.is_on_disk(path):
        try:
            return _FOLDER if path.endswith("/") else files.stat(path).size
        except MissingError:
            return None
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size


def _without_listed_folders(paths: list[str]) -> list[str]:
    """`find` and `du -a` list a folder as well as its files, which must not count twice."""
    if not any(path.endswith("/") for path in paths):
        return paths
    above = set()
    for path in map(os.path.normpath, paths):
        while (path := os.path.dirname(path)) not in above:
            above.add(path)
    return [p for p in paths if not (p.endswith("/") and os.path.normpath(p) in above)]


def _lines(path: str) -> Iterator[str]:
    """One at a time, so that a data file or a bomb is refused before much of it is read."""
    most, room = NAMES.value, RECORD.value
    with files.open_file(path) as file, _decoded(file, path) as text:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if "\0" in line or len(line) == _LONGEST_LINE:
                raise FeedlineError(
                    f"{shown(path)} is not a list of files: line {number:,} is not text, or is too "
                    "long for a name. Pass a data file to the source itself, without file_list."
                )
            if number > most:
                raise too_many_error(f"The list {shown(path)}")
            if (room := room - len(line)) < 0:
                raise too_large_error(path)
            # Lists that were joined end to end have a byte-order mark at each seam.
            name = line.removeprefix("\ufeff").removesuffix("\n")
            yield os.fsdecode(name.encode(errors="surrogateescape"))  # As this locale spells it.


def _decoded(file: Any, path: str) -> io.TextIOWrapper:
    if kind := compression.detect(file.peek(512)[:512], ("gzip", "zstd")):
        file = compression.unpacked(file, kind, path)
    # It goes by the byte-order mark or the first NULs, and nothing in it is particular to JSON.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
