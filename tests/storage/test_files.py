"""What holds on every scheme."""

import io
import os
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline.storage import files, parallel
from feedline.storage.files import MissingError, open_file, read_files, read_ranges, shown, stat
from support import python, write_tar

DATA = np.random.default_rng(0).bytes(3_000_000)


@pytest.fixture(params=["disk", "file", "http", "fsspec", "s3"])
def place(request, publish, tmp_path):
    """`place(name, data)` puts a file there, or replaces it, and gives its name there."""
    placed = {}

    def put(name, data):
        path = tmp_path / name
        path.write_bytes(data)
        if name in placed:
            os.utime(path, (1, 1))  # nginx dates its tags to the second.
            if request.param == "s3":
                request.getfixturevalue("s3").put(placed[name], data)
        elif request.param in ("file", "fsspec"):
            placed[name] = path.as_uri() if request.param == "file" else f"local://{path}"
        else:
            placed[name] = publish(request.param, path)
        return placed[name]

    return put


def test_ranges_come_back_in_the_order_asked(place):
    contents = {place("a", DATA): DATA, place("b", DATA[::-1][:70_000]): DATA[::-1][:70_000]}
    contents[place("empty", b"")] = b""
    known = [stat(name) for name in contents]
    assert [file.size for file in known] == [len(data) for data in contents.values()]
    fractions = st.floats(0, 1)

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.sampled_from(known), fractions, fractions), max_size=12))
    def check(wanted):
        ranges = [(f, int(f.size * a), int(f.size * (1 - a) * b**8)) for f, a, b in wanted * 2]
        assert read_ranges(ranges) == [contents[f.path][at : at + n] for f, at, n in ranges]

    check()
    assert read_files([*contents, *contents]) == [*contents.values()] * 2
    with pytest.raises(fl.FeedlineError, match=r"has 70,000 bytes.*cut short"):
        read_ranges([(known[1], 69_999, 2)])


@pytest.mark.parametrize("name", ["a b+c&d=é.bin", "100%25 #1?.bin", "[x]{y}'~;.bin"])
def test_odd_names(place, name):
    there = place(name, b"odd")
    assert read_files([there]) == read_ranges([(stat(there), 0, 3)]) == [b"odd"]


def test_an_open_file_behaves_as_one_in_memory(place):
    random, expected = np.random.default_rng(1), io.BytesIO(DATA)
    with open_file(place("a", DATA)) as file:
        assert file.seekable() and file.name.endswith("/a")
        for _ in range(40):
            whence = int(random.integers(3))
            offset = [random.integers(len(DATA) + 9), random.integers(99_999), -999][whence]
            size = int(random.choice([0, 1, 5000, 700_000]))
            assert file.seek(offset, whence) == expected.seek(offset, whence)
            assert file.read(size) == expected.read(size)
        file.seek(7)
        assert file.read() == DATA[7:]
    with open_file(place("empty", b"")) as file:
        assert (file.read(1), file.seek(0, os.SEEK_END)) == (b"", 0)


def test_users_readers_take_an_open_file(place, tmp_path):
    def saved(write):
        write(buffer := io.BytesIO())
        return buffer.getvalue()

    pixels = np.frombuffer(DATA, np.uint8, 300 * 300).reshape(300, 300)
    shard = write_tar(tmp_path / "made", {"a": DATA, "b": b"second"}).read_bytes()
    with open_file(place("a.tar", shard)) as file, tarfile.open(fileobj=file) as archive:
        assert archive.extractfile("b").read() == b"second"
    with open_file(place("a.npz", saved(lambda to: np.savez(to, x=pixels)))) as file:
        assert zipfile.is_zipfile(file)
        file.seek(0)
        assert np.array_equal(np.load(file)["x"], pixels)
    with open_file(place("a.npy", saved(lambda to: np.save(to, pixels)))) as file:
        assert np.array_equal(np.load(file), pixels)
    with open_file(place("a.tif", saved(lambda to: Image.fromarray(pixels).save(to, "tiff")))) as f:
        assert np.array_equal(Image.open(f), pixels)
    with io.TextIOWrapper(open_file(place("a.txt", "é\r\nb".encode())), "utf-8") as text:
        assert list(text) == ["é\n", "b"]


@pytest.mark.parametrize("other", [DATA[::-1], DATA[:1000]], ids=["same size", "shorter"])
def test_a_changed_file_is_refused(place, other):
    before = stat(name := place("a", DATA))
    with open_file(name) as file:
        assert file.read(10) == DATA[:10]
        place("a", other)
        with pytest.raises(fl.FeedlineError, match="changed"):
            file.seek(2_900_000)
            file.read()
    for _ in range(2):  # On a new connection, and on one that was kept.
        with pytest.raises(fl.FeedlineError, match="changed"):
            read_ranges([(before, 500, 10), (before, 2_000_000, 10)])
    assert read_ranges([(stat(name), 0, 10)]) == [other[:10]]


def test_an_absent_file_is_missing(place):
    present = stat(place("a", b"a"))
    absent = present._replace(path=present.path + "bsent")
    for attempt in (stat, open_file, lambda name: read_files([present.path, name])):
        with pytest.raises(MissingError, match="absent does not exist"):
            attempt(absent.path)
    with pytest.raises(MissingError):
        read_ranges([(absent, 0, 1)])


@pytest.mark.parametrize("scheme", ["disk", "fsspec", "s3"])
@pytest.mark.parametrize("size", [0, 17_000_000])
def test_a_written_file_reads_back(scheme, size, publish, tmp_path):
    folder = f"local://{tmp_path}" if scheme == "fsspec" else publish(scheme, tmp_path)
    data = (DATA * 6)[:size]
    for contents in (b"old", data):
        files.write_file(f"{folder}/index", io.BytesIO(contents))
    assert read_files([f"{folder}/index"]) == [data]


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "index").write_text("old")
    with open_file("pipe:echo new; exit 1") as source, pytest.raises(fl.FeedlineError):
        files.write_file(f"{tmp_path}/index", source)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("index", "old")]


@pytest.mark.parametrize(("scheme", "outcome"), [("http", "True"), ("s3", "'spawn'.")])
def test_a_forked_child_reads_for_itself_or_is_refused(scheme, outcome, publish, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    program = """if True:
        import os, signal, sys
        from feedline.storage.files import *
        file = stat(sys.argv[1])
        ranges = [(file, at, 9) for at in range(0, 3_000_000, 300_000)]
        expected, opened = read_ranges(ranges), open_file(file.path)
        is_right = lambda: all(read_ranges(ranges) == expected for _ in range(5))
        if os.fork() == 0:
            signal.alarm(60)
            for attempt in (opened.read, opened.close, is_right):
                try:
                    print(attempt(), flush=True)
                except Exception as error:
                    print(error, flush=True)
            os._exit(0)
        assert is_right() and os.wait()[1] == 0 and len(opened.read()) == file.size
    """
    process = python("-c", program, publish(scheme, tmp_path / "a"))
    said = process.communicate()[0]
    assert process.returncode == 0, said
    assert "opened before a fork" in said and said.endswith(f"{outcome}\n")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: open_file("-"), "standard input"),
        (lambda: fl.webdataset("-"), "standard input"),
        (lambda: stat(os.path.dirname(__file__)), "Is a directory"),
        (lambda: open_file(os.path.dirname(__file__)), "Is a directory"),
        (lambda: read_files(["a\0b"]), "null byte"),
        (lambda: stat("pipe:true"), "stream=True"),
        (lambda: read_ranges([(stat(os.devnull), 0, 0)]), "stream=True"),
        (lambda: read_files(["pipe:true"]), "only if the program itself"),
        (lambda: stat("s4://bucket/a"), "s4.*Check the scheme"),
        (lambda: stat("zip://a::local://b"), "chain of URLs"),
        (lambda: stat("http:///a"), "no valid host"),
        (lambda: files.write_file("http://127.0.0.1/a", io.BytesIO()), "a disk or a bucket"),
    ],
)
def test_mistakes_are_refused_with_the_fix(attempt, message):
    with pytest.raises(fl.FeedlineError, match=message):
        attempt()


def test_clients_are_loaded_only_when_needed():
    program = """if True:
        import sys, feedline
        from feedline.storage import files
        print(sorted({"obstore", "fsspec", "isal", "ssl"} & set(sys.modules)))
        sys.modules["fsspec"] = None
        files.stat("memory://a")
    """
    said = python("-c", program).communicate()[0]
    assert said.startswith("[]") and "pip install 'feedline[fsspec]'" in said


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/data/what?.tar", "/data/what?.tar"),
        ("https://me:SECRET@host:8/a@b.tar?sig=SECRET#SECRET", "https://host:8/a@b.tar"),
        ("https://SECRET@host/a?next=me@SECRET", "https://host/a"),
        ("https://host?next=me@SECRET", "https://host"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("https://me:SE/CR?ET@host/a", "https://host/a"),
        ("sftp://me:SEC@RET@host/a", "sftp://host/a"),
        ("az://container/a?sv=1&sig=SECRET", "az://container/a?..."),
        ("pipe:curl 'https://me:SECRET@host/a?s=SECRET'|cat", "pipe:curl 'https://host/a'|cat"),
        ("pipe:curl host/a?s=SECRET -u me:SECRET", "pipe:curl host/a -u ..."),
        ("pipe:curl -H 'Authorization: Bearer SECRET' a", "pipe:curl -H 'Authorization: ...' a"),
        ("pipe:curl -H 'Authorization:Bearer SECRET' a", "pipe:curl -H 'Authorization:...' a"),
        (
            "pipe:HF_TOKEN='SECRET' get --password SECRET a",
            "pipe:HF_TOKEN=... get --password ... a",
        ),
        ("pipe:curl -sSLu me:SECRET -b 'id=SECRET' a", "pipe:curl -sSLu ... -b ... a"),
        ("pipe:sort -u a.txt", "pipe:sort -u a.txt"),
        ("https://me:SE/CR@ET@host/a", "https://host/a"),
        ("pipe:curl me:SECRET@host/a --proxy-user me:SECRET", "pipe:curl host/a --proxy-user ..."),
        ("pipe:curl -H 'Cookie: a=b; c=SECRET' a", "pipe:curl -H 'Cookie: ...' a"),
        ("/cwd/host/a?sig=SECRET", "/cwd/host/a?..."),
        ("/cwd/ https://me:SECRET@host/a", "/cwd/ https://host/a"),
        ("/data/?/year=2020/a@b", "/data/?/year=2020/a@b"),
    ],
)
def test_names_are_shown_without_secrets(name, expected):
    assert shown(name) == shown(expected) == expected


def test_a_range_through_fsspec_fetches_no_more_than_itself():
    import fsspec

    fetched = []

    class Distant(fsspec.AbstractFileSystem):
        protocol = "distant"

        def info(self, path):
            return {"name": path, "type": "file", "size": len(DATA)}

        def cat_file(self, path, start, end):
            fetched.append(end - start)
            return DATA[start:end]

        def _open(self, path, mode, block_size, autocommit, cache_options):  # As SMB's: no others.
            return super()._open(path, mode)

    fsspec.register_implementation("distant", Distant, clobber=True)
    assert read_ranges([(stat("distant://a"), 7, 99)]) == [DATA[7:106]] and fetched == [99]
    with open_file("distant://a") as file:  # After a jump, a stream asks for growing ranges.
        file.seek(len(DATA))
        file.seek(7)
        assert b"".join(iter(lambda: file.read(999), b"")) == DATA[7:]
    assert fetched[1] == 128 * 1024 and sum(fetched[1:]) == len(DATA) - 7


def test_in_parallel_is_ordered_bounded_and_may_nest():
    width = min(parallel.MAX_THREADS, parallel.AT_ONCE)
    together, most = threading.Barrier(width), []

    def inner(number):
        most.append(sum(thread.name == "feedline-storage" for thread in threading.enumerate()))
        return number

    def outer(number):
        together.wait(30)
        return sum(files.in_parallel(inner, [number] * 9))

    assert files.in_parallel(outer, range(width)) == [9 * number for number in range(width)]
    assert max(most) <= 3 * parallel.MAX_THREADS
    with pytest.raises(ValueError, match="'first'"):
        files.in_parallel(int, ["1"] * 99 + ["first", "second"])
