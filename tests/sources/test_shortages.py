"""Each format on a machine that lacks something: the right samples, or an error that says what."""

import gzip
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.formats import parquet_rows
from sources.corpora import tar_files, text_files, write_tfrecord
from support import capped, ids, run

FILES = 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Sets of two samples a file, each of which the cache has to unpack."""
    folder = tmp_path_factory.mktemp("sets")
    text_files(folder / "text_lines", [2] * FILES, packed=True)
    paths = tar_files(folder / "webdataset", [2] * FILES)
    for name in ("tfrecord", "parquet"):
        (folder / name).mkdir()
    for n in range(FILES):
        paths.append(write_tfrecord(folder / "tfrecord" / f"{n:03}.tfr", [2 * n, 2 * n + 1]))
        pq.write_table(pa.table({"id": [2 * n, 2 * n + 1]}), folder / "parquet" / f"{n:03}.pq")
    for path in paths:
        path.write_bytes(gzip.compress(path.read_bytes()))
    return folder


def test_a_full_disk_and_few_descriptors(folder):
    capped(
        f"""
        import os, resource, pyarrow.parquet, feedline as fl

        def check():
            os.environ["FEEDLINE_CACHE"] += "+"
            for source in os.listdir("{folder}"):
                data = getattr(fl, source)("{folder}/" + source).shuffle()
                found = [int(s.get("text", s.get("id"))) for s in fl.Loader(data, workers=0)]
                assert sorted(found) == list(range({2 * FILES})), source

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        check()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        check()
        try:
            list(fl.Loader(fl.parquet("pipe:cat {folder}/parquet/000.pq"), workers=0))
        except fl.FeedlineError as error:
            assert "File too large" in str(error) and "TMPDIR" in str(error), error
        else:
            assert False
        """,
        memory=8 << 30,
    )


@pytest.mark.parametrize("source", [fl.webdataset, fl.tfrecord, fl.parquet])
def test_a_cache_that_is_deleted_again_and_again(folder, source):
    data = source(folder / source.__name__, ["id"]).shuffle().batch(20)
    found = []
    with fl.Loader(data, workers=0) as loader:
        for batch in loader:
            found.append(batch)
            shutil.rmtree(os.environ["FEEDLINE_CACHE"], ignore_errors=True)
            parquet_rows._mapped.clear()
            parquet_rows._in_memory.clear()
    assert ids(found) == ids(run(fl.arrays({"id": range(2 * FILES)}).shuffle().batch(20)))
