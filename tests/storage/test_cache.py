import contextlib
import errno
import io
import os
import shutil
import signal
import tracemalloc

import numpy as np
import pytest

import feedline as fl
from feedline.core import settings
from feedline.storage.cache import cache, copies, locks, space, tables
from feedline.storage.files import in_parallel, open_file
from servers import Stall
from support import frozen, wait_until

pytestmark = pytest.mark.usefixtures("folder")

KB = 1024
TABLE = {"a": np.arange(5), "b": np.arange(3, dtype="u1"), "none": np.zeros(0, "<f4")}
COPIER = """if True:
    import sys
    from feedline.storage import files
    from feedline.storage.cache import copies
    with copies.local_copy("key", lambda: files.open_file(sys.argv[1])) as copy:
        print(len(copy.read()))
"""


def copied(key, data=None, size=None):
    opener = None if data is None else lambda: io.BytesIO(data)
    with copies.local_copy(key, opener, size) as copy:
        return copy and copy.read()


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*/**/*") if path.is_file())


def refuse():
    pytest.fail("this work was done before")


@pytest.mark.parametrize(
    ("text", "size"),
    [("20GB", 20e9), ("512MiB", 512 << 20), (" 1.5 kb ", 1500), ("2T", 2e12), ("0", 0), ("", 20e9)],
)
def test_sizes_are_read_and_printed(text, size, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", text)
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", settings.size_text(size))
    assert settings.cache_limit() == size == pytest.approx(settings.scan_limit(), rel=0.005)


@pytest.mark.parametrize("text", ["-1", "lots", "1,5GB", "5 iB", "nan"])
def test_a_bad_setting_is_named(text, monkeypatch):
    for name, use in (("CACHE_SIZE", lambda: copied("a")), ("IO_TIMEOUT", settings.io_timeout)):
        monkeypatch.setenv(f"FEEDLINE_{name}", text)
        with pytest.raises(fl.FeedlineError, match=f"FEEDLINE_{name}='{text}'"):
            use()


def test_a_copy_is_made_once():
    assert copied("a") is None
    assert copied("a", b"first") == copied("a", b"second") == copied("a") == b"first"
    assert copied("empty", b"") == copied("empty") == b""
    assert cache.usage().kinds["copies"] == (8192, 2)


def test_a_size_of_zero_writes_nothing(folder, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    with copies.local_copy("a", refuse) as copy:
        assert copy is None
    assert tables.load_or_build("a", lambda: TABLE) is tables.store("a", TABLE) is TABLE
    cache.sweep()
    cache.clear()
    assert not folder.exists() and not caplog.text and cache.usage().total == 0


def test_the_least_used_copy_goes_first_and_indexes_last(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "400KiB")
    tables.store("index", TABLE)
    for key in "abc":
        copied(key, bytes(100 * KB))
    with copies.local_copy("b", None) as slow_reader:
        assert copied("a") and copied("c") and copied("d", bytes(100 * KB))
        assert [copied(key) is None for key in "abcd"] == [False, True, False, False]
        assert slow_reader.read() == bytes(100 * KB)
    for number in range(20):
        assert copied(str(number), bytes(390 * KB))
        assert disk_bytes(folder) <= 400 * KB
    assert tables.load("index") is not None


def test_a_copy_that_does_not_fit_is_tried_once(folder, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "2MB")
    tables.store("index", TABLE)
    assert copied("large", bytes(3_000_000)) is None
    monkeypatch.setattr(copies, "_refused", {})  # As in another process.
    with (
        copies.local_copy("large", refuse) as first,
        copies.local_copy("b", refuse, 10**9) as second,
    ):
        assert first is second is None
    assert disk_bytes(folder) < 4096 and tables.load("index") is not None
    assert caplog.text.count("Raise FEEDLINE_CACHE_SIZE") == 1
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "4MB")
    assert copied("large", bytes(3_000_000))


@pytest.mark.parametrize("size", [None, 60 * KB])
def test_a_copy_that_others_crowd_out_is_made_once_they_are_done(size, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "100KiB")
    with contextlib.closing(cache.Draft(space.Space.current(), "copies", "other")) as other:
        assert other.write(bytes(60 * KB))
        assert copied("a", bytes(60 * KB), size) is None
    assert copied("a", bytes(60 * KB), size) == bytes(60 * KB)
    assert not caplog.messages


def test_a_source_that_fails_leaves_nothing(folder):
    opener = lambda: open_file("pipe:head -c 3000000 /dev/zero; false")  # noqa: E731
    with pytest.raises(fl.FeedlineError, match="status 1"), copies.local_copy("a", opener):
        pass
    assert copied("a") is None and disk_bytes(folder) == 0


def test_a_download_that_is_killed_is_counted_never_trusted_and_swept(
    folder, proxied, start, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "4MB")
    (tmp_path / "a").write_bytes(data := os.urandom(3_000_000))
    url, proxy = proxied("http", tmp_path / "a")
    for number in range(2):
        proxy.reset()
        proxy.inject(Stall(2_500_000))
        process = start("-c", COPIER, url)
        wait_until(lambda: proxy.bytes == 2_500_000 and cache.usage().total == 2 << 20)
        cache.sweep()
        cache.clear()
        assert copied(f"other {number}", data) is None  # Its room is taken, while it lives.
        process.kill()
        process.wait()
        assert copied("key") is None and disk_bytes(folder) == 2 << 20
    assert start("-c", COPIER, url).communicate()[0] == "3000000\n"
    assert copied("key") == data and len(data) < disk_bytes(folder) < 1.01 * len(data)


def test_threads_in_a_tiny_cache_get_the_right_bytes(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "300KiB")

    def use(number):
        data = bytes([number % 17]) * (number % 17 * 4 * KB)
        assert copied(str(number % 17), data, len(data)) in (data, None)
        with space.Space.current().ledger():
            assert cache.usage().total <= 300 * KB

    in_parallel(lambda first: [use(first + n) for n in range(40)], range(6))


def test_sixteen_cold_processes_build_and_download_once(proxied, start, tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(200)) * 5000)
    url, proxy = proxied("http", tmp_path / "a")
    proxy.delay = 0.3
    program = """if True:
        import os, sys, numpy as np
        from feedline.storage import files
        from feedline.storage.cache import copies, tables
        def build():
            with copies.local_copy("key", lambda: files.open_file(sys.argv[1])) as copy:
                os.write(1, b"built ")
                return {"a": np.frombuffer(copy.read(), "u1")}
        for _ in range(4):
            os.fork()
        os.write(1, b"%d " % tables.load_or_build("key", build)["a"].sum())
    """
    assert start("-c", program, url).communicate()[0].split() == ["built", *["99500000"] * 16]
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, "slow", None])
def test_a_builder_is_waited_for_only_while_it_works(fate, start, monkeypatch):
    monkeypatch.setattr(locks, "FROZEN_SECONDS", 0.5 if fate == signal.SIGSTOP else 2)
    program = """if True:
        import time, numpy as np
        from feedline.storage.cache import locks, tables
        locks.BEAT_SECONDS = 0.05
        build = lambda: (print(flush=True), time.sleep(2.5), {"theirs": np.zeros(1)})[2]
        tables.load_or_build("key", build)
    """
    builder = start("-c", program)
    builder.stdout.readline()
    if fate == "slow":
        monkeypatch.setattr(locks, "HUNG_SECONDS", 0.1)
    elif fate:
        builder.send_signal(fate)
    assert ("theirs" in tables.load_or_build("key", lambda: TABLE)) == (fate is None)


def test_a_frozen_holder_of_the_ledger_costs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(space, "LEDGER_SECONDS", 0.05)
    tables.store("first", TABLE)
    with space.Space.current().ledger():
        assert tables.store("a", TABLE) is TABLE and copied("a", b"a") is None
    assert len(caplog.records) == 1 and tables.store("a", TABLE) is not TABLE


@pytest.mark.parametrize("limit", ["1GB", "1MB"])
def test_a_store_does_not_count_the_other_entries(limit, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", limit)
    counted, entries = [], space.Space.entries

    def counting(self, kind):
        counted.extend(found := entries(self, kind))
        return found

    monkeypatch.setattr(space.Space, "entries", counting)
    for number in range(600):
        tables.store(str(number), TABLE)
    assert len(counted) < 12 * 600 and cache.usage().total <= settings.cache_limit()
    assert tables.load("599") is not None and (tables.load("0") is None) == (limit == "1MB")


@pytest.mark.parametrize("trouble", ["a file", "read-only", "full"])
def test_an_unusable_cache_costs_one_warning(trouble, folder, monkeypatch, caplog):
    def fail(*arguments):
        code = errno.ENOSPC if trouble == "full" else errno.EROFS
        raise OSError(code, os.strerror(code))

    if trouble == "a file":
        folder.touch()
    else:  # Permissions would not stop root.
        tables.store("old", TABLE)
        monkeypatch.setattr(os, "pwrite" if trouble == "full" else "open", fail)
        assert tables.load("old") is not None
    for key in "ab":
        assert copied(key, b"a") is None and tables.load_or_build(key, lambda: TABLE) is TABLE
    assert len(caplog.records) == 1 and "Set FEEDLINE_CACHE" in caplog.text
    assert not list(folder.glob("partial/*"))
    advice = cache.how_to_make_room(space.Space.current())  # As every other warning gives it.
    assert ("make room" if trouble == "full" else "a writable folder") in advice


@pytest.mark.parametrize(("free", "advice"), [(2**20, "make room"), (2**40, "_CACHE_SIZE")])
def test_a_higher_limit_is_advised_only_if_the_disk_has_room(free, advice, folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1GB")
    tables.store("old", TABLE)
    disk = os.statvfs_result((1, 1, 2**41, free, free, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    assert advice in cache.how_to_make_room(space.Space.current())


def test_a_cache_that_is_deleted_comes_back(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "100KiB")
    for victim in (folder, folder / "copies", folder / "partial"):
        table = tables.load_or_build(str(victim), lambda: TABLE)
        assert copied("a", bytes(80 * KB))
        shutil.rmtree(victim)
        assert copied(str(victim), bytes(80 * KB)) and frozen(table) == frozen(TABLE)
    (folder / "ledger.feedline").write_bytes(b"\xff" * 99)
    assert copied("last", bytes(80 * KB)) and disk_bytes(folder) <= 100 * KB


def test_clearing_removes_only_feedlines_own(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "12KiB")
    theirs = [folder / name for name in ("a", "copies/" + "0" * 40, "partial/b", "records/c/d")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(99 * KB))
    assert tables.store("a", TABLE) is not TABLE and all(copied(key, b"a") for key in "abcd")
    assert cache.usage()[:2] == (str(folder), 12 * KB) and cache.usage().total == 12 * KB
    cache.clear()
    cache.sweep()
    assert cache.usage().total == 0 and all(path.exists() for path in theirs)


def test_tables_survive_serialising_and_damage_does_not():
    table = {**TABLE, "strided": np.arange(9, dtype=">i2")[::2]}
    data = tables.serialise(table)
    assert frozen(tables.deserialise(data)) == frozen(tables.store("a", table)) == frozen(table)
    for place in range(len(data)):
        assert tables.deserialise(data[:place]) is None
        assert (
            tables.deserialise(data[:place] + bytes([data[place] ^ 64]) + data[place + 1 :]) is None
        )


def test_a_table_is_stored_and_loaded_without_a_copy():
    table = {"offsets": np.arange(2_000_000)}
    tracemalloc.start()
    shared = tables.load_or_build("a", lambda: table)
    again = tables.load_or_build("a", refuse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000 and shared["offsets"][-1] == again["offsets"][-1] == 1_999_999
