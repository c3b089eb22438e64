"""A stage that reads a field in part gets a handle, which fetches only what it is asked for."""

import contextlib
import gzip
import io
import os
import random
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import feedline as fl
from feedline.core import nested
from feedline.core.errors import SampleError
from feedline.stages.stage import Stage
from support import run, write_tar

SIZE = 400_000
CLIPS = [random.Random(n).randbytes(SIZE) for n in range(4)]
KINDS = ["tar", "folder", "read"]


def ends(handle):
    (start, past), _ = handle.read_ranges([(1000, 10), (handle.size - 4, 99)]), handle.seek(-2, 2)
    return start + past + handle.read(2**40) + handle.read()


ENDS = [clip[1000:1010] + clip[-4:] + clip[-2:] for clip in CLIPS]


@dataclass(frozen=True)
class Decode(Stage):
    field: str
    function: Callable

    @property
    def reads_in_part(self):
        return self.field

    def keeps(self, field):
        return field != self.field

    def apply(self, columns, keys, allocate):
        return nested.map_field(columns, self.field, lambda c: nested.each_row(self.function, c))


def decoded(data, function=ends, field="image"):
    return data._transformed(Decode(field, function))


def images(data, **options):
    return [sample["image"] for sample in run(data, **options)]


def write(folder):
    (folder / "clips" / "a").mkdir(parents=True)
    for n, clip in enumerate(CLIPS):
        (folder / "clips" / "a" / f"{n}.jpg").write_bytes(clip)
    kinds = [{"mp4": clip, "cls": b"7", "wav": clip[::-1]} for clip in CLIPS]
    write_tar(folder / "a.tar", {f"{n}.{k}": v for n, s in enumerate(kinds) for k, v in s.items()})
    return folder


def source(kind, root):
    if kind == "tar":
        return fl.webdataset(f"{root}/a.tar", {"image": "mp4", "label": "cls"})
    if kind == "folder":
        return fl.image_folder(f"{root}/clips")
    names = fl.source([{"image": f"{n}.jpg"} for n in range(4)])
    return names.read("image", root=f"{root}/clips/a")


@pytest.mark.parametrize(
    ("scheme", "kind"), [("http", "tar"), ("http", "read"), *(("s3", kind) for kind in KINDS)]
)
def test_only_the_ranges_are_fetched(tmp_path, proxied, scheme, kind):
    root, proxy = proxied(scheme, write(tmp_path))
    data = source(kind, root)
    len(data)  # The scan reads all of a shard.
    proxy.reset()
    assert images(decoded(data)) == ENDS
    assert 0 < proxy.bytes < 20_000


def test_on_workers_through_a_concat_and_for_two_fields(tmp_path, proxied, anywhere):
    root, proxy = proxied("http", write(tmp_path))
    shard = fl.webdataset(f"{root}/a.tar")
    data = decoded(decoded(fl.concat([shard, shard]), field="mp4"), lambda h: h.read(3), "wav")
    with fl.Loader(data.batch(2), **anywhere) as loader:
        len(loader)
        proxy.reset()
        batches = list(loader)
    assert [each for batch in batches for each in batch["mp4"]] == ENDS * 2
    assert [each for batch in batches for each in batch["wav"]] == [c[:-4:-1] for c in CLIPS] * 2
    assert proxy.bytes < SIZE  # Less than one field, however far into later epochs workers ran.


@pytest.mark.parametrize("kind", KINDS)
def test_on_disk_a_field_may_be_larger_than_one_read_may(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "10000")
    data = source(kind, write(tmp_path))
    assert images(decoded(data)) == ENDS
    with pytest.raises(fl.FeedlineError, match=r"400,000 bytes.*FEEDLINE_MAX_RECORD_SIZE"):
        run(decoded(data, lambda handle: handle.read()), on_error="replace")


def test_bytes_at_hand_have_the_same_interface(tmp_path):
    def with_bytes(sample):
        assert type(sample["image"]) is bytes
        return sample

    path, fields = write(tmp_path) / "a.tar", {"image": "mp4"}
    (packed := tmp_path / "a.tar.gz").write_bytes(gzip.compress(path.read_bytes(), 0))
    plain = fl.webdataset(path, fields)
    for data in (
        fl.webdataset(path, fields, stream=True),
        fl.webdataset(packed, fields),
        plain.map(with_bytes),
        plain.filter(with_bytes),
        plain.cache(),
        fl.source([{"image": clip} for clip in CLIPS]),
        fl.source([{"image": {"bytes": clip, "path": None}} for clip in CLIPS]),
    ):
        assert images(decoded(data), epochs=2) == ENDS * 2
    twice = fl.webdataset(path, {"image": "mp4", "whole": "mp4"})
    assert run(decoded(twice))[0] == {"image": ENDS[0], "whole": CLIPS[0]}


@pytest.mark.parametrize("value", [None, __file__, {"bytes": None, "path": "a.wav"}])
def test_a_value_that_is_no_files_bytes_is_a_bad_sample(value):
    data = decoded(fl.source([{"image": CLIPS[0]}, {"image": value}]))
    with pytest.raises(fl.FeedlineError, match=r"In sample 1: .*put \.read\('image'\) before"):
        run(data)
    assert images(data, on_error="replace") == ENDS[:1] * 2


def test_a_server_without_ranges_sends_the_whole_file(tmp_path, nginx, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "0")
    root = nginx.publish(write(tmp_path)).replace(nginx.url, f"{nginx.url}/no-ranges")
    assert images(decoded(source("read", root))) == ENDS


def test_a_foreign_parser_can_read_it(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("large", CLIPS[0])
        archive.writestr("small", b"found")
    data = fl.webdataset(
        write_tar(tmp_path / "a.tar", {"0.image": file.getvalue(), "1.image": b""})
    )
    parsed = decoded(data, lambda handle: handle.size and zipfile.ZipFile(handle).read("small"))
    assert images(parsed) == [b"found", 0]


def overwrite(folder):
    for path in folder / "a.tar", *(folder / "clips" / "a").iterdir():
        with path.open("r+b") as file:
            file.seek(SIZE // 2)
            file.write(b"other")
        os.utime(path, (1, 1))


@pytest.mark.parametrize(
    ("scheme", "kind"), [("http", "tar"), ("http", "read"), *(("disk", kind) for kind in KINDS)]
)
@pytest.mark.parametrize("between", ["reads", "epochs"])
def test_an_overwritten_file_is_refused(tmp_path, publish, scheme, kind, between):
    def decode(handle):
        first = handle.read(10)
        if between == "reads":
            overwrite(tmp_path)
        return first + handle.read(10)

    data = decoded(source(kind, publish(scheme, write(tmp_path))), decode).take(1)
    with fl.Loader(data, workers=0, on_error="replace") as loader:
        if between == "epochs":
            list(loader)
            overwrite(tmp_path)
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            list(loader)


@pytest.mark.parametrize("kind", ["tar", "read"])
@pytest.mark.parametrize("blames", [False, True])
def test_a_fault_that_a_decoder_hides_is_no_bad_sample(tmp_path, proxied, kind, blames):
    def decode(handle):
        proxy.rule = lambda request: 403
        with contextlib.suppress(Exception):
            handle.read(10)
        proxy.rule = lambda request: None
        if blames:
            raise SampleError("it is damaged")
        return b""

    root, proxy = proxied("http", write(tmp_path))
    with pytest.raises(fl.FeedlineError, match="403"):
        run(decoded(source(kind, root), decode), on_error="replace")


def test_a_bad_sample_is_named_and_replaced_without_being_read(tmp_path, proxied):
    def decode(handle):
        with handle:
            if (start := handle.read(4)) == CLIPS[1][:4]:
                raise SampleError("it is damaged")
            return start

    root, proxy = proxied("http", write(tmp_path))
    len(data := decoded(source("tar", root), decode).batch(4))
    proxy.reset()
    with pytest.raises(fl.FeedlineError, match=r"sample '1' of .*a\.tar: it is damaged"):
        run(data)
    (starts,) = images(data, on_error="replace")
    assert set(starts) == {CLIPS[n][:4] for n in (0, 2, 3)}
    assert proxy.bytes < SIZE  # Less than one field, however far into later epochs workers ran.
