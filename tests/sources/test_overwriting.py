"""Nothing from a file that is overwritten during a run is handed over, from any source."""

import gzip
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.sources import versions
from feedline.storage import stamps
from formats.wire import example, framed, ints
from support import run, write_tar

COUNT = 600
SMALL = fl.Streaming(block_size=16)


def lines(path, level):
    path.write_text(f'{{"id": {level}, "text": "{"x" * 500}"}}\n' * COUNT)


def packed_lines(path, level):
    lines(path, level)
    path.write_bytes(gzip.compress(path.read_bytes(), 0, mtime=0))


def shard(path, level):
    write_tar(path, {f"{n}.bin": bytes(600) + bytes([level]) for n in range(COUNT)})


def records(path, level):
    path.write_bytes(framed(example(id=ints(level), more=ints(*range(300)))) * COUNT)


def columns(path, level):
    ids = np.ones(COUNT, int)
    ids[1:-1] = level
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"id": ids}), path, **options)


def tokens(path, level):
    path.write_bytes(b"\1" * 17_000 + bytes([level]) * 200_000 + b"\1" * 17_000)


def by_name(file):
    with open(file.name, "rb", buffering=0) as again:
        yield from ({"id": piece[-1]} for piece in iter(lambda: again.read(500), b""))


SOURCES = {
    "lines": (lines, fl.jsonl),
    "packed lines": (packed_lines, fl.jsonl),
    "tar": (shard, lambda *a, **k: fl.webdataset(*a, **k).map(lambda s: {"id": s["bin"][-1]})),
    "tfrecord": (records, fl.tfrecord),
    "parquet": (columns, fl.parquet),
    "windows": (
        tokens,
        lambda path, stream: fl.byte_windows(path, 500, "u1", 500, stream=stream).map(
            lambda sample: {"id": sample["tokens"].max()}
        ),
    ),
}


def edit(path, write, *arguments):
    """In place, with the same size and the date put back."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The system's clock moves in steps.
        write(path, *arguments)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def refused(data, change, step=0, field="id"):
    """The values that came, in two epochs that must end in a refusal."""
    seen = set()
    with fl.Loader(data.batch(8), workers=0) as loader:
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            for number, batch in enumerate(batch for _ in range(2) for batch in loader):
                seen.update(np.ravel(batch[field]).tolist())
                if number == step:
                    change()
        return seen


@pytest.mark.parametrize("stream", [False, SMALL])
@pytest.mark.parametrize("case", SOURCES)
def test_a_file_on_disk(case, stream, tmp_path):
    write, source = SOURCES[case]
    write(path := tmp_path / "a", 1)
    assert refused(source(path, stream=stream), lambda: edit(path, write, 2)) == {1}


def test_a_file_that_a_reader_opens_again_by_its_name(tmp_path):
    tokens(path := tmp_path / "a", 1)
    assert refused(fl.files(path, by_name, stream=SMALL), lambda: edit(path, tokens, 2)) == {1}


@pytest.mark.parametrize("scheme", ["disk", "http", "s3"])
@pytest.mark.parametrize("case", ["lines", "parquet"])
def test_a_streams_file_that_is_not_yet_open(case, scheme, tmp_path, publish):
    write, source = SOURCES[case]
    (folder := tmp_path / "files").mkdir()
    for name in "ab":
        write(folder / name, 1)
        os.utime(folder / name, (1, 1))
    url = publish(scheme, folder)

    def change():
        write(folder / "b", 2)
        if scheme == "s3":
            upload(f"{url}/b", folder / "b")

    stream = fl.Streaming(open_files=1, block_size=16)
    assert refused(source([f"{url}/a", f"{url}/b"], stream=stream), change) == {1}


def upload(url, path):
    from feedline.storage.files import write_file

    with open(path, "rb") as file:
        write_file(url, file)


def test_a_buckets_folder_is_listed_in_place_of_a_request_for_each_file(
    tmp_path, proxied, monkeypatch
):
    monkeypatch.setattr(versions, "_WORTH_LISTING", 2)
    monkeypatch.setattr(versions, "_MAX_ASKED", 0)
    (folder := tmp_path / "files").mkdir()
    for name in "abc":
        lines(folder / f"{name}.jsonl", 1)
    url, _ = proxied("s3", folder)
    lines(tmp_path / "new", 2)
    data = fl.jsonl(f"{url}/*.jsonl", stream=fl.Streaming(open_files=1, block_size=16))
    assert refused(data, lambda: upload(f"{url}/c.jsonl", tmp_path / "new")) == {1}


def test_a_web_server_that_goes_on_with_the_new_bytes(tmp_path, publish):
    def write(level):
        with open(path, "r+b") as file:
            file.write(f'{{"id": {level}, "text": "{"x" * 5000}"}}\n'.encode() * 4000)

    (path := tmp_path / "a").touch()
    write(1)
    os.utime(path, (1, 1))
    assert refused(fl.jsonl(publish("http", path), stream=SMALL), lambda: write(2)) == {1}


@pytest.mark.parametrize("scheme", ["disk", "s3"])
@pytest.mark.parametrize("worker", ["that listed it", "with no cache", "on another machine"])
def test_an_image_in_a_folder(scheme, worker, tmp_path, publish, new_host, monkeypatch):
    (tmp_path / "cat").mkdir()
    for number in range(2):
        (path := tmp_path / "cat" / f"{number}.jpg").write_bytes(b"old")
    with fl.Loader(fl.image_folder(url := publish(scheme, tmp_path)), workers=0) as loader:
        len(loader)
        if worker == "on another machine":
            monkeypatch.setattr(stamps, "_machine", lambda: 1)
            os.utime(path, (2, 2))
            new_host()
            assert loader.batch_at(1)["image"] == b"old"
        edit(path, type(path).write_bytes, b"new")
        if scheme == "s3":
            upload(f"{url}/cat/1.jpg", path)
        if worker == "with no cache":
            new_host()
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            loader.batch_at(1)


@pytest.mark.parametrize("how", ["saved again", "cut short", "through its mapping", "a view"])
def test_a_mapped_array(how, tmp_path):
    array = np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", np.int64, (20_000,))
    array[:] = 1
    time.sleep(0.01)  # The system's clock moves in steps.
    changes = {
        "cut short": lambda: os.truncate(path, 0),
        "through its mapping": lambda: array.fill(2),
    }
    change = changes.get(how, lambda: edit(path, np.save, np.full(20_000, 2)))
    assert refused(fl.arrays({"id": array[5:] if how == "a view" else array}), change) == {1}


class Holder:
    def __init__(self, array, marks=None):
        self.arrays, self.marks = {"id": array[5:]}, marks

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.marks is not None:
            self.marks[index] = 1
        return {"id": self.arrays["id"][index]}


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        lambda array: fl.source(array).map(lambda value: {"id": value}),
        lambda array: fl.source(Holder(array)),
        lambda array: fl.source(range(100)).map(lambda n: {"id": array[n]}),
    ],
)
def test_a_mapped_array_in_the_users_own_code(data, cut, mode, tmp_path):
    np.save(path := tmp_path / "a.npy", np.full(200, 1))

    def change():
        os.truncate(path, 0) if cut else edit(path, np.save, np.full(200, 2))

    assert refused(data(np.load(path, mode)), change) == {1}


def test_what_a_program_may_do_to_its_mapped_arrays(tmp_path):
    array, marks = (np.memmap(tmp_path / name, int, "w+", shape=200) for name in "ab")
    with fl.Loader(fl.source(Holder(array, marks)), workers=0) as loader:
        for level in 1, 2:
            time.sleep(0.01)  # The system's clock moves in steps.
            array[:] = level
            assert {sample["id"] for sample in loader} == {level}
    with fl.Loader(fl.source(array), workers=0) as loader:
        first = list(loader)
        os.replace(tmp_path / "b", tmp_path / "a")
        assert list(loader) == first


@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_a_file_that_read_opens(scheme, tmp_path, publish):
    (path := tmp_path / "a").write_bytes(b"old")
    data = fl.source([{"id": str(publish(scheme, path))}] * 16).read("id")
    assert refused(data, lambda: edit(path, type(path).write_bytes, b"new")) == {b"old"}
    assert run(data)[0] == {"id": b"new"}


def test_a_file_that_another_worker_has_read(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    settings = {"epoch": 0}
    data = fl.source([{"id": str(path)}]).read("id").map(lambda sample: sample | settings)
    with fl.Loader(data, workers=1) as loader:
        list(loader)
        edit(path, type(path).write_bytes, b"new")
        settings["epoch"] = 1  # So a new process reads it.
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            list(loader)


@pytest.mark.parametrize("kind", ["stream", "tar", "images", "read"])
def test_new_attributes_stop_nothing_and_hide_no_later_edit(kind, tmp_path):
    (tmp_path / "cat").mkdir()
    shard(path := tmp_path / "cat" / "a.jpg", 1)
    data = fl.webdataset(path, stream=kind == "stream")
    data = fl.source([{"a": str(path)}]).read("a") if kind == "read" else data
    with fl.Loader(fl.image_folder(tmp_path) if kind == "images" else data, workers=0) as loader:
        first = list(loader)
        for change in (lambda: path.chmod(0o400), lambda: os.link(path, tmp_path / "b")):
            change()
            assert list(loader) == first
        path.chmod(0o600)
        assert list(loader) == first
        edit(path, shard, 2)
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            list(loader)


def test_a_worker_on_another_host_of_a_shared_file_system(tmp_path, monkeypatch, new_host):
    monkeypatch.setattr(
        stamps, "_SHARED_FILE_SYSTEMS", [stamps._file_system(tmp_path.stat().st_dev)]
    )
    shard(path := tmp_path / "a", 1)
    with fl.Loader(fl.webdataset(path), workers=0) as loader:
        len(loader)
        edit(path, shard, 2)
        monkeypatch.setattr(stamps, "_machine", lambda: 1)
        new_host()
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            loader.batch_at(0)


def test_a_file_may_change_between_two_loaders(tmp_path):
    lines(path := tmp_path / "a", 1)
    data = fl.jsonl(path, stream=True).take(1)
    assert run(data)[0]["id"] == 1
    edit(path, lines, 2)
    assert run(data)[0]["id"] == 2
