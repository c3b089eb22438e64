"""pad, mix, pack and bucket."""

import itertools
import json
import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feedline as fl
from support import counter, frozen, ids, numbers, run


def documents(lengths, kind="indexed", tmp_path=None, **streaming):
    """Tokens count up from 1 through all the documents."""
    bounds = np.cumsum([1, *lengths]).tolist()

    def document(n):
        return {"id": n, "tokens": np.arange(bounds[n], bounds[n + 1])}

    if kind == "indexed":
        return fl.source(range(len(lengths))).map(document, seed_globals=False)
    for start in range(4):
        (tmp_path / str(start)).write_text(" ".join(map(str, range(start, len(lengths), 4))))
    stream = fl.Streaming(**{"block_size": 16, **streaming})
    names = [tmp_path / str(start) for start in range(4)]
    return fl.files(names, lambda f: map(document, map(int, f.read().split())), stream=stream)


def resumed_at_every_step(data, epochs=2, **options):
    batches, state = [], fl.Loader(data, workers=0, **options).state_dict()
    while state["epoch"] < epochs:
        with fl.Loader(data, workers=0, **options) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            batches += itertools.islice(loader, 1)
            state = loader.state_dict()
    return batches


def test_pad_extends_every_axis_and_adds_lengths(anywhere):
    samples = [
        {"t": [1, 2, 3], "m": {"x": np.ones((1, 2), "f4")}, "n": [[1], [2, 3]]},
        {"t": [], "m": {"x": np.ones((2, 1), "f4")}, "n": [[4]]},
    ]
    (batch,) = run(fl.source(samples).batch(2, pad={"t": -1, "m.x": 0.5, "n": 0}), **anywhere)
    expected = {
        "t": np.array([[1, 2, 3], [-1, -1, -1]]),
        "m": {
            "x": np.array([[[1, 1], [0.5, 0.5]], [[1, 0.5], [1, 0.5]]], "f4"),
            "x_length": np.array([1, 2]),
        },
        "n": np.array([[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
        "t_length": np.array([3, 0]),
        "n_length": np.array([2, 1]),
    }
    assert frozen(batch) == frozen(expected)


def test_golden_orders():
    """A saved state must lead to the same samples in every release."""
    data = fl.source([{"id": n, "t": [n] * (1 + n * 7 % 13)} for n in range(40)])
    mixed = fl.mix([data.take(20), data.skip(20)], [2, 1]).shuffle().take(9)
    assert ids(run(mixed, seed=3)) == [7, 35, 0, 2, 29, 10, 1, 31, 3]
    rows = run(data.shuffle().pack("t", 12).take(2), seed=3)
    assert rows[1]["t"].tolist() == [18, 18, 27, 27, 27, 27, 27, 27, 27, 27, 2, 2]
    buckets = data.shuffle().bucket("t", max_total=24, max_size=4, pad={"t": 0}).take(3)
    assert ids(run(buckets, seed=3)) == [[16, 29], [14, 1, 27], [25, 12, 38]]


def tagged(tag, data):
    return data.map(lambda sample: {**sample, "tag": tag}, seed_globals=False)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
@example([0.3183098861, 7, 0.0141421356])  # Such weights have the longest period, which is slow.
def test_every_prefix_of_a_mix_is_within_one_sample_of_its_weights(weights):
    parts = [fl.arrays({"tag": np.array([tag])}).repeat() for tag in range(len(weights))]
    (batch,) = run(fl.mix(parts, weights).take(3000).batch(3000))
    for tag, weight in enumerate(weights):
        share = float(Fraction(weight) / sum(map(Fraction, weights)))
        assert abs(np.cumsum(batch["tag"] == tag) - share * np.arange(1, 3001)).max() < 1


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_mix_ends_with_its_first_part_and_shuffles_each(kind, tmp_path):
    (tmp_path / "b").mkdir()
    one, two = documents([1] * 6, kind, tmp_path), documents([1] * 12, kind, tmp_path / "b")
    data = fl.mix([tagged("a", one), tagged("b", two), two], [0.75, 0.25, 0])
    assert "".join(sample["tag"] for sample in run(data)) == "aabaaaba"
    seen = {(sample["tag"], sample["id"]) for sample in run(data.shuffle(), epochs=6)}
    assert len(seen) == 18
    batches = data.shuffle().repeat(2).batch(3)
    assert frozen(resumed_at_every_step(batches)) == frozen(run(batches, epochs=2))


def test_a_mix_of_endless_parts_is_endless(anywhere):
    data = fl.mix([numbers(2).repeat(), numbers(5).shuffle().repeat()], [1, 2]).batch(6)
    with pytest.raises(TypeError, match="no length"):
        len(data)
    assert frozen(run(data.take(9), **anywhere)) == frozen(run(data.take(9)))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=6), st.integers(1, 9), st.booleans())
def test_pack_agrees_with_lists(tmp_path_factory, lengths, size, is_stream):
    kind = "stream" if is_stream else "indexed"
    data = documents(lengths, kind, tmp_path_factory.mktemp("d")).shuffle()
    data = data.map(lambda s: {**s, "twice": [2 * int(n) for n in s["tokens"]], "title": "x"})
    rows = run(data.pack("tokens", size), epochs=2)
    count = -(-sum(lengths) // size)
    assert len(rows) == 2 * count
    owner = np.repeat(np.arange(len(lengths)), lengths)
    for epoch in (rows[:count], rows[count:]) if count else ():
        assert all(list(row) == ["tokens", "twice", "segment_ids", "positions"] for row in epoch)
        tokens = np.concatenate([row["tokens"] for row in epoch]).tolist()
        real, padding = tokens[: sum(lengths)], tokens[sum(lengths) :]
        assert sorted(real) == list(range(1, sum(lengths) + 1)) and not any(padding)
        runs = [list(group) for _, group in itertools.groupby(real, lambda n: owner[n - 1])]
        assert len(runs) == np.count_nonzero(lengths) and all(run_ == sorted(run_) for run_ in runs)
        for row in epoch:
            real = row["tokens"][row["tokens"] > 0]
            sizes = [len(list(group)) for _, group in itertools.groupby(owner[real - 1])]
            fill = [0] * (size - len(real))
            assert (
                row["segment_ids"].tolist()
                == [n + 1 for n, s in enumerate(sizes) for _ in range(s)] + fill
            )
            assert row["positions"].tolist() == [n for s in sizes for n in range(s)] + fill
            assert (row["twice"] == 2 * row["tokens"]).all()


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_packing_resumes_inside_a_document_and_is_the_same_anywhere(kind, tmp_path, service):
    data = documents([random.Random(n).randrange(30) for n in range(6)], kind, tmp_path)
    data = (
        data.shuffle().pack("tokens", 8).map(lambda row: {**row, "draw": random.random()}).batch(3)
    )
    batches = run(data, epochs=2)
    assert (
        frozen(resumed_at_every_step(data))
        == frozen(run(data, epochs=2, service=service))
        == frozen(batches)
    )
    draws = np.concatenate([batch["draw"] for batch in batches])
    assert len(set(draws)) == len(draws)
    assert batches[0]["tokens"].tolist() != batches[len(batches) // 2]["tokens"].tolist()


def test_packed_rows_are_indexed_samples_like_any_other():
    rows = documents([5, 9, 2, 8]).pack("tokens", 4)
    plain = [row["tokens"].tolist() for row in run(rows)]
    assert len(rows) == len(plain) == 6
    data = fl.concat([rows.skip(4), rows.cache().filter(lambda row: row["tokens"][0] > 1)])
    assert sorted(row["tokens"].tolist() for row in run(data.shuffle())) == sorted(
        plain[4:] + plain[1:]
    )
    halves = [run(rows.batch(global_size=2), rank=rank, world_size=2) for rank in (0, 1)]
    assert [b["tokens"][0].tolist() for step in zip(*halves, strict=True) for b in step] == plain
    again = run(rows.map(lambda row: {"tokens": row["tokens"]}).pack("tokens", 12))
    assert [row["tokens"].tolist() for row in again] == [list(range(1, 13)), list(range(13, 25))]


def test_stages_before_pack_keep_the_lengths_that_were_measured():
    data = numbers(9).map(lambda _: {"t": np.ones(random.randrange(9))}).shuffle().pack("t", 5)
    totals = [batch["t"].sum() for batch in run(data.batch(99), epochs=3)]
    assert totals[0] == totals[1] == totals[2] > 0
    calls = itertools.count()
    with pytest.raises(fl.FeedlineError, match=r"sample 0.*had 1 when pack measured"):
        run(numbers(1).map(lambda _: {"t": np.ones(1 + next(calls))}).pack("t", 5))


@pytest.mark.parametrize("stream", [lambda d: d, lambda d: d.flat_map(lambda s: [s])])
def test_which_fields_are_packed_is_decided_once(stream):
    samples = [{"t": [1] * n, "labels": [2] * n, "meta": [0, 0]} for n in (4, 2, 2, 4, 4)]
    rows = run(stream(fl.source(samples)).pack("t", 4))
    assert [list(row) for row in rows] == [["t", "labels", "segment_ids", "positions"]] * 4
    samples[3]["labels"].pop()
    with pytest.raises(fl.FeedlineError, match="'labels' is missing, or does not have the 4"):
        run(stream(fl.source(samples)).pack("t", 4))


def test_a_lone_shortest_sample_has_a_stand_in_and_fractions_fill_a_batch():
    calls = itertools.count()
    data = fl.source([9.0, 9.0, 1.0]).map(lambda n: {"n": n / (next(calls) < 3 or n > 1)})
    batches = run(data.bucket("n", max_total=18, max_size=2), on_error="replace")
    assert [batch["n"].tolist() for batch in batches] == [[9, 9], [9]]
    assert len(fl.source([{"n": 0.1}] * 10).bucket("n", max_total=1.0, max_size=99)) == 1


def test_a_shuffled_mix_shuffles_a_repeated_part_before_its_repeat():
    data = fl.mix([numbers(20).map(lambda _: {"id": -1}), numbers(10).repeat()], [1, 1]).shuffle()
    repeated = [n for n in ids(run(data)) if n >= 0]
    assert sorted(repeated[:10]) == sorted(repeated[10:]) == list(range(10)) != repeated[:10]


def test_an_endless_mix_is_packed_as_a_stream():
    parts = [documents([3, 4]).shuffle().repeat(), documents([9]).repeat()]
    data = fl.mix(parts, [2, 1], by="samples").pack("tokens", 16).batch(2).take(5)
    for rank in (0, 1):
        batches = run(data, rank=rank, world_size=2)
        assert len(batches) == 5 and all(batch["segment_ids"].all() for batch in batches)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_pack_fills_its_rows(kind, tmp_path):
    lengths = np.random.default_rng(0).lognormal(6, 1.2, 400).astype(int).tolist()
    rows = run(documents(lengths, kind, tmp_path).shuffle().pack("tokens", 2048))
    assert np.mean([row["segment_ids"] > 0 for row in rows]) >= 0.98


def test_filters_and_lengths_share_one_measuring_pass(tmp_path):
    noting, noted = counter(tmp_path / "notes")
    data = documents([3] * 10).map(noting).filter(lambda s: s["id"] % 2).shuffle()
    assert len(data.filter(lambda s: s["id"] > 1).pack("tokens", 4)) == 3
    assert noted() == list(range(10))


CLIPS = np.random.default_rng(0).uniform(1, 30, 10_000)


def clips(count=None):
    return fl.arrays({"id": np.arange(len(CLIPS[:count])), "seconds": CLIPS[:count]})


def test_bucket_pads_little_and_keeps_the_ranks_level():
    data = clips().shuffle().bucket("seconds", max_total=200, max_size=64, remainder="pad")
    ranks = [run(data, rank=rank, world_size=8) for rank in range(8)]
    assert len({len(batches) for batches in ranks}) == 1
    real = np.concatenate([b["id"][b["__valid__"]] for batches in ranks for b in batches])
    assert sorted(real) == list(range(len(CLIPS)))
    sizes = np.array([[len(b["id"]) * b["seconds"].max() for b in batches] for batches in ranks])
    assert sizes.max() <= 200
    assert max(len(b["id"]) for batches in ranks for b in batches) == 64
    assert sum(b["seconds"].sum() for batches in ranks for b in batches) / sizes.sum() > 0.95
    assert np.mean(sizes.min(axis=0) >= 0.9 * sizes.max(axis=0)) >= 0.9
    longest = np.array([[b["seconds"].max() for b in batches] for batches in ranks])
    assert np.median(np.ptp(longest, axis=0)) < 1


def test_buckets_are_the_same_on_any_ranks_and_differ_by_epoch(anywhere):
    data = clips(300).shuffle().bucket("seconds", max_total=100, max_size=16, remainder="drop")
    with fl.Loader(data, **anywhere) as loader:
        one, two = ids(loader), ids(loader)
        assert len(one) == len(two) == len(loader) == len(data)
        assert len(set(map(frozenset, one)) & set(map(frozenset, two))) < len(one) / 2
    with fl.Loader(data, workers=0, rank=0, world_size=4) as loader:
        assert ids(itertools.islice(loader, 5)) == one[:20:4]
        state = loader.state_dict()
    resumed = [fl.Loader(data, workers=0, rank=rank, world_size=3) for rank in range(3)]
    for loader in resumed:
        loader.load_state_dict(state)
    rest = [batch for step in zip(*map(ids, resumed), strict=True) for batch in step]
    assert rest == one[20 : 20 + (len(one) - 20) // 3 * 3]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_bucket_with_pad_resumes_and_obeys_its_caps(kind, tmp_path):
    lengths = [1 + random.Random(n).randrange(12) for n in range(16)]
    data = documents(lengths, kind, tmp_path).shuffle().repeat(2)
    data = data.bucket(lambda s: len(s["tokens"]), max_total=24, max_size=6, pad={"tokens": 0})
    batches = run(data)
    assert sorted(n for batch in ids(batches) for n in batch) == sorted([*range(16)] * 2)
    assert all(b["tokens"].size <= 24 and len(b["id"]) <= 6 for b in batches)
    assert all(b["tokens_length"].tolist() == [lengths[n] for n in b["id"]] for b in batches)
    assert frozen(resumed_at_every_step(data, 1)) == frozen(batches)


def test_a_streams_buckets_pad_little_and_resume_on_other_ranks(tmp_path):
    lengths = (CLIPS[:4000] * 10).astype(int).tolist()
    data = documents(lengths, "stream", tmp_path, lanes=2, block_size=256).shuffle().repeat()
    data = data.bucket("tokens", max_total=2000, max_size=64, pad={"tokens": 0})
    with fl.Loader(data, workers=0) as loader:
        batches = list(itertools.islice(loader, 100))
        state, rest = loader.state_dict(), ids(itertools.islice(loader, 80))
    assert (
        sum(b["tokens_length"].sum() for b in batches) / sum(b["tokens"].size for b in batches)
        > 0.95
    )
    for rank in (0, 1):
        with fl.Loader(data, workers=0, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            assert ids(itertools.islice(loader, 40)) == rest[rank::2]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_sample_that_is_longer_than_a_batch_is_bad(kind, tmp_path):
    data = documents([2, 50, 3], kind, tmp_path)
    data = data.bucket("tokens", max_total=10, max_size=4, pad={"tokens": 0})
    with pytest.raises(fl.FeedlineError, match=r"sample (1|{'id': 1}).*length is 50.*max_total=10"):
        run(data)
    assert ids(run(data, on_error="replace")) == [[2, 0]]


def test_a_buckets_stand_in_is_never_too_long():
    def flaky(sample):
        if random.random() < 0.2:
            raise ValueError
        return sample

    data = clips(100).map(flaky).shuffle().bucket("seconds", max_total=60, max_size=16)
    batches = run(data, epochs=3, on_error="mask", max_errors=None)
    assert not all(batch["__valid__"].all() for batch in batches)
    assert max(len(batch["id"]) * batch["seconds"].max() for batch in batches) <= 60


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: run(d.batch(2, pad={"token": 0})), r"'token'.*\['id', 'tokens'\]"),
        (lambda d: run(d.batch(2, pad={"id": 0})), "'id' holds int.*no axis"),
        (lambda d: run(d.batch(2, pad={"tokens": 0.5})), "int64.*cannot hold.*0.5"),
        (lambda d: d.batch(2, pad=["tokens"]), "Pass a dict"),
        (lambda d: d.batch(2, pad={"tokens": 0}, collate=list), "Pass one of them"),
        (lambda d: run(d.batch(2)), "Pass pad={'tokens': 0} to batch"),
        (lambda d: fl.mix([d, d], [1]), "a number for each of the 2"),
        (lambda d: fl.mix([d, d], [1, -1]), "none below 0"),
        (lambda d: fl.mix([d, d], [1, 1e-9]), "below 1 in 262,144"),
        (lambda d: run(d.pack("id", 4)), "sample 0.*holds int.*cannot be packed"),
        (lambda d: run(d.batch(2, pad={"tokens": 2**70})), "cannot hold"),
        (
            lambda d: run(d.flat_map(lambda _: [{"t": []}] * 999).repeat().pack("t", 2)),
            "in a row with no tokens",
        ),
        (lambda d: d.pack("tokens", 0), "length=0"),
        (lambda d: d.flat_map(list).pack("tokens", 4).filter(bool), "Only map can follow"),
        (lambda d: d.bucket("tokens", max_total=0, max_size=2), "max_total=0"),
        (lambda d: d.bucket("tokens", max_total=9, max_size=2).batch(2), "batched already"),
        (lambda d: run(d.bucket(lambda s: None, max_total=9, max_size=2)), "None as its length"),
        (
            lambda d: run(d.bucket("tokens", max_total=9, max_size=1), rank=0, world_size=2),
            "3 batches do not divide",
        ),
    ],
)
def test_mistakes_are_refused_with_the_fix(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build(documents([2, 3, 4]))


def as_kind(kind, samples):
    data = fl.source(samples)
    return data if kind == "indexed" else data.flat_map(lambda sample: [sample])


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_pack_pads_labels_with_what_losses_ignore(kind, dtype):
    samples = [{"t": [5, 6, 7], "labels": np.array([5, 6, 7], dtype), "mask": [1, 1, 1]}] * 2
    full, last = run(as_kind(kind, samples).pack("t", 4))
    assert last["labels"].tolist() == [6, 7, -100, -100] and last["mask"].tolist() == [1, 1, 0, 0]
    assert full["labels"].dtype == last["labels"].dtype


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("targets", lambda n: {"targets": [1] * (n - 1)}),
        ("weights", lambda n: {"weights": [1.0] * n} if n != 5 else {}),
        ("weights", lambda n: {"weights": [1.0] * n if n == 9 else None}),
        ("labels", lambda n: {"labels": [1]}),
        ("codes", lambda n: {"codes": np.ones((2, n))}),
        ("codes", lambda n: {"codes": [[1] * n] * 2}),
        ("tags", lambda n: {"tags": ["x"] * n}),
        ("more.mask", lambda n: {"more": {"mask": np.ones(n)}}),
    ],
)
def test_a_field_beside_the_tokens_is_never_lost_unseen(kind, name, beside):
    samples = [{"t": [1] * n, **beside(n)} for n in range(5, 12)]
    with pytest.raises(fl.FeedlineError, match=f"'{name}'.*drop it with map"):
        run(as_kind(kind, samples).pack("t", 8))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_fields_that_do_not_follow_the_tokens_are_left_out(kind, anywhere):
    samples = [{"t": [1] * n, "box": [0] * 4, "meta": {"by": ["a"]}} for n in (20, 3, 4, 5, 9)]
    rows = run(as_kind(kind, samples).pack("t", 8), **anywhere)
    assert list(rows[0]) == ["t", "segment_ids", "positions"]


def by_field(samples):
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("collate", [None, by_field])
def test_rows_that_fill_a_step_add_nothing_to_a_loss(kind, collate):
    rows = as_kind(kind, [{"t": [1] * 8, "labels": [2] * 8}] * 5).pack("t", 8)
    _, last = run(rows.batch(4, remainder="pad", collate=collate))
    assert last["segment_ids"].any(1).tolist() == last["__valid__"].tolist() == [1, 0, 0, 0]
    assert (last["labels"][0] == 2).all() and (last["labels"][1:] == -100).all()


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("head", [(1,), (2,), (80,), (1, 80)])
def test_lengths_are_taken_on_the_axis_of_time(kind, head):
    sizes = [1600, 3200, 16_000, 1000, 1100]
    clips = as_kind(kind, [{"wave": np.ones((*head, n), "f4"), "text": [1, 2]} for n in sizes])
    pad, limits = {"wave": 0, "text": 0}, {"max_total": 17_000, "max_size": 8}
    for unclear in (
        clips.batch(5, pad=pad),
        clips.bucket("wave", pad=pad, **limits),
        clips.bucket("wave", collate=len, **limits),
    ):
        with pytest.raises(fl.FeedlineError, match=r"'wave'.*length_axis=-1"):
            run(unclear)
    (batch,) = run(clips.batch(5, pad=pad, length_axis=-1))
    assert batch["wave_length"].tolist() == sizes and batch["text_length"].tolist() == [2] * 5
    batches = run(clips.bucket("wave", pad=pad, length_axis={"wave": -1}, **limits))
    assert [b["wave_length"].tolist() for b in batches] == [[16_000], [3200, 1600, 1100, 1000]]


def test_frames_of_features_and_pictures_need_no_axis():
    shapes = [((3, 1024), (8, 5, 3)), ((5, 1024), (8, 6, 3))]
    samples = [{"x": np.ones(x), "image": np.ones(image)} for x, image in shapes]
    (batch,) = run(fl.source(samples).batch(2, pad={"x": 0, "image": 0}))
    assert batch["x_length"].tolist() == [3, 5] and batch["image_length"].tolist() == [8, 8]
    batches = run(fl.source(samples).bucket("x", max_total=5, max_size=2, pad={"x": 0}))
    assert [batch["x_length"].tolist() for batch in batches] == [[5], [3]]
    with pytest.raises(fl.FeedlineError, match="length_axis=-1"):
        run(fl.source([{"x": np.ones((1, 16_000))}]).batch(1, pad={"x": 0}))
