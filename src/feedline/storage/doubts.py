"""Warnings that a folder or a glob stands for other files than were probably meant."""

import functools
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence

from feedline.storage import compression
from feedline.storage.names import is_remote, shown

_TRAINING = "train|training"
_HELD_OUT = "test|testing|val|valid|validation|dev|eval"
_SPLIT = re.compile(rf"(?<![a-z])(?:({_TRAINING})|{_HELD_OUT})(?![a-z])")
_SHARD = re.compile(r"(.*[^0-9])([0-9]+)-of-([0-9]{1,9})[^/]*")
_PICKS_NUMBERS = re.compile(r"[0-9][*?]|\[")
_FOLDERS_TO_COMPARE = 256

log = logging.getLogger("feedline")


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def about_files(name: str, paths: Sequence[str]) -> None:
    """`paths` are what the folder or glob `name` stands for."""
    picks_shards = _PICKS_NUMBERS.search(name.rpartition("/")[2])
    gap = None if picks_shards else _gap(paths)
    for doubt in (_splits(paths), _packed_twin(paths), _linked_twin(paths), gap):
        if doubt:
            warn_once(f"{shown(name)} {doubt}.")


def about_a_dead_link(path: str) -> None:
    """Its folder is named, and not itself, since a folder may hold thousands."""
    warn_once(
        f"{shown(os.path.dirname(path))} holds a link to nothing. If that stands for a folder, as "
        "on a disk that is not mounted, its files are not read. `find -xtype l` finds it."
    )


def about_classes(root: str, folders: Sequence[str]) -> None:
    names = [folder.rpartition("/")[2].lower() for folder in folders]
    if all(any(name in words.split("|") for name in names) for words in (_TRAINING, _HELD_OUT)):
        warn_once(
            f"The folders in {shown(root)} look like splits, but each is read as one class. Pass "
            "the folder of one split."
        )


def _splits(paths: Sequence[str]) -> str | None:
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - URLs are not paths.
    examples: dict[bool, str] = {}  # By whether it is for training.
    for path in paths:
        if words := _SPLIT.findall(path[start:].lower()):
            examples.setdefault(bool(words[-1]), path[start:])
            if len(examples) == 2:
                return (
                    f"mixes training data, such as {examples[True]}, with held-out data, such as "
                    f"{examples[False]}. Name one split with a glob or a subfolder; to read "
                    "several, name each in a list"
                )
    return None


def _packed_twin(paths: Sequence[str]) -> str | None:
    packed = {path.rpartition(".")[0] for path in paths if path.endswith(compression.SUFFIXES)}
    if twin := next((path for path in paths if path in packed), None):
        return (
            f"has {shown(twin)} both plain and compressed, so its samples come twice. Remove one, "
            "or name the files with a glob"
        )
    return None


def _linked_twin(paths: Sequence[str]) -> str | None:
    """As with `latest -> v2`, or two snapshots in Hugging Face's cache. One file a folder tells."""
    if is_remote(paths[0]):
        return None
    first: dict[str, str] = {}
    folders = itertools.groupby(paths, lambda path: path.rpartition("/")[0])
    for _, group in itertools.islice(folders, _FOLDERS_TO_COMPARE):
        path = next(group)
        if (other := first.setdefault(os.path.realpath(path), path)) != path:
            return (
                f"reaches one file both as {other} and as {path}, so its samples come twice. "
                "Name one of the folders"
            )
    return None


def _gap(paths: Sequence[str]) -> str | None:
    matches = (_SHARD.fullmatch(path) for path in paths if "-of-" in path)
    shards = {(match[1], int(match[3]), match[2]) for match in matches if match}
    for (start, total), count in sorted(Counter(shard[:2] for shard in shards).items()):
        if count < total:
            return (
                f"has only {count:,} of the {total:,} shards whose names start with "
                f"{start.rpartition('/')[2]!r}. Copy the rest, or name these with braces"
            )
    return None
