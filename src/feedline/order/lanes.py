"""Which lane of a stream each row of a step comes from.

Row i of the run comes from lane i mod `lanes`, so how much a lane has given depends on no rank. A
step lays its rows out lane by lane: it is cut into equal columns, as many as divide both its size
and the lanes, and each column has lanes of its own. A rank takes a range of those rows.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

_ALL = slice(None)


@dataclass(frozen=True)
class RowRange:
    """The rows from `start` to `stop` of every step.

    A column's lanes take turns at coming first. If it `is_steady` each has a place instead, which
    gives another order but lets a part of a column do with a part of its lanes.
    """

    lanes: int
    global_size: int
    start: int
    stop: int
    is_steady: bool = False

    @functools.cached_property
    def columns(self) -> int:
        return math.gcd(self.lanes, self.global_size)

    @property
    def has_whole_lanes(self) -> bool:
        """Whether its lanes give no other rows."""
        size = self.global_size // self.columns
        return not (self.start % size or self.stop % size)

    @functools.cached_property
    def needed(self) -> frozenset[int]:
        """The lanes that ever give one of its rows."""
        size, turns = self.global_size // self.columns, self.lanes // self.columns
        return frozenset(
            column + self.columns * (place * size % turns)
            for column in range(self.start // size, -(-self.stop // size))
            for place in range(turns)
            if not self.is_steady
            or (
                self.start * turns < column * size * turns + (place + 1) * size
                and column * size * turns + place * size < self.stop * turns
            )
        )

    def draws(self, before: int) -> Iterator[tuple[int, int, slice]]:
        """After so many rows of the run: each lane, how many it gives, and which are in range."""
        size, turns = self.global_size // self.columns, self.lanes // self.columns
        if size == turns == 1:  # A lane for each row, of which there are many.
            yield from ((lane, 1, _ALL) for lane in range(self.start, self.stop))
            return
        for column in range(self.start // size, -(-self.stop // size)):
            row, first = column * size, share(before, column, self.columns)
            in_turn = range(first, first + min(size, turns))
            for turn in range(0, turns * size, size) if self.is_steady else in_turn:
                lane = column + self.columns * (turn % turns)
                count = share(size, (turn - first) % turns, turns)
                if count and lane in self.needed:
                    yield lane, count, slice(max(0, self.start - row), max(0, self.stop - row))
                row += count


def share(count: int, lane: int, lanes: int) -> int:
    """What one lane gets when `count` things are dealt in turn."""
    return (count - lane + lanes - 1) // lanes
