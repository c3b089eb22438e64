"""A field has one type: within a batch it holds every value, and between batches it stays."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from formats import wire
from support import run

HASH = 2**63 + 5


def column(*values):
    return fl.source([{"x": value} for value in values])


def json_lines(path, *values, **options):
    path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    return fl.jsonl(path, **options)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([HASH, 3], "uint64"),
        ([[HASH, 3], [4, 5]], "uint64"),
        ([[2**63, 0], [2**63, 1]], "uint64"),
        ([np.uint64(HASH), np.int32(3)], "uint64"),
        ([np.uint64(2**62 + 1), -1], "int64"),
        ([1, 1.5], "float64"),
        ([True, 2], "int64"),
    ],
)
def test_a_batch_holds_its_numbers_exactly(values, dtype):
    (batch,) = run(column(*values).batch(2))
    assert (batch["x"].tolist(), batch["x"].dtype) == (values, dtype)


def test_padding_holds_them_exactly_too():
    (batch,) = run(column([HASH], [3, 4]).batch(2, pad={"x": 0}))
    assert batch["x"].tolist() == [[HASH, 0], [3, 4]]


@pytest.mark.parametrize("values", [[HASH, -1], [2**53 + 1, 0.5], [2**53 + 1, 1j]])
def test_numbers_that_no_type_holds_are_refused(values):
    with pytest.raises(fl.FeedlineError, match="no type holds both"):
        run(column(*values).batch(2))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, 1, 1.5], "'x' is a 1-D array of float64, .* was a 1-D array of int64.*float"),
        ([1, 2, 1, HASH], "uint64, .* int64"),
        ([True, False, 1, 2], "int64, .* bool"),
        ([1, 2, 3, None], "is a list, .* int64.*None"),
        ([None, None, 1, 2], "int64, .* was a list"),
        ([1, 2, "a", "b"], "list of str, .* int64"),
        ([{"y": 1}, {"y": 2}, {"y": 0.5}, {"y": 1}], "'x.y' is .*float64"),
        ([{"y": 1}, {"y": 2}, {"y": 1}, None], "is a list, .* was a dict"),
        ([[1], [2], [], [], [0.5], [1]], "float64, .* int64"),
        ([[1], [2], [], [], [1], [None]], "list of lists, .* int64"),
    ],
)
def test_a_type_that_changes_is_refused_at_its_batch(tmp_path, stream, values, message):
    data = json_lines(tmp_path / "a.jsonl", *values, stream=stream).batch(2)
    with fl.Loader(data, workers=0) as loader:
        batches = iter(loader)
        for _ in range(len(values) // 2 - 1):
            next(batches)
        for _ in range(2):
            with pytest.raises(fl.FeedlineError, match=message):
                next(batches)


def test_the_advice_works(tmp_path, anywhere):
    data = json_lines(tmp_path / "a.jsonl", 1, 2, 1.5, 3)
    with pytest.raises(fl.FeedlineError, match="map before batch"):
        run(data.batch(2), **anywhere)
    batches = run(data.map(lambda sample: float(sample["x"])).batch(2), **anywhere)
    assert [batch.dtype for batch in batches] == ["float64"] * 2


@pytest.mark.parametrize(
    "feature", [lambda n: wire.ints(*[7] * n), lambda n: wire.strings(*[b"a"] * n)]
)
@pytest.mark.parametrize("count", [0, 2])
def test_a_feature_that_is_sometimes_a_scalar_must_be_named_ragged(tmp_path, feature, count):
    records = (wire.example(x=feature(n)) for n in (1, count))
    (path := tmp_path / "a.tfrecord").write_bytes(wire.framed(*records))
    with pytest.raises(fl.FeedlineError, match="ragged="):
        run(fl.tfrecord(path).batch(1))
    assert [len(batch["x"][0]) for batch in run(fl.tfrecord(path, ragged=["x"]).batch(1))] == [
        1,
        count,
    ]


def test_parquet_files_may_not_differ_in_a_type(tmp_path):
    for kind in ("float32", "int32"):
        pq.write_table(pa.table({"x": pa.array([1, 2], kind)}), tmp_path / f"{kind}.parquet")
    with pytest.raises(fl.FeedlineError, match=r"int32, .* float32"):
        run(fl.parquet(tmp_path).batch(2))


@pytest.mark.parametrize(
    "data",
    [
        column([], [1], [], [2, 3]).batch(1),
        column([], [], [1], [2, 3], [], [4]).batch(2, pad={"x": 0}),
        column([], [[0.5, 1.5]], [[0.5], [1.5, 2.5]], [[0.5]]).batch(1),
        column([], ["a"], ["a", "b"]).batch(1),
        column("a", "b", None, "c", "d", None).batch(2),
        column(np.zeros((0, 4)), np.ones((3, 4), "f4")).batch(1),
        column(1, 1.5, "a", None, [1]),
        column(1, 1.5, "a", None, [1]).batch(1, collate=list),
        column(0, 1).batch(1).map(lambda batch: {"extra": 0.5 if batch["x"][0] else None}),
    ],
)
def test_what_is_ordinary_passes(data):
    assert len(run(data, epochs=2)) == 2 * len(data)
