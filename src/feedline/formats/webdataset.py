"""WebDataset's conventions: the files of a tar that share a key are one sample."""

import contextlib
import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns, each_row
from feedline.formats import shard_index, shard_stream, tar
from feedline.formats.base import Format, Reader
from feedline.formats.bookmark import Bookmark
from feedline.formats.decoders import decode_column, stays_bytes
from feedline.formats.picks import Picks
from feedline.storage.cache.tables import Table, opened
from feedline.storage.compression import detect, with_compressed
from feedline.storage.names import public_name, shown
from feedline.storage.ranges import Ranges

KEY, URL = "__key__", "__url__"
# What systems and tools leave in a folder that is then packed.
_LITTER_FILES = (b"Thumbs.db", b"desktop.ini")
_LITTER_FOLDERS = frozenset({b".ipynb_checkpoints", b"@eaDir"})
_first_block = itemgetter(slice(tar.BLOCK))

Selection = Mapping[str, tuple[str, ...]]  # For each name, the fields that may supply it.
Layout = tuple[str, ...]  # A sample's fields, as they lie in the shard.
# Its key; its shard, if that is wanted; every field that it has; and the data of those in use.
Record = tuple[bytes, bytes, list[str], dict[str, bytes]]


@dataclass(frozen=True, eq=False)
class _Alike:
    """Records of one layout, by field."""

    keys: Sequence[bytes]
    urls: Sequence[bytes]
    layout: Layout
    data: dict[str, list[bytes]]

    @classmethod
    def of(cls, records: Sequence[Record]) -> "_Alike":
        keys, urls, fields, data = zip(*records, strict=True)
        by_field = {field: list(map(itemgetter(field), data)) for field in data[0]}
        return cls(keys, urls, tuple(fields[0]), by_field)

    def __getitem__(self, span: slice) -> "_Alike":
        data = {field: values[span] for field, values in self.data.items()}
        return _Alike(self.keys[span], self.urls[span], self.layout, data)

    def __iter__(self) -> Iterator[Record]:
        for key, url, *values in zip(self.keys, self.urls, *self.data.values(), strict=True):
            yield key, url, list(self.layout), dict(zip(self.data, values, strict=True))

    def column(self, field: str) -> list[Any]:
        if field in (KEY, URL):
            names = self.keys if field == KEY else self.urls
            return [name.decode(errors="surrogateescape") for name in names]
        return decode_column(field, self.data[field])


class Shards(Format):
    name = "webdataset"
    index_name = "index 2"
    why_empty = "A WebDataset shard needs files with names like KEY.jpg."
    suffixes = (*with_compressed(".tar"), ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
    digests_everything = False  # A scan reads only the first block of each file.

    def __init__(self, selection: Selection | None = None) -> None:
        self._selection = selection
        self._choices = {field for choices in (selection or {}).values() for field in choices}

    def compression(self, head: bytes) -> str | None:
        # A plain tar starts with a file's name, which can look like any magic number.
        return None if tar.is_header(head) else detect(head, ("gzip", "zstd", "bzip2", "xz"))

    def index(self, file: BinaryIO, path: str) -> Table:
        return shard_index.index(file, path, self.split)

    def read(self, picks: Picks, reader: Reader, rows: Array) -> "list[Record] | _Alike":
        for n in np.flatnonzero(picks.lengths("dangling") >= 0).tolist():
            table, path = opened(picks.held[n]), shown(picks.files[n].path)
            shard_index.refuse_dangling(table, path, self._is_wanted)
        firsts, counts = picks.spans("member_bounds")
        # Samples have few different layouts, so what each needs is worked out once.
        layouts, layout_of = _layouts(picks, firsts, counts)
        used = [self._places(layout) for layout in layouts]
        widths = np.array([len(places) for places in used])
        all_places = np.array([place for places in used for place in places.values()], np.int64)
        sizes = widths[layout_of]
        slots = _starts(widths)[layout_of].repeat(sizes) + _counting(sizes)
        members, starts = picks.spread(firsts, sizes, all_places[slots]), _starts(sizes)
        ranges = whole = Ranges(members.counts, members.column("offsets"), members.column("sizes"))
        if lazy := self._lazy_fields(reader.lazy):  # Their first block is still read, and checked.
            is_lazy = np.array([field in lazy for places in used for field in places], bool)[slots]
            ranges = whole._replace(
                sizes=np.where(is_lazy, whole.sizes.clip(max=tar.BLOCK), whole.sizes)
            )
        totals = np.concatenate([[0], np.cumsum(ranges.sizes)])
        picks.refuse_large(totals[starts + sizes] - totals[starts], "sample")
        chunks: list[Any] = _checked_chunks(members, ranges, reader)
        for n, handle in enumerate(reader.handles(whole) if lazy else ()):
            if len(chunks[n]) < handle.size:
                chunks[n] = handle
        keys, starts = _at(picks.names("key_text", "key_bounds"), rows), starts[rows]
        urls = [b""] * len(rows)
        if URL in self._choices:
            shards = np.array(list(map(self._url, picks.paths)), object)
            urls = shards.repeat(picks.counts)[rows].tolist()
        if len(layouts) == 1:
            data = {field: _at(chunks, starts + n) for n, field in enumerate(used[0])}
            return _Alike(keys, urls, layouts[0], data)
        return [
            (key, url, list(layouts[kind]), {f: chunks[n] for n, f in enumerate(used[kind], start)})
            for key, url, kind, start in zip(
                keys, urls, layout_of[rows].tolist(), starts.tolist(), strict=True
            )
        ]

    def records(self, file: BinaryIO, path: str) -> Iterator[Record]:
        return self._records(
            shard_stream.runs(file, path, self.split, self._wanted), path, Bookmark()
        )

    def stream(
        self, open_file: Callable[[], BinaryIO], path: str, bookmark: Bookmark
    ) -> Iterator[Record]:
        runs = shard_stream.checked_runs(open_file, path, self.split, self._wanted, bookmark)
        return self._records(runs, path, bookmark)

    def parse(self, records: "Sequence[Record] | _Alike") -> Columns:
        if not isinstance(records, _Alike):
            if len(set(map(tuple, map(itemgetter(2), records)))) > 1:
                return each_row(
                    functools.partial(self._sample, functools.cache(self._chosen)), records
                )
            records = _Alike.of(records)
        return {name: records.column(field) for name, field in self._chosen(records.layout).items()}

    def describe(self, number: int, record: Record) -> str:
        return _named(record[0])

    def split(self, name: bytes) -> tuple[bytes, str] | None:
        """A member's key and field, or None if it belongs to no sample."""
        folder, slash, base = name.rpartition(b"/")
        # Hidden files include the `._x.jpg` that macOS puts beside `x.jpg`.
        if base.find(b".") < 1 or base in _LITTER_FILES:
            return None
        if (b"__" in name and _is_metadata(name)) or (folder and _is_litter(folder)):
            return None
        dot = self.key_end(base)
        return folder + slash + base[:dot], base[dot + 1 :].decode(errors="replace").lower()

    def key_end(self, base: bytes) -> int:
        return base.index(b".")

    def _records(self, runs: shard_stream.Runs, path: str, bookmark: Bookmark) -> Iterator[Record]:
        url, start = self._url(path), 0
        bookmark.place_of = lambda record: (start,)
        with contextlib.closing(runs):
            for key, fields, data, start in runs:  # noqa: B007
                yield key, url, fields, {field: data[field] for field in self._used(data)}

    def _wanted(self, name: bytes) -> float:
        parts = self.split(name)
        return math.inf if parts and self._is_wanted(parts[1]) else 0

    def _is_wanted(self, field: str) -> bool:
        return not self._selection or field in self._choices

    def _lazy_fields(self, names: Collection[str | int]) -> set[str]:
        """Those of a shard that stay bytes, and supply only these names."""
        selection = self._selection or {name: (name,) for name in names if isinstance(name, str)}
        fields = {field for name in selection if name in names for field in selection[name]}
        others = (choices for name, choices in selection.items() if name not in names)
        return set(filter(stays_bytes, fields.difference(*others)))

    def _places(self, layout: Layout) -> dict[str, int]:
        """Where those of a sample's fields lie that are in use."""
        places = {field: place for place, field in enumerate(layout)}
        return {field: places[field] for field in self._used(places)}

    def _used(self, fields: Collection[str]) -> Collection[str]:
        if not self._selection:
            return fields
        chosen = {_first(choices, fields) for choices in self._selection.values()}
        return [field for field in fields if field in chosen]

    def _url(self, path: str) -> bytes:
        return os.fsencode(public_name(path)) if URL in self._choices else b""

    def _chosen(self, fields: Layout) -> dict[str, str]:
        """For each name in a sample, the field that supplies it."""
        if len(set(fields)) < len(fields):
            twice = Counter(fields).most_common(1)[0][0]
            raise SampleError(
                f"the field {twice!r} comes twice: the sample has {sorted(fields)}. Give each "
                "file in the shard a name of its own, in more than letter case."
            )
        chosen = {}
        for name, choices in (self._selection or {f: (f,) for f in (KEY, *fields)}).items():
            if (field := _first(choices, fields)) is None:
                raise _missing(name, choices, fields)
            chosen[name] = field
        return chosen

    def _sample(self, choose: Callable[[Layout], dict[str, str]], record: Record) -> dict[str, Any]:
        key, url, fields, data = record
        one = _Alike([key], [url], tuple(fields), {field: [data[field]] for field in data})
        return {name: one.column(field)[0] for name, field in choose(one.layout).items()}


class DottedShards(Shards):
    """Shards whose keys have dots in them, so that a key ends at the last."""

    name = "webdataset-last-dot"

    def key_end(self, base: bytes) -> int:
        dot = base.rindex(b".")
        # `.gz` says how a field is stored, and the extension before it what the field is.
        if base[dot:].lower() == b".gz" and b"." in base[:dot]:
            return base.rindex(b".", 0, dot)
        return dot


def _layouts(picks: Picks, firsts: Array, counts: Array) -> tuple[list[Layout], Array]:
    """The different layouts of some samples, and which of them each has."""
    members = picks.spread(firsts, counts, _counting(counts))
    fields = members.at(members.column("fields")).names("field_text", "field_bounds")
    first = fields[: counts[0]]
    if (counts == len(first)).all() and fields == first * len(counts):
        return [tuple(map(bytes.decode, first))], np.zeros(len(counts), np.int64)
    numbers: dict[tuple[bytes, ...], int] = {}
    spans = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    layout_of = [numbers.setdefault(tuple(fields[a:b]), len(numbers)) for a, b in spans]
    return [tuple(map(bytes.decode, layout)) for layout in numbers], np.array(layout_of)


def _checked_chunks(members: Picks, ranges: Ranges, reader: Reader) -> list[bytes]:
    from isal.isal_zlib import crc32  # The same values as zlib's, sooner. No trainer needs it.

    chunks = reader.each(ranges)
    checks = np.fromiter(map(crc32, map(_first_block, chunks)), np.int64, len(chunks))
    members.refuse(checks != members.column("checks"), ranges.offsets)
    return chunks


def _starts(counts: Array) -> Array:
    starts: Array = np.cumsum(counts) - counts
    return starts


def _counting(counts: Array) -> Array:
    """From 0 up to each count, end to end."""
    numbers: Array = np.arange(counts.sum()) - _starts(counts).repeat(counts)
    return numbers


def _at(items: list[bytes], places: Array) -> list[bytes]:
    return list(map(items.__getitem__, places.tolist()))


def _named(key: bytes) -> str:
    return f"sample {key.decode(errors='surrogateescape')!r}"


def _is_metadata(name: bytes) -> bool:
    top = name.removeprefix(b"./").partition(b"/")[0]
    return len(top) >= 4 and top.startswith(b"__") and top.endswith(b"__")


@functools.lru_cache(maxsize=64)
def _is_litter(folder: bytes) -> bool:
    return not _LITTER_FOLDERS.isdisjoint(folder.split(b"/"))


def _first(choices: Sequence[str], fields: Collection[str]) -> str | None:
    for field in choices:
        if field in fields or field in (KEY, URL):
            return field
    return None


def _missing(name: str, choices: Sequence[str], fields: Sequence[str]) -> SampleError:
    fix = "only some samples lack it, leave fields= out and fill it with map"
    if any(field.endswith(f".{choice}") for field in fields for choice in choices):
        fix = "the files' names have dots before their extensions, pass key_ends='last_dot'"
    return SampleError(
        f"there is no {';'.join(choices)!r} for the field {name!r}: the sample has "
        f"{sorted(fields)}. Name those in fields=; or if {fix}."
    )
