"""Indexes of version 2 as they lay in the cache, each with the small file that it describes."""

from pathlib import Path

import pytest

import feedline as fl
from feedline.storage import tables
from support import run

FOLDER = Path(__file__).parent / "cached_index.v2"
WORDS = ["one", "two, in café", "three"]
SOURCES = {
    "words.tar": lambda path: fl.webdataset(path, fields={"text": "txt"}),
    "words.tar.gz": lambda path: fl.webdataset(path, fields={"text": "txt"}),
    "words.tfrecord": lambda path: fl.tfrecord(path, parse=False),
    "words.txt": fl.text_lines,
    "words.jsonl": fl.jsonl,
    "words.parquet": fl.parquet,
}


@pytest.mark.parametrize("name", SOURCES)
def test_it_still_spares_the_scan(name, tmp_path, monkeypatch):
    opened = []

    def open_frozen(space, kind, key):  # A key holds the file's path and dates, so any will do.
        opened.append(key)
        return open(FOLDER / f"{name}.feedline", "rb")

    monkeypatch.setattr(tables, "open_entry", open_frozen)
    monkeypatch.setattr(tables, "store", lambda *_: pytest.fail("It was made again"))
    (tmp_path / name).write_bytes((FOLDER / name).read_bytes())
    values = [value for sample in run(SOURCES[name](tmp_path / name)) for value in sample.values()]
    texts = [value.decode() if isinstance(value, bytes) else value for value in values]
    assert [text for text in texts if text not in ("0", "1", "2")] == WORDS  # Less a tar's keys.
    assert len(set(opened)) == 1
