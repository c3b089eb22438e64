"""A shuffle that answers 'what is at position i?' with no table.

A number is written as two digits in base `side`, and a Feistel network adds to each digit, in
turn, a hash of the other. That permutes a square just larger than the length. A result beyond the
length goes through again ("cycle walking"), which keeps it a bijection. A square fits far more
tightly than a power of two, so long lengths almost never walk.
"""

import math

import numpy as np

from feedline.order.keys import Words, derive, hashes, scramble

_ROUNDS = 10
_MIN_SIDE = 6  # Smaller squares need many more rounds to make all orders equally likely.


def permute(positions: Words, length: int | Words, keys: Words) -> Words:
    """Map positions in [0, length) through a permutation. Each may have its own length and key."""
    lengths = np.array(length, np.uint64, ndmin=1)
    distinct, which = np.unique(lengths, return_inverse=True) if lengths.size > 1 else (lengths, 0)
    sides = np.array(list(map(_side, distinct.tolist())), np.uint64)[which]
    keys = derive(keys, np.arange(_ROUNDS, dtype=np.uint64)[:, None])  # (rounds, keys)
    result = _feistel(positions, sides, keys)
    outside = np.flatnonzero(result >= lengths)
    while outside.size:
        their_keys = keys if keys.size == _ROUNDS else keys[:, outside]
        side, end = (sides[outside], lengths[outside]) if sides.ndim else (sides, lengths)
        result[outside] = _feistel(result[outside], side, their_keys)
        outside = outside[result[outside] >= end]
    return result


def random_order(length: int, key: Words) -> list[int]:
    """A whole permutation at once, which for a short length is much the cheaper way."""
    order: list[int] = np.argsort(hashes(length, key)).tolist()
    return order


def _side(length: int) -> int:
    side = max(math.isqrt(max(length - 1, 0)) + 1, _MIN_SIDE)
    return side + side % 2  # With an odd side, the network could reach only even permutations.


def _feistel(numbers: Words, side: np.uint64 | Words, keys: Words) -> Words:
    high, low = np.divmod(numbers, side)
    for key in keys:
        # The hash is halved so that the sum cannot wrap, which would break the bijection.
        total = high + (scramble(key ^ low) >> np.uint64(1))
        high, low = low, total - total // side * side  # NumPy vectorises `//`, but not `%`.
    result: Words = high * side + low
    return result
