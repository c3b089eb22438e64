"""Which of the files under a path are the wanted split, or why none are."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.core.errors import FeedlineError
from feedline.presets import layouts
from feedline.presets.layouts import LAYOUTS, SHARDED, UNLABELLED, Found, base_name
from feedline.presets.origin import TEST, TRAIN, VALIDATION, Origin, split_at_end, version_in
from feedline.storage import doubts
from feedline.storage.listing import FileNames
from feedline.storage.names import MissingError, is_remote, is_web, join, shown

_KINDS = {
    "idx": "idx files",
    "cifar": "CIFAR's batches",
    "npz": "Keras's .npz",
    "archive": "CIFAR's archives",
}
_NAMES_SHOWN = 6


class AbsentError(FeedlineError):
    """The split is not there, so a download could help."""


@dataclass(frozen=True)
class Wanted:
    title: str  # The recipe's name, for messages.
    origin: Origin
    files: FileNames
    split: str
    mirrors: tuple[str, ...] = ()  # If there are any, what is absent is downloaded.

    @property
    def path(self) -> str:
        return join(self.files.working_directory, self.files.names[0])


def find(wanted: Wanted) -> Found:
    try:
        is_folder = len(wanted.files.names) == 1 and _is_folder(wanted.path)
        if is_folder:
            seen = [path for group in layouts.children(wanted.path) for path in group]
            found = list(layouts.in_folder(wanted.path, wanted.origin))
        else:
            seen = wanted.files.resolve(())
            found = list(layouts.among_files(seen, wanted.origin))
    except MissingError as error:
        raise AbsentError(f"{error}{_or_download(wanted)}") from None
    # Beside `mnist-test`, `fashion_mnist-train` is not the other split.
    own = [each for each in found if each.split and not each.is_foreign]
    # A folder for downloads holds other data too.
    kept = own if wanted.mirrors or _labelled(own) else found
    if not (usable := _of_split(wanted, _labelled(kept))):
        hints = _or_foreign(wanted, found) + _or_download(wanted)
        raise AbsentError(_why_absent(wanted, kept, seen) + hints)
    best = _best(wanted, usable, is_folder)
    if best.split is None:
        _check_unnamed(wanted)
    if best.layout in SHARDED and (is_folder or glob.has_magic(wanted.path)):
        doubts.about_files(wanted.path, best.paths)
    return best


def _is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    from feedline.storage import remote

    return not (is_web(path) or glob.has_magic(path)) and remote.is_folder(path.rstrip("/"))


def _labelled(found: Sequence[Found]) -> list[Found]:
    return [each for each in found if each.layout != UNLABELLED]


def _of_split(wanted: Wanted, found: Sequence[Found]) -> list[Found]:
    """Files that name no split count only if none does: beside others they could be either."""
    if not any(each.split for each in found):
        return list(found)
    stand_in = wanted.split == TEST and wanted.origin.test_is_validation
    for split in (VALIDATION, TEST) if stand_in else (wanted.split,):
        if chosen := [each for each in found if each.split == split]:
            return chosen
    return []


def _best(wanted: Wanted, found: Sequence[Found], was_searched: bool) -> Found:
    def rank(each: Found) -> tuple[object, ...]:
        version = version_in(base_name(os.path.dirname(each.paths[0])))
        return not each.is_foreign, -LAYOUTS.index(each.layout), version

    best = max(found, key=rank)
    rivals = [each for each in found if rank(each) == rank(best) and each is not best]
    # A search enters only this data set's folders, where files that are read whole are copies.
    if rivals and not (was_searched and best.layout in _KINDS and not best.is_foreign):
        raise FeedlineError(
            f"Both {shown(best.paths[0])} and {shown(rivals[0].paths[0])} could be the split "
            f"{wanted.split!r} of {wanted.title}. Pass the folder of one, or a glob for its files."
        )
    return best


def _check_unnamed(wanted: Wanted) -> None:
    path, named = shown(wanted.path), split_at_end(base_name(wanted.path))
    if named and named not in ((TRAIN,) if wanted.split == TRAIN else (VALIDATION, TEST)):
        raise FeedlineError(
            f"By its name {path} holds the split {named!r}, but {wanted.split!r} is wanted. Pass "
            "the folder above it, or that of the other split."
        )
    above = split_at_end(base_name(os.path.dirname(wanted.path.rstrip("/"))))  # As in val/images.
    if not named and wanted.split == TRAIN and above not in (None, TRAIN):
        doubts.warn_once(
            f"All of {path} is read as {TRAIN!r}, though it lies in a folder that is called after "
            f"the split {above!r}. Make sure that evaluation reads other files."
        )
    if not named and wanted.split != TRAIN:
        doubts.warn_once(
            f"No name in {path} says which split it holds, so all of it is read as "
            f"{wanted.split!r}. Make sure that training reads other files."
        )


def _why_absent(wanted: Wanted, found: Sequence[Found], seen: Sequence[str]) -> str:
    start = f"{shown(wanted.path)} has no split {wanted.split!r} of {wanted.title}"
    if raw := _of_split(wanted, [each for each in found if each.layout == UNLABELLED]):
        return (
            f"{start} with labels: {shown(raw[0].paths[0])} holds images that are not sorted by "
            "class. Lay them out as SPLIT/CLASS/NAME.jpg, with every archive unpacked."
        )
    if others := {each.split: each.paths[0] for each in reversed(found) if each.split}:
        listed = " and ".join(f"{split!r} ({shown(others[split])})" for split in sorted(others))
        return f"{start}, only {listed}. Ask for a split that is there, or add this one's files."
    names = sorted(map(base_name, seen))
    more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
    holds = f"it has {', '.join(names[:_NAMES_SHOWN])}{more}" if names else "it is empty"
    kinds = [_KINDS[layout] for layout in wanted.origin.whole_layouts]
    return (
        f"{start}, nor any other: {holds}. Pass the folder that holds its "
        f"{', '.join([*kinds, 'TFRecords', 'WebDataset shards'])} or class folders."
    )


def _or_foreign(wanted: Wanted, found: Sequence[Found]) -> str:
    if foreign := _of_split(wanted, [each for each in _labelled(found) if each.is_foreign]):
        return f" To read files such as {shown(foreign[0].paths[0])}, name them with a glob."
    return ""


def _or_download(wanted: Wanted) -> str:
    return " Or pass download=True." if wanted.origin.downloads and not wanted.mirrors else ""
