"""Epochs, ranks and saved states."""

import copy
import functools
import itertools
import json
import os
import random
import shutil
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.stages import shuffle
from support import frozen, ids, numbers, run, worker_processes, write_tar


def local(data, **options):
    return fl.Loader(data, workers=0, **options)


def take(loader, count):
    return list(itertools.islice(loader, count))


def with_draw(sample, rng):
    return {**sample, "draw": rng.random()}


def global_batches(data, world_size, steps, state=None):
    """Some steps of all ranks, joined, and the state after them."""
    loaders = [local(data, rank=rank, world_size=world_size) for rank in range(world_size)]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    ranks = [take(itertools.chain.from_iterable(itertools.repeat(x, 9)), steps) for x in loaders]
    joined = [
        {name: np.concatenate([batch[name] for batch in step]) for name in step[0]}
        for step in zip(*ranks, strict=True)
    ]
    states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * world_size
    return joined, states[0]


@pytest.mark.parametrize("remainder", ["drop", "pad"])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_a_state_from_four_ranks_resumes_on_any_number(world_size, remainder):
    data = numbers(200).shuffle().map(with_draw, rng=True)
    data = data.batch(global_size=24, remainder=remainder)
    unbroken, _ = global_batches(data, 1, 20)
    before, state = global_batches(data, 4, 3)
    after, _ = global_batches(data, world_size, 17, state)
    assert frozen(before + after) == frozen(unbroken)


def test_a_rank_orders_and_reads_no_more_among_512_than_among_8(monkeypatch):
    ordered, read, permute = [], [], shuffle.permute

    def counted(positions, *more):
        ordered.extend(positions)
        return permute(positions, *more)

    monkeypatch.setattr(shuffle, "permute", counted)
    data = fl.source(range(10**9)).shuffle().map(lambda n: read.append(n) or n)
    data = data.batch(32, remainder="drop").take(4)

    def work(world_size):
        ordered.clear()
        read.clear()
        run(data, rank=5, world_size=world_size)
        return len(ordered), len(read)

    assert work(8) == work(512)
    assert len(ordered) >= len(read) == 4 * 32


def test_resuming_at_a_millionth_step_reads_no_more_than_at_the_tenth():
    class Counted:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            Counted.reads += 1
            return {"id": index}

    data = fl.source(Counted()).shuffle().batch(global_size=32)
    _, state = global_batches(data, 4, 10)
    for step, world_size in itertools.product([10, 10**6], [1, 2, 8]):
        Counted.reads = 0
        (batch,), _ = global_batches(data, world_size, 1, {**state, "samples": 32 * step})
        assert Counted.reads == 32
        assert frozen(batch) == frozen(local(data).batch_at(step))


def go_on(loader, steps):
    return take(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


@functools.cache
def with_unbroken_run(build):
    data = build(numbers(11).shuffle().map(with_draw, rng=True))
    return data, go_on(local(data), 36)


@settings(max_examples=60)
@given(
    st.sampled_from(
        [
            lambda d: d,
            lambda d: d.batch(4),
            lambda d: d.repeat(2).batch(3, remainder="drop", multiple_of=2),
            lambda d: d.repeat().batch(5),
            lambda d: d.batch(4, remainder="pad").repeat(2).take(5),
            lambda d: d.batch(4).map(with_draw, rng=True).repeat(),
        ]
    ),
    st.lists(st.integers(0, 12), min_size=2, max_size=3),
)
def test_resuming_anywhere_and_again_gives_the_unbroken_run(build, stops):
    (data, unbroken), batches = with_unbroken_run(build), []
    state = local(data).state_dict()
    for steps in stops:
        loader = local(data)
        loader.load_state_dict(state)
        batches += go_on(loader, steps)
        state = loader.state_dict()
    assert frozen(batches) == frozen(unbroken[: sum(stops)])


def test_the_state_counts_what_was_taken_not_what_was_prefetched(anywhere):
    data = numbers(100).shuffle().batch(5)
    with fl.Loader(data, **anywhere) as loader:
        first = take(loader, 3)
        state = loader.state_dict()
        loader.set_epoch(4)
        take(loader, 2)
        loader.load_state_dict(state)
        assert frozen(first + list(loader)) == frozen(run(data))
    assert loader.state_dict() == {**state, "epoch": 1, "samples": 0}


def test_resuming_with_another_global_batch_size_loses_and_repeats_nothing():
    def batched(size):
        return numbers(50).shuffle().batch(size, remainder="pad")

    before, state = global_batches(batched(3), 2, 3)
    after, end = global_batches(batched(5), 1, 7, state)
    seen = [n for batch in before + after for n in batch["id"][batch["__valid__"]]]
    assert seen == ids(run(numbers(50).shuffle()))
    assert (end["epoch"], end["samples"]) == (1, 0)


def test_a_frozen_state_still_opens(tmp_path):
    shard = write_tar(tmp_path / "s.tar", {f"{n}.id": b"%d" % n for n in range(10)})
    loader = local(fl.webdataset(shard).shuffle().batch(2).repeat(2), seed=1)
    loader.load_state_dict(
        {
            "version": 2,
            "epoch": 1,
            "samples": 8,
            "fingerprint": {
                "seed": 1,
                "length": 10,
                "data": "478bd2b03434ab101b260b456f777d3d",
                "order": "shuffle()",
                "steps": "batch(global_size=2, keep, multiple_of=1).repeat(2)",
            },
        }
    )
    assert ids(take(loader, 2)) == [[2, 9], [8, 6]]


def test_a_state_follows_data_that_moves_and_refuses_data_that_changes(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.cls": b"1", "b.cls": b"2"})
    loader = local(fl.webdataset(shard))
    take(loader, 1)
    moved = local(fl.webdataset(shutil.copy(shard, tmp_path / "b.tar")))
    moved.load_state_dict(loader.state_dict())
    assert [sample["cls"] for sample in moved] == [2]
    relabelled = write_tar(tmp_path / "c.tar", {"a.cls": b"1", "b.cls": b"3"})
    with pytest.raises(fl.FeedlineError, match="Its data is"):
        local(fl.webdataset(relabelled)).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (local(numbers(8).shuffle().batch(2).repeat(), seed=1), "seed is 0.* is 1"),
        (local(numbers(9).shuffle().batch(2).repeat()), "length is 8.* is 9"),
        (local(fl.arrays({"id": np.ones(8)}).shuffle().batch(2).repeat()), "Its data is"),
        (local(numbers(8).batch(2).repeat()), r"order is 'shuffle\(\)'"),
        (local(numbers(8).shuffle().batch(4).repeat()), "global_size=2.*global_size=4"),
    ],
)
def test_a_mismatched_state_is_refused_by_name(other, message):
    state = local(numbers(8).shuffle().batch(2).repeat()).state_dict()
    with pytest.raises(fl.FeedlineError, match=message):
        other.load_state_dict(state)


def test_what_is_no_state_is_refused():
    loader = local(numbers(8))
    state = loader.state_dict()
    for wrong in (None, {}, {"loader": state}, {**state, "samples": -1}, {**state, "epoch": "1"}):
        with pytest.raises(fl.FeedlineError, match="not a loader's state"):
            loader.load_state_dict(wrong)
    with pytest.raises(fl.FeedlineError, match="9 samples into an epoch that is shorter"):
        loader.load_state_dict({**state, "samples": 9})
    with pytest.raises(fl.FeedlineError, match=r"version 3.*Upgrade"):
        loader.load_state_dict({**state, "version": 3})


def test_the_epoch_advances_with_its_last_batch():
    loader = local(numbers(4).batch(2))
    batches = iter(loader)
    assert [(next(batches)["id"][0], loader.epoch) for _ in range(2)] == [(0, 0), (2, 1)]
    assert list(batches) == list(batches) == []
    assert loader.epoch == 1


def test_a_loop_that_stops_early_is_followed_by_the_next_epoch(anywhere):
    data = numbers(40).shuffle().batch(2)
    epochs = ids(run(data, epochs=3))
    with fl.Loader(data, **anywhere) as loader:
        assert [ids(take(loader, 2)) for _ in range(3)] == [epochs[n : n + 2] for n in (0, 20, 40)]


def test_a_look_at_one_batch_costs_nothing():
    data = numbers(12).shuffle().batch(3)
    epochs, loader = ids(run(data, epochs=3)), local(data)
    for start in (0, 4):
        assert ids(take(loader, 1)) == [epochs[start]]
        assert ids(loader) == epochs[start : start + 4]
    take(loader, 2)
    state = loader.state_dict()
    for before_the_loop in (lambda: None, lambda: loader.set_epoch(2)):
        loader.load_state_dict(state)
        take(loader, 1)
        before_the_loop()
        assert ids(loader) == epochs[10:]


def test_loops_of_one_batch_do_not_stay_on_it():
    data = numbers(12).shuffle().batch(3)
    epochs, loader = ids(run(data, epochs=3)), local(data)
    assert [ids(take(loader, 1))[0] for _ in range(4)] == [epochs[n] for n in (0, 0, 4, 8)]


def test_an_endless_loader_goes_on():
    loader = local(numbers(3).repeat().batch(2))
    assert ids(take(loader, 2) + take(loader, 1)) == [[0, 1], [2, 0], [1, 2]]
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_set_epoch_chooses_the_epoch_and_keeps_a_restored_position():
    data = numbers(12).shuffle().batch(3)
    epochs = ids(run(data, epochs=3))
    loader = local(data)
    loader.sampler.set_epoch(2)
    assert ids(take(loader, 1)) == epochs[8:9]
    state = loader.state_dict()
    loader.load_state_dict(state)
    loader.set_epoch(2)
    iter(loader)  # Some frameworks make an iterator and drop it.
    assert ids(loader) == epochs[9:]
    loader.load_state_dict(state)
    loader.set_epoch(0)
    with pytest.raises(fl.FeedlineError, match=r"count epochs from loader\.epoch"):
        ids(loader)
    loader.load_state_dict(state)
    loader.set_epoch(1)
    loader.set_epoch(2)
    with warnings.catch_warnings(action="error"):
        assert ids(loader) == epochs[9:]


def test_an_iterator_refuses_to_go_on_from_elsewhere():
    loader = local(numbers(10))
    with pytest.raises(fl.FeedlineError, match="one position"):
        list(zip(loader, loader, strict=True))


def test_batch_at_recomputes_without_moving(anywhere):
    data = numbers(30).shuffle().map(with_draw, rng=True).batch(4)
    expected = run(data, epochs=2)
    with fl.Loader(data, **anywhere) as loader:
        for step, batch in enumerate(loader):
            assert frozen(batch) == frozen(expected[step])
            assert frozen(loader.batch_at(step, epoch=1)) == frozen(expected[8 + step])
        assert step == 7
        with pytest.raises(fl.FeedlineError, match=r"step=8.*at most 7"):
            loader.batch_at(8)


@pytest.mark.parametrize("world_size", [1, 2, 8, 32])
def test_padded_evaluation_has_equal_steps_and_each_sample_once(world_size):
    data = numbers(21).batch(4, remainder="pad")
    ranks = [run(data, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert {len(batches) for batches in ranks} == {-(-21 // (4 * world_size))}
    valid = [n for batches in ranks for b in batches for n in b["id"][b["__valid__"]]]
    assert sorted(valid) == list(range(21))


def test_lone_samples_are_dealt_in_turn(anywhere):
    assert ids(run(numbers(9000), rank=1, world_size=3, **anywhere)) == list(range(1, 9000, 3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (numbers(10).batch(2), "remainder='drop' or remainder='pad'"),
        (numbers(10).batch(2, remainder="keep"), "remainder='drop' or remainder='pad'"),
        (numbers(10), r"take\(9\)"),
        (numbers(12).batch(global_size=4), "multiple of 3"),
    ],
)
def test_ranks_that_would_take_unequal_steps_are_refused(data, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(data, rank=0, world_size=3)


def test_ranks_come_from_the_environment_at_first_use(monkeypatch):
    early, late = local(numbers(4)), local(numbers(4))
    assert ids(early) == [0, 1, 2, 3]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.FeedlineError, match="RANK='' and WORLD_SIZE='2'"):
        len(late)
    monkeypatch.setenv("RANK", "1")
    assert ids(late) == [1, 3]
    with pytest.raises(fl.FeedlineError, match="first used as rank 0 of 1"):
        iter(early)


def test_ranks_come_from_torch(tmp_path, start_with):
    script = f"""
import sys, torch.distributed as dist, feedline as fl
loader = fl.Loader(fl.source(range(6)), workers=1)
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(sys.argv[1]), world_size=2)
print(list(loader))
dist.barrier()
"""
    (tmp_path / "train.py").write_text(script)
    ranks = [start_with("torch", tmp_path / "train.py", rank) for rank in (0, 1)]
    assert [rank.communicate()[0].splitlines()[-1] for rank in ranks] == ["[0, 2, 4]", "[1, 3, 5]"]


def test_default_loaders_share_one_budget_of_cores():
    def timed(sample):
        began = time.monotonic()
        time.sleep(0.02)
        return began, time.monotonic()

    cores = os.sched_getaffinity(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", str(len(cores)))  # So this rank's share is one core.
        data = numbers(20).map(timed)
        with fl.Loader(data) as first, fl.Loader(data) as second:
            spans = sorted(span for pair in zip(first, second, strict=True) for span in pair)
            assert len(worker_processes()) == 2
    assert all(end <= next_start for (_, end), (next_start, _) in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers=-1"),
        ({"workers": 2, "service": "localhost:1"}, "one of the two"),
        ({"service": "localhost"}, "HOST:PORT"),
        ({"service": "localhost:1", "service_timeout": 0}, "service_timeout=0"),
        ({"rank": 0}, "Pass both"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"seed": None}, "seed=None"),
        ({"to": "pytorch"}, "'numpy' or 'torch'"),
        ({"device": "cuda"}, "NumPy has no devices"),
        ({"on_error": "skip"}, "on_error='skip'"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(numbers(4), **options)


def test_a_closed_loader_and_a_plain_list_are_refused():
    with local(numbers(4)) as loader:
        batches = iter(loader)
    with pytest.raises(fl.FeedlineError, match="closed"):
        next(batches)
    with pytest.raises(fl.FeedlineError, match=r"fl\.source"):
        fl.Loader([1, 2])


def test_threads_take_turns(anywhere):
    with fl.Loader(numbers(200).batch(1), **anywhere) as loader, ThreadPoolExecutor(3) as threads:
        batches = iter(loader)
        halves = [threads.submit(ids, batches) for _ in range(2)]
        extras = threads.submit(lambda: ids(loader.batch_at(90) for _ in range(20)))
        assert sorted(halves[0].result() + halves[1].result()) == [[n] for n in range(200)]
        assert extras.result() == [[90]] * 20


def test_a_loader_is_never_copied():
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(local(numbers(4)))


def test_a_missing_framework_is_named(monkeypatch):
    for name in ("torch", "jax", "tensorflow"):
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(fl.FeedlineError, match=f"to='{name}' needs {name}.*pip install {name}"):
            local(numbers(4), to=name)


def test_shards_of_any_sizes_give_all_ranks_the_steps_that_len_says(tmp_path, caplog):
    shards = [
        write_tar(tmp_path / f"{start}.tar", {f"{n}.id": b"%d" % n for n in range(start, stop)})
        for start, stop in [(0, 10), (10, 13), (13, 13)]
    ]
    data, seen = fl.webdataset(shards).shuffle().batch(1, remainder="drop"), []
    for rank in range(4):
        caplog.clear()
        options = {"workers": 4 * (rank == 3), "rank": rank, "world_size": 4}
        with caplog.at_level("INFO"), fl.Loader(data, **options) as loader:
            assert len(loader) == 3
            seen.append(ids(loader))
        assert "leaves out 1 samples" in caplog.text
    assert np.shape(seen) == (4, 3, 1)
    assert len(np.unique(seen)) == 12


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_each_sample_comes_once_with_draws_of_its_own_on_any_number_of_workers(workers):
    data = numbers(100).shuffle().map(lambda sample: {**sample, "draw": random.random()}).batch(10)
    batches = run(data, epochs=2, workers=workers)
    assert sorted(np.ravel(ids(batches[:10]))) == list(range(100))
    assert len(np.unique([batch["draw"] for batch in batches])) == 200
    assert frozen(batches) == frozen(run(data, epochs=2))


def test_restoring_at_every_step_and_again_gives_the_unbroken_run():
    data = numbers(50).shuffle().map(with_draw, rng=True).batch(2)
    unbroken, loader = run(data, epochs=2), local(data)
    for step in range(26):
        first, second = local(data), local(data)
        first.load_state_dict(loader.state_dict())
        batches = take(first, 1)
        second.load_state_dict(first.state_dict())
        batches += second
        assert frozen(batches) == frozen(unbroken[step : 25 if step < 24 else 50])
        loader = first


@pytest.mark.parametrize(
    ("saved", "other"),
    [([[1, 2]] * 8, [[3, 4]] * 8), (np.zeros(100_000), np.eye(1, 100_000, 777)[0])],
)
def test_a_state_notices_other_arrays(saved, other):
    state = local(fl.arrays({"x": saved})).state_dict()
    with pytest.raises(fl.FeedlineError, match="Its data is"):
        local(fl.arrays({"x": other})).load_state_dict(state)
