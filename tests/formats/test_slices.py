"""A stream's state must load whether its records were checksummed as `Slices` or as a list."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.core.checksum import checksum
from feedline.formats.slices import Slices, checksum_of

DATA = np.random.default_rng(0).bytes(2**17 + 300)


def numbers(bits):
    """Of every width, and often on either side of where MessagePack takes a wider one."""
    edges = st.builds(lambda power, less: 2**power - less, st.integers(0, bits), st.integers(0, 1))
    return edges | st.integers(0, 2**bits)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(numbers(62), st.integers(0, 40), numbers(17)), max_size=20),
    st.sampled_from([0, 1, 4, 256]),
    st.integers(0, 2**32 - 1),
)
def test_the_kernel_packs_records_as_msgspec_does(places, tail, running):
    records = [
        (label, DATA[start : start + size], *[DATA[start + size :][:tail]] * bool(tail))
        for label, start, size in places
    ]
    labels, starts, sizes = np.array(places, np.int64).reshape(-1, 3).T
    slices = Slices(labels, DATA, starts, starts + sizes, tail)
    assert checksum_of(slices, running) == checksum(records, running)
