"""An archive's files, found by their paths and read whole, many at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.storage import disk, files
from feedline.storage.archives import paths
from feedline.storage.archives.archive import Archive, opened
from feedline.storage.archives.directory import LOCAL_HEADER, Entry
from feedline.storage.archives.methods import STORED, decompressor, unpack
from feedline.storage.names import File, is_member, is_remote, shown, too_large_error
from feedline.storage.ranges import Ranges


class Member(NamedTuple):
    file: File  # Its version is its checksum, which is the same in every copy of the archive.
    archive: Archive
    row: int

    @property
    def entry(self) -> Entry:
        return Entry._make(self.archive.entries[self.row].tolist())


def find(names: Sequence[str]) -> dict[str, Member]:
    """Those of some paths that lead into archives."""
    return {
        file.path: Member(file, archive, row)
        for archive, found, rows in _by_archive(names)
        for file, row in zip(found, rows, strict=True)
    }


def read_versions(names: Sequence[str]) -> dict[str, files.Whole]:
    """Of those that lead into archives."""
    return {
        file.path: (data, file, None)
        for archive, found, rows in _by_archive(names)
        for file, data in zip(found, read_rows(archive, rows), strict=True)
    }


def read_rows(archive: Archive, rows: Sequence[int]) -> list[bytes]:
    """Each costs one range if its data lies where it seems to, which its checksum shows."""
    _, _, starts, packed, sizes, crcs, methods = archive.entries[rows].T
    if (large := (sizes > RECORD.value) | (packed > 2 * RECORD.value)).any():
        n = int(large.argmax())
        raise too_large_error(archive.path_of(rows[n]), max(sizes.item(n), packed.item(n)))
    chunks = _read(archive.file, Ranges(np.array([len(rows)]), starts, packed))
    found = list(map(_contents, chunks, methods.tolist(), sizes.tolist(), crcs.tolist()))
    if None in found:
        doubtful = [n for n, data in enumerate(found) if data is None]
        starts = np.array(data_starts(archive, [rows[n] for n in doubtful]))
        chunks = _read(archive.file, Ranges(np.array([len(starts)]), starts, packed[doubtful]))
        for n, chunk in zip(doubtful, chunks, strict=True):
            found[n] = _contents(chunk, methods.item(n), sizes.item(n), crcs.item(n))
            if found[n] is None:
                raise damaged_error(archive.path_of(rows[n]))
    return [data or b"" for data in found]


def data_starts(archive: Archive, rows: Sequence[int]) -> list[int]:
    """As the members' local headers give them."""
    entries = list(map(Entry._make, archive.entries[rows].tolist()))
    headers = files.read_ranges([(archive.file, e.offset, LOCAL_HEADER.size) for e in entries])
    starts = []
    for row, entry, header in zip(rows, entries, headers, strict=True):
        mark, name, extras = LOCAL_HEADER.unpack(header)
        starts.append(start := entry.offset + LOCAL_HEADER.size + name + extras)
        is_resized = entry.method == STORED and entry.size != entry.packed
        if mark != b"PK\3\4" or start + entry.packed > entry.stop or is_resized:
            raise damaged_error(archive.path_of(row))
    return starts


def damaged_error(path: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(path)} is damaged: its bytes do not have the size and the checksum that the "
        "archive states. Copy or make the archive again."
    )


def _by_archive(names: Sequence[str]) -> Iterator[tuple[Archive, list[File], list[int]]]:
    inner_names: dict[str, dict[str, str]] = defaultdict(dict)
    wanted: dict[str, str] = {}
    start = ""  # Of the latest path, up to its name in `wanted`. The next is likely to share it.
    for path in names:
        if start and path.startswith(start) and not paths.may_lead_in(name := path[len(start) :]):
            wanted[path] = name
        elif found := paths.member(path):
            (wanted := inner_names[found[0]])[path] = found[1]
            start = f"{paths.joined(found[0])}/"
    for place, wanted in inner_names.items():
        rows = (archive := opened(place)).find(inner := list(wanted.values()))
        if -1 in rows:
            raise archive.missing_error(inner[rows.index(-1)])
        archive.refuse_links(rows)
        yield archive, archive.described(list(wanted), rows), rows


def _read(file: File, ranges: Ranges) -> list[bytes]:
    if is_remote(file.path) or is_member(file):
        return files.read_ranges([(file, *pair) for pair in ranges.by_file()[0]])
    chunks: list[bytes] = disk.read_ranges([file], ranges)  # With no Python for each.
    return chunks


def _contents(packed: bytes, method: int, size: int, crc: int) -> bytes | None:
    """None if they are not what the directory says."""
    data = packed if method == STORED else unpack(decompressor(method), packed, size)
    return data if data is not None and len(data) == size and crc32(data) == crc else None
