"""Which lane of a stream each sample of a step comes from.

A step is cut into equal columns, as many as divide both its size and the lanes. A column draws in
turn from its own lanes, and a rank has a contiguous run of columns. So a lane belongs to one rank,
and a step is the same on any number of ranks that divides the lanes.
"""

import math
from collections.abc import Iterator


def rank_lanes(lanes: int, global_size: int, rank: int, world_size: int) -> list[int]:
    columns = math.gcd(lanes, global_size)
    return [lane for lane in range(lanes) if lane % columns * world_size // columns == rank]


def lane_draws(
    step: int, lanes: int, global_size: int, rank: int, world_size: int
) -> Iterator[tuple[int, int]]:
    """A rank's slice of a step, as lanes and how many samples each gives."""
    columns = math.gcd(lanes, global_size)
    size, turns = global_size // columns, lanes // columns
    for column in range(rank * columns // world_size, (rank + 1) * columns // world_size):
        for first in range(min(size, turns)):
            yield column + columns * ((step * size + first) % turns), share(size, first, turns)


def share(count: int, lane: int, lanes: int) -> int:
    """What one lane gets when `count` things are dealt in turn."""
    return (count - lane + lanes - 1) // lanes
