"""Random pipelines, ranks, workers and resume points, against plain lists."""

import itertools
import json

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline as fl
from support import ids, numbers, run


def added(step):
    return lambda sample: {"id": int(sample["id"]) + step}


# Each takes a dataset, the list of its samples and a number, and does the same to both.
STAGES = {
    "take": lambda d, x, n: (d.take(4 * n), x[: 4 * n]),
    "skip": lambda d, x, n: (d.skip(n), x[n:]),
    "repeat": lambda d, x, n: (d.repeat(1 + n % 2), x * (1 + n % 2)),
    "map": lambda d, x, n: (d.map(added(n)), [i + n for i in x]),
    "filter": lambda d, x, n: (
        d.filter(lambda s: s["id"] % (n + 1)),
        [i for i in x if i % (n + 1)],
    ),
    "cache": lambda d, x, n: (d.cache(), x),
    "concat": lambda d, x, n: (
        fl.concat([d, numbers(n).map(added(100))]),
        [*x, *range(100, 100 + n)],
    ),
    "mix": lambda d, x, n: (  # With `take`, every pass has the same samples.
        fl.mix([d, numbers(n).map(added(200)).repeat()], [1, 1]).take(2 * len(x)),
        [i for k, own in enumerate(x) for i in (own, 200 + k % n)],
    ),
}


def steps_of(samples, size, remainder):
    if remainder == "pad":
        filled = itertools.islice(itertools.cycle(samples), -(-len(samples) // size) * size)
        samples = list(filled)
    return [samples[i : i + size] for i in range(0, len(samples) - size + 1, size)]


@settings(max_examples=60)
@given(
    length=st.integers(1, 40),
    stages=st.lists(st.tuples(st.sampled_from(sorted(STAGES)), st.integers(1, 7)), max_size=4),
    shuffled=st.booleans(),
    remainder=st.sampled_from(["drop", "pad"]),
    ranks=st.tuples(*[st.sampled_from([1, 2, 3])] * 2),
    workers=st.sampled_from([0] * 9 + [2]),
    stop=st.integers(0, 12),
)
def test_pipelines_agree_with_lists(length, stages, shuffled, remainder, ranks, workers, stop):
    data, samples = numbers(length), list(range(length))
    for name, number in stages:
        data, samples = STAGES[name](data, samples, number)
    assume(len(samples) >= 6)
    epochs = [samples, samples]
    if shuffled:
        data = data.take(len(samples)).shuffle()
        order = ids(run(data, epochs=2))
        epochs = [order[: len(samples)], order[len(samples) :]]
        assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(samples)
    expected = [step for epoch in epochs for step in steps_of(epoch, 6, remainder)]
    data, found, state = data.batch(global_size=6, remainder=remainder), [], None
    stop = min(stop, len(expected))
    for world_size, count in zip(ranks, (stop, len(expected) - stop), strict=True):
        slices, start = [], state
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "workers": workers * (rank == 0)}
            with fl.Loader(data, **options) as loader:
                if start:
                    loader.load_state_dict(start)
                batches = itertools.chain.from_iterable(itertools.repeat(loader))
                slices.append(ids(itertools.islice(batches, count)))
                state = json.loads(json.dumps(loader.state_dict()))
        found += [np.concatenate(step).tolist() for step in zip(*slices, strict=True)]
    assert found == expected
