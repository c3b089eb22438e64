"""Sidecars: other files that count or index a file of records, and so spare its scan at the start.

What one says travels in its part's note. That is checked, and the index is had, when a worker first
reads the file.
"""

import functools
import hashlib
import logging
import zlib

import msgspec
import numpy as np
from msgspec.structs import replace

from feedline.core.errors import FeedlineError
from feedline.formats import dali, index_file, shard_index, tar
from feedline.formats.base import Format, index_table
from feedline.formats.webdataset import Shards
from feedline.pipeline.request import Part
from feedline.sources.contents import probe
from feedline.sources.scans import Index, described, glance, scan
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, changed_error, read_files, read_ranges, shown, stat
from feedline.storage.identity import identity

_PAX_HEADERS = 3 * tar.BLOCK

log = logging.getLogger("feedline")


class Counted(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """The number of records, from TFDS or wids."""

    count: int
    size: int | None
    origin: str  # For messages.


class Offsets(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """There may be a DALI index beside the file."""

    convention: int  # Which of `dali.index_names`.
    version: str = ""


class Shared(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """The file's entry in what `feedline index` wrote, with its table's offset in that file."""

    entry: index_file.Entry


Sidecar = Counted | Offsets | Shared


class _UnfitError(Exception):
    pass


def summary(
    sidecar: Sidecar, format: Format, file: File, index: str | None
) -> tuple[Sidecar, int, bytes, bool] | None:
    """The sidecar, count, digest and whether it is compressed; or None if a scan must say."""
    if isinstance(sidecar, Shared):
        if sidecar.entry.size != file.size:
            cause = f"it has {file.size:,} bytes, not {sidecar.entry.size:,}"
            raise _not_indexed(file, index, cause)
        if _is_of_version_1(sidecar, format) and _has_other_samples(sidecar, format, file, index):
            return None
        return sidecar, sidecar.entry.count, sidecar.entry.digest, sidecar.entry.packed
    if isinstance(sidecar, Counted):
        if sidecar.size not in (None, file.size):
            raise _stale(file, sidecar, f"{sidecar.size:,} bytes", f"{file.size:,}")
        count = sidecar.count
    elif side := stat_if_there(dali.index_names(file.path)[sidecar.convention]):
        sidecar = replace(sidecar, version=f"{side.size} {side.version}")
        count = found.records if (found := _from_offsets(sidecar, file)) else 0
    else:
        return None
    if count <= 0:  # Such a file would never be read, so a wrong count would never be found.
        return None
    ends, is_packed = glance(format, file)
    return sidecar, count, _digest(count, ends), is_packed


def checked_index(
    sidecar: Sidecar, format: Format, part: Part, file: File, index: str | None, copy_remote: bool
) -> Index:
    """The index of a file that was not scanned at the start, if its sidecar is right."""
    if isinstance(sidecar, Shared):
        # A compressed shard is unpacked now in any case, which shows any link that was missed.
        if not (sidecar.entry.packed and _is_of_version_1(sidecar, format)):
            return Index.of(file, _table(sidecar, format, file, index))
        if (scanned := scan(format, file)).digest != sidecar.entry.digest:
            raise _not_indexed(file, index, "the index lacks its links, or its contents differ")
        return scanned
    if _digest(part.count, glance(format, file)[0]) != part.digest:
        raise changed_error(file.path)
    found = _from_offsets(sidecar, file) if isinstance(sidecar, Offsets) else None
    found = found or scan(format, file, copy_remote)
    if found.records == part.count:
        return found
    if isinstance(sidecar, Counted):
        raise _stale(file, sidecar, f"{sidecar.count:,} records", f"{found.records:,}")
    raise changed_error(dali.index_names(file.path)[sidecar.convention])


def stat_if_there(path: str) -> File | None:
    try:
        return stat(path)
    except FeedlineError:  # Many servers answer "forbidden" for a name that they do not have.
        return None


def _digest(count: int, ends: bytes) -> bytes:
    # It must not depend on whether this host happens to have scanned the file.
    return hashlib.sha256(b"%d %b" % (count, ends)).digest()[:16]


def _from_offsets(sidecar: Offsets, file: File) -> Index | None:
    path = dali.index_names(file.path)[sidecar.convention]

    def build() -> Table:
        if not stat_if_there(path):  # This host has only the records.
            raise _UnfitError
        (text,) = read_files([path])
        if text.startswith(index_file.MAGIC):  # `feedline index` was given the same name.
            return {}
        if (bounds := dali.read_bounds(text, file.size)) is None:
            log.warning(
                "%s does not fit %s, which is scanned instead. Write it again, or remove it.",
                shown(path),
                shown(file.path),
            )
            return {}
        return described(index_table(len(bounds) - 1, bytes(16), bounds=bounds), None, file.size)

    try:
        key = f"offsets {sidecar.version} for {identity(file)}"
        table = tables.load_or_build(key, build, tables.is_small(file))
    except _UnfitError:
        return None
    return Index.of(file, table) if "bounds" in table else None


def _is_of_version_1(sidecar: Shared, format: Format) -> bool:
    """Version 1 did not join a shard's files by key, and passed over its symbolic links."""
    return sidecar.entry.former is None and isinstance(format, Shards)


def _has_other_samples(sidecar: Shared, format: Format, file: File, index: str | None) -> bool:
    def build() -> Table:
        table = _table(sidecar, format, file, index)
        gaps = shard_index.gaps(table, size := table["unpacked_size"].item())
        if sidecar.entry.packed:  # It is unpacked now only if a gap is unlike a file's own headers.
            is_odd = any(n != _PAX_HEADERS and 0 < start < size - n for start, n in gaps)
            found = is_odd and scan(format, file).digest != sidecar.entry.digest
        else:
            found = any(map(tar.has_symbolic_link, read_ranges([(file, *gap) for gap in gaps])))
        return {"found": np.array([found or shard_index.has_halves(table, shown(file.path))])}

    return bool(tables.load_or_build(f"flaws of {_key(sidecar, format, file)}", build)["found"][0])


def _key(sidecar: Shared, format: Format, file: File) -> str:
    entry = sidecar.entry
    return f"{format.name} table {entry.table_checksum} for {identity(file)} {entry.probe.hex()}"


def _table(sidecar: Shared, format: Format, file: File, index: str | None) -> Table:
    assert index is not None
    fetch = functools.partial(_shared_table, sidecar.entry, file, index)
    return tables.load_or_build(_key(sidecar, format, file), fetch, tables.is_small(file))


def _shared_table(entry: index_file.Entry, file: File, index: str) -> Table:
    if probe(file).digest != entry.probe:
        raise _not_indexed(file, index, "its contents differ")
    try:
        data = _read_table(entry, _last_seen(index))
    except FeedlineError:  # It may have been written again, with the same table in the same place.
        _last_seen.cache_clear()
        data = _read_table(entry, _last_seen(index))
    if zlib.crc32(data) != entry.table_checksum or (table := tables.deserialise(data)) is None:
        raise index_file.damaged_error(shown(index))
    return table


def _read_table(entry: index_file.Entry, index: File) -> bytes:
    if entry.table_offset + entry.table_size > index.size:
        raise index_file.damaged_error(shown(index.path))
    return read_ranges([(index, entry.table_offset, entry.table_size)])[0]


_last_seen = functools.lru_cache(maxsize=64)(stat)


def _not_indexed(file: File, index: str | None, cause: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(file.path)} is not the file that the index {shown(index or '')} describes: "
        f"{cause}. Copy the file again, or write the index again with `feedline index`."
    )


def _stale(file: File, sidecar: Counted, said: str, found: str) -> FeedlineError:
    return FeedlineError(
        f"{sidecar.origin} says that {shown(file.path)} has {said}, but it has {found}. Copy the "
        f"file again; or if it is intact, correct {sidecar.origin} or do without it."
    )
