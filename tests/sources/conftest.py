import itertools

import pytest

from feedline.storage import recent


@pytest.fixture(autouse=True)
def new_host(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache and memory, and may call this to do so again."""
    folder, numbers = tmp_path_factory.mktemp("caches"), itertools.count()

    def forget(keep_cache=False):
        monkeypatch.setattr(recent, "indexes", recent.Recent(8192))
        if not keep_cache:
            monkeypatch.setenv("FEEDLINE_CACHE", str(folder / str(next(numbers))))

    forget()
    return forget


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that this process has scanned."""
    from feedline.formats.lines import TextLines
    from feedline.formats.tfrecord import TFRecords
    from feedline.formats.webdataset import Shards

    names = []

    def noting(index):
        def noted(self, file, path):
            names.append(path.rpartition("/")[2])
            return index(self, file, path)

        return noted

    for format in (TextLines, TFRecords, Shards):
        monkeypatch.setattr(format, "index", noting(format.index))
    return names
