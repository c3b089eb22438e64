"""Some records of several files, looked up in their indexes all at once.

A shuffled block may have one record from each of thousands of files, so that loop is in C.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.core.buffers import Array
from feedline.core.limits import RECORD
from feedline.formats import _kernel
from feedline.formats.refusals import misfit, too_large
from feedline.storage.cache.tables import Held, Table, opened
from feedline.storage.names import File, shown
from feedline.storage.ranges import Ranges, owner, packed


@dataclass(frozen=True, eq=False)
class Picks:
    """So many of the first file, then so many of the next. They may repeat, in any order."""

    held: Sequence[Held]
    files: Sequence[File]
    counts: Array
    numbers: Array  # Each within its file.

    @property
    def tables(self) -> list[Table]:
        return list(map(opened, self.held))

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    def at(self, numbers: Array) -> "Picks":
        """For each of these, another row of its table."""
        return replace(self, numbers=numbers)

    def column(self, name: str, *, optional: bool = False) -> Array:
        """Each one's value in an array of its table, as int64; or -1 if an `optional` is absent."""
        places = packed(self.counts), packed(self.numbers)
        found = _kernel.pick_numbers(tuple(self.held), name, optional, *places)
        return np.frombuffer(found, np.int64)

    def spans(self, name: str) -> tuple[Array, Array]:
        """Each one's start and size, from an array that has every start and then the end."""
        starts = self.column(name)
        return starts, self.at(self.numbers + 1).column(name) - starts

    def names(self, text: str, bounds: str) -> list[bytes]:
        """Each one's string, from the two arrays that `pack_names` made."""
        tables, counts = tuple(self.held), packed(self.counts)
        starts = _kernel.pick_numbers(tables, bounds, False, counts, packed(self.numbers))
        stops = _kernel.pick_numbers(tables, bounds, False, counts, packed(self.numbers + 1))
        return _kernel.pick_strings(tables, text, counts, bytes(starts), bytes(stops))

    def lengths(self, name: str) -> Array:
        """Of that array in each file's table, or -1 where it is absent."""
        return np.frombuffer(_kernel.array_lengths(tuple(self.held), name), np.int64)

    def end_to_end(self) -> Ranges:
        """For a format whose table has the records' "bounds"."""
        return Ranges(self.counts, *self.spans("bounds"))

    def spread(self, starts: Array, counts: Array, within: Array | int) -> "Picks":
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
        return shown(self.files[owner(self.counts, row)].path)
