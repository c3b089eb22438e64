"""A measuring pass is made once, and made again whenever its answer could have changed."""

import datetime
import functools
import io
import json
import os
import random
import sys

import pytest

import feedline as fl
from feedline.core import progress
from support import counter, ids, numbers, python, run

EVERY = list(range(12))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def measured(tmp_path):
    """A function to map, and one that says which samples a loader's start takes through it."""
    noting, notes = counter(path := tmp_path / "notes")

    def at_start(data, **options):
        path.unlink(missing_ok=True)
        with fl.Loader(data, workers=0, **options) as loader:
            len(loader)
        return notes()

    return noting, at_start


def write_documents(path, numbers, size):
    path.write_text("".join(json.dumps({"id": n, "x": [n] * size}) + "\n" for n in numbers))
    return path


def kept(data, **options):
    return [n for batch in ids(run(data.batch(99), **options)) for n in batch]


@pytest.mark.parametrize(
    "then",
    [
        lambda data: data.filter(lambda sample: sample["id"] % 2).batch(1),
        lambda data: data.pack("x", 3).batch(1),
        lambda data: data.bucket("x", max_total=8, max_size=4, pad={"x": 0}, remainder="drop"),
        lambda data: data.pack("x", 3).filter(lambda row: row["x"][0] % 2).batch(1),
    ],
)
def test_only_a_changed_file_is_measured_again(tmp_path, measured, then, monkeypatch):
    noting, at_start = measured
    files = [write_documents(tmp_path / f"{n}.jsonl", range(*n), 3) for n in [(4,), (4, 12)]]
    data = then(fl.jsonl(files).map(noting))
    at_first = at_start(data)
    assert set(at_first) == set(EVERY)
    assert at_start(data) == at_start(data, rank=1, world_size=2) == []
    write_documents(files[1], range(4, 12), 2)
    is_twice = len(at_first) > 12  # A filter of rows, which all change with a pack's lengths.
    assert set(at_start(data)) == set(EVERY if is_twice else EVERY[4:])
    from_cache = fl.Loader(data, workers=0).state_dict()
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    assert from_cache == fl.Loader(data, workers=0).state_dict()


def test_other_code_values_or_seeds_are_measured_again():
    def below(limit):
        return numbers(12).filter(lambda sample: sample["id"] < limit)

    assert [kept(below(limit)) for limit in (3, 5, 3)] == [EVERY[:3], EVERY[:5], EVERY[:3]]
    assert kept(numbers(12).filter(lambda sample: sample["id"] > 9)) == [10, 11]
    halved = numbers(12).filter(lambda sample: random.random() < 0.5)
    assert kept(halved, seed=1) != kept(halved, seed=2)


@pytest.mark.parametrize("maxsize", [None, 4])
@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_file_that_a_function_remembers_counts_for_every_pass(tmp_path, maxsize, is_read_first):
    path = tmp_path / "wanted"

    def start():
        vars(sys.modules[__name__]).update(wanted=functools.lru_cache(maxsize)(read))
        wanted.__qualname__ = "wanted"
        if is_read_first:
            wanted(path)
        parts = [numbers(n).filter(lambda sample: sample["id"] == wanted(path)) for n in (4, 5)]
        return kept(fl.concat(parts))

    for number in (1, 3):
        path.write_text(str(number))
        assert start() == [number, number]


def read(path):
    return int(path.read_text())


wanted = read


def test_what_cannot_be_known_is_not_kept(measured):
    noting, at_start = measured
    data = numbers(12).map(noting)
    unknown = [
        (data.filter(lambda sample: datetime.date.today().year), {}),
        (data.filter(lambda sample: sample["id"] or not os.system("true")).take(1), {}),
        (data.filter(bool), {"worker_init": int}),
    ]
    for filtered, options in unknown:
        assert at_start(filtered, **options) == at_start(filtered, **options) == EVERY


def test_a_bad_sample_is_met_in_every_run(measured, caplog):
    noting, at_start = measured
    data = numbers(12).map(noting).filter(lambda sample: 1 / int(sample["id"]))
    at_start(data, on_error="replace")
    caplog.clear()
    assert set(at_start(data, on_error="replace")) == set(EVERY[:4])  # Its block.
    assert "Left out sample 0" in caplog.text
    with pytest.raises(fl.FeedlineError, match="sample 0"):
        at_start(data)


def test_a_value_that_is_mended_after_a_failed_pass_counts():
    limit = [5]

    data = numbers(12).filter(lambda sample: 1 / (limit[0] - int(sample["id"])) > 0)
    with fl.Loader(data, workers=0) as loader:
        with pytest.raises(fl.FeedlineError, match="sample 5"):
            len(loader)
        limit[0] = 2.5
        assert len(loader) == 3


def test_ranks_that_start_together_measure_each_sample_once(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "import sys, time, feedline as fl\n"
        "def keep(n):\n"
        "    time.sleep(0.005)\n"
        "    print(n, flush=True)\n"
        "    return n % 2\n"
        "data = fl.source(range(64)).filter(keep)\n"
        "assert len(fl.Loader(data, workers=0, rank=int(sys.argv[1]), world_size=2)) == 16\n"
    )
    with python(script, 0) as first, python(script, 1) as second:
        printed = first.communicate()[0] + second.communicate()[0]
    assert sorted(map(int, printed.split())) == list(range(64))


def test_the_first_rank_shows_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    for rank in range(2):
        monkeypatch.setattr(sys, "stderr", shown := Terminal())
        run(numbers(12).filter(bool), rank=rank, world_size=2)
        assert ("Measuring" in shown.getvalue()) == (rank == 0)
