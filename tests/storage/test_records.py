import contextlib
import hashlib
import os
import shutil
import sqlite3
import stat
import time
from pathlib import Path

import numpy as np
import pytest

from feedline.storage.cache import cache, tables
from feedline.storage.cache.records import RecordStore, RollingStore
from feedline.storage.cache.space import Space

pytestmark = pytest.mark.usefixtures("folder")

WRITER = """if True:
    import hashlib, itertools, sys
    from feedline.storage.cache.records import RecordStore, RollingStore
    store = RecordStore("key", temporary=True)
    for number in itertools.count(int(sys.argv[1])):
        key = b"%d" % (number % 900)
        value = hashlib.sha256(key).digest() * (number % 900 % 50) ** 2
        assert store.get([key])[0] in (None, value)
        store.put([(key, value)])
        if number % 100 == 9:
            print(flush=True)
"""


def opened(key="key", temporary=False):
    return contextlib.closing(RecordStore(key, temporary=temporary))


def test_values_of_any_size_outlive_the_store(folder):
    items = [(b"", b""), (b"\0a", b"small"), (b"\0b", os.urandom(20_000_000))]
    with opened() as store:
        store.put([])
        store.put(items + items)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("records/*/*")}
    assert modes == {0o600} and store.get([b""]) == [None]
    cache.sweep()
    with opened() as store, opened("other") as other:
        assert store.get([b"\0", *dict(items)]) == [None, *dict(items).values()]
        assert other.get([b""]) == [None]


def test_a_store_that_a_download_crowds_out_goes_on_afterwards(monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1MB")
    items = [(b"a", bytes(100_000))]
    with opened() as store:
        with contextlib.closing(cache.Draft(Space.current(), "copies", "other")) as other:
            assert other.reserve(800_000)
            store.put(items)
        assert store.get([b"a"]) == [None]
        store.put(items)
        assert store.get([b"a"]) == [bytes(100_000)]
    assert not caplog.messages


def test_writers_may_be_killed_at_any_moment(start, caplog):
    keys = [b"%d" % number for number in range(900)]
    with opened(temporary=True) as store:
        writers = [start("-c", WRITER, first) for first in (0, 300, 600)]
        for number, writer in enumerate(writers):
            assert writer.stdout.readline() == "\n"
            time.sleep(0.003 * number)
            writer.kill()
            assert not writer.communicate()[0].strip()
        found = {key: value for key, value in zip(keys, store.get(keys), strict=True) if value}
        assert len(found) >= 25
        assert all(v == hashlib.sha256(k).digest() * (int(k) % 50) ** 2 for k, v in found.items())
        store.put([(b"last", b"value")])
        assert store.get([b"last"]) == [b"value"] and not caplog.text


def test_a_temporary_store_lasts_while_a_live_process_holds_it(start):
    writer = start("-c", WRITER, 0)
    writer.stdout.readline()
    cache.sweep()
    cache.clear()
    with opened(temporary=True) as store:
        assert store.get([b"1"]) != [None]
    writer.kill()
    writer.wait()
    assert cache.usage().kinds["records"].entries == 1
    cache.sweep()
    assert cache.usage().kinds["records"] == (0, 0)


def test_a_full_store_keeps_what_it_has_and_warns_once(monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "6MB")
    keys = [b"%d" % number for number in range(99)]
    with opened("idle") as idle:
        idle.put([(b"a", bytes(2_000_000))])
    with opened() as store:
        for key in keys:
            store.put([(key, key * 50_000)])
            assert cache.usage().total <= 6e6
        values = store.get(keys)
        kept = values.index(None)
        assert kept > 35 and values == [key * 50_000 for key in keys[:kept]] + [None] * (99 - kept)
        assert len(caplog.records) == 1 and "Raise FEEDLINE_CACHE_SIZE" in caplog.text
        assert cache.usage().kinds["records"].entries == 1
        tables.store("index", {"a": np.zeros(500_000)})
        assert store.get(keys) == values


def test_nothing_is_written_when_the_cache_is_off(folder, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    with opened() as store:
        store.put([(b"a", b"b")])
        assert store.get([b"a"]) == [None] and not folder.exists()


def test_a_damaged_store_gives_no_wrong_value_and_is_made_anew(folder, caplog):
    with opened() as store:
        store.put([(b"a", b"value")])
    (path,) = folder.glob("records/*/*.sqlite")
    path.write_bytes(b"?" + path.read_bytes()[1:])
    for expected in (None, b"value"):
        with opened() as store:
            assert store.get([b"a"]) == [None]
            store.put([(b"a", b"value")])
            assert store.get([b"a"]) == [expected]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("size", "name", "damage"),
    [
        (99, "*.sqlite", lambda data: data.replace(b"vvv", b"vwv")),
        (200_000, "heap", lambda data: data.replace(b"vvv", b"vwv", 1)),
        (200_000, "heap", lambda data: data[:-1]),
        (200_000, "heap", lambda data: b""),
    ],
)
def test_a_damaged_value_is_a_miss_and_can_be_stored_again(size, name, damage, folder):
    with opened() as store:
        store.put([(b"b", b"sound"), (b"a", b"v" * size)])
    (path,) = folder.glob(f"records/*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    with opened() as store:
        assert store.get([b"a", b"b"]) == [None, b"sound"]
        store.put([(b"a", b"v" * size)])
        assert store.get([b"a"]) == [b"v" * size]


def test_a_store_with_a_share_keeps_its_newest_values_within_that(monkeypatch, caplog):
    keys = [b"%d" % number for number in range(900)]
    for megabytes in (32, 8):  # It also shrinks to a limit that was lowered.
        monkeypatch.setenv("FEEDLINE_CACHE_SIZE", f"{megabytes}MB")
        with contextlib.closing(RollingStore("key", share=0.25)) as store:
            for first in range(0, 900, 10):
                store.put([(key, key * 4000) for key in keys[first : first + 10]])
            values = store.get(keys)
        assert values[0] is None and values[-50:] == [key * 4000 for key in keys[-50:]]
        assert 0.15e6 * megabytes < cache.usage().total < 0.27e6 * megabytes
    assert not caplog.text


def test_a_put_drops_few_values_and_none_if_it_could_never_fit(monkeypatch):
    keys = [b"%d" % number for number in range(900)]
    with contextlib.closing(RollingStore("key", share=0.25)) as store:
        store.put([(key, bytes(3000)) for key in keys])
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1MB")
    with contextlib.closing(RollingStore("key", share=0.25)) as store:
        store.put([(b"more than the share", bytes(300_000))])
        assert None not in store.get(keys)
        store.put([(b"a", b"b")])
        assert 0 < store.get(keys).count(None) < 99


def test_a_store_with_a_share_displaces_only_copies(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "12MB")
    with opened() as named:
        named.put([(b"a", bytes(1_000_000))])
    for name in "abcdefgh":
        tables.store(name, {"a": np.zeros(1_000_000, np.uint8)})
    Space.current().prepare("copies")
    (copy := Path(Space.current().path("copies", "a"))).write_bytes(bytes(2_000_000))
    with Space.current().ledger() as ledger:
        ledger.recount()
    with contextlib.closing(RollingStore("seek tables", share=0.5)) as store:
        for number in range(60):
            store.put([(b"%d" % number, bytes(100_000))])
        assert None not in store.get([b"0", b"4"]) and not copy.exists()
    kinds = cache.usage().kinds
    assert (kinds["records"].entries, kinds["indexes"].entries) == (2, 8)


def test_opening_and_reading_never_wait_for_a_writer(folder, monkeypatch, caplog):
    """Seek tables are read while a sample's timeout runs."""
    monkeypatch.setattr("feedline.storage.cache.records.BUSY_SECONDS", 0.05)
    with opened() as store:
        store.put([(b"a", b"sound"), (b"b", b"damaged")])
    (path,) = folder.glob("records/*/*.sqlite")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as frozen:
        frozen.execute("UPDATE records SET checksum = 0 WHERE size = 7")
        frozen.execute("BEGIN IMMEDIATE")
        with opened() as store:
            assert store.get([b"b", b"a"]) == [None, b"sound"] and not caplog.text


@pytest.mark.parametrize("pattern", ["records/*", "records/*/*.sqlite"])
def test_what_another_user_could_have_written_is_not_read(pattern, folder, caplog):
    with opened() as store:
        store.put([(b"a", b"a pickle")])
    (path,) = folder.glob(pattern)
    os.chown(path, 1234, -1) if os.geteuid() == 0 else path.chmod(0o777)
    with opened() as store:
        assert store.get([b"a"]) == [None]
    assert "another user" in caplog.text


def test_a_forked_child_leaves_its_parents_store_alone(start):
    program = """if True:
        import os, sys
        from feedline.storage.cache import cache, records
        store = records.RecordStore("key", temporary=True)
        store.put([(b"a", b"1")])
        if os.fork() == 0:
            store.put([(b"b", b"2")])
            store.close()
            sys.exit()
        os.wait()
        cache.sweep()
        print(records.RecordStore("key", temporary=True).get([b"a", b"b"]))
    """
    assert start("-c", program).communicate()[0] == "[b'1', None]\n"


def test_a_store_that_is_deleted_starts_again_where_it_is_counted(folder, caplog):
    with opened() as store:
        store.put([(b"a", b"a" * 99_999)])
        (view,) = store.get([b"a"])
        shutil.rmtree(folder)
        store.put([(b"b", b"b" * 99_999)])
        assert store.get([b"a", b"b"]) == [None, b"b" * 99_999] and view == b"a" * 99_999
        assert cache.usage().total > 99_999 and not caplog.text
