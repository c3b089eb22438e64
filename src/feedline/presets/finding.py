"""Which of the files under a path are the wanted split, or why none are."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass

from feedline.core.errors import FeedlineError
from feedline.presets import layouts
from feedline.presets.layouts import LAYOUTS, SHARDED, UNLABELLED, Found, base_name
from feedline.presets.origin import Origin, is_plain, split_at_end, version_in
from feedline.storage.archives import paths as archives
from feedline.storage.archives.archive import opened
from feedline.storage.listing import folders, selection
from feedline.storage.listing.listing import FileNames
from feedline.storage.listing.selection import Selection
from feedline.storage.listing.splits import TEST, TRAIN, VALIDATION
from feedline.storage.names import File, MissingError, is_remote, is_web, join, shown

_KINDS = {
    "idx": "idx files",
    "cifar": "CIFAR's batches",
    "npz": "Keras's .npz",
    "archive": "CIFAR's archives",
}
_NAMES_SHOWN = 6
_INSIST = (
    "To read them as they are, name the files one by one, or pass a Dataset such as "
    "fl.image_folder(root) as the path."
)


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
            files = [folders.unlisted(path) for each in found for path in each.paths]
            selections = [Selection(files, os.path.join(wanted.path, ""))]
        else:
            selections = wanted.files.select(())  # They may hold all the splits.
            seen = [path for each in selections for path in each.paths]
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
        _check_unnamed(wanted, selections)
    if best.layout in SHARDED:
        _check_shards(set(best.paths), selections)
    return best


def _check_shards(shards: set[str], selections: Sequence[Selection]) -> None:
    def is_kept(file: File) -> bool:
        return file.path in shards or folders.is_lost(file.path)

    narrowed = (each._replace(files=[*filter(is_kept, each.files)]) for each in selections)
    selection.check([each for each in narrowed if each.files])


def _is_folder(path: str) -> bool:
    if found := archives.split(path):
        return opened(found[0]).is_folder(found[1])
    if not is_remote(path):
        return os.path.isdir(path)
    from feedline.storage.remote import remote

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


def _check_unnamed(wanted: Wanted, selections: Sequence[Selection]) -> None:
    """No name below the path says which split it is, so its own must, unless that is training."""
    path, named = shown(wanted.path), split_at_end(base_name(wanted.path))
    is_insisted = not any(each.pattern for each in selections)
    if not (named or is_insisted):
        named = _split_above(wanted.path.rstrip("/"))
    if named and named not in ((TRAIN,) if wanted.split == TRAIN else (VALIDATION, TEST)):
        raise FeedlineError(
            f"By its name {path} holds the split {named!r}, but {wanted.split!r} is wanted. Pass "
            f"the folder above it, or that of the other split. {_INSIST}"
        )
    if not (named or is_insisted or wanted.split == TRAIN):
        raise FeedlineError(
            f"No name in {path} says that it holds the split {wanted.split!r}, and training would "
            f"read the same files from it. Put them in a folder that is called so. {_INSIST}"
        )


def _split_above(path: str) -> str | None:
    """As in `val/images`, but not in `~/dev/flowers`, where no other split lies beside `dev`."""
    above = os.path.dirname(path)
    if not (split := split_at_end(base_name(above))) or is_plain(base_name(path)):
        return split
    others = {split_at_end(base_name(other)) for other in layouts.splits_beside(above)}
    return split if TRAIN in {split, *others} and others - {split} else None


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
