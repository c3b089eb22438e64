"""Keyed seeds. Every random choice is a hash of what it depends on, never a generator's state."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(factor, np.uint64) for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def root_key(seed: int, purpose: str) -> Words:
    """One key, as an array that broadcasts. Different purposes give unrelated keys."""
    digest = hashlib.blake2b(f"{seed}:{purpose}".encode(), digest_size=8).digest()
    return np.array([int.from_bytes(digest, "little")], np.uint64)


def derive(key: Words, *values: Words | int) -> Words:
    """Fold values into a key, element by element. Neighbouring inputs give unrelated keys."""
    for value in values:
        key = scramble(key + _GOLDEN_GAMMA * (np.array(value, np.uint64, ndmin=1) + np.uint64(1)))
    return key


def hashes(count: int, key: Words) -> Words:
    """A random word for each of so many positions."""
    return derive(key, np.arange(count, dtype=np.uint64))


def scramble(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection in which each input bit moves every output bit."""
    words = words ^ (words >> _SHIFTS[0])  # A new array, which the rest may change in place.
    words *= _FACTORS[0]
    words ^= words >> _SHIFTS[1]
    words *= _FACTORS[1]
    words ^= words >> _SHIFTS[2]
    return words
