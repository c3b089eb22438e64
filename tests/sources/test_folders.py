"""Folders that hold more, or less, than their owners think."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


def tree(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"1\n")
    return folder


def test_thumbnails_and_unfinished_output_are_no_samples(tmp_path):
    images = fl.image_folder(tree(tmp_path, "cat/a.jpg cat/@eaDir/a.jpg/T.jpg lost+found/x"))
    assert ([*images.classes], len(images)) == (["cat"], 1)
    assert len(fl.text_lines(tree(tmp_path, "part-0.txt _temporary/0/part-0.txt"))) == 1


def test_a_folder_with_no_such_files_gives_a_short_message(tmp_path):
    with pytest.raises(fl.FeedlineError, match=r"has no \.tfrecord or \.tfrecords files, or the"):
        len(fl.tfrecord(tree(tmp_path, "a.txt")))


@pytest.mark.parametrize(
    "log", [f"_delta_log/{1:020}.json", "metadata/v2.metadata.json", "m/00001-ab.metadata.json"]
)
def test_a_table_whose_files_hold_deleted_rows_is_refused(tmp_path, log):
    pq.write_table(pa.table({"id": [1]}), tree(tmp_path, log) / "a.parquet")
    with pytest.raises(fl.FeedlineError, match="Delta Lake or Iceberg"):
        len(fl.parquet(tmp_path))
    assert len(fl.parquet(tmp_path / "*.parquet")) == 1
