import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import feedline as fl
from feedline.storage import disk
from feedline.storage.ranges import Ranges
from support import python

SCATTERED = Ranges.of([[(0, 10), (900_000, 10)]])


def mapped_paths():
    return Path("/proc/self/maps").read_text()


def test_every_way_of_reading_gives_the_bytes(tmp_path):
    rng, mappings = random.Random(0), disk.Mappings()
    contents = [rng.randbytes(size) for size in (0, 1, 5000, 300_000)]
    for number, data in enumerate(contents):
        (tmp_path / str(number)).write_bytes(data)
    files = [disk.stat(str(tmp_path / str(number))) for number in range(len(contents))]
    for _ in range(300):
        longest, order = rng.choice([3, 300, 100_000]), rng.choice([list, sorted])
        by_file = [
            order(
                (start, rng.randint(0, min(longest, len(data) - start)))
                for start in rng.choices(range(len(data) + 1), k=rng.choice([0, 1, 5, 200]))
            )
            for data in contents
        ]
        both = zip(contents, by_file, strict=True)
        expected = [data[at : at + size] for data, pairs in both for at, size in pairs]
        ranges, maybe = Ranges.of(by_file), rng.choice([None, mappings])
        assert disk.read_ranges(files, ranges, mappings=maybe) == expected
        assert disk.read_ranges(files, ranges, joined=True, mappings=maybe) == b"".join(expected)
    assert files[-1].path in mapped_paths()
    del mappings, maybe
    assert files[-1].path not in mapped_paths()


@pytest.mark.parametrize(("in_a_row", "is_copied"), [(1, True), (256, False)])
def test_a_ranks_slices_are_not_read_a_page_at_a_time(tmp_path, in_a_row, is_copied):
    (path := tmp_path / "a").write_bytes(bytes(1_000_000))
    pairs = [(start + 100 * n, 100) for start in (0, 400_000, 800_000) for n in range(in_a_row)]
    mappings = disk.Mappings()
    disk.read_ranges([disk.stat(str(path))], Ranges.of([pairs]), mappings=mappings)
    resident = sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert bool(resident) == is_copied


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 100), "is not what it was"),  # The copy raises SIGBUS.
        (lambda path: os.truncate(path, 900_005), "is not what it was"),  # It finds zeros.
        (lambda path: os.utime(path, (2, 2)), "is not what it was"),
        (lambda path: path.with_name("other").replace(path), "is not what it was"),
        (os.unlink, "does not exist"),
    ],
)
def test_a_mapped_file_that_changes_is_refused(tmp_path, change, message):
    for name in ("other", "a"):
        (path := tmp_path / name).write_bytes(b"x" * 1_000_000)
    file, mappings = disk.stat(str(path)), disk.Mappings()
    assert disk.read_ranges([file], SCATTERED, mappings=mappings) == [b"x" * 10] * 2
    assert str(path) in mapped_paths()
    change(path)
    for _ in range(2):
        with pytest.raises(fl.FeedlineError, match=f"/a {message}"):
            disk.read_ranges([file], SCATTERED, mappings=mappings)


def test_a_thread_that_blocks_bus_errors_survives_a_file_that_shrinks(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1_000_000))
    (script := tmp_path / "script.py").write_text(
        """
import os, signal, sys
from feedline.storage import disk
from feedline.storage.ranges import Ranges

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])
file, mappings = disk.stat(sys.argv[1]), disk.Mappings()
for _ in range(2):
    disk.read_ranges([file], Ranges.of([[(900_000, 9)]]), mappings=mappings)
    os.truncate(file.path, 0)
"""
    )
    assert "is not what it was" in python(script, tmp_path / "a").communicate()[0]


def test_another_bus_error_reaches_its_own_handler(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1_000_000))
    (script := tmp_path / "script.py").write_text(
        """
import faulthandler, mmap, os, resource, sys, threading
from feedline.storage import disk
from feedline.storage.ranges import Ranges

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
file, mappings, has_read = disk.stat(sys.argv[1]), disk.Mappings(), threading.Event()

def read():
    while disk.read_ranges([file], Ranges.of([[(0, 9), (9999, 9)] * 999]), mappings=mappings):
        has_read.set()

threading.Thread(target=read, daemon=True).start()
has_read.wait()
os.ftruncate(descriptor := os.memfd_create("a"), 4096)
memory = mmap.mmap(descriptor, 4096)
os.ftruncate(descriptor, 0)
memory[0]
"""
    )
    assert "Fatal Python error: Bus error" in python(script, tmp_path / "a").communicate()[0]


@pytest.mark.parametrize("year", [1950, 2400])
def test_a_file_may_have_any_date(tmp_path, year):
    (path := tmp_path / "a").write_bytes(b"abc")
    os.utime(path, ns=(0, (year - 1970) * 365 * 86_400 * 10**9 + 7))
    assert disk.read_ranges([disk.stat(str(path))], Ranges.of([[(1, 2)]])) == [b"bc"]
    whole = b"abc", disk.stat(str(path)), disk.status_of(path.stat())
    assert disk.read_versions([str(path)], 3) == [whole]


@pytest.mark.parametrize("size", [0, 1, 2, 2_500_000])
def test_a_pipe_is_read_whole_up_to_the_limit(tmp_path, size):
    os.mkfifo(path := tmp_path / "pipe")
    data = random.Random(0).randbytes(size)
    with ThreadPoolExecutor(1) as writer:
        writer.submit(path.write_bytes, data)
        assert disk.read_file(str(path), size) == data
    with pytest.raises(fl.FeedlineError, match="read whole, but has more than the limit"):
        disk.read_file("/dev/zero", size)


def test_the_file_that_cannot_be_read_whole_is_named(tmp_path):
    (small := tmp_path / "small").write_bytes(b"abc")
    (tmp_path / "large").write_bytes(b"abcd")
    (tmp_path / "folder").mkdir()
    before = psutil.Process().num_fds()
    for name, limit, cause in [
        ("large", 3, " is read whole, but has 4 bytes"),
        ("absent", 3, " does not exist"),
        ("folder", 2**70, ": Is a directory"),
    ]:
        with pytest.raises(fl.FeedlineError, match=name + cause):
            disk.read_versions([str(small), str(tmp_path / name), str(small)], limit)
    assert psutil.Process().num_fds() <= before


def test_a_file_that_grows_while_it_is_read_whole_is_refused(tmp_path):
    (path := tmp_path / "a").write_bytes(bytes(4_000_000))
    done = threading.Event()

    def grow():
        with open(path, "ab", buffering=0) as file:
            while not done.is_set():
                file.write(b"x")

    with ThreadPoolExecutor(1) as writer:
        writer.submit(grow)
        try:
            with pytest.raises(fl.FeedlineError, match="it has changed"):
                for _ in range(5000):
                    disk.read_file(str(path), 2**30)
        finally:
            done.set()
