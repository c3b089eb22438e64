"""`fl.records`: a format of the user's own gets all that the built-in ones have."""

import contextlib
import gzip
import io
import json
import random
import struct

import pytest

import feedline as fl
from support import frozen, ids, run


def scan(file):
    while header := file.read(4):
        (size,) = struct.unpack("<I", header)
        yield file.tell(), size
        file.seek(size, 1)


def parse(data):
    return {"id": int(data)}


def framed(records):
    return b"".join(struct.pack("<I", len(record)) + record for record in records)


def write(folder, files=3, each=10, width=1, pack=bytes):
    for n in range(files):
        records = [b"%*d" % (width, i) for i in range(n * each, (n + 1) * each)]
        (folder / f"{n}.rec").write_bytes(pack(framed(records)))
    return str(folder / "*.rec")


def test_it_runs_shuffled_on_a_service_and_resumes(tmp_path, service):
    def noisy(data):
        return {"id": int(data), "noise": random.random()}

    data = fl.records(write(tmp_path), scan, noisy).shuffle().batch(5)
    with fl.Loader(data, service=service) as loader:
        batches = iter(loader)
        first, state = [next(batches), next(batches)], loader.state_dict()
    with fl.Loader(data, service=service) as loader:
        loader.load_state_dict(state)
        whole = first + list(loader)
    order = [n for batch in ids(whole) for n in batch]
    assert order != sorted(order) == list(range(30))
    assert frozen(whole) == frozen(run(data))


@pytest.mark.parametrize("stream", [False, fl.Streaming(open_files=1, block_size=4)])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("scheme", ["disk", "http", "s3"])
def test_any_file_gives_the_same_samples(tmp_path, publish, scheme, pack, stream):
    write(tmp_path, files=2, each=5, width=30_000, pack=pack)
    files = f"{publish(scheme, tmp_path)}/{{0..1}}.rec"
    data = fl.records(files, scan, lambda data: {"id": int(data.strip())}, stream=stream)
    assert ids(run(data)) == list(range(10))


@pytest.mark.parametrize("name", ["{}", "{}.gz", "pipe:cat {}"])
def test_a_scan_may_start_at_a_footer_and_close_its_file(tmp_path, monkeypatch, name):
    def from_footer(file):
        with file:
            file.seek(-32, io.SEEK_END)
            return json.loads(file.read())

    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    contents = b"abcdef" + bytes(200_000) + b"[[3, 3], [0, 4], [6, 0]]".ljust(32)
    (tmp_path / "a").write_bytes(contents)
    (tmp_path / "a.gz").write_bytes(gzip.compress(contents))
    samples = run(fl.records(name.format(tmp_path / "a"), from_footer))
    assert samples == [{"record": b"def"}, {"record": b"abcd"}, {"record": b""}]


def test_a_scan_that_catches_every_error_cannot_hide_a_fault(tmp_path):
    def careless(file):
        with contextlib.suppress(Exception):
            yield from scan(file)

    write(tmp_path, files=1)
    with pytest.raises(fl.FeedlineError, match="status 3"):
        run(fl.records(f"pipe:cat {tmp_path}/0.rec; head -c 70000 /dev/zero; exit 3", careless))


@pytest.mark.parametrize("stream", [False, True])
def test_a_named_cache_notices_another_file_that_the_scan_reads(tmp_path, new_host, stream):
    def from_side_file(file):
        yield int(side.read_text()), 1

    (tmp_path / "a").write_bytes(b"123")
    side = tmp_path / "start"
    data = fl.records(tmp_path / "a", from_side_file, parse, stream=stream).cache(name="own")
    for start, wanted in ("0", [1]), ("02", [3]):
        side.write_text(start)
        assert ids(run(data)) == wanted


def test_a_length_that_looks_like_gzip_is_not_unpacked(tmp_path):
    (tmp_path / "a").write_bytes(framed([b"x" * 0x088B1F]))
    assert run(fl.records(tmp_path / "a", scan, len)) == [0x088B1F]


def test_the_index_is_kept_until_the_scan_or_what_it_reads_changes(tmp_path, new_host):
    (path := tmp_path / "a").write_bytes(b"123456")
    (side := tmp_path / "start").write_text("0")
    log = tmp_path / "log"

    def every(width):
        def fixed(file):
            with open(log, "a") as notes:
                notes.write("x")
            return [(at, width) for at in range(int(side.read_text()), 6, width)]

        return fixed

    def read(scan):
        new_host(keep_cache=True)
        return ids(run(fl.records(path, scan, parse))), len(log.read_text())

    assert read(every(2)) == read(every(2)) == ([12, 34, 56], 1)
    assert read(every(3)) == ([123, 456], 2)
    assert read(lambda file: [(0, 1)])[0] == [1]
    assert read(lambda file: [(1, 1)])[0] == [2]
    side.write_text("02")
    assert read(every(2)) == read(every(2)) == ([34, 56], 3)


def test_a_service_notices_a_new_value_in_the_scans_module(tmp_path, service, monkeypatch):
    (tmp_path / "a").write_bytes(b"123456")
    data = fl.records(tmp_path / "a", of_width, parse)
    assert ids(run(data, service=service)) == [12]
    monkeypatch.setitem(globals(), "WIDTH", 3)
    assert ids(run(data, service=service)) == [123]


WIDTH = 2


def of_width(file):
    return [(0, WIDTH)]


def test_a_state_notices_one_other_byte(tmp_path):
    (path := tmp_path / "a").write_bytes(framed([bytes(100_000)] * 3))
    data = fl.records(path, scan, len)
    with fl.Loader(data, workers=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    path.write_bytes(framed([bytes(100_000), bytes(70_000) + b"x" + bytes(29_999), bytes(100_000)]))
    with fl.Loader(data, workers=0) as loader, pytest.raises(fl.FeedlineError, match="state"):
        loader.load_state_dict(state)
        next(iter(loader))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda file: [(0, 1), (-1, 1)], r"record 1 of .*a\.rec, the scan <lambda> gave \(-1, 1\)"),
        (lambda file: [(0, 1.0)], "two whole numbers"),
        (lambda file: [0, 3], "gave 0"),
        (lambda file: [(0, 2**70)], "two whole numbers"),
        (lambda file: [(4, 3)], r"a\.rec has 6 bytes, .* record 0 at bytes 4 to 7"),
        (lambda file: [(7, 0)], "has 6 bytes"),
        (lambda file: [(2**62, 2**40)], "has 6 bytes"),
        (lambda file: None, "returned NoneType"),
        (lambda file: ((0, 1 // n) for n in (1, 0)), r"a\.rec, after 1 records, .*ZeroDivision"),
    ],
)
def test_a_bad_scan_is_refused(tmp_path, bad, message, stream):
    (tmp_path / "a.rec").write_bytes(b"123456")
    with pytest.raises(fl.FeedlineError, match=message):
        run(fl.records(tmp_path / "a.rec", bad, parse, stream=stream), on_error="replace")


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_parse_is_a_bad_sample(tmp_path, stream):
    (tmp_path / "a.rec").write_bytes(framed([b"0", b"x", b"2"]))
    data = fl.records(tmp_path / "a.rec", scan, parse, stream=stream)
    with pytest.raises(fl.FeedlineError, match=r"record 1 of .*a\.rec: .*parse.*ValueError"):
        run(data)
    assert set(ids(run(data, on_error="replace"))) == {0, 2}


def test_a_scan_that_draws_gives_every_host_the_same_or_is_refused(tmp_path, monkeypatch):
    def drawing(file):
        return random.sample(list(scan(file)), 10)

    files, found = write(tmp_path, files=1, each=30), []
    for host in ("a", "b"):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / host))
        found.append(ids(run(fl.records(files, drawing, parse))))
    assert found[0] == found[1]
    with pytest.raises(fl.FeedlineError, match="gives other records each time"):
        run(fl.records(files, drawing, stream=True), rank=0, world_size=2, uneven=True)
