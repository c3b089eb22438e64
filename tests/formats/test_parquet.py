import datetime
import decimal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.formats import parquet, parquet_rows
from feedline.formats.arrow import getter
from support import frozen, ids, python, run

DAY = 86_400 * 10**9
NOON = datetime.datetime(1970, 1, 2, 12)
TENSORS = np.arange(12, dtype="f4").reshape(2, 2, 3)
# For each column, what is written and what is read.
COLUMNS = {
    "int64": (pa.array([2**62 + 1, None]), [2**62 + 1, None]),
    "int8": (pa.array([-1, 2], "int8"), [np.int8(-1), np.int8(2)]),
    "uint64": (pa.array([2**64 - 1, 0], "uint64"), [np.uint64(2**64 - 1), np.uint64(0)]),
    "float16": (pa.array(np.array([1, 2], "f2")), [np.float16(1), np.float16(2)]),
    "float32": (pa.array([0.1, None], "float32"), [np.float32(0.1), None]),
    "bool": (pa.array([None, True]), [None, True]),
    "a.b": (pa.array(["é", ""], pa.large_string()), ["é", ""]),
    "view": (pa.array(["x" * 20, None], pa.string_view()), ["x" * 20, None]),
    "binary": (pa.array([b"\xff", None]), [b"\xff", None]),
    "uuid": (pa.array([bytes(16), None], pa.uuid()), [bytes(16), None]),
    "nothing": (pa.nulls(2), [None, None]),
    "category": (pa.array([None, "cat"]).dictionary_encode(), [None, "cat"]),
    "tokens": (pa.array([[1], []], pa.list_(pa.int32())), [np.ones(1, "i4"), np.ones(0, "i4")]),
    "holes": (pa.array([[1, None], [2]]), [[1, None], np.array([2])]),
    "words": (pa.array([["a"], []]), [["a"], []]),
    "boxes": (
        pa.array([[[1, 2]], []], pa.large_list(pa.list_(pa.float32(), 2))),
        [np.array([[1, 2]], "f4"), np.empty((0, 2), "f4")],
    ),
    "uneven": (pa.array([[[1], [2, 3]], None]), [[np.array([1]), np.array([2, 3])], None]),
    "a": (pa.array([{"b": b"x", "c": None}, None]), [{"b": b"x", "c": None}, None]),
    "turns": (pa.array([[{"role": "user"}], []]), [[{"role": "user"}], []]),
    "map": (pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())), [[("k", 1)], []]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), list(TENSORS)),
    "time": (pa.array([NOON, None], pa.timestamp("ms", "UTC")), [3 * DAY // 2, None]),
    "clock": (pa.array([NOON.time(), None], pa.time32("s")), [DAY // 2, None]),
    "span": (pa.array([datetime.timedelta(1), None]), [DAY, None]),
    "date": (pa.array([NOON.date(), None]), [1, None]),
    "date64": (pa.array([NOON.date(), None], pa.date64()), [1, None]),
    "price": (pa.array([decimal.Decimal("1.25"), None]), [1.25, None]),
    "serial": (pa.array([2**62 + 1, 0], pa.decimal128(38, 0)), [2**62 + 1, 0]),
}

both_ways = pytest.mark.parametrize("stream", [False, True])


def write(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.fixture
def decodings(monkeypatch, tmp_path):
    """The sections that are decoded. Each row group is made one, and the cache starts empty."""
    seen, batches = [], parquet.batches

    def counted(file, table, names, sections, path):
        seen.extend(sections)
        return batches(file, table, names, sections, path)

    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet, "batches", counted)
    monkeypatch.setattr(parquet, "_SECTION_BYTES", 1)
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 30)
    forget_sections()
    return seen


def forget_sections():
    parquet_rows._mapped.clear()
    parquet_rows._in_memory.clear()


@both_ways
@pytest.mark.parametrize("group", [1, 2])
def test_every_type_becomes_a_value_that_can_travel(tmp_path, stream, group):
    written = {name: column for name, (column, _) in COLUMNS.items()}
    path = write(tmp_path / "a.parquet", written, row_group_size=group)
    expected = [{name: values[row] for name, (_, values) in COLUMNS.items()} for row in (0, 1)]
    assert frozen(run(fl.parquet(path, stream=stream))) == frozen(expected)
    if group == 2:
        assert frozen(run(fl.parquet(path, stream=stream).cache(), workers=1)) == frozen(expected)
    picked = run(fl.parquet(path, {"x": "a.b", "y": "int8", "z": "int8"}, stream=stream))
    assert picked[0] == {"x": "é", "y": -1, "z": -1}


def as_python(value):
    if isinstance(value, dict):
        return {name: as_python(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_python(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def nest(inner):
    def wrapped(pair):
        kind, values = pair
        values = st.none() | values
        return st.sampled_from(
            [
                (pa.list_(kind), st.lists(values, max_size=3)),
                (pa.list_view(kind), st.lists(values, max_size=3)),
                (pa.list_(kind, 2), st.lists(values, min_size=2, max_size=2)),
                (pa.struct({"f": kind}), st.fixed_dictionaries({"f": values})),
            ]
        )

    return inner.flatmap(wrapped)


LEAVES = [(pa.int16(), st.integers(0, 99)), (pa.bool_(), st.booleans()), (pa.utf8(), st.text("ab"))]


@given(st.recursive(st.sampled_from(LEAVES), nest, max_leaves=4), st.integers(0, 3), st.data())
def test_any_slice_of_any_nesting_has_pyarrows_values(typed, start, data):
    kind, values = typed
    array = pa.array(data.draw(st.lists(st.none() | values, max_size=12)), kind)[start:]
    value = getter(array)
    assert [as_python(value(row)) for row in range(len(array))] == array.to_pylist()


def test_batches_keep_narrow_types_and_are_the_trainers_own(tmp_path, anywhere):
    tokens = np.arange(8, dtype="i4").reshape(4, 2)
    columns = {"x": np.arange(4, dtype="f4"), "tokens": list(tokens), "s": [{"n": 1}] * 4}
    data = fl.parquet(write(tmp_path / "a.parquet", columns))

    def spoil(sample):
        sample["tokens"] += 1
        return sample

    expected = {**columns, "tokens": tokens + 1, "s": {"n": np.ones(4, "i8")}}
    assert frozen(run(data.map(spoil).batch(4), epochs=2, **anywhere)) == frozen([expected] * 2)


@both_ways
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
def test_a_folder_as_spark_leaves_it(tmp_path, stream, compression):
    far = datetime.datetime(9999, 12, 31)
    for number, rows in enumerate([[0, 1], [], [2]]):
        columns = {
            "id": pa.array(rows, "int64"),
            "until": pa.array([far] * len(rows), "timestamp[us]"),
        }
        path = tmp_path / f"part-{number}.c000.{compression}.parquet"
        write(path, columns, compression=compression, flavor="spark")
        (tmp_path / f".{path.name}.crc").write_text("side")
    (tmp_path / "_SUCCESS").touch()
    until = (far - datetime.datetime(1970, 1, 1)).days * DAY
    found = run(fl.parquet(tmp_path, stream=stream))
    assert found == [{"id": n, "until": until} for n in range(3)]


@pytest.mark.parametrize("cache", ["1GB", "0"])
def test_shuffled_epochs_decode_each_row_group_once(tmp_path, decodings, monkeypatch, cache):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", cache)
    names = pa.array([f"n{n}" for n in range(500)]).dictionary_encode()
    path = write(tmp_path / "a.parquet", {"id": range(500), "name": names}, row_group_size=100)
    data = fl.parquet(path).shuffle().batch(50)
    assert len(data) == 10
    assert not decodings
    batches = run(data, epochs=2)
    assert ids(batches) == ids(run(fl.arrays({"id": np.arange(500)}).shuffle().batch(50), epochs=2))
    assert all(batch["name"] == [f"n{n}" for n in batch["id"]] for batch in batches)
    assert sorted(decodings) == list(range(5))
    forget_sections()  # As in another worker.
    run(data)
    assert len(decodings) == (10 if cache == "0" else 5)


def test_only_so_many_sections_stay_mapped(tmp_path, decodings, monkeypatch):
    monkeypatch.setattr(parquet_rows._mapped, "_capacity", 3)
    path = write(tmp_path / "a.parquet", {"id": range(500)}, row_group_size=100)
    data = fl.parquet(path).shuffle().batch(10)
    assert ids(run(data)) == ids(run(fl.arrays({"id": range(500)}).shuffle().batch(10)))
    assert (len(parquet_rows._mapped), len(decodings)) == (3, 5)


def test_memory_stays_bounded_without_a_cache(tmp_path, decodings, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    monkeypatch.setattr(parquet_rows, "_MEMORY_BYTES", 2000)
    parquet_rows._warn_once.cache_clear()
    path = write(tmp_path / "a.parquet", {"id": range(500)}, row_group_size=100)
    assert sorted(*ids(run(fl.parquet(path).shuffle().batch(500)))) == list(range(500))
    assert len(parquet_rows._in_memory) == 2
    assert "Raise FEEDLINE_CACHE_SIZE" in caplog.text


@both_ways
def test_only_the_footer_and_the_wanted_columns_are_read(tmp_path, monkeypatch, stream):
    noise = [np.random.default_rng(n).bytes(20_000) for n in range(600)]
    options = {"use_dictionary": False, "write_batch_size": 10}
    path = write(tmp_path / "a.parquet", {"id": range(600), "noise": noise}, **options)
    sizes, read_ranges = [], parquet.read_ranges
    monkeypatch.setattr(parquet, "read_ranges", lambda r: sizes.append(r[0][2]) or read_ranges(r))
    assert len(run(fl.parquet(path, ["id"], stream=stream))) == 600
    assert sum(sizes) < 100_000
    if stream:
        with fl.Loader(fl.parquet(path, stream=fl.Streaming(block_size=8)), workers=0) as loader:
            next(iter(loader))
        assert sum(sizes) < 7_000_000


def test_a_pipe_is_read_through_a_temporary_file(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [1, 2]})
    assert run(fl.parquet(f"pipe:cat {path}")) == [{"id": 1}, {"id": 2}]


def test_a_file_that_changes_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [1, 2]})
    with fl.Loader(fl.parquet(path), workers=0) as loader:
        assert loader.batch_at(0) == {"id": 1}
        write(path, {"id": [3, 4]})
        with pytest.raises(fl.FeedlineError, match=r"a\.parquet is not what it was"):
            loader.batch_at(0)


@both_ways
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short.*no footer"),
        (lambda data: data[:-8] + b"\xff" * 4 + b"PAR1", "damaged.*longer than the file"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "damaged"),
        (lambda data: data[:300] + b"!" + data[301:], "damaged.*CRC"),
        (lambda data: data[:-1] + b"E", "encrypted"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"id\n1\n", "not a Parquet file"),
    ],
)
def test_a_spoilt_file_is_refused_with_the_cause(tmp_path, stream, spoil, message):
    path = write(tmp_path / "a.parquet", {"id": range(500)}, write_page_checksum=True)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(fl.FeedlineError, match=f"{path}.*{message}"):
        run(fl.parquet(path, stream=stream))


@both_ways
def test_columns_at_fault_are_named(tmp_path, stream):
    text = pa.array([b"good", b"caf\xe9"]).view(pa.string())
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table([text, [1, 2], [3, 4]], names=["text", "n", "n"]), path)
    for fields, message in [
        (["label"], r"no column 'label': it has \['text', 'n', 'n'\]"),
        (None, "the column 'n' has another column's name"),
        (["text"], r"row 1 of .*a\.parquet.*'text' holds text that is not UTF-8"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            run(fl.parquet(path, fields, stream=stream))


def test_reading_starts_no_pool_of_threads(tmp_path):
    path = write(tmp_path / "a.parquet", {name: range(1000) for name in "abcd"})
    script = f"""
import sys, threading, psutil, feedline as fl
data = fl.parquet({str(path)!r})
assert "pyarrow" not in sys.modules
import pyarrow.parquet
native = lambda: psutil.Process().num_threads() - threading.active_count()
before = native()
assert len(list(fl.Loader(data, workers=0))) == 1000
assert native() <= before
"""
    process = python("-c", script)
    assert process.communicate()[0] == ""


def test_a_missing_pyarrow_is_explained(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", {"id": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(fl.FeedlineError, match=r"feedline\[parquet\]"):
        run(fl.parquet(path))
