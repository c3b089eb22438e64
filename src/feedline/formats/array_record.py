"""ArrayRecord's files: Riegeli's chunks, then a footer that lists them, then the footer's offset.

The library of that name opens only paths on a disk, so the format is read here.
"""

import hashlib
import io
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns
from feedline.formats import riegeli
from feedline.formats.base import IndexedFormat, Reader, index_table
from feedline.formats.picks import Picks
from feedline.formats.refusals import cut_short, too_large, wrong_kind
from feedline.formats.riegeli import BLOCK, Group
from feedline.storage.cache.tables import Table
from feedline.storage.names import shown
from feedline.storage.ranges import Ranges
from feedline.storage.recent import Recent

_GROUPS_BYTES = 256 << 20
_TAGS = (8, 16, 24)  # Of a chunk's offset, its decoded size and its count, in the footer.

# Groups of several records, which would otherwise be unpacked again for each.
_groups: Recent[Group] = Recent(65_536, lambda group: len(group.values) + group.bounds.nbytes)


class ArrayRecords(IndexedFormat):
    name, digests_everything = "array_record", False
    suffixes = (".array_record", ".arrayrecord", "*.array_record-*[0-9]", "*.arrayrecord-*[0-9]")

    def compression(self, head: bytes) -> None:
        return None

    def index(self, file: BinaryIO, path: str) -> Table:
        if not (head := file.read(512)).startswith(riegeli.MAGIC):
            raise wrong_kind(path, "an ArrayRecord file", head, "Name only the files of data.")
        if not file.seekable():
            raise FeedlineError(
                f"{path} cannot be read in part, which this format needs. Put it on a disk, in a "
                "bucket or on a server that answers range requests."
            )
        if (size := file.seek(0, io.SEEK_END)) % BLOCK or size < 2 * BLOCK:
            raise cut_short(path, size, "with no footer")
        file.seek(end := size - BLOCK)
        last = riegeli.decode(file.read(BLOCK), end, path, BLOCK)
        stated = riegeli.varints(last.record(0) if len(last.bounds) > 1 else b"")
        if len(stated) != 4 or stated[0] != _TAGS[0] or not 0 < (start := int(stated[1])) < end:
            raise cut_short(path, size, "with no footer")
        if end - start > RECORD.value:
            raise too_large(path, "the footer", end - start)
        file.seek(start)
        footer = riegeli.decode(stored := file.read(end - start), start, path, RECORD.value)
        numbers = riegeli.varints(footer.values[len(footer.record(0)) :])
        if len(numbers) % 6 or ((chunks := numbers.reshape(-1, 6))[:, ::2] != _TAGS).any():
            raise riegeli.damaged(path, "its footer does not list chunks")
        bounds, counts = np.append(chunks[:, 1], start), chunks[:, 5]
        # Riegeli pads a chunk to at least a byte for each record.
        if (bounds[0] < 0) or ((counts < 0) | (counts > np.diff(bounds))).any():
            raise riegeli.damaged(path, "its footer does not fit its chunks")
        firsts, digest = np.append(0, counts.cumsum()), hashlib.sha256(head + stored).digest()
        return index_table(firsts.item(-1), digest, bounds=bounds, firsts=firsts)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> list[bytes]:
        files = np.arange(len(picks.files)).repeat(picks.counts)
        parts = zip(picks.tables, np.split(picks.numbers, picks.counts.cumsum()[:-1]), strict=True)
        found = [table["firsts"].searchsorted(numbers, "right") - 1 for table, numbers in parts]
        chunks = picks.at(np.concatenate(found))
        (firsts, counts), (offsets, sizes) = chunks.spans("firsts"), chunks.spans("bounds")
        chunks.refuse_large(sizes, "chunk")
        # Picks come in stored order, so those of one chunk lie together.
        is_new = np.append(True, (np.diff(offsets) != 0) | (np.diff(files) != 0))
        files, offsets, sizes, counts = (each[is_new] for each in (files, offsets, sizes, counts))
        ranges = Ranges(np.bincount(files, minlength=len(picks.files)), offsets, sizes)
        paths, limit = list(map(shown, picks.paths)), RECORD.value
        stated = zip(
            reader.each(ranges), *(a.tolist() for a in (files, offsets, counts)), strict=True
        )
        groups = [_group(data, at, count, paths[n], limit) for data, n, at, count in stated]
        wanted = (is_new.cumsum() - 1)[rows].tolist(), (picks.numbers - firsts)[rows].tolist()
        return [groups[group].record(number) for group, number in zip(*wanted, strict=True)]

    def parse(self, records: list[bytes]) -> Columns:
        return {"record": list(records)}


def _group(stored: bytes, offset: int, count: int, path: str, limit: int) -> Group:
    key = stored[:64], limit  # It holds the hash of the chunk's header, and so of its data.
    if count == 1 or not (group := _groups.get(key)):
        group = riegeli.decode(stored, offset, path, limit)
    if len(group.bounds) != count + 1:
        raise riegeli.damaged(path, f"its footer does not fit the chunk at byte {offset:,}")
    if count > 1:
        _groups.put(key, group, _GROUPS_BYTES)
    return group
