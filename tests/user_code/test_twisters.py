"""The kernel's seeding, against the generators' own methods."""

import random

import numpy as np
import pytest

from feedline.code import _kernel, seeding, twisters

EDGES = [0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 2**32, 2**64 - 1]
KEYS = [*EDGES, *np.random.default_rng(0).integers(2**64, size=70, dtype=np.uint64).tolist()]


@pytest.fixture(autouse=True)
def restored():
    bits = np.random.get_bit_generator()
    with seeding.globals_restored():
        yield
        np.random.set_bit_generator(bits)


def observed(seed, keys):
    """Each key's states and first draws. Those leave the second of a pair of normal numbers."""
    found = []
    for key in keys:
        seed(key)
        states = random.getstate(), np.random.bytes(2500)
        found.append((states, random.gauss(), np.random.normal()))
    return found


def test_every_state_is_the_one_that_the_generators_own_methods_leave():
    assert (seed := twisters.seeder(KEYS)) is not seeding.seed_globals
    order = [*KEYS, *KEYS[::-7], KEYS[3], KEYS[3]]  # A call may be tried again.
    assert observed(seed, order) == observed(seeding.seed_globals, order)


def test_a_function_may_run_another_pipeline():
    outer, inner = twisters.seeder(KEYS), twisters.seeder(KEYS[:40:-1])

    def seed(key):
        inner(KEYS[-1])
        outer(key)

    assert observed(seed, KEYS[:9]) == observed(seeding.seed_globals, KEYS[:9])


def test_another_kind_of_generator_is_seeded_by_its_own_method():
    before = twisters.seeder(KEYS)
    np.random.set_bit_generator(np.random.PCG64())
    for seed in (before, twisters.seeder(KEYS)):
        seed(2**63)
        assert np.random.random() == np.random.RandomState(np.random.PCG64(2**31)).random()


@pytest.mark.parametrize(("size", "row"), [(2499, 0), (2500, 1), (2500, -1)])
def test_the_kernel_stays_within_its_arguments(size, row):
    with pytest.raises(ValueError, match="two whole states"):
        _kernel.seed(bytearray(size), bytearray(2500), bytes(8), row)
