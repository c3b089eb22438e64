"""Some records of several files, looked up in their indexes all at once."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.core.buffers import Array
from feedline.core.limits import RECORD
from feedline.formats.refusals import misfit, too_large
from feedline.storage.names import shown
from feedline.storage.ranges import Ranges, owner
from feedline.storage.tables import Table


@dataclass(frozen=True, eq=False)
class Picks:
    """So many of the first file, then so many of the next. They may repeat, in any order."""

    tables: Sequence[Table]
    paths: Sequence[str]
    counts: Array
    numbers: Array  # Each within its file.

    @functools.cached_property
    def by_file(self) -> list[tuple[Table, Array]]:
        bounds = itertools.pairwise([0, *np.cumsum(self.counts).tolist()])
        return [(t, self.numbers[a:b]) for t, (a, b) in zip(self.tables, bounds, strict=True)]

    def column(self, name: str) -> Array:
        """Each one's value in an array of its table, as int64."""
        return _joined([table[name][numbers] for table, numbers in self.by_file])

    def spans(self, name: str) -> tuple[Array, Array]:
        """Each one's start and size, from an array that has every start and then the end."""
        starts = self.column(name)
        stops = _joined([table[name][1:][numbers] for table, numbers in self.by_file])
        return starts, stops - starts

    def end_to_end(self) -> Ranges:
        """For a format whose table has the records' "bounds"."""
        return Ranges(self.counts, *self.spans("bounds"))

    def spread(self, starts: Array, counts: Array, within: Array) -> "Picks":
        """For each of these, so many other rows of its table, each at a distance from its start."""
        before = np.concatenate([[0], np.cumsum(counts)])[np.cumsum(self.counts)]
        numbers = starts.repeat(counts) + within
        return replace(self, counts=np.diff(before, prepend=0), numbers=numbers)

    def refuse(self, is_misfit: Array, offsets: Array) -> None:
        if is_misfit.any():
            row = int(is_misfit.argmax())
            raise misfit(self._path(row), offsets.item(row))

    def refuse_large(self, sizes: Array, noun: str) -> None:
        """When they are read, since an index is the same under any limit."""
        if sizes.item(row := int(sizes.argmax())) > RECORD.value:
            raise too_large(self._path(row), f"{noun} {self.numbers[row]:,}", sizes.item(row))

    def _path(self, row: int) -> str:
        return shown(self.paths[owner(self.counts, row)])


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate(arrays, dtype=np.int64)
