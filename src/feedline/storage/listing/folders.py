"""What lies in a folder, on a disk or in a bucket. The same tree gives the same order on both."""

import fnmatch
import functools
import glob
import heapq
import itertools
import operator
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES
from feedline.storage import disk
from feedline.storage.archives import paths as archives
from feedline.storage.files import is_on_disk
from feedline.storage.listing.selection import NO_TARGET
from feedline.storage.names import (
    UNKNOWN_SIZE,
    File,
    MissingError,
    is_remote,
    is_web,
    limited,
    on_disk,
    shown,
    too_many_error,
)
from feedline.storage.parallel import in_parallel

Matches = tuple[list[File], list[str]]  # Files and folders.

_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")
_LITTER = frozenset(
    {
        *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "lost+found"),
        *("@eadir", "#recycle", "#snapshot"),  # Synology's thumbnails, and old copies.
        *("_success", "_temporary"),  # Spark's mark, and what its unfinished tasks wrote.
    }
)


def is_litter(name: str) -> bool:
    """Whether a name is hidden, or is one that systems and tools leave beside people's files."""
    return name.startswith(".") or name.lower() in _LITTER or name.endswith("_$folder$")


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    """`suffixes` are endings, or patterns with a `*`, of a base name in lower case. () is any."""
    return not suffixes or _matcher(suffixes)(name.lower()) is not None


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What a folder on disk holds, by name, less the litter."""
    kept = [entry for entry in _all_entries(folder) if not is_litter(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str, suffixes: tuple[str, ...]) -> Iterator[os.DirEntry[str]]:
    """Files on disk with these suffixes, by their folder's path and then by name.

    Links to nothing that may stand for folders come too, so that the caller stumbles on them.
    """
    for entry, is_folder in _tree(folder):
        if not is_folder and (
            has_suffix(entry.name, suffixes) or (entry.is_symlink() and is_lost(entry.path))
        ):
            yield entry


def walk_files(folder: str, suffixes: tuple[str, ...]) -> Iterator[File]:
    """As `walk`, for any scheme. Only a disk tells no sizes.

    Each path starts with `folder`, as `archives.as_folder` spells it.
    """
    if not is_disk_folder(folder := archives.as_folder(folder)):
        start = len(folder.rstrip("/")) + 1
        for file in _below(folder):
            names = file.path[start:].split("/")
            if has_suffix(names[-1], suffixes) and not any(map(is_litter, names)):
                yield file
    else:
        yield from (unlisted(entry.path) for entry in walk(on_disk(folder), suffixes))


def is_disk_folder(folder: str) -> bool:
    """Whether the system lists it, and not a server or an archive."""
    return not (is_remote(folder) or archives.split(folder))


def unlisted(path: str) -> File:
    return File(path, UNKNOWN_SIZE, "")


def subfolders(folder: str) -> list[str]:
    """The paths of the folders in a folder of any scheme, by name."""
    if not is_disk_folder(folder):
        return sorted(path for path in _children(folder)[1] if not is_litter(_base(path)))
    found = entries(on_disk(folder))
    for entry in found:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise FeedlineError(
                f"{shown(entry.path)} is a link to nothing. If it is a class, the labels after it "
                "would shift. Mend the link, or remove it."
            )
    return [entry.path for entry in found if entry.is_dir()]


def files_in(folder: str) -> list[File]:
    """Those of a folder that is not on a disk, less those of the folders in it."""
    return [file for file in _children(folder)[0] if not is_litter(_base(file.path))]


def matches(pattern: str, working_directory: str) -> Matches:
    """The files, as `walk_files` gives them, and the folders. No wildcard matches litter."""
    if found := _archive_matches(pattern, working_directory):
        return found
    if not is_remote(pattern):
        return _disk_matches(pattern, working_directory)
    start, _, rest = pattern.partition("://")
    host, *parts = rest.split("/")
    return _listed_matches([f"{start}://{host}"], parts)


def _archive_matches(pattern: str, working_directory: str) -> Matches | None:
    """None unless the pattern leads into archives, whose own names may have wildcards too."""
    for outer, inner in filter(operator.itemgetter(1), archives.readings(pattern)):
        path = outer if is_remote(outer) else os.path.join(working_directory, outer)
        if archives.is_archive(path) or (is_web(path) and "*" not in path):
            return _matches_within(archives.joined(path), inner)
        files, folders = matches(outer, working_directory) if glob.has_magic(outer) else ([], [])
        if files:
            roots = [file.path for file in files] + list(filter(is_remote, folders))
            found = [_matches_within(root, inner) for root in roots]
            found += [_disk_matches(inner, each) for each in folders if not is_remote(each)]
            return [f for each, _ in found for f in each], [f for _, each in found for f in each]
    return None


def _matches_within(archive: str, pattern: str) -> Matches:
    """A pattern, like a name, may leave out a folder that has no sibling."""
    found = _listed_matches([archive], pattern.split("/"))
    if not any(found) and len(inner := subfolders(archive)) == 1:
        return _matches_within(inner[0], pattern)
    return found


def _disk_matches(pattern: str, working_directory: str) -> Matches:
    # `glob.glob` would pass over a folder that it cannot read, and follow links in circles.
    files: set[str] = set()
    lost: set[str] = set()
    folders = ["/" if os.path.isabs(pattern) else working_directory]
    for part in pattern.split("/"):
        lost.update(filter(is_lost, files))
        found = (path for folder in folders for path in _local_matches(folder, part))
        paths = _named(folders, part) or set(limited(found, f"The pattern {shown(pattern)}"))
        folders = list(filter(_is_folder, sorted(paths)))
        files = paths.difference(folders)
    return list(map(unlisted, files | lost)), folders


def is_lost(path: str) -> bool:
    """Whether it is a link to nothing that is not named like a file."""
    return not (is_named_like_a_file(path) or not is_on_disk(path) or os.path.exists(path))


def is_named_like_a_file(path: str) -> bool:
    return _FILE_SUFFIX.search(path) is not None


def _named(folders: list[str], part: str) -> set[str]:
    """A name that exists, such as `set[v2]`, is no pattern. But a `*` is always a wildcard."""
    if "*" in part or not glob.has_magic(part):
        return set()
    return set(filter(os.path.lexists, (os.path.join(folder, part) for folder in folders)))


def _local_matches(folder: str, part: str) -> list[str]:
    if not part:
        return [folder]
    if part == "**":
        return [folder, *(entry.path for entry, _ in _tree(folder))]
    if not glob.has_magic(part):
        return [path] if _exists(path := os.path.join(folder, part)) else []
    return [entry.path for entry in _all_entries(folder) if _is_match(entry.name, part)]


def _exists(path: str) -> bool:
    try:
        with disk.explained(path):
            os.lstat(path)
    except MissingError:
        return False
    return True


def _is_folder(path: str) -> bool:
    """`os.path.isdir` says no to a folder that it cannot reach, whose files would be lost."""
    with disk.explained(path):
        try:
            return stat.S_ISDIR(os.stat(path).st_mode)
        except OSError as error:
            if error.errno not in NO_TARGET:
                raise
    return False


def _all_entries(folder: str) -> list[os.DirEntry[str]]:
    with disk.explained(folder), os.scandir(folder) as found:
        return limited(found, f"The folder {shown(folder)}")


def _tree(folder: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Each entry below a folder on disk and whether it is one, by its folder's path and name."""
    waiting: list[tuple[str, tuple[str, ...]]] = [(folder, (f"{os.path.realpath(folder)}/",))]
    room = NAMES.value
    while waiting:
        path, above = heapq.heappop(waiting)
        found = entries(path)
        if (room := room - len(found)) < 0:
            raise too_many_error(f"The folder {shown(folder)}")
        for entry in found:
            if is_folder := _is_folder(entry.path) if entry.is_symlink() else entry.is_dir():
                real = os.path.join(os.path.realpath(entry.path), "")
                if any(each.startswith(real) for each in above):  # A link back up the tree.
                    continue
                heapq.heappush(waiting, (entry.path, (*above, real)))
            yield entry, is_folder


def _listed_matches(roots: list[str], parts: list[str]) -> Matches:
    literal = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    folders = ["/".join([root, *parts[:literal]]) for root in roots]
    files: list[File] = []
    for number, part in enumerate(parts[literal:], literal):
        if part == "**":  # One listing of all below costs less than one for each folder.
            return _deep_matches(folders, parts[number:])
        if not part:
            files = []
            continue
        listed = in_parallel(_children, folders)
        files = [file for found, _ in listed for file in found]
        folders = [path for _, found in listed for path in found]
        part = _literal_if_there(part, map(_base, [*folders, *(file.path for file in files)]))
        files = [file for file in files if _is_match(_base(file.path), part)]
        folders = [path for path in folders if _is_match(_base(path), part)]
    return files, folders


def _literal_if_there(part: str, names: Iterable[str]) -> str:
    """A name that exists is never a pattern, whatever characters it has."""
    return glob.escape(part) if part != "**" and part in names else part


def _is_match(name: str, part: str) -> bool:
    is_asked_for = name == part or part.startswith(".")
    return fnmatch.fnmatchcase(name, part) and (is_asked_for or not is_litter(name))


def _deep_matches(roots: list[str], parts: list[str]) -> tuple[list[File], list[str]]:
    files = []
    folders: set[str] = set()
    only_folders, parts = not parts[-1], [part for part in parts if part]
    for root, below in zip(roots, in_parallel(_below, roots), strict=True):
        routes = {tuple(file.path[len(root) + 1 :].split("/")): file for file in below}
        above = {names[:depth] for names in routes for depth in range(len(names))}
        wanted = [_literal_if_there(part, itertools.chain.from_iterable(routes)) for part in parts]
        if not only_folders:
            files += [file for names, file in routes.items() if _fits(names, wanted)]
        folders.update("/".join([root, *names]) for names in above if _fits(names, wanted))
    return files, list(folders)


def _fits(names: tuple[str, ...], parts: list[str]) -> bool:
    if not parts:
        return not names
    if parts[0] == "**":
        if _fits(names, parts[1:]):
            return True
        return bool(names) and not is_litter(names[0]) and _fits(names[1:], parts)
    return bool(names) and _is_match(names[0], parts[0]) and _fits(names[1:], parts[1:])


def _children(folder: str) -> tuple[list[File], list[str]]:
    files, folders = _listed(folder.rstrip("/"), deep=False)
    markers = set(folders)
    return [file for file in files if file.size or file.path not in markers], folders


def _listed(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    # A web server lists nothing, so there the archive's own error says most.
    if found := archives.split(url) or (is_web(url) and next(iter(archives.readings(url)), None)):
        from feedline.storage.archives.archive import opened

        return opened(found[0]).list_folder(found[1], deep=deep)
    from feedline.storage.remote import remote

    files, folders = remote.list_folder(url, deep=deep)
    if len(files) + len(folders) > NAMES.value:
        raise too_many_error(f"The folder {shown(url)}")
    return files, folders


def _below(folder: str) -> list[File]:
    folder = folder.rstrip("/")
    try:
        files, _ = _listed(folder, deep=True)
    except MissingError:
        if is_web(folder):
            raise
        return []
    # Consoles mark a folder with an empty object of its name.
    markers: set[str] = set()
    for path in {file.path.rpartition("/")[0] for file in files}:
        while len(path) > len(folder) and path not in markers:
            markers.add(path)
            path = path.rpartition("/")[0]
    kept = [file for file in files if file.size or file.path not in markers]
    return sorted(kept, key=lambda file: file.path.rpartition("/"))


def _base(path: str) -> str:
    return path.rpartition("/")[2]


@functools.cache
def _matcher(suffixes: tuple[str, ...]) -> Callable[[str], re.Match[str] | None]:
    patterns = [suffix if "*" in suffix else f"*{glob.escape(suffix)}" for suffix in suffixes]
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
