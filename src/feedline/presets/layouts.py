"""Every layout of a data set that lies under a path, known by names alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.formats.tfrecord import TFRecords
from feedline.formats.webdataset import Shards
from feedline.presets.origin import Origin, split_at_end, split_in
from feedline.sources.image_folder import SUFFIXES
from feedline.storage.archives.paths import as_folder
from feedline.storage.listing import folders, globs, selection
from feedline.storage.listing.splits import SPLITS, TEST, TRAIN
from feedline.storage.names import location

# The quickest to read comes first.
LAYOUTS = ("idx", "cifar", "npz", "archive", "tfrecord", "webdataset", "folders")
SHARDED = ("tfrecord", "webdataset")
UNLABELLED = "unlabelled"  # ImageNet as it is downloaded: only ever named in an error.

_DEPTH = 4  # As in imagenet/ILSVRC/Data/CLS-LOC/train.
_PROBED_FOLDERS = 4
_IDX = re.compile(r"(.*)(?:images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?")
_CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)(?:\.bin)?")
_CIFAR_ARCHIVE = re.compile(r"cifar-?10-(?:binary|python|batches-\w+)(?:\.t.*|-target_archive)")
_IMAGENET_ARCHIVE = re.compile(r"(?:ilsvrc20\d\d_(?:img|devkit|bbox)\w*|n\d{8})\.tar(?:\.gz)?")
_SYNSET = re.compile(r"n\d{8}")
_SHARD_COUNT = re.compile(r"-of-\d+")
_HASH = re.compile(r"(?<![a-z0-9])[0-9a-f]+(?![a-z0-9])")


class Found(NamedTuple):
    layout: str
    split: str | None  # None if no name says.
    paths: tuple[str, ...]  # Files, or the one folder that holds the classes.
    is_foreign: bool = False  # Its files are called after something else.


def base_name(path: str) -> str:
    return location(path).rstrip("/").rpartition("/")[2]


def children(folder: str) -> tuple[list[str], list[str]]:
    """The files and the folders in a folder."""
    if not folders.is_disk_folder(folder):
        files, inner = globs.matches(f"{as_folder(folder).rstrip('/')}/*", "/")
        return sorted(file.path for file in files), sorted(inner)
    entries = folders.entries(folder)
    return [e.path for e in entries if not e.is_dir()], [e.path for e in entries if e.is_dir()]


def splits_beside(folder: str) -> list[str]:
    """The folders of other splits, as `val` is beside `train`, and `a_val` beside `a_train`."""
    if not split_at_end(name := base_name(folder)):
        return []
    try:
        others = children(os.path.dirname(folder.rstrip("/")))[1]
    except FeedlineError:  # The user may be allowed to list only the folder that was named.
        return []
    names = {other: base_name(other) for other in others}
    return [
        other
        for other, its in names.items()
        if its != name and split_at_end(its) and split_in(its)[0] == split_in(name)[0]
    ]


def in_folder(
    folder: str, origin: Origin, split: str | None = None, depth: int = 0
) -> Iterator[Found]:
    """It enters only folders that could be this data set's, since others may lie beside them."""
    files, inner = children(folder)
    groups = defaultdict(list)
    for path in files:
        if folders.is_lost(path) and origin.could_be(base_name(path)):
            selection.status_of(path)  # Or an older version might be read in its place.
        for layout, own_split, stem in _kinds(base_name(path), origin):
            edition = _edition(base_name(path)) if layout in SHARDED else ()
            groups[layout, own_split or split, stem, edition].append(path)
    for (layout, own_split, stem, _), paths in groups.items():
        is_foreign = not origin.could_be(stem)
        if not (is_foreign and layout == "npz"):  # Any arrays might be saved so.
            yield Found(layout, own_split, tuple(paths), is_foreign)
    if are_classes(inner, bool(split or split_at_end(base_name(folder)))):
        yield Found("folders", split, (folder,))
        return
    if (split or not inner) and _has_images(files):
        yield Found(UNLABELLED, split, (folder,))
    for path in inner if depth < _DEPTH else ():
        if origin.could_be(name := base_name(path)):
            yield from in_folder(path, origin, split_in(name)[1] or split, depth + 1)


def among_files(paths: Sequence[str], origin: Origin) -> Iterator[Found]:
    """Shards that the user named belong together, whatever they are called.

    Of a layout that is read whole, a second set of files would be left out, so it is kept apart.
    """
    groups = defaultdict(list)
    for path in paths:
        folder = os.path.dirname(location(path))
        for layout, split, stem in _kinds(base_name(path), origin):
            own = () if layout in SHARDED else (folder, stem)
            groups[layout, split or split_at_end(base_name(folder)), own].append(path)
    return (Found(layout, split, tuple(each)) for (layout, split, _), each in groups.items())


def _edition(name: str) -> tuple[str, ...]:
    """What tells two sets of one split's shards apart: `-of-0128`, or the word in `val-blurred`."""
    stem, split = split_in(name := name.lower())
    words = _HASH.sub(" ", name[len(stem) :].partition(".")[0]) if split else ""
    return (*_SHARD_COUNT.findall(name), *re.findall(r"[a-z]{2,}|v\d+", words))


def _kinds(name: str, origin: Origin) -> list[tuple[str, str | None, str]]:
    """For each split that a file holds: its layout, that split, and what the data is called."""
    name, kinds = name.lower(), list[tuple[str, str | None, str]]()
    stem, split = split_in(name)
    if match := _IDX.fullmatch(name):
        kinds = [("idx", split, stem if split else match[1])]
    elif _CIFAR_BATCH.fullmatch(name):
        kinds = [("cifar", split or TRAIN, "")]
    elif _CIFAR_ARCHIVE.fullmatch(name):
        kinds = [("archive", each, "") for each in (TRAIN, TEST)]
    elif name.endswith(".npz"):
        kinds = [("npz", each, name.removesuffix(".npz")) for each in (TRAIN, TEST)]
    elif _IMAGENET_ARCHIVE.fullmatch(name):
        return [(UNLABELLED, split, "")]
    else:
        for layout, format in (("tfrecord", TFRecords), ("webdataset", Shards)):
            if folders.has_suffix(name, format.suffixes):
                return [(layout, split, stem if split else re.split(r"\d{2,}|\d*\.", name)[0])]
    return [kind for kind in kinds if kind[0] in origin.whole_layouts]


def are_classes(paths: Sequence[str], is_in_split: bool) -> bool:
    """Inside a split, `train` may be a class, as it is beside `bus`."""
    names = [base_name(path).lower() for path in paths]
    if not names or (all if is_in_split else any)(name in SPLITS for name in names):
        return False
    if all(_SYNSET.fullmatch(name) for name in names):
        return True
    probed = paths[:_PROBED_FOLDERS]
    return len(paths) > 1 and 2 * sum(_has_images(_files_in(p)) for p in probed) > len(probed)


def _files_in(folder: str) -> list[str]:
    # A folder of someone else's may lie beside the data.
    is_closed = folders.is_disk_folder(folder) and not os.access(folder, os.R_OK)
    return [] if is_closed else children(folder)[0]


def _has_images(files: Sequence[str]) -> bool:
    return any(folders.has_suffix(base_name(path), SUFFIXES) for path in files)
