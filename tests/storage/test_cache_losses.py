"""Entries that are damaged, or taken away as by another host on NFS, cost nothing but time."""

import errno
import fcntl
import gzip
import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.storage.cache import cache, copies, mapped
from support import frozen, run, write_tar

pytestmark = pytest.mark.usefixtures("folder")

TEXTS = [f"{n:04} right {'x' * 99}" for n in range(2000)]


def packed_tar(path, publish):
    write_tar(path, {f"{n}.txt": text.encode() for n, text in enumerate(TEXTS[:200])})
    path.write_bytes(gzip.compress(path.read_bytes()))
    return fl.webdataset(path).batch(100)


def packed_lines(path, publish):
    path.write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    return fl.text_lines(path).batch(100)


def downloaded(path, publish):
    path.write_text("\n".join(TEXTS))
    return fl.text_lines(publish("http", path)).shuffle(window_files=1).batch(100)


def rows(path, publish):
    pq.write_table(pa.table({"text": TEXTS}), path)
    return fl.parquet(path).batch(100)


def digits(path, publish):
    images = np.frombuffer(b"right" * 28 * 28 * 40, np.uint8).reshape(-1, 28, 28)
    np.savez(path := path.with_name("mnist.npz"), x_test=images, y_test=np.arange(200) % 10)
    return fl.presets.mnist(path, "test", 50, cache=False).data


def pictures(path, publish):
    (path / "cat").mkdir(parents=True)
    for n in range(300):
        (path / "cat" / f"{n}.jpg").write_bytes(b"%d" % n)
    return fl.image_folder(path).batch(100)


def kept(path, publish):
    pixels = np.random.default_rng(0).integers(1, 256, (200, 110, 110, 3), np.uint8)
    data = fl.arrays({"image": pixels}).cache().decode_image("image", fl.image.CenterCrop(9))
    return data.cache(name="crops").batch(100)


def entries(folder):
    return [path for path in folder.glob("*/**/*") if path.is_file()]


def overwrite(folder):
    found = [path for path in entries(folder) if b"right" in path.read_bytes()]
    for path in found:
        data = path.read_bytes().replace(b"right", b"wrong")
        with open(path, "r+b") as file:
            file.write(data)
    return found


@pytest.mark.parametrize("when", ["between runs", "during a run", "with no index"])
@pytest.mark.parametrize("source", [packed_tar, packed_lines, downloaded, rows, digits])
def test_a_damaged_copy_is_made_again(source, when, tmp_path, publish, folder):
    data = source(tmp_path / "a", publish)
    with fl.Loader(data, workers=0) as loader:
        expected = frozen(list(loader))
        assert (damaged := overwrite(folder))
        for path in folder.glob("indexes/*") if when == "with no index" else ():
            path.unlink()
        loader.set_epoch(0)
        assert frozen(list(loader) if when == "during a run" else run(data)) == expected
    assert not any(b"wrong" in path.read_bytes() for path in damaged if path.exists())


def test_a_reader_checks_only_the_pages_that_it_takes(monkeypatch):
    data, read, pread = os.urandom(3_000_001), [], os.pread
    with copies.local_copy("a", lambda: io.BytesIO(data)):
        monkeypatch.setattr(os, "pread", lambda *args: read.append(args[1]) or pread(*args))
    ranges = [(2_999_990, 11), (4090, 10), (4095, 0), (4100, 5), (0, 1)]
    with copies.local_copy("a", None) as copy:
        assert copy.read_ranges(ranges) == [data[at : at + size] for at, size in ranges]
    assert sum(read) < 20_000


def test_any_damage_to_a_copy_shows(folder):
    def read():
        with copies.local_copy("a", lambda: io.BytesIO(b"a" * 5000), whole=True) as copy:
            return copy.read()

    read()
    (path,) = entries(folder)
    sound = path.read_bytes()
    for place in (0, 4095, 4096, *range(4999, len(sound))):
        for damaged in (sound[:place], sound[:place] + b"?" + sound[place + 1 :]):
            path.write_bytes(damaged)
            assert read() == b"a" * 5000 and path.read_bytes() == sound


@pytest.mark.parametrize("left", [0, 0.51])
@pytest.mark.parametrize("source", [packed_lines, rows, digits, pictures, kept])
def test_entries_that_are_cut_short_under_their_mappings_kill_no_one(
    source, left, tmp_path, folder, monkeypatch
):
    monkeypatch.setattr("feedline.storage.cache.tables._PACKED_BYTES", 4096)  # So more is mapped.
    with fl.Loader(source(tmp_path / "a", None), workers=0) as loader:  # No death is hidden.
        expected, losses = frozen([*loader, *loader]), mapped.losses()
        loader.set_epoch(0)
        for path in entries(folder):
            os.truncate(path, int(path.stat().st_size * left))
        assert frozen([*loader, *loader]) == expected
        assert left or mapped.losses() > losses


def test_what_was_made_from_a_lost_entry_is_not_kept(folder, monkeypatch):
    from feedline.image import render

    def cutting(*arguments):
        for path in folder.glob("records/*/heap"):
            os.truncate(path, 0)
        monkeypatch.undo()
        monkeypatch.setenv("FEEDLINE_CACHE", str(folder))
        return render.planned(*arguments)

    pixels = fl.arrays({"image": np.ones((2, 110, 110, 3), np.uint8)}).cache(name="pixels")
    run(pixels)
    monkeypatch.setattr(render, "planned", cutting)
    crops = run(pixels.decode_image("image", fl.image.CenterCrop(9)).cache(), epochs=2)
    assert [crop["image"].min() for crop in crops] == [1] * 4


@pytest.mark.parametrize("call", ["pread", "fstat", "utime", "replace"])
@pytest.mark.parametrize("source", [packed_lines, rows, kept])
def test_handles_that_have_gone_stale(source, call, tmp_path, folder, monkeypatch):
    data, real = source(tmp_path / "a", None), getattr(os, call)

    def stale(file, *arguments, **options):
        name = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
        if name.startswith(str(folder)):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(file, *arguments, **options)

    with fl.Loader(data, workers=0) as loader:
        expected = frozen(list(loader))
        monkeypatch.setattr(os, call, stale)
        assert frozen(list(loader)) == frozen(run(data)) == expected


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_flock_is_left_empty(code, tmp_path, folder, monkeypatch, caplog):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    data = packed_lines(tmp_path / "a", None).cache()
    assert [text for batch in run(data) for text in batch["text"]] == TEXTS
    assert not list(folder.glob("*/*")) and "has no flock" in caplog.text
    (folder / "partial" / f"{'0' * 40}.feedline").touch()
    (store := folder / "records" / f"{'0' * 40}-temporary.feedline").mkdir()
    (store / "holders").touch()
    cache.sweep()
    assert not list(folder.glob("*/*"))
