"""A split in any layout. A worker finds which, and each part's note tells all the others."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.nested import Columns
from feedline.formats.tfrecord import TFRecords
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source
from feedline.presets import classes, whole
from feedline.presets.download import download
from feedline.presets.finding import AbsentError, Wanted, find
from feedline.sources.contents import open_in_order
from feedline.sources.image_folder import SUFFIXES, ClassFolders
from feedline.sources.sidecars import stat_if_there
from feedline.sources.tfrecord import tfrecord
from feedline.sources.webdataset import webdataset
from feedline.storage.cache import mapped
from feedline.storage.cache.tables import Table
from feedline.storage.files import changed_error, shown
from feedline.storage.listing.listing import FileNames
from feedline.storage.recent import Recent

_FIELDS = {
    "webdataset": {"image": ";".join(SUFFIXES), "label": "cls;cls2"},
    "tfrecord": {"image": "image", "label": "label"},
    "classic": {"image": "image/encoded", "label": "image/class/label"},
}

_tables: Recent[Table] = Recent(8)  # By `mapped.losses()` and digest.


class _Note(msgspec.Struct, frozen=True, array_like=True):
    layout: str
    inner: bytes = b""  # The note of the source that reads this layout.
    label: int = 0  # A class folder's.
    paths: tuple[bytes, ...] = ()  # Of a split that is read whole.


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Note).decode


@dataclass(frozen=True, eq=False)
class SplitFiles(Source):
    """A record is a note with another source's record, or a row of `image` and `label`."""

    wanted: Wanted
    num_classes: int

    def list_parts(self) -> list[Listed]:
        try:
            return self._listed()
        except (AbsentError, whole.IncompleteError):
            if not self.wanted.mirrors:
                raise
        download(self.wanted)
        return self._listed()

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        note = _decode(parts[0].note)
        if note.layout in whole.READERS:
            table = self._loaded(note)
            _tables.put((mapped.losses(), digest := table["digest"].tobytes()), table)
            return [Scanned(len(table["labels"]), digest, parts[0].note)]
        results = _reader(note.layout).scan(list(map(_inner, parts)), costly=costly)
        return [
            result if isinstance(result, int) else result._replace(note=_around(part, result.note))
            for part, result in zip(parts, results, strict=True)
        ]

    def fetch(self, places: Places) -> list[Any] | Array:
        # Of a concat's parts, only those in use here are this source's.
        numbers = places.part_of.tolist()
        notes = {number: _decode(places.parts[number].note) for number in set(numbers)}
        if (layout := notes[numbers[0]].layout) in whole.READERS:
            return self._rows(places.parts[numbers[0]], places.indexes)
        parts = tuple(_inner(part) if n in notes else part for n, part in enumerate(places.parts))
        records = _reader(layout).fetch(replace(places, parts=parts))
        return [(notes[number], record) for number, record in zip(numbers, records, strict=True)]

    def parse(self, records: Any) -> Columns:
        if isinstance(records, np.ndarray):
            return {name: records[name].copy() for name in ("image", "label")}
        layout = records[0][0].layout
        samples = nested.rows(_reader(layout).parse([each for _, each in records]), len(records))
        for sample, (note, _) in zip(samples, records, strict=True):
            if layout == "folders":
                sample["label"] = note.label
            elif layout == "classic" and isinstance(sample["label"], int):
                sample["label"] -= self.wanted.origin.first_classic_label
        return samples

    def describe(self, part: Part, index: int, record: Any) -> str:
        if (layout := _decode(part.note).layout) in whole.READERS:
            return f"image {index} of the split that starts in {shown(part.path)}"
        return _reader(layout).describe(_inner(part), index, record[1])

    def edition(self, part: Part) -> bytes | None:
        if (note := _decode(part.note)).layout in whole.READERS:
            return part.digest
        edition = _reader(note.layout).edition(_inner(part))
        return edition and b"%d %b" % (note.label, edition)

    def _listed(self) -> list[Listed]:
        layout, _, paths, _ = find(self.wanted)
        if layout in whole.READERS:
            files = whole.needed(layout, paths, self.wanted.split)
            encoded = tuple(path.encode(errors="surrogateescape") for path in files)
            return [Listed(files[0], _encode(_Note(layout, paths=encoded)))]
        layout = _kind_of_records(paths) if layout == "tfrecord" else layout
        parts = _source(layout, paths).list_parts()
        labels = [0] * len(parts)
        if layout == "folders":
            folders = [folder for folder, _ in parts]
            labels = classes.labels(paths[0], folders, self.wanted, self.num_classes)
        return [
            Listed(path, _encode(_Note(layout, inner, label)))
            for (path, inner), label in zip(parts, labels, strict=True)
        ]

    def _loaded(self, note: _Note) -> Table:
        paths = [path.decode(errors="surrogateescape") for path in note.paths]
        if self.wanted.mirrors and not all(map(stat_if_there, paths)):
            download(self.wanted)  # The worker that listed them has another disk.
        return whole.load(note.layout, paths, self.wanted.split)

    def _rows(self, part: Part, indexes: Array) -> Array:
        if (table := _tables.get(key := (mapped.losses(), part.digest))) is None:
            table = self._loaded(_decode(part.note))
            if table["digest"].tobytes() != part.digest:
                raise changed_error(part.path)
            _tables.put(key, table)
        images = table["images"].reshape(table["shape"])
        rows = np.empty(len(indexes), [("image", np.uint8, images.shape[1:]), ("label", np.int64)])
        rows["image"], rows["label"] = images[indexes], table["labels"][indexes]
        mapped.confirm(images)
        return rows


def _source(layout: str, paths: Sequence[str]) -> Source:
    if layout == "folders":
        return ClassFolders(paths[0], allows_empty=True)  # `classes.labels` guards the labels.
    read = webdataset if layout == "webdataset" else tfrecord
    return read(FileNames.literal(paths, "/"), _FIELDS[layout])._pipeline.source_at(())


@functools.cache
def _reader(layout: str) -> Source:
    return _source(layout, ["/"])  # Only listing uses the names.


def _inner(part: Part) -> Part:
    return msgspec.structs.replace(part, note=_decode(part.note).inner)


def _around(part: Part, inner: bytes) -> bytes:
    return _encode(msgspec.structs.replace(_decode(part.note), inner=inner))


def _kind_of_records(paths: Sequence[str]) -> str:
    """By the first record's features, since the files' names are no guide to where labels start."""
    records, features = TFRecords(), {}
    for path in paths:
        with open_in_order(path, records.compression) as file:
            if first := next(records.records(file, shown(path)), None):
                try:
                    (features,) = nested.rows(records.parse([first]), 1)
                except FeedlineError:  # It is blamed when it is read.
                    continue
                break
    for layout in ("tfrecord", "classic"):
        if set(_FIELDS[layout].values()) <= set(features):
            return layout
    raise FeedlineError(
        f"{shown(path)} has the features {sorted(features)}, but neither image and label nor "
        "image/encoded and image/class/label. In place of the path, pass "
        "fl.tfrecord(files, {'image': ..., 'label': ...})."
    )
