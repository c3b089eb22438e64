"""Files of records in any `Format`, read by index or as a stream."""

import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec
import numpy as np
from msgspec.structs import replace

from feedline.core.checksum import checksum
from feedline.core.errors import SampleError, UsageError
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.formats.base import Format, IndexedFormat
from feedline.formats.bookmark import Bookmark
from feedline.formats.picks import Picks
from feedline.formats.tfrecord import TFRecords
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source, Streaming
from feedline.sources import scans, side_files, sidecars
from feedline.sources.contents import BlockReader, open_in_order, refuse_unwritten
from feedline.sources.names import Files, Names, from_files
from feedline.sources.scans import Index
from feedline.sources.summaries import Seen, summarised
from feedline.sources.versions import (
    FileSource,
    for_parts,
    note,
    remember,
    scanned_as,
    terms_of,
    with_known_files,
)
from feedline.storage.files import File, changed_error, shown, stat
from feedline.storage.listing import listing


def record_files(
    files: Files,
    format: Format,
    *,
    stream: bool | Streaming = False,
    index: listing.PathLike | None = None,
) -> Dataset:
    index_path = None if index is None else listing.absolute(index)

    def make_source(names: Names, streaming: Streaming | None) -> Source:
        if streaming and index_path:
            raise UsageError(
                f"Got index={shown(index_path)!r} for a stream, which reads in order and uses no "
                "index. Leave out one of index= and stream=; a pipe is always a stream."
            )
        return RecordFiles(names, format, streaming, index_path)

    return from_files(files, stream, make_source)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[str, sidecars.Sidecar | None]).decode


@dataclass(frozen=True, eq=False)
class RecordFiles(FileSource):
    names: Names
    format: Format
    streaming: Streaming | None = None
    index: str | None = None
    thorough: bool = False  # Check every sidecar at the start, and so have every file's index.

    reads_together = reads_for_others = has_former = True

    @property
    def may_vary(self) -> bool:
        return self.format.may_vary

    def why_empty(self) -> str:
        return self.format.why_empty

    def list_parts(self) -> list[Listed]:
        found = side_files.data_files(self.names.resolve(self.format.suffixes), self.format)
        paths = [path for path, _ in found if path != self.index or len(found) == 1]
        said: Sequence[sidecars.Sidecar | None]
        if self.streaming:
            return self.listed(paths)
        if self.index:
            said = side_files.in_index(paths, self.format, self.index)
        elif isinstance(self.format, TFRecords):
            said = side_files.beside(paths)
        else:
            said = [sidecar for _, sidecar in found]
        plain = self._note(None)
        return [
            Listed(path, self._note(sidecar) if sidecar else plain)
            for path, sidecar in zip(paths, said, strict=True)
        ]

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        def scan(seen: Seen) -> list[Scanned | int]:
            return for_parts(functools.partial(self._scan, costly, seen), parts)

        # With `costly`, the indexes themselves may be what is wanted.
        if costly or self.thorough or self.format.may_vary or _sidecar(parts[0]):
            return scan({})
        return summarised(self.format, parts, scan)

    def fetch(self, places: Places) -> Any:
        parts, _ = places.by_part()
        read = functools.partial(read_block, self, self.format, places)
        learn = functools.partial(self.index_of, copy_remote=places.whole_files)
        return with_known_files(parts, learn, read, self._is_same)

    def records_from(self, part: Part, key: int, bookmark: Bookmark) -> Generator[Any, None, None]:
        heads: list[bytes] = []

        def compression(head: bytes) -> str | None:
            heads.append(head)
            return self.format.compression(head)

        def open_file() -> BinaryIO:
            if (file := open_in_order(part, compression)).seekable():
                bookmark.file_check = checksum((scanned_as(part).size, heads[0]))
            else:
                bookmark.start = ()
            return file

        yield from self.format.stream(open_file, shown(part.path), bookmark)

    def parse(self, records: Any) -> Columns:
        try:
            return self.format.parse(records)
        except SampleError as error:
            # A block is parsed check by check, and an earlier record may fail a later check.
            if error.row:
                self.parse(records[: error.row])
            raise

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"{self.format.describe(index, record)} of {shown(part.path)}"

    def edition(self, part: Part) -> bytes | None:
        is_known_whole = (
            not self.streaming and self.format.digests_everything and not _sidecar(part)
        )
        return part.digest if is_known_whole else super().edition(part)

    def index_of(self, part: Part, file: File, copy_remote: bool = False) -> Index:
        """The index of this worker's file, if that is the file that was scanned."""
        if sidecar := _sidecar(part):
            return sidecars.checked_index(sidecar, self.format, part, file, self.index, copy_remote)
        index = scans.scan(self.format, file, copy_remote)
        if index.digest != part.digest:
            raise changed_error(part.path)
        return index

    def scan_size(self, part: Part) -> int:
        """The bytes that a scan of a listed part would read, from any place."""
        file, sidecar = stat(part.path), _sidecar(part)
        return 0 if sidecar or scans.cached(self.format, file) else file.size

    def _scan(self, costly: bool, seen: Seen, part: Part) -> Scanned | int:
        file, attributes = seen.get(part.path) or (stat(part.path), None)
        sidecar = _sidecar(part)
        refuse_unwritten(file.path, file.size)
        index = None
        if sidecar and (summary := sidecars.summary(sidecar, self.format, file, self.index)):
            sidecar, count, digest, is_packed = summary
        elif index := (scans.scan if costly else scans.scan_if_cheap)(self.format, file):
            sidecar, count, digest = None, index.records, index.digest
            is_packed = index.contents.compression is not None
        else:
            return file.size
        part = replace(part, count=count, digest=digest, note=self._note(sidecar, file, attributes))
        if index:  # With the cache off, this is the only copy.
            remember(part, file, index)
        elif self.thorough:
            self.index_of(part, file)
        shared = (sidecar.entry.former or b"") if isinstance(sidecar, sidecars.Shared) else b""
        former = index.former if index else shared
        return Scanned(count, digest, part.note, file.size if is_packed else 0, former)

    def _note(
        self,
        sidecar: sidecars.Sidecar | None,
        scanned: File | None = None,
        attributes: int | None = None,
    ) -> bytes:
        return note(_encode((self.format.name, sidecar)), scanned, attributes)

    def _is_same(self, part: Part, file: File) -> bool:
        """Of a file that `index_of` has passed, which with no sidecar means that it scanned it."""
        return self.format.digests_everything and (
            not _sidecar(part) or scans.scan(self.format, file).digest == part.digest
        )


def read_block(source: Source, format: IndexedFormat, places: Places, indexes: list[Index]) -> Any:
    """The records at `places`, given the index of each part that has some."""
    (_, counts), order = places.by_part(), places.in_stored_order()
    rows = np.empty_like(order)
    rows[order] = np.arange(len(order))
    # `zip` would make an object for each file, and so wake the garbage collector.
    reader = BlockReader([*map(attrgetter("contents"), indexes)], source, places)
    held = tuple(map(attrgetter("held"), indexes))
    return format.read(Picks(held, reader.files, counts, places.indexes[order]), reader, rows)


def _sidecar(part: Part) -> sidecars.Sidecar | None:
    sidecar: sidecars.Sidecar | None = _decode(terms)[1] if (terms := terms_of(part)) else None
    return sidecar
