"""Which folders are the classes of some files, or why their labels would mislead."""

import functools
import itertools
import os
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from feedline.core.errors import FeedlineError, UsageError
from feedline.storage.archives import paths as archives
from feedline.storage.files import File, shown
from feedline.storage.listing import listing, selection, splits
from feedline.storage.listing.folders import files_in, has_suffix, is_litter
from feedline.storage.names import location


class Kind(NamedTuple):
    """What the folders hold."""

    field: str  # Also the start of its source's name.
    suffixes: tuple[str, ...]  # The most usual one first.

    @property
    def plural(self) -> str:
        return "sound files" if self.field == "audio" else f"{self.field}s"


SOUNDS = Kind(
    "audio",
    (
        ".wav",
        ".flac",
        ".mp3",
        ".ogg",
        ".oga",
        ".opus",
        ".sph",
        ".m4a",
        ".aac",
        ".aif",
        ".aiff",
        ".au",
    ),
)
VIDEOS = Kind("video", (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".ogv", ".3gp"))


def class_names(classes: Iterable[str]) -> tuple[str, ...]:
    """The argument `classes`, checked. A set's order would differ from one process to the next."""
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset)
    names = tuple(classes) if is_ordered else ()
    are_names = all(isinstance(n, str) and n.strip(".") and "/" not in n for n in names)
    if not (names and are_names and len(set(names)) == len(names)):
        raise UsageError(
            f"classes={classes!r:.200} is not allowed. Pass a list of folders' names, each once, "
            "in the order of their labels."
        )
    return tuple(map(str, names))


def unwrapped(root: str, suffixes: tuple[str, ...], classes: Collection[str] = ()) -> str:
    """People pack the folder that holds the classes. So in an archive, that one is no class."""
    if not (found := archives.split(root)):
        return root
    root, stem = archives.as_folder(root), os.path.basename(location(found[0]))[:-4]
    while len(folders := listing.subfolders(root)) == 1:
        name = os.path.basename(only := folders[0])
        is_class = name in classes or not (name == stem or listing.subfolders(only))
        beside = (os.path.basename(file.path) for file in files_in(root))
        if is_class or any(has_suffix(each, suffixes) for each in beside):
            break
        root = only
    return root


def found_in(root: str, kind: Kind) -> list[str]:
    """The class folders; or if `root` has only images, itself, in the way that `is_flat` knows."""
    root = unwrapped(root, kind.suffixes)
    if not (folders := listing.subfolders(root)):
        if any(listing.walk_files(root, kind.suffixes)):
            return [os.path.join(root, "")]
        raise FeedlineError(
            f"{shown(root)} has no class folders. Lay the {kind.plural} out as "
            f"ROOT/CLASS/NAME{kind.suffixes[0]}, and pass ROOT."
        )
    names = [f"{os.path.basename(folder)}/" for folder in folders]
    if (found := splits.mixed(names)) or splits.are_splits([name[:-1] for name in names]):
        examples = " and ".join(each[0] for each in found.values()) or " and ".join(names[:2])
        raise _refusal(
            kind,
            f"{shown(root)} holds {examples}, which would make a class of a split. Pass the folder "
            "of one split",
        )
    if listing.is_disk_folder(root):
        real = sorted((os.path.join(os.path.realpath(folder), ""), folder) for folder in folders)
        for (outer, first), (inner, second) in itertools.pairwise(real):
            if inner.startswith(outer):
                raise _repeat_error(kind, first, second)
    return folders


def is_flat(folder: str) -> bool:
    """Whether it is a root whose images have no labels. A class's folder ends in its name."""
    return folder.endswith("/")


def named_in(root: str, classes: Sequence[str], kind: Kind) -> list[str]:
    """A class needs no folder, since a bucket keeps none that is empty."""
    root = unwrapped(root, suffixes := kind.suffixes, wanted := set(classes))
    for folder in listing.subfolders(root):
        if os.path.basename(folder) not in wanted and any(listing.walk_files(folder, suffixes)):
            raise FeedlineError(
                f"{shown(folder)} holds {kind.plural}, but classes= does not name it. Add it "
                "there, or move the folder away."
            )
    return [os.path.join(root, name) for name in classes]


def empty_error(folder: str, kind: Kind) -> FeedlineError:
    for other in (VIDEOS, SOUNDS):
        if other != kind and any(listing.walk_files(folder, other.suffixes)):
            return FeedlineError(
                f"{shown(folder)} has no {kind.plural}, but {other.plural}. Use "
                f"fl.{other.field}_folder."
            )
    return _refusal(
        kind,
        f"{shown(folder)} has no {kind.plural}, but would take a label. A copy in a bucket may "
        "lack the folder, and the labels after it would then differ. Remove it if it is no class",
    )


def check_on_disk(folder: str, entries: Sequence[os.DirEntry[str]], kind: Kind) -> None:
    """`entries` are a class's images, whose status has been asked for already."""
    refuse_splits(folder, (entry.path for entry in entries), kind)
    real_folder = functools.cache(lambda path: os.path.join(os.path.realpath(path), ""))
    root, own = real_folder(os.path.dirname(folder)), real_folder(folder)
    seen: dict[Hashable, str] = {}
    for entry in entries:
        path = entry.path
        if (first := seen.setdefault(selection.identity(path, entry.stat()), path)) != path:
            raise _repeat_error(kind, first, path)
        above = path.rpartition("/")[0]
        if entry.is_symlink():
            above = os.path.dirname(os.path.join(above, os.readlink(path)))
        if above != folder and not (place := real_folder(above)).startswith(own):
            other = place.removeprefix(root).partition("/")[0]
            if other and not is_litter(other):
                raise _repeat_error(kind, root + other, path)


def check_in_bucket(folder: str, files: Sequence[File], kind: Kind) -> None:
    refuse_splits(folder, (file.path for file in files), kind)
    if twins := selection.repeated_folders(files):
        raise _repeat_error(kind, *twins[0])


def refuse_splits(folder: str, paths: Iterable[str], kind: Kind) -> None:
    """Only folders count. An image often keeps its name when it is moved to another split."""
    inner = sorted({path[len(folder) + 1 : path.rfind("/") + 1] for path in paths})
    if found := splits.mixed(inner):
        examples = " and ".join(each[0] for each in found.values())
        raise _refusal(
            kind,
            f"{shown(folder)} holds {examples}, so splits would be mixed. Lay the {kind.plural} "
            f"out as SPLIT/CLASS/NAME{kind.suffixes[0]}, and pass the folder of one split",
        )


def _repeat_error(kind: Kind, first: str, second: str) -> FeedlineError:
    return _refusal(
        kind,
        f"{shown(second)} repeats {shown(first)} or a part of it, so {kind.plural} would come "
        "twice. Remove the link or the copy",
    )


def _refusal(kind: Kind, cause: str) -> FeedlineError:
    return FeedlineError(
        f"{cause}. To read the folders as they are, name the classes one by one, as in "
        f"fl.{kind.field}_folder(root, classes=[...])."
    )
