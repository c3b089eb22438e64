"""Files whose records can be found only through an index. As a stream, they are read in order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from feedline.core.errors import UsageError
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.formats.base import IndexedFormat
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Streaming
from feedline.sources import scans
from feedline.sources.contents import refuse_unwritten
from feedline.sources.names import Files, Names, from_files, streamed
from feedline.sources.records import read_block
from feedline.sources.scans import Index
from feedline.sources.versions import FileSource, for_parts, note, remember, with_known_files
from feedline.storage.files import File, changed_error, shown, stat


@dataclass(frozen=True, eq=False)
class IndexedFiles(FileSource):
    names: Names
    format: IndexedFormat

    reads_together = True

    @classmethod
    def dataset(cls, files: Files, format: IndexedFormat, stream: bool | Streaming) -> Dataset:
        def make_source(names: Names, streaming: Streaming | None) -> IndexedFiles:
            if streaming:
                raise UsageError(
                    f"fl.{format.name} needs an index of each file, so it cannot read a pipe: "
                    "command. Save the output, and name that file."
                )
            return cls(names, format)

        return streamed(from_files(files, False, make_source), stream)

    def why_empty(self) -> str:
        return self.format.why_empty

    def list_parts(self) -> list[Listed]:
        return self.listed(self.names.resolve(self.format.suffixes))

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        """Whatever it costs, since there is no other way to read these files."""
        return [*for_parts(self._scan, parts)]

    def fetch(self, places: Places) -> Any:
        parts, _ = places.by_part()
        read = functools.partial(read_block, self, self.format_for(parts[0]), places)
        return with_known_files(parts, self._index, read, self._is_same)

    def parse(self, records: Any) -> Columns:
        return self.format.parse(records)

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"{self.format.describe(index, record)} of {shown(part.path)}"

    def terms(self, index: Index) -> bytes:
        """What a file's note holds after its scan, for `agreed`."""
        return self.format.name.encode()

    def format_for(self, part: Part) -> IndexedFormat:
        """The format, with what `agreed` has left in every part's note."""
        return self.format

    def _scan(self, part: Part) -> Scanned:
        file = stat(part.path)
        refuse_unwritten(file.path, file.size)
        index = scans.scan(self.format, file)
        noted, digest = note(self.terms(index), file), index.digest
        # With the cache off, this is the only copy.
        remember(replace(part, digest=digest, note=noted), file, index)
        return Scanned(index.records, digest, noted, file.size if index.contents.compression else 0)

    def _index(self, part: Part, file: File) -> Index:
        if (index := scans.scan(self.format, file)).digest != part.digest:
            raise changed_error(part.path)
        return index

    def _is_same(self, part: Part, file: File) -> bool:
        return self.format.digests_everything
