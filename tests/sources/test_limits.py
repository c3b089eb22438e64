"""Files that ask for more than a limit allows: refused by its name, and read once it is raised."""

import functools
import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.formats import cifar, decoders, idx
from formats.wire import checked, framed
from sources.corpora import read, tar_files, wids, write_tfrecord
from support import capped, run, write_tar

RECORD, NESTING, NAMES = (f"FEEDLINE_MAX_{name}" for name in ("RECORD_SIZE", "NESTING", "NAMES"))
SIZE = 20_000
TEXT = b"a" * SIZE


def put(path, data):
    path.write_bytes(data)
    return path


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def shard(files):
    return lambda path: functools.partial(fl.webdataset, write_tar(path, files))


def parquet(path):
    pq.write_table(pa.table({"text": [TEXT]}), path, write_statistics=False)
    return functools.partial(fl.parquet, path)


def pictures(path):
    (path / "class").mkdir(parents=True)
    put(path / "class" / "a.jpg", TEXT)
    return functools.partial(fl.image_folder, path)


LARGE = {
    "member": shard({"a.bin": TEXT}),
    "members of a sample": shard({f"a.{n}": TEXT[:2000] for n in range(10)}),
    "gz": shard({"a.txt.gz": gzip.compress(TEXT)}),
    "npy": shard({"a.npy": saved(np.save, np.zeros(SIZE, "u1"))}),
    "npz": shard({"a.npz": saved(np.savez_compressed, a=np.zeros(SIZE, "u1"))}),
    "tfrecord": lambda path: functools.partial(fl.tfrecord, put(path, framed(TEXT)), parse=False),
    "text": lambda path: functools.partial(fl.text_lines, put(path, gzip.compress(TEXT))),
    "jsonl": lambda path: functools.partial(fl.jsonl, put(path, b'{"a": "%b"}' % TEXT)),
    "parquet": parquet,
    "picture": pictures,
}


def refused_until_raised(monkeypatch, setting, low, high, attempt):
    monkeypatch.setenv(setting, str(low))
    with pytest.raises(fl.FeedlineError, match=f"limit of {low:,} .*raise {setting}"):
        attempt()
    monkeypatch.setenv(setting, str(high))
    return attempt()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", LARGE)
def test_a_large_record(tmp_path, monkeypatch, kind, stream):
    data = LARGE[kind](tmp_path / "data")(stream=stream)
    assert (
        len(refused_until_raised(monkeypatch, RECORD, SIZE - 1, 2 * SIZE, lambda: run(data))) == 1
    )


def test_an_index_that_was_made_under_a_higher_limit_lets_nothing_by(tmp_path, monkeypatch):
    data = LARGE["text"](tmp_path / "data")()
    assert len(data) == 1
    refused_until_raised(monkeypatch, RECORD, SIZE - 1, SIZE, lambda: run(data))


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_read_has_no_limit(tmp_path, monkeypatch, stream):
    monkeypatch.setenv(RECORD, "1000")
    path = write_tar(tmp_path / "a.tar", {"a.mp4": TEXT, "a.id": b"7"})
    assert read(fl.webdataset(path, ["id"], stream=stream)) == [7]
    pq.write_table(pa.table({"id": [7], "text": [TEXT]}), path, write_statistics=False)
    assert read(fl.parquet(path, ["id"], stream=stream)) == [7]


def test_large_headers_and_files_that_are_read_whole(tmp_path, monkeypatch, command):
    paths = tar_files(tmp_path, [1])
    command("index", *paths, "-o", tmp_path / "index", "--workers", 0)
    pq.write_table(pa.table({"id": [0]}), tmp_path / "a.parquet")
    index = wids(tmp_path / "a.json", [("000.tar", 1)], name="a" * SIZE)
    for low, data in [
        (99, fl.webdataset(write_tar(tmp_path / "b.tar", {"a" * 100 + ".id": b"0"}))),
        (50, fl.webdataset(paths, index=tmp_path / "index")),
        (99, fl.parquet(tmp_path / "a.parquet")),
        (SIZE, fl.webdataset(index)),
        (SIZE, fl.webdataset(put(tmp_path / "a.json.gz", gzip.compress(index.read_bytes())))),
        (25, fl.tfrecord(write_tfrecord(tmp_path / "a.tfr", range(9), tmp_path / "a.idx"))),
    ]:
        attempt = functools.partial(read, data)
        assert refused_until_raised(monkeypatch, RECORD, low, 2 * SIZE, attempt)[0] == 0


def test_a_parquet_file_that_unpacks_to_too_much(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": np.zeros(1000, int)}), tmp_path / "a.parquet")
    attempt = functools.partial(len, fl.parquet(tmp_path))
    setting = "FEEDLINE_MAX_UNPACKED_SIZE"
    assert refused_until_raised(monkeypatch, setting, 3999, 4000, attempt) == 1000


def test_the_presets_files(tmp_path, monkeypatch):
    array = b"\0\0\x08\1" + SIZE.to_bytes(4) + TEXT
    archive = write_tar(tmp_path / "a.tar", {"c/test_batch.bin": bytes(3073 * 7)}).read_bytes()
    for attempt in (
        lambda: idx.read_array(io.BytesIO(array), "FILE"),
        lambda: cifar.read_archive(io.BytesIO(archive), "test", "FILE")[0][0],
    ):
        assert refused_until_raised(monkeypatch, RECORD, SIZE - 1, 2 * SIZE, attempt).size >= SIZE


def nest(kind, levels):
    """Lists around a text, inside a sample's own level."""
    if kind in ("jsonl", "json"):
        return b'{"a": %b""%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))
    return {"mp": b"\x91", "cbor": b"\x81"}[kind] * levels + {"mp": b"\xa0", "cbor": b"\x60"}[kind]


@pytest.mark.parametrize("kind", ["jsonl", "json", "mp", "cbor"])
def test_nesting_is_refused_as_it_is_read(tmp_path, monkeypatch, kind):
    def attempt(levels):
        if kind == "jsonl":
            data = fl.jsonl(put(tmp_path / str(levels), nest(kind, levels)))
        else:
            data = fl.webdataset(
                write_tar(tmp_path / str(levels), {f"a.{kind}": nest(kind, levels)})
            )
        return run(data.map(len))

    assert attempt(100)
    for levels in (500, 100_000):
        with pytest.raises(fl.FeedlineError, match=f"limit of 100 levels.*{NESTING}"):
            attempt(levels)
    assert refused_until_raised(monkeypatch, NESTING, 100, 101, lambda: attempt(101))


def test_wids_indexes_in_others(tmp_path, monkeypatch):
    tar_files(tmp_path, [1])
    wids(tmp_path / "0.json", [("000.tar", 1)])
    twice = wids(tmp_path / "1.json", datasets=[{"source_url": "0.json"}] * 2)
    attempt = functools.partial(read, fl.webdataset(twice))
    assert refused_until_raised(monkeypatch, NAMES, 1, 2, attempt) == [0, 0]
    assert refused_until_raised(monkeypatch, NESTING, 2, 3, attempt) == [0, 0]


def test_a_shared_index_of_too_many_files(tmp_path, monkeypatch, command):
    paths = tar_files(tmp_path, [1, 1])
    command("index", *paths, "-o", tmp_path / "index", "--workers", 0)
    attempt = functools.partial(read, fl.webdataset(paths[0], index=tmp_path / "index"))
    assert refused_until_raised(monkeypatch, NAMES, 1, 2, attempt) == [0]


@pytest.mark.parametrize("error", [MemoryError(), OSError(24, "Too many open files")])
def test_a_fault_of_the_machine_makes_no_sample_bad(tmp_path, monkeypatch, error):
    def decode(data):
        if data == b"1":
            raise error
        return int(data)

    monkeypatch.setitem(decoders._DECODERS, "id", decode)
    with pytest.raises(fl.FeedlineError, match="has run out of"):
        run(fl.webdataset(tar_files(tmp_path, [3])).batch(3), on_error="replace")


def test_small_files_that_stand_for_vast_ones_take_little_memory_and_time(tmp_path):
    vast = 3_000_000_000
    zeros, letters = (gzip.compress(byte * 10**7) * 300 for byte in (b"\0", b"a"))
    lying = io.BytesIO()
    with zipfile.ZipFile(lying, "w") as archive:
        archive.writestr("a.npy", b"")
        archive.filelist[0].file_size = vast
    shape = {"descr": "|u1", "fortran_order": False, "shape": (vast,)}
    shared = b"\x81\x00"  # CBOR's lists, each of which has the one before it twice.
    for level in range(60, 0, -1):
        shared = b"\x82\xd8\x1c" + shared + b"\xd8\x1d\x18" + bytes([level - 1])
    fields = {
        "npz": (lying.getvalue(), RECORD),
        "npy": (saved(np.lib.format.write_array_header_1_0, shape), "too few for the shape"),
        "ten": (b"~TenBin~" + struct.pack("<q", vast), "cut short"),
        "mp": (b"\xdd" + vast.to_bytes(4), "not what its extension says"),
        "cbor": (shared, "shared values"),
    }
    cases = [
        ("webdataset", write_tar(tmp_path / kind, {f"a.{kind}": data}), "2GB", words)
        for kind, (data, words) in fields.items()
    ]
    for level in range(40):
        inner = [{"source_url": f"{level - 1}.json"}] * 2 if level else []
        wids(tmp_path / f"{level}.json", [] if level else [("a.tar", 1)], datasets=inner)
    sparse = {
        "member": ("webdataset", header("a.bin", vast), vast + 1024),
        "name": ("webdataset", header("a", vast, tarfile.GNUTYPE_LONGNAME), vast),
        "record": ("tfrecord", checked(struct.pack("<Q", vast)), vast + 4),
    }
    for name, (source, start, rest) in sparse.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(file.write(start) + rest)
        cases.append((source, tmp_path / name, "2GB", RECORD))
    cases += [
        ("webdataset", tmp_path / "39.json", "2GB", NAMES),
        ("webdataset", write_tar(tmp_path / "gz", {"a.bin.gz": zeros}), "20MB", RECORD),
        ("webdataset", put(tmp_path / "a.json.gz", zeros), "20MB", RECORD),
        ("text_lines", put(tmp_path / "line", letters), "20MB", RECORD),
    ]
    memo = pickle.EMPTY_LIST + pickle.LONG_BINPUT + struct.pack("<I", 2**30) + pickle.STOP
    # The second frame overruns the first, so the unpickler skips to the inside of a string.
    hidden = pickle.BINBYTES8 + struct.pack("<Q", 2**40)
    outer, inner = (pickle.FRAME + struct.pack("<Q", size) for size in (11, 9))
    frames = b"\x80\4" + outer + inner + pickle.SHORT_BINBYTES + b"\x09" + hidden + pickle.STOP
    capped(
        f"""
        import io, os, pytest, feedline as fl
        from feedline.formats import cifar, idx

        os.environ["FEEDLINE_CACHE_SIZE"] = "0"
        for pickled in {memo, frames}:
            with pytest.raises(fl.FeedlineError, match="cannot be read"):
                cifar.read_batch(pickled, "FILE")
        with pytest.raises(fl.FeedlineError, match="{RECORD}"):
            idx.read_array(io.BytesIO({bytes([0, 0, 8, 1]) + vast.to_bytes(4)}), "FILE")
        for source, path, limit, words in {json.dumps(cases, default=str)}:
            os.environ["{RECORD}"] = limit
            for stream in (False, True):
                with pytest.raises(fl.FeedlineError, match=words):
                    list(fl.Loader(getattr(fl, source)(path, stream=stream), workers=0))
        """,
        memory=1 << 30,
    )
