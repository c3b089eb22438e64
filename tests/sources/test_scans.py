import gzip
import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

import feedline as fl
from feedline.sources import contents
from feedline.storage import recent
from feedline.storage.cache import cache
from sources.corpora import cache_bytes, read, state_of, tar_files, text_files
from support import run


@pytest.fixture
def unpackings(monkeypatch):
    paths, unpacked = [], contents.unpacked
    monkeypatch.setattr(contents, "unpacked", lambda *a: paths.append(a[2]) or unpacked(*a))
    return paths


@pytest.mark.parametrize("packed", [False, True])
def test_a_second_start_scans_nothing(tmp_path, scans, new_host, packed):
    paths = text_files(tmp_path, [3, 4], packed=packed)
    assert read(fl.text_lines(paths)) == [*range(7)]
    new_host(keep_cache=True)
    (tmp_path / "link").symlink_to(tmp_path)
    assert read(fl.text_lines([tmp_path / "link" / path.name for path in paths])) == [*range(7)]
    assert scans == [path.name for path in paths]


def test_one_file_read_in_two_formats_has_two_indexes(tmp_path):
    (path := tmp_path / "a").write_text('{"id": 0}\n\n{"id": 1}\n')
    assert len(run(fl.text_lines(path))) == 3
    assert read(fl.jsonl(path)) == [0, 1]


def test_a_state_follows_the_contents_and_not_their_place_or_compression(tmp_path):
    plain = text_files(tmp_path / "plain", [5, 6])
    packed = text_files(tmp_path / "packed", [5, 6], packed=True)
    assert state_of(fl.text_lines(plain)) == state_of(fl.text_lines(packed))
    plain[0].write_bytes(plain[0].read_bytes().replace(b"3", b"9"))
    assert state_of(fl.text_lines(plain)) != state_of(fl.text_lines(packed))


@pytest.mark.parametrize("size", ["1GB", "0"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_that_changes_is_refused_and_one_that_is_touched_is_not(
    tmp_path, monkeypatch, packed, size
):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", size)
    (path,) = text_files(tmp_path, [4], packed=packed)
    with fl.Loader(fl.text_lines(path), workers=0) as loader:
        assert loader.batch_at(0) == {"text": "0 "}
        os.replace(shutil.copy(path, tmp_path / "copy"), path)
        assert loader.batch_at(1) == {"text": "1 "}
        other = b"0 \n1 \n7 \n3 \n"
        path.write_bytes(gzip.compress(other) if packed else other)
        with pytest.raises(fl.FeedlineError, match=rf"{path.name} is not what it was"):
            loader.batch_at(2)
        path.unlink()
        with pytest.raises(fl.FeedlineError, match="does not exist"):
            loader.batch_at(2)


def test_a_costly_scan_is_refused_until_it_is_made_ahead(tmp_path, monkeypatch, scans, command):
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", "1kB")
    assert len(fl.text_lines(text_files(tmp_path / "plain", [500, 500]))) == 1000
    scans.clear()
    packed = text_files(tmp_path / "packed", [500, 500], packed=True)
    with pytest.raises(fl.FeedlineError, match=r"stream=True.*feedline index"):
        len(fl.text_lines(packed))
    assert not scans
    assert sorted(read(fl.text_lines(packed, stream=True))) == [*range(1000)]
    command("index", *packed, "--workers", 0)
    assert len(fl.text_lines(packed)) == 1000


def test_a_compressed_file_is_unpacked_once(tmp_path, unpackings):
    paths = text_files(tmp_path, [40, 40], packed=True)
    assert sorted(read(fl.text_lines(paths).shuffle().batch(8))) == [*range(80)]
    assert unpackings == [*map(str, paths)]


@pytest.mark.parametrize("size", [0, 30_000, 150_000])
def test_compressed_files_that_do_not_fit_give_the_same_data(tmp_path, monkeypatch, caplog, size):
    expected = run(fl.text_lines(text_files(tmp_path, [50] * 4, width=1000)).shuffle().batch(20))
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", str(size))
    paths = text_files(tmp_path, [50] * 4, width=1000, packed=True)
    # With a `map` each batch is read alone, so there are enough blocks to evict copies twice.
    with fl.Loader(fl.text_lines(paths).shuffle().map(dict).batch(20), workers=0) as loader:
        for batch, wanted in zip(loader, expected, strict=True):
            assert batch == wanted
            assert cache_bytes() <= size + 100
    (warning,) = [message for message in caplog.messages if "window_files" in message]
    assert "FEEDLINE_CACHE_SIZE" in warning and "stream=True" in warning


def test_with_no_cache_a_file_read_in_order_is_unpacked_once_more(
    tmp_path, monkeypatch, unpackings
):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    (path,) = text_files(tmp_path, [100], packed=True)
    assert read(fl.text_lines(path).batch(7)) == [*range(100)]
    assert len(unpackings) == 2
    assert read(fl.text_lines(path).take(3).repeat(2).batch(6)) == [0, 1, 2] * 2


def test_windows_of_files_fit_in_a_cache_that_all_do_not(tmp_path, monkeypatch, caplog, unpackings):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "300kB")
    # On a slow disk the scans overlap, and some find the room taken by the others' partial files.
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.1))
    paths = text_files(tmp_path, [50] * 12, width=1000, packed=True)
    assert sorted(read(fl.text_lines(paths).shuffle(window_files=2).batch(8))) == [*range(600)]
    assert len(unpackings) <= 2 * 12
    assert not caplog.messages


def test_files_that_are_forgotten_are_found_again_and_none_stays_open(tmp_path, monkeypatch, scans):
    monkeypatch.setattr(recent, "indexes", recent.Recent(4))
    paths = tar_files(tmp_path, [3] * 60)
    before = psutil.Process().num_fds()
    with fl.Loader(fl.webdataset(paths).shuffle().batch(16), workers=0) as loader:
        found = [number for batch in loader for number in batch["id"].tolist()]
        assert psutil.Process().num_fds() <= before + 4  # The store of small indexes.
    assert psutil.Process().num_fds() <= before
    assert sorted(found) == [*range(180)]
    assert len(scans) == 60


@pytest.mark.parametrize("packed", [False, True])
def test_a_pipe_is_a_stream(tmp_path, packed):
    (path,) = text_files(tmp_path, [700], packed=packed)
    slowly = f"pipe:head -c 1 {path}; sleep 0.05; tail -c +2 {path}"
    assert read(fl.text_lines(slowly)) == [*range(700)]


def test_a_cached_stream_notices_that_its_file_changed(tmp_path):
    (path,) = text_files(tmp_path, [3])
    data = fl.text_lines(path, stream=True).cache(name="lines")
    assert read(data) == [0, 1, 2]
    path.write_text("7\n8\n")
    assert read(data) == [7, 8]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_an_index_of_ten_million_records_takes_little_private_memory(tmp_path, start):
    (path := tmp_path / "a.txt").write_bytes(b"1234567\n" * 10_000_000)
    program = f"""
import re, feedline as fl
def private():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = private()
with fl.Loader(fl.text_lines({str(path)!r}).shuffle().take(5000).batch(100), workers=0) as loader:
    list(loader)
    print(private() - before)
"""
    assert int(start("-c", program).communicate()[0]) < 25_000_000
    path.unlink()


def test_many_small_files_have_no_cache_file_each_and_a_later_start_opens_no_index(
    tmp_path, scans, new_host, monkeypatch
):
    monkeypatch.setattr("feedline.planning.manifest._SCAN_REQUESTS", 2)
    for number in range(40):
        (tmp_path / f"{number:02}.txt").write_text(f"{number}\n" * (1 + number % 3))

    def start():
        new_host(keep_cache=True)
        with fl.Loader(fl.text_lines(tmp_path).shuffle(), workers=0) as loader:
            state, opened = (len(loader), loader.state_dict()), len(recent.indexes)
            return opened, state, [sample["text"] for sample in loader]

    (cold, *first), (warm, *second) = start(), start()
    assert (cold, warm, len(scans)) == (40, 0, 40) and first == second
    assert cache.usage().kinds["indexes"].entries == 0
    status = (path := tmp_path / "03.txt").stat()
    path.write_text("\n\n")  # With its size, and then with its date of writing.
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start()[2].count("") == 2 and scans[40:] == ["03.txt"]


@pytest.mark.parametrize(("file_system", "count"), [("ext4", 2), ("nfs4", 4), ("", 4)])
def test_small_indexes_outlast_a_host_name_unless_the_disk_may_be_shared(
    tmp_path, scans, new_host, monkeypatch, file_system, count
):
    paths = text_files(tmp_path, [3, 4])
    monkeypatch.setattr("feedline.core.linux.file_system", lambda device: file_system)
    for name in ("one container", "another"):
        monkeypatch.setattr("socket.gethostname", lambda name=name: name)
        assert read(fl.text_lines(paths)) == [*range(7)]
        new_host(keep_cache=True)
    assert len(scans) == count


@pytest.mark.parametrize("damage", [lambda data: data[:40_000], lambda d: d.replace(b"<", b">")])
def test_a_damaged_store_of_small_indexes_is_made_again(tmp_path, scans, new_host, damage):
    paths = text_files(tmp_path, [3, 4])
    for number in range(4):
        assert read(fl.text_lines(paths)) == [*range(7)]
        if number == 0:
            (store,) = Path(os.environ["FEEDLINE_CACHE"]).glob("records/*/records.sqlite")
            store.write_bytes(damage(store.read_bytes()))
        new_host(keep_cache=True)
    assert len(scans) == 4


def test_small_indexes_do_not_count_as_mappings(tmp_path, monkeypatch):
    kept = recent.Recent(1000, recent.weight_of, 3 * recent.MAPPING)
    monkeypatch.setattr(recent, "indexes", kept)
    for number in range(20):
        (tmp_path / f"{number}.txt").write_text("line\n" * (10_000 if number > 15 else 1))
    assert len(fl.text_lines(f"{tmp_path}/{{0..15}}.txt")) == len(kept) == 16
    assert len(fl.text_lines(f"{tmp_path}/{{16..19}}.txt")) == 40_000 and len(kept) == 3
