import gzip
import io
import json
import os
import re

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.tools import inspect
from sources.corpora import tar_files, text_files
from support import python, write_tar


def pasted(said):
    """The first batch of the pipeline that `inspect` printed."""
    program, names = said[said.index("import feedline") :], {}
    exec(program.replace("Loader(data)", "Loader(data, workers=0)"), names)
    return names["batch"]


def words(said):
    return " ".join(said.split())


@pytest.mark.parametrize(
    ("name", "expected", "field"),
    [
        ("imagenet/images", "Classes 250: n01440764, ", "image"),
        ("webdataset/sample.tgz", "Samples 90 .* png bytes: PNG, 28 x 28", "png"),
        ("webdataset/tendata.tar", "Samples 100", "ten"),
        ("cifar10", "Files 2 .* Samples 256 .* id bytes b'test_09933'", "image"),
        ("tfds", "Samples 10,000 .* label int 2", "label"),
        ("tfrecord/taxi", "Samples 1,273 .* fare float32 12.25", "fare"),
        ("tfrecord/sample_text.*", "Samples 45 .* input_ids int64 .128,. .101, 1996", "input_ids"),
        ("tfrecord/sequence_example.tfrecord", "x_int_seq int64 .3..9, 10.", None),
        ("text/lorem.txt.gz", "Samples 49 .* text str 'Lorem ipsum", "text"),
    ],
)
def test_inspect_describes_public_files_and_its_pipeline_runs(
    shared_data, command, name, expected, field
):
    said = command("inspect", shared_data / name)
    assert re.search(expected, words(said))
    batch = pasted(said)
    assert len(batch[field]) == 32 if field else len(batch) == 4


def parquet_bytes():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"n": [1, 2, 3]}), buffer := io.BytesIO())
    return buffer.getvalue()


def npy_bytes():
    np.save(buffer := io.BytesIO(), np.arange(3072, dtype="u2"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["data", "data.dat", "data.txt"])
@pytest.mark.parametrize(
    ("make", "source"),
    [
        (parquet_bytes, "parquet"),
        (npy_bytes, "byte_windows"),
        (lambda: gzip.compress(b'{"n": 1}\n' * 3), "jsonl"),
        (lambda: b"{one}\ntwo\nthree\n", "text_lines"),
    ],
)
def test_inspect_goes_by_content_and_not_by_name(tmp_path, command, make, source, name):
    (folder := tmp_path / "it's [odd]").mkdir()
    (folder / name).write_bytes(make())
    for files in (folder / name, folder):
        said = command("inspect", files)
        assert f"fl.{source}(" in said
        assert [len(column) for column in pasted(said).values()] == [3]


def test_inspect_joins_images_of_several_extensions(tmp_path, command):
    files = {}
    for number, (ending, format) in enumerate([("jpg", "JPEG"), ("png", "PNG")]):
        Image.new("RGB", (20 + number, 20)).save(buffer := io.BytesIO(), format)
        files |= {f"{number}.{ending}": buffer.getvalue(), f"{number}.cls": b"1"}
    said = command("inspect", write_tar(tmp_path / "a.tar", files))
    assert pasted(said)["image"].shape == (2, 224, 224, 3)


def test_inspect_reads_a_wids_index_a_pipe_and_what_a_shell_expanded(tmp_path, command):
    paths = tar_files(tmp_path, [1] * 12)
    index = {"wids_version": 1, "shardlist": [{"url": "003.tar", "nsamples": 1}]}
    (tmp_path / "all.json").write_text(json.dumps(index))
    assert pasted(command("inspect", tmp_path / "all.json"))["id"].tolist() == [3]
    assert pasted(command("inspect", f"pipe:cat {paths[4]}"))["id"].tolist() == [4]
    assert f'fl.webdataset("{tmp_path}/*.tar")' in command("inspect", *paths)
    assert sorted(pasted(command("inspect", *paths[:5]))["id"]) == [*range(5)]


def test_inspect_does_not_make_a_costly_scan(tmp_path, monkeypatch, command, scans):
    monkeypatch.setattr(inspect, "_QUICK_SCAN_BYTES", 100)
    monkeypatch.setenv("FEEDLINE_SCAN_LIMIT", "100")
    text_files(tmp_path, [300, 300], packed=True)
    said = command("inspect", tmp_path)
    assert "not counted" in said and "stream=True" in said
    assert len(pasted(said)["text"]) == 32
    assert not scans
    assert "Indexed 600 samples in 2 files" in command("index", tmp_path, "--workers", 0)
    assert "Samples 600" in words(command("inspect", tmp_path))


def test_what_files_hold_is_printed_as_text(tmp_path, command):
    odd = "[bold]\x1b[2J\x07\x9b\u202e:smile:\r\n"
    (path := tmp_path / f"{odd}\udcff.jsonl").write_text(json.dumps({odd: odd}))
    said = command("inspect", path) + command("inspect", tmp_path / "\x1b[2J", code=1)
    assert said.replace("\n", "").isprintable()
    assert r"[bold]\x1b[2J\x07\x9b\u202e:smile:\r\n" in said
    assert pasted(said.partition("feedline: ")[0]) == {odd: [odd]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (bytes(100), "fl.byte_windows"),
        (b"\xff\xd8\xff\xe0", "It is an image"),
        (b"PK\x03\x04\0\0\0\0", "zip archive"),
        ("text".encode("utf-16"), "UTF-16"),
    ],
)
def test_inspect_says_what_it_cannot_read(tmp_path, command, data, message):
    (tmp_path / "file").write_bytes(data)
    assert message in command("inspect", tmp_path / "file", code=1)


def test_inspect_assumes_no_format_for_an_empty_folder(tmp_path, command):
    assert "holds no files" in command("inspect", tmp_path, code=1)


def test_index_says_how_to_use_its_result(tmp_path, command):
    write_tar(tmp_path / "a.tar", {"v1.2.cls": b"1", "v1.3.cls": b"2"})
    options = ("--format", "webdataset-last-dot", "--workers", 0)
    said = command("index", tmp_path, "-o", tmp_path / "index", *options)
    assert len(eval(said[said.index("fl.webdataset") :], {"fl": fl})) == 2


def test_index_refuses_misuse_and_replaces_only_an_index(tmp_path, command, shared_data):
    first, second = text_files(tmp_path, [1, 2])
    assert "is not an index" in command("index", "--output", first, second, code=2)
    assert first.read_text() == "0 \n"
    for _ in range(2):
        command("index", first, "--output", tmp_path / "index", "--workers", 0)
    assert "'tfrecord'" in command("index", first, "--format", "csv", code=2)
    assert "pipe" in command("index", "pipe:true", code=2)
    command("index", code=2)
    assert "does not exist" in command("index", tmp_path / "none", code=1)
    assert "needs no scan" in command("index", shared_data / "imagenet" / "images")


def test_cache_shows_and_clears(tmp_path, command):
    command("index", *text_files(tmp_path, [5, 5], packed=True), "--workers", 0)
    assert "Indexes 8.19 kB 2 entries" in words(command("cache"))
    (mine := tmp_path / os.environ["FEEDLINE_CACHE"] / "mine").write_text("kept")
    assert "Removed 16.4 kB" in command("cache", "--clear")
    assert "0 B of 20 GB" in command("cache")
    assert mine.exists()


def test_piped_output_is_plain_in_any_encoding(tmp_path):
    (tmp_path / "a.txt").write_text("é\n")
    process = python("-m", "feedline", "inspect", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    said = process.communicate()[0]
    assert process.returncode == 0
    assert "'\\xe9'" in said and "\x1b" not in said


def test_commands_do_not_print_a_urls_signature(tmp_path, publish, command):
    (path := tmp_path / "a.txt").write_text("1\n")
    url = f"{publish('http', path)}?token=hush"
    assert "hush" not in command("inspect", url)
    assert "hush" not in command("index", url, "-o", tmp_path / "index", "--workers", 0)
