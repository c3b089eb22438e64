import gzip
import io
import json
import math
import random
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.core.errors import SampleError
from feedline.formats import lines
from feedline.formats.jsonl import JsonLines
from feedline.formats.lines import BOM, TextLines, decode_line
from feedline.formats.picks import Picks
from feedline.storage.names import File
from formats.reading import PACKERS, Pipe, assert_refused, digest, parsed, picked, records, samples
from support import frozen, run, write_tar

TEXT, JSON = TextLines(), JsonLines()
CLEAN = '{"text": "café\u2028\x85", "n": 1}\n{"text": "", "n": 2}\n'


def texts(data):
    return [sample["text"] for sample in samples(TEXT, data)]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode()[:-1],
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\r\n").encode(),
        b"".join(BOM + line for line in CLEAN.encode().splitlines(True)),
        *(pack(CLEAN.encode()) for pack in PACKERS.values()),
        b"".join(gzip.compress(line, mtime=0) for line in CLEAN.encode().splitlines(True)),
    ],
    ids=range(11),
)
def test_files_as_people_save_them_give_the_clean_result(data):
    assert texts(data) == CLEAN.split("\n")[:2]
    assert samples(JSON, data) == [{"text": "café\u2028\x85", "n": 1}, {"text": "", "n": 2}]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (BOM, []),
        (b"\n", [""]),
        (b"a\n\n \n\n", ["a", "", " ", ""]),
        (b"a\rb\nc\x0cd\x0be\x1c\n", ["a\rb", "c\x0cd\x0be\x1c"]),
        (b"BZh9 is a text\n", ["BZh9 is a text"]),
        (b"x^2 + 1\n", ["x^2 + 1"]),
        (b"<html>\n", ["<html>"]),
    ],
)
def test_only_line_feeds_end_lines(data, expected):
    assert texts(data) == expected


def test_lines_are_those_that_tensorflow_reads(tensorflow):
    data = (tensorflow.folder / "lines.txt").read_bytes()
    assert texts(data) == [line.decode() for line in tensorflow.read["lines"]]


@given(
    st.lists(st.sampled_from([b"", b" \t", b"\r", BOM, b"{}", b" {} ", b"{%b}" % (b" " * 40)])),
    st.sampled_from([b"", b"\n"]),
    st.integers(4, 30),
)
def test_lines_and_their_numbers_do_not_depend_on_where_blocks_end(written, ending, size):
    written = [b"{ }", *written, b"{}"]
    numbered = list(enumerate(written, 1))
    data = b"\n".join(written) + ending
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_HEAD", size)
        patch.setattr(lines, "_SCAN_BLOCK", size + 1)
        assert records(TEXT, data) == numbered
        assert records(JSON, data) == [pair for pair in numbered if b"{" in pair[1]]


def test_blank_lines_at_either_end_of_json_lines_are_skipped():
    assert records(JSON, b"\n \r\n{}\n\n\n ") == [(3, b"{}")]
    assert records(JSON, b"\n\n") == []


@pytest.mark.parametrize("form", [TEXT, JSON], ids=["text", "jsonl"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((CLEAN.encode(e), f"iconv -f {e} ") for e in ("UTF-16", "UTF-16LE", "UTF-16BE")),
        *((CLEAN.encode(e), f"iconv -f {e} ") for e in ("UTF-32", "UTF-32LE", "UTF-32BE")),
        (CLEAN.replace("\n", "\r").encode(), "line 1 with a lone CR"),
        (b"{}\r{}\r\n", "lone CR"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"),
        (b"PK\3\4\x14\0\0\0", "zip archive"),
        (b"PAR1\x15\4\x15", "fl.parquet"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text.*PNG.*binary"),
        (bytes(5000), "binary"),
    ],
    ids=range(13),
)
def test_what_is_not_lines_of_utf8_is_refused_with_the_cause(form, data, message):
    assert_refused(form, data, message)


def test_a_compressed_tar_is_not_taken_for_its_text(tmp_path):
    data = write_tar(tmp_path / "a.tar", {"a.txt": b"a\n"}).read_bytes()
    assert_refused(TEXT, gzip.compress(data), "a tar archive")


@pytest.mark.parametrize("size", [9, 70_000, 1_500_000])
@pytest.mark.parametrize("end", [b"b", b"\n"])
def test_the_limit_on_a_line_is_exact_and_counts_its_ending(monkeypatch, size, end):
    data = b"a\n" + b"b" * (size - 1) + end + b"c\n" * (end == b"\n")
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", str(size))
    assert len(texts(data)[1]) == size - (end == b"\n")
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", str(size - 1))
    assert_refused(TEXT, data, "line at byte 2 has more .* FEEDLINE_MAX_RECORD_SIZE")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"a": 1}, indent=2).replace("\n", "\r\n"), "many lines.*jq"),
        ("<!DOCTYPE html>\n<html>", "web page"),
    ],
)
def test_json_of_another_layout_is_refused_with_the_fix(text, message):
    assert_refused(JSON, text.encode(), message)


@pytest.mark.parametrize(
    ("form", "line", "message"),
    [
        (TEXT, "café au lait".encode("latin-1"), r"not UTF-8.*\\xe9.*at byte 3.*iconv"),
        (TEXT, bytes(9) + b"ter a crash", "NUL byte"),
        (JSON, '{"a": "é"}'.encode("latin-1"), "not UTF-8"),
        (JSON, b"[1, 2]", "not a JSON object"),
        (JSON, b"null", "not a JSON object"),
        (JSON, b'{"a": "cut', "Unterminated string starting at column 7"),
        (JSON, b"{'a': 1}", "double quotes at column 2"),
        (JSON, b"{}{}", "Extra data"),
        (JSON, b"{},", "Extra data"),
        (JSON, b'{"a": %b}' % (b"9" * 5000), "digits"),
        (JSON, b'{"a": %b}' % (b"[" * 100_000), "FEEDLINE_MAX_NESTING"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_a_bad_sample_with_its_number(form, line, message):
    found = records(form, b"{}\n" * 200 + b"\n" + line + b"\n{}\n")
    with pytest.raises(SampleError, match=message) as raised:
        form.parse(found)
    row = raised.value.row
    assert form.describe(row, found[row]) == "line 202"


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_names_the_file_and_the_line(tmp_path, stream):
    (tmp_path / "a.jsonl").write_text("{}\n\n{\n")
    with pytest.raises(fl.FeedlineError, match=r"line 3 of .*a\.jsonl.*not JSON"):
        run(fl.jsonl(tmp_path, stream=stream))


def test_what_python_writes_is_read_exactly(tmp_path):
    value = {"nan": math.nan, "inf": -math.inf, "big": 2**64 + 1, "half": "\ud83d", "x": 0.1}
    written = [value, {"big": -(10**40)}]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, written)))
    for workers in (0, 1):
        assert repr(run(fl.jsonl(tmp_path / "b.jsonl"), workers=workers)) == repr(written)
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": 2**64 + 1}))
    with pytest.raises(fl.FeedlineError, match=r"line 1 .*'id' holds an integer beyond 64 bits"):
        run(fl.jsonl(tmp_path).batch(1))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@given(
    st.dictionaries(st.text(), SCALARS | st.lists(SCALARS, max_size=3), max_size=4), st.booleans()
)
def test_objects_are_those_that_json_reads(value, escaped):
    line = json.dumps(value, ensure_ascii=escaped).encode()
    assert repr(parsed(JSON, [(1, line)])) == repr([value])


def test_objects_batch_by_their_keys(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1, "m": {"v": [1, 2]}}\n{"m": {"v": [3, 4]}, "n": 2}')
    expected = {"n": np.array([1, 2]), "m": {"v": np.array([[1, 2], [3, 4]])}}
    assert frozen(run(fl.jsonl(tmp_path).batch(2))) == frozen([expected])


@pytest.mark.parametrize(("form", "line", "width"), [(TEXT, b"a\n", 5), (JSON, b"{}\n\n", 9)])
def test_ten_million_lines_take_a_few_bytes_each(form, line, width):
    file = io.BytesIO(line * 10**7)
    tracemalloc.start()
    try:
        table = form.index(file, "FILE")
        assert tracemalloc.get_traced_memory()[1] < 2 * width * 10**7 + 40e6
    finally:
        tracemalloc.stop()
    assert table["count"] == 10**7
    assert sum(array.nbytes for array in table.values()) < width * 10**7 + 100


def test_offsets_widen_past_four_gibibytes():
    class Far(TextLines):
        def _blocks(self, file, path, size):
            return iter([(0, b"a\n"), (2**32 - 2, b"b\nc\n")])

    picks = Picks(
        [Far().index(None, "FILE")], [File("FILE", 0, "")], np.array([2]), np.array([1, 2])
    )
    assert picks.end_to_end().by_file() == [[(2**32 - 2, 2), (2**32, 2)]]


def test_a_stream_reads_little_ahead():
    pipe = Pipe(b"line\n" * 10**6)
    next(TEXT.records(pipe, "FILE"))
    assert pipe.rest.tell() < 100_000


def test_the_kernel_and_python_agree_on_any_line():
    rng = random.Random(0)
    pieces = [b"a", b"\r", b" ", b"\0", b"\xef", b"\xed\xa0\x80", *map(str.encode, "\ufeffé😀")]
    for _ in range(2000):
        line = b"".join(rng.choices(pieces, [9, 9, 2, 1, 1, 1, 9, 2, 2], k=rng.randrange(6)))
        try:
            expected = [{"text": "a"}, {"text": decode_line(line)}]
        except SampleError as error:
            with pytest.raises(SampleError, match=re.escape(str(error))) as raised:
                parsed(TEXT, [(1, b"a"), (2, line)])
            assert raised.value.row == 1
        else:
            assert parsed(TEXT, [(1, b"a"), (2, line)]) == expected


def test_an_index_knows_its_file():
    assert digest(TEXT, b"a\nb\n") != digest(TEXT, b"a\nc\n")
    table = TEXT.index(io.BytesIO(b"abc\nd\n"), "FILE")
    # The last two have the sum that the index holds.
    for other in (b"abd\n", b"a\nb\n", b"abc\t", b"\xc3c\n\n", b"abd\t"):
        with pytest.raises(fl.FeedlineError, match="FILE is not what it was"):
            picked(TEXT, table, [0], other)


def test_a_folder_stands_for_its_data_and_not_its_descriptions(tmp_path):
    data = ["a.JSONL", "b.ndjson", "c4-train.00000-of-00001.json.gz", "part-00000-c000.json"]
    for name in [*data, "dataset_info.json", "README.md", "_SUCCESS", "d.txt", "e.txt.zst"]:
        (tmp_path / name).write_text(json.dumps({"name": name}))
    assert [sample["name"] for sample in run(fl.jsonl(tmp_path))] == data
    assert len(fl.text_lines(tmp_path)) == 2
