"""Indexes as the first release wrote them. Later ones must use them, and scan nothing.

`indexes/` holds generated files; in `cached.v2/`, the table that the cache keeps for each; and in
`shared.v*/`, what `feedline index --output` wrote. Never write them again: add a new version's.
"""

import contextlib
import functools
import hashlib
import os
import shutil
from pathlib import Path

import pytest
import xxhash

import feedline as fl
from feedline.formats.lines import TextLines
from feedline.formats.tfrecord import TFRecords
from feedline.formats.webdataset import Shards
from feedline.planning.planning import planned_here
from feedline.storage.cache import tables
from feedline.storage.cache.records import RecordStore
from feedline.storage.cache.space import Space
from support import run

HERE = Path(__file__).with_name("indexes")
SAMPLES = [
    {"__key__": "a", "cls": 1, "bin": bytes(range(200)) * 3},
    {"__key__": "é/b", "txt": "two"},
    {"__key__": "c", "cls": 3, "bin": b""},
]
IDS = [{"id": 1}, {"id": 300}, {"id": -3}]
# For each file: its source, the key of its table, and its samples.
FILES = {
    "a.tar": (fl.webdataset, "webdataset index 2 of {file}", SAMPLES),
    "b.tar.gz": (fl.webdataset, "webdataset index 2 of {file}", SAMPLES),
    "dotted.tar.gz": (
        functools.partial(fl.webdataset, key_ends="last_dot"),
        "webdataset-last-dot index 2 of {file}",
        [{"__key__": "mix 2.0", "cls": 1}],
    ),
    "a.tfrecord": (fl.tfrecord, "tfrecord index of {file}", IDS),
    "dali.tfrecord": (fl.tfrecord, "offsets {side} for {file}", IDS),
    "a.txt": (fl.text_lines, "text index of {file}", [{"text": t} for t in ("café", "", "last")]),
    "a.jsonl": (fl.jsonl, "jsonl index of {file}", IDS),
    "a.parquet": (fl.parquet, "parquet index 2 for None of {file}", IDS),
    "a.npy.gz": (
        lambda path: fl.byte_windows(path, 2, stride=2).map(lambda s: s["tokens"].tolist()),
        "outline of {file}",
        [[0, 1000], [2000, 3000]],
    ),
}
SHARED = {
    "webdataset": ["a.tar", "b.tar.gz"],
    "tfrecord": ["a.tfrecord", "dali.tfrecord"],
    "text": ["a.txt"],
    "jsonl": ["a.jsonl"],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(HERE, tmp_path / "data").resolve()


def version(path):
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def key_of(path):
    side = version(path.with_name("dali.idx"))
    return FILES[path.name][1].format(file=f"{version(path)} {path}", side=side)


def put_in_the_store(key, name, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "")  # As on a local disk.
    table = (HERE / "cached.v2" / f"{name}.table").read_bytes()
    with contextlib.closing(RecordStore("small tables")) as store:
        store.put([(hashlib.sha256(key.encode()).digest()[:20], table)])


def forbidden(*arguments):
    pytest.fail("the index was made again")


def state_of(data):
    with fl.Loader(data.shuffle(), workers=0) as loader:
        next(iter(loader))
        return loader.state_dict()


@pytest.mark.parametrize("name", FILES)
def test_an_index_in_the_cache(folder, monkeypatch, name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    source, _, samples = FILES[name]
    scanned = state_of(source(HERE / name))
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder.with_name("of an earlier release")))
    os.makedirs(os.path.dirname(entry := Space.current().path("indexes", key_of(folder / name))))
    shutil.copyfile(HERE / "cached.v2" / f"{name}.table", entry)
    monkeypatch.setattr(tables, "store", forbidden)
    assert run(source(folder / name)) == samples
    assert state_of(source(folder / name)) == scanned


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"a.npy.gz"}))
def test_a_small_files_index_in_the_store(folder, monkeypatch, name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    source, _, samples = FILES[name]
    put_in_the_store(key_of(folder / name), name, monkeypatch)
    monkeypatch.setattr(tables, "store", forbidden)
    assert run(source(folder / name)) == samples


def test_the_summary_of_a_scan(folder, monkeypatch):
    """It is of 16 files, of which each has one line more than the last."""
    monkeypatch.setattr("feedline.planning.manifest._SCAN_REQUESTS", 1)
    paths = [folder / f"{number}.txt" for number in range(16)]
    for number, path in enumerate(paths):
        path.write_text(f"{number}\n" * (number + 1))
    scanned = state_of(fl.text_lines(paths))
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder.with_name("of an earlier release")))
    versions = "\0".join(f"{version(path)} {path}" for path in paths)
    key = f"text index summary of {xxhash.xxh3_128_hexdigest(versions.encode())}"
    put_in_the_store(key, "summary", monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(TextLines, "index", forbidden)
        assert len(fl.text_lines(paths)) == 136
    assert state_of(fl.text_lines(paths)) == scanned


def test_an_image_folder_keeps_its_digest():
    """Its table holds the images' dates, so none can be frozen. Saved states hold the digest."""
    with planned_here(fl.image_folder(HERE / "pictures")._pipeline) as (plan, _):
        assert plan.survey.manifest.parts[0].digest.hex() == "4e902b1962ca271dd4d7f955caa5fb48"


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("shared", ["shared.v1", "shared.v2"])
def test_a_shared_index(folder, monkeypatch, kind, shared):
    names = SHARED[kind]
    source = FILES[names[0]][0]
    scanned = state_of(source(HERE / names[0]))
    if shared == "shared.v1" and kind == "webdataset":
        len(source(folder / "b.tar.gz"))  # It is checked for links as it is unpacked.
    for format in (Shards, TFRecords, TextLines):
        monkeypatch.setattr(format, "index", forbidden)
    (folder / "dali.idx").unlink()
    index = HERE / shared / f"{kind}.index"
    samples = [sample for name in names for sample in FILES[name][2]]
    assert run(source([folder / name for name in names], index=index)) == samples
    assert state_of(source(folder / names[0], index=index)) == scanned
