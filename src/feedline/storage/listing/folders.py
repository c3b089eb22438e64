"""What lies in a folder, on a disk or in a bucket. The same tree gives the same order on both."""

import fnmatch
import functools
import glob
import heapq
import os
import re
import stat
from collections.abc import Callable, Iterator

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
    kept = [entry for entry in all_entries(folder) if not is_litter(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str, suffixes: tuple[str, ...]) -> Iterator[os.DirEntry[str]]:
    """Files on disk with these suffixes, by their folder's path and then by name.

    Links to nothing that may stand for folders come too, so that the caller stumbles on them.
    """
    for entry, is_folder in tree(folder):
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
        for file in files_below(folder):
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
        return sorted(path for path in children(folder)[1] if not is_litter(base_name(path)))
    found = entries(on_disk(folder))
    for entry in found:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise FeedlineError(
                f"{shown(entry.path)} is a link to nothing. If it is a class, the labels after it "
                "would shift. Fix the link, or remove it."
            )
    return [entry.path for entry in found if entry.is_dir()]


def files_in(folder: str) -> list[File]:
    """Those of a folder that is not on a disk, less those of the folders in it."""
    return [file for file in children(folder)[0] if not is_litter(base_name(file.path))]


def is_lost(path: str) -> bool:
    """Whether it is a link to nothing that is not named like a file."""
    return not (is_named_like_a_file(path) or not is_on_disk(path) or os.path.exists(path))


def is_named_like_a_file(path: str) -> bool:
    return _FILE_SUFFIX.search(path) is not None


def leads_to_folder(path: str) -> bool:
    """`os.path.isdir` says no to a folder that it cannot reach, whose files would be lost."""
    with disk.explained(path):
        try:
            return stat.S_ISDIR(os.stat(path).st_mode)
        except OSError as error:
            if error.errno not in NO_TARGET:
                raise
    return False


def all_entries(folder: str) -> list[os.DirEntry[str]]:
    with disk.explained(folder), os.scandir(folder) as found:
        return limited(found, f"The folder {shown(folder)}")


def tree(folder: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Each entry below a folder on disk and whether it is one, by its folder's path and name."""
    waiting: list[tuple[str, tuple[str, ...]]] = [(folder, (f"{os.path.realpath(folder)}/",))]
    room = NAMES.value
    while waiting:
        path, above = heapq.heappop(waiting)
        found = entries(path)
        if (room := room - len(found)) < 0:
            raise too_many_error(f"The folder {shown(folder)}")
        for entry in found:
            if is_folder := leads_to_folder(entry.path) if entry.is_symlink() else entry.is_dir():
                real = os.path.join(os.path.realpath(entry.path), "")
                if any(each.startswith(real) for each in above):  # A link back up the tree.
                    continue
                heapq.heappush(waiting, (entry.path, (*above, real)))
            yield entry, is_folder


def children(folder: str) -> tuple[list[File], list[str]]:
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


def files_below(folder: str) -> list[File]:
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


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


@functools.cache
def _matcher(suffixes: tuple[str, ...]) -> Callable[[str], re.Match[str] | None]:
    patterns = [suffix if "*" in suffix else f"*{glob.escape(suffix)}" for suffix in suffixes]
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
