"""A zip archive is the folder that it was made of, whatever wrote it and wherever it lies."""

import io
import json
import os
import random
import shutil
import struct
import subprocess
import unicodedata
import zipfile
import zlib

import inflate64
import pytest

import feedline as fl
from feedline.storage import files, handles
from feedline.tools.inspect import run_inspect
from frozen.test_loader_states import TABLE, write_data
from packed_by_others import write_all
from support import capped, frozen, pasted, run

NOISE = random.Random(0).randbytes(300_000)
PHOTOS = {
    f"{kind}/{name}.jpg": f"{kind} {name}".encode() * 20 + NOISE[:size]
    for kind in ("cat", "dog", "émeu")
    for name, size in [("a", 0), ("b #1?x=%20", 99), ("more/c", 70_000)]
}


def write_zip(path, contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def by_hand(path, contents, *, method=0, pack=bytes, extras=b"", skip=0):
    """With names as bytes and no flag for them. `skip` leaves a hole after each member."""
    directory = b""
    with open(path, "wb") as file:
        for name, data in contents.items():
            packed, offset = pack(data), file.tell() % 2**32
            fields = struct.pack("<3H4x3I", 20, 0, method, zlib.crc32(data), len(packed), len(data))
            file.write(b"PK\3\4" + fields + struct.pack("<HH", len(name), 0) + name + packed)
            directory += (
                b"PK\1\2\x14\0" + fields + struct.pack("<HH10xI", len(name), len(extras), offset)
            )
            directory += name + extras
            file.seek(skip, os.SEEK_CUR)
        count, start = len(contents), file.tell() % 2**32
        file.write(
            directory + b"PK\5\6" + struct.pack("<4xHHII2x", count, count, len(directory), start)
        )
    return path


def deflate64(data):
    deflater = inflate64.Deflater()
    return deflater.deflate(data) + deflater.flush()


def read(root, names):
    return [s["file"] for s in run(fl.source([{"file": n} for n in names]).read("file", root))]


def name_and_bytes(file):
    yield {"name": os.path.basename(file.name).partition("?")[0], "bytes": file.read()}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives") / "photos"
    for name, data in PHOTOS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def with_zip(*options, inside=False):
    def write(path, folder):
        where, what = (folder, ".") if inside else (folder.parent, folder.name)
        subprocess.run(["zip", "-qr", *options, path, what], cwd=where, check=True)

    return write


def through_a_pipe(path, folder):
    """Sizes then follow each member's data, as macOS writes them too."""
    path.write_bytes(subprocess.check_output(["zip", "-qr", "-", "../photos"], cwd=folder))


def like_macos(path, folder):
    named = {f"photos/{name}": data for name, data in PHOTOS.items()}
    named |= {
        "__MACOSX/photos/cat/._a.jpg": b"\0\5\x16\7",
        "photos/.DS_Store": b"x",
        "photos/": b"",
    }
    by_hand(path, {unicodedata.normalize("NFD", n).encode(): d for n, d in named.items()})


def like_windows(path, folder):
    named = PHOTOS | {"cat/Thumbs.db": b"x", "cat/": b""}
    contents = {name.replace("/", "\\").encode("cp437"): data for name, data in named.items()}
    by_hand(path, contents, method=9, pack=deflate64)


def after_a_program(path, folder):
    with zipfile.ZipFile(write_zip(path, PHOTOS), "a") as archive:
        archive.comment = b"PK\5\6" + b"?" * 40
    path.write_bytes(b"#!/bin/sh\n" + path.read_bytes())


WRITERS = {
    "zip": with_zip(),
    "zip, from within": with_zip(inside=True),
    "zip, stored, ZIP64": with_zip("-0", "-fz"),
    "zip, to a pipe": through_a_pipe,
    "bzip2": lambda path, _: write_zip(path, PHOTOS, zipfile.ZIP_BZIP2),
    "lzma": lambda path, _: write_zip(path, PHOTOS, zipfile.ZIP_LZMA),
    "macOS": like_macos,
    "Windows": like_windows,
    "self-extracting": after_a_program,
    "past 4 GiB without ZIP64": lambda path, _: by_hand(
        path, {name.encode(): data for name, data in PHOTOS.items()}, skip=1 << 30
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_any_writers_archive_is_its_folder(writer, photos, tmp_path, program):
    program("zip")
    WRITERS[writer](path := tmp_path / "Packed.ZIP", photos)
    data = fl.image_folder(path)
    assert [unicodedata.normalize("NFC", name) for name in data.classes] == ["cat", "dog", "émeu"]
    assert run(data.shuffle()) == run(fl.image_folder(photos).shuffle())
    assert read(path, PHOTOS) == list(PHOTOS.values())
    assert read(path / "dog", ["./a.jpg", "../cat/a.jpg"]) == [
        PHOTOS["dog/a.jpg"],
        PHOTOS["cat/a.jpg"],
    ]
    assert run(fl.files(path, name_and_bytes)) == run(fl.files(photos, name_and_bytes))


@pytest.mark.parametrize("place", ["disk", "http", "signed", "s3"])
def test_it_equals_zipfile_and_resumes_anywhere(place, photos, tmp_path, publish, service):
    with_zip()(path := tmp_path / "photos.zip", photos)
    root = publish(place.replace("signed", "http"), path) + "?key=a/b" * (place == "signed")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("a.jpg") and name.isascii()]
        assert read(root, names) == list(map(archive.read, names))
    assert read(root, PHOTOS) == list(PHOTOS.values())
    assert run(fl.files(root, name_and_bytes)) == run(fl.files(photos, name_and_bytes))
    with fl.Loader(fl.image_folder(photos).shuffle(), workers=0) as loader:
        next(samples := iter(loader))
        state, rest = loader.state_dict(), list(samples)
    where = {"service": service} if place == "signed" else {"workers": 0}
    with fl.Loader(fl.image_folder(root).shuffle(), **where) as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest
    with pytest.raises(
        fl.FeedlineError, match=r"photos.zip has no 'bird.jpg'.*photos/cat/a"
    ) as raised:
        read(root, ["bird.jpg"])
    assert "key=" not in str(raised.value)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("place", ["disk", "http"])
def test_files_of_records_are_read_within_it(place, method, tmp_path, publish, monkeypatch):
    rows = [{"id": n, "text": NOISE[n : n + 2000].hex()} for n in range(160)]
    lines = [f"{json.dumps(row)}\n" for row in rows]
    contents = {
        "set/train/a.jsonl": "".join(lines[:150]),
        "set/train/b.jsonl": "".join(lines[150:]),
    }
    contents |= {"set/test/a.jsonl": "{}", "set/README": ""}
    root = publish(place, write_zip(tmp_path / "set.zip", contents, method))
    for name in ("set/train", "train/", "train/*.jsonl", "**/train/*", "train/{a,b}.jsonl"):
        assert run(fl.jsonl(f"{root}/{name}")) == rows
    expected = run(fl.source(rows).shuffle().take(9))
    assert run(fl.jsonl(f"{root}/train").shuffle().take(9)) == expected
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    assert run(fl.jsonl(f"{root}/train").shuffle().take(9)) == expected
    assert run(fl.jsonl(f"{root}/train/a.jsonl", stream=True)) == rows[:150]
    with pytest.raises(fl.FeedlineError, match="mixes splits"):
        run(fl.jsonl(root))


def test_every_source_reads_its_folder_in_a_zip(tmp_path, nginx):
    (at := tmp_path / "data").mkdir()
    write_all(write_data(at))
    shutil.copy(TABLE, at / "a.parquet")
    with_zip()(path := tmp_path / "all.zip", at)
    url = nginx.publish(path)
    sources = [
        lambda name: fl.webdataset(name("*.tar"), fields=["txt"]),
        lambda name: fl.tfrecord(name("*.tfrecord")),
        lambda name: fl.parquet(name("a.parquet")),
        lambda name: fl.csv(name("rows")),
        lambda name: fl.arrow(name("arrow")),
        lambda name: fl.mds(name("mds")),
        lambda name: fl.array_record(name("array_record")),
        lambda name: fl.tokens(name("*.bin"), "uint8", max_length=8),
        lambda name: fl.coco(
            name("coco/annotations/instances_train2017.json"), name("coco/train2017")
        ),
        lambda name: fl.image_folder(name("photos/class0")),
    ]
    for source in sources:
        found = [
            frozen(
                [
                    {k: v for k, v in s.items() if k != "__url__"}
                    for s in run(data.shuffle().take(4))
                ]
            )
            for data in (
                source(form.format)
                for form in (f"{at}/{{}}", f"{path}/{{}}", f"{url}/{{}}?key=a/b")
            )
        ]
        assert found[0] == found[1] == found[2]


def test_archives_may_be_shards_or_lie_in_one_another(tmp_path):
    for n in (0, 1):
        write_zip(tmp_path / f"{n}.zip", {"d/a.jsonl": json.dumps({"id": n})})
    (tmp_path / "folder.zip").mkdir()
    (tmp_path / "folder.zip/a.jsonl").write_text('{"id": 2}')
    write_zip(tmp_path / "outer.zip", {"in.zip": (tmp_path / "1.zip").read_bytes()})
    for name, ids in {"?.zip": [0, 1], "{0,1}.zip": [0, 1], "?.zip/*.jsonl": [0, 1]}.items():
        assert [row["id"] for row in run(fl.jsonl(tmp_path / name))] == ids
    assert (
        run(fl.jsonl(tmp_path / "folder.zip/*"))
        == run(fl.jsonl(tmp_path / "folder.zip"))
        == [{"id": 2}]
    )
    assert run(fl.jsonl(tmp_path / "outer.zip/in.zip")) == [{"id": 1}]
    for whole in ([tmp_path / "0.zip"], tmp_path / "0*.zip"):
        assert [sample["name"] for sample in run(fl.files(whole, name_and_bytes))] == ["0.zip"]


def test_a_stored_member_is_fetched_in_part(tmp_path, proxied):
    path = write_zip(tmp_path / "clips.zip", {"a": NOISE, "b": NOISE[::-1]}, zipfile.ZIP_STORED)
    url, proxy = proxied("http", path)
    ((handle, _, _),) = handles.open_versions([f"{url}/b"])
    proxy.reset()
    assert handle.read_ranges([(5, 4), (299_990, 99)]) == [NOISE[::-1][5:9], NOISE[9::-1]]
    assert proxy.bytes < 100
    proxy.inject(503, 503)
    assert handle.read() == NOISE[::-1]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_open_member_seeks(method, tmp_path):
    path, draw = write_zip(tmp_path / "a.zip", {"a": NOISE, "empty": b""}, method), random.Random(0)
    with files.open_file(f"{path}/a") as ours, io.BytesIO(NOISE) as theirs:
        for _ in range(30):
            at, size = draw.randrange(310_000), draw.choice([1, 70_000, -1])
            assert (ours.seek(at), ours.read(size)) == (theirs.seek(at), theirs.read(size))
    assert read(path, ["empty"]) == [b""]


def test_a_unicode_name_and_the_later_of_two_count(tmp_path):
    name, unicode = "猫".encode("shift_jis"), "猫".encode()
    extras = struct.pack("<HHBI", 0x7075, 5 + len(unicode), 1, zlib.crc32(name)) + unicode
    path = by_hand(tmp_path / "a.zip", {name: b"cat", b"./a": b"old", b"a": b"new"}, extras=extras)
    assert read(path, ["猫", "a"]) == [b"cat", b"new"]


def test_an_archive_that_changes_is_refused(tmp_path):
    data = fl.image_folder(write_zip(path := tmp_path / "a.zip", PHOTOS))
    with fl.Loader(data, workers=0) as loader:
        list(loader)
        write_zip(path, {name: data[::-1] for name, data in PHOTOS.items()})
        with pytest.raises(fl.FeedlineError, match="is not what it was"):
            list(loader)
    assert run(data)[0]["image"] == PHOTOS["cat/a.jpg"][::-1]


def test_no_damage_gives_other_bytes(tmp_path):
    contents = {"a": b"one" * 30, "b": NOISE[:40]}
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        whole = write_zip(tmp_path / "a.zip", contents, method).read_bytes()
        for at in range(bool(method), len(whole), 2):
            path = tmp_path / f"{method}-{at}.zip"
            path.write_bytes(
                whole[:at] + bytes([whole[at] ^ (0x81, 0xFF, 2)[at % 3]]) + whole[at + 1 :]
            )
            try:
                assert files.read_files([f"{path}/a", f"{path}/b"]) == list(contents.values())
            except fl.FeedlineError as error:
                assert path.name in str(error)
    damaged = (
        write_zip(path, {"a": NOISE}, zipfile.ZIP_STORED).read_bytes().replace(NOISE[:9], bytes(9))
    )
    path.write_bytes(damaged)
    with pytest.raises(fl.FeedlineError, match="checksum"):
        run(fl.files(path, name_and_bytes))


def test_bad_archives_are_refused_under_caps_on_time_and_memory(photos, tmp_path, nginx):
    with_zip("-P", "secret")(tmp_path / "encrypted.zip", photos)
    with_zip("-s", "64k")(tmp_path / "split.zip", photos)
    whole = write_zip(tmp_path / "whole.zip", PHOTOS).read_bytes()
    nested = write_zip(tmp_path / "n.zip", {"in.zip": whole}, zipfile.ZIP_STORED).read_bytes()
    named = {"cut": whole[:-30], "empty": b"", "page": b"<html>", "nested": nested[:-60]}
    for name, data in named.items():
        (tmp_path / f"{name}.zip").write_bytes(data)
    packer = zlib.compressobj(wbits=-15)
    zeros = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)) * 3000  # 3 GB.
    lying = by_hand(tmp_path / "lying.zip", {b"c/a.jpg": b"small"}, method=8, pack=lambda _: zeros)
    size = struct.pack("<II", len(zeros), 5)
    huge = lying.read_bytes().replace(size, struct.pack("<II", len(zeros), 3000 << 20))
    (tmp_path / "huge.zip").write_bytes(huge)
    shared = by_hand(tmp_path / "shared.zip", {b"c/a.jpg": NOISE, b"c/b.jpg": NOISE})
    shared.write_bytes(shared.read_bytes().replace(struct.pack("<I", 300_037), bytes(4)))
    by_hand(tmp_path / "method.zip", {b"c/a.jpg": b"x"}, method=98)
    (tmp_path / "linked/cat").mkdir(parents=True)
    (tmp_path / "linked/dog").symlink_to("cat")
    with_zip("-y")(tmp_path / "linked.zip", tmp_path / "linked")
    no_ranges = nginx.publish(tmp_path / "whole.zip").replace(nginx.url, f"{nginx.url}/no-ranges")
    capped(
        f"""
        import os, feedline as fl
        os.chdir({str(tmp_path)!r})
        def refused(name, words):
            try:
                next(iter(fl.Loader(fl.image_folder(name), workers=0)))
            except fl.FeedlineError as error:
                assert words in str(error) and os.path.basename(name) in str(error), error
            else:
                raise AssertionError(name)
        for name in ("cut", "empty", "nested"):
            refused(name + ".zip", "cut short")
        for name, words in dict(
            encrypted="is encrypted", split="split archive", page="not a zip", lying="checksum",
            huge="FEEDLINE_MAX_RECORD_SIZE", shared="overlap", method="method 98",
            linked="symbolic link", absent="does not exist",
        ).items():
            refused(name + ".zip", words)
        refused({no_ranges!r}, "range requests")
        refused({nginx.url!r} + "/absent.zip", "does not exist")
        os.environ.update(FEEDLINE_MAX_NAMES="8", FEEDLINE_MAX_UNPACKED_SIZE="1GB")
        refused("whole.zip", "FEEDLINE_MAX_NAMES")
        refused("huge.zip", "FEEDLINE_MAX_UNPACKED_SIZE")
        """,
        seconds=10,
        memory=1 << 30,
    )


def test_inspect_prints_a_pipeline_with_the_right_labels(photographs, tmp_path, capsys):
    image = photographs[0].read_bytes()
    contents = {f"pets/{s}/{c}/a.jpg": image for s in ("train", "val") for c in ("cat", "dog")}
    run_inspect([str(write_zip(tmp_path / "pets.zip", contents))])
    printed = capsys.readouterr().out
    assert sorted(pasted(printed)["label"]) == [0, 1] and "pets.zip/pets/train" in printed
    run_inspect([str(write_zip(tmp_path / "rows.zip", {"rows/a.jsonl": '{"id": 1}'}))])
    assert "fl.jsonl(" in capsys.readouterr().out
