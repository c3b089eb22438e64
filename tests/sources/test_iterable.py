"""`fl.iterable` on plain Python. For torch and Hugging Face, see `frameworks/programs`."""

import argparse
import contextlib
import functools
import itertools
import os
import pathlib
import random
import threading

import numpy as np
import pytest

import feedline as fl
from support import frozen, run

SMALL = fl.Streaming(open_files=2, block_size=4)


def count():
    yield from range(30)


def tens(shard):
    yield from range(shard * 10, shard * 10 + 10)


class Shuffling:
    """It shuffles itself in place and as it goes, with global generators and one of its own."""

    def __init__(self):
        self.groups = [list(range(start, start + 5)) for start in range(0, 30, 5)]
        self.rng = np.random.default_rng()

    def __iter__(self):
        random.shuffle(self.groups)
        for group in self.groups:
            self.rng.shuffle(group)
            yield from group


class WithEpochs:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(30), 30)


def on_ranks(data, world_size, **options):
    return [
        run(data, rank=rank, world_size=world_size, uneven=True, **options)
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize(
    ("obj", "shards"), [(count, None), (tens, 3), (Shuffling(), None), (range(30), None)]
)
def test_no_sample_is_lost_or_comes_twice(obj, shards, world_size):
    shares = on_ranks(fl.iterable(obj, shards, stream=SMALL).shuffle(), world_size)
    assert all(shares)
    assert sorted(itertools.chain(*shares)) == list(range(30))


def test_each_shard_is_run_once_by_one_rank():
    def noted(shard):
        calls.append(shard)
        return tens(shard)

    calls = []
    shares = on_ranks(fl.iterable(noted, shards=4), 2)
    assert shares == [[*tens(0), *tens(2)], [*tens(1), *tens(3)]]
    assert calls == [0, 2, 1, 3]


def test_the_bytes_are_the_same_anywhere_and_after_a_resume(anywhere):
    def noisy(shard):
        buffer = np.zeros(2)
        for n in tens(shard):
            buffer[:] = n, np.random.rand()
            yield buffer

    obj, streaming = Shuffling(), fl.Streaming(open_files=2, block_size=4, lanes=2)
    unsharded = fl.iterable(obj, stream=streaming).map(lambda n: np.array([n + 30.0, -n]))
    data = fl.concat([fl.iterable(noisy, 3, stream=streaming), unsharded]).batch(4)
    before = random.getstate()
    whole = run(data, epochs=2)
    assert random.getstate() == before and obj.groups == Shuffling().groups
    first, second = np.concatenate(whole[:15]), np.concatenate(whole[15:])
    assert sorted(first[:, 0]) == sorted(second[:, 0]) == list(range(60))
    assert len(set(first[:, 1])) == 60 and (first[:, 0] != second[:, 0]).any()
    with fl.Loader(data, workers=0) as loader:
        start, state = list(itertools.islice(loader, 7)), loader.state_dict()
    with fl.Loader(data, **anywhere) as loader:
        loader.load_state_dict(state)
        assert frozen([*start, *loader, *loader]) == frozen(whole)


def test_a_seed_that_it_sets_holds_beyond_a_block():
    def held_out():
        random.seed(7)
        yield from (n for n in range(100) if random.random() < 0.3)

    assert run(fl.iterable(held_out, stream=SMALL), epochs=2) == list(held_out()) * 2


def test_set_epoch_is_called_from_the_second_pass_but_never_moves_a_split():
    orders = [random.Random(epoch).sample(range(30), 30) for epoch in range(6)]
    data = fl.iterable(obj := WithEpochs())
    assert run(data.repeat(2), epochs=2) == list(itertools.chain(*orders[:4]))
    piece = data.split([0.5, 0.5])[0]
    kept = run(piece)
    obj.set_epoch(5)
    assert run(data) == orders[5]
    assert run(piece, epochs=2) == kept * 2


def test_one_that_varies_is_refused_where_lanes_divide_it():
    def unseeded():
        yield from range(10)
        yield from np.random.default_rng().permutation(np.arange(10, 60)).tolist()

    data = fl.iterable(unseeded, stream=SMALL)
    assert sorted(run(data)) == list(range(60))
    with pytest.raises(fl.FeedlineError, match="iterable gives other records each time"):
        on_ranks(data, 2, on_error="replace")


class Clip:
    def __init__(self, name):
        self.name = name


@pytest.mark.parametrize("kind", [str, pathlib.Path, Clip, lambda name: np.array([name])])
def test_a_reader_that_varies_is_refused_where_lanes_divide_its_file(tmp_path, kind):
    def data(seed):
        def reader(file):
            return map(
                kind, np.random.default_rng(seed).permutation(file.read().split()).astype(str)
            )

        return fl.files(tmp_path / "a", reader).map(lambda _: 0)

    (tmp_path / "a").write_text(" ".join(map(str, range(30))))
    assert on_ranks(data(0), 2) == [[0] * 15] * 2
    with pytest.raises(fl.FeedlineError, match="a gives other records each time"):
        on_ranks(data(None), 2)


def test_endless_shards_are_all_read_or_refused(monkeypatch):
    def forever(shard):
        while True:
            yield shard

    assert set(run(fl.iterable(forever, 20).take(2048))) == set(range(20))
    assert set(
        run(fl.iterable(forever, 4, stream=SMALL).take(16), world_size=2, rank=0, uneven=True)
    ) == {0, 2}
    with pytest.raises(fl.FeedlineError, match=r"forever never ends.*open_files=40"):
        run(fl.iterable(forever, 40).take(1))
    monkeypatch.setenv("FEEDLINE_MAX_SHARD_SAMPLES", "10")
    assert sorted(run(fl.iterable(tens, 3, stream=SMALL))) == list(range(30))
    with pytest.raises(fl.FeedlineError, match=r"is endless.*open_files=3.*SHARD_SAMPLES"):
        run(fl.iterable(lambda shard: iter(int, 1), 3, stream=SMALL).take(100))


def test_shards_that_loop_without_end_are_refused_at_once_and_no_others():
    def counts(shard):
        for n in itertools.count(shard):
            yield {"n": n}

    def cycles(shard):
        yield from itertools.cycle([shard])

    class Wraps:
        def __call__(self, shard):
            return (sample for sample in counts(shard))

    class Shard:
        def __init__(self, number):
            self.number = number

        def __iter__(self):
            while True:
                yield self.number

    class Short(Shard):
        def __iter__(self):
            yield self.number

    for endless in (
        *(counts, cycles, Wraps(), Shard),
        lambda shard: itertools.repeat(shard),
        lambda shard: iter(Shard(shard)),
        lambda shard: map(str, enumerate(counts(shard))),
        lambda shard: zip(itertools.count(), Shard(shard), strict=False),
    ):
        with pytest.raises(fl.FeedlineError, match=r"never ends.*open_files=3"):
            run(fl.iterable(endless, 3, stream=SMALL).take(1))

    def breaks(shard):
        for n in itertools.count():
            if n:
                break
            yield shard

    def returns(shard):
        for _ in itertools.count():
            yield shard
            return

    def shadows(shard, cycles=range):
        yield from cycles(shard, shard + 1)

    def catches(shard):
        with contextlib.suppress(IndexError):
            for n in itertools.count():
                yield [shard][n]

    for finite in (
        *(breaks, returns, shadows, catches, Short),
        lambda shard: itertools.repeat(shard, 1),
        lambda shard: map(max, Shard(shard), [0]),
    ):
        assert sorted(run(fl.iterable(finite, 3, stream=SMALL))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "change", "is_refused"),
    [
        (list, random.shuffle, True),
        (np.array, np.random.shuffle, True),
        (list, list.pop, True),
        (list, list.sort, False),
        (list, lambda names: names.append(0), False),
        (lambda _: np.arange(1 << 20), np.random.shuffle, True),
        (lambda _: np.arange(12) % 3, lambda buffer: np.put(buffer, 0, 1), False),
    ],
)
def test_a_list_that_all_runs_share_must_keep_its_order(kind, change, is_refused):
    def shares(shard):
        change(names)
        yield from names[shard:12:3]

    names = kind(range(12, 0, -1))
    if not is_refused:
        assert len(run(fl.iterable(shares, 3))) == 12
        return
    with pytest.raises(fl.FeedlineError, match="shares has shuffled or shortened a"):
        run(fl.iterable(shares, 3))


def test_it_sees_one_rank_while_other_threads_see_their_own(monkeypatch):
    def by_rank():
        looked.set()
        other.join()
        yield from range(int(os.environ["RANK"]), 30, int(os.getenv("WORLD_SIZE")))

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    looked, seen = threading.Event(), []
    other = threading.Thread(target=lambda: looked.wait(30) and seen.append(os.environ["RANK"]))
    other.start()
    assert run(fl.iterable(by_rank), uneven=True) == list(range(1, 30, 2))
    assert seen == [os.environ["RANK"]] == ["1"]


def test_one_ranks_share_is_not_divided_again():
    def share(rank, world_size):
        return range(rank, 30, world_size)

    data = fl.iterable(functools.partial(share, rank=1, world_size=2))
    assert run(data) == list(range(1, 30, 2))
    with pytest.raises(fl.FeedlineError, match=r"world_size=2, so it seems to yield one rank's"):
        on_ranks(data, 2)
    args = argparse.Namespace(rank=1, world_size=2, first=0)
    with pytest.raises(fl.FeedlineError, match="rank=1, so it seems"):
        on_ranks(fl.iterable(lambda: range(args.rank, 30, 2)), 2)
    assert on_ranks(fl.iterable(lambda: range(args.first, 2)), 2) == [[0], [1]]


def test_a_large_array_is_shared_and_cannot_be_changed():
    class Holder:
        def __iter__(self):
            yield self.array.ctypes.data, self.array.flags.writeable

    (obj := Holder()).array = np.zeros(17 << 20, np.uint8)
    assert run(fl.iterable(obj)) == [(obj.array.ctypes.data, False)]
    obj.array = count()
    with pytest.raises(fl.FeedlineError, match=r"needs a copy.*generator"):
        run(fl.iterable(obj))


def test_a_named_cache_notices_a_file_that_it_reads(tmp_path):
    def lines():
        yield from path.read_text().split()

    path, data = tmp_path / "a", fl.iterable(lines).cache(name="lines")
    for text in ("a b", "c d e"):
        path.write_text(text)
        assert run(data) == text.split()


def of_a_generator():
    once = count()
    return lambda: (n for n in once)


@pytest.mark.parametrize(
    ("obj", "shards", "message"),
    [
        (count(), None, r"generator, which can be read only once.*not fl.iterable\(f\(\)\)"),
        (iter([1]), None, "only once"),
        (of_a_generator(), None, "uses once, a generator"),
        ({"train": [1]}, None, "not a dict"),
        ({"a", "b"}, None, "another order in each process"),
        ("*.txt", None, "fl.files"),
        (fl.source([1]), None, "Feedline's own"),
        ([1], 2, "needs a function of the shard's number"),
        (count, 2, "cannot call count with shards=2"),
        (tens, None, "cannot call tens with shards=None"),
        (tens, 0, "shards=0 is not allowed"),
    ],
)
def test_what_cannot_work_is_refused_at_once(obj, shards, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.iterable(obj, shards)


def test_an_error_names_its_shard_and_stops_the_run():
    data = fl.iterable(lambda shard: (1 // n for n in (1, 1 - shard)), shards=2)
    with pytest.raises(fl.FeedlineError, match=r"shard 1 of the iterable, after 1 .*ZeroDivision"):
        run(data, on_error="replace")
