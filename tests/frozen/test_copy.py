"""A copy in the cache, of version 2, under the name that it had."""

import shutil
from pathlib import Path

from feedline.storage.cache.copies import local_copy

SAMPLE = Path(__file__).with_name("copy.v2")
NAME = "15e15d3754e660364153e1a1a591b69e5aff0512.feedline"


def test_it_is_found_and_read(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    (tmp_path / "copies").mkdir()
    shutil.copyfile(SAMPLE, tmp_path / "copies" / NAME)
    with local_copy("frozen", None, whole=True) as copy:
        assert copy.read() == bytes(range(251)) * 17
