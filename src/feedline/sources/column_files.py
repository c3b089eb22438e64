"""What Parquet and Arrow files have in common. A row has no bytes of its own, so is no `Format`."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns, detached, each_row
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Streaming
from feedline.sources.names import Names
from feedline.sources.versions import FileSource, with_known_files
from feedline.storage.files import File, for_files, shown

RowReader = Callable[[list[int]], Iterable[Any]]  # One file's records, by their numbers.


@dataclass(frozen=True, eq=False)
class ColumnFiles(FileSource):
    names: Names
    selection: dict[str, str] | None
    streaming: Streaming | None = None

    reads_for_others = True

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The stored names of those that are wanted, or None for all."""
        return tuple(sorted(set(self.selection.values()))) if self.selection else None

    @abc.abstractmethod
    def row_reader(self, part: Part, file: File) -> RowReader:
        """It outlasts the source. A file whose digest is not the part's must be refused."""

    @abc.abstractmethod
    def values(self, record: Any) -> dict[str, Any] | str:
        """A record's columns, or why it is bad."""

    def fetch(self, places: Places) -> list[Any]:
        parts, counts = places.by_part()
        groups = np.split(places.in_stored_order(), np.cumsum(counts[:-1]))
        records: list[Any] = [None] * len(places)

        def read(readers: list[RowReader]) -> list[Any]:
            def read_part(number: int) -> None:
                found = readers[number](places.indexes[groups[number]].tolist())
                for row, record in zip(groups[number].tolist(), found, strict=True):
                    records[row] = record

            for_files(read_part, range(len(parts)), [part.path for part in parts])
            return records

        return with_known_files(parts, self.row_reader, read)

    def parse(self, records: Any) -> Columns:
        return each_row(self._sample, records)

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"row {index} of {shown(part.path)}"

    def _sample(self, record: Any) -> dict[str, Any]:
        if isinstance(row := self.values(record), str):
            raise SampleError(row)
        names = self.selection.items() if self.selection else zip(row, row, strict=True)
        return {name: detached(row[column]) for name, column in names}


def refuse_other_classes(first: Mapping[str, int], own: Mapping[str, int], part: Part) -> None:
    """Each has a checksum of the names, for every column that is a ClassLabel."""
    for column, names in own.items():
        if first.get(column, names) != names:
            raise FeedlineError(
                f"In {shown(part.path)}, the ClassLabel of the column {column!r} has other names "
                "than in the first file, so one number would stand for two classes. Read each set "
                "on its own, renumber it with map, and join them with concat."
            )
