"""Arrow, MDS and ArrayRecord files, as their own libraries wrote them."""

import io
import json
import os
import pickle
import random
import shutil
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import feedline as fl
from feedline.formats import mds
from packed_by_others import RECORD_OPTIONS, RECORDS, mds_sample, picture, write_all
from support import frozen, run

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", "10"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    features = {
        "image": datasets.Image(decode=False),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "text": datasets.Value("string"),
        "tokens": datasets.List(datasets.Value("int32")),
        "grid": datasets.Array2D((2, 2), "float32"),
        "more": {"words": datasets.List(datasets.Value("large_string"))},
        "json": datasets.Json(),
    }
    rows = [
        {
            "image": {"bytes": picture(n), "path": None},
            "label": n % 2,
            "text": "é" * n or None,
            "tokens": list(range(n % 4)),
            "grid": [[n, 1], [2, 3]],
            "more": {"words": ["a"] * (n % 3)},
            "json": {"n": [n]},
        }
        for n in range(23)
    ]
    whole = datasets.Dataset.from_list(rows, datasets.Features(features))
    splits = datasets.DatasetDict(first=whole, second=whole.select([0]))
    splits.save_to_disk(folder := tmp_path_factory.mktemp("saved"), num_shards={"first": 3})
    shutil.copy(*folder.glob("second/*.arrow"), folder / "first" / f"cache-{'0' * 16}.arrow")
    return folder


def both_ways(source, *arguments):
    found = run(source(*arguments))
    streamed = run(source(*arguments, stream=fl.Streaming(open_files=1)))
    assert frozen(streamed) == frozen(found)
    return found


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(("scheme", "cache"), [("disk", "1GB"), ("http", "1GB"), ("http", "0")])
def test_a_saved_dataset_is_what_datasets_reads(saved, publish, monkeypatch, scheme, cache):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", cache)
    name = publish(scheme, saved / "first")
    found = both_ways(fl.arrow, name)
    assert list(map(plain, found)) == list(datasets.load_from_disk(saved / "first"))
    assert (found[3]["tokens"].dtype, found[3]["grid"].shape) == (np.int32, (2, 2))
    assert fl.arrow(name).classes == ["cat", "dog"]
    data = fl.arrow(name, {"x": "image", "y": "label"}).decode_image("x").batch(4)
    assert run(data)[0]["y"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather_files_are_what_pandas_wrote(tmp_path, compression):
    frame = pd.DataFrame({"n": range(50), "kind": pd.Categorical(list("ab") * 25), "x": "text"})
    frame.to_feather(tmp_path / "a.feather", compression=compression, chunksize=8)
    assert both_ways(fl.arrow, tmp_path) == frame.to_dict("records")
    assert run(fl.arrow(f"pipe:cat {tmp_path}/a.feather")) == frame.to_dict("records")


def write_arrow(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    return path


@pytest.mark.parametrize("stream", [False, True])
def test_arrow_refusals(saved, tmp_path, stream):
    def refused(words, *arguments):
        with pytest.raises(fl.FeedlineError, match=words):
            run(fl.arrow(*arguments, stream=stream))

    refused(r"splits \['first', 'second'\]", saved)
    refused("cache-0+.arrow is what a map", saved / "first/*.arrow")
    refused("no column 'labels': it has", saved / "first", ["labels"])
    refused("not an Arrow file", saved / "first/state.json")
    (whole,) = saved.glob("second/*.arrow")
    (cut := tmp_path / "cut.arrow").write_bytes(whole.read_bytes()[:-8])
    refused("cut short", cut)
    (other := tmp_path / "other.arrow").write_bytes(whole.read_bytes().replace(b'"cat"', b'"cow"'))
    refused("ClassLabel of the column 'label' has other names", [whole, other])
    named = {"ARROW:extension:name": "arrow.py_extension_type"}
    named["ARROW:extension:metadata"] = pickle.dumps(int)
    schema = pa.schema([pa.field("x", pa.int64(), metadata=named)])
    refused("py_extension_type", write_arrow(tmp_path / "pickle.arrow", pa.table([[1]], schema)))
    sound = write_arrow(tmp_path / "a.arrow", pa.table({"x": ["a" * 77, "b"]})).read_bytes()
    (tmp_path / "a.arrow").write_bytes(sound.replace(b"M\0\0\0N", b"M\0\0\x70N"))
    refused("damaged", tmp_path / "a.arrow")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_compressed_batch_is_refused_before_it_is_unpacked(
    tmp_path, monkeypatch, stream, writer, is_dictionary
):
    """Its compressed bytes are damaged, so to unpack them would give another error."""
    column = pa.array(["a" * 60_000])
    words = pa.array(["b" * 120_000]).dictionary_encode()
    table = pa.table({"x": words} if is_dictionary else {"x": column, "y": column})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with writer(path := tmp_path / "a.arrow", table.schema, options=options) as file:
        file.write_table(table)
    assert run(fl.arrow(path, stream=stream)) == table.to_pylist()
    damaged = path.read_bytes().replace(b"\x28\xb5\x2f\xfd\xa0", bytes(5))
    (path := tmp_path / "b.arrow").write_bytes(damaged.replace(b"\x28\xb5\x2f\xfd`", bytes(5)))
    with pytest.raises(fl.FeedlineError, match="damaged"):
        run(fl.arrow(path, stream=stream))
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "100000")
    with pytest.raises(fl.FeedlineError, match=r"a compressed batch has 120,0.. bytes"):
        run(fl.arrow(path, stream=stream))


def as_written(name, value):
    if isinstance(value, list):
        return [as_written(name, item) for item in value]
    if name == "str_decimal":
        return float(value)
    if name == "pkl" and isinstance(value, bytes):
        return pickle.loads(value)  # The test wrote it.
    if "png" in name and isinstance(value, bytes):
        value = Image.open(io.BytesIO(value))
    return np.array(value) if isinstance(value, Image.Image) else value


@pytest.mark.parametrize("scheme", ["disk", "http"])
@pytest.mark.parametrize("name", ["mds", "mds-zstd", "mds-gz", "mds-bz2"])
def test_mds_samples_are_those_that_streaming_wrote(folder, publish, scheme, name):
    found = both_ways(fl.mds, publish(scheme, folder / name))
    assert len(found) == (40 if name == "mds" else 2)
    for n, sample in enumerate(found):
        assert sample.pop("jpeg").startswith(b"\xff\xd8") and isinstance(sample["pkl"], bytes)
        assert sample.keys() == mds_sample(n).keys() - {"jpeg"}
        for field, value in sample.items():
            assert frozen(as_written(field, value)) == frozen(
                as_written(field, mds_sample(n)[field])
            )


def test_large_mds_samples_are_read_column_by_column(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "mds", copy := tmp_path / "mds")
    data = fl.mds(copy, {"n": "int", "image": "jpeg", "text": "str"}).shuffle().batch(7)
    expected = frozen(run(data))
    monkeypatch.setattr(mds, "_FIRST_PIECE", 100)
    monkeypatch.setattr(mds, "_columns", spy := mock.Mock(wraps=mds._columns))
    assert frozen(run(data)) == expected and spy.called
    damaged = bytearray((shard := copy / "shard.00000.mds").read_bytes())
    damaged[int.from_bytes(damaged[8:12], "little")] ^= 1
    shard.write_bytes(damaged)
    with pytest.raises(fl.FeedlineError, match=r"sample 1 of .*do not add up"):
        run(data)


def test_mds_refusals(folder, tmp_path):
    def refused(words, *arguments, stream=False):
        with pytest.raises(fl.FeedlineError, match=words):
            run(fl.mds(*arguments, stream=stream))

    assert run(fl.mds(folder / "mds/index.json", {"n": "int"}))[3] == {"n": -3}
    refused("index.json does not exist.*one split", folder)
    refused("compressed with br.*zstd", folder / "mds-br")
    refused("shard.00000.mds has no column 'x': it has", folder / "mds", ["x"])
    shutil.copytree(folder / "mds", copy := tmp_path / "mds")
    (shard := copy / "shard.00000.mds").write_bytes(shard.read_bytes()[:-5])
    refused("index.json says that .*00000.mds has .* bytes", copy)
    refused("cut short", copy, stream=True)
    index = json.loads((copy / "index.json").read_text())
    index["shards"][0]["raw_data"]["basename"] = "../shard.00000.mds"
    (copy / "index.json").write_text(json.dumps(index))
    refused("outside its folder", copy)


@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_records_are_those_that_array_record_wrote(folder, publish, scheme):
    count = len(RECORD_OPTIONS)
    data = fl.array_record(
        f"{publish(scheme, folder)}/array_record/{{0..{count - 1}}}.array_record"
    )
    expected = fl.arrays({"record": RECORDS * count})
    assert run(data.shuffle().batch(100)) == run(expected.shuffle().batch(100))


def test_array_record_refusals(folder, tmp_path):
    whole = (folder / "array_record/2.array_record").read_bytes()
    for number, (contents, words) in enumerate(
        [
            (whole.replace(b"0,0,0", b"0,1,0", 1), "damaged.*checksum"),
            (whole[:-1], "cut short"),
            (whole[: -(1 << 16)], "Copy"),
            (b"text", "not an ArrayRecord file"),
            ((folder / "transposed.array_record").read_bytes(), "'transpose'"),
        ]
    ):
        (path := tmp_path / f"{number}.array_record").write_bytes(contents)
        with pytest.raises(fl.FeedlineError, match=words):
            run(fl.array_record(path))
    with pytest.raises(fl.FeedlineError, match="cannot read a pipe"):
        fl.array_record("pipe:true")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (fl.arrow, "arrow/0.arrow"),
        (fl.arrow, "arrow/2.arrow"),
        (lambda path: fl.mds(path.parent), "mds/shard.00000.mds"),
        (fl.csv, "rows/0.csv"),
        (lambda path: fl.coco(path, ".", fields=["boxes", "area", "masks"]), "coco/annotations/*"),
    ],
)
def test_damage_is_never_another_kind_of_error(folder, tmp_path, source, name):
    (original,), draw, refusals = folder.glob(name), random.Random(name), 0
    for trial in range(ROUNDS):
        shutil.copytree(original.parent, copy := tmp_path / str(trial))
        damaged = bytearray(original.read_bytes())
        for _ in range(2):
            damaged[draw.randrange(len(damaged))] = draw.choice(b'\0\1\xff\x7f",-9e')
        (copy / original.name).write_bytes(damaged)
        try:
            run(source(copy / original.name).batch(100, collate=len))
        except fl.FeedlineError as error:
            assert original.name in str(error) and "Traceback" not in str(error)
            assert isinstance(error.__cause__, fl.FeedlineError | None)
            refusals += 1
    assert refusals


def test_a_flat_folder_has_images_and_no_labels(folder, publish):
    root = folder / "coco/train2017"
    zipped = shutil.make_archive(folder / "train2017", "zip", root.parent, root.name)
    for name in (root, publish("s3", root) + "/", zipped, publish("http", zipped)):
        data = fl.image_folder(name)
        assert run(data) == [{"image": picture(n)} for n in range(40)]
        assert not hasattr(data, "classes")


def test_each_is_read_from_a_zip(folder, saved, tmp_path):
    for source, path in [
        (fl.arrow, saved / "first"),
        (fl.mds, folder / "mds"),
        (fl.csv, folder / "rows"),
        (fl.array_record, folder / "array_record"),
    ]:
        zipped = shutil.make_archive(tmp_path / path.name, "zip", path.parent, path.name)
        assert frozen(run(source(zipped))) == frozen(run(source(path)))
