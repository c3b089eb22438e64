import itertools
import json
import os
import random
import threading
import time
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.order.lanes import RowRange, share
from support import (
    counter,
    frozen,
    ids,
    number_files,
    number_stream,
    numbers,
    read_numbers,
    run,
    wait_until,
    worker_processes,
)

SIZES = [13, 0, 30, 7, 8, 1, 21]


@pytest.fixture
def paths(tmp_path):
    return number_files(tmp_path, SIZES)


def json_stream(paths, **settings):
    """The samples of `number_stream`, without the cost of guarding a user's reader."""
    for path in paths:
        lines = [f'{{"id": {n}}}\n' for n in path.read_text().split()]
        path.with_suffix(".jsonl").write_text("".join(lines))
    stream = fl.Streaming(block_size=4, **settings)
    return fl.jsonl([path.with_suffix(".jsonl") for path in paths], stream=stream)


def with_draw(sample):
    return {**sample, "draw": random.random()}


def first(loader, count):
    return list(itertools.islice(loader, count))


def flat(batches):
    return [n for batch in ids(batches) for n in batch]


def ranks(data, world_size, **options):
    return [
        fl.Loader(data, workers=0, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def global_batches(loaders, count):
    return [flat(step) for step in zip(*(first(loader, count) for loader in loaders), strict=True)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def test_an_unshuffled_stream_takes_blocks_of_its_open_files_in_turn(tmp_path):
    paths = number_files(tmp_path, [6, 5, 2])
    assert ids(run(number_stream(paths, open_files=1), epochs=2)) == list(range(13)) * 2
    in_turn = [*range(4), *range(6, 10), 4, 5, 10, 11, 12]
    assert ids(run(number_stream(paths, open_files=2))) == in_turn


def test_golden_order_and_state(paths):
    """A saved state must lead to the same samples, and the same randomness, in every release."""
    data = number_stream(paths, open_files=2, lanes=2).shuffle().repeat().map(with_draw).batch(6)
    state = {
        "version": 1,
        "epoch": 0,
        "samples": 30,
        "stream": "ddd0e781 [2,[0,1],[1,6],[30,[[0,[0,4,2,6,4128116891,[[6,2,3604509623],"
        "[2,0,0]]]],[1,[0,2,1,7,1753168415,[[0,1,1123803195],[4,1,1507590991]]]]]]]",
        "fingerprint": {
            "seed": 3,
            "length": 0,
            "data": "5cc4f3dd83351d0236b6ebb73a43dd19",
            "order": "stream(open_files=2, block_size=4).shuffle().repeat()",
            "steps": "",
        },
    }
    with fl.Loader(data, seed=3, workers=0) as loader:
        loader.load_state_dict(state)
        batch = next(iter(loader))
    assert (ids([batch]), batch["draw"][0]) == ([[68, 14, 72, 57, 8, 11]], 0.42073896819971923)
    assert frozen(batch) == frozen(run(data.take(6), seed=3)[-1])


def test_shuffling_mixes_open_files_anew_for_each_pass(paths):
    data = number_stream(paths, open_files=3).shuffle()
    order = ids(run(data.repeat(2), epochs=2)) + ids(run(data, seed=1))
    passes = [order[i : i + 80] for i in range(0, 400, 80)]
    assert all(sorted(one) == list(range(80)) for one in passes)
    assert len({frozenset(one[:8]) for one in passes}) > 2
    assert max(np.mean(np.diff(one) == 1) for one in passes) < 0.4


def test_the_same_bytes_anywhere(paths, anywhere):
    data = (
        number_stream(paths, open_files=3, lanes=2)
        .shuffle()
        .filter(lambda sample: sample["id"] % 7)
        .flat_map(lambda sample: [sample] * (sample["id"] % 3))
        .map(lambda sample: {**with_draw(sample), "large": np.full(9000, sample["id"])})
        .batch(8)
        .map(lambda batch: {**batch, "noise": np.random.rand()})
    )
    batches = run(data, epochs=2, **anywhere)
    assert frozen(batches) == frozen(run(data, epochs=2))
    assert sorted(flat(batches)) == [n for n in range(80) if n % 7 for _ in range(n % 3 * 2)]
    assert len({draw for batch in batches for draw in batch["draw"]}) == len(flat(batches))


def test_killed_workers_change_nothing(tmp_path):
    paths = number_files(tmp_path, [120, 80, 100, 40, 20])
    data = number_stream(paths, open_files=3).shuffle().map(with_draw).batch(10)
    with fl.Loader(data, workers=2) as loader:
        batches = []
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step in (5, 15):
                for process in wait_until(worker_processes)[: 1 + step // 15]:
                    process.kill()
    assert frozen(batches) == frozen(run(data))


def test_the_first_batch_reads_only_the_start_of_a_few_files(tmp_path):
    paths, log = number_files(tmp_path, [5000] * 20), tmp_path / "log"

    def reader(file):
        for sample in read_numbers(file):
            with open(log, "a") as notes:
                notes.write(f"{sample['id']}\n")
            yield sample

    data = fl.files(paths, reader, stream=fl.Streaming(open_files=3, block_size=16))
    with fl.Loader(data.shuffle().batch(8), workers=1) as loader:
        first(loader, 1)
    read = np.array(log.read_text().split(), int)
    assert len(set(read // 5000)) == 3
    assert (read % 5000).max() < 2 * 16


@pytest.mark.parametrize("remainder", ["keep", "drop", "pad"])
@pytest.mark.parametrize("after", [lambda d: d, lambda d: d.take(4).repeat(2).take(7)])
def test_resuming_at_every_step(paths, remainder, after):
    data = json_stream(paths[:2] + paths[3:], open_files=2, lanes=3).shuffle().map(with_draw)
    data = after(data.batch(7, remainder=remainder, multiple_of=1 if remainder == "keep" else 3))
    expected, batches = run(data, epochs=2), []
    state = saved(fl.Loader(data, workers=0))
    while state["epoch"] < 2:
        with fl.Loader(data, workers=0) as loader:
            loader.load_state_dict(state)
            assert saved(loader) == state
            batches += first(loader, 1)
            state = saved(loader)
    assert frozen(batches) == frozen(expected)


def test_resuming_reopens_only_the_open_files(tmp_path):
    paths, opened = number_files(tmp_path, [20] * 30), []

    def reader(file):
        opened.append(file.name)
        return read_numbers(file)

    data = fl.files(paths, reader, stream=fl.Streaming(2, 4)).shuffle().batch(3)
    with fl.Loader(data, workers=0) as loader, fl.Loader(data, workers=0) as resumed:
        first(loader, 150)
        opened.clear()
        resumed.load_state_dict(loader.state_dict())
        first(resumed, 1)
    assert len(opened) == 2


@pytest.mark.parametrize("files", [30, 5])
@pytest.mark.parametrize("size", [24, pytest.param(72, marks=pytest.mark.slow)])
def test_all_ranks_states_resume_on_other_ranks(tmp_path, files, size):
    paths = number_files(tmp_path, [max(11, 165 // files) + n % 5 for n in range(files)])
    data = json_stream(paths, lanes=24).shuffle().repeat().batch(global_size=size)
    expected, found, states = global_batches(ranks(data, 1), 9), [], None
    for world_size in (4, 3, 8):
        loaders = ranks(data, world_size)
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        found += global_batches(loaders, 3)
        states = [saved(loader) for loader in loaders]
    assert found == expected


def restored(data, world_size, states, **options):
    loaders = ranks(data, world_size, **options)
    for loader in loaders if states else ():
        loader.load_state_dict(states)
    return loaders


def rows_of(batch):
    """What tells each of a batch's real rows from the others."""
    rows = batch["id" if "id" in batch else "tokens"].tolist()
    return [
        str(row) for row in itertools.compress(rows, batch.get("__valid__", itertools.count(1)))
    ]


def in_turn(data, turns, only_first=False, **options):
    """Each step's rows, in a run that goes on with these ranks for these numbers of steps."""
    found, states = [], None
    for world_size, count in turns:
        loaders = restored(data, world_size, states, **options)
        batches = [first(each, count) if each.epoch == 0 else [] for each in loaders]
        for step in itertools.zip_longest(*batches):
            found.append([row for batch in step if batch for row in rows_of(batch)])
        states = [saved(loader) for loader in loaders][: 1 if only_first else None]
    return found


def with_tokens(sample):
    return {**sample, **as_tokens(sample)}


ENDLESS = {
    "plain": lambda a, b: a.shuffle().repeat(),
    "mix": lambda a, b: fl.mix([a, b, indexed(50)], [3, 2, 1]).shuffle().repeat(),
    "pack": lambda a, b: a.shuffle().repeat().map(as_tokens).pack("tokens", 3),
}


@pytest.mark.filterwarnings("ignore:This state lacks")
@pytest.mark.parametrize("build", ENDLESS.values(), ids=ENDLESS)
@pytest.mark.parametrize(
    ("worlds", "only_first"), [((2, 3, 4), False), ((4, 3, 3), True), ((1, 2, 3), False)], ids=str
)
def test_an_endless_stream_goes_on_with_any_ranks(paths, worlds, build, only_first):
    data = build(json_stream(paths[:4], open_files=2), json_stream(paths[4:]))
    turns = list(zip(worlds, (2, 1, 2), strict=True))
    whole = data.batch(global_size=12).take(9)
    assert in_turn(whole, turns, only_first) == in_turn(whole, [(worlds[0], 5)])
    rows = sorted(itertools.chain(*in_turn(data.batch(worlds[0]).take(9), turns, only_first)))
    alone = in_turn(data.batch(1), [(worlds[0], len(rows) // worlds[0])])
    assert rows == sorted(itertools.chain(*alone))


@pytest.mark.filterwarnings("ignore:This state lacks")
@pytest.mark.parametrize("only_first", [False, True])
def test_with_a_size_for_each_rank_the_steps_go_on_and_each_lane_gives_its_share(
    tmp_path, only_first
):
    data = number_stream(number_files(tmp_path, [100] * 5), lanes=5).repeat().batch(3).take(9)
    steps = in_turn(data, [(5, 1), (4, 3), (2, 2), (7, None)], only_first)
    assert list(map(len, steps)) == [15, 12, 12, 12, 6, 6, 21, 21, 21]
    expected = [row % 5 * 100 + row // 5 for row in range(126)]
    assert sorted(map(int, itertools.chain(*steps))) == sorted(expected)


@settings(max_examples=100)
@given(st.integers(1, 12), st.integers(1, 7), st.integers(1, 6), st.integers(0, 50), st.booleans())
def test_ranks_divide_the_rows_of_a_step(lanes, world_size, size, before, is_steady):
    total, found = world_size * size, []
    for start in range(0, total, size):
        rows = RowRange(lanes, total, start, start + size, is_steady)
        draws = rows.draws(before)
        own = [(lane, n) for lane, count, kept in draws for n in range(count)[kept]]
        assert len(own) == size
        assert not is_steady or len(rows.needed) < lanes / world_size + 2
        found += own
    places = sorted(lane + lanes * (share(before, lane, lanes) + n) for lane, n in found)
    assert places == list(range(before, before + total))


FINITE = {
    "global": lambda d: d.batch(global_size=12),
    "each": lambda d: d.batch(2),
    "take": lambda d: d.batch(2).take(50),
    "multiple_of": lambda d: d.batch(global_size=12, remainder="pad", multiple_of=4),
    "multiple_of, each": lambda d: d.batch(3, remainder="pad", multiple_of=3),
    "bucket": lambda d: d.map(with_tokens).bucket(
        "tokens", max_total=6, max_size=3, pad={"tokens": 0}
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", FINITE.values(), ids=FINITE)
@pytest.mark.parametrize(
    "turns",
    [[(2, 5), (4, 2), (3, None)], [(4, 1), (3, 1), (2, None)], [(1, 5), (2, 2), (3, None)]],
    ids=str,
)
def test_a_stream_that_ends_gives_each_sample_once_on_any_ranks(paths, turns, build):
    steps = in_turn(build(json_stream(paths, open_files=2)), turns, uneven=True)
    assert sorted(map(int, itertools.chain(*steps))) == list(range(80))


@pytest.mark.parametrize("lanes", [1, 2, 5])
def test_a_fresh_run_may_have_any_lanes(paths, lanes):
    data = number_stream(paths, lanes=lanes).shuffle().repeat().take(100)
    data = data.batch(global_size=6, remainder="pad")
    assert len(ranks(data, 3)[2]) == 17
    assert in_turn(data, [(3, None)]) == in_turn(data, [(1, None)])


def test_a_rank_reads_only_the_lanes_of_its_rows(tmp_path):
    noting, seen = counter(tmp_path / "log")
    data = number_stream(number_files(tmp_path, [100] * 7), lanes=7).map(noting).repeat().batch(4)
    first(ranks(data, 6)[2], 20)
    assert {n // 100 for n in seen()} == {2, 6}


def test_ranks_that_share_a_lane_agree_on_its_order(tmp_path):
    def release(sample):
        if sample["id"] % 20 == 4:  # So another file's first block has reached the trainer.
            (tmp_path / "go").touch()
        return sample

    data = number_stream(number_files(tmp_path, [20] * 4), lanes=1)
    data = data.map(release).map(held_up_by(tmp_path / "go", 0)).batch(2)
    options = {"world_size": 2, "uneven": True, "ordered": False}
    (timer := threading.Timer(1, (tmp_path / "go").touch)).start()  # If one worker has all files.
    late, prompt = run(data, workers=2, rank=0, **options), run(data, rank=1, **options)
    timer.cancel()
    assert sorted(flat(late + prompt)) == list(range(80))
    with pytest.raises(fl.FeedlineError, match="ranks that divide the lanes"):
        run(number_stream("pipe:seq 0 999 | shuf", lanes=1), rank=0, **options)


def test_one_state_is_refused_where_lanes_end_and_the_ranks_have_changed(paths):
    data = number_stream(paths).batch(global_size=6, remainder="drop").repeat()
    with pytest.raises(fl.FeedlineError, match=r"another rank's state.*ranks have changed"):
        in_turn(data, [(1, 2), (2, 2), (2, 2)], only_first=True)
    assert in_turn(data, [(1, 2), (2, 2), (3, 20)]) == in_turn(data, [(1, 24)])


def test_a_state_that_lacks_a_lane_replays_and_warns(paths):
    data = number_stream(paths, lanes=4).shuffle().repeat().batch(global_size=8)
    (whole,), half = ranks(data, 1), ranks(data, 2)[0]
    expected = first(whole, 9)
    first(half, 5)
    (resumed,) = ranks(data, 1)
    with pytest.warns(UserWarning, match="read again up to step 5 of epoch 0"):
        resumed.load_state_dict(half.state_dict())
    assert frozen(first(resumed, 4)) == frozen(expected[5:])


@pytest.mark.parametrize("size", [{"global_size": 8}, {"size": 4}])
def test_a_replay_follows_the_old_ranks_where_a_lane_had_run_out(tmp_path, size):
    data = number_stream(number_files(tmp_path, [10, 100])).batch(**size)
    loaders = ranks(data, 2, uneven=True)
    before = [n for loader in loaders for n in flat(first(loader, 8))]
    (resumed,) = ranks(data, 1)
    with pytest.warns(UserWarning, match="read again"):
        resumed.load_state_dict(saved(loaders[1]))
    assert sorted(before + flat(resumed)) == list(range(110))


def test_a_state_of_version_1_within_a_group_is_replayed_for_other_ranks(tmp_path):
    data = number_stream(number_files(tmp_path, [3, 30]))
    data = data.batch(global_size=4, remainder="pad", multiple_of=4)
    loaders = ranks(data, 2, uneven=True)
    before = [row for loader in loaders for batch in first(loader, 3) for row in rows_of(batch)]
    states = []
    for rank, loader in enumerate(loaders):
        text = f"[2,[{rank}],[2,4],[12,[[{rank},[1,0,0,0,[[{rank},0,0]]]]]]]"
        seal = zlib.crc32(f"0 12 {text}".encode())
        states.append({**saved(loader), "version": 1, "stream": f"{seal:08x} {text}"})
    with pytest.warns(UserWarning, match="read again up to step 3"):
        (loader,) = restored(data, 1, states)
    after = [row for batch in loader for row in rows_of(batch)]
    assert sorted(map(int, before + after)) == list(range(33))


def test_between_epochs_the_lanes_follow_the_ranks(paths):
    data = number_stream(paths).batch(4)
    (loader,) = ranks(data, 1)
    list(loader)
    more = ranks(data, 3, uneven=True)
    for other in more:
        other.load_state_dict(saved(loader))
    assert sorted(n for other in more for n in flat(other)) == list(range(80))
    assert [other.epoch for other in more] == [2, 2, 2]


@pytest.mark.parametrize("cut", [lambda d: d.batch(4).take(5), lambda d: d.take(20).batch(4)])
def test_epochs_that_are_cut_from_a_shuffled_stream_follow_on(tmp_path, cut):
    data = number_stream(number_files(tmp_path, [50, 50]), lanes=2).shuffle().repeat()
    data = cut(data).map(with_draw)
    batches = run(data, epochs=5)
    assert sorted(flat(batches)) == list(range(100))
    assert len({batch["draw"] for batch in batches}) == 25
    (loader,), (resumed,), (jumped,) = (ranks(data, 1) for _ in range(3))
    for epoch in range(2):
        loader.set_epoch(epoch)
        list(loader)
    resumed.load_state_dict(saved(loader))
    jumped.set_epoch(2)
    assert frozen(list(resumed)) == frozen(list(jumped)) == frozen(batches[10:15])
    assert frozen(loader.batch_at(1, epoch=3)) == frozen(batches[16])


def test_take_gives_the_same_samples_in_every_lap(paths):
    for count in (2, 30):
        data = number_stream(paths[2:], lanes=4).take(count)
        assert set(ids(first(ranks(data.repeat(), 1)[0], 8 * count))) == set(ids(run(data)))


def test_a_finite_stream_on_several_ranks_needs_uneven(paths):
    data = number_stream(paths).shuffle().batch(4)
    with pytest.raises(fl.FeedlineError, match="uneven=True"):
        first(ranks(data, 2)[0], 1)
    for world_size in (2, 7, 9):
        every = [n for loader in ranks(data, world_size, uneven=True) for n in flat(loader)]
        assert sorted(every) == list(range(80))


def test_an_uneven_stream_resumes_after_one_rank_has_finished(tmp_path):
    data = number_stream(number_files(tmp_path, [4, 30])).batch(2)
    loaders = ranks(data, 2, uneven=True)
    before = [n for loader in loaders for n in flat(first(loader, 5))]
    (resumed,) = ranks(data, 1)
    resumed.load_state_dict([saved(loader) for loader in loaders])
    assert sorted(before + flat(resumed)) == list(range(34))
    with pytest.raises(fl.FeedlineError, match=r"another rank's state.*set_epoch\(1\)"):
        loaders[1].load_state_dict(saved(loaders[0]))


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda d: d.repeat().batch(4).take(30), 30),
        (lambda d: d.batch(4, remainder="drop").repeat().take(30), 30),
        (lambda d: d.repeat().take(96).batch(4), 8),
        (lambda d: d.repeat().take(95).batch(4, remainder="drop"), 7),
        (lambda d: d.repeat().take(95).batch(4, remainder="pad", multiple_of=3), 9),
        (lambda d: d.repeat().take(30), 10),
    ],
)
def test_an_endless_stream_that_is_cut_has_equal_known_steps(paths, build, steps):
    for loader in ranks(build(number_stream(paths).shuffle()), 3):
        assert len(loader) == len(list(loader)) == steps
        assert loader.epoch == 1


STAGES = st.lists(
    st.tuples(st.sampled_from(["take", "skip"]), st.integers(0, 30))
    | st.tuples(st.just("repeat"), st.integers(1, 3)),
    max_size=3,
)
ON_LISTS = {"take": lambda x, n: x[:n], "skip": lambda x, n: x[n:], "repeat": lambda x, n: x * n}


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=4),
    STAGES,
    st.integers(1, 7),
    STAGES,
    st.integers(0, 10),
)
def test_stages_and_a_resume_agree_with_lists(tmp_path_factory, sizes, before, size, after, stop):
    data = number_stream(number_files(tmp_path_factory.mktemp("s"), sizes), open_files=1)
    expected = list(range(sum(sizes)))
    for name, n in before:
        data, expected = getattr(data, name)(n), ON_LISTS[name](expected, n)
    data = data.batch(size)
    expected = [expected[i : i + size] for i in range(0, len(expected), size)]
    for name, n in after:
        data, expected = getattr(data, name)(n), ON_LISTS[name](expected, n)
    with fl.Loader(data, workers=0) as loader, fl.Loader(data, workers=0) as resumed:
        batches = first(loader, stop)
        resumed.load_state_dict(saved(loader))
        assert ids(batches + (list(resumed) if resumed.epoch == 0 else [])) == expected


def test_the_epoch_advances_with_the_last_batch_and_batch_at_replays(paths, anywhere):
    data = number_stream(paths).shuffle().batch(20)
    with fl.Loader(data, **anywhere) as loader:
        seen = [(loader.epoch, batch, loader.batch_at(step)) for step, batch in enumerate(loader)]
        assert [epoch for epoch, _, _ in seen] == [0, 0, 0, 1]
        assert all(frozen(batch) == frozen(again) for _, batch, again in seen)
        with pytest.raises(fl.FeedlineError, match="past the end"):
            loader.batch_at(4)


def test_pad_and_drop(tmp_path):
    data = number_stream(number_files(tmp_path, [5]))
    padded = run(data.batch(2, remainder="pad", multiple_of=2))
    assert ids(padded) == [[0, 1], [2, 3], [4, 4], [4, 4]]
    assert [b["__valid__"].tolist() for b in padded] == [[1, 1], [1, 1], [1, 0], [0, 0]]
    assert ids(run(data.batch(2, remainder="drop"), epochs=2)) == [[0, 1], [2, 3]] * 2
    with pytest.raises(fl.FeedlineError, match="multiple_of does not divide"):
        run(data.batch(2, multiple_of=2))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_file_that_reads_differently_the_second_time_is_an_error(tmp_path, steps):
    (path,) = number_files(tmp_path, [40])
    data = number_stream(path).batch(2)
    with fl.Loader(data, workers=0) as loader, fl.Loader(data, workers=0) as resumed:
        first(loader, steps)
        path.write_text("99\n" + path.read_text())
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(fl.FeedlineError, match=r"000\.txt gave other records"):
            first(resumed, 1)


def test_states_of_other_streams_are_refused(paths):
    def load(data, state):
        fl.Loader(data.batch(2), workers=0).load_state_dict(state)

    with fl.Loader(number_stream(paths, lanes=1).batch(2), workers=0) as loader:
        early, _, state = loader.state_dict(), first(loader, 3), loader.state_dict()
    for data, given_state, message in [
        (number_stream(paths, block_size=5), state, "block_size=4.*block_size=5"),
        (number_stream(paths[::-1]), state, "same files in the same order"),
        (number_stream(paths, lanes=2), state, "different numbers of lanes"),
        (number_stream(paths), {**state, "samples": 4}, "not a loader's state"),
        (number_stream(paths), [early, state], "different moments"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            load(data, given_state)


def test_a_readers_draws_repeat_and_its_reused_object_is_copied(tmp_path, anywhere):
    def reader(file):
        sample = {}
        for line in file:
            sample.update(id=int(line), draw=random.random())
            yield sample

    paths = number_files(tmp_path, [21, 0, 4])
    data = fl.files(paths, reader, stream=fl.Streaming(block_size=4, lanes=4))
    samples = run(data, epochs=2, **anywhere)
    assert samples == run(data, epochs=2)
    assert sorted(ids(samples)) == sorted(list(range(25)) * 2)
    assert len({sample["draw"] for sample in samples}) == 50


def test_a_readers_error_names_the_file_and_is_never_replaced(paths):
    paths[2].write_text("1\n2\nthree\n")
    with pytest.raises(fl.FeedlineError, match=r"002\.txt, after 2 samples.*ValueError"):
        run(number_stream(paths), on_error="replace")


def test_a_dataset_of_names_passes_on_its_shuffle_and_repeat(paths, tmp_path, anywhere):
    names = fl.source([path.name for path in paths]).map(lambda name: f"{tmp_path}/{name}")
    expected = run(number_stream(paths).shuffle().repeat(2))
    assert run(number_stream(names.shuffle().repeat(2)), **anywhere) == expected
    with pytest.raises(fl.FeedlineError, match="pipe:"):
        run(number_stream(fl.source([f"pipe:touch {tmp_path}/ran"])))
    assert not (tmp_path / "ran").exists()


def test_pipes_are_streams_and_a_failed_command_is_an_error(anywhere):
    assert ids(run(number_stream("pipe:seq 0 9"), **anywhere)) == list(range(10))
    with pytest.raises(fl.FeedlineError, match="3"):
        run(number_stream("pipe:seq 0 1; exit 3"), **anywhere)


@pytest.mark.parametrize(
    "varying",
    [
        "seq 0 99 | shuf",
        "seq 0 99; echo $$",  # Long after the first block.
        "seq 0 9; mkdir {folder}/once 2>/dev/null && echo 10; true",
    ],
)
def test_ranks_divide_one_command_only_if_its_output_repeats(tmp_path, varying):
    def rank(command, number):
        return ids(run(number_stream(f"pipe:{command}"), rank=number, world_size=2, uneven=True))

    assert sorted(rank("seq 0 29", 0) + rank("seq 0 29", 1)) == list(range(30))
    with pytest.raises(fl.FeedlineError, match="or command of its own"):
        rank(varying.format(folder=tmp_path), 0)


def test_open_files_are_bounded_and_closed(tmp_path):
    data = number_stream(number_files(tmp_path, [9] * 40), open_files=3).shuffle()
    before = len(os.listdir("/proc/self/fd"))
    with fl.Loader(data, workers=0) as loader:
        most = max(len(os.listdir("/proc/self/fd")) for _ in itertools.islice(loader, 340))
    assert before < most <= before + 6
    assert len(os.listdir("/proc/self/fd")) <= before


def test_the_files_of_a_mix_of_many_parts_are_opened_once(tmp_path):
    def reader(file):
        opened = noting({"id": int(file.readline())})
        return [opened] * 12

    noting, seen = counter(tmp_path / "log")
    settings = fl.Streaming(open_files=1, block_size=2)
    parts = [fl.files(path, reader, stream=settings) for path in number_files(tmp_path, [1] * 5)]
    assert len(run(fl.mix(parts, [1] * 5).take(40))) == 40
    assert seen() == list(range(5))


def test_flat_map_makes_indexed_data_a_stream(anywhere):
    def children(sample):
        for child in range(sample["id"] % 3):
            yield {"id": sample["id"] * 10 + child}

    expected = [n * 10 + child for n in range(50) for child in range(n % 3)]
    assert ids(run(numbers(50).flat_map(children), **anywhere)) == expected
    for data in (
        numbers(50).shuffle().flat_map(children),
        numbers(50).flat_map(children).shuffle(),
    ):
        one, two = ids(run(data.batch(100), epochs=2))
        assert sorted(one) == sorted(two) == expected
        assert expected != one != two
    endless = numbers(50).repeat().flat_map(children).take(2 * len(expected))
    assert ids(run(endless)) == expected * 2


@pytest.mark.parametrize("length", [2, 50])
def test_flat_map_deals_indexed_data_to_the_ranks(length):
    data = numbers(length).flat_map(lambda sample: [sample, sample], stream=fl.Streaming(lanes=8))
    every = [n for loader in ranks(data, 4, uneven=True) for n in ids(loader)]
    assert sorted(every) == sorted([*range(length)] * 2)


def test_split_is_disjoint_and_fixed(tmp_path):
    data = number_stream(number_files(tmp_path, [500, 300, 200]), block_size=64)
    train, held = data.split([0.8, 0.2])
    members = sorted(ids(run(held)))
    assert 150 < len(members) < 250
    assert sorted(ids(run(fl.concat([train]).shuffle(), seed=9)) + members) == list(range(1000))
    fewer_files = number_stream(sorted(tmp_path.iterdir())[1:]).split([0.8, 0.2])[1]
    assert sorted(ids(run(fewer_files))) == [n for n in members if n >= 500]
    assert 0.35 < len(run(held.split([0.5, 0.5])[0])) / len(members) < 0.65


def test_split_holds_for_a_reader_that_shuffles(paths):
    data = fl.files(paths, lambda file: sorted(read_numbers(file), key=lambda _: random.random()))
    train, held = data.split([0.5, 0.5])
    assert set(ids(run(train, epochs=3, seed=1))).isdisjoint(ids(run(held)))


def test_concat_of_streams(paths):
    one, two = number_stream(paths[:3], open_files=1), number_stream(paths[3:], open_files=1)
    negated = two.map(lambda sample: {"id": -sample["id"]})
    assert ids(run(fl.concat([one.take(3), negated]))) == [0, 1, 2, *range(-43, -80, -1)]
    mixed = ids(run(fl.concat([one, negated]).shuffle(), epochs=12))
    assert sorted(map(abs, mixed[:80])) == list(range(80))
    assert min(mixed[::80]) < 0 <= max(mixed[::80])


def indexed(count):
    return fl.arrays({"id": np.arange(1000, 1000 + count)})


def as_tokens(sample):
    return {"tokens": np.full(1 + sample["id"] % 3, sample["id"], np.int32)}


def test_concat_joins_streams_and_indexed_data(paths, anywhere):
    data = fl.concat([indexed(30).skip(10), number_stream(paths, open_files=1)])
    expected = [*range(1010, 1030), *range(80)]
    assert ids(run(data.repeat(2).take(130), **anywhere)) == (expected * 2)[:130]
    odd = data.shuffle().filter(lambda sample: sample["id"] % 2)
    one, two = ids(run(odd.batch(50), epochs=2, **anywhere))
    assert sorted(one) == sorted(two) == sorted(expected)[1::2]
    assert one != two
    rows = run(data.map(as_tokens).shuffle().pack("tokens", 7), **anywhere)
    tokens = [n for row in rows for n in row["tokens"][row["segment_ids"] > 0].tolist()]
    assert sorted(tokens) == [n for n in sorted(expected) for _ in range(1 + n % 3)]


def test_split_divides_the_indexed_part_of_a_stream_too(paths):
    data = fl.concat([indexed(30).skip(10), number_stream(paths, open_files=1)])
    train, held = data.split([0.5, 0.5])
    members = ids(run(held))
    assert sorted(ids(run(train.shuffle(), seed=1)) + members) == [*range(80), *range(1010, 1030)]
    assert 3 < sum(n >= 1000 for n in members) < 17


@pytest.mark.parametrize(
    "part",
    [indexed(240), indexed(240).repeat(), fl.mix([indexed(240).repeat()], [1])],
    ids=["finite", "endless", "endless mix"],
)
def test_a_shuffled_mix_shuffles_its_indexed_part_wholly_in_the_streams_lanes(paths, part):
    data = fl.mix([part, number_stream(paths, lanes=2).repeat()], [3, 1]).shuffle().repeat()
    data = data.batch(global_size=16)
    batches = global_batches(ranks(data, 1), 20)
    drawn = [n for batch in batches for n in batch if n >= 1000]
    assert sorted(drawn) == list(range(1000, 1240))
    assert np.ptp(drawn[:12]) > 120
    (loader,), two = ranks(data, 1), ranks(data, 2)
    first(loader, 9)
    for other in two:
        other.load_state_dict(saved(loader))
    assert global_batches(two, 11) == batches[9:]


def test_rows_that_were_packed_by_index_mix_with_a_streams(paths, anywhere):
    parts = [data.map(as_tokens).pack("tokens", 4) for data in (indexed(40), number_stream(paths))]
    rows = run(fl.mix(parts, [1, 1]).map(with_draw).take(20), **anywhere)
    for start, part in enumerate(parts):
        expected = [row["tokens"].tolist() for row in run(part.take(10))]
        assert [row["tokens"].tolist() for row in rows[start::2]] == expected
    assert len({row["draw"] for row in rows}) == 20


def held_up_by(path, which):
    def wait(sample):
        while sample["id"] == which and not path.exists():
            time.sleep(0.01)
        return sample

    return wait


@pytest.mark.parametrize("is_stream", [False, True])
def test_unordered_hands_over_what_is_ready(tmp_path, is_stream):
    data = number_stream(number_files(tmp_path, [20] * 4)) if is_stream else numbers(80)
    data = data.map(held_up_by(tmp_path / "go", 0)).batch(4)
    with fl.Loader(data, workers=2, ordered=False) as loader:
        batches = []
        for batch in loader:
            batches.append(batch)
            (tmp_path / "go").touch()
        assert batches[0]["id"][0] != 0
        assert sorted(flat(batches)) == sorted(flat(loader)) == list(range(80))
        with pytest.raises(fl.FeedlineError, match="ordered=False has no state"):
            loader.state_dict()


def test_an_unordered_loader_does_not_guess_after_an_error():
    data = numbers(8).map(lambda sample: 1 // (int(sample["id"]) - 5)).batch(2)
    with fl.Loader(data, workers=0, ordered=False) as loader:
        batches = iter(loader)
        with pytest.raises(fl.FeedlineError, match="ZeroDivisionError"):
            list(batches)
        with pytest.raises(fl.FeedlineError, match="cannot tell which samples"):
            next(batches)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (len, "no length"),
        (lambda d: d.take(3).shuffle(), "Call shuffle first"),
        (lambda d: d.skip(3).filter(bool), "Call filter first"),
        (lambda d: fl.concat([d.repeat(2), d]).shuffle(), "Call shuffle first"),
        (lambda d: d.shuffle(window_files=2), "open_files"),
        (lambda d: d.batch(2).cache(), "cache before batch"),
        (lambda d: fl.concat([d, number_stream("a", lanes=2)]), "the same number"),
        (lambda d: run(d.filter(lambda s: False).repeat()), "nothing to repeat"),
        (lambda d: run(d.flat_map(lambda s: s)), "returned dict, not a list"),
        (lambda d: run(d.map(lambda s: np.zeros(s["id"])).batch(2)), "batch 0: row 1.*shape"),
        (lambda d: run(d.skip(1).repeat(), rank=0, world_size=2), "no first samples to skip"),
        (lambda d: run(d.filter(lambda s: False).repeat().take(3)), "nothing to repeat"),
        (lambda d: number_stream(fl.source(["a", "b"]).shuffle().take(1)), "same in every pass"),
        (lambda d: d.flat_map(list, stream=fl.Streaming()), "only on indexed data"),
        (lambda d: fl.Streaming(open_files=0), "open_files=0"),
        (lambda d: fl.files("a", read_numbers, stream="yes"), "stream='yes'"),
        (lambda d: fl.files("a", "text"), "needs a function"),
        (lambda d: run(number_stream(numbers(3))), "Map each sample to one str"),
    ],
)
def test_mistakes_are_refused_with_the_fix(paths, build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build(number_stream(paths))
