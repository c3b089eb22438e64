"""Which of a shard's files make each sample, and the table that says so."""

import array
import hashlib
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import BinaryIO

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.formats import tar
from feedline.formats.base import index_table
from feedline.formats.tar_links import AbsentError, Links
from feedline.storage.cache.tables import Table, pack_names

Split = Callable[[bytes], tuple[bytes, str] | None]  # From a name to its key and field.
_Row = tuple[bytes, str, int, int, int]  # A file's key, field, offset, size and check.
_GAP_BYTES = 1 << 16
_INT64, _INT32, _UINT32 = map(np.dtype, ("i8", "i4", "u4"))


def index(file: BinaryIO, path: str, split: Split) -> Table:
    links, rows, digest = Links(file, path), _Rows(), hashlib.sha256()
    postponed: list[tuple[int, tuple[bytes, str], tar.Member]] = []
    for member in links.noting(tar.files(file, path, lambda name: tar.BLOCK)):
        name, offset, size, start, link, is_hard = member
        if not (parts := split(name)):
            continue
        if link is not None:
            if not is_hard or not (found := links.earlier(member)) or found.link is not None:
                postponed.append((len(rows), parts, member))
                continue
            offset, size, start = found.offset, found.size, links.data(found, tar.BLOCK)
        rows.add(*parts, offset, size, zlib.crc32(start))
        # The first block is read with the header, and tells a relabelled set from the original.
        digest.update(b"%b\0%d\0%b" % (name, size, start))
    table = rows.table(digest.digest())
    if not postponed and len(set(rows.keys)) == len(rows.keys):  # As in nearly all shards.
        return table
    linked: list[tuple[int, _Row]] = []
    dangling: dict[str, str] = {}
    for place, parts, member in postponed:
        try:
            found = links.target(member)
        except AbsentError as error:  # It matters only if its field is wanted.
            dangling.setdefault(parts[1], str(error).removeprefix(f"In {path}, "))
            continue
        if found:
            check = zlib.crc32(links.data(found, tar.BLOCK))
            linked.append((place, (*parts, found.offset, found.size, check)))
    noted = {"dangling": np.frombuffer(json.dumps(dangling).encode(), np.uint8)} if dangling else {}
    if dangling and not (linked or rows):  # It would never be read, and so never be refused.
        refuse_dangling(noted, path, lambda field: True)
    in_order = map(itemgetter(1), sorted([*linked, *enumerate(rows)], key=itemgetter(0)))
    joined = _Rows()
    for sample in _samples(in_order, path):
        for place, row in enumerate(sample):
            joined.add(*row, is_first=not place)
    if not linked and len(joined.keys) == len(rows.keys):
        return table | noted
    former = b"%d:%b" % (len(rows.keys), table["digest"].tobytes())
    digest.update(b"".join(b"%b\0%a%d %d %d" % row for row in joined))
    return {**joined.table(digest.digest()), "former": np.frombuffer(former, np.uint8), **noted}


def refuse_dangling(table: Table, path: str, is_wanted: Callable[[str], bool]) -> None:
    dangling = json.loads(table["dangling"].tobytes()) if "dangling" in table else {}
    for field in filter(is_wanted, dangling):
        raise FeedlineError(f"In {path}, {dangling[field]} Or leave {field!r} out with fields=.")


def has_halves(table: Table, path: str) -> bool:
    """Whether a table has samples that belong together."""
    text, bounds = table["key_text"].tobytes(), table["key_bounds"].tolist()
    keys = [text[start:stop] for start, stop in itertools.pairwise(bounds)]
    if len(set(keys)) == len(keys):
        return False
    owners = np.arange(len(keys)).repeat(np.diff(table["member_bounds"])).tolist()
    rows = (
        (keys[n], str(field), 0, 0, 0) for n, field in zip(owners, table["fields"], strict=True)
    )
    return len(_samples(rows, path)) < len(keys)


def gaps(table: Table, size: int) -> list[tuple[int, int]]:
    """The ranges between a table's files in which a link's header may lie."""
    offsets, firsts = np.unique(table["offsets"], return_index=True)
    starts = np.append(0, offsets + -(-table["sizes"][firsts] // tar.BLOCK) * tar.BLOCK)
    sizes = np.append(offsets, size) - starts
    # One gap of the usual size, which is often a PAX header's, stands for all.
    usual = Counter(sizes[1:-1].tolist()).most_common(1)
    is_needed = sizes != (usual[0][0] if usual else 0)
    is_needed[np.flatnonzero(~is_needed)[-1:]] = True
    is_needed &= sizes > tar.BLOCK
    sizes = sizes[is_needed].clip(0, _GAP_BYTES)
    return list(zip(starts[is_needed].tolist(), sizes.tolist(), strict=True))


def _samples(rows: Iterable[_Row], path: str) -> list[list[_Row]]:
    """In the order of their first files.

    Adjacent files join the earlier sample of their key that has none of their fields. If there is
    none, the key has really come again.
    """
    samples: list[list[_Row]] = []
    by_key: dict[bytes, dict[frozenset[str], list[list[_Row]]]] = {}  # And by their fields.
    for key, group in itertools.groupby(rows, itemgetter(0)):
        run, earlier = list(group), by_key.setdefault(key, {})
        fields = frozenset(map(itemgetter(1), run))
        takers = [present for present in earlier if present.isdisjoint(fields)]
        if sum(len(earlier[present]) for present in takers) > 1:
            raise FeedlineError(
                f"In {path}, several samples have the key {tar.quoted(key)}, and nothing says to "
                f"which its file of {min(fields)!r} belongs. Give each sample a key of its own, "
                "or pack each one's files side by side."
            )
        if takers:
            (sample,), fields = earlier.pop(takers[0]), fields | takers[0]
            sample += run
        else:
            samples.append(sample := run)
        earlier.setdefault(fields, []).append(sample)
    return samples


class _Rows:
    """Files, of which the adjacent ones with one key are a sample."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self._fields: dict[str, int] = {}
        self._firsts, self._offsets, self._sizes = (array.array("q") for _ in range(3))
        self._numbers, self._checks = array.array("i"), array.array("I")

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[_Row]:
        fields, spans = list(self._fields), itertools.pairwise([*self._firsts, len(self)])
        for key, span in zip(self.keys, spans, strict=True):
            for n in range(*span):
                field = fields[self._numbers[n]]
                yield key, field, self._offsets[n], self._sizes[n], self._checks[n]

    def add(
        self, key: bytes, field: str, offset: int, size: int, check: int, is_first: bool = False
    ) -> None:
        if is_first or not self.keys or key != self.keys[-1]:
            self.keys.append(key)
            self._firsts.append(len(self._offsets))
        self._offsets.append(offset)
        self._sizes.append(size)
        self._numbers.append(self._fields.setdefault(field, len(self._fields)))
        self._checks.append(check)

    def table(self, digest: bytes) -> Table:
        key_text, key_bounds = pack_names(self.keys)
        field_text, field_bounds = pack_names([field.encode() for field in self._fields])
        return index_table(  # It views these rows, which can then take no more.
            len(self.keys),
            digest,
            key_text=key_text,
            key_bounds=key_bounds,
            field_text=field_text,
            field_bounds=field_bounds,
            member_bounds=np.frombuffer(self._firsts + array.array("q", [len(self)]), _INT64),
            offsets=np.frombuffer(self._offsets, _INT64),
            sizes=np.frombuffer(self._sizes, _INT64),
            fields=np.frombuffer(self._numbers, _INT32),
            checks=np.frombuffer(self._checks, _UINT32),
        )
