"""Looking up records of many files at once, against NumPy's indexing of each."""

import numpy as np
import pytest

from feedline.formats import _kernel
from feedline.formats.picks import Picks
from feedline.storage.cache.tables import Packed, pack_names, serialise
from feedline.storage.names import File
from feedline.storage.ranges import packed

FILE = File("FILE", 0, "")


@pytest.fixture(params=[dict, serialise], ids=["dict", "packed"])
def picks(request):
    def of(tables, counts, numbers):
        held = list(map(request.param, tables))
        return Picks(held, [FILE] * len(tables), np.array(counts), np.array(numbers))

    return of


def test_columns_of_every_type_that_an_index_has(picks):
    rng = np.random.default_rng(0)
    types = ["u1", "i1", "<u4", "<i4", "<i8"] * 8
    # One byte in, so that no number is aligned.
    arrays = [np.frombuffer(rng.bytes(401), dtype, 50, offset=1) for dtype in types]
    places = [rng.integers(50, size=rng.integers(9)) for _ in arrays]
    found = picks([{"a": a} for a in arrays], [*map(len, places)], np.concatenate(places))
    expected = [n for a, some in zip(arrays, places, strict=True) for n in a[some].tolist()]
    assert found.column("a").tolist() == expected


def test_only_an_optional_column_may_be_absent(picks):
    some = picks([{}, {"a": np.array([7, 8], np.uint8)}], [2, 1], [5, 0, 1])
    assert some.column("a", optional=True).tolist() == [-1, -1, 8]
    assert some.lengths("a").tolist() == [-1, 2] and ["a" in t for t in some.tables] == [0, 1]
    with pytest.raises(KeyError):
        some.column("a")


def test_an_array_is_found_wherever_each_table_has_it(picks):
    names = [["a", "aa"], ["aa", "ba", "a"], ["a"], ["ab", "a"], ["ab"], ["ab", "a"]]
    tables = [
        {name: np.array([n if name == "a" else 99]) for name in own} for n, own in enumerate(names)
    ]
    found = picks(tables * 3, [1] * 18, [0] * 18).column("a", optional=True)
    assert found.tolist() == [0, 1, 2, 3, -1, 5] * 3


def test_names(picks):
    files = [[b"a", b"", b"bc"], [b"unused"], [b"d\0\xff"]]
    tables = [dict(zip("tb", pack_names(names), strict=True)) for names in files]
    found = picks(tables, [4, 0, 1], [2, 1, 0, 2, 0]).names("t", "b")
    assert found == [b"bc", b"", b"a", b"bc", b"d\0\xff"]


@pytest.mark.parametrize("place", [-1, 3, 2**62, -(2**63)])
def test_nothing_outside_an_array_is_read(picks, place):
    with pytest.raises(IndexError):
        picks([{"a": np.arange(3)}], [1], [place]).column("a")
    for span in ([0, place], [place, 2]):
        with pytest.raises(IndexError):
            picks([{"t": np.zeros(2, np.uint8), "b": np.array(span)}], [1], [0]).names("t", "b")


def test_nothing_outside_a_packed_table_is_read():
    data = serialise({"ba": np.arange(2), "a": np.arange(3)})
    assert {name: list(array) for name, array in Packed(data).items()} == {
        "ba": [0, 1],
        "a": [0, 1, 2],
    }
    for size in range(len(data)):
        with pytest.raises(IndexError):
            Picks([data[:size]], [FILE], np.array([1]), np.array([0])).column("a")


@pytest.mark.parametrize("dtype", ["f8", ">i8", "i2", "S3", "i4,i4"])
def test_other_types_are_refused(picks, dtype):
    with pytest.raises(TypeError):
        picks([{"a": np.zeros(3, dtype)}], [1], [0]).column("a")


@pytest.mark.parametrize("counts", [[2], [1, 0], [1, 2], [3, -1], [2**63 - 1] * 2, [1, 1, 0]])
def test_counts_must_fit(counts):
    tables, rows = ({"a": np.zeros(3, np.uint8)},) * 2, packed([0, 0])
    with pytest.raises(ValueError, match="counts"):
        _kernel.pick_numbers(tables, "a", False, packed(counts), rows)
    with pytest.raises(ValueError, match="counts"):
        _kernel.pick_strings(tables, "a", packed(counts), rows, rows)
