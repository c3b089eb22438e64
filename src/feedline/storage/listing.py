"""From the ways that people name files to a list of paths."""

import glob
import heapq
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from braceexpand import braceexpand

from feedline.core.errors import FeedlineError, UsageError

PathLike = str | os.PathLike[str]
Files = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class FileNames:
    """Names as the user gave them. Nothing is looked up until a worker calls `resolve`."""

    names: tuple[str, ...]
    working_directory: str

    @classmethod
    def of(cls, files: Files) -> Self:
        several = isinstance(files, Iterable) and not isinstance(files, str | bytes)
        names = [_checked(name) for name in files] if several else [_checked(files)]  # type: ignore[union-attr]
        if isinstance(files, set | frozenset):
            names.sort()  # A set's own order differs from one process to the next.
        if not names:
            raise UsageError("The list of files is empty. Check the pattern that made it.")
        return cls(tuple(names), os.getcwd())

    def resolve(self, suffixes: tuple[str, ...]) -> list[str]:
        """Absolute paths. A folder stands for the files below it that end in one of `suffixes`."""
        paths = []
        for name in self.names:
            for path in self._expand(name):
                if not os.path.isdir(path):
                    paths.append(path)
                elif found := list(walk(path, suffixes)):
                    paths += [entry.path for entry in found]
                else:
                    raise FeedlineError(
                        f"The folder {path} has no {' or '.join(suffixes)} files. Check the path, "
                        "or name the files with a glob if they end in another way."
                    )
        return paths

    def _expand(self, name: str) -> Iterator[str]:
        # A name that exists is never a pattern, whatever characters it has.
        for pattern in [name] if os.path.exists(self._absolute(name)) else _braces(name):
            path = self._absolute(pattern)
            if os.path.exists(path):
                yield path
            elif not glob.has_magic(pattern):
                origin = "" if pattern == name else f", from the pattern {name},"
                raise FeedlineError(
                    f"{path}{origin} does not exist. Check the name; with a service, the "
                    "workers must see it at that path."
                )
            elif matches := glob.glob(pattern, root_dir=self.working_directory, recursive=True):
                paths = sorted(set(map(self._absolute, matches)))
                # `a/**` matches both a folder and its files, which must not count twice.
                yield from [path for path in paths if not os.path.isdir(path)] or _outermost(paths)
            else:
                raise FeedlineError(
                    f"No file matches {path}. Check the pattern; with a service, the workers "
                    "must see the files at that path."
                )

    def _absolute(self, name: str) -> str:
        return os.path.join(self.working_directory, name)


def absolute(name: PathLike) -> str:
    return os.path.join(os.getcwd(), _checked(name))


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, less what operating systems and editors leave there."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if entry.name[0] != "." and entry.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str, suffixes: tuple[str, ...]) -> Iterator[os.DirEntry[str]]:
    """Files with these suffixes, in any case, by their folder's path and then by name."""
    waiting: list[tuple[str, tuple[str, ...]]] = [(folder, ())]
    while waiting:
        path, above = heapq.heappop(waiting)
        if (real := os.path.realpath(path)) in above:  # A link back up the tree.
            continue
        for entry in entries(path):
            if entry.is_dir():
                heapq.heappush(waiting, (entry.path, (*above, real)))
            elif entry.name.lower().endswith(suffixes):
                yield entry


def _outermost(folders: list[str]) -> list[str]:
    prefixes = tuple(os.path.join(folder, "") for folder in folders)
    return [f for f in folders if not f.rstrip(os.sep).startswith(prefixes)]


def _braces(name: str) -> Iterable[str]:
    try:
        expanded: Iterable[str] = braceexpand(name, escape=False)
    except ValueError:
        raise FeedlineError(
            f"The braces in {name} do not pair up. Write a range as in train-{{000..127}}.tar."
        ) from None
    return expanded


def _checked(name: object) -> str:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str) or not text:
        raise UsageError(f"{name!r} does not name a file. Pass a str or a Path.")
    if "://" in text or text.startswith("pipe:"):
        scheme = text.partition(":")[0]
        raise UsageError(f"Feedline reads files on disk, not {scheme}: URLs. Pass a path.")
    return os.path.expanduser(text)
