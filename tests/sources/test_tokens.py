"""`fl.tokens`. Megatron Core 0.16.1 wrote the pair of files in tests/formats:

builder = IndexedDatasetBuilder("megatron.bin", np.uint16)
builder.add_document(torch.tensor([1, 2, 3]), [3])
builder.add_document(torch.tensor([4, 5, 65000]), [1, 2])
builder.end_document()
builder.add_document(torch.tensor([7]), [1])
builder.finalize("megatron.idx")
"""

import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from support import run

MEGATRON = [[1, 2, 3], [4, 5, 65000], [7]]
FLAT = np.array([5, 6, 0, 0, 7, 8, 9, 10, 11, 0, 12])
CUT = [[5, 6, 0], [0], [7, 8, 9, 10, 11, 0], [12]]


@pytest.fixture
def pair(tmp_path):
    for name in "megatron.bin", "megatron.idx":
        shutil.copy(Path(__file__).parents[1] / "formats" / name, tmp_path)
    return tmp_path


def documents(*arguments, **options):
    samples = run(fl.tokens(*arguments, **options))
    assert all(s["tokens"].dtype == np.int32 and s["tokens"].flags.writeable for s in samples)
    return [sample["tokens"].tolist() for sample in samples]


@pytest.mark.parametrize("name", ["megatron.bin", "megatron.idx", "megatron", "megatron.*", ""])
def test_megatrons_files_by_any_name(name, pair):
    assert documents(pair / name) == MEGATRON


def test_flat_files_are_cut_after_each_eos(tmp_path):
    FLAT.astype(np.uint16).tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin.gz").write_bytes(gzip.compress(FLAT.astype(np.uint16).tobytes()))
    header = struct.pack("<3i", 20240520, 1, len(FLAT)).ljust(1024, b"\0")
    (tmp_path / "c.bin").write_bytes(header + FLAT.astype("<u2").tobytes())
    np.save(tmp_path / "d.npy", FLAT.astype(">i8"))
    assert documents(tmp_path / "*.bin*", "uint16", eos=0) == CUT * 3
    assert documents([tmp_path / "c.bin", tmp_path / "d.npy"], eos=0) == CUT * 2
    assert documents(tmp_path / "d.npy") == [FLAT.tolist()]
    np.save(tmp_path / "rows.npy", FLAT[:10].reshape(2, 5))
    assert documents(tmp_path / "rows.npy") == FLAT[:10].reshape(2, 5).tolist()


def test_long_documents_come_in_pieces(pair):
    assert documents(pair, max_length=2) == [[1, 2], [3], [4, 5], [65000], [7]]
    draw = np.random.default_rng(0)  # More than one chunk of the scan.
    values = draw.integers(0, 50_000, 2_200_000, np.uint16)
    values.tofile(pair / "flat.bin")
    whole = np.split(values, np.flatnonzero(values == 7) + 1)
    expected = [d[at : at + 30_000] for d in whole for at in range(0, len(d), 30_000)]
    data = fl.tokens(pair / "flat.bin", "uint16", eos=7, max_length=30_000)
    assert [s["tokens"].tobytes() for s in run(data)] == [
        d.astype("i4").tobytes() for d in expected
    ]
    assert len(fl.tokens(pair / "flat.bin", "uint16")) == 17


def test_urls(pair, publish):
    FLAT.astype(np.uint16).tofile(pair / "flat.bin")
    url = publish("http", pair).rstrip("/")
    data = fl.tokens([f"{url}/megatron.bin", f"{url}/flat.bin"], "uint16", eos=0).shuffle()
    assert sorted(s["tokens"].tolist() for s in run(data)) == sorted(MEGATRON + CUT)
    assert documents(f"{url}/megatron") == MEGATRON


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("megatron.bin", lambda data: data[:-2], "not a pair"),
        ("megatron.idx", lambda data: data[:-1], "do not fit"),
        ("megatron.idx", lambda data: data[:20], "index of Megatron"),
        ("megatron.idx", lambda data: data[:17] + b"\6" + data[18:], "the type 6"),
        ("megatron.idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "do not fit"),
        ("megatron.idx", lambda data: data[:34] + b"\2" + data[35:], "end to end"),
        ("megatron.idx", lambda data: data[:-1] + b"\1", "out of order"),
    ],
)
def test_a_damaged_pair_is_refused(name, damage, message, pair):
    assert documents(pair) == MEGATRON  # Its index is in the cache now.
    (pair / name).write_bytes(damage((pair / name).read_bytes()))
    with pytest.raises(fl.FeedlineError, match=message):
        documents(pair)


def test_a_wrong_type_is_refused(pair):
    values = np.random.default_rng(0).integers(0, 50_000, 1000)
    for width in "uint16", "uint32":
        values.astype(width).tofile(pair / f"{width}.bin")
    np.save(pair / "floats.npy", values.astype(float))
    np.save(pair / "huge.npy", [1, 2**31])
    for name, options, message in [
        ("megatron.bin", {"dtype": "int32"}, "Leave dtype out"),
        ("uint16.bin", {}, "no header"),
        ("uint16.bin", {"dtype": "uint32"}, "narrower"),
        ("uint32.bin", {"dtype": "uint16"}, "wider"),
        ("uint16.bin", {"dtype": "uint16", "eos": 128_001}, "cannot be eos"),
        ("uint16.bin", {"dtype": float}, "type of integer"),
        ("floats.npy", {}, "not tokens"),
        ("huge.npy", {}, "document 0 of.*2147483648"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            documents(pair / name, **options)
