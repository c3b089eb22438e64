"""What a pattern with wildcards matches: on a disk, in a bucket or in an archive."""

import fnmatch
import glob
import itertools
import operator
import os
from collections.abc import Iterable

from feedline.storage import disk
from feedline.storage.archives import paths as archives
from feedline.storage.listing.folders import (
    all_entries,
    base_name,
    children,
    files_below,
    is_litter,
    is_lost,
    leads_to_folder,
    subfolders,
    tree,
    unlisted,
)
from feedline.storage.names import (
    File,
    MissingError,
    is_remote,
    is_web,
    limited,
    shown,
)
from feedline.storage.parallel import in_parallel

Matches = tuple[list[File], list[str]]  # Files and folders.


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
        folders = list(filter(leads_to_folder, sorted(paths)))
        files = paths.difference(folders)
    return list(map(unlisted, files | lost)), folders


def _named(folders: list[str], part: str) -> set[str]:
    """A name that exists, such as `set[v2]`, is no pattern. But a `*` is always a wildcard."""
    if "*" in part or not glob.has_magic(part):
        return set()
    return set(filter(os.path.lexists, (os.path.join(folder, part) for folder in folders)))


def _local_matches(folder: str, part: str) -> list[str]:
    if not part:
        return [folder]
    if part == "**":
        return [folder, *(entry.path for entry, _ in tree(folder))]
    if not glob.has_magic(part):
        return [path] if _exists(path := os.path.join(folder, part)) else []
    return [entry.path for entry in all_entries(folder) if _is_match(entry.name, part)]


def _exists(path: str) -> bool:
    try:
        with disk.explained(path):
            os.lstat(path)
    except MissingError:
        return False
    return True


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
        listed = in_parallel(children, folders)
        files = [file for found, _ in listed for file in found]
        folders = [path for _, found in listed for path in found]
        part = _literal_if_there(part, map(base_name, [*folders, *(file.path for file in files)]))
        files = [file for file in files if _is_match(base_name(file.path), part)]
        folders = [path for path in folders if _is_match(base_name(path), part)]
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
    for root, below in zip(roots, in_parallel(files_below, roots), strict=True):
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
