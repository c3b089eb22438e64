import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from feedline.formats import tenbin
from support import frozen

CODES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u8"]
FILES = {
    "u8_2x3.ten": ([np.arange(6, dtype="u1").reshape(2, 3)], [""]),
    "batch.ten": (
        [np.arange(96, dtype="u1").reshape(2, 4, 4, 3), np.array([7, 999], "i4")],
        ["img", "cls"],
    ),
    "dtypes.ten": ([np.arange(8, dtype=code) for code in CODES], [""] * 10),
}


@pytest.mark.parametrize("name", FILES)
def test_tensorcoms_files_are_read_and_written_byte_for_byte(shared_data, name):
    data = (shared_data / "tenbin" / name).read_bytes()
    assert frozen(tenbin.decode(data)) == frozen(FILES[name])
    assert tenbin.encode(*FILES[name]) == data


@settings(max_examples=40)
@given(st.lists(arrays.arrays(st.sampled_from(CODES), arrays.array_shapes(max_side=5)), max_size=3))
def test_webdataset_writes_the_same_bytes(values):
    from webdataset import tenbin as theirs

    data = bytes(theirs.encode_buffer(values))
    assert tenbin.encode(values) == data
    assert frozen(tenbin.decode(data)[0]) == frozen(values)


def test_arrays_that_other_writers_spoil_come_back_whole():
    grid = np.arange(6, dtype="u4").reshape(2, 3)
    odd = [np.asfortranarray(grid), grid.astype(">u4"), grid[:, ::2], grid[:0], np.array(1.5)]
    back, _ = tenbin.decode(tenbin.encode(odd))
    assert frozen(back) == frozen([grid, grid, *odd[2:]])
    assert all(array.flags.writeable for array in back)


@pytest.mark.parametrize(
    ("array", "info", "message"),
    [
        (np.zeros(1, bool), "", "no bool"),
        (np.zeros((1,) * 10), "", "9 axes"),
        (np.zeros(1), "ninechars", "8 ASCII"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(array, info, message):
    with pytest.raises(ValueError, match=message):
        tenbin.encode([array], [info])


def test_damage_is_refused():
    data = tenbin.encode([np.arange(64, dtype="u1")])
    flipped = [data[:at] + bytes([data[at] ^ 0x80]) + data[at + 1 :] for at in (0, 15, 16, 32, 47)]
    for damaged in [*flipped, *(data[:length] for length in range(1, len(data)))]:
        with pytest.raises(ValueError, match=r"chunk|header|shape"):
            tenbin.decode(damaged)
