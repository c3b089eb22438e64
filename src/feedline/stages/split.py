"""`split`, on indexed data and on a stream."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from feedline.core.buffers import Array
from feedline.core.timing import Kind
from feedline.order.keys import Words, derive, root_key
from feedline.order.permutation import permute
from feedline.order.slices import split_bounds
from feedline.stages.reorder import Reorder
from feedline.stages.samples import Faults, Samples
from feedline.stages.stage import Marker, Where


@dataclass(frozen=True)
class _Piece:
    """Which of a `split`'s results this is."""

    shares: tuple[Fraction, ...]
    piece: int
    seed: int

    def __str__(self) -> str:
        return f"split([{', '.join(map(str, self.shares))}], seed={self.seed})[{self.piece}]"


class Split(_Piece, Reorder):
    """One piece of a fixed permutation, the same whatever the loader's seed and the epoch."""

    def length(self, before: int | None) -> int | None:
        assert before is not None
        bounds = split_bounds(before, self.shares)
        return bounds[self.piece + 1] - bounds[self.piece]

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        assert before is not None
        start = np.uint64(split_bounds(before, self.shares)[self.piece])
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
        low, high = split_bounds(2**63, self.shares)[self.piece : self.piece + 2]
        return (key >> 1 >= low) & (key >> 1 < high)
