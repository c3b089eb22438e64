"""A file's index, made by reading the file once and kept in the cache."""

import io
import sys
from typing import NamedTuple

import numpy as np

from feedline.core import linux
from feedline.formats.base import IndexedFormat
from feedline.sources.contents import (
    HEAD_BYTES,
    Contents,
    open_to_scan,
    probe,
    read_head,
    size_at_end,
)
from feedline.storage import disk
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, changed_error, is_on_disk, is_remote, shown
from feedline.storage.identity import identity
from feedline.storage.names import on_disk

_LARGE_INDEX = 100_000  # Records.
_SMALL_FILE = 32 * 1024  # To scan so many bytes twice costs less than to take turns.


class Index(NamedTuple):
    contents: Contents
    held: tables.Held

    @classmethod
    def of(cls, file: File, table: Table) -> "Index":
        compression = table["compression"].tobytes().decode() or None
        contents = Contents.of(file, compression, table["unpacked_size"].item())
        return cls(contents, tables.held(table))

    @property
    def table(self) -> Table:
        """The format's own, and what `described` adds."""
        return tables.opened(self.held)

    @property
    def records(self) -> int:
        return int(self.table["count"].item())

    @property
    def digest(self) -> bytes:
        return self.table["digest"].tobytes()

    @property
    def packed_bytes(self) -> int | None:
        """The memory that it takes, if it is known to hold no mapping."""
        return len(self.held) if isinstance(self.held, bytes) else None

    @property
    def former(self) -> bytes:
        return self.table["former"].tobytes() if "former" in self.table else b""


def described(table: Table, compression: str | None, size: int) -> Table:
    name = np.frombuffer((compression or "").encode(), np.uint8)
    return {**table, "compression": name, "unpacked_size": np.array([size], "<i8")}


def cached(format: IndexedFormat, file: File) -> Index | None:
    table = tables.load(_key(format, file), tables.is_small(file))
    return None if table is None or not format.is_current(table) else Index.of(file, table)


def scan_if_cheap(format: IndexedFormat, file: File) -> Index | None:
    """None if the file would have to be downloaded or unpacked."""
    if index := cached(format, file):
        return index
    if is_remote(file.path):
        return None
    head = _small_file(file) if 0 < file.size <= _SMALL_FILE else read_head(file)
    if format.compression(head[:HEAD_BYTES]):
        return None
    if len(head) == file.size:
        table = described(format.index(io.BytesIO(head), shown(file.path)), None, file.size)
        return Index.of(file, tables.store(_key(format, file), table, small=True))
    return scan(format, file)


def scan(format: IndexedFormat, file: File, copy_remote: bool = False) -> Index:
    def build() -> Table:
        compression = format.compression(read_head(file))
        with open_to_scan(file, compression, copy_remote) as stream:
            table = format.index(stream, shown(file.path))
            return described(table, compression, size_at_end(stream) if compression else file.size)

    key, small = _key(format, file), tables.is_small(file)
    table = tables.load_or_build(key, build, small)
    index = Index.of(file, table if format.is_current(table) else tables.store(key, build(), small))
    # The C library would keep the memory that building took, which is more than the index.
    if index.records > _LARGE_INDEX:
        linux.release_freed_memory()
    return index


def glance(format: IndexedFormat, file: File) -> tuple[bytes, bool]:
    """The digest of a file's ends, and whether it is compressed: what is known with no scan."""

    def build() -> Table:
        digest, head = probe(file)
        is_packed = format.compression(head[:HEAD_BYTES]) is not None
        return {"digest": np.frombuffer(digest, np.uint8), "packed": np.array([is_packed])}

    key = f"{format.name} probe of {identity(file)}"
    table = (
        tables.load_or_build(key, build, tables.is_small(file)) if is_remote(file.path) else build()
    )
    return table["digest"].tobytes(), table["packed"].item()


def _small_file(file: File) -> bytes:
    if not is_on_disk(file.path):
        return read_head(file, file.size)
    ((data, found, _),) = disk.read_versions([on_disk(file.path)], sys.maxsize)
    if found[1:] != file[1:]:
        raise changed_error(file.path)
    return data


def _key(format: IndexedFormat, file: File) -> str:
    return f"{format.name} {format.index_name} of {identity(file)}"
