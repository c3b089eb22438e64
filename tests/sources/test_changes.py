"""Edits that keep a file's size and both of its ends."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.storage import stamps
from sources.corpora import read, wids, write_tfrecord
from support import run, write_tar

COUNT, MIDDLE = 2000, 1000


def numbers(edited):
    return [5000 + n + (edited and n == MIDDLE) for n in range(COUNT)]


def text(path, edited, width=30):
    path.write_text("".join(f"{n} {'é' * width}\n" for n in numbers(edited)))


def long_text(path, edited):
    text(path, edited, 200)


def records(path, edited):
    write_tfrecord(path, numbers(edited))


def shard(path, edited):
    write_tar(path, {f"{k}.id": b"%d" % n for k, n in enumerate(numbers(edited)[950:1050])})


def deep_in_a_shard(path, edited):
    write_tar(path, {"a.bin": bytes(30_000) + bytes([edited]) + bytes(30_000)})


def columns(path, edited):
    table = pa.table({"id": np.array(numbers(edited))})
    pq.write_table(table, path, compression="none", use_dictionary=False)


def indexed(source, path, command):
    command("index", path, "-o", index := path.with_name("index"), "--workers", 0)
    return source(path, index=index)


def with_dali(path):
    size = path.stat().st_size // COUNT
    path.with_suffix(".idx").write_text("".join(f"{n * size} {size}\n" for n in range(COUNT)))
    return fl.tfrecord(path)


CASES = {
    "byte_windows": (text, lambda path, _: fl.byte_windows(path, 8)),
    "parquet": (columns, lambda path, _: fl.parquet(path)),
    "tar": (deep_in_a_shard, lambda path, _: fl.webdataset(path)),
    "wids": (shard, lambda path, _: fl.webdataset(wids(path.with_name("a.json"), [("a", 100)]))),
    "dali": (records, lambda path, _: with_dali(path)),
    "index": (text, lambda path, command: indexed(fl.text_lines, path, command)),
}


@pytest.mark.parametrize("worker", ["that read it", "that is new", "on another machine"])
@pytest.mark.parametrize("case", CASES)
def test_an_edit_during_a_run_is_refused(tmp_path, monkeypatch, command, new_host, case, worker):
    write, source = CASES[case]
    write(path := tmp_path / "a", False)
    os.utime(path, (1, 1))
    with fl.Loader(source(path, command), workers=0) as loader:
        len(loader)
        if worker == "on another machine":  # Its copy has dates of its own.
            monkeypatch.setattr(stamps, "_machine", lambda: 1)
            os.utime(path, (2, 2))
            new_host()
        loader.batch_at(0)
        write(path, True)
        if worker != "that read it":
            new_host(keep_cache=True)
        with pytest.raises(fl.FeedlineError, match=r"a is not what it was.*new date"):
            loader.batch_at(0)


def test_an_edit_on_a_server_is_refused(tmp_path, publish):
    text(path := tmp_path / "a.txt", False)
    os.utime(path, (1, 1))
    with fl.Loader(fl.byte_windows(publish("http", path), 8), workers=0) as loader:
        loader.batch_at(0)
        text(path, True)
        with pytest.raises(fl.FeedlineError, match="new date or ETag"):
            loader.batch_at(0)


@pytest.mark.parametrize(("write", "source"), [(text, fl.text_lines), (records, fl.tfrecord)])
def test_a_file_that_is_shown_to_be_the_same_is_read_on(tmp_path, command, write, source):
    write(path := tmp_path / "a", False)
    with fl.Loader(indexed(source, path, command), workers=0) as loader:
        first = loader.batch_at(0)
        os.utime(path, (1, 1))
        assert loader.batch_at(0) == first


@pytest.mark.parametrize(
    ("write", "source"),
    [
        (text, fl.text_lines),
        (long_text, fl.text_lines),
        (records, fl.tfrecord),
        (shard, fl.webdataset),
    ],
)
def test_a_record_that_was_relabelled_after_its_index_is_refused(tmp_path, command, write, source):
    write(path := tmp_path / "a", False)
    data = indexed(source, path, command).batch(500)
    assert len(read(data)) in (100, COUNT)
    write(path, True)
    with pytest.raises(fl.FeedlineError, match=r"do not fit.*write its index again"):
        run(data, on_error="replace")
