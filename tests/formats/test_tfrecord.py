import gzip
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.core.errors import SampleError
from feedline.formats.tfrecord import TFRecords
from formats import wire
from formats.reading import assert_refused, digest, parsed, picked, records, samples
from formats.wire import example, floats, framed, ints, sequences, strings
from support import frozen, run

RAW = TFRecords(raw=True)
DTYPES = {"float_list": np.float32, "int64_list": np.int64}


def as_ours(value):
    """What TensorFlow read, as it looks when it is named in `ragged`."""
    if isinstance(value, list):
        return [as_ours(step) for step in value]
    if value is None:
        return None
    kind, values = value
    return np.array(values, DTYPES[kind]) if kind in DTYPES else values


def assert_agrees(record, theirs):
    if theirs is None:
        with pytest.raises(SampleError, match=r"not an Example.*parse=False"):
            TFRecords().parse([record])
    else:
        (ours,) = parsed(TFRecords(ragged=frozenset(theirs)), [record])
        assert frozen(ours) == frozen({name: as_ours(theirs[name]) for name in sorted(theirs)})


@pytest.fixture
def read(tmp_path):
    def read(*examples, batch=None, **options):
        (tmp_path / "f").write_bytes(framed(*examples))
        data = fl.tfrecord(tmp_path / "f", **options)
        return run(data.batch(batch) if batch else data)

    return read


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_what_tensorflow_writes_is_read_as_it_reads_it(tensorflow, compression):
    found = records(RAW, (tensorflow.folder / f"written{compression}").read_bytes())
    assert len(found) == 180
    for record, theirs in zip(found, tensorflow.read["written"], strict=True):
        assert_agrees(record, theirs)
    assert records(RAW, (tensorflow.folder / f"empty{compression}").read_bytes()) == []


@pytest.mark.parametrize("name", ["unusual", "example", "sequence_example", "sample_text"])
def test_other_writers_records_are_read_as_tensorflow_reads_them(tensorflow, name):
    found = records(RAW, (tensorflow.folder / f"{name}.tfrecord").read_bytes())
    for record, theirs in zip(found, tensorflow.read[name], strict=True):
        assert_agrees(record, theirs)


def test_known_frames():
    data = bytes.fromhex(
        "0000000000000000 29039807 d8ea82a2 0300000000000000 b099490e 6162636e57f121"
    )
    assert samples(RAW, data) == [{"record": b""}, {"record": b"abc"}]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300)), st.integers(1, 40))
def test_varints_in_short_and_long_lists(numbers, times):
    record = example(a=wire.sized(3, wire.sized(1, b"".join(map(wire.varint, numbers)) * times)))
    (found,) = parsed(TFRecords(ragged=frozenset("a")), [wire.record(record)])
    assert frozen(found["a"]) == frozen(np.array(numbers * times, np.int64))


def test_any_bytes_give_a_sample_or_a_bad_sample():
    rng = random.Random(0)
    whole = example(a=ints(*range(-5, 300, 3)), b=floats(1, 2)) + sequences(s=[strings(b"x")] * 3)
    for _ in range(3000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(-60, 30)] = rng.randrange(256)
        try:
            TFRecords().parse([wire.record(bytes(data))])
        except SampleError as error:
            assert "parse=False" in str(error)


def test_a_sample_is_the_same_whatever_is_parsed_beside_it():
    rng = random.Random(0)

    def feature(kind, count):
        numbers = [rng.randint(-9, 99) * 99 ** rng.randrange(9) for _ in range(count)]
        return [b"", strings(*(b"%d" % n for n in numbers)), floats(*numbers), ints(*numbers)][kind]

    for _ in range(400):
        kinds, counts, lengths = (rng.sample(range(4), rng.choice([1, 1, 2])) for _ in range(3))
        rarely = rng.choice([0, 0.3])

        def one(kinds=kinds, counts=counts):
            return feature(rng.choice(kinds), rng.choice(counts))

        block = [
            example(**{key: one() for key in rng.sample("ab", 2) if rng.random() >= rarely})
            + sequences(s=[one() for _ in range(rng.choice(lengths))])
            for _ in range(rng.randint(2, 5))
        ]
        form = TFRecords(ragged=frozenset(rng.sample("abs", 1)))
        alone = [parsed(form, [wire.record(data)])[0] for data in block]
        assert frozen(parsed(form, list(map(wire.record, block)))) == frozen(alone)


def test_values_batch_with_their_stored_types(read):
    record = example(n=ints(-3), x=floats(0.1), xs=floats(1, 2), b=strings(b"b"), none=b"")
    record += example(bs=strings(b"1", b"2"), empty=ints())
    assert frozen(read(record, record, batch=2)[0]) == frozen(
        {
            "b": [b"b", b"b"],
            "bs": [[b"1", b"2"]] * 2,
            "empty": np.empty((2, 0), np.int64),
            "n": np.array([-3, -3]),
            "none": [None, None],
            "x": np.array([0.1, 0.1], np.float32),
            "xs": np.array([[1, 2]] * 2, np.float32),
        }
    )


def test_sequences_are_arrays_where_rectangular(read):
    record = sequences(
        ones=[ints(1), ints(2)],
        pairs=[floats(1, 2), floats(3, 4)],
        uneven=[ints(1), ints(2, 3)],
        kinds=[ints(1), floats(2), b""],
        words=[strings(b"a"), strings(b"b")],
        nothing=[],
    )
    assert frozen(read(record)[0]) == frozen(
        {
            "kinds": [np.array([1]), np.array([2], np.float32), None],
            "nothing": [],
            "ones": np.array([1, 2]),
            "pairs": np.array([[1, 2], [3, 4]], np.float32),
            "uneven": [np.array([1]), np.array([2, 3])],
            "words": [b"a", b"b"],
        }
    )


def test_fields_pick_and_rename_and_the_rest_is_not_decoded(read):
    record = example(**{"image/label": ints(7), "xmin": floats(0.5), "broken": b"\xff"})
    assert read(record, fields=["image/label"]) == [{"image/label": 7}]
    picked = read(record, fields={"x": "xmin", "label": "image/label"}, ragged=["x"])
    assert frozen(picked) == frozen([{"x": np.array([0.5], np.float32), "label": 7}])


@pytest.mark.parametrize(
    ("record", "fields", "message"),
    [
        (example(b=ints(1), c=b""), ["a"], r"no feature 'a': the record has \['b', 'c'\]"),
        (example(a=ints(1)) + sequences(a=[]), None, "'a' names both"),
        (example(a=b"\xff"), None, "not an Example.*ends inside a number"),
        (wire.UNUSUAL["a key of Latin-1"], None, "not an Example.*a key is not UTF-8"),
        (b"\x09" + bytes(8), None, "not an Example.*only other fields.*parse=False"),
    ],
)
def test_a_bad_record_is_named(read, record, fields, message):
    with pytest.raises(fl.FeedlineError, match=f"record 1 at byte 30 of .*{message}"):
        read(example(a=ints(1)), record, example(a=ints(2)), fields=fields, batch=3)


def test_no_flipped_bit_goes_unseen():
    data = framed(b"first", b"second", b"third")
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        row, offset = max(pair for pair in enumerate([0, 21, 43]) if pair[1] <= bit // 8)
        if bit // 8 < offset + 12:
            assert_refused(RAW, bytes(damaged), f"damaged at byte {offset}.*length does not match")
            continue
        found = records(RAW, bytes(damaged))
        with pytest.raises(SampleError, match="does not match its checksum") as raised:
            RAW.parse(found)
        assert raised.value.row == row
        assert RAW.describe(row, found[row]) == f"record {row} at byte {offset}"


def test_a_file_cut_inside_a_record_is_refused():
    data = framed(b"first", b"second", bytes(20_000))
    for length in {*range(1, 70), 10_000, len(data) - 4, len(data) - 1} - {21, 43}:
        offset = max(offset for offset in (0, 21, 43) if offset < length)
        assert_refused(RAW, data[:length], f"ends at byte {length:,}, inside .* byte {offset}\\.")
    assert_refused(RAW, data + bytes(100), "damaged at byte 20,059")


@pytest.mark.parametrize("length", [2**31, 2**40, 2**64 - 1])
def test_a_length_that_lies_takes_no_memory(length, monkeypatch):
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", str(2**65))
    tracemalloc.start()
    try:
        assert_refused(RAW, wire.checked(struct.pack("<Q", length)) + b"data", "ends at byte 16")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08", b"\x78\x9c", b"\x78\x01"])
def test_a_length_that_looks_like_a_magic_number_is_a_length(start):
    record = bytes(int.from_bytes(start, "little"))
    for pack in (bytes, gzip.compress, zlib.compress):
        assert samples(RAW, pack(framed(record))) == [{"record": record}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"0 841\n841 788\n", "not a TFRecord file: it starts with b'0 841"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Quota exceeded", "web page"),
        (gzip.compress(gzip.compress(framed(b"a"), mtime=2**30), mtime=0), "compressed twice"),
        (gzip.compress(framed(b"a" * 100), mtime=0)[:-9], "cut short"),
    ],
)
def test_other_files_are_refused_with_the_cause(data, message):
    assert_refused(RAW, data, message)


def test_an_index_knows_its_file():
    data = framed(b"ab", b"c")
    assert digest(RAW, data) != digest(RAW, framed(b"ab", b"d"))
    table = RAW.index(io.BytesIO(data), "FILE")
    for other in (framed(b"ac"), framed(b"a", b"bc"), data[:8] + bytes(4) + data[12:]):
        with pytest.raises(fl.FeedlineError, match="FILE is not what it was"):
            picked(RAW, table, [0], other)


def test_a_folder_stands_for_its_shards_and_not_their_side_files(tmp_path):
    shards = ["a.TFRecord", "b.tfrecords.gz", "c.tfrec", "coco.record-00000-of-00001"]
    shards += ["data_tfrecord-00000-of-00001.gz", "mnist-test.tfrecord-00000-of-00001"]
    shards += ["part-r-00000", "train-00000-of-00001", "w-0-of-1"]
    for name in shards:
        (tmp_path / name).write_bytes(framed(name.encode()))
    sides = [f"{name}{end}" for name in shards for end in (".idx", ".index", ".json", ".sha256")]
    for name in [*sides, "dataset_info.json", "label.labels.txt", "_SUCCESS", "LICENSE"]:
        (tmp_path / name).write_text("side")
    assert [s["record"].decode() for s in run(fl.tfrecord(tmp_path, parse=False))] == shards


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "image"}, "list of names"),
        ({"fields": {"image": object()}}, "list of names"),
        ({"ragged": "boxes"}, r"ragged='boxes'.*list"),
        ({"fields": {"x": "xmin"}, "ragged": ["xmin"]}, r"'xmin'.*\['x'\]"),
        ({"fields": ["a"], "parse": False}, "parse=False"),
        ({"parse": len}, "parse=.*True or False"),
    ],
)
def test_mistakes_are_refused_with_the_fix(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.tfrecord("a.tfrecord", **options)
