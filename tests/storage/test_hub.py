"""hf://, on a mock for the hub's limits and faults, and on a public model's files."""

import contextlib
import io
import itertools
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import feedline as fl
from feedline.core.job_store import JobStore
from feedline.loader import revisions
from feedline.storage import files, hub_names
from feedline.storage.remote import replies, web
from storage.hub_mock import Hub
from support import ids, run

SET = "hf://datasets/lab/set"


def shards(start=0, name="data/{}.jsonl", padding=0):
    def line(n):
        return json.dumps({"id": start + n, "text": "x" * padding}) + "\n"

    return {name.format(s): "".join(map(line, range(8 * s, 8 * s + 8))).encode() for s in range(5)}


def zipped(contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with contextlib.closing(Hub()) as mock:
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setattr(replies, "FIRST_PAUSE", 0.001)
        yield mock


def test_every_way_to_name_files(hub):
    old = hub.push(shards(100), "refs/convert/parquet")
    hub.push(shards(200), "a/b")
    hub.push(shards() | {"README.md": b"", "odd/a b#?%.txt": b"1\n", "odd/empty.txt": b""})
    for name in ("", "/", "/data", "/data/*.jsonl", "@main/**/*.jsonl", "/data/{0..4}.jsonl"):
        assert ids(run(fl.jsonl(SET + name))) == list(range(40))
    for revision, first in {"refs/convert/parquet": 100, old: 100, "a%2Fb": 200}.items():
        assert ids(run(fl.jsonl(f"{SET}@{revision}/data", stream=True).take(1))) == [first]
    assert run(fl.text_lines(f"{SET}/odd")) == [{"text": "1"}]


@pytest.mark.parametrize("name", ["data/{}.jsonl", "small{}.jsonl"])
def test_a_shuffle_resolves_each_file_once_and_with_no_range(name, hub):
    hub.push(shards(name=name, padding=20_000))
    data = fl.jsonl(f"{SET}/{name.format('*')}").shuffle().batch(4)
    assert sorted(itertools.chain(*ids(run(data)))) == list(range(40))
    assert len(hub.resolves) == 5 and not any(seen.range for seen in hub.at_hub)
    hub.key, hub.faults = "second", [503, 500]
    assert sorted(itertools.chain(*ids(run(data, seed=1)))) == list(range(40))
    assert len(hub.resolves) == (5 if "small" in name else 10)


@pytest.mark.parametrize("kind", ["indexed", "stream", "list file", "root", "zip"])
def test_a_run_and_its_state_keep_their_commit(kind, hub, tmp_path):
    def push(start):
        contents = shards(start)
        return hub.push(contents | {"all.zip": zipped(contents)})

    def first_id(sample):
        return json.loads(sample["file"].splitlines()[0])

    (tmp_path / "list").write_text("".join(f"{SET}/{name}\n" for name in shards()))
    named = fl.source([{"file": name} for name in shards()])
    data = {
        "indexed": fl.jsonl(f"{SET}/data").shuffle(),
        "stream": fl.jsonl(f"{SET}/data", stream=fl.Streaming(open_files=1, block_size=2)),
        "list file": fl.jsonl(fl.file_list(tmp_path / "list")),
        "root": named.read("file", root=SET).map(first_id),
        "zip": named.read("file", root=f"{SET}/all.zip").map(first_id),
    }[kind]
    commit, expected = push(0), ids(run(data))
    with fl.Loader(data, workers=1 if kind == "root" else 0) as loader:
        head = [next(samples := iter(loader)), next(samples)]
        state = json.loads(json.dumps(loader.state_dict()))
        push(100)
        assert ids([*head, *samples]) == expected and commit in state["commits"]
    with fl.Loader(data, workers=0) as loader:
        newer = loader.state_dict()  # As torch.distributed.checkpoint asks before it loads.
        with pytest.raises(fl.FeedlineError, match="another loader"):
            loader.load_state_dict({**state, "fingerprint": {}})
        assert min(ids(loader)) == 100
        loader.load_state_dict(state)
        assert ids(loader) == expected[2:] and loader.state_dict()["commits"] == state["commits"]
        with pytest.raises(fl.FeedlineError, match="different commits"):
            loader.load_state_dict([state, newer])
        with pytest.raises(fl.FeedlineError, match="not a loader's state"):
            loader.load_state_dict({**state, "commits": f'{{"{SET}@main": "../x"}}'})


def test_ranks_take_the_commit_that_the_first_found(hub, monkeypatch):
    def compare_set(key, _, value):
        return values.setdefault(key, value.encode())

    values, store = {}, JobStore(SimpleNamespace(compare_set=compare_set), 0, 2)
    monkeypatch.setattr(revisions, "job_store", lambda: store)
    found = []
    for rank in (0, 1):
        hub.push(shards(100 * rank))
        found += ids(run(fl.jsonl(SET), rank=rank, world_size=2))
    assert sorted(found) == list(range(40))


def test_the_token_goes_to_the_hub_alone(hub, tmp_path, monkeypatch):
    hub.push(shards() | {"small.jsonl": b'{"id": 40}'})
    hub.token, data = "hf_secret_of_the_test", fl.jsonl(SET)
    with pytest.raises(fl.FeedlineError, match=r"gated.*HF_TOKEN"):
        run(data)
    for wrong, words in {"hf_wrong_secret": "gated", "hf_secret\r\nX: y": "odd characters"}.items():
        monkeypatch.setenv("HF_TOKEN", wrong)
        with pytest.raises(fl.FeedlineError, match=words) as raised:
            run(data)
        assert "secret" not in str(raised.value)
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(f"{hub.token}\n")
    with fl.Loader(data, workers=0) as loader:
        assert sorted(ids(loader)) == list(range(41)) and "secret" not in str(loader.state_dict())
    assert hub.at_store and not any(seen.authorization for seen in hub.at_store)


def test_the_rate_limit_is_waited_out(hub, monkeypatch, caplog):
    monkeypatch.setenv("FEEDLINE_IO_RETRIES", "2")
    monkeypatch.setattr(web, "_ROUNDING", 0.3)  # The wait must outlast a window of the mock.
    contents = {f"{n}.bin": b"%d" % n for n in range(12)}
    hub.push(contents)
    hub.quota, hub.window = 3, 0.1
    assert files.read_files([f"{SET}/{name}" for name in contents]) == list(contents.values())
    assert len(hub.resolves) - hub.refused == 12 and hub.refused <= 9 + 6 + 3
    hub.push({"new.bin": b"new"}, "new")
    hub.quota = 0
    with pytest.raises(fl.FeedlineError, match="rate limit has let nothing through"):
        files.read_files([f"{SET}@new/new.bin"])
    assert "rate limit is reached" in caplog.text


def test_the_wait_is_the_one_that_the_header_gives(hub, monkeypatch):
    from feedline.storage.remote import hub_requests

    def sleep(seconds):
        slept.append(seconds)
        hub.quota = None if seconds else hub.quota

    hub.push({"a": b"a"})
    hub.quota, hub.window, slept = 0, 300, []
    monkeypatch.setattr(hub_requests, "_closed_until", {True: 0, False: 0})
    monkeypatch.setattr(hub_requests.time, "sleep", sleep)
    assert files.read_files([f"{SET}/a"]) == [b"a"]
    assert 200 < max(slept) <= 301 and hub.refused == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf://lab/set/data/*.jsonl", "private or does not exist.*hf://datasets/"),
        ("hf://datasets/lab", "does not name a repository"),
        ("hf://datasets/lab/*/a.jsonl", "does not name a repository"),
        (f"{SET}@gone/data", "no such revision"),
        (f"{SET}/gone.jsonl", "does not exist on the hub"),
        (f"{SET}/data/*.json", "No file matches"),
    ],
)
def test_a_wrong_name_is_explained(name, words, hub):
    hub.push(shards())
    with pytest.raises(fl.FeedlineError, match=words):
        run(fl.jsonl(name))


def test_names_and_a_public_models_file_are_as_the_hubs_own_client_has_them():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import parse_hf_uri

    for name in ("a/b/c@d", "models/a/b@v1.0", "spaces/a/b@refs/pr/3/x/y", "datasets/a/b@x%2Fy/z"):
        uri = parse_hf_uri(f"hf://{name}")
        theirs = f"{uri.type}s", uri.id, uri.revision or "main", uri.path_in_repo
        assert hub_names.parse(f"hf://{name}") == theirs
    text = Path(hf_hub_download("openai-community/gpt2", "merges.txt")).read_text()
    data = fl.text_lines("hf://openai-community/gpt2/m*.txt").shuffle().take(50)
    assert run(data) == run(fl.source([{"text": t} for t in text.splitlines()]).shuffle().take(50))
