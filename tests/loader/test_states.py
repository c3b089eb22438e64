"""Damaged and forged states. Each is refused by Feedline's own error, or gives some batches."""

import contextlib
import copy
import itertools
import json
import random
import zlib

import numpy as np
import pytest

import feedline as fl
from support import frozen, number_files, number_stream, numbers

ODD = [None, True, -1, 0, 1, 3, 2**40, 2**63 - 1, 2**64, 1.5, float("nan"), "", "ended", "\udcff"]
ODD += [[], [[]], [0], [None, 1], {}, {"a": 1}]


def tokens(sample):
    return {"tokens": [int(sample["id"])] * (1 + sample["id"] % 5)}


PIPELINES = {
    "indexed": lambda a, b: numbers(50).shuffle().repeat().batch(3),
    "counted": lambda a, b: fl.concat([a.take(20), b]).batch(2).repeat(2).take(30),
    "mixed": lambda a, b: fl.mix([a, b], [2, 1]).repeat().skip(2).batch(2),
    "packed": lambda a, b: a.map(tokens).shuffle().pack("tokens", 4).batch(2),
    "bucketed": lambda a, b: b.bucket("id", max_total=200, max_size=3),
    "unrolled": lambda a, b: numbers(40).flat_map(lambda s: [s, s]).shuffle().batch(2),
}


@pytest.fixture(params=PIPELINES)
def loader(request, tmp_path):
    paths = number_files(tmp_path, [13, 9, 30, 7, 8, 21])
    streams = (number_stream(part, open_files=2, lanes=2) for part in (paths[:3], paths[3:]))
    with fl.Loader(PIPELINES[request.param](*streams), workers=0) as loader:
        take(loader, 3)
        yield loader


def take(loader, count):
    return list(itertools.islice(loader, count))


def changed(value, rng, choices):
    """A copy in which one part is replaced, dropped or doubled."""
    root = [copy.deepcopy(value)]
    places = [(root, 0)]
    for holder, name in places:
        if isinstance(part := holder[name], list | dict):
            places += [(part, n) for n in (part if isinstance(part, dict) else range(len(part)))]
    holder, name = rng.choice(places)
    if holder is root or (chance := rng.random()) < 0.8:
        holder[name] = rng.choice(choices)
    elif chance < 0.9 or isinstance(holder, dict):
        del holder[name]
    else:
        holder.insert(name, holder[name])
    return root[0]


def sealed(state, text):
    seal = zlib.crc32(f"{state['epoch']} {state['samples']} {text}".encode())
    return {**state, "stream": f"{seal:08x} {text}"}


@pytest.mark.filterwarnings("ignore:This state lacks")
def test_a_changed_state_is_refused_or_works_and_leaves_the_loader_whole(loader):
    state, rng, refused = json.loads(json.dumps(loader.state_dict())), random.Random(0), 0
    expected, deep = loader.batch_at(3), []
    for _ in range(5000):
        deep = [deep]
    for _ in range(150):
        if "stream" in state and rng.random() < 0.8:
            place = json.loads(state["stream"].partition(" ")[2])
            forged = sealed(state, json.dumps(changed(place, rng, ODD)))
        else:
            forged = changed(state, rng, [*ODD, deep, 10**5000, np.arange(3), b"1"])
        try:
            loader.load_state_dict(rng.choice([forged, [forged], [state, forged]]))
        except fl.FeedlineError as error:
            refused += 1
            assert len(str(error)) < 3000
            assert loader.state_dict() == state
        else:
            with contextlib.suppress(fl.FeedlineError):
                take(loader, 2)
            json.dumps(loader.state_dict())
            loader.load_state_dict(state)
    assert frozen(take(loader, 1)) == frozen([expected])
    assert 50 < refused < 150


def test_any_one_changed_character_of_a_streams_place_is_noticed(tmp_path):
    with fl.Loader(number_stream(number_files(tmp_path, [30, 30])).batch(2), workers=0) as loader:
        take(loader, 7)
        state = loader.state_dict()
        for place, old in enumerate(text := state["stream"]):
            damaged = text[:place] + ("1" if old == "0" else "0") + text[place + 1 :]
            with pytest.raises(fl.FeedlineError, match="not a loader's state"):
                loader.load_state_dict({**state, "stream": damaged})


@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, "[10000000000,[0],[1,2],null]", "[2,[0],[1000000000,2],null]", "[1,[0],[1,2]]"],
    ids=["deep", "lanes", "ranks", "short"],
)
def test_a_forged_state_cannot_ask_for_endless_work(tmp_path, text):
    loader = fl.Loader(number_stream(number_files(tmp_path, [30])).batch(2), workers=0)
    with loader, pytest.raises(fl.FeedlineError, match="not a loader's state"):
        loader.load_state_dict(sealed({**loader.state_dict(), "samples": 4}, text))


def test_a_cursor_far_past_the_end_of_its_file_is_an_error(tmp_path):
    with fl.Loader(number_stream(number_files(tmp_path, [30])).batch(2), workers=0) as loader:
        text = f"[1,[0],[1,2],[4,[[0,[1,1,0,0,[[0,{2**60},0]]]]]]]"
        loader.load_state_dict(sealed({**loader.state_dict(), "samples": 4}, text))
        with pytest.raises(fl.FeedlineError, match="gave other records"):
            take(loader, 1)


def test_buckets_that_differ_in_a_seventh_digit_are_told_apart():
    one, other = (
        fl.Loader(numbers(9).bucket("id", max_total=total, max_size=4), workers=0)
        for total in (1_000_001, 1_000_002)
    )
    with pytest.raises(fl.FeedlineError, match=r"max_total=1000001,.*max_total=1000002,"):
        other.load_state_dict(one.state_dict())


def test_a_packed_document_that_has_shrunk_since_the_state_is_an_error(tmp_path):
    def packed(length):
        data = number_stream(number_files(tmp_path, [5])).map(lambda _: {"t": [1] * length})
        return fl.Loader(data.pack("t", 4), workers=0)

    with packed(10) as loader, packed(3) as resumed:
        take(loader, 2)
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(fl.FeedlineError, match="8 tokens into a document, which now has 3"):
            take(resumed, 1)
