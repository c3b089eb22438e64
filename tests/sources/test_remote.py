"""Sources behind real servers, with a proxy that counts requests and does harm."""

import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from servers import Cut, Stall
from sources.corpora import (
    cache_bytes,
    read,
    state_of,
    tar_files,
    text_files,
    tfds_folder,
    wids,
    write_tfrecord,
)
from support import frozen, run, wait_until

remote = pytest.mark.parametrize("scheme", ["http", "s3"])
anyplace = pytest.mark.parametrize("scheme", ["disk", "http", "s3"])


def gets(proxy):
    """The requests for data. A web server is asked for a file's version by its first byte."""
    return [
        r for r in proxy.requests if r.method == "GET" and r.headers.get("range") != "bytes=0-0"
    ]


def total_size(paths):
    return sum(path.stat().st_size for path in paths)


@remote
@pytest.mark.parametrize("packed", [False, True])
def test_remote_files_give_the_order_and_state_of_those_on_disk(tmp_path, publish, scheme, packed):
    paths = text_files(tmp_path, [30, 0, 40], packed=packed)
    url = publish(scheme, tmp_path)
    here, there = fl.text_lines(paths), fl.text_lines([f"{url}/{path.name}" for path in paths])
    for window in (None, 1):
        theirs, ours = (read(d.shuffle(window_files=window).batch(16)) for d in (there, here))
        assert theirs == ours
    assert state_of(there) == state_of(here)


def test_a_second_start_asks_only_for_versions_and_a_batch_only_for_its_bytes(
    tmp_path, proxied, new_host
):
    tar_files(tmp_path, [8] * 3, width=100_000)
    url, proxy = proxied("http", tmp_path)
    files = f"{url}/00{{0..2}}.tar"
    assert len(fl.webdataset(files)) == 24
    new_host(keep_cache=True)
    proxy.reset()
    with fl.Loader(fl.webdataset(files, fields=["id"]).shuffle().batch(6), workers=0) as loader:
        assert len(loader) == 4
        assert len(proxy.requests) == 3 and not gets(proxy)
        proxy.reset()
        new_host(keep_cache=True)  # As another worker is.
        assert sorted(np.concatenate([batch["id"] for batch in loader])) == [*range(24)]
    assert len(proxy.requests) == len(gets(proxy)) == 24
    assert proxy.bytes < 100


def test_a_download_past_the_limit_is_refused_before_it_starts(tmp_path, proxied, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", "5kB")
    url, proxy = proxied("http", tar_files(tmp_path, [2])[0])
    with pytest.raises(fl.FeedlineError, match=r"would download or unpack 10\.2 kB"):
        len(fl.webdataset(url))
    assert not gets(proxy)


@pytest.mark.parametrize("room", ["1GB", "130kB", "0"])
def test_a_window_downloads_whole_files_if_they_fit(tmp_path, proxied, monkeypatch, room):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", room)
    paths = text_files(tmp_path, [50] * 4, width=1000)
    url, proxy = proxied("http", tmp_path)
    data = fl.text_lines(f"{url}/00{{0..3}}.txt").shuffle(window_files=4).batch(4)
    with fl.Loader(data, workers=0) as loader:
        len(loader)
        proxy.reset()
        found = [int(line.split()[0]) for batch in loader for line in batch["text"]]
    assert sorted(found) == [*range(200)]
    assert proxy.bytes <= total_size(paths) * (1.01 if room == "1GB" else 10)
    assert (len(gets(proxy)) == 4) == (room == "1GB")


@remote
def test_a_remote_file_that_changes_is_refused_and_one_sent_again_is_not(
    tmp_path, publish, s3, scheme
):
    (path,) = text_files(tmp_path, [4])
    url, times = publish(scheme, path), itertools.count(1000, 1000)

    def upload(data):
        path.write_bytes(data)
        os.utime(path, (next(times),) * 2)
        if scheme == "s3":
            s3.put(url, data)

    with fl.Loader(fl.text_lines(url), workers=0) as loader:
        assert loader.batch_at(0) == {"text": "0 "}
        upload(path.read_bytes())
        assert loader.batch_at(1) == {"text": "1 "}
        upload(path.read_bytes().replace(b"2", b"7"))
        with pytest.raises(fl.FeedlineError, match=r"000\.txt is not what it was"):
            loader.batch_at(2)


def test_a_message_names_a_sample_without_its_urls_secret(tmp_path, publish):
    (path := tmp_path / "a.jsonl").write_text('{"id": 0}\n{broken\n')
    for stream in (False, True):
        with pytest.raises(fl.FeedlineError, match=r"line 2 of http://\S*a\.jsonl:") as raised:
            run(fl.jsonl(f"{publish('http', path)}?token=secret", stream=stream))
        assert "secret" not in str(raised.value).replace(tmp_path.name, "")


@pytest.mark.parametrize("packed", [False, True])
def test_a_streams_first_batch_reads_only_the_start(tmp_path, proxied, packed):
    paths = text_files(tmp_path, [16_000], width=1000, packed=packed)
    url, proxy = proxied("http", paths[0])
    # The bytes sent would count what the system's buffers take and nobody reads.
    proxy.rule = lambda request: Stall(total_size(paths) // 2)
    assert read(fl.text_lines(url, stream=True).take(8)) == [*range(8)]
    assert len(proxy.requests) == 3  # A read past the middle would time out, and ask again.


def test_an_index_in_a_bucket_costs_only_the_tables_that_are_needed(
    tmp_path, proxied, command, new_host, scans
):
    paths = text_files(tmp_path / "data", [9000] * 6, width=8)
    url, proxy = proxied("s3", tmp_path / "data")
    state = state_of(fl.text_lines(paths))
    command("index", url, "--output", f"{url}.index", "--workers", 0)
    new_host()
    scans.clear()
    proxy.reset()
    assert read(fl.text_lines(url, index=f"{url}.index").take(2).batch(2)) == [0, 1]
    assert {request.target[-7:] for request in gets(proxy) if ".txt" in request.target} == {
        "000.txt"
    }
    assert proxy.bytes < 2 * 36_000 + 32_768
    assert state_of(fl.text_lines(paths, index=f"{url}.index")) == state
    assert not scans


def test_an_index_made_on_disk_serves_odd_names_on_the_web(tmp_path, publish, command, scans):
    (folder := tmp_path / "data").mkdir()
    (folder / "a b%é.txt").write_text("0\n1\n")
    command("index", folder, "--output", folder / "index", "--workers", 0)
    url = publish("http", folder)
    assert read(fl.text_lines(f"{url}/a%20b%25%C3%A9.txt?s=1", index=f"{url}/index?s=2")) == [0, 1]
    assert len(scans) == 1


@remote
def test_counts_beside_remote_files_spare_their_download(
    tmp_path, publish, scheme, scans, monkeypatch
):
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", "0")
    tfds_folder(tmp_path, [3, 4])
    write_tfrecord(tmp_path / "a.tfrecord", range(5), tmp_path / "a.idx")
    tar_files(tmp_path / "shards", [2, 3])
    wids(tmp_path / "all.json", [("000.tar", 2), ("001.tar", 3)], base="shards")
    url = publish(scheme, tmp_path)
    for source, name, count in [
        (fl.tfrecord, "my-set-train.tfrecord-0000{0,1}-of-00002", 7),
        (fl.tfrecord, "a.tfrecord", 5),
        (fl.webdataset, "all.json", 5),
    ]:
        scans.clear()
        assert len(data := source(f"{url}/{name}")) == count
        assert not scans
        assert read(data) == [*range(count)]
        assert state_of(data) == state_of(source(tmp_path / name))


def test_side_files_are_not_guessed_at_for_each_file(tmp_path, proxied):
    for number in range(20):
        (folder := tmp_path / str(number)).mkdir()
        write_tfrecord(folder / "a-train.tfrecord-00000-of-00001", [number])
    url, proxy = proxied("http", tmp_path)
    assert len(fl.tfrecord(f"{url}/{{0..19}}/a-train.tfrecord-00000-of-00001")) == 20
    assert len({r.target for r in proxy.requests if not r.target.endswith("00001")}) == 3


@remote
@pytest.mark.parametrize("way", ["ranges", "window", "packed", "stream"])
def test_cut_bodies_and_503s_change_no_byte(tmp_path, proxied, scheme, way):
    (path,) = text_files(tmp_path, [400], width=1000, packed=way == "packed")
    url, proxy = proxied(scheme, path)
    faults = itertools.cycle([Cut(70_000), None, 503, None, None, Cut(100), None, None])
    proxy.rule = lambda request: next(faults) if request.method == "GET" else None
    if (way, scheme) == ("stream", "http"):
        faults = itertools.chain([None], faults)  # Its version is asked first.

    def batches(files):
        data = fl.text_lines(files, stream=way == "stream")
        return run(data.shuffle(window_files=1 if way == "window" else None).batch(200))

    assert batches(url) == batches(path)
    assert len(gets(proxy)) >= 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_remote_file_that_is_short_for_good_is_an_error(tmp_path, publish, stream):
    (path,) = tar_files(tmp_path, [20], width=1000)
    os.truncate(path, 20_000)
    with pytest.raises(fl.FeedlineError, match=r"000\.tar is cut short"):
        run(fl.webdataset(publish("http", path), stream=stream))


def test_a_download_that_is_killed_is_never_trusted(tmp_path, proxied, start, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "5MB")
    (path,) = text_files(tmp_path, [4000], width=1000, packed=True)
    url, proxy = proxied("http", path)
    proxy.rule = lambda request: Stall(1_500_000) if request.method == "GET" else None
    process = start("-c", f"import feedline; len(feedline.text_lines({url!r}))")
    wait_until(lambda: proxy.bytes >= 1_500_000 and cache_bytes() > 1_000_000)
    process.kill()
    process.wait()
    proxy.rule = lambda request: None
    assert run(fl.text_lines(url).batch(1000)) == run(fl.text_lines(path, stream=True).batch(1000))
    assert cache_bytes() <= 5_000_000
    assert not [*Path(os.environ["FEEDLINE_CACHE"], "partial").iterdir()]


def test_a_slow_reader_of_a_tiny_cache_gets_the_right_data(tmp_path, publish, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "200kB")
    paths = text_files(tmp_path, [50] * 8, width=1000, packed=True)
    url = publish("http", tmp_path)
    data = fl.text_lines([f"{url}/{path.name}" for path in paths])
    expected = run(fl.text_lines(paths, stream=fl.Streaming(open_files=1)).batch(25))
    done, peaks = threading.Event(), []

    def watch():
        while not done.wait(0.002):
            peaks.append(cache_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        with fl.Loader(data.batch(25), workers=1) as slow:
            for step, (batch, wanted) in enumerate(zip(slow, expected, strict=True)):
                assert batch == wanted
                if step % 6 == 0:  # Another job evicts all that this one has.
                    assert read(data.batch(50)) == [*range(400)]
    finally:
        done.set()
        watcher.join()
    # A walk is not one moment, so it may count a copy under both of its names.
    assert max(peaks) <= 200_000 + 54_000


def test_sixteen_cold_processes_scan_once(tmp_path, proxied, start):
    paths = tar_files(tmp_path, [20, 20], width=20_000)
    url, proxy = proxied("http", tmp_path)
    proxy.delay = 0.05
    # Forked after the import, so that they do start together.
    program = f"""
import os
from feedline import webdataset
from feedline.storage.remote import web
for _ in range(16):
    if not os.fork():
        os.write(1, b"%d " % len(webdataset({url + "/00{0,1}.tar"!r})))
        os._exit(0)
for _ in range(16):
    os.wait()
"""
    assert start("-W", "ignore", "-c", program).communicate()[0].split() == ["40"] * 16
    assert proxy.bytes < 1.2 * total_size(paths)


@anyplace
@pytest.mark.parametrize("stream", [False, True])
def test_public_text_through_byte_windows(shared_data, publish, scheme, stream):
    folder = shared_data / "text"
    url = publish(scheme, folder)
    for name, size in [("lorem.txt", 14_299), ("lorem.txt.gz", 14_299), ("sample_text.txt", 4394)]:
        text = (folder / name.removesuffix(".gz")).read_bytes()
        (whole,) = run(fl.byte_windows(f"{url}/{name}", size, stride=size, stream=stream))
        assert whole["tokens"].tobytes() == text
        here, there = (
            run(fl.byte_windows(f"{place}/{name}", 200, stream=stream).batch(32))
            for place in (folder, url)
        )
        assert frozen(there) == frozen(here)
        found = [row.tobytes() for batch in there for row in batch["tokens"]]
        assert len(found) == size // 200 and all(window in text for window in found)


@pytest.mark.parametrize(("scheme", "count"), [("disk", 250), ("s3", 30)])
def test_public_photographs_through_image_folder(
    photographs, publish, scheme, count, new_host, tmp_path
):
    root, photographs = tmp_path, photographs[:count]
    for path in photographs:
        (root / path.parent.name).symlink_to(path.parent)
    url = publish(scheme, root)
    expected = [{"image": path.read_bytes(), "label": n} for n, path in enumerate(photographs)]
    data = fl.image_folder(f"{url}/")
    assert data.classes == [path.parent.name for path in photographs]
    with fl.Loader(data.batch(count), workers=0) as loader:
        len(loader)
        new_host()
        (batch,) = loader
    assert batch["image"] == [sample["image"] for sample in expected]
    assert batch["label"].tolist() == [*range(count)]
    streamed = run(fl.image_folder(url, stream=True).shuffle())
    assert sorted(streamed, key=lambda sample: sample["label"]) == expected
    assert state_of(data) == state_of(fl.image_folder(root))


def test_a_tree_of_odd_names_has_one_order_on_disk_and_in_a_bucket(tmp_path, publish, command):
    names = ["a/z.jpg", "a/s/t/0.png", "a/s-2/1.JPG", "a/s/2.jpg", "a b/é+#%.jpg", "a-/1.jpg"]
    for name in [*names, "B/1.jpg", "a/._z.jpg", ".git/1.jpg", "a/notes.txt", "stray.jpg"]:
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode() * 9)
    url = publish("s3", tmp_path)
    here, there = fl.image_folder(tmp_path), fl.image_folder(url)
    assert there.classes == here.classes == ["B", "a", "a b", "a-"]
    assert run(there) == run(here)
    assert state_of(there) == state_of(here)
    assert f'fl.image_folder("{url}")' in command("inspect", url)


@remote
def test_inspect_reads_a_url(tmp_path, publish, command, scheme):
    said = command("inspect", publish(scheme, tar_files(tmp_path, [3])[0]))
    assert "Samples 3" in " ".join(said.split())
