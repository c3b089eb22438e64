"""What a scan said of a run of plain files on a disk, kept as one small table.

A start with tens of thousands of files then asks only for each one's dates, and opens no index.
"""

import os
import stat
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from feedline.formats.base import IndexedFormat
from feedline.pipeline.request import Part
from feedline.pipeline.source import Scanned
from feedline.sources.versions import note, terms_of
from feedline.storage import disk, stamps
from feedline.storage.cache import tables
from feedline.storage.names import File

_WORTH_IT = 16  # Files.
_DIGEST_BYTES = 16

Seen = Mapping[str, tuple[File, int]]  # By path: a file's version, and its `stamps.attributes`.


def summarised(
    format: IndexedFormat, parts: Sequence[Part], scan: Callable[[Seen], list[Scanned | int]]
) -> list[Scanned | int]:
    """`scan` must depend on the files alone, and leave the parts' terms as they are.

    It is given what has just been seen of them, if anything.
    """
    if len(parts) < _WORTH_IT or len({part.note for part in parts}) > 1:
        return scan({})
    paths = [part.path for part in parts]
    try:
        statuses = list(map(os.stat, paths)) if {path[:1] for path in paths} == {"/"} else []
    except (OSError, ValueError):  # One is absent, or lies in an archive.
        statuses = []
    if not (statuses and all(stat.S_ISREG(status.st_mode) for status in statuses)):
        return scan({})
    attributes = [stamps.of_status(status)[3] for status in statuses]
    files = list(map(disk.described, paths, map(disk.status_of, statuses)))
    versions = "\0".join([f"{size} {version} {path}" for path, size, version in files])
    digest = xxhash.xxh3_128_hexdigest(os.fsencode(versions))
    key = f"{format.name} {format.index_name} summary of {digest}"
    if (table := tables.load(key, small=True)) is None:
        results = scan(dict(zip(paths, zip(files, attributes, strict=True), strict=True)))
        plain = [each for each in results if isinstance(each, Scanned) and not any(each[3:])]
        if len(plain) == len(results):
            counts = np.array([each.records for each in plain], "<i8")
            digests = np.frombuffer(b"".join(each.digest for each in plain), np.uint8)
            tables.store(key, {"counts": counts, "digests": digests}, small=True)
        return results
    terms, digests = terms_of(parts[0]), table["digests"].view(f"V{_DIGEST_BYTES}")
    found = zip(table["counts"].tolist(), digests.tolist(), files, attributes, strict=True)
    return [Scanned(count, own, note(terms, file, rest)) for count, own, file, rest in found]
