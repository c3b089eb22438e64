"""What to read of a folder or a glob that its source would refuse."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError
from feedline.sources import image_folder
from feedline.sources.class_folders import unwrapped
from feedline.storage.archives.paths import as_folder
from feedline.storage.listing import listing, selection, splits
from feedline.storage.listing.listing import FileNames
from feedline.storage.listing.selection import SelectionError
from feedline.tools.recognise import (
    BY_CLASS,
    FLAT_IMAGES,
    IMAGES,
    Found,
    as_pattern,
    as_typed,
    is_there,
)


class Named(NamedTuple):
    """Where the images lie that a table names."""

    column: str
    root: str
    suffix: str  # Which the names lack.

    @property
    def field(self) -> str:
        """An id that is no file's name is of use besides the image."""
        return "image" if self.suffix else self.column


class Choice(NamedTuple):
    found: Found
    classes: list[str] | None = None
    refusal: str | None = None  # Of what was named.
    all_files: list[str] | None = None  # What that stands for, if it is refused.
    named: Named | None = None
    options: Mapping[str, Any] = {}  # Without which a CSV is refused.
    rows: list[dict[str, Any]] | None = None  # The first of a table, once they have been read.


def choose(found: Found) -> Choice:
    return _of_classes(found) if found.kind in BY_CLASS else _of_files(found)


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
    root = found.files
    assert isinstance(root, str)
    source, suffixes = getattr(image_folder, found.kind.source), found.kind.suffixes
    refusal = None
    try:
        len(data := source(root))
        if not (classes := getattr(data, "classes", ())):
            return Choice(found._replace(kind=FLAT_IMAGES) if found.kind is IMAGES else found)
        if len(classes) > 1:
            return Choice(found)
    except FeedlineError as error:
        refusal = str(error)
    whole = as_folder(listing.absolute(root))
    folders = listing.subfolders(unwrapped(whole, suffixes))
    filled = [folder for folder in folders if any(listing.walk_files(folder, suffixes))]
    if not (names := list(map(os.path.basename, filled))):
        raise FeedlineError(refusal)
    by_split = splits.mixed([f"{name}/" for name in names])
    # Neither a split nor a folder that stands alone is a class.
    if by_split or splits.are_splits(names) or len(names) == 1:
        name = by_split.get(splits.TRAIN, [*filter(splits.is_split, names), *names])[0].rstrip("/")
        below = filled[names.index(name)][len(whole.rstrip("/")) :]
        inner = _of_classes(found._replace(files=as_folder(root).rstrip("/") + below))
        return inner._replace(refusal=refusal or inner.refusal)
    return Choice(found, names, refusal)
