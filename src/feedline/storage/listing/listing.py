"""From the ways that people name files to a list of paths."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import NAMES
from feedline.storage import files as storage
from feedline.storage.archives import paths as archives
from feedline.storage.listing import braces, selection
from feedline.storage.listing.folders import (
    entries,
    has_suffix,
    is_disk_folder,
    subfolders,
    unlisted,
    walk,
    walk_files,
)
from feedline.storage.listing.globs import matches
from feedline.storage.listing.list_files import read_list
from feedline.storage.listing.selection import Selection
from feedline.storage.names import (
    File,
    MissingError,
    is_pipe,
    is_remote,
    is_web,
    limited,
    missing_error,
    on_disk,
    public_name,
    shown,
    too_many_error,
)

__all__ = [
    "FileNames",
    "Files",
    "PathLike",
    "absolute",
    "entries",
    "is_disk_folder",
    "subfolders",
    "walk",
    "walk_files",
]

PathLike = str | os.PathLike[str]

_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # But not within an IPv6 address.
_VARIABLE = re.compile(r"\$\{(\w+)\}")


@dataclass(frozen=True)
class FileNames:
    """Names as the user gave them. Nothing is looked up until a worker calls `resolve`."""

    names: tuple[str, ...]
    working_directory: str
    origin: Literal["program", "data", "list"] = "program"  # For "list", `names` are the lists.

    def __repr__(self) -> str:
        return f"FileNames({list(map(shown, self.names))}, origin={self.origin!r})"

    @classmethod
    def of(cls, files: "Files") -> "FileNames":
        if isinstance(files, FileNames):
            return files
        if isinstance(files, str):
            names = [_checked(name) for name in _split(files)]
        elif isinstance(files, Iterable) and not isinstance(files, bytes):
            names = limited(map(_checked, files), "The list of files")
        else:
            names = [_checked(files)]
        if isinstance(files, set | frozenset):
            names.sort()  # A set's own order differs from one process to the next.
        if not names:
            raise UsageError("The list of files is empty. Check the pattern that made it.")
        return cls(tuple(names), os.getcwd())

    @classmethod
    def literal(cls, names: Iterable[PathLike], working_directory: str) -> "FileNames":
        """Names that come from data: no command is run, and no variable is put in."""
        return cls(tuple(_not_a_pipe(_checked(name)) for name in names), working_directory, "data")

    @classmethod
    def listed_in(cls, path: PathLike) -> "FileNames":
        return cls((_not_a_pipe(_checked(path)),), os.getcwd(), "list")

    @property
    def has_pipe(self) -> bool:
        return any(map(is_pipe, self.names))

    def resolve(self, suffixes: tuple[str, ...]) -> list[str]:
        """Absolute paths and URLs. A folder stands for the files below it with these suffixes."""
        return checked_paths(self.select(suffixes))

    def select(self, suffixes: tuple[str, ...]) -> list[Selection]:
        """What each name stands for, whether or not that can have been meant."""
        if self.origin == "list":
            listed = read_list(self._absolute(self.names[0]), self.working_directory)
            found = (_file_or_folder(name, suffixes) for name in listed)
            return _limited(found, f"With its folders, the list {shown(self.names[0])}")
        subject = f"The source of {shown(self.names[0])[:300]}" if self.names else ""
        pairs = ((name, each) for name in self.names for each in self._alternatives(name))
        names = limited(pairs, subject)
        folders = _folders_in_buckets([each for _, each in names], suffixes)
        groups = (
            self._expand(f"{each}/" if each in folders else each, name, suffixes)
            for name, each in names
        )
        return _limited(groups, subject)

    def _alternatives(self, name: str) -> Iterable[str]:
        # A name that exists is never a pattern, whatever characters it has.
        if "{" not in name and "}" not in name:
            return [name]
        exact = self.origin == "data" if is_remote(name) else os.path.exists(self._absolute(name))
        if exact:
            return [name]
        return braces.expand(name) if is_pipe(name) else map(_not_a_pipe, braces.expand(name))

    def _expand(self, pattern: str, name: str, suffixes: tuple[str, ...]) -> Selection:
        if is_pipe(pattern):
            return _one(pattern)
        path = self._absolute(pattern)
        if inside := archives.member(path):
            if selected := _in_archive(*inside, suffixes):
                return selected
        elif is_remote(path):
            if not _is_remote_glob(path) or (self.origin == "data" and "*" not in path):
                return _file_or_folder(path, suffixes)
        elif os.path.exists(path):
            return _inside(path, suffixes) if os.path.isdir(path) else _file(path, suffixes)
        elif archives.split(path):  # With a slash at its end.
            return _inside(path, suffixes)
        elif not glob.has_magic(pattern):
            raise missing_error(
                path, "" if pattern == name else f", from the pattern {shown(name)},"
            )
        files, folders = matches(pattern, self.working_directory)
        # An archive among other matches may well be the one that they were unpacked from.
        if not folders and all(_stands_for_folder(file.path, suffixes) for file in files):
            files, folders = [], [file.path for file in files]
        if found := _with_folders(files, folders, suffixes):
            return Selection(found, path)
        raise MissingError(
            f"No file matches {shown(path)}. Check the pattern; with a service, the workers "
            "must see the files at that path."
        )

    def _absolute(self, name: str) -> str:
        return name if is_remote(name) else os.path.join(self.working_directory, name)


Files = PathLike | Iterable[PathLike] | FileNames


def absolute(name: PathLike) -> str:
    path = _not_a_pipe(_checked(name))
    return path if is_remote(path) else os.path.join(os.getcwd(), path)


def checked_paths(selections: Sequence[Selection]) -> list[str]:
    selection.check(selections)
    return [file.path for each in selections for file in each.files]


def _limited(selections: Iterable[Selection], subject: str) -> list[Selection]:
    kept, room = [], NAMES.value
    for each in selections:
        if (room := room - len(each.files)) < 0:
            raise too_many_error(subject)
        kept.append(each)
    return kept


def _one(path: str) -> Selection:
    return Selection([unlisted(path)])


def _file_or_folder(path: str, suffixes: tuple[str, ...]) -> Selection:
    is_folder = (public_name(path) if is_web(path) else path).endswith("/")
    return _inside(path, suffixes) if is_folder else _file(path, suffixes)


def _file(path: str, suffixes: tuple[str, ...]) -> Selection:
    return _inside(path, suffixes) if _stands_for_folder(path, suffixes) else _one(path)


def _stands_for_folder(path: str, suffixes: tuple[str, ...]) -> bool:
    """An archive does, unless the source takes any kind of file."""
    return bool(suffixes) and archives.is_named_as_one(path) and archives.is_archive(path)


def _in_archive(path: str, name: str, suffixes: tuple[str, ...]) -> Selection | None:
    """None for a pattern."""
    from feedline.storage.archives.archive import opened

    if (archive := opened(path)).find([name]) != [-1]:
        return _file(archives.joined(path, name), suffixes)
    if archive.is_folder(name):
        return _inside(archives.joined(path, name), suffixes)
    if glob.has_magic(name):
        return None
    raise archive.missing_error(name)


def _inside(folder: str, suffixes: tuple[str, ...]) -> Selection:
    if not (found := list(walk_files(folder, suffixes))):
        raise _empty_error(folder, suffixes)
    return Selection(found, os.path.join(archives.as_folder(folder), ""))


def _empty_error(folder: str, suffixes: tuple[str, ...]) -> FeedlineError:
    kind = f"{' or '.join(suffixes[:2])} " if suffixes else ""
    return (MissingError if is_remote(folder) else FeedlineError)(
        f"The folder {shown(folder)} has no {kind}files{', or the like' * (len(suffixes) > 2)}. "
        "Check the path, or name the files with a glob if they end in another way."
    )


def _with_folders(files: list[File], folders: list[str], suffixes: tuple[str, ...]) -> list[File]:
    """A glob's matches in order, each folder replaced by those of its files that are not there."""
    matched, all_folders = {file.path: file for file in files}, set(folders)
    # `a/**` matches a folder and all that is in it, which must not count twice.
    outermost = {folder for folder in folders if all_folders.isdisjoint(_parents(folder))}
    endings = tuple({os.path.splitext(path)[1].lower() for path in matched} - {""})
    kept = []
    for path in sorted(matched.keys() | outermost):
        if path in matched:
            kept.append(matched[path])
        if path in outermost:
            found = list(walk_files(path, suffixes))
            # A folder of logs may match too. But one of files like the others would be lost.
            alike = walk_files(path, endings) if endings and not found else ()
            if not (found or files) or any(each.path not in matched for each in alike):
                raise _empty_error(path, suffixes)
            kept += [each for each in found if each.path not in matched]
    return kept


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _folders_in_buckets(names: list[str], suffixes: tuple[str, ...]) -> set[str]:
    """Which URLs are folders, though no slash ends them. Many files cost one request."""
    ambiguous = [
        name
        for name in names
        if is_remote(name)
        and not archives.member(name)
        and not (is_web(name) or name.endswith("/") or _is_remote_glob(name))
        and (len(names) == 1 or not _looks_like_a_file(name.rpartition("/")[2], suffixes))
    ]
    if not ambiguous or not _is_folder(ambiguous[0]):
        return set()
    answers = [True, *storage.in_parallel(_is_folder, ambiguous[1:])]
    return {name for name, answer in zip(ambiguous, answers, strict=True) if answer}


def _looks_like_a_file(name: str, suffixes: tuple[str, ...]) -> bool:
    return has_suffix(name, suffixes) if suffixes else "." in name


def _is_folder(url: str) -> bool:
    from feedline.storage.remote import remote

    return remote.is_folder(url)


def _is_remote_glob(url: str) -> bool:
    path = url.partition("://")[2].partition("/")[2]
    return "*" in path.partition("?")[0] if is_web(url) else glob.has_magic(path)


def _split(text: str) -> list[str]:
    """WebDataset's `a::b`, and its `${X}` for the variable WDS_X."""
    if ("::" not in text and "${" not in text) or os.path.exists(text):
        return [text]

    def substituted(name: str) -> str:
        def value(match: re.Match[str]) -> str:
            if (found := os.environ.get(f"WDS_{match[1]}")) is None and not is_pipe(name):
                raise UsageError(
                    f"{shown(name)} has {match[0]}, which stands for the variable WDS_{match[1]}, "
                    "but that is not set. Set it, or write the name in full."
                )
            return match[0] if found is None else found  # The worker's shell may know it.

        return _VARIABLE.sub(value, name)

    return [substituted(name) for name in _SEPARATOR.split(text)]


def _checked(name: object) -> str:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if isinstance(name, FileNames):
        raise UsageError("A file_list cannot be one of several names. Join datasets with concat.")
    if not isinstance(text, str) or not text:
        what = type(name).__name__ if text else repr(name)  # Its value might hold a secret.
        raise UsageError(f"{what} does not name a file. Pass a str or a Path.")
    if not isinstance(name, str) and re.match(r"(https?|s3|gs|az):/", text):
        raise UsageError(
            f"Path() has dropped a slash from a {text.partition(':')[0]}:// URL. Pass it as a str."
        )
    return text if is_pipe(text) or is_remote(text) else os.path.expanduser(on_disk(text))


def _not_a_pipe(name: str) -> str:
    if is_pipe(name):
        raise UsageError(
            f"{shown(name)} is a command, which runs only if the program itself gives it to a "
            "source of files. Name a file or a URL here."
        )
    return name
