"""An image folder in a zip archive, whose directory already is the table that its classes need."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedline.core.buffers import Array
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Scanned
from feedline.sources import class_folders
from feedline.sources.class_folders import Kind
from feedline.sources.image_folder import ClassFolders, Record, label_of
from feedline.storage import recent
from feedline.storage.archives import members, paths
from feedline.storage.archives.archive import Archive, opened
from feedline.storage.cache import mapped, tables
from feedline.storage.files import changed_error, shown
from feedline.storage.handles import Handle, open_versions
from feedline.storage.identity import this_run


class _Class(NamedTuple):
    archive: Archive
    rows: Array  # Of its images, in their order.
    digest: bytes  # That of the unpacked folder too, so a state serves both.
    edition: bytes  # Of the images' checksums.


@dataclass(frozen=True, eq=False)
class ZippedClasses(ClassFolders):
    """For a root with `.zip` in its name. Only a worker can tell whether that is a mere folder."""

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        if not paths.split(self.root):
            return super().scan(parts, costly=costly)
        scanned: list[Scanned | int] = []
        for part in parts:
            found = _list_class(part.path, self.kind, is_checked=not self.classes)
            if not (len(found.rows) or self.classes):
                raise class_folders.empty_error(part.path, self.kind)
            recent.indexes.put(_key(part, self.kind), found)
            scanned.append(Scanned(len(found.rows), found.digest, found.edition))
        return scanned

    def fetch(self, places: Places) -> list[Record]:
        if not paths.split(self.root):
            return super().fetch(places)
        classes, numbers = _classes(places.parts, self.kind), places.part_of.tolist()
        archive = classes[0].archive
        if any(each.archive.file != archive.file for each in classes):
            raise changed_error(archive.file.path)
        pairs = zip(numbers, places.indexes.tolist(), strict=True)
        rows = [classes[number].rows.item(index) for number, index in pairs]
        images: Sequence[Handle | bytes]
        if self.kind.field in places.lazy:
            images = [image for image, _, _ in open_versions(list(map(archive.path_of, rows)))]
        else:
            images = members.read_rows(archive, rows)
        labels = list(map(label_of, places.parts))
        return list(zip(images, map(labels.__getitem__, numbers), strict=True))

    def describe(self, part: Part, index: int, record: Any) -> str:
        if not paths.split(self.root):
            return super().describe(part, index, record)
        ((archive, rows, _, _),) = _classes([part], self.kind)
        return shown(archive.path_of(rows[index]))

    def edition(self, part: Part) -> bytes | None:
        return part.digest + part.note if paths.split(self.root) else super().edition(part)


def _classes(parts: Sequence[Part], kind: Kind) -> list[_Class]:
    found, keys = [], [_key(part, kind) for part in parts]
    for part, key, known in zip(parts, keys, recent.indexes.get_each(keys), strict=True):
        if known is None:
            recent.indexes.put(key, known := _list_class(part.path, kind))
        if known.digest != part.digest or known.edition != part.note:
            raise changed_error(part.path)
        found.append(known)
    return found


def _key(part: Part, kind: Kind) -> tuple[object, ...]:
    return mapped.losses(), this_run(), part.encoded_path, kind.field


def _list_class(folder: str, kind: Kind, is_checked: bool = False) -> _Class:
    if not (inside := paths.split(folder)):
        raise changed_error(folder)
    names, rows = (archive := opened(inside[0])).walk(inside[1], kind.suffixes)
    if is_checked:
        class_folders.refuse_splits(folder, (f"{folder}/{n}" for n in names if "/" in n), kind)
    archive.refuse_links(rows)
    _, _, _, _, sizes, crcs, _ = archive.entries[rows].T
    arrays = *tables.pack_names(list(map(os.fsencode, names))), sizes
    contents = [os.fsencode(os.path.basename(folder)), *(array.tobytes() for array in arrays)]
    digest = hashlib.sha256(b"\0".join(contents)).digest()[:16]
    return _Class(archive, np.array(rows, np.int64), digest, xxhash.xxh3_128_digest(crcs.tobytes()))
