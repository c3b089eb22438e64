"""The pass that `filter`, `pack` and `bucket` make over indexed data before its first step."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar, cast

from feedline.core.buffers import Allocate, Array
from feedline.core.nested import Columns
from feedline.order.keys import Words
from feedline.stages.packed_rows import Census
from feedline.stages.reorder import Located, Reorder
from feedline.stages.stage import Stage


class Measurer(Stage):
    """The last test of a measuring pass, which gives a number for each sample."""

    has_lengths: ClassVar[bool] = True  # If not, its numbers are not kept.
    drops_empty: ClassVar[bool] = False  # Whether samples whose number is 0 are left out.
    only_compares: ClassVar[bool] = False  # Any numbers will do that are equal where its own are.

    @property
    def field(self) -> str | int | None:
        """The only one that it reads, if the stages that keep that one may be left out."""
        return None

    def packed_fields(self, census: Census, count: int) -> tuple[str | int, ...]:
        """From the census of all the samples that are kept."""
        return ()


@dataclass(frozen=True, eq=False)
class Keep(Reorder):
    """One measuring pass over indexed data: filters, and then what gives each sample's length.

    Each test comes after so many of the pipeline's transforms. The survey fills in the results.
    """

    key_name = "Keep"

    tests: tuple[tuple[Stage, int], ...]
    name: str | None
    positions: Words | None = None
    lengths: Array | None = None
    digest: str = ""  # See `pipeline/digests.py`.

    @property
    def measurer(self) -> Measurer:
        return cast(Measurer, self.tests[-1][0])

    def length(self, before: int | None) -> int | None:
        assert self.positions is not None
        return len(self.positions)

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        assert self.positions is not None
        return self.positions[positions], passes

    def __str__(self) -> str:
        assert self.positions is not None
        digest = hashlib.sha256(self.positions.astype("<u8", copy=False).data)
        if self.lengths is not None:
            digest.update(self.lengths.astype("<f8", copy=False).data)
        return f"filter({len(self.positions)} kept, {digest.hexdigest()[:16]})"


@dataclass(frozen=True)
class Counted(Measurer):
    """For a filter, which needs only to know what is left."""

    has_lengths = False

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return [1] * len(keys)
