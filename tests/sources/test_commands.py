import gzip
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.tools import inspect
from feedline.tools.terminal import shell_word
from sources.corpora import tar_files, text_files
from support import pasted, python, write_tar


def words(said):
    return " ".join(said.split())


@pytest.mark.parametrize(
    ("name", "expected", "field"),
    [
        ("imagenet/images", "Classes 250: n01440764, ", "image"),
        ("webdataset/sample.tgz", "Samples 90 .* png bytes: PNG, 28 x 28", "png"),
        ("webdataset/tendata.tar", "Samples 100", "ten"),
        ("cifar10", "Files 2 .* Samples 256 .* id bytes b'train_", "image"),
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


def test_inspect_recognises_token_files(tmp_path, command):
    tokens = np.tile([300, 7, 50256], 3000)
    for name in "uint16", "uint32":
        tokens.astype(name).tofile(tmp_path / f"{name}.bin")
        assert f'dtype="{name}", eos=50256)' in command("inspect", tmp_path / f"{name}.bin")
    np.save(tmp_path / "tokens.npy", tokens)
    said = command("inspect", tmp_path / "tokens.npy")
    assert "Documents 3,000" in words(said)
    assert pasted(said)["tokens"][0, :3].tolist() == [300, 7, 50256]
    (folder := tmp_path / "pair").mkdir()
    for name in "megatron.bin", "megatron.idx":
        shutil.copy(Path(__file__).parents[1] / "formats" / name, folder)
    for name in "", "megatron.bin", "megatron.idx", "megatron.*":
        assert "Documents 3 The first 3 tokens" in words(command("inspect", folder / name))
    (tmp_path / "noise.bin").write_bytes(np.random.default_rng(0).bytes(9000))
    command("inspect", tmp_path / "noise.bin", code=1)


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
    said = words(command("cache"))
    assert "downloaded files 8.19 kB 2 entries" in said and "Small indexes" in said
    (mine := tmp_path / os.environ["FEEDLINE_CACHE"] / "mine").write_text("kept")
    assert "Removed 106 kB" in command("cache", "--clear")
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
    for said in (
        command("inspect", url),
        command("index", url, "-o", tmp_path / "index", "--workers", 0),
    ):
        assert "hush" not in said and "# Put back the query" in said
    assert "hush" not in command("demo", url, code=1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["{}"],
        ["cache", "{}"],
        ["index", "a", "--format={}"],
        ["monitor", "{}"],
        ["serve", "{}", "-u", "pipe:true"],
        ["status", "{}"],
        ["worker", "{}"],
        ["preview", "{}"],
        ["preview", "a.py:data", "-o{}"],
        ["profile", "a.py:data", "--trace", "{}"],
        ["verify", "a.py:data", "--service", "{}"],
    ],
)
def test_a_word_in_the_wrong_place_keeps_its_secrets_and_stays_text(command, arguments):
    url = "http://me:hush@127.0.0.1/[red]\x1b[2J\u202e\udcff.tar?sig=hush"
    said = command(*(word.format(url) for word in arguments), code=2)
    assert "hush" not in said and said.replace("\n", "").isprintable()
    assert r"http://127.0.0.1/[red]\x1b[2J\u202e\udcff.tar" in said


def test_signed_urls_in_samples_and_in_scripts_are_not_printed(tmp_path, command, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    url = "http://127.0.0.1/a.jpg?sig=hush"
    (tmp_path / "a.jsonl").write_text(json.dumps({"url": url, "more": [url]}))
    start = f"import feedline as fl\ndata = fl.jsonl('{tmp_path}/a.jsonl')\n"
    (tmp_path / "good.py").write_text(start)
    (tmp_path / "bad.py").write_text(f"{start}int('{url}')")
    for said, times in (
        (command("inspect", tmp_path / "a.jsonl"), 2),
        (command("preview", f"{tmp_path}/good.py:data"), 3),
        (command("preview", f"{tmp_path}/bad.py:data", code=1), 2),
    ):
        assert "hush" not in said and said.count("http://127.0.0.1/a.jpg") == times


def test_an_unforeseen_error_is_text_too(command, monkeypatch):
    def fail():
        raise KeyError("http://127.0.0.1/?sig=hush") from OSError("\x1b[2J\nfeedline: done")

    monkeypatch.setattr("feedline.storage.cache.cache.usage", fail)
    said = command("cache", code=1)
    assert "OSError: \\x1b[2J\n  feedline: done" in said and "in fail" in said
    assert "hush" not in said


ODD_NAMES = [
    "-o",
    'it\'s "a" $HOME `b` \\n',
    "a\nb\x1b[2J\u202e\udcff'1",
    "{a,b}",
    "a::b",
    "é*",
    "~",
]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_what_is_printed_to_be_pasted_means_the_same(tmp_path, command, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for folder, text in ((name, "right"), ("a", "wrong"), ("b", "wrong")):
        os.mkdir(folder)
        for number in range(4):
            (tmp_path / folder / f"{number}.dat").write_text(f"{text}\n")
    for files in ([name], [f"{name}/{number}.dat" for number in range(4)]):
        assert pasted(command("inspect", "--", *files)) == {"text": ["right"] * 4}
        said = command("index", "--workers", 0, f"--output=./{name}.index", "--", *files)
        assert len(eval(said[said.index("fl.text_lines") :], {"fl": fl})) == 4
        assert len(said.splitlines()) == 5


@pytest.mark.parametrize("name", ODD_NAMES)
def test_the_shell_command_that_inspect_prints_runs(tmp_path, command, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inspect, "_QUICK_SCAN_BYTES", 0)
    (tmp_path / name).write_text("1\n2\n")
    line = command("inspect", "--", name).partition("To scan them once: ")[2].splitlines()[0]
    echo = "feedline() { printf '%s\\0' \"$@\"; }"
    output = subprocess.check_output(["bash", "-c", f"{echo}; {line}"])
    assert "Indexed 2 samples" in command(*os.fsdecode(output).split("\0")[:-1], "--workers", 0)


def test_a_plain_word_needs_no_quotes():
    assert [shell_word(word) for word in ("a/b.tar", "[::1]:5")] == ["a/b.tar", "'[::1]:5'"]


def test_a_file_that_is_called_like_a_pipe_is_read_and_not_run(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipe:touch ran").write_text("one\n")
    assert pasted(command("inspect", *os.listdir())) == {"text": ["one"]}
    assert not os.path.exists("ran")


def test_inspect_keeps_fields_that_fields_could_not_name(tmp_path, command):
    files = {}
    for number, ending in enumerate(["jpg", "png"]):
        files |= {f"{number}.{ending}": b"", f"{number}.a;b": b"1"}
    said = command("inspect", write_tar(tmp_path / "a.tar", files))
    assert [sample["a;b"] for sample in pasted(said)] == [b"1", b"1"]


def test_index_fails_if_the_cache_cannot_keep_its_result(tmp_path, command, monkeypatch):
    paths = text_files(tmp_path, [3000] * 3)
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "8192")
    assert "result. Raise FEEDLINE_CACHE_SIZE" in command("index", *paths, "--workers", 0, code=1)
    monkeypatch.setenv("FEEDLINE_CACHE", f"{paths[0]}/cache")
    assert "to a writable folder" in command("index", *paths, code=1)
    shard = write_tar(tmp_path / "a.tar", {"a.cls": b"1"})
    options = ("--output", tmp_path / "index")
    assert "to a writable folder" in command("index", shard, "--seek-tables", *options, code=1)
    assert "Indexed 9,000 samples" in command("index", *paths, *options)
