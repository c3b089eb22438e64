"""Files that others wrote give their known contents: indexed and streamed, wherever they lie."""

import gzip
import io
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from formats.wire import framed
from support import frozen, run, write_tar


@pytest.fixture(params=["indexed", "streamed"])
def stream(request):
    return request.param == "streamed" and fl.Streaming(open_files=1)


@pytest.fixture(params=["disk", "http", "s3"])
def read(request, stream, publish, shared_data):
    def read(source, *names, **options):
        files = [publish(request.param, shared_data / name) for name in names]
        batches = run(source(files, stream=stream, **options).batch(500, collate=list))
        return [sample for batch in batches for sample in batch]

    return read


def column(samples, name):
    return [sample[name] for sample in samples]


def pixel_sum(pictures, mode="RGB"):
    return sum(int(np.asarray(Image.open(io.BytesIO(p)).convert(mode)).sum()) for p in pictures)


def per_class(labels):
    return [count for _, count in sorted(Counter(labels).items())]


def test_webdataset_shards(read):
    digits = read(fl.webdataset, "webdataset/sample.tgz")
    assert column(digits, "__key__") == [str(n) for n in range(10, 100)]
    assert column(digits, "cls")[:10] == [0, 6, 9, 0, 1, 5, 9, 7, 3, 4]
    assert per_class(column(digits, "cls")) == [7, 12, 7, 11, 12, 6, 10, 14, 2, 9]
    assert pixel_sum(column(digits, "png")) == 6_495_288

    assert read(fl.webdataset, "webdataset/compressed.tar") == [
        {"__key__": f"compressed/000{n}", "txt.gz": text}
        for n, text in enumerate(["hello\n", "world\n", "gzip\n"], 1)
    ]
    assert read(fl.webdataset, "webdataset/mpdata.tar") == [
        {"__key__": f"{n:06}", "mp": {"x": n, "y": n * n}} for n in range(100)
    ]
    tensors = read(fl.webdataset, "webdataset/tendata.tar")
    assert column(tensors, "__key__") == [f"{n:06}" for n in range(100)]
    assert {(a.dtype.name, a.shape) for s in tensors for a in s["ten"]} == {("float64", (28, 28))}
    assert [a.sum() for a in tensors[0]["ten"]] == pytest.approx([14.3641083, -9.7621369])


def test_examples_and_sequence_examples(read):
    plain, sequences = [], []
    for n in range(4):
        values = np.arange(10 * n, 10 * n + 10)
        plain.append({"x_byte": b"test str", "x_float": values.astype("f4"), "x_int": 10 * values})
        steps = {f"{name}_seq": [value] * (2 * n + 3) for name, value in plain[-1].items()}
        steps |= {name: np.array(steps[name]) for name in ("x_float_seq", "x_int_seq")}
        sequences.append(dict(sorted((plain[-1] | steps).items())))
    assert frozen(read(fl.tfrecord, "tfrecord/example.tfrecord")) == frozen(plain)
    assert frozen(read(fl.tfrecord, "tfrecord/sequence_example.tfrecord")) == frozen(sequences)


def test_berts_examples(read, shared_data):
    samples = read(fl.tfrecord, "tfrecord/sample_text.tfrecord", ragged=["next_sentence_labels"])
    forms = {
        **dict.fromkeys(["input_ids", "input_mask", "segment_ids"], ("int64", 128)),
        **dict.fromkeys(["masked_lm_positions", "masked_lm_ids"], ("int64", 20)),
        "masked_lm_weights": ("float32", 20),
        "next_sentence_labels": ("int64", 1),
    }
    assert [{n: (a.dtype.name, len(a)) for n, a in s.items()} for s in samples] == [forms] * 45
    assert samples[0]["input_ids"][:4].tolist() == [101, 1996, 103, 2013]
    records = column(read(fl.tfrecord, "tfrecord/sample_text.tfrecord", parse=False), "record")
    sizes = np.loadtxt(shared_data / "tfrecord" / "sample_text.index", int)[:, 1]
    assert [len(record) + 16 for record in records] == sizes.tolist()


def test_tfx_examples(read):
    penguins = read(fl.tfrecord, "tfrecord/penguin-eval.tfrecord.gz")
    kinds = [Counter(type(value) for value in penguin.values()) for penguin in penguins]
    assert kinds == [{int: 1, np.float32: 4}] * 100
    assert penguins[0]["body_mass_g"] == np.float32(0.25694445)

    trips = read(fl.tfrecord, *(f"tfrecord/taxi/data_tfrecord-0000{n}-of-00012.gz" for n in "012"))
    assert [len(trip) for trip in trips] == [18] * (424 + 425 + 424)
    absent = [sum(value is None for value in trip.values()) for trip in trips]
    assert np.add.reduceat(absent, [0, 424, 849]).tolist() == [715, 745, 751]
    assert (trips[0]["dropoff_census_tract"], trips[0]["fare"]) == (17031080100, 12.25)


@pytest.fixture(scope="module")
def are_mnist(shared_data):
    """Whether samples are MNIST's test set. Those that were found to be are not decoded again."""
    images, labels = (
        gzip.decompress((shared_data / "mnist" / f"t10k-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    pairs = sorted(zip(map(bytes, pixels), labels[8:], strict=True))
    proven = []

    def check(samples):
        if samples not in proven:
            found = [(Image.open(io.BytesIO(s["image"])).tobytes(), s["label"]) for s in samples]
            proven.extend([samples] if sorted(found) == pairs else [])
        return samples in proven

    return check


def test_tfds_mnist(read, are_mnist):
    samples = read(fl.tfrecord, "tfds/mnist/3.0.1/mnist-test.tfrecord-00000-of-00001")
    assert column(samples, "label")[:10] == [2, 0, 4, 8, 7, 6, 0, 6, 3, 1]
    assert are_mnist(samples)


def test_cifar(read):
    for split, first, labels, pixels in [
        ("test", b"test_09933", [7, 0, 6, 9, 5, 1, 7, 0, 3, 2], 47_995_866),
        ("train", b"train_16399", [7, 8, 4, 4, 6, 5, 2, 9, 6, 6], 47_799_386),
    ]:
        samples = read(fl.tfrecord, f"cifar10/cifar10_{split}.tfrecord")
        assert (len(samples), samples[0]["id"]) == (128, first)
        assert column(samples, "label")[:10] == labels
        assert pixel_sum(column(samples, "image")) == pixels


def test_text(read, shared_data):
    for name, count, blank in [
        ("lorem.txt", 49, 24),
        ("lorem.txt.gz", 49, 24),
        ("sample_text.txt", 33, 2),
    ]:
        lines = column(read(fl.text_lines, f"text/{name}"), "text")
        assert (len(lines), lines.count("")) == (count, blank)
        whole = (shared_data / "text" / name.removesuffix(".gz")).read_text("utf-8")
        assert "\n".join(lines) == whole.removesuffix("\n")


def test_json_lines_and_parquet(read, tmp_path):
    rows = [{"id": n, "text": "é" * n, "meta": {"odd": n % 2 == 1 or None}} for n in range(300)]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    (tmp_path / "rows.jsonl").write_bytes(text)
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(text))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=70)
    assert read(fl.jsonl, tmp_path / "rows.jsonl", tmp_path / "rows.jsonl.gz") == rows * 2
    assert read(fl.parquet, tmp_path / "rows.parquet") == rows


def test_passing_over_data_costs_no_request_for_each_record(proxied, tmp_path):
    picture = bytes(100_000)
    write_tar(tmp_path / "s.tar", {f"{n}.jpg": picture for n in range(100)})
    (tmp_path / "s.tfrecord").write_bytes(framed(*[picture] * 100))
    for source, name in [(fl.webdataset, "s.tar"), (fl.tfrecord, "s.tfrecord")]:
        url, proxy = proxied("http", tmp_path / name)
        assert len(source(url)) == 100
        assert len(proxy.requests) < 20
