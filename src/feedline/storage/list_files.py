"""Text files that name other files, one a line, each perhaps after its size in bytes."""

import codecs
import io
import os
import re
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.storage import compression, files
from feedline.storage.names import MissingError, is_pipe, is_remote, join, shown

_SIZED = re.compile(r"\s*([0-9]{1,19})[ \t]+(\S.*)", re.DOTALL)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOLDER = -1  # In place of a size.


class _Reading(NamedTuple):
    """One way to take a line."""

    name: str
    size: int | None


def read_list(path: str, working_directory: str) -> list[str]:
    """The whole paths and URLs that a list names, in its order. A folder's ends in a slash."""
    lines = [(n, line) for n, line in enumerate(_lines(path), 1) if line.strip()]
    if not lines:
        raise FeedlineError(f"The list {shown(path)} is empty. Write one file's name on each line.")
    finder = _Finder(path, working_directory)
    found = [finder.find(*lines[0])]  # Alone, since it settles where a remote list's files lie.
    if is_remote(path) or is_remote(found[0] or ""):
        found += files.in_parallel(lambda line: finder.find(*line), lines[1:])
    else:
        found += [finder.find(*line) for line in lines[1:]]
    return _without_listed_folders([name for name in found if name is not None])


class _Finder:
    def __init__(self, path: str, working_directory: str) -> None:
        self._list = shown(path)
        folder = (path.partition("?")[0] if is_remote(path) else path).rpartition("/")[0] or "/"
        self._folders = list(dict.fromkeys([folder, working_directory]))
        self._found_beside_list = False

    def find(self, number: int, line: str) -> str | None:
        """The file that a line names, or None for a line that only sums the others."""
        where = f"Line {number:,} of {self._list}"
        readings = _readings(line)
        if any(is_pipe(reading.name) for reading in readings):
            raise FeedlineError(
                f"{where} is a pipe: command, which runs only if the program itself names it. "
                "Pass such commands to the source as a Python list."
            )
        mismatch = None
        sized = readings[-1].size is not None
        # On a disk the whole line wins. Elsewhere each try is a request, so the likely one leads.
        for name, listed in readings[::-1] if sized and is_remote(self._folders[0]) else readings:
            for folder in self._folders:
                path = join(folder, name)
                if is_remote(path) and not sized and (is_remote(name) or self._found_beside_list):
                    return path
                if (size := _size(path)) is None:
                    continue
                if size == _FOLDER:
                    return os.path.join(path, "")
                if listed in (None, size):
                    self._found_beside_list |= folder == self._folders[0] and not is_remote(name)
                    return path
                mismatch = mismatch or (
                    f"{where} gives {shown(path)} {listed:,} bytes, but it has {size:,}. If the "
                    "file is right, make the list again, with `wc -c` or `du -b`, or leave the "
                    "sizes out."
                )
                break
        if mismatch:
            raise FeedlineError(mismatch)
        name = readings[-1].name
        if (sized and name == "total") or line.lstrip().startswith("#"):
            return None
        whole = is_remote(name) or os.path.isabs(name)
        places = "" if whole else f" in {' or '.join(map(shown, self._folders))}"
        raise MissingError(
            f"{where} names {shown(name)[:300]!r}, which does not exist{places}. Write one name "
            "on each line, perhaps after its size; with a service, the workers must see the files."
        )


def _readings(line: str) -> list[_Reading]:
    """The ways to take a line, the most literal first."""
    if is_remote(line.strip()):
        return [_Reading(line.strip(), None)]
    readings = [_Reading(line, None), _Reading(line.strip(), None)]
    if match := _SIZED.fullmatch(line):
        name, size = match[2], int(match[1])
        readings += [_Reading(name, size)] * (not is_remote(name)) + [_Reading(name.strip(), size)]
    return list(dict.fromkeys(readings))


def _size(path: str) -> int | None:
    if is_remote(path):
        try:
            return _FOLDER if path.endswith("/") else files.stat(path).size
        except MissingError:
            return None
    if os.path.isdir(path):
        return _FOLDER
    return os.path.getsize(path) if os.path.exists(path) else None


def _without_listed_folders(paths: list[str]) -> list[str]:
    """`find` and `du -a` list a folder as well as its files, which must not count twice."""
    if not any(path.endswith("/") for path in paths):
        return paths
    above = set()
    for path in map(os.path.normpath, paths):
        while (path := os.path.dirname(path)) not in above:
            above.add(path)
    return [p for p in paths if not (p.endswith("/") and os.path.normpath(p) in above)]


def _lines(path: str) -> list[str]:
    (data,) = files.read_files([path])
    if kind := compression.detect(data[:512], ("gzip", "zstd")):
        data = compression.unpacked(io.BytesIO(data), kind, path).read()
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2] and b"\0\0" not in data[:4]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    text = data.decode(encoding, "replace") if encoding else os.fsdecode(data)
    if "\0" in text:
        raise FeedlineError(
            f"{shown(path)} is not a list of files: it starts with {data[:20]!r} and is not text. "
            "Pass a data file to the source itself, without file_list."
        )
    # Lists that were joined end to end have a byte-order mark at each seam.
    return [line.removeprefix("\ufeff") for line in re.split(r"\r*\n|\r", text)]
