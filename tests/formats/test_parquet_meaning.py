"""What Parquet's schemas and folders say of the values, beyond how they are stored."""

import base64
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support import frozen, python, run

# Written by DuckDB 2.0, since pyarrow writes neither intervals nor variants.
DUCKDB = Path(__file__).with_name("duckdb.parquet")

pytestmark = pytest.mark.parametrize("stream", [False, fl.Streaming(open_files=1)])


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def reannotated(path, converted, logical):
    """Make the JSON columns another kind, which pyarrow cannot write."""
    as_json = b"\x25\x26\x4c\xcc\0\0"
    data = path.read_bytes()
    assert as_json in data
    other = bytes([0x25, 2 * converted, 0x4C, logical << 4 | 12, 0, 0])
    path.write_bytes(data.replace(as_json, other))
    return path


def json_column(*texts):
    return pa.array(texts, pa.json_())


def test_partitions_are_columns_of_one_type(tmp_path, stream, anywhere):
    columns = {"x": [0, 1, 2], "year": [2024, 2024, 2024], "label": ["a/b=c %", None, "7"]}
    columns |= {"code": ["007", "1", "2"], "rate": [0.5, 1.0, 2.0], "ok": [True, False, True]}
    pq.write_to_dataset(pa.table(columns), root := tmp_path / "lr=0.1", list(columns)[1:])
    found = sorted(run(fl.parquet(root, stream=stream), **anywhere), key=lambda row: row["x"])
    assert frozen(found) == frozen(pa.table(columns).to_pylist())


@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_fields_pick_partitions_too(tmp_path, stream, publish, scheme):
    for name in ("n=1/c=a%2Fb", "n=10/c=d"):
        write(tmp_path / "lr=2" / name / "0.parquet", {"x": [5, 6]})
    slash = "%252F" if scheme == "http" else "%2F"
    files = f"{publish(scheme, tmp_path)}/lr=2/{{n=1/c=a{slash}b,n=10/c=d}}/0.parquet"

    def read(fields):
        return [tuple(row.values()) for row in run(fl.parquet(files, fields, stream=stream))]

    assert read({"label": "c", "x": "x"}) == [("a/b", 5), ("a/b", 6), ("d", 5), ("d", 6)]
    assert read(["n", "lr"]) == [(1, 2), (1, 2), (10, 2), (10, 2)]
    assert read(["x"]) == [(5,), (6,)] * 2
    with pytest.raises(fl.FeedlineError, match="has no column 'y'"):
        read(["y"])


def test_files_that_are_named_get_the_partitions_that_differ(tmp_path, stream):
    paths = [write(tmp_path / "lr=1" / f"c={c}" / "0.parquet", {"x": [1]}) for c in "ab"]
    paths.append(write(tmp_path / "lr=1" / "c=d" / "0.parquet", {"x": [1], "c": ["own"]}))
    assert run(fl.parquet(paths, stream=stream)) == [{"x": 1, "c": c} for c in ("a", "b", "own")]


def test_a_named_cache_notices_a_renamed_partition(tmp_path, stream):
    write(tmp_path / "c=a" / "0.parquet", {"x": [1]})
    data = fl.parquet(tmp_path, ["c"], stream=stream).cache(name=tmp_path.name)
    assert run(data) == [{"c": "a"}]
    (tmp_path / "c=a").rename(tmp_path / "c=b")
    assert run(data) == [{"c": "b"}]


def test_annotations_are_honoured_at_any_depth(tmp_path, stream):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2, 0], "int8"))
    columns = {
        "flag": flags,
        "flags": pa.ListArray.from_arrays([0, 2, 2], flags),
        "json": json_column('"text"', None),
        "inner": pa.StructArray.from_arrays([[1, 2], json_column("[1]", "{}")], ["n", "json"]),
        "map": pa.MapArray.from_arrays([0, 1, 2], ["k", "l"], json_column("1.5", "null")),
    }
    data = fl.parquet(write(tmp_path / "a.parquet", columns), stream=stream)
    assert frozen([tuple(row.values()) for row in run(data)]) == frozen(
        [
            (True, [True, False], "text", {"n": 1, "json": [1]}, [("k", 1.5)]),
            (False, [], None, {"n": 2, "json": {}}, [("l", None)]),
        ]
    )


def test_a_value_that_is_not_json_is_a_bad_sample(tmp_path, stream):
    path = write(tmp_path / "a.parquet", {"j": json_column("1", "{oops")})
    with pytest.raises(fl.FeedlineError, match=r"row 1 of .*column 'j'.*\{oops"):
        run(fl.parquet(path, stream=stream))


def test_an_enum_is_text_and_bson_must_be_asked_for(tmp_path, stream):
    texts = json_column("cat", "é")
    columns = {"e": texts, "s": pa.StructArray.from_arrays([[b"1", b"2"], texts], ["raw", "e"])}
    path = reannotated(write(tmp_path / "enum.parquet", columns, store_schema=False), 4, 4)
    assert run(fl.parquet(path, stream=stream))[1] == {"e": "é", "s": {"raw": b"2", "e": "é"}}
    path = reannotated(write(tmp_path / "bson.parquet", columns, store_schema=False), 20, 13)
    with pytest.raises(fl.FeedlineError, match=r"'e' has the type BSON.*name it there"):
        run(fl.parquet(path, stream=stream))
    assert run(fl.parquet(path, ["e"], stream=stream))[0] == {"e": b"cat"}


def test_types_that_duckdb_writes(stream):
    for fields in (None, ["anything"]):
        with pytest.raises(fl.FeedlineError, match="'anything' has the type VARIANT"):
            run(fl.parquet(DUCKDB, fields, stream=stream))
    (row,) = run(fl.parquet(DUCKDB, ["spans", "settings", "unsigned"], stream=stream))
    spans = [{"months": 1, "days": 2, "nanoseconds": 3 * 10**9}]
    assert row == {"spans": spans, "settings": {"a": [1]}, "unsigned": 2**32 - 1}


def test_an_unknown_extension_type_is_refused(tmp_path, stream):
    period = pa.field("item", pa.int64(), metadata={"ARROW:extension:name": "some.period"})
    opaque = pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "money", "db"), pa.array([1]))
    columns = {"months": pa.array([[648]], pa.list_(period)), "price": opaque, "id": [1]}
    path = write(tmp_path / "a.parquet", columns)
    for column, name in [("months", "some.period"), ("price", "arrow.opaque")]:
        with pytest.raises(fl.FeedlineError, match=f"'{column}' has the type {name}"):
            run(fl.parquet(path, [column], stream=stream))
    assert run(fl.parquet(path, ["id"], stream=stream)) == [{"id": 1}]


def test_a_period_gives_its_ordinal_if_it_is_named(tmp_path, stream):
    said = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    schema = pa.schema([pa.field("month", pa.int64(), metadata=said)])
    pq.write_table(pa.table([[648]], schema), path := tmp_path / "a.parquet")
    with pytest.raises(fl.FeedlineError, match="name it there to get its ordinals"):
        run(fl.parquet(path, stream=stream))
    assert run(fl.parquet(path, ["month"], stream=stream)) == [{"month": 648}]


def test_rays_tensors_get_their_shape(tmp_path, stream):
    said = {
        "ARROW:extension:name": "ray.data.arrow_tensor_v2",
        "ARROW:extension:metadata": "[2, 2]",
    }
    field = pa.field("t", pa.large_list(pa.uint8()), metadata=said)
    pq.write_table(pa.table([[[1, 2, 3, 4], [5]]], pa.schema([field])), tmp_path / "a.parquet")
    data = fl.parquet(tmp_path / "a.parquet", stream=stream)
    assert run(data.take(1))[0]["t"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(fl.FeedlineError, match=r"row 1 of .*shape, \[2, 2\]"):
        run(data)


def test_a_decimal_never_loses_digits_unasked(tmp_path, stream):
    long = Decimal("12345678901234567.89")
    data = fl.parquet(write(tmp_path / "a.parquet", {"d": [Decimal("1.10"), long]}), stream=stream)
    assert run(data.map(lambda row: repr(row["d"]))) == ["1.1", repr(long)]
    with pytest.raises(fl.FeedlineError, match=r"row 1 of .*'d' .*Decimal.* with map"):
        run(data.batch(2))
    assert run(data.map(lambda row: float(row["d"])).batch(2))[0].tolist() == [1.1, float(long)]


def test_hugging_faces_features(tmp_path, stream):
    import datasets

    def save(name, classes):
        features = {"label": datasets.ClassLabel(names=classes), "meta": datasets.Json()}
        features["grid"] = datasets.Array2D((1, 2), "uint8")
        row = {"label": 1, "meta": {"k": [1]}, "grid": [[3, 4]]}
        datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet(tmp_path / name)

    save("a.parquet", ["cat", "dog"])
    save("b.parquet", ["cat", "dog"])
    row = {"label": 1, "meta": {"k": [1]}, "grid": np.array([[3, 4]], "u1")}
    assert frozen(run(fl.parquet(tmp_path, stream=stream))) == frozen([row, row])
    save("c.parquet", ["dog", "cat"])
    with pytest.raises(fl.FeedlineError, match=r"c\.parquet, the ClassLabel of the column 'label'"):
        run(fl.parquet(tmp_path, stream=stream))
    assert len(run(fl.parquet(tmp_path, ["grid"], stream=stream))) == 3


def test_no_footer_ends_the_process(tmp_path, stream):
    from pyarrow.parquet import encryption

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "f", column_keys={"k": ["b"]}, plaintext_footer=True
    )
    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    secret = write(tmp_path / "a.parquet", {"a": [1], "b": [2]}, encryption_properties=properties)
    # The schema calls the column required, and its statistics count its nulls.
    wrong = write(tmp_path / "b.parquet", {"a": [1, None]}, store_schema=False)
    wrong.write_bytes(wrong.read_bytes().replace(b"\x25\x02\x18\x01a", b"\x25\x00\x18\x01a"))
    script = """
import json, sys, feedline as fl
for path, fields in json.loads(sys.argv[1]):
    try:
        print(list(fl.Loader(fl.parquet(path, fields, stream=sys.argv[2] == "True"), workers=0)))
    except fl.FeedlineError as error:
        print(error)
"""
    cases = [(str(secret), None), (str(secret), ["a"]), (str(wrong), None)]
    with python("-c", script, json.dumps(cases), bool(stream)) as process:
        refused, read, damaged = process.communicate()[0].splitlines()
    assert "the column 'b' is encrypted. Leave it out with fields=" in refused
    assert read == "[{'a': 1}]"
    assert "b.parquet is damaged" in damaged
