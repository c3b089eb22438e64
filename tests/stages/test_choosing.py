"""filter, concat, read, and shuffling in windows of files."""

import gzip
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.order.keys import root_key
from feedline.order.windows import WindowShuffle
from feedline.planning import survey
from support import counter, frozen, ids, numbers, run, write_tar


def is_even(sample):
    return sample["id"] % 2 == 0


def with_draw(sample):
    return {**sample, "draw": random.random()}


def test_a_filter_keeps_data_indexed(anywhere):
    data = numbers(50).shuffle().filter(is_even).filter(lambda s: s["id"] > 1).batch(global_size=8)
    assert len(data) == 3
    with fl.Loader(data, **anywhere) as loader:
        one, two = ids(loader), ids(loader)
    assert one != two
    assert sorted(np.ravel(one)) == sorted(np.ravel(two)) == list(range(2, 50, 2))
    halves = [ids(run(data, rank=rank, world_size=2)) for rank in (0, 1)]
    assert [left + right for left, right in zip(*halves, strict=True)] == one


def test_a_filter_chooses_once_while_augmentation_before_it_changes():
    samples = run(numbers(100).map(with_draw).filter(lambda s: s["draw"] < 0.5), epochs=2)
    one, two = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    assert ids(one) == ids(two)
    assert max(s["draw"] for s in one) < 0.5 < max(s["draw"] for s in two)


def test_a_filter_sees_only_the_stages_before_it():
    data = numbers(10).take(7).filter(is_even).map(lambda s: {"id": s["id"] + 1}).skip(1).repeat(2)
    assert ids(run(data)) == [3, 5, 7] * 2
    assert ids(run(numbers(5).repeat().filter(is_even).take(4))) == [0, 2, 4, 0]


def test_a_filter_after_a_changing_choice_gives_a_stream():
    chosen = numbers(100).shuffle().take(20)
    epochs = ids(run(chosen.filter(is_even).batch(20), epochs=3))
    assert all(0 < len(epoch) < 20 and not any(n % 2 for n in epoch) for epoch in epochs)
    assert len({frozenset(epoch) for epoch in epochs}) == 3


def test_a_state_is_refused_by_a_filter_that_keeps_other_samples():
    state = fl.Loader(numbers(10).filter(is_even), workers=0).state_dict()
    fl.Loader(numbers(10).filter(lambda s: not s["id"] & 1), workers=0).load_state_dict(state)
    with pytest.raises(fl.FeedlineError, match="keep the same samples"):
        fl.Loader(numbers(10).filter(lambda s: s["id"] & 1), workers=0).load_state_dict(state)


@pytest.mark.parametrize("name", [None, "even"])
def test_verdicts_outlive_a_run(tmp_path, name):
    noting, noted = counter(tmp_path / "notes")
    for _ in range(2):
        data = numbers(10).filter(lambda sample: is_even(noting(sample)), name=name)
        assert ids(run(data, epochs=2)) == [0, 2, 4, 6, 8] * 2
    assert noted() == list(range(10))


def test_concat_keeps_each_parts_own_stages(anywhere):
    low = numbers(6).shuffle().map(with_draw)
    high = numbers(9).map(lambda s: {"id": s["id"] + 10}).filter(is_even).map(with_draw)
    data = fl.concat([low, fl.concat([numbers(0), high.repeat(2)]), low])
    samples = run(data, **anywhere)
    assert len(data) == 22
    assert sorted(ids(samples[:6])) == sorted(ids(samples[16:])) == list(range(6))
    assert ids(samples[6:16]) == [10, 12, 14, 16, 18] * 2
    assert len({sample["draw"] for sample in samples}) == 22
    mixed = data.shuffle().batch(22)
    (batch,) = run(mixed, **anywhere)
    assert frozen([batch]) == frozen(run(mixed))
    assert sorted(batch["draw"]) == sorted(sample["draw"] for sample in samples)


def test_an_error_in_a_concat_names_the_part():
    bad = numbers(3).map(lambda sample: {"id": 1 // (int(sample["id"]) - 2)})
    with pytest.raises(fl.FeedlineError, match="sample 2 of concat's dataset 1"):
        run(fl.concat([numbers(3), bad]).batch(6))


def test_read_replaces_names_by_bytes(tmp_path, anywhere):
    for name in ("a", "b é"):
        (tmp_path / name).write_text(name)
    names = [{"file": "a"}, {"file": b"a"}, {"file": str(tmp_path / "b é")}]
    (batch,) = run(fl.source(names).read("file", root=tmp_path).batch(3), **anywhere)
    assert batch == {"file": [b"a", b"a", "b é".encode()]}


def test_read_runs_no_command_and_never_replaces_a_missing_file(tmp_path):
    with pytest.raises(fl.FeedlineError, match=r"sample 0.*pipe: command"):
        run(fl.source([{"file": f"pipe:touch {tmp_path}/ran"}]).read("file"))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(fl.FeedlineError, match="absent"):
        run(fl.source([(__file__,), ("absent",)]).read(0), on_error="replace")


@given(st.lists(st.integers(1, 8), min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 99))
def test_a_window_shuffle_is_a_permutation_within_windows(sizes, window, seed):
    bounds = np.cumsum([0, *sizes]).astype(np.uint64)
    positions = np.arange(sum(sizes), dtype=np.uint64)
    order = WindowShuffle(bounds, window, root_key(seed, "test"))[positions]
    assert sorted(order) == list(positions)
    files = (np.searchsorted(bounds, order, side="right") - 1).tolist()
    assert most_open(files) <= window


def most_open(files):
    return max(len(set(files[: n + 1]) & set(files[n:])) for n in range(len(files)))


@pytest.fixture
def twelve_shards(tmp_path):
    for shard in range(12):
        write_tar(
            tmp_path / f"{shard:02}.tar", {f"{n}.id": b"%d" % (shard * 10 + n) for n in range(10)}
        )
    return tmp_path


@pytest.mark.parametrize("choose", [lambda d: d, lambda d: d.split([0.7, 0.3])[0].filter(is_even)])
def test_window_files_mixes_a_few_files_at_a_time(twelve_shards, choose):
    data = choose(fl.webdataset(twelve_shards, fields=["id"]))
    one, two = np.array(ids(run(data.shuffle(window_files=3).batch(120), epochs=2)))
    assert sorted(one) == sorted(two) == sorted(ids(run(data)))
    assert most_open((one // 10).tolist()) == most_open((two // 10).tolist()) == 3
    assert set(one[:8] // 10) != set(two[:8] // 10)


def test_golden_window_order(twelve_shards):
    data = fl.webdataset(twelve_shards, fields=["id"]).shuffle(window_files=2)
    assert ids(run(data.take(8), seed=3)) == [10, 14, 7, 1, 5, 2, 15, 4]


def test_a_large_compressed_set_is_shuffled_in_windows(tmp_path, monkeypatch):
    for n in range(12):
        (tmp_path / f"{n}.txt.gz").write_bytes(gzip.compress(f"{n:02}\n".encode() * 10))
    size = (tmp_path / "0.txt.gz").stat().st_size
    data = fl.text_lines(tmp_path / "*.gz").shuffle()
    assert most_open([sample["text"] for sample in run(data)]) == 12
    monkeypatch.setattr(survey, "_LARGE_PACKED_SET", 6 * size)
    monkeypatch.setattr(survey, "_PACKED_WINDOW", int(3.5 * size))
    assert most_open([sample["text"] for sample in run(data)]) == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.batch(2).filter(bool), "filter before batch"),
        (lambda d: d.batch(2).flat_map(list), "flat_map before batch"),
        (lambda d: d.shuffle().take(2).filter(bool, name="n"), "Leave the name out"),
        (lambda d: run(d.filter(lambda s: np.ones(2))), "sample 0.*filter function.*ambiguous"),
        (lambda d: d.shuffle().shuffle(window_files=2), "Shuffle only once"),
        (lambda d: d.shuffle(window_files=0), "window_files=0"),
        (lambda d: fl.concat(d), "list of datasets"),
        (lambda d: fl.concat([d, d.batch(2)]), "dataset 1 is batched"),
        (lambda d: fl.concat([d.repeat(), d]), "dataset 0 has no end"),
        (lambda d: fl.concat([d.shuffle(), d]).split([0.5, 0.5]), "split before shuffle"),
        (lambda d: run(d.read("id")), "sample 0.*not a path or URL"),
        (lambda d: d.decode_image("id", masks="id"), "only once"),
    ],
)
def test_mistakes_are_refused_with_the_fix(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build(numbers(8))
