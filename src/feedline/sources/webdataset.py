"""WebDataset shards: tar files in which adjacent files with one stem are one sample."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from feedline.core.errors import SampleError, UsageError
from feedline.core.nested import Columns
from feedline.formats import tar
from feedline.formats.webdataset import ShardIndex, build_index, decode_field
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source
from feedline.storage import tables
from feedline.storage.files import changed_error
from feedline.storage.listing import FileNames, Files

KEY = "__key__"
# Compressed shards are listed too, so that a folder of them is refused and not passed over.
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")

Selection = dict[str, tuple[str, ...]]


def webdataset(files: Files, fields: Mapping[str, str] | Sequence[str] | None = None) -> Dataset:
    """Samples from tar shards, named by a path, folder, glob, brace pattern or a list of these.

    A sample has a field for each extension, and `__key__`. `fields` picks and renames them, as in
    `{"image": "jpg;png", "label": "cls"}`: the first extension present is used, and the rest of
    the sample is not read.
    """
    selection = None if fields is None else _selection(fields)
    return Dataset(Pipeline(_Shards(FileNames.of(files), selection)))


@dataclass(frozen=True, eq=False)
class _Shards(Source):
    files: FileNames
    selection: Selection | None

    def list_parts(self) -> list[Listed]:
        return [Listed(path) for path in self.files.resolve(SHARD_SUFFIXES)]

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        indexes = [_index(part.path, _version(os.stat(part.path))) for part in parts]
        return [Scanned(index.count, index.digest) for index in indexes]

    def parse(self, records: list[Any]) -> Columns:
        for row, record in enumerate(records):
            if isinstance(record, SampleError):
                raise SampleError(str(record), row)
        return [dict(record) for record in records]

    def fetch(self, places: Places) -> list[Any]:
        samples: list[Any] = [None] * len(places)
        for part, wanted in places.by_part():
            # Opened for each block, so that any number of shards needs one descriptor.
            with open(part.path, "rb", buffering=0) as file:
                version = _version(os.fstat(file.fileno()))
                index = _index(part.path, version)
                if index.digest != part.digest:
                    raise changed_error(part.path)
                try:
                    for row, number in wanted:
                        try:
                            samples[row] = self._sample(file, index, number)
                        except SampleError as error:
                            samples[row] = error
                finally:
                    if _version(os.fstat(file.fileno())) != version:
                        raise changed_error(part.path)
        return samples

    def describe(self, part: Part, index: int, record: Any) -> str:
        key = _index(part.path, _version(os.stat(part.path))).key(index)
        return f"sample {key!r} of {part.path}"

    def _sample(self, file: BinaryIO, index: ShardIndex, number: int) -> dict[str, Any]:
        members = {}
        for field, offset, size in index.members(number):
            if field in members:
                raise SampleError(
                    f"the field {field!r} comes twice. A key ends at the first dot of a file's "
                    "name, so give each sample a name that differs before any dot."
                )
            members[field] = (offset, size)
        sample: dict[str, Any] = {}
        for name, choices in (self.selection or {f: (f,) for f in (KEY, *members)}).items():
            chosen = next((field for field in choices if field in members or field == KEY), None)
            if chosen is None:
                raise SampleError(
                    f"there is no {';'.join(choices)!r} for the field {name!r}: the sample has "
                    f"{sorted(members)}. Name those in fields=; or if the sample's files lie "
                    "apart in the shard, pack it again with `tar --sort=name`."
                )
            is_key = chosen == KEY
            sample[name] = index.key(number) if is_key else _load(file, chosen, *members[chosen])
        return sample


def _load(file: BinaryIO, field: str, offset: int, size: int) -> Any:
    data = os.pread(file.fileno(), size, offset)
    while len(data) < size:  # One call reads at most 2 GiB.
        if not (more := os.pread(file.fileno(), size - len(data), offset + len(data))):
            raise changed_error(file.name)
        data += more
    try:
        return decode_field(field, data)
    except Exception as error:  # Each decoder has errors of its own.
        raise SampleError(
            f"the field {field!r}, which starts with {data[:20]!r}, is not what its extension "
            f"says ({error}). Mend it, or leave it out with fields=."
        ) from None


def _version(status: os.stat_result) -> str:
    # The change time catches a file that was replaced by one with its size and date.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@functools.lru_cache(maxsize=16384)  # Well within the kernel's limit on mappings.
def _index(path: str, version: str) -> ShardIndex:
    key = f"webdataset {version} {os.path.realpath(path)}"
    if (table := tables.load(key)) is None:
        with open(path, "rb") as file:
            table = build_index(tar.members(file, os.fstat(file.fileno()).st_size, path), path)
            if _version(os.fstat(file.fileno())) != version:
                raise changed_error(path)
        table = tables.store(key, table)
    return ShardIndex(table)


def _selection(fields: Any) -> Selection:
    if isinstance(fields, list | tuple) and all(isinstance(field, str) for field in fields):
        fields = {field: field for field in fields}
    if not (
        isinstance(fields, Mapping)
        and fields
        and all(isinstance(text, str) and text for pair in fields.items() for text in pair)
    ):
        raise UsageError(
            f"fields={fields!r} is not allowed. Pass a list of extensions, or a dict such as "
            "{'image': 'jpg;png', 'label': 'cls'}."
        )
    return {
        name: tuple(choice.strip().lstrip(".").lower() for choice in choices.split(";"))
        for name, choices in fields.items()
    }
