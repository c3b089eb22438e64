"""Images, videos or sounds in one folder for each class, as torchvision's ImageFolder has them."""

import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.pipeline.kinds import IndexedPipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source, Streaming
from feedline.sources import class_folders
from feedline.sources.class_folders import SOUNDS, VIDEOS, Kind, is_flat
from feedline.sources.names import streamed
from feedline.storage import recent, stamps
from feedline.storage.archives import paths as archives
from feedline.storage.cache import mapped, tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, changed_error, for_files, is_remote, read_versions, shown
from feedline.storage.handles import Handle, open_versions
from feedline.storage.identity import identity, this_run
from feedline.storage.listing import listing, selection
from feedline.storage.names import CLOUDS, scheme

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".jp2", ".jxl", ".qoi", ".tga"),
)
IMAGES = Kind("image", SUFFIXES)

Record = tuple[Handle | bytes, int | None]  # An image, and its label if it has one.

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[bytes, stamps.Viewpoint]).decode


def image_folder(
    root: listing.PathLike,
    *,
    classes: Sequence[str] | None = None,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read images from a folder for each class, laid out as `root/CLASS/.../NAME.jpg`.

    A sample has `image`, which is the file's bytes, and `label`. Labels number the class folders in
    sorted order, and the dataset's `classes` holds their names. If `root` has images and no
    folders, samples have only `image`.

    Args:
        root: The folder, which may be on a disk, in a bucket or in a zip archive.
        classes: The names of the class folders, in the order of their labels. A class may then lack
            a folder, so `classes=train.classes` gives another split the same labels.
        stream: If true or a `Streaming`, the result is a stream. The folders are still listed
            first.
    """
    return _by_class(root, classes, stream, IMAGES)


def video_folder(
    root: listing.PathLike,
    *,
    classes: Sequence[str] | None = None,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read videos from a folder for each class, laid out as `root/CLASS/.../NAME.mp4`.

    A sample has `video`, which `decode_video` takes, and `label`. Labels are numbered as in
    `image_folder`.

    Args:
        root: The folder of videos, on a disk, in a bucket or in a zip archive.
        classes: The class folders' names in the order of their labels, as in `image_folder`.
        stream: Whether the result is a stream, as in `image_folder`.
    """
    return _by_class(root, classes, stream, VIDEOS)


def audio_folder(
    root: listing.PathLike,
    *,
    classes: Sequence[str] | None = None,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read sound files from a folder for each class, laid out as `root/CLASS/.../NAME.wav`.

    A sample has `audio`, which `decode_audio` takes, and `label`. Labels are numbered as in
    `image_folder`.

    Args:
        root: The folder of sound files, on a disk, in a bucket or in a zip archive.
        classes: The class folders' names in the order of their labels, as in `image_folder`.
        stream: Whether the result is a stream, as in `image_folder`.
    """
    return _by_class(root, classes, stream, SOUNDS)


def _by_class(
    root: listing.PathLike, classes: Sequence[str] | None, stream: bool | Streaming, kind: Kind
) -> Dataset:
    names = None if classes is None else class_folders.class_names(classes)
    source = ClassFolders
    if archives.readings(root := listing.absolute(root)):
        from feedline.sources.zipped_images import ZippedClasses

        source = ZippedClasses
    return streamed(Dataset(IndexedPipeline(source(root, names, kind=kind))), stream)


@dataclass(frozen=True, eq=False)
class ClassFolders(Source):
    """Each class is a part, with its names in a shared table: no process holds every path."""

    root: str
    classes: tuple[str, ...] | None = None
    allows_empty: bool = False
    kind: Kind = IMAGES

    def why_empty(self) -> str:
        return (
            f"A class folder needs {self.kind.plural}, with names like NAME{self.kind.suffixes[0]}."
        )

    def listed_names(self) -> Sequence[str]:
        return [self.root]

    def list_parts(self) -> list[Listed]:
        if self.classes:
            return list(map(Listed, class_folders.named_in(self.root, self.classes, self.kind)))
        return list(map(Listed, class_folders.found_in(self.root, self.kind)))

    def class_names(self) -> list[str] | None:
        paths = [part.path for part in self.list_parts()]
        return None if is_flat(paths[0]) else list(map(os.path.basename, paths))

    def field_of_parts(self, first: Part) -> str | None:
        return None if is_flat(first.path) else "label"

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        folders = [part.path for part in parts]
        return [*for_files(self._scan, folders, folders)]

    def fetch(self, places: Places) -> list[Record]:
        parts, _ = places.by_part()
        known = recent.indexes.get_each(list(map(_key, parts)))
        unknown = [part for part, table in zip(parts, known, strict=True) if table is None]
        index_of = functools.partial(_index, kind=self.kind)
        made = iter(for_files(index_of, unknown, [part.path for part in unknown]))
        found = {part.number: t or next(made) for part, t in zip(parts, known, strict=True)}
        rows = [places[row] for row in range(len(places))]
        read = open_versions if self.kind.field in places.lazy else read_versions
        images = read([_path(part, found[part.number], index) for part, index in rows])
        for (_, file, _), (part, index) in zip(images, rows, strict=True):
            listed = tuple(found[part.number]["stamps"][4 * index : 4 * index + 4].tolist())
            if stamps.of_version(file)[:3] != listed[:3]:
                _refuse_if_written(file, listed)
        return [
            (image, label_of(part)) for (image, *_), (part, _) in zip(images, rows, strict=True)
        ]

    def parse(self, records: list[Record]) -> Columns:
        images, labels = [image for image, _ in records], [label for _, label in records]
        return {self.kind.field: images, **({} if None in labels else {"label": labels})}

    def describe(self, part: Part, index: int, record: Any) -> str:
        return shown(_path(part, _index(part, self.kind), index))

    def edition(self, part: Part) -> bytes | None:
        folder = File(part.path, part.count, _index(part, self.kind)["edition"].tobytes().hex())
        return part.digest + os.fsencode(identity(folder))

    def _scan(self, folder: str) -> Scanned:
        # A folder's dates say nothing of the files below it, so it is listed at every start.
        table, digest = _list_images(folder, self.kind, not (self.classes or is_flat(folder)))
        count, edition = len(table["stamps"]) // 4, table["edition"].tobytes()
        if not (count or self.classes or self.allows_empty):
            raise class_folders.empty_error(folder, self.kind)
        tables.load_or_build(_cache_key(digest, edition.hex()), lambda: table)
        return Scanned(count, digest, _encode((edition, stamps.viewpoint(folder))))


def label_of(part: Part) -> int | None:
    return None if is_flat(part.path) else part.number


def _path(part: Part, table: Table, index: int) -> str:
    name = tables.unpack_name(table["name_text"], table["name_bounds"], index)
    return f"{part.path.removesuffix('/')}/{os.fsdecode(name)}"


def _refuse_if_written(file: File, listed: stamps.Stamp) -> None:
    # Through fsspec, a listing may word a version otherwise than the file itself does.
    is_comparable = not is_remote(file.path) or scheme(file.path) in CLOUDS
    if file.size != listed[0] or stamps.was_written(file, listed if is_comparable else None):
        raise stamps.written_error(file.path)


def _index(part: Part, kind: Kind) -> Table:
    table: Table | None = recent.indexes.get(key := _key(part))
    if table is None:
        edition, viewpoint = _decode(part.note)
        if stamps.sees_the_same(part.path, viewpoint):
            name, build = edition.hex(), functools.partial(_list_again, part, kind, edition)
        else:  # This host's copy has dates of its own, which are good for this run.
            name = f"{this_run()} {part.path}"
            build = functools.partial(_list_again, part, kind, None)
        table = tables.load_or_build(_cache_key(part.digest, name), build)
        recent.indexes.put(key, table)
    return table


def _key(part: Part) -> tuple[object, ...]:
    return mapped.losses(), this_run(), part.encoded_path, part.digest, part.note


def _list_again(part: Part, kind: Kind, edition: bytes | None) -> Table:
    """Another host scanned the folder, or the cache is gone."""
    table, digest = _list_images(part.path, kind)
    if digest != part.digest:
        raise changed_error(part.path)
    if edition not in (None, table["edition"].tobytes()):
        raise stamps.written_error(part.path)
    return table


def _list_images(folder: str, kind: Kind, is_checked: bool = False) -> tuple[Table, bytes]:
    """The digest is the same for every copy of the folder, and the table's edition is not."""
    name, folder = os.path.basename(folder), folder.removesuffix("/")
    if not listing.is_disk_folder(folder):
        files = list(listing.walk_files(folder, kind.suffixes))
        found = [(file.path, stamps.of_version(file)) for file in files]
        if is_checked:
            class_folders.check_in_bucket(folder, files, kind)
    else:  # This spares a part of the work for each of millions of files.
        entries = list(listing.walk(folder, kind.suffixes)) if os.path.lexists(folder) else []
        found = [(entry.path, stamps.of_status(selection.status_of(entry))) for entry in entries]
        if is_checked:
            class_folders.check_on_disk(folder, entries, kind)
    text, bounds = tables.pack_names([os.fsencode(path[len(folder) + 1 :]) for path, _ in found])
    numbers = itertools.chain.from_iterable(stamp for _, stamp in found)
    every = np.fromiter(numbers, "<i8", 4 * len(found))
    contents = [os.fsencode(name), *(a.tobytes() for a in (text, bounds))]
    digest = hashlib.sha256(b"\0".join([*contents, every[::4].tobytes()])).digest()[:16]
    edition = np.frombuffer(xxhash.xxh3_128_digest(every.data), np.uint8)
    return {"name_text": text, "name_bounds": bounds, "stamps": every, "edition": edition}, digest


def _cache_key(digest: bytes, edition: str) -> str:
    return f"image_folder {digest.hex()} {edition}"
