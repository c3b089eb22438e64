"""How positions are cut into steps and dealt to ranks. Every rank gets the same step count."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline.order.keys import Words


def step_count(length: int, global_size: int, *, drop: bool, multiple_of: int = 1) -> int:
    """Steps that cover `length` positions, rounded down if `drop` and otherwise up."""
    group = global_size * multiple_of
    return (length // group if drop else -(-length // group)) * multiple_of


def rank_positions(steps: Words, global_size: int, rank: int, world_size: int) -> Words:
    """A rank's contiguous slice of each step, with shape (steps, size per rank)."""
    size = global_size // world_size
    within_step = np.arange(rank * size, (rank + 1) * size, dtype=np.uint64)
    return steps[:, None] * np.uint64(global_size) + within_step


def split_bounds(length: int, shares: Sequence[Fraction]) -> list[int]:
    """Cut points from 0 to `length`. Rounding running totals loses and repeats nothing."""
    total = sum(shares)
    return [0, *(round(length * share / total) for share in itertools.accumulate(shares))]
