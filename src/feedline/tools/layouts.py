"""Folders whose files belong together: a saved dataset, COCO, or a table with its images."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import feedline
from feedline.core.errors import FeedlineError
from feedline.sources import arrow, mds
from feedline.sources.sidecars import stat_if_there
from feedline.storage.archives import paths as archives
from feedline.storage.files import is_pipe, is_remote, stat
from feedline.storage.listing import folders, listing
from feedline.storage.listing.splits import SPLITS, TEST, TRAIN, VALIDATION
from feedline.storage.names import is_web
from feedline.tools import first_rows, recognise, videos
from feedline.tools.choices import Choice, Named
from feedline.tools.recognise import ARROW, COCO, CSV, IMAGES, JSONL, MDS, Found

_DEPTH, _WIDTH, _FOLDERS = 4, 16, 64  # More folders in one than this are classes.
_TABLES, _COLUMNS, _NAMES_TRIED = 6, 8, 3
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(sorted(SPLITS, key=len, reverse=True))})")
_COCO_LIST = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]')
_COCO_KEY = re.compile(rb'"(file_name|image_id|coco_url|supercategory)"\s*:')
_IMAGE_NAME = re.compile(rb'\.(jpe?g|png|webp|bmp|tiff?)"', re.IGNORECASE)
_CLIP_SUFFIXES = (*recognise.SOUNDS.suffixes, *recognise.VIDEOS.suffixes)
_SAVED = {
    arrow.STATE_NAME: (ARROW, b'"_data_files"'),
    mds.INDEX_NAME: (MDS, b'"column_encodings"'),
}


class _Folder(NamedTuple):
    path: str  # It starts as the user typed it.
    below: str  # The rest.
    files: list[str]


def laid_out(name: str) -> Choice | None:
    """None if there is no such layout, so that the files' contents must say."""
    if is_pipe(name):
        return None
    if not recognise.may_be_folder(name):
        return _of_a_name(name)
    tree = list(itertools.islice(_tree(archives.as_folder(name).rstrip("/") or "/"), _FOLDERS))
    tree.sort(key=lambda folder: _rank(folder.below))
    for folder in tree:
        if found := _saved(folder.path, _SAVED.keys() & folder.files):
            return found
    tables = [
        (f"{folder.path}/{file}", f"{folder.below}/{file}")
        for folder in tree
        for file in folder.files
        if folders.has_suffix(file, (*CSV.suffixes, *JSONL.suffixes, ".json"))
    ]
    tables.sort(key=lambda each: (_rank(each[1]), "instances" not in each[1], each[1].count("/")))
    tables = [each for each in tables if "submission" not in each[1].lower()]

    pairings = (_paired(path, below, tree) for path, below in tables[:_TABLES])
    return next(filter(None, pairings), None)


def alike(found: Found) -> Found:
    """Of a folder of CSV files, those that make one table: not the test set or a submission."""
    if found.kind is not CSV or not isinstance(name := found.files, str):
        return found
    if not recognise.may_be_folder(name):
        return found
    start = archives.as_folder(name).rstrip("/")
    paths = [file.path for file in listing.walk_files(start, CSV.suffixes)]
    keys = {p: (_rank(p[len(start) :]), recognise.head_of(p).splitlines()[:1]) for p in paths}
    best = keys[min(paths, key=lambda path: (keys[path][0], -stat(path).size))]
    kept = [path for path in paths if keys[path] == best]
    return found if kept == paths else found._replace(files=kept[0] if len(kept) == 1 else kept)


def _of_a_name(name: str) -> Choice | None:
    """A file of COCO's or of a saved dataset, or a web server's folder, which cannot be listed."""
    above, _, base = name.rpartition("/")
    if base in _SAVED and (found := _saved(above or ".", {base})):
        return found
    if is_web(name) and not folders.is_named_like_a_file(name) and "?" not in name:
        return _saved(name.rstrip("/"), set(_SAVED))
    if not (base.lower().endswith(".json") and stat_if_there(name) and _is_coco(name)):
        return None
    # Its images lie beside it, or beside its folder.
    around = [above or ".", posixpath.dirname(above) or "."] * (not is_web(name))
    tree = [each for start in around for each in itertools.islice(_tree(start), _FOLDERS)]
    return _paired(name, base, tree) or Choice(Found(COCO, name))


def _saved(folder: str, names: set[str]) -> Choice | None:
    for name in sorted(names):
        kind, sign = _SAVED[name]
        if stat_if_there(path := f"{folder}/{name}") and sign in recognise.head_of(path):
            return Choice(Found(kind, folder))
    return None


def _tree(start: str) -> Iterator[_Folder]:
    """Breadth first, and into zip archives too."""
    waiting = [(start, "")]
    for path, below in waiting:
        try:
            if listing.is_disk_folder(path):
                entries = listing.entries(path)
                files = [entry.name for entry in entries if entry.is_file()]
                inner = [entry.name for entry in entries if entry.is_dir()]
            else:
                files = [posixpath.basename(file.path) for file in folders.files_in(path)]
                inner = list(map(posixpath.basename, listing.subfolders(path)))
        except FeedlineError:  # If it matters, its source will say what is wrong.
            continue
        yield _Folder(path, below, files)
        inner += [name for name in files if name.lower().endswith(".zip")]
        if len(inner) <= _WIDTH and below.count("/") < _DEPTH:
            waiting += [(f"{path}/{name}", f"{below}/{name}") for name in inner]


def _paired(path: str, below: str, tree: list[_Folder]) -> Choice | None:
    """A table or COCO's annotations, if it names files that are there. Images get their folder."""
    try:
        table = _table(path)
    except FeedlineError:
        # The images alone would give a pipeline without their labels.
        is_labels = _split(below) == TRAIN or "label" in below.lower()
        if is_labels and any(_image_suffixes(each) for each in tree):
            raise
        return None
    columns = _naming_columns(table.rows or [])
    # Images of two splits may have the same names, and so may their masks.
    roots = [each for each in tree if {_split(each.below), _split(below)} != {TRAIN, TEST}]
    roots.sort(key=lambda f: ("mask" in f.below, _split(f.below) != _split(below), _rank(f.below)))
    tries = [(root, "") for root in roots]
    tries += [(root, suffix) for root in roots for suffix in _image_suffixes(root)]
    for (root, suffix), (column, names) in itertools.product(tries, columns.items()):
        files = [f"{name}{suffix}" for name in names[:_NAMES_TRIED]]
        if all(_is_image(root.path, file) for file in files):
            return table._replace(named=Named(column, root.path, suffix))
    # The clips alone would give a pipeline without their transcripts, labels and splits.
    clip_roots = (videos.root_for(names, path, _CLIP_SUFFIXES) for names in columns.values())
    return table if any(root is not None for root in clip_roots) else None


def _table(path: str) -> Choice:
    """With its first rows, unless it can name no files."""
    if folders.has_suffix(path, CSV.suffixes):
        rows, options = first_rows.of_csv([path])
        return Choice(Found(CSV, path), options=options, rows=rows)
    if _is_coco(path):
        names = feedline.coco(path, ".", fields=["file_name"])
        return Choice(Found(COCO, path), rows=first_rows.of(names))
    if recognise.is_json_rows(head := recognise.head_of(path)) and _IMAGE_NAME.search(head):
        lines = feedline.jsonl([path], stream=True)
        return Choice(Found(JSONL, path), rows=first_rows.of(lines))
    return Choice(Found(JSONL, path))


def _naming_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Those that could name files, first the ones whose values differ most, as labels do not."""
    columns = {name: [row.get(name) for row in rows] for name in (rows[0] if rows else ())}
    usable = (
        (name, values)
        for name, values in columns.items()
        if set(map(type, values)) in ({str}, {int}) and not name.startswith("Unnamed: ")
    )
    by_variety = sorted(usable, key=lambda each: -len(set(each[1])))
    return dict(by_variety[:_COLUMNS])


def _is_coco(path: str) -> bool:
    head = recognise.head_of(path)
    is_object = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    is_lines = re.search(rb"\}\r?\n\{", head)
    return bool(is_object and not is_lines and _COCO_LIST.search(head) and _COCO_KEY.search(head))


def _is_image(root: str, name: str) -> bool:
    if is_remote(name) or "\0" in name or not folders.has_suffix(name, IMAGES.suffixes):
        return False
    return stat_if_there(os.path.join(root, name)) is not None


def _image_suffixes(folder: _Folder) -> list[str]:
    suffixes = {posixpath.splitext(name)[1] for name in folder.files[:1000]}
    return sorted(suffix for suffix in suffixes if suffix.lower() in IMAGES.suffixes)


def _split(name: str) -> str | None:
    return SPLITS[words[-1]] if (words := _SPLIT.findall(name.lower())) else None


def _rank(name: str) -> int:
    """What is to be trained on comes first."""
    return (
        4 if "submission" in name.lower() else [TRAIN, None, VALIDATION, TEST].index(_split(name))
    )
