"""What to read of a folder or a glob that its source would refuse."""

import os
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.sources.class_folders import unwrapped
from feedline.sources.image_folder import image_folder, video_folder
from feedline.storage.listing import listing, selection, splits
from feedline.storage.listing.listing import FileNames
from feedline.storage.listing.selection import SelectionError
from feedline.tools.recognise import IMAGES, VIDEOS, Found, as_pattern, as_typed, is_there


class Choice(NamedTuple):
    found: Found
    classes: list[str] | None = None
    refusal: str | None = None  # Of what was named.
    all_files: list[str] | None = None  # What that stands for, if it is refused.


def choose(found: Found) -> Choice:
    return _of_classes(found) if found.kind in (IMAGES, VIDEOS) else _of_files(found)


def _of_files(found: Found) -> Choice:
    selections = FileNames.of(found.files).select(found.kind.suffixes)
    all_files = [path for each in selections for path in each.paths if is_there(path)]
    refusal = None
    while True:
        try:
            selection.check(selections)
            break
        except SelectionError as error:
            refusal, gone = refusal or str(error), error.leave_out
        if not gone:  # Shards are missing, or names overlap.
            break
        rest = [s._replace(files=[f for f in s.files if f.path not in gone]) for s in selections]
        if not (selections := [each for each in rest if each.files]):
            raise FeedlineError(refusal)
    if not refusal:
        return Choice(found)
    paths = list(dict.fromkeys(path for each in selections for path in each.paths))
    names = [as_typed(path.removeprefix(f"{os.getcwd()}/")) for path in paths]
    files = names[0] if len(names) == 1 else as_pattern(names, paths, found.kind) or names
    return Choice(found._replace(files=files), None, refusal, all_files)


def _of_classes(found: Found) -> Choice:
    assert isinstance(found.files, str)
    source, suffixes = image_folder if found.kind is IMAGES else video_folder, found.kind.suffixes
    try:
        len(source(found.files))
        return Choice(found)
    except FeedlineError as error:
        refusal = str(error)
    folders = listing.subfolders(unwrapped(listing.absolute(found.files), suffixes))
    filled = [folder for folder in folders if any(listing.walk_files(folder, suffixes))]
    if not (names := list(map(os.path.basename, filled))):
        raise FeedlineError(refusal)
    by_split = splits.mixed([f"{name}/" for name in names])
    if by_split or splits.are_splits(names):
        name = by_split.get(splits.TRAIN, [*filter(splits.is_split, names), *names])[0].rstrip("/")
        if listing.subfolders(filled[names.index(name)]):
            inner = found._replace(files=os.path.join(found.files, name))
            return _of_classes(inner)._replace(refusal=refusal)
    return Choice(found, names, refusal)
