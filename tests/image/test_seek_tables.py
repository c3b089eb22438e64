"""Seek tables in the cache save time, and never change a pixel."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys

import pytest

import feedline as fl
from feedline.image.seek_tables import SeekTables
from feedline.storage.cache import cache
from image.pictures import encode, noise


@pytest.fixture
def folder(photographs, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "images/a").mkdir(parents=True)
    for path in [path for path in photographs if path.stat().st_size > 30_000][:20]:
        shutil.copy(path, tmp_path / "images/a")
    return tmp_path / "images"


@pytest.fixture
def scans(monkeypatch):
    scanned, of = [], SeekTables.of

    def counted(tables, data, scan):
        return of(tables, data, lambda data: scanned.append(1) or scan(data))

    monkeypatch.setattr(SeekTables, "of", counted)
    return scanned


def epoch(folder, workers=0):
    data = fl.image_folder(folder).decode_image("image", fl.image.CenterCrop(64)).batch(8)
    with fl.Loader(data, workers=workers) as loader:
        return [batch["image"].tobytes() for batch in loader]


def stored_tables(folder):
    (path,) = folder.parent.glob("cache/records/*/records.sqlite")
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def test_a_file_is_scanned_once_on_a_host(folder, scans, monkeypatch):
    first = epoch(folder, workers=1)
    assert (epoch(folder), len(scans)) == (first, 0)
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    assert (epoch(folder), len(scans)) == (first, 20)


def test_the_table_of_a_small_file_is_not_kept(folder, scans):
    (folder / "a/small.jpg").write_bytes(encode(noise(100, 100, 3), "JPEG"))
    epoch(folder)
    epoch(folder)
    assert len(scans) == 20 + 2


def test_a_changed_file_gets_a_new_table(folder, scans):
    epoch(folder)
    path = min(folder.glob("a/*"))
    path.write_bytes(path.read_bytes()[:2] + b"\xff\xfe\0\x04hi" + path.read_bytes()[2:])
    epoch(folder)
    assert len(scans) == 21


@pytest.mark.parametrize(
    "damage",
    ["value = zeroblob(size)", "value = (SELECT value FROM records LIMIT 1)", "value = 7"],
)
def test_a_damaged_table_is_made_anew(folder, scans, damage, caplog):
    first = epoch(folder)
    with stored_tables(folder) as database:
        database.execute(f"UPDATE records SET {damage} WHERE rowid > 15")
    assert (epoch(folder), len(scans)) == (first, 25)
    assert (epoch(folder), len(scans)) == (first, 25)


def test_tables_take_under_four_hundredths_of_the_files_on_disk(shared_data, folder):
    photographs = shared_data / "imagenet/images"
    epoch(photographs)
    size = sum(path.stat().st_size for path in photographs.glob("*/*"))
    assert 0.01 * size < cache.usage().kinds["records"].bytes < 0.04 * size


def test_the_index_command_makes_them_ahead(folder, scans):
    command = [sys.executable, "-m", "feedline", "index", folder, "--seek-tables", "--workers=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "20 JPEGs" in result.stdout
    epoch(folder)
    assert not scans
