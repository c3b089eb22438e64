"""`split`, on indexed data and on a stream."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from feedline.core.buffers import Array
from feedline.core.timing import Kind
from feedline.order.keys import Words, derive, root_key
from feedline.order.permutation import permute
from feedline.order.slices import split_bounds
from feedline.stages.reorder import Located, Reorder
from feedline.stages.samples import Faults, Samples
from feedline.stages.stage import Marker, Where


@dataclass(frozen=True)
class _Piece:
    """Which of a `split`'s results this is."""

    shares: tuple[Fraction, ...]
    piece: int
    seed: int

    def _bounds(self, length: int) -> list[int]:
        return split_bounds(length, self.shares)[self.piece : self.piece + 2]

    def __str__(self) -> str:
        return f"split([{', '.join(map(str, self.shares))}], seed={self.seed})[{self.piece}]"


class Split(_Piece, Reorder):
    """One piece of a fixed permutation, the same whatever the loader's seed and the epoch."""

    def length(self, before: int | None) -> int | None:
        start, stop = self._bounds(before or 0)
        return stop - start

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        start = np.uint64(self._bounds(before)[0])
        return permute(positions + start, before, root_key(self.seed, "split")), passes


@dataclass(frozen=True)
class HashSplit(_Piece, Marker):
    """A stream's `split`: a fixed hash of where each sample lies decides its piece."""

    chooses = goes_by_place = overlaps_reads = True
    draws = False

    depth: int  # How many splits come before it, each of which must hash in its own way.

    def purpose(self) -> tuple[Kind, str]:
        return "batching", "split()"

    def chosen(self, made: Samples, faults: Faults, where: Where) -> Samples:
        for identity in list(faults):  # The other pieces' bad samples are not this one's concern.
            row, *lineage = np.array(identity, np.uint64)[:, None]
            if len(lineage) >= len(made.lineage) and not self._holds(*where(row), *lineage):
                del faults[identity]
        kept, samples = np.flatnonzero(self._holds(*where(made.rows), *made.lineage)), made.listed()
        return made.picked([samples[place] for place in kept.tolist()], kept)

    def _holds(self, *place: Words) -> Array:
        """For each sample: its file's key, its index there, and which child of that it is."""
        key = derive(root_key(self.seed, "split"), self.depth, *place)
        low, high = self._bounds(2**63)
        return (key >> 1 >= low) & (key >> 1 < high)
