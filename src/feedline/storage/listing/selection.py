"""Refuses a folder or a glob that stands for other files than can have been meant.

Nothing is put right by leaving files out, since a stored state holds the fingerprint of them all.
Files that are named one by one are never refused, so that such a state can go on.
"""

import errno
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.storage import compression, disk
from feedline.storage.files import is_on_disk
from feedline.storage.listing import splits
from feedline.storage.names import CLOUDS, File, is_pipe, location, scheme, shown

NO_TARGET = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_SHARD = re.compile(r"(.*[^0-9])([0-9]{1,9})([-_]?of[-_]?0*([1-9][0-9]{0,5})(?![0-9])[^/]*)")
_SNAPSHOT = re.compile(r"(.*/snapshots/)([0-9a-f]{40})/")  # In Hugging Face's cache.
_COMPRESSED = dict.fromkeys((*compression.SUFFIXES, ".zlib"), "")
_COMPRESSED |= dict.fromkeys((".tgz", ".tbz", ".tbz2", ".txz", ".tzst"), ".tar")


class Selection(NamedTuple):
    """What one name stands for."""

    files: list[File]  # Only a bucket's listing gives their sizes and versions.
    pattern: str | None = None  # The folder, with a slash, or the glob. None for a file's own name.

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]


class SelectionError(FeedlineError):
    def __init__(self, message: str, leave_out: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.leave_out = set(leave_out)  # The paths without which the rest would be sound.


def refusal(pattern: str, cause: str, leave_out: Iterable[str] = ()) -> SelectionError:
    return SelectionError(
        f"{shown(pattern)} {cause}. To read these files as they are, name them one by one, in a "
        "list or with braces.",
        leave_out,
    )


def check(selections: Sequence[Selection]) -> None:
    # To give one folder twice is as deliberate as to name a file twice.
    found = {each.pattern: each for each in selections if each.pattern}
    if not found:
        return
    named = dict.fromkeys(each.files[0].path for each in selections if not each.pattern)
    for pattern, selection in found.items():
        _refuse_mixed_splits(pattern, selection.paths)
        if twins := repeated_folders(selection.files):
            first, second = map(shown, twins[0])
            cause = f"has the same files in {first} and in {second}. Name one of the two"
            repeats = {folder for _, folder in twins}
            raise refusal(pattern, cause, (p for p in selection.paths if _folder(p) in repeats))
    origins = [(path, None) for path in named if not is_pipe(path)]
    every = [*origins, *((path, name) for name, each in found.items() for path in each.paths)]
    _refuse_repeats(every)
    _refuse_incomplete_shards(every)


def identity(path: str, status: os.stat_result) -> Hashable:
    """What all the links to a file share. An empty file has nothing that could come twice."""
    if not (status.st_ino and status.st_size):  # Some mounts of buckets number no files.
        return path
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def repeated_folders(files: Sequence[File]) -> list[tuple[str, str]]:
    """Pairs of one that is read first and its repeat. An upload makes a copy of a linked folder."""
    by_folder = defaultdict(list)
    for path, size, version in files:
        if size > 0 and version and scheme(path) in CLOUDS:
            by_folder[_folder(path)].append((_base(path), size, version))
    # A partition's folder gives its rows a value of their own.
    contents = {name: tuple(each) for name, each in by_folder.items() if "=" not in _base(name)}
    first = {each: folder for folder, each in reversed(contents.items())}
    return [(first[each], folder) for folder, each in contents.items() if first[each] != folder]


def status_of(file: str | os.DirEntry[str]) -> os.stat_result:
    try:
        return os.stat(file) if isinstance(file, str) else file.stat()
    except OSError as error:
        path = os.fspath(file)
        if error.errno in NO_TARGET and os.path.islink(path):
            raise SelectionError(
                f"{shown(path)} is a link to nothing, as when a disk is not mounted, so what it "
                "stands for is missing. Fix the link or remove it, or name the other files one "
                "by one.",
                [path],
            ) from None
        with disk.explained(path):
            raise


def _refuse_mixed_splits(pattern: str, paths: Sequence[str]) -> None:
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - URLs are not paths.
    if found := splits.mixed([path[start:] for path in paths]):
        kept = splits.TRAIN if splits.TRAIN in found else splits.VALIDATION
        ours = found.pop(kept)
        others = [name for names in found.values() for name in names]
        raise refusal(
            pattern,
            f"mixes splits, such as {shown(ours[0])} and {shown(others[0])}. Name one split, with "
            "a glob or by its folder",
            (paths[0][:start] + name for name in others),
        )


def _refuse_repeats(files: Sequence[tuple[str, str | None]]) -> None:
    """`files` are paths, each with the pattern that found it."""
    seen: dict[Hashable, int] = {}
    revisions: dict[str, tuple[str, int]] = {}
    repeats = []
    for number, (path, pattern) in enumerate(files):
        first = seen.setdefault(_unpacked_name(location(path)), number)
        if is_on_disk(path):
            first = min(first, seen.setdefault(identity(path, status_of(path)), number))
        if pattern and "/snapshots/" in path and (snapshot := _SNAPSHOT.match(path)):
            revision, earlier = revisions.setdefault(snapshot[1], (snapshot[2], number))
            if revision != snapshot[2] and files[earlier][1] == pattern:
                first = min(first, earlier)
        if first != number and pattern:
            repeats.append((pattern, files[first][0], path))
    if repeats:
        pattern, original, path = repeats[0]
        how = "which another name gives too" if original == path else f"and also {shown(original)}"
        raise refusal(
            pattern,
            f"stands for {shown(path)}, {how}, so the same samples would come twice. Remove one, "
            "or use a glob that leaves it out",
            (path for _, original, path in repeats if path != original),
        )


def _refuse_incomplete_shards(files: Sequence[tuple[str, str | None]]) -> None:
    paths = {path for path, _ in files}
    # By their name less its number, and then by folder.
    sets: dict[tuple[str, int, str], dict[str, list[_Shard]]] = {}
    totals: dict[str, _Shard] = {}
    for path, pattern in files:
        if "of" not in path or not (match := _SHARD.fullmatch(path)):
            continue
        if path.rpartition(".")[0] in paths:  # An index, which need not lie beside every shard.
            continue
        shard = _Shard(match[1], match[2], match[3], int(match[4]), pattern)
        if int(shard.number) > shard.total:
            continue
        ending = _unpacked_name(shard.end).partition(".")[2].rpartition(".")[2]
        key = _base(shard.start), shard.total, ending
        sets.setdefault(key, {}).setdefault(_folder(path), []).append(shard)
        other = totals.setdefault(f"{pattern} {shard.start} {ending}", shard)
        if pattern and other.total != shard.total:
            raise refusal(
                pattern,
                f"has two sets of shards with one name, as {shown(other.path)} and {shown(path)} "
                "show. Remove the older set, or name one with a glob",
                (p for p in paths if p.startswith(shard.start) and _total(p) == shard.total),
            )
    for (_, total, _), by_folder in sets.items():
        partial = [each for each in by_folder.values() if len({s.number for s in each}) < total]
        together = [shard for each in partial for shard in each]
        is_spread = len({shard.number for shard in together}) == len(together)  # Over folders.
        for shards in [together] if is_spread else partial:
            _refuse_a_gap(shards)


class _Shard(NamedTuple):
    start: str
    number: str
    end: str
    total: int
    pattern: str | None

    @property
    def path(self) -> str:
        return self.start + self.number + self.end

    def would_find(self, number: int) -> bool:
        """Whether its pattern asks for that shard too. A glob may pick some by their numbers."""
        last, name = _base(self.pattern or ""), _base(self.path)
        sibling = _base(f"{self.start}{number:0{len(self.number)}}{self.end}")
        return fnmatch.fnmatchcase(sibling, last) or not fnmatch.fnmatchcase(name, last)


def _refuse_a_gap(shards: Sequence[_Shard]) -> None:
    present = {int(shard.number) for shard in shards}
    for pattern, shard in {shard.pattern: shard for shard in shards}.items():
        if not pattern or len(present) >= shard.total or _names_one_shard(pattern, shard):
            continue
        ends = {0, shard.total}  # They count from 0 or from 1, so only one of these exists.
        lacks_an_end = ends.isdisjoint(present) and all(map(shard.would_find, ends))
        inner = (n for n in range(1, shard.total) if n not in present and shard.would_find(n))
        if (absent := next(inner, None)) is not None or lacks_an_end:
            which = "the first or the last" if absent is None else f"number {absent}"
            raise refusal(
                pattern,
                f"has only {len(present):,} of the {shard.total:,} shards that are named like "
                f"{shown(_base(shard.path))}, and lacks {which}. Copy the rest",
            )


def _names_one_shard(pattern: str, shard: _Shard) -> bool:
    """Braces may make thousands of such globs, none of which needs a search for gaps."""
    return shard.number + shard.end[:4] in _base(pattern)


def _total(path: str) -> int | None:
    return int(match[4]) if (match := _SHARD.fullmatch(path)) else None


def _unpacked_name(path: str) -> str:
    stem, _, suffix = path.rpartition(".")
    plain = _COMPRESSED.get(f".{suffix.lower()}")
    return path if plain is None else stem + plain


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def _base(path: str) -> str:
    return path.rpartition("/")[2]
