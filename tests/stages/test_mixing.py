"""Each part of a mix goes on where it stopped, and so does a stream that `take` cuts."""

import itertools
import json

import pytest

import feedline as fl
from support import number_files, number_stream, numbers

BIG, SMALL = range(48), range(1000, 1004)


def big_stream(folder):
    return number_stream(number_files(folder, [len(BIG) // 2] * 2))


@pytest.fixture(params=["indexed", "stream"])
def parts(request, tmp_path):
    if request.param == "indexed":
        big, small = numbers(len(BIG)), numbers(len(SMALL))
    else:
        (tmp_path / "small").mkdir()
        big = big_stream(tmp_path)
        small = number_stream(number_files(tmp_path / "small", [len(SMALL)]))
    return big, small.map(lambda sample: {"id": sample["id"] + SMALL.start}, seed_globals=False)


def mixed(big, small):
    return fl.mix([big, small], [3, 1], by="samples")


def as_tokens(sample):
    return {"id": [int(sample["id"])]}


def endlessly(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def drawn(batches):
    return [int(n) for batch in batches for n in batch["id"].ravel()]


def assert_gone_through(samples, part, times=2):
    own = [n for n in samples if n in part]
    for start in range(0, times * len(part), len(part)):
        assert sorted(own[start : start + len(part)]) == list(part)


FORMS = {
    "epochs": lambda *parts: mixed(*parts).batch(4),
    "shuffled epochs": lambda *parts: mixed(*parts).shuffle().batch(4),
    "repeat": lambda *parts: mixed(*parts).repeat().batch(4),
    "shuffle, repeat": lambda *parts: mixed(*parts).shuffle().repeat().batch(4),
    "repeat(3)": lambda *parts: mixed(*parts).shuffle().repeat(3).batch(4),
    "repeat after batch": lambda *parts: mixed(*parts).shuffle().batch(4).repeat(),
    "take": lambda *parts: mixed(*parts).shuffle().take(12).batch(4),
    "take, repeat": lambda *parts: mixed(*parts).shuffle().take(12).repeat().batch(4),
    "take steps": lambda *parts: mixed(*parts).shuffle().batch(4).take(3),
    "cut epochs": lambda *parts: mixed(*parts).shuffle().repeat().batch(4).take(7),
    "cut epochs in order": lambda *parts: mixed(*parts).repeat().take(28).batch(4),
    "endless parts": lambda big, small: mixed(big.repeat(), small.repeat()).batch(4).take(7),
    "one endless part": lambda big, small: mixed(big.shuffle().repeat(), small).batch(4),
    "nested": lambda big, small: fl.mix([mixed(big, small)], [1]).shuffle().batch(4),
    "in a concat": lambda big, small: fl.concat([mixed(big, small), big.take(0)]).batch(4),
    "cache": lambda *parts: mixed(*parts).cache().shuffle().batch(4),
    "filter": lambda *parts: mixed(*parts).filter(bool).batch(4),
    "pack": lambda *parts: mixed(*parts).map(as_tokens).pack("id", 2).repeat().batch(2),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_sample_comes_again_before_its_part_is_gone_through(parts, form):
    loader = fl.Loader(FORMS[form](*parts), workers=0)
    samples = drawn(itertools.islice(endlessly(loader), 40))
    assert_gone_through(samples, BIG)
    assert_gone_through(samples, SMALL, times=8)


@pytest.mark.filterwarnings("error")  # As a replay would give.
@pytest.mark.parametrize("form", FORMS)
def test_a_mix_resumes_at_every_step(parts, form):
    data = FORMS[form](*parts)
    whole, resumed = fl.Loader(data, workers=0), fl.Loader(data, workers=0)
    state = whole.state_dict()
    for batch in itertools.islice(endlessly(whole), len(BIG) // 3 + 5):  # Into BIG's next pass.
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert drawn([next(endlessly(resumed))]) == drawn([batch])
        state = whole.state_dict()


@pytest.mark.parametrize("form", ["shuffled epochs", "take steps", "cut epochs", "in a concat"])
def test_an_epoch_is_the_same_however_it_is_reached(parts, form):
    data = FORMS[form](*parts)
    loader = fl.Loader(data, workers=0)
    epochs = [[drawn([batch]) for batch in loader] for _ in range(6)]
    assert drawn([fl.Loader(data, workers=0).batch_at(1, epoch=5)]) == epochs[5][1]
    hasty = fl.Loader(data, workers=0)
    assert [drawn(itertools.islice(hasty, 2)) for _ in range(6)] == [e[0] + e[1] for e in epochs]


def test_a_later_shuffle_reaches_the_parts(parts):
    data = mixed(*parts).filter(bool).shuffle().batch(16)
    assert max(n for n in drawn(fl.Loader(data, workers=0)) if n in BIG) > 20


def test_a_rare_part_gets_its_turn(parts):
    rare = parts[1].map(lambda _: {"id": -1})
    data = fl.mix([*parts, rare], [50, 49, 1]).repeat().batch(100)
    assert drawn(itertools.islice(fl.Loader(data, workers=0), 3)).count(-1) == 3


def test_the_first_samples_of_a_mix_are_a_fixed_set(parts):
    loader = fl.Loader(mixed(*parts).take(8).batch(4), workers=0)
    assert drawn(loader) == drawn(loader) == drawn(loader)


def test_positions_in_a_mix_hold_nothing_out():
    data = mixed(numbers(120), numbers(4))
    for hold_out in (lambda d: d.split([0.5, 0.5])[0], lambda d: d.skip(8)):
        with pytest.raises(fl.FeedlineError, match=r"after mix.*on the parts"):
            hold_out(data)
        loader = fl.Loader(hold_out(data.take(16)).batch(4), workers=0)
        assert drawn(loader) == drawn(loader)


def test_set_epoch_does_not_send_an_endless_mix_back_to_its_start(parts):
    loader = fl.Loader(mixed(*parts).shuffle().repeat().batch(4), workers=0)
    list(itertools.islice(loader, 3))
    with pytest.raises(fl.FeedlineError, match=r"set_epoch\(1\).*take\(steps\)"):
        loader.set_epoch(1)


@pytest.mark.parametrize(
    "cut",
    [
        lambda d: d.take(20).batch(4),
        lambda d: d.batch(4).take(7),
        lambda d: d.repeat().take(20).repeat().batch(4),
        lambda d: d.take(500).batch(4),
    ],
)
def test_take_reaches_the_ends_of_a_shuffled_streams_files(tmp_path, cut):
    loader = fl.Loader(cut(big_stream(tmp_path).shuffle()), workers=0)
    assert_gone_through(drawn(itertools.islice(endlessly(loader), len(BIG) // 2)), BIG)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", range(1, 9))
def test_lanes_keep_their_places_on_other_ranks_when_one_has_ended(tmp_path, steps):
    (tmp_path / "small").mkdir()
    big = number_stream(number_files(tmp_path, [60, 60]), lanes=2)
    small = number_stream(number_files(tmp_path / "small", [2, 6]), lanes=2)
    data = fl.mix([big, small.map(lambda _: {"id": -1})], [1, 1]).batch(2)
    loaders = [fl.Loader(data, workers=0, rank=n, world_size=2, uneven=True) for n in range(2)]
    samples = [n for loader in loaders for n in drawn(itertools.islice(loader, steps))]
    alone = fl.Loader(data, workers=0)
    alone.load_state_dict(json.loads(json.dumps([loader.state_dict() for loader in loaders])))
    alone.load_state_dict(json.loads(json.dumps(alone.state_dict())))
    samples = sorted(n for n in samples + drawn(alone) + drawn(alone) + drawn(alone) if n >= 0)
    for start in (0, 60):
        own = [n for n in samples if start <= n < start + 60]
        assert own == list(range(start, start + len(own))) and len(own) > 8
