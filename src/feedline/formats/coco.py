"""COCO's annotations: one JSON object, which is sorted by image into the index itself.

So the file is parsed once, and all of a host's workers map the result.
"""

import codecs
import functools
import hashlib
import io
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns, each_row
from feedline.formats.base import IndexedFormat, Reader, index_table
from feedline.formats.coco_masks import draw_masks
from feedline.formats.picks import Picks
from feedline.formats.refusals import too_large, wrong_kind
from feedline.storage.cache.tables import Table, pack_names
from feedline.storage.compression import detect, with_compressed

_OF_THE_IMAGE = ("image", "image_id", "file_name", "height", "width")
_RENAMED = {"bbox": "boxes", "category_id": "labels"}
_NUMBERS = {int, float}
_BOX, _LABEL = np.dtype(("<f4", 4)), np.dtype("<i8")


class _Category(msgspec.Struct):
    id: int
    name: str | int = ""


class _Owner(msgspec.Struct):
    image_id: Any


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[msgspec.Raw] = []
    categories: list[_Category] = []


class Schema(msgspec.Struct):
    """What all of a file's samples have in common."""

    columns: dict[str, tuple[str, str]]  # For each field, the annotations' key, and a dtype or "".
    image_keys: list[str]
    keypoints: int
    categories: dict[int, str]

    @classmethod
    def of(cls, table: Table) -> "Schema":
        return _schema(table["schema"].tobytes())


class _Record(msgspec.Struct, array_like=True, dict=True):
    """Most runs want only the boxes and labels, which need no JSON parsed."""

    name: str
    boxes: bytes
    labels: bytes
    fault: str
    image: dict[str, Any]
    json: memoryview

    @functools.cached_property
    def annotations(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(self.json, type=list[dict[str, Any]])


_decode_record = msgspec.msgpack.Decoder(_Record).decode
_decode_object = msgspec.json.Decoder(dict).decode


@dataclass(frozen=True, eq=False)
class Coco(IndexedFormat):
    selection: dict[str, str] | None = None
    masks: bool = False

    name, suffixes = "coco", with_compressed(".json")
    why_empty = "A COCO file needs entries in its list of images. Check whatever wrote it."

    def compression(self, head: bytes) -> str | None:
        return detect(head, ("gzip", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        contents, limit = io.BytesIO(), RECORD.value
        while contents.write(file.read(1 << 20)):
            if contents.tell() > limit:
                raise too_large(path, "the JSON", None)
        data = contents.getvalue()
        try:
            whole = _parsed(data)
            records, schema = _by_image(whole, path)
        except (ValueError, RecursionError) as error:
            fix = f"Pass a file such as instances_train2017.json ({error!s:.200})."
            raise wrong_kind(path, "COCO's annotations", data[:512], fix) from None
        text, bounds = pack_names(records)
        stated = np.frombuffer(msgspec.msgpack.encode(schema), np.uint8)
        digest = hashlib.sha256(data).digest()
        return index_table(len(records), digest, text=text, bounds=bounds, schema=stated)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> list[tuple[bytes, bytes]]:
        schema, found = picks.tables[0]["schema"].tobytes(), picks.names("text", "bounds")
        return [(schema, found[row]) for row in rows.tolist()]

    def parse(self, records: list[tuple[bytes, bytes]]) -> Columns:
        schema = _schema(records[0][0])
        found, wanted = [_decode_record(record) for _, record in records], self.wanted(schema)
        try:
            return {name: _column(field, schema, found) for name, field in wanted.items()}
        except SampleError as error:
            if error.row:  # An earlier record may be bad in a later field.
                self.parse(records[: error.row])
            raise

    def describe(self, number: int, record: tuple[bytes, bytes]) -> str:
        return f"the image {_decode_record(record[1]).name!r}"

    def wanted(self, schema: Schema) -> dict[str, str]:
        chosen = self.selection or {name: name for name in (*_OF_THE_IMAGE, *schema.columns)}
        return {**chosen, "masks": "masks"} if self.masks else chosen

    def check(self, schema: Schema, path: str) -> None:
        known = list(dict.fromkeys([*_OF_THE_IMAGE, *schema.columns, "masks", *schema.image_keys]))
        if absent := set(self.wanted(schema).values()).difference(known):
            raise FeedlineError(
                f"{path} has no field {min(absent)!r}: it has {known}. Name those in fields=."
            )


@functools.lru_cache(maxsize=16)
def _schema(data: bytes) -> Schema:
    return msgspec.msgpack.decode(data, type=Schema)


def _parsed(data: bytes) -> _File:
    try:
        return msgspec.json.decode(
            memoryview(data)[3 * data.startswith(codecs.BOM_UTF8) :], type=_File
        )
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # Python writes NaN, which strict JSON lacks. It becomes null.
        return msgspec.json.decode(msgspec.json.encode(json.loads(data)), type=_File)


def _by_image(whole: _File, path: str) -> tuple[list[bytes], Schema]:
    # Ids are compared as text, since some tools write 7 in one place and "7" in the other.
    groups: dict[str, list[msgspec.Raw]] = {}
    for image in whole.images:
        if "id" not in image or not _file_name(image):
            raise ValueError(f"the image {image!r:.80} lacks an id or a file_name")
        if (key := str(image["id"])) in groups:
            raise FeedlineError(
                f"In {path}, two images have the id {key}, as when files were merged, so their "
                "annotations cannot be told apart. Give each image an id of its own."
            )
        groups[key] = []
    owner = msgspec.json.Decoder(_Owner).decode
    for raw in whole.annotations:
        groups.get(str(owner(raw).image_id), []).append(raw)
    if whole.annotations and not any(groups.values()):
        raise FeedlineError(
            f"In {path}, no annotation's image_id is the id of one of the images. Fix the file."
        )
    forms: Counter[tuple[tuple[str, ...], tuple[type, ...]]] = Counter()
    records, keypoints = [], 0
    for image, group in zip(whole.images, groups.values(), strict=True):
        found = list(map(_decode_object, group))
        forms.update((tuple(each), tuple(map(type, each.values()))) for each in found)
        points = (each.get("keypoints") for each in found)
        keypoints = max([keypoints, *(len(each) // 3 for each in points if type(each) is list)])
        rest = image, memoryview(b"[%b]" % b",".join(group))
        records.append(msgspec.msgpack.encode(_Record(_file_name(image), *_boxes(found), *rest)))
    image_keys = list(dict.fromkeys(key for image in whole.images for key in image))
    categories = {each.id: str(each.name) for each in whole.categories}
    return records, Schema(_columns(forms), image_keys, keypoints, categories)


def _file_name(image: dict[str, Any]) -> str:
    """LVIS has only a URL, which ends in COCO's folder and name."""
    name = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
    return name.replace("\\", "/") if isinstance(name, str) else ""


def _boxes(annotations: list[dict[str, Any]]) -> tuple[bytes, bytes, str]:
    """Their corners and their labels, or why a sample that wants those is bad."""
    corners, labels = [], []
    for each in annotations:
        box, label = each.get("bbox"), each.get("category_id")
        is_box = type(box) is list and len(box) == 4 and _NUMBERS.issuperset(map(type, box))
        if not (box and is_box and type(label) is int and max(map(abs, [label, *box])) < 2**63):
            fault = (
                f"the annotation {each.get('id')!r:.40} has the bbox {box!r:.80} and the "
                f"category_id {label!r:.40}. Give it four numbers and a whole number."
            )
            return b"", b"", fault
        corners += [box[0], box[1], box[0] + box[2], box[1] + box[3]]
        labels.append(label)
    return np.array(corners, "<f4").tobytes(), np.array(labels, "<i8").tobytes(), ""


def _columns(
    forms: Counter[tuple[tuple[str, ...], tuple[type, ...]]],
) -> dict[str, tuple[str, str]]:
    """A key is an array only if it is a number in every annotation, so that it has one type."""
    types: dict[str, set[type]] = defaultdict(set)
    for keys, kinds in forms or [(tuple(_RENAMED), (list, int))]:
        for key, kind in zip(keys, kinds, strict=True):
            types[key].add(kind if all(key in other for other, _ in forms) else type(None))
    types.pop("image_id", None)
    taken, columns = {"id", "masks", *_OF_THE_IMAGE, *_RENAMED.values()}, {}
    for key in sorted(types, key=lambda key: (key not in _RENAMED, key)):
        seen = types[key] | {float} if key == "area" else types[key]
        dtype = "i8" if seen <= {int, bool} else "f8" if seen <= {int, float} else ""
        name = f"annotation_{key}" if key in taken else key
        columns[_RENAMED.get(key, name) if "bbox" in types else name] = key, dtype
    return columns


def _column(field: str, schema: Schema, records: list[_Record]) -> list[Any]:
    if field in ("image", "file_name"):
        return [record.name for record in records]
    if field not in ("boxes", "labels"):
        return each_row(functools.partial(_value, field, schema), records)
    for row, record in enumerate(records):
        if record.fault:
            raise SampleError(record.fault, row)
    if field == "labels":
        return _arrays([record.labels for record in records], _LABEL)
    return _arrays([record.boxes for record in records], _BOX)


def _arrays(pieces: list[bytes], dtype: np.dtype[Any]) -> list[Array]:
    """Parts of one new array, since to make each would cost several times as much."""
    whole, size, stop = np.frombuffer(bytearray().join(pieces), dtype), dtype.itemsize, 0
    return [whole[stop : (stop := stop + len(piece) // size)] for piece in pieces]


def _value(field: str, schema: Schema, record: _Record) -> Any:
    if field == "masks":
        return draw_masks(record.annotations, record.image.get("height"), record.image.get("width"))
    if field not in schema.columns:
        return record.image.get("id" if field == "image_id" else field)
    key, dtype = schema.columns[field]
    values = [each.get(key) for each in record.annotations]
    try:
        if key == "keypoints":  # An object that has none gets points that are not labelled.
            points = [each or [0] * 3 * schema.keypoints for each in values]
            return np.array(points, np.float32).reshape(len(points), schema.keypoints, 3)
        return np.array(values, dtype) if dtype else values
    except (ValueError, TypeError, OverflowError) as error:
        raise SampleError(
            f"its annotations' {key!r} makes no array ({error!s:.100}). Fix the file, or leave "
            "that out with fields=."
        ) from None
