"""`sample` and `repeat_each`."""

import random
from collections import Counter

import numpy as np
import pytest

import feedline as fl
from support import numbers


def epochs(data, count=1, field="id"):
    with fl.Loader(data.batch(1000), workers=0) as loader:
        return [[value for batch in loader for value in list(batch[field])] for _ in range(count)]


def drawing(sample):
    return {**sample, "draw": random.random()}


def test_draws_follow_the_weights_and_differ_between_epochs():
    first, second = epochs(numbers(5).sample([0, 1e307, 0, 1.5e308, 0], 16_000), 2)
    assert set(first) == {1, 3} and first != second
    assert first.count(1) == pytest.approx(1000, abs=100)
    assert len(numbers(5).sample(np.ones(5, bool))) == 5


def test_without_replacement_it_is_as_if_drawn_in_turn():
    data = numbers(4).sample([1, 0, 2, 7], 2, replace=False).repeat(2000)
    pairs = Counter(map(tuple, np.reshape(epochs(data)[0], (-1, 2)).tolist()))
    shares = {0: 0.1, 2: 0.2, 3: 0.7}
    expected = {
        (a, b): p * q / (1 - p) for a, p in shares.items() for b, q in shares.items() if a != b
    }
    assert {pair: count / 2000 for pair, count in pairs.items()} == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("values", [("a", "b", "c"), (1, 2.5, 2**60)])
def test_a_fields_values_come_equally_often(values):
    kinds = [values[0]] * 90 + [values[1]] * 9 + [values[2], "left out"]
    rows = fl.source(list(enumerate(kinds))).filter(lambda row: row[1] != "left out")
    (ids,) = epochs(rows.sample(1, 1500).map(lambda row: {"id": row[0]}))
    counts = Counter(kinds[number] for number in ids)
    assert counts == pytest.approx(dict.fromkeys(values, 500), abs=60)


@pytest.mark.parametrize("rare", [-1, float("nan"), 2**60 + 1])
def test_a_value_is_one_class_whatever_lies_beside_it(rare):
    labels = [2**60] * 3000 + [rare] * 5
    rows = fl.source([{"id": n, "label": label} for n, label in enumerate(labels)])
    (ids,) = epochs(rows.sample("label", 1000).map(lambda row: {"id": row["id"]}))
    assert sum(number >= 3000 for number in ids) == pytest.approx(500, abs=60)


def test_counting_runs_no_stage_that_keeps_the_field():
    balanced = numbers(4).map(lambda _: 1 / 0, keeps="id").sample("id").map(dict)
    assert len(fl.concat([numbers(2), balanced])) == 6


def test_an_image_folders_labels_are_counted_without_reading(tmp_path, monkeypatch):
    for name, count in {"cat": 30, "dog": 2}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            (tmp_path / name / f"{number}.jpg").write_bytes(b"\xff\xd8\xff%d" % number)
    folder = fl.image_folder(tmp_path).skip(3)
    measured = epochs(folder.map(dict).sample("label", 400), field="image")
    assert epochs(folder.sample("label", 400), field="image") == measured
    monkeypatch.setattr(type(folder._pipeline.source), "fetch", None)
    assert len(folder.decode_image("image").sample("label")) == 29


@pytest.mark.parametrize(
    "data",
    [
        numbers(3).map(drawing).sample([1, 1, 1], 50),
        numbers(9).map(drawing).shuffle().repeat_each(3),
        numbers(9).repeat_each(2).repeat_each(2).map(drawing),
        numbers(3).sample([1, 1, 1], 9).repeat_each(2).map(drawing),
    ],
)
def test_each_copy_has_its_own_augmentation(data):
    first, second = epochs(data, 2, "draw")
    assert len({*first, *second}) == 2 * len(data)


def test_copies_come_in_a_row():
    first, second = epochs(numbers(20).shuffle().repeat_each(3), 2)
    assert [first[::3], second[::3]] == epochs(numbers(20).shuffle(), 2)
    assert first[::3] == first[1::3] == first[2::3]
    assert epochs(numbers(2).repeat().repeat_each(2).take(5)) == [[0, 0, 1, 1, 0]]


def test_a_state_is_refused_with_other_weights():
    def loader(weights):
        return fl.Loader(numbers(3).sample(weights).batch(1), workers=0)

    next(iter(saved := loader([1, 2, 3])))
    loader([2, 4, 6]).load_state_dict(saved.state_dict())
    with pytest.raises(fl.FeedlineError, match="sample"):
        loader([3, 2, 1]).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.sample([1, 2]), "2 weights for 3 samples"),
        (lambda data: data.sample([1, -1, 1]), "weight number 1 is -1"),
        (lambda data: data.sample([1, 1, np.nan]), "weight number 2 is nan"),
        (lambda data: data.sample([0, 0, 0]), "all 0"),
        (lambda data: data.sample({"a": 1}), "a number for each sample"),
        (lambda data: data.sample([[1], [1, 2]]), "a number for each sample"),
        (lambda data: data.sample([1, 0, 1], replace=False), "only 2 can be drawn"),
        (lambda data: data.take(0).sample("id", 2), "only 0 can be drawn"),
        (lambda data: data.sample("label"), "no field 'label'"),
        (lambda data: data.map(lambda s: {"id": [1]}).sample("id"), "cannot count its values"),
        (lambda data: data.shuffle().sample("id"), "Call it first"),
        (lambda data: data.repeat(2).sample("id"), "cannot follow repeat"),
        (lambda data: data.repeat().sample("id"), "known length"),
        (lambda data: data.sample("id").split([0.5, 0.5]), "before sample"),
        (lambda data: data.repeat_each(2).split([0.5, 0.5]), "Split first"),
        (lambda data: data.repeat_each(0), "n=0"),
        (lambda data: data.batch(1).repeat_each(2), "before batch"),
        (lambda data: data.flat_map(list).repeat_each(2), r"\[sample\] \* 2"),
        (lambda data: data.shuffle().pack("id", 2).repeat_each(2), "cut anew"),
    ],
)
def test_what_would_mislead_is_refused(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        len(build(numbers(3)))
