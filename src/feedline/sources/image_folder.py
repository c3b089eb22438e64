"""Images in one folder for each class, as torchvision's ImageFolder has them."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.nested import Columns
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source, Streaming
from feedline.sources import class_folders, recent
from feedline.sources.names import streamed
from feedline.storage import listing, mapped, selection, tables
from feedline.storage.files import changed_error, for_files, is_remote, read_files, shown
from feedline.storage.tables import Table

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".jp2", ".jxl", ".qoi", ".tga"),
)


def image_folder(
    root: listing.PathLike,
    *,
    classes: Sequence[str] | None = None,
    stream: bool | Streaming = False,
) -> Dataset:
    """Samples of `image` (the file's bytes) and `label`, from `root/CLASS/.../NAME.jpg`.

    Labels number the class folders in sorted order; the dataset's `classes` names them. Given
    `classes`, they number those names, whose folders are read as they are and may be absent.
    """
    names = None if classes is None else class_folders.class_names(classes)
    return streamed(Dataset(Pipeline(ClassFolders(listing.absolute(root), names))), stream)


@dataclass(frozen=True, eq=False)
class ClassFolders(Source):
    """Each class is a part, with its names in a shared table: no process holds every path."""

    root: str
    classes: tuple[str, ...] | None = None
    allows_empty: bool = False
    parts_are_classes = True

    def list_parts(self) -> list[Listed]:
        if self.classes:
            return list(map(Listed, class_folders.named_in(self.root, self.classes, SUFFIXES)))
        return list(map(Listed, class_folders.found_in(self.root)))

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        folders = [part.path for part in parts]
        return [*for_files(self._scan, folders, folders)]

    def fetch(self, places: Places) -> list[tuple[bytes, int]]:
        parts = [places.parts[number] for number in places.part_of.tolist()]
        unknown = [p for p in set(parts) if recent.indexes.get(_key(p)) is None]
        for_files(_index, unknown, [part.path for part in unknown])
        located = list(map(_locate, parts, places.indexes.tolist()))
        images = read_files([path for path, _ in located])
        for image, (path, size) in zip(images, located, strict=True):
            if len(image) != size:
                raise changed_error(path)
        return [(image, part.number) for image, part in zip(images, parts, strict=True)]

    def parse(self, records: list[tuple[bytes, int]]) -> Columns:
        return {"image": [image for image, _ in records], "label": [label for _, label in records]}

    def describe(self, part: Part, index: int, record: Any) -> str:
        return shown(_locate(part, index)[0])

    def _scan(self, folder: str) -> Scanned:
        # A folder's dates say nothing of the files below it, so it is listed at every start.
        table, digest = _list_images(folder, is_checked=not self.classes)
        if not (len(table["sizes"]) or self.classes or self.allows_empty):
            raise class_folders.empty_error(folder)
        tables.load_or_build(_cache_key(digest), lambda: table)
        return Scanned(len(table["sizes"]), digest)


def _locate(part: Part, index: int) -> tuple[str, int]:
    table = _index(part)
    name = tables.unpack_name(table["name_text"], table["name_bounds"], index)
    return f"{part.path}/{os.fsdecode(name)}", table["sizes"].item(index)


def _index(part: Part) -> Table:
    table: Table | None = recent.indexes.get(key := _key(part))
    if table is None:
        table = tables.load_or_build(_cache_key(part.digest), functools.partial(_list_again, part))
        recent.indexes.put(key, table)
    return table


def _key(part: Part) -> tuple[object, ...]:
    return mapped.losses(), part.path, part.digest


def _list_again(part: Part) -> Table:
    """Another host scanned the folder, or the cache is gone."""
    table, digest = _list_images(part.path)
    if digest != part.digest:
        raise changed_error(part.path)
    return table


def _list_images(folder: str, is_checked: bool = False) -> tuple[Table, bytes]:
    if is_remote(folder):
        files = list(listing.walk_files(folder, SUFFIXES))
        found = [(file.path, file.size) for file in files]
        if is_checked:
            class_folders.check_in_bucket(folder, files)
    else:  # This spares a part of the work for each of millions of files.
        entries = list(listing.walk(folder, SUFFIXES)) if os.path.lexists(folder) else []
        found = [(entry.path, selection.status_of(entry).st_size) for entry in entries]
        if is_checked:
            class_folders.check_on_disk(folder, entries)
    text, bounds = tables.pack_names([os.fsencode(path[len(folder) + 1 :]) for path, _ in found])
    sizes = np.array([size for _, size in found], "<i8")
    table = {"name_text": text, "name_bounds": bounds, "sizes": sizes}
    contents = [os.fsencode(os.path.basename(folder)), *(a.tobytes() for a in table.values())]
    return table, hashlib.sha256(b"\0".join(contents)).digest()[:16]


def _cache_key(digest: bytes) -> str:
    return f"image_folder {digest.hex()}"
