import gzip
import json
import random

import pytest

import feedline as fl
from feedline.formats import json_array
from support import run


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    indexed = run(fl.jsonl(path))
    assert run(fl.jsonl(path, stream=True)) == indexed
    return indexed


@pytest.mark.parametrize("block", [1, 2, 7, 1 << 18])
def test_items_are_what_json_reads_wherever_a_block_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_array, "_BLOCK", block)
    draw = random.Random(block)
    texts = ["".join(draw.choices('\\\\"[]{},é\n', k=draw.randrange(9))) for _ in range(25)]
    items = [{"text": text, "more": [{text: [n]}, []]} for n, text in enumerate(texts)]
    for indent in (None, 2):
        text = json.dumps(items, indent=indent, ensure_ascii=False)
        assert read(tmp_path / f"{indent}.json", f"\ufeff {text}\r\n") == items


def test_arrays_and_lines_are_shuffled_together_from_a_url(tmp_path, publish):
    items = [{"id": n} for n in range(30)]
    (tmp_path / "0.json").write_text(json.dumps(items[:10])[:-1] + ",]")
    (tmp_path / "1.json").write_text("\n\n".join(map(json.dumps, items[10:20])))
    (tmp_path / "2.json").write_bytes(gzip.compress(json.dumps(items[20:], indent=1).encode()))
    (tmp_path / "3.json").write_text("[ ]")
    data = fl.jsonl(publish("http", tmp_path) + "/{0..3}.json")
    assert run(data) == items
    (batch,) = run(data.shuffle().batch(30))
    assert batch["id"].tolist() == [each["id"] for each in run(fl.source(items).shuffle())]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"a": 1}, {"a": 2', "cut short.*within its JSON array"),
        ('[{"a": 1}]\n[{"a": 2}]', "array ends at byte 9, but .* follows"),
        ('[{"a": 1}, 5]', "item 1 of .*not a JSON object"),
        ('[{"a": 1},, {"a": 2}]', "item 1 of .*not JSON"),
        ('[{"a": 1} {"a": 2}]', "item 0 of .*not JSON"),
        ('[{"a": "%s"}]' % ("x" * 200), "item 0 has 209 bytes.*FEEDLINE_MAX_RECORD_SIZE"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals(tmp_path, monkeypatch, text, words, stream):
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "100")
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(fl.FeedlineError, match=words):
        run(fl.jsonl(path, stream=stream))
