"""A block on its way through the stages, with what tells its samples apart."""

from dataclasses import dataclass
from typing import Any

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.nested import Columns
from feedline.order.keys import Words
from feedline.stages.bad_samples import Fault

Identity = tuple[int, ...]  # A sample's row, and then its lineage.
Faults = dict[Identity, Fault]


@dataclass(slots=True)
class Samples:
    """Columns, and which record each sample comes from."""

    columns: Columns
    rows: Array  # For each sample, its record's row in the request. They never decrease.
    lineage: tuple[Words, ...] = ()  # For each `flat_map` so far, which child each sample is.

    def listed(self) -> list[Any]:
        return nested.rows(self.columns, len(self.rows))

    def picked(self, columns: Columns, places: Any) -> "Samples":
        """Other columns, whose samples come from those at `places`."""
        return Samples(columns, self.rows[places], tuple(line[places] for line in self.lineage))

    def identity(self, place: int) -> Identity:
        return tuple(int(numbers[place]) for numbers in (self.rows, *self.lineage))
