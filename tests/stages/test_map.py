"""`map`'s options `batched` and `keeps`, and the loader's `worker_init`."""

import functools
import os
import random

import numpy as np
import pytest

import feedline as fl
from support import counter, frozen, ids, numbers, run


def squares(batch):
    assert all(type(values) is list for values in batch.values())
    return {**batch, "square": np.array(batch["id"]) ** 2}


def test_a_batched_function_gives_what_a_plain_one_does_in_fewer_calls():
    sizes = []

    def noting(batch):
        sizes.append(len(batch["id"]))
        return squares(batch)

    plain = numbers(64).map(lambda s: {**s, "square": s["id"] ** 2}).shuffle().batch(32)
    batched = numbers(64).map(noting, batched=True).shuffle().batch(32)
    assert frozen(run(batched)) == frozen(run(plain))
    assert sizes.count(32) == 2
    assert len(sizes) <= 8


def test_a_batched_function_may_work_in_place_and_meet_samples_with_other_fields():
    def doubled(batch):
        for row in batch["x"]:
            row *= 2
        return {"id": [row[0] for row in batch["x"]]}

    samples = [{"x": np.array([n]), **({"extra": 0} if n == 5 else {})} for n in range(8)]
    batches = run(fl.source(samples).map(doubled, batched=True).batch(4), epochs=2)
    assert ids(batches) == [[0, 2, 4, 6], [8, 10, 12, 14]] * 2


def test_a_batched_function_may_put_a_reused_buffer_among_its_samples():
    buffer = np.zeros((4, 1), int)

    def filled(batch):
        for row, number in enumerate(batch["id"]):
            buffer[row] = number
            batch["id"][row] = buffer[row]
        return batch

    data = numbers(4).shuffle().map(filled, batched=True).batch(4)
    assert sorted(np.ravel(ids(run(data)))) == [0, 1, 2, 3]


def test_fields_that_a_batched_function_makes_from_one_list_share_no_array():
    def masked(sample):
        sample["labels"][0] = -100
        return sample

    data = fl.source([{"tokens": np.array([n, n])} for n in range(2)])
    data = data.map(lambda b: {**b, "labels": b["tokens"].copy()}, batched=True)
    (batch,) = run(data.map(masked).batch(2))
    assert batch["tokens"].tolist() == [[0, 0], [1, 1]]
    assert batch["labels"].tolist() == [[-100, 0], [-100, 1]]


def test_the_bad_sample_of_a_group_is_found():
    data = numbers(8).map(lambda b: {"id": [n + 0 // int(n - 5) for n in b["id"]]}, batched=True)
    with pytest.raises(fl.FeedlineError, match=r"In sample 5: .*ZeroDivisionError"):
        run(data.batch(4))
    masks = [batch["__valid__"].tolist() for batch in run(data.batch(4), on_error="mask")]
    assert masks == [[True] * 4, [True, False, True, True]]


def test_work_in_place_does_not_make_a_good_sample_bad():
    def lowered(batch):
        for row in batch["x"]:
            row -= 1
            assert row >= 0
        return batch

    data = fl.source([{"x": np.array([n])} for n in (1, 1, 0, 1)]).map(lowered, batched=True)
    (batch,) = run(data.batch(4), on_error="mask")
    assert batch["__valid__"].tolist() == [True, True, False, True]


def test_padding_is_noticed_where_the_longest_sample_comes_first():
    def padded(batch):
        return {"text": [text.ljust(max(map(len, batch["text"]))) for text in batch["text"]]}

    data = fl.source([{"text": "a" * n} for n in (9, 9, 9, 9, 9, 9, 8, 7)])
    with pytest.raises(fl.FeedlineError, match="another result alone"):
        run(data.map(padded, batched=True).batch(8))


def test_a_batched_function_may_draw_while_it_sets_itself_up():
    @functools.cache
    def model():
        return np.random.rand(3) * 0

    data = numbers(8).map(lambda b: {"id": b["id"] + model()[0]}, batched=True)
    assert ids(run(data.batch(8))) == [list(range(8))]


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: random.random() and b, "draws random numbers"),
        (lambda b: np.random.rand() and b, "draws random numbers"),
        (lambda b: OWN.random() and b, "draws random numbers"),
        (lambda b: {"id": np.random.default_rng().random(len(b["id"]))}, "another result alone"),
        (lambda b: {"id": [np.zeros(max(b["id"]))] * len(b["id"])}, "another result alone"),
        (lambda b: {"id": [int(np.squeeze(b["id"]))]}, "Only on a group"),
        (lambda b: {"id": b["id"][:1]}, r"got 4 samples, and returned 1 values for 'id'"),
        (lambda b: {"id": "four"}, "returned a str for 'id'"),
        (lambda b: b["id"], "return a dict of lists"),
    ],
)
def test_a_batched_function_whose_result_depends_on_the_group_is_refused(function, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(numbers(8).map(function, batched=True).batch(4), on_error="replace")


def test_batched_is_refused_where_it_cannot_hold():
    with pytest.raises(fl.FeedlineError, match="rng=True"):
        numbers(8).map(squares, batched=True, rng=True)
    with pytest.raises(fl.FeedlineError, match="after batch"):
        numbers(8).batch(2).map(squares, batched=True)
    with pytest.raises(fl.FeedlineError, match="Map the samples to dicts"):
        run(fl.source([(1, 2)]).map(squares, batched=True))


def bucketed(data):
    return data.shuffle().bucket("id", max_total=40, max_size=4)


@pytest.mark.parametrize(
    "build",
    [
        lambda kept: kept(numbers(20)),
        lambda kept: kept(numbers(30).filter(lambda s: s["id"] < 20)).cache(),
        lambda kept: kept(numbers(20).map(lambda s: {"id": 19 - s["id"]})),
        lambda kept: fl.concat([kept(numbers(10)), kept(numbers(20).skip(10))]),
    ],
)
def test_bucket_measures_a_kept_field_without_the_function(tmp_path, build):
    noting, noted = counter(tmp_path / "calls")
    data = bucketed(build(lambda data: data.map(noting, keeps="id")))
    with fl.Loader(data, workers=0) as loader:
        assert len(loader) and noted() == []
        batches = list(loader)
    assert noted() == list(range(20))
    assert frozen(batches) == frozen(run(bucketed(build(lambda data: data.map(dict)))))


def test_a_filter_still_sees_what_a_keeping_function_made():
    data = numbers(20).map(lambda s: {**s, "odd": s["id"] % 2}, keeps=["id"])
    for before in (data, fl.concat([data])):
        batches = ids(run(bucketed(before.filter(lambda s: s["odd"]))))
        assert sorted(n for batch in batches for n in batch) == list(range(1, 20, 2))


def test_bucket_reads_and_decodes_nothing_for_another_field(tmp_path):
    data = fl.source([{"id": 1, "image": "absent.png"}]).read("image", tmp_path)
    assert len(bucketed(data.decode_image("image").map(squares, batched=True, keeps="id"))) == 1
    with pytest.raises(fl.FeedlineError, match=r"absent\.png"):
        len(data.bucket("image", max_total=40, max_size=4))


def in_place(sample):
    sample["wave"][0] += 1
    return sample


@pytest.mark.parametrize(
    "function", [in_place, lambda s: {}, lambda s: {"wave": s["wave"].reshape(2, 1)}]
)
def test_a_change_to_a_kept_field_is_refused(function):
    data = fl.source([{"wave": np.array([0, np.nan])}])
    assert len(run(data.map(dict, keeps=["wave"]))) == 1
    with pytest.raises(fl.FeedlineError, match="changed or dropped the field 'wave'"):
        run(data.map(function, keeps=["wave"]), on_error="replace")


def test_worker_init_runs_once_in_each_worker_before_its_samples(anywhere, monkeypatch):
    def init():
        os.environ["INITS"] = os.environ.get("INITS", "") + "x"

    monkeypatch.setenv("INITS", "")
    data = numbers(20).map(lambda s: os.environ["INITS"]).batch(2)
    batches = run(data, epochs=2, worker_init=init, **anywhere)
    assert {text for batch in batches for text in batch} == {"x"}


def test_a_named_cache_notices_another_worker_init(monkeypatch):
    monkeypatch.setattr(np, "setting", 0, raising=False)
    data = numbers(2).map(lambda s: np.setting).cache(name="initialised")
    for value in (1, 2):
        assert run(data, worker_init=lambda n=value: setattr(np, "setting", n)) == [value] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_worker_init_is_named(workers):
    with pytest.raises(fl.FeedlineError, match="takes no arguments"):
        fl.Loader(numbers(2), worker_init=lambda worker_id: None)
    with pytest.raises(fl.FeedlineError, match="worker_init raised ZeroDivisionError"):
        run(numbers(2), workers=workers, worker_init=lambda: 1 / 0)


def test_a_dataset_shows_its_kind():
    assert repr(numbers(2).filter(bool).batch(2)) == "<Dataset: indexed, batched>"
    later = numbers(2).shuffle().take(1).filter(bool).repeat()
    assert repr(later) == "<Dataset: a stream from filter on, endless>"
    assert repr(fl.text_lines("a.txt", stream=True)) == "<Dataset: a stream>"
