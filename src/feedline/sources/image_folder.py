"""Images in one folder for each class, as torchvision's ImageFolder has them."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.nested import Columns
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source
from feedline.storage import listing, tables
from feedline.storage.files import changed_error
from feedline.storage.tables import Table

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".jp2", ".jxl", ".qoi", ".tga"),
)


def image_folder(root: listing.PathLike) -> Dataset:
    """Samples of `image` (the file's bytes) and `label`, from `root/CLASS/.../NAME.jpg`.

    Labels number the class folders in sorted order; the dataset's `classes` names them.
    """
    return Dataset(Pipeline(_ClassFolders(listing.absolute(root))))


@dataclass(frozen=True, eq=False)
class _ClassFolders(Source):
    """Each class is a part, with its names in a shared table: no process holds every path."""

    root: str
    parts_are_classes = True

    def list_parts(self) -> list[Listed]:
        entries = listing.entries(self.root)
        for entry in entries:
            if not os.path.exists(entry.path):
                raise FeedlineError(
                    f"{entry.path} is a link to nothing. If it is a class, the labels after it "
                    "would shift. Mend the link, or remove it."
                )
        if folders := [Listed(entry.path) for entry in entries if entry.is_dir()]:
            return folders
        raise FeedlineError(
            f"{self.root} has no class folders. Lay the images out as ROOT/CLASS/NAME.jpg, and "
            "pass ROOT."
        )

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        return [Scanned(*self._scan(part.path)) for part in parts]

    def _scan(self, path: str) -> tuple[int, bytes]:
        # A folder's dates say nothing of the files below it, so it is listed at every start.
        table, digest = _list_images(path)
        if tables.load(_cache_key(digest)) is None:
            tables.store(_cache_key(digest), table)
        return len(table["sizes"]), digest

    def fetch(self, places: Places) -> list[Any]:
        images, labels = [], []
        for row in range(len(places)):
            part, index = places[row]
            path, size = _locate(part, index)
            with open(path, "rb", buffering=0) as file:
                images.append(file.read())
            if len(images[-1]) != size:
                raise changed_error(path)
            labels.append(part.number)
        return list(zip(images, labels, strict=True))

    def parse(self, records: list[Any]) -> Columns:
        return {"image": [image for image, _ in records], "label": [label for _, label in records]}

    def describe(self, part: Part, index: int, record: Any) -> str:
        return _locate(part, index)[0]


def _locate(part: Part, index: int) -> tuple[str, int]:
    table = _index(part.path, part.digest)
    name = tables.unpack_name(table["name_text"], table["name_bounds"], index)
    return os.path.join(part.path, os.fsdecode(name)), int(table["sizes"][index])


@functools.lru_cache(maxsize=32768)  # Room for ImageNet-21k, within the limit on mappings.
def _index(folder: str, digest: bytes) -> Table:
    if (table := tables.load(_cache_key(digest))) is not None:
        return table
    table, found = _list_images(folder)  # Another host scanned it, or the cache is gone.
    if found != digest:
        raise changed_error(folder)
    return tables.store(_cache_key(digest), table)


def _list_images(folder: str) -> tuple[Table, bytes]:
    names, sizes = [], []
    for entry in listing.walk(folder, _SUFFIXES):
        names.append(os.fsencode(entry.path[len(folder) + 1 :]))
        sizes.append(entry.stat().st_size)
    text, bounds = tables.pack_names(names)
    table = {"name_text": text, "name_bounds": bounds, "sizes": np.array(sizes, "<i8")}
    contents = [os.fsencode(os.path.basename(folder)), *(a.tobytes() for a in table.values())]
    return table, hashlib.sha256(b"\0".join(contents)).digest()[:16]


def _cache_key(digest: bytes) -> str:
    return f"image_folder {digest.hex()}"
