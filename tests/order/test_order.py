import collections
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.order.keys import derive, root_key
from feedline.order.permutation import permute
from feedline.order.slices import rank_positions, split_bounds, step_count


def words(values):
    return np.array(values, np.uint64)


def whole_permutation(length, seed=0, epoch=0):
    key = derive(root_key(seed, "test"), epoch)
    return permute(np.arange(length, dtype=np.uint64), length, key).astype(np.int64)


def chi_square_sigmas(counts):
    """How many standard deviations the counts lie from a uniform draw's."""
    counts = np.asarray(counts, float).ravel()
    freedom = counts.size - 1
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    variance = 2 / (9 * freedom)  # Wilson and Hilferty's cube root is near normal for few cells.
    return ((chi_square / freedom) ** (1 / 3) - (1 - variance)) / variance**0.5


def test_golden_values():
    """Saved states depend on these. They must never change."""
    assert root_key(0, "x").item() == 18440893294668129948
    assert derive(root_key(0, "x"), 1, 2).item() == 14308202433783882743
    key, first = root_key(7, "golden"), words(range(4))
    assert permute(first, 10, key).tolist() == [9, 6, 8, 7]
    assert permute(first, 1_281_167, key).tolist() == [1008806, 797876, 301684, 404858]
    assert permute(first[:2], 2**40 + 1, key).tolist() == [316817968307, 795199543882]


@given(st.integers(0, 3000), st.integers())
def test_any_length_is_a_bijection(length, seed):
    assert sorted(whole_permutation(length, seed)) == list(range(length))


@pytest.mark.parametrize("length", [2**20 - 1, 2**20, 2**20 + 1, 1002**2 - 1, 1002**2 + 1])
def test_lengths_beside_powers_and_squares_are_bijections(length):
    assert np.array_equal(np.sort(whole_permutation(length)), np.arange(length))


@given(st.integers(2**31, 2**63))
def test_huge_lengths_stay_distinct_and_in_range(length):
    positions = words([*range(500), *range(length - 500, length)])
    result = permute(positions, length, root_key(0, "test")).tolist()
    assert len(set(result)) == 1000
    assert max(result) < length
    assert 0.4 < np.mean([value / length for value in result]) < 0.6


def test_a_key_for_each_position_agrees_with_one_key_for_all():
    keys = derive(root_key(0, "test"), words([0, 1, 2]).repeat(7))
    together = permute(np.tile(words(range(7)), 3), 7, keys)
    assert together.tolist() == [n for e in range(3) for n in whole_permutation(7, epoch=e)]


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_short_length_are_equally_likely(length):
    trials = 24_000
    keys = derive(root_key(0, "test"), words(range(trials))).repeat(length)
    orders = permute(np.tile(words(range(length)), trials), length, keys).reshape(trials, length)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == math.factorial(length)
    assert chi_square_sigmas(list(counts.values())) < 4


@pytest.mark.parametrize("length", [36, 37, 100])
def test_two_neighbours_land_anywhere_independently(length):
    keys = derive(root_key(0, "test"), words(range(200_000)))
    first, second = (permute(np.full_like(keys, position), length, keys) for position in (0, 1))
    pairs = np.bincount((first * length + second).astype(int), minlength=length**2)
    assert chi_square_sigmas(pairs.reshape(length, length)[~np.eye(length, dtype=bool)]) < 4


@pytest.mark.parametrize("length", [100_003, 2**20 + 1])
@pytest.mark.parametrize("lag", [1, 2, 318, 1026])
def test_one_place_says_nothing_of_a_later_one(length, lag):
    bins = whole_permutation(length) * 16 // length
    assert chi_square_sigmas(np.bincount(bins[:-lag] * 16 + bins[lag:])) < 4


def test_neighbouring_seeds_and_epochs_share_no_order():
    orders = [whole_permutation(2000, seed, epoch) for seed in range(4) for epoch in range(4)]
    assert np.abs(np.corrcoef(orders) - np.eye(16)).max() < 0.1


@given(st.integers(1, 8), st.integers(1, 5), st.integers(0, 10**9))
def test_ranks_take_contiguous_slices_of_a_step(world_size, size, step):
    total = world_size * size
    slices = [rank_positions(words([step]), total, r, world_size)[0] for r in range(world_size)]
    assert np.concatenate(slices).tolist() == list(range(step * total, (step + 1) * total))


def test_step_counts():
    assert [step_count(21, 4, drop=drop) for drop in (True, False)] == [5, 6]
    assert [step_count(21, 4, drop=drop, multiple_of=4) for drop in (True, False)] == [4, 8]
    assert [step_count(0, 4, drop=drop) for drop in (True, False)] == [0, 0]


def test_split_bounds_cover_everything():
    assert split_bounds(10, [Fraction(1, 3)] * 3) == [0, 3, 7, 10]
