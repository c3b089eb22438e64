import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from support import frozen, ids, numbers, run


def with_draw(sample):
    return {**sample, "draw": random.random()}


def draws(data, **options):
    return [(int(sample["id"]), sample["draw"]) for sample in run(data, **options)]


STAGES = st.lists(
    st.tuples(st.sampled_from(["take", "skip"]), st.integers(0, 10))
    | st.tuples(st.just("repeat"), st.integers(1, 3)),
    max_size=3,
)
ON_LISTS = {"take": lambda x, n: x[:n], "skip": lambda x, n: x[n:], "repeat": lambda x, n: x * n}


def apply(stages, data, expected):
    for name, n in stages:
        data, expected = getattr(data, name)(n), ON_LISTS[name](expected, n)
    return data, expected


@given(st.integers(1, 12), STAGES, st.integers(1, 4), st.sampled_from(["keep", "drop"]), STAGES)
def test_stages_agree_with_lists(length, before, size, remainder, after):
    data, samples = apply(before, numbers(length), list(range(length)))
    assert ids(run(data)) == samples
    batches = [samples[i : i + size] for i in range(0, len(samples), size)]
    batches = [batch for batch in batches if remainder == "keep" or len(batch) == size]
    data, batches = apply(after, data.batch(size, remainder=remainder), batches)
    assert ids(run(data)) == batches
    assert len(data) == len(batches)


def test_golden_order_and_draws():
    """A saved state must lead to the same samples, and the same randomness, in every release."""
    data = numbers(10).split([0.8, 0.2])[0].shuffle().repeat(2).map(with_draw)
    result = draws(data, seed=3, epochs=2)
    assert "".join(str(number) for number, _ in result) == "96152084091456825489201656401829"
    assert result[-1][1] == 0.24166684130026195


def test_shuffle_changes_with_seed_epoch_and_pass():
    def passes(data, **options):
        order = ids(run(data, **options))
        return [tuple(order[i : i + 50]) for i in range(0, len(order), 50)]

    data = numbers(50).shuffle()
    orders = [*passes(data.repeat(2), epochs=2), *passes(data, seed=1, epochs=2)]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len(set(orders)) == 6
    assert passes(data.repeat().take(100)) == passes(data, epochs=2)


def test_batches_are_mixed_from_the_first():
    batches = run(numbers(10_000).shuffle().batch(64).take(20))
    classes = [len(set(batch["id"] // 100)) for batch in batches]
    assert min(classes) >= 38
    assert 45 < np.mean(classes) < 50


def test_take_after_shuffle_draws_anew_each_epoch():
    first, second = ids(run(numbers(1000).shuffle().take(10).batch(10), epochs=2))
    assert set(first) != set(second)


def test_split_is_disjoint_and_fixed():
    parts = numbers(100).split([0.7, 0.2, 0.1])
    members = [ids(run(part)) for part in parts]
    assert [len(part) for part in parts] == [70, 20, 10]
    assert sorted(n for part in members for n in part) == list(range(100))
    assert sorted(members[2]) != list(range(90, 100))
    assert ids(run(parts[2], seed=5, epochs=2)) == members[2] * 2
    assert set(ids(run(numbers(100).split([0.7, 0.2, 0.1], seed=1)[2]))) != set(members[2])


def test_map_commutes_with_shuffle_and_repeat():
    data = numbers(20)
    first = draws(data.map(with_draw).shuffle().repeat(2))
    assert first == draws(data.shuffle().repeat(2).map(with_draw))
    assert sorted(first) == sorted(draws(data.repeat(2).map(with_draw)))
    assert len({draw for _, draw in first}) == 40


def test_all_generators_are_seeded_apart_and_alike_everywhere(anywhere):
    def draw(sample, rng):
        return {"draws": [random.random(), np.random.rand(), rng.random()]}

    def again(sample):
        return {"draws": [*sample["draws"], random.random()]}

    data = numbers(12).map(draw, rng=True).map(again).batch(4)
    batches = run(data, epochs=2, **anywhere)
    assert frozen(batches) == frozen(run(data, epochs=2))
    assert len(np.unique([batch["draws"] for batch in batches])) == 2 * 12 * 4


def test_torch_is_seeded_even_if_first_imported_by_the_function():
    def draw(sample):
        import torch

        return torch.rand(2)

    data = numbers(6).map(draw).batch(2)
    batches = run(data, workers=1)
    assert frozen(batches) == frozen(run(data))
    assert len(np.unique(batches)) == 12


def test_the_trainers_generators_are_not_disturbed():
    import torch

    def generate():
        return random.random(), np.random.randn(), torch.rand(1).item()

    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        generate()  # Leaves NumPy holding the second of a pair of normal numbers.
        action()
        return generate()

    data = numbers(8).map(lambda _: generate()).batch(4, collate=lambda _: generate())
    assert after(lambda: run(data)) == after(lambda: None)


def test_seed_globals_false_leaves_the_generators_running():
    random.seed(5)
    expected = [random.random() for _ in range(6)]
    random.seed(5)
    assert [draw for _, draw in draws(numbers(6).map(with_draw, seed_globals=False))] == expected


def test_map_after_batch_is_keyed_by_pass_step_and_rank():
    data = numbers(8).batch(2).map(with_draw).repeat(2)
    batches = [b for rank in (0, 1) for b in run(data, epochs=2, rank=rank, world_size=2)]
    assert len({batch["draw"] for batch in batches}) == len(batches) == 16
    assert ids(batches[:2]) == [[0, 1], [4, 5]]


def test_pad_fills_with_real_samples_and_marks_every_batch():
    batches = run(numbers(5).batch(2, remainder="pad", multiple_of=2))
    assert ids(batches) == [[0, 1], [2, 3], [4, 0], [1, 2]]
    assert [b["__valid__"].tolist() for b in batches] == [[1, 1], [1, 1], [1, 0], [0, 0]]
    assert batches[0]["__valid__"].dtype == bool


def test_multiple_of_with_drop_and_keep():
    assert len(numbers(11).batch(2, remainder="drop", multiple_of=4)) == 4
    assert ids(run(numbers(3).batch(2, multiple_of=2))) == [[0, 1], [2]]
    with pytest.raises(fl.FeedlineError, match=r"3 steps.*remainder='drop'"):
        len(numbers(5).batch(2, multiple_of=2))


def test_collate_replaces_stacking(anywhere):
    def collate(samples):
        return {"joined": np.concatenate([np.arange(sample["id"]) for sample in samples])}

    first, last = run(numbers(4).batch(3, collate=collate, remainder="pad"), **anywhere)
    assert first["joined"].tolist() == [0, 0, 1]
    assert last["__valid__"].tolist() == [True, False, False]


def test_an_epoch_with_no_steps_is_reported_and_ends(caplog, anywhere):
    with fl.Loader(numbers(3).batch(4, remainder="drop"), **anywhere) as loader:
        assert list(loader) == []
        assert loader.epoch == 1
    assert "leaves out all 3 samples" in caplog.text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.shuffle().split([0.5, 0.5]), "split before shuffle"),
        (lambda d: d.shuffle().take(4).skip(1), "skip before shuffle"),
        (lambda d: d.repeat(2).split([0.5, 0.5]), "Split first"),
        (lambda d: d.batch(2).shuffle(), "shuffle before batch"),
        (lambda d: d.repeat().shuffle(), r"\.shuffle\(\)\.repeat\(\)"),
        (lambda d: d.batch(2).batch(2), "batched already"),
        (lambda d: d.batch(2).decode_image("id"), "before batch"),
        (lambda d: d.batch(), "exactly one"),
        (lambda d: d.batch(2, global_size=2), "exactly one"),
        (lambda d: d.batch(0), "size=0"),
        (lambda d: d.batch(2.0), "size=2.0"),
        (lambda d: d.batch(2, remainder="wrap"), "'keep' or 'drop' or 'pad'"),
        (lambda d: d.take(-1), "n=-1"),
        (lambda d: d.repeat(0), "times=0"),
        (lambda d: d.split([0.5, 0.6]), "add up to 1"),
        (lambda d: d.split(0.9), "add up to 1"),
        (lambda d: d.map(3), "needs a function"),
        (lambda d: d[0], r"Run it with fl\.Loader"),
        (lambda d: next(iter(d)), r"Run it with fl\.Loader"),
        (fl.source, "Use that as it is"),
        (lambda d: d.decode_image(fl.image.RandomFlip()), "field's name first"),
        (lambda d: d.decode_image("id", 224), "not an image op"),
        (lambda d: d.decode_image("id", mode="L"), "'rgb' or 'gray'"),
        (lambda d: len(d.repeat()), "no length"),
        (lambda d: run(d.take(0).repeat()), "nothing to repeat"),
        (lambda d: run(d.map(lambda s: (1,)).batch(2, remainder="pad")), "not a dict"),
        (lambda d: run(d.batch(3, collate=tuple, remainder="pad")), "collate returned a tuple"),
        (lambda d: run(d.map(lambda s: None).batch(2)), "returned None"),
        (lambda d: run(d.batch(2).map(lambda b: None)), "batch 0.*returned None"),
        (lambda d: run(d.decode_image("photo")), r"no field 'photo'.*\['id'\]"),
    ],
)
def test_mistakes_are_refused_with_the_fix(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build(numbers(8))


def test_decode_image_takes_arrays_in_dicts_and_tuples():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 6, 3), np.uint8)
    crop = fl.image.CenterCrop(2)
    (batch,) = run(fl.arrays((pixels, np.arange(4))).decode_image(0, crop).batch(4))
    assert frozen(batch) == frozen((pixels[:, 2:4, 2:4], np.arange(4)))
    unlike = [{"image": pixels[0]}, {"image": pixels[1], "note": "x"}]
    samples = run(fl.source(unlike).decode_image("image", crop))
    assert frozen(samples[1]) == frozen({"image": pixels[1, 2:4, 2:4], "note": "x"})


def test_epochs_differ_under_two_endless_repeats():
    data = numbers(8).shuffle().repeat().take(8).batch(8).repeat().take(2)
    assert len(set(map(tuple, ids(run(data, epochs=2))))) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (fl.source(range(4)).shuffle(), r"skip after shuffle .* Call skip before shuffle\.$"),
        (fl.source(range(2)).sample([1, 1]), r"skip after sample .* Call skip before sample\.$"),
        (fl.byte_windows("a.bin", 4), r"after random byte windows .* byte_windows a stride\.$"),
    ],
)
def test_a_refused_order_names_only_the_stage_that_is_there(data, message):
    with pytest.raises(fl.FeedlineError, match=message):
        data.skip(1)


def test_each_sample_in_a_list_says_whether_it_is_padding():
    data = numbers(4).batch(3, collate=list, remainder="pad")
    for same in (data, data.map(lambda batch: [dict(sample) for sample in batch])):
        found = [[int(s["id"]) if s["__valid__"] else None for s in batch] for batch in run(same)]
        assert found == [[0, 1, 2], [3, None, None]]
    last = run(data.map(lambda batch: {"id": [sample["id"] for sample in batch]}))[-1]
    assert last["__valid__"].tolist() == [True, False, False]
    with pytest.raises(fl.FeedlineError, match="padding would pass for samples"):
        run(data.map(lambda batch: [sample["id"] for sample in batch]))
