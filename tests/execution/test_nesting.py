"""Samples that are nested past the limit, or contain themselves."""

import pytest

import feedline as fl
from support import capped, ids, numbers, run

WAYS = """
import feedline as fl

def wrapped(wrap, levels):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value

def cycle(value, name):
    value[name] = value
    return value

def outcomes(value, pad=False):
    one, sample = fl.source([0]), lambda _: {"x": value}
    made = one.map(sample)
    for data in [made.batch(1, pad={"x": 0})] if pad else (
        made, made.batch(1), made.cache(), one.batch(1, collate=sample), fl.source([sample(0)]),
        one.flat_map(lambda _: [sample(0)]), fl.files("pipe:true", lambda _: [sample(0)]),
    ):
        try:
            yield len(list(fl.Loader(data, workers=0)))
        except fl.FeedlineError as error:
            yield str(error)

WRAPS = [lambda v: [v], lambda v: ["", v], lambda v: (v,), lambda v: {"a": v}]
"""


def test_every_way_refuses_a_deep_or_cyclic_sample_by_the_setting():
    capped(
        WAYS
        + """
bad = [wrapped(wrap, levels) for wrap in WRAPS for levels in (101, 100_000)]
twice = []
twice += [twice, twice]
for value in [*bad, cycle({}, "a"), cycle([0], 0), cycle([0, 0], 1), twice]:
    for text in [*outcomes(value), *(outcomes(value, pad=True) if value is twice else ())]:
        assert str(text).startswith("In ") and len(text) < 400, text
        assert "limit of 100 levels. If that is right, raise FEEDLINE_MAX_NESTING" in text, text
for wrap in WRAPS:
    assert set(outcomes(wrapped(wrap, 99))) == {1}
"""
    )


def test_raising_the_setting_lets_it_through(monkeypatch):
    deep = "leaf"
    for _ in range(150):
        deep = {"a": deep}
    with pytest.raises(fl.FeedlineError, match="FEEDLINE_MAX_NESTING"):
        run(fl.source([deep]), workers=1)
    monkeypatch.setenv("FEEDLINE_MAX_NESTING", "150")
    assert run(fl.source([deep]), workers=1) == [deep]


def test_a_cache_keeps_the_samples_beside_a_cyclic_one():
    def tangle(sample):
        if sample["id"] == 1:
            sample["self"] = sample
        return sample

    masked = run(numbers(3).map(tangle).cache().batch(3), epochs=2, on_error="mask")
    assert [batch["__valid__"].tolist() for batch in masked] == [[True, False, True]] * 2
    assert [batch[::2] for batch in ids(masked)] == [[0, 2]] * 2
