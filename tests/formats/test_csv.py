import csv
import gzip
import io
import math
import random

import numpy as np
import pandas as pd
import pytest
import xxhash

import feedline as fl
from feedline.formats import csv_scan, csv_text, csv_types
from support import frozen, run

CLEAN = 'name,count,score\n"Ada, é",3,0.5\n007,1200,-2.25\n'
ROWS = [
    {"name": "Ada, é", "count": 3, "score": 0.5},
    {"name": "007", "count": 1200, "score": -2.25},
]


@pytest.fixture
def rows(tmp_path_factory):
    def read(*texts, on_error="raise", **options):
        folder = tmp_path_factory.mktemp("csv")
        for n, text in enumerate(texts):
            (folder / f"{n}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(fl.csv(folder, **options), on_error=on_error)

    return read


@pytest.mark.parametrize(
    ("scheme", "written"),
    [("disk", {}), ("http", {"sep": "\t", "quoting": 1}), ("disk", {"sep": ";", "decimal": ","})],
)
def test_rows_are_what_pandas_wrote_and_reads(tmp_path, publish, monkeypatch, scheme, written):
    monkeypatch.setattr(csv_text, "_BLOCK_BYTES", 4099)
    monkeypatch.setattr(csv_scan, "_BLOCK_CELLS", 500)
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "text": ["x" + "".join(draw.choice(list('a ,;\t"\n\\é'), n % 9)) for n in range(300)],
            "whole": draw.integers(-(2**63), 2**63, 300),
            "real": draw.normal(size=300) * 10.0 ** draw.integers(-200, 200, 300),
            "gaps": np.where(draw.random(300) < 0.2, np.nan, 2.0),
            "truth": draw.random(300) < 0.5,
        }
    )
    frame.to_csv(path := tmp_path / "a.csv", **written)
    theirs = pd.read_csv(path, **written)
    (batch,) = run(fl.csv(publish(scheme, path)).shuffle().batch(300))
    assert list(batch) == list(theirs)
    theirs = theirs.iloc[batch["Unnamed: 0"]]
    assert batch.pop("text") == theirs["text"].tolist()
    assert frozen(batch) == frozen({name: theirs[name].to_numpy() for name in batch})


def test_the_scan_cuts_rows_as_the_csv_module_that_reads_them_does(monkeypatch):
    monkeypatch.setattr(csv_text, "_HEAD_BYTES", 3)
    monkeypatch.setattr(csv_text, "_BLOCK_BYTES", 1)
    draw, refusals = random.Random(0), 0
    for _ in range(1000):
        text = "".join(draw.choices('a,,"" \t\r\n', k=draw.randrange(14)))
        layout = csv_text.Layout(",", draw.random() < 0.8, draw.random() < 0.3, [""] * 14)
        theirs, ours, line = [], [], 1
        try:
            for row in (reader := layout.rows(io.StringIO(text, newline=""))):
                theirs.append((line, [cell.strip(" \t").replace('"', "") for cell in row or [""]]))
                line = reader.line_num + 1
        except csv.Error:
            theirs.append("refused")
        source = csv_text.Text(io.BytesIO(text.encode()), "a.csv", xxhash.xxh3_128())
        try:
            while rows := source.rows(layout, 2):
                for row, width in enumerate(rows.widths):
                    cells = [rows.texts(n, [row])[0].replace('"', "") for n in range(width)]
                    ours.append((rows.lines[row], cells))
        except fl.FeedlineError:
            ours.append("refused")
            refusals += 1
        assert ours == theirs, (text, layout)
    assert 100 < refusals < 500


@pytest.mark.parametrize(
    "last", ["007", "0.5", "1.", "-", "1.234.567", "9" * 19, "NA", "1e3", "+4915112345678"]
)
def test_the_last_of_many_cells_counts_as_much_as_in_a_file_of_its_own(rows, last):
    many = "id,v\n" + "".join(f"1,{n}\n" for n in [*range(-120, 120), 10**18])

    def outcome(*texts):
        try:
            return repr(rows(*texts)[-2:])
        except csv_types.AmbiguousError:
            return "ambiguous"

    assert outcome(f"{many}1,{last}\n") == outcome(many, f"id,v\n1,{last}\n")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (gzip.compress(CLEAN.encode(), mtime=0), {}),
        ("\n,,\n" + CLEAN.replace("\n", ",,\n,,\n \n"), {}),
        (CLEAN.replace("0.5\n", "0.5\n\ufeffname,count,score\n"), {}),
        ('name, count, score\n"Ada, é", 3, 0.5\n007, 1200 , -2.25\n', {}),
        ("sep=;\nname;count;score\nAda, é;3;0,5\n007;1200;-2,25\n", {}),
        ("name|count|score\nAda, é|3|.5\n007|+1200|-225e-2\n", {}),
        ("name;count;score\nAda, é;3;0,5\n007;1.200;-2,25\n", {"decimal": ","}),
        (CLEAN.replace("1200", '"1,200"'), {"decimal": "."}),
        (CLEAN.replace("1200", "1\xa0200").replace("-2.2", "\u22122.\uff12"), {}),
        (CLEAN.replace("0.5", "50%").replace("-2.25", "($2.25)"), {"types": {"score": float}}),
        (CLEAN.replace("score\n", "score\n,pcs,m\n") + "Total,1203,\n", {"skip_lines": [2, 5]}),
        (CLEAN, {"header": ["name", "count", "score"]}),
        ('Report "one\n\n' + CLEAN, {"skip_lines": 1}),
        (CLEAN.partition("\n")[2], {"header": ["name", "count", "score"]}),
    ],
)
def test_files_as_people_save_them(rows, text, options):
    assert frozen(rows(text, **options)) == frozen(ROWS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2.5"], [1.0, 2.5]),
        (["1", "NA"], [1.0, math.nan]),
        (["1", "x"], ["1", "x"]),
        (["12", "007"], ["12", "007"]),
        (["NA", "", "DE"], ["NA", "", "DE"]),
        (["+4915112345678"], ["+4915112345678"]),
        (["1", str(2**63)], ["1", str(2**63)]),
        (["", str(2**53 + 1)], ["", str(2**53 + 1)]),
        (["1_000", "١٢", "12e345"], ["1_000", "١٢", "12e345"]),
        (["1.2.3", "1.5"], ["1.2.3", "1.5"]),
        (["1", "#DIV/0!"], [1.0, math.nan]),
        (["TRUE", "false"], [True, False]),
        (["TRUE", ""], [1.0, math.nan]),
        (["inf", "-1"], [math.inf, -1.0]),
    ],
)
def test_a_column_has_one_type_in_all_files(rows, cells, values):
    texts = [f"id,v\n1,{cell}\n" if n % 2 else f"v;id\n{cell};1\n" for n, cell in enumerate(cells)]
    assert repr(rows(*texts)) == repr([{"v": value, "id": 1} for value in values])


def test_options(rows):
    found = rows(CLEAN, "count\n5\n", fields={"n": "count"}, types={"count": str})
    assert found == [{"n": "3"}, {"n": "1200"}, {"n": "5"}]
    assert rows('a\tb\n"Hi" there\t1\n', quotes=False) == [{"a": '"Hi" there', "b": 1}]
    assert rows("land,2020\nPeru,5\n", header=True) == [{"land": "Peru", "2020": 5}]
    assert rows('a\nx\n\n""\na\n') == [{"a": "x"}, {"a": ""}, {"a": "a"}]
    assert rows("a\n" + "x" * 200_000) == [{"a": "x" * 200_000}]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["Report\n" + CLEAN], "line 2 has 3 cells.*skip_lines="),
        (["Report;;\na;b;c\n1;2;3\n"], "skip_lines="),
        (["Report\na;b\n1;2\n"], "skip_lines="),
        (["a.jpg,3\nb.jpg,4\n"], r"header=\[...\]"),
        (["a.jpg,cat\nb.jpg,cat\n"], r"header=\[...\]"),
        (["a.jpg,cat\nb.png,dog\nc.jpg,owl\n"], r"header=\[...\]"),
        (["one.wav\ntwo.wav\n"], r"header=\[...\]"),
        (["s3://pets/a,cat\ns3://pets/b,dog\n"], r"header=\[...\]"),
        (["19-198-0001|YES\n19-198-0002|NO\n"], r"header=\[...\]"),
        (["good,I liked it a lot\nbad,It was far too long\n"], r"header=\[...\]"),
        (["Hi\t你好。\nBye\t再见。\n"], r"header=\[...\]"),
        (['a,b\n1,"2\n3,4\n'], "starts on line 2 has a quote.*quotes=False"),
        (['a,b\n1,"1,234"\n'], "'b' has values such as '1,234' on line 2 of .*decimal="),
        (["a;b\n1;1.234\n"], "'1.234' on line 2.*decimal="),
        (["a\tb\nx\t8,20\n"], "types={'b': str}"),
        (["a,b;c\n1,2;3\n"], "delimiter="),
        (["a,b\n1,2.5\n2,(3.5)\n"], r"'\(3.5\)' on line 3 .*types={'b': float}"),
        (["a,b\n1,$2\n"], "may be amounts"),
        (["a,b\n,kg\nx,1\ny,2\nz,3\n"], r"row of units.*skip_lines=\[2\]"),
        ([CLEAN + "Total,1203,\n"], r"line 4 looks like a total.*skip_lines=\[4\]"),
        (["# a\n# b\n" + CLEAN], "line 5 has 3 cells.*skip_lines="),
        (["a,a\n1,2\n"], "2 columns named 'a'"),
        (["a,b\n1,2\n", "a\n1\n"], "1.csv has no columns named 'b'"),
        ([CLEAN.encode("utf-16")], "iconv"),
        ([CLEAN.encode("latin-1")], "line 2 of .*not UTF-8"),
        ([CLEAN + "x,1"], "line 4 of .*has 2 cells"),
        (['[{"a": 1, "b": 2}]'], "fl.jsonl"),
        ([b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml"], "workbook"),
        (["," * 100_000 + "a\n"], "100,001 columns"),
        (["a,b\n"], "no samples"),
    ],
)
def test_refusals(rows, texts, words):
    with pytest.raises(fl.FeedlineError, match=words):
        rows(*texts)


@pytest.mark.parametrize(
    "text",
    [
        "file.name,City/State,sha256\na.jpg,Austin/TX,12ab34\n",
        "Do you like it?,No.,review text\nyes,one,It was far too long.\n",
    ],
)
def test_odd_names_are_a_header_above_cells_of_other_forms(rows, text):
    assert rows(text) == [dict(zip(*(line.split(",") for line in text.splitlines()), strict=True))]


def test_a_header_is_no_sample_when_other_names_are_given(rows):
    text = "x,y\n" + "a,1\n" * 3
    with pytest.raises(fl.FeedlineError, match=r"as a header does.*skip_lines=\[1\]"):
        rows(text, header=["a", "b"])
    assert rows(text, header=["a", "b"], skip_lines=[1]) == [{"a": "a", "b": 1}] * 3


def test_stray_quotes_in_a_tsv_swallow_no_rows(rows):
    text = 'a\tb\n"Hi\t1\nok\t0\nsaid so"\t0\n'
    with pytest.raises(fl.FeedlineError, match=r"3 lines from line 2 on.*quotes=False"):
        rows(text)
    assert [row["a"] for row in rows(text, quotes=False)] == ['"Hi', "ok", 'said so"']
    assert rows(text, quotes=True) == [{"a": "Hi\t1\nok\t0\nsaid so", "b": 0}]
    assert rows('a\tb\n"two\nlines"\t0\n') == [{"a": "two\nlines", "b": 0}]


def test_a_bad_row_changes_no_type_and_can_be_skipped(rows):
    found = rows(CLEAN + "Smith, Jo,4,1.5\n", on_error="replace")
    assert frozen(found[:2]) == frozen(ROWS) and found[2] in ROWS
    with pytest.raises(fl.FeedlineError, match=r"line 2 of .*'Ada, é', which is no int"):
        rows(CLEAN, types={"name": int})
