"""Counts that TFDS, DALI and wids keep on disk."""

import gzip
import shutil

import pytest

import feedline as fl
from sources.corpora import read, state_of, tar_files, tfds_folder, wids, write_tfrecord
from support import frozen, run


@pytest.mark.parametrize("name", ["", "*", "mnist-test*"])
def test_real_tfds_counts_spare_the_scan_though_a_shard_is_absent(shared_data, scans, name):
    data = fl.tfrecord(shared_data / "tfds" / "mnist" / "3.0.1" / name)
    assert len(data) == 10_000
    assert not scans
    assert [sample["label"] for sample in run(data.take(10))] == [2, 0, 4, 8, 7, 6, 0, 6, 3, 1]


def test_a_counted_file_is_scanned_when_it_is_read_and_the_state_stays(tmp_path, scans, new_host):
    paths = tfds_folder(tmp_path, [3, 4])
    assert read(fl.tfrecord(paths).take(2)) == [0, 1]
    assert scans == [paths[0].name]
    warm = state_of(fl.tfrecord(paths))
    new_host()
    assert state_of(fl.tfrecord(shutil.copytree(tmp_path, tmp_path / "moved"))) == warm


@pytest.mark.parametrize("said", [[3, 3], [3, 5]])
def test_stale_tfds_counts_are_an_error(tmp_path, said):
    with pytest.raises(fl.FeedlineError, match=f"dataset_info.json says.*{said[1]} records.*has 4"):
        read(fl.tfrecord(tfds_folder(tmp_path, said)))


@pytest.mark.parametrize("said", [[3, 0], [7], ["many", 1], [-1, 4]])
def test_counts_that_cannot_be_checked_or_used_are_passed_over(tmp_path, said):
    assert read(fl.tfrecord(tfds_folder(tmp_path, said))) == [*range(7)]


@pytest.mark.parametrize("text", ["", "[]", '{"splits": {"train": {}}}', "<html>"])
def test_another_tools_dataset_info_is_passed_over(tmp_path, text):
    paths = tfds_folder(tmp_path, [])
    (tmp_path / "dataset_info.json").write_text(text)
    assert read(fl.tfrecord(paths)) == [*range(7)]


def test_a_counted_file_that_changes_is_refused(tmp_path):
    paths = tfds_folder(tmp_path, [3, 4])
    with fl.Loader(fl.tfrecord(paths), workers=0) as loader:
        assert len(loader) == 7
        paths[0].chmod(0o600)
        write_tfrecord(paths[1], [9, 9, 9, 9])
        assert loader.batch_at(0) == {"id": 0}
        with pytest.raises(fl.FeedlineError, match="00001-of-00002 is not what it was"):
            loader.batch_at(3)


def test_a_real_dali_index_spares_every_scan(shared_data, scans):
    path = shared_data / "tfrecord" / "sample_text.tfrecord"
    assert frozen(run(fl.tfrecord(path))) == frozen(run(fl.tfrecord(path, stream=True)))
    assert not scans


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", [".tfrecord.idx", ".tfrecord.index", ".idx", ".index"])
def test_dali_indexes_by_each_name_and_where_one_is_missing(tmp_path, scans, ending, stream):
    write_tfrecord(tmp_path / "a.tfrecord", [0], tmp_path / f"a{ending}")
    write_tfrecord(tmp_path / "b.tfrecord", [1, 2])
    write_tfrecord(tmp_path / "c.tfrecord", [3, 4], tmp_path / f"c{ending}")
    assert sorted(read(fl.tfrecord(tmp_path / "*", stream=stream))) == [*range(5)]
    assert scans == ([] if stream else ["b.tfrecord"])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: lines[:-1],
        lambda lines: lines[1:],
        lambda lines: [lines[0], *lines[2:]],
        lambda lines: [*lines, "999 30"],
        lambda lines: [],
        lambda lines: ["one two"],
        lambda lines: [line.split()[0] for line in lines],
    ],
)
def test_a_dali_index_that_does_not_cover_its_file_loses_nothing(tmp_path, caplog, spoil):
    path = write_tfrecord(tmp_path / "a.tfrecord", range(4), index := tmp_path / "a.idx")
    index.write_text("\n".join(spoil(index.read_text().splitlines())))
    assert read(fl.tfrecord(path)) == [*range(4)]
    assert "a.idx does not fit" in caplog.text


def test_a_dali_index_that_joins_records_is_refused_until_it_is_mended(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", range(4), index := tmp_path / "a.idx")
    right = index.read_text()
    index.write_text(f"0 {path.stat().st_size}\n")
    with pytest.raises(fl.FeedlineError, match="do not fit"):
        read(fl.tfrecord(path))
    index.write_text(right.replace("\n", "\r\n"))
    assert read(fl.tfrecord(path)) == [*range(4)]


def test_a_wids_index_names_and_counts_its_shards(tmp_path, scans):
    paths = tar_files(tmp_path / "shards", [2, 3, 1, 2])
    paths[1].write_bytes(gzip.compress(paths[1].read_bytes()))
    wids(tmp_path / "more" / "inner.json", [("../shards/002.tar", 1)])
    nested = [
        {"shardlist": [{"url": "001.tar", "nsamples": 3}]},
        {"source_url": "../more/inner.json"},
        {"shardlist": [{"url": f"file://{paths[3]}", "nsamples": "2"}]},
    ]
    first = ("000.tar", 2, ("filesize", paths[0].stat().st_size))
    index = wids(tmp_path / "all.json", [first], base="shards", datasets=nested)
    assert len(fl.webdataset(index)) == 8
    assert len(fl.webdataset(paths[1:3], index=index)) == 4
    assert not scans
    assert read(fl.webdataset(index)) == [*range(8)]
    assert sorted(read(fl.webdataset(index, stream=True))) == [*range(8)]
    assert state_of(fl.webdataset(index)) == state_of(fl.webdataset(paths, index=index))


def test_a_glob_that_matches_a_wids_index_and_its_shards_gives_each_once(tmp_path):
    tar_files(tmp_path, [2, 3])
    wids(tmp_path / "all.json", [("./000.tar", 2), ("001.tar", 3)])
    assert read(fl.webdataset(tmp_path / "*")) == [*range(5)]


@pytest.mark.parametrize(
    ("shards", "rest", "message"),
    [
        ([("000.tar", 1)], {}, "all.json says that .*000.tar has 1 records, but it has 2"),
        ([("000.tar", 2, ("filesize", 5))], {}, "has 5 bytes, but it has 10,240"),
        ([("001.tar", 2)], {}, "001.tar does not exist"),
        ([("pipe:touch ran", 2)], {}, "names the command"),
        ([("000.tar", 2)], {"base": "pipe:touch ran"}, "names the command"),
        ([], {"datasets": [{"source_url": "pipe:touch ran"}]}, "names the command"),
        ([], {"datasets": [{"source_url": "all.json"}]}, "includes itself"),
        ([], {}, "lists no shards"),
        ([("000.tar", 2)], {"wids_version": 2}, "wids_version is 2"),
        ([("000.tar", None)], {}, "not a wids index.*nsamples"),
    ],
)
def test_a_bad_wids_index_is_refused(tmp_path, monkeypatch, shards, rest, message):
    monkeypatch.chdir(tmp_path)
    tar_files(tmp_path, [2])
    with pytest.raises(fl.FeedlineError, match=message):
        read(fl.webdataset(wids(tmp_path / "all.json", shards, **rest)))
    assert not (tmp_path / "ran").exists()
