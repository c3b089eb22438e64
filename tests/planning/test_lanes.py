"""Endless packing and mixing in lanes, with no measuring pass."""

import collections
import itertools
import json
import os
import random
import signal

import numpy as np
import pytest

import feedline as fl
from support import frozen

FIRST = {"a": 1000, "b": 2000, "c": 3000}


def documents(name, sizes):
    """Each token is its document's number, and `at` its place there."""
    samples = [
        {"tokens": np.full(size, FIRST[name] + n, np.int32), "at": np.arange(size)}
        for n, size in enumerate(sizes)
    ]
    return fl.source(samples)


def sizes_of(name):
    return np.random.default_rng(FIRST[name]).integers(1, {"a": 9, "b": 50, "c": 20}[name], 400)


def mixed(weights, length=16, size=12, by="tokens", **options):
    names = weights if isinstance(weights, dict) else weights[0][1]
    parts = {name: documents(name, sizes_of(name)) for name in names}
    mix = fl.mix(parts, weights, by=by).shuffle().repeat()
    return mix.pack("tokens", length, **options).batch(global_size=size)


def run(data, steps, ranks=1, states=None, remix=None, **options):
    """The global batches, and then the ranks' states."""
    batches, saved = [], []
    for rank in range(ranks):
        with fl.Loader(data, rank=rank, world_size=ranks, **{"workers": 0, **options}) as loader:
            if states:
                loader.load_state_dict(states, remix=remix)
            epochs = itertools.chain.from_iterable(itertools.repeat(loader))
            batches.append(list(itertools.islice(epochs, steps)))
            saved.append(json.loads(json.dumps(loader.state_dict())))
    each = zip(*batches, strict=True)
    return [
        {n: np.concatenate([np.atleast_1d(b[n]) for b in step]) for n in step[0]} for step in each
    ], saved


def tokens_in(batches):
    """Each as its document and its place there."""
    real = (np.stack([b["tokens"], b["at"]], -1)[b["segment_ids"] > 0] for b in batches)
    return list(map(tuple, np.concatenate(list(real)).tolist()))


def share_of(batches, name):
    return np.mean([document // 1000 * 1000 == FIRST[name] for document, _ in tokens_in(batches)])


def test_a_packed_mix_must_say_what_its_weights_count():
    with pytest.raises(fl.FeedlineError, match=r"by='tokens'.*by='samples'"):
        fl.mix([documents("a", [3]), documents("b", [5])], [6, 4]).pack("tokens", 8)


def test_the_first_batch_needs_only_its_own_documents(tmp_path):
    def noted(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return {"tokens": [sample] * 5}

    data = fl.source(range(10**6)).map(noted).filter(lambda s: s["tokens"][0] % 2).shuffle()
    data = data.repeat().pack("tokens", 8).batch(2)
    (batch,), _ = run(data, 1)
    assert (batch["tokens"] % 2).all()
    assert len((tmp_path / "calls").read_text()) < 50
    assert repr(data) == "<Dataset: a stream from pack on, endless, batched>"


def test_shares_count_tokens_from_the_first_steps_on_and_a_book_fills_no_batch():
    parts = {"a": documents("a", [10] * 500), "b": documents("b", [20_000] * 64)}
    data = fl.mix(parts, {"a": 6, "b": 4}, by="tokens").shuffle().repeat()
    batches, _ = run(data.pack("tokens", 64).batch(16), 60)
    assert share_of(batches, "a") == pytest.approx(0.6, abs=0.01)
    assert all(0.3 < share_of([batch], "a") < 0.9 for batch in batches)
    assert max(collections.Counter(b["tokens"].flat).most_common(1)[0][1] for b in batches) <= 128


def test_shares_can_count_documents():
    batches, _ = run(mixed({"a": 1, "b": 3}, by="samples"), 100)
    begun = [document for document, at in tokens_in(batches) if at == 0]
    assert np.mean(np.array(begun) < 2000) == pytest.approx(0.25, abs=0.01)


def test_shares_count_a_number_without_pack():
    short, long = (fl.source([{"seconds": n}] * 50) for n in (0.5, 4.0))
    data = fl.mix([short, long], [1, 1], by="seconds").repeat().batch(9)
    assert sum(batch["seconds"].sum() for batch in run(data, 10)[0]) == 80


def test_a_schedule_changes_the_weights():
    schedule = [(0, {"a": 1, "b": 0}), (12 * 16 * 10, {"a": 1, "b": 3})]
    batches, _ = run(mixed(schedule), 60)
    assert share_of(batches[:10], "a") == 1
    assert share_of(batches[10:], "a") == pytest.approx(0.25, abs=0.02)

    parts = [fl.source(range(100)), fl.source(range(100, 200))]
    mix = fl.mix(parts, [(0, [1, 0]), (20, [1, 3])])
    with fl.Loader(mix.shuffle().repeat().batch(20), workers=0) as loader:
        first, second = itertools.islice(loader, 2)
    assert (first < 100).all() and (second < 100).sum() == 5 and len({*first, *second}) == 40
    with pytest.raises(fl.FeedlineError, match="must have no end"):
        next(iter(fl.Loader(mix, workers=0)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{}, {"whole": True, "too_long": "split"}, {"by": "samples"}])
def test_two_ranks_go_on_as_three_and_then_four(options, monkeypatch):
    monkeypatch.setattr("feedline.order.packing.POOL", 8)  # Each resume reads that many again.
    data = mixed({"a": 2, "b": 1}, **options)
    whole, _ = run(data, 12)
    first, states = run(data, 4, 2)
    second, states = run(data, 4, 3, states)
    third, _ = run(data, 4, 4, states)
    assert frozen(first + second + third) == frozen(whole)


def test_workers_make_the_same_rows_and_states_through_a_death_and_a_crash(tmp_path):
    trainer = os.getpid()

    def risky(sample):
        if os.getpid() != trainer:
            if sample["tokens"][0] == 1000:
                os.kill(os.getpid(), signal.SIGSEGV)
            if sample["tokens"][0] == 1020 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        if sample["tokens"][0] in (1000, 1011):
            raise ValueError("bad")
        return sample

    # So many that no worker comes to a second pass, however far it runs ahead.
    data = fl.source(range(1000, 10**6)).map(lambda n: {"tokens": np.full(7, n)})
    data = data.map(risky).repeat().pack("tokens", 16).batch(2)
    here = run(data.map(fl.text.causal_lm()), 15, on_error="replace")
    assert not {1000, 1011} & {t for batch in here[0] for t in batch["input_ids"].flat}
    with fl.Loader(data.map(fl.text.causal_lm()), workers=1, on_error="replace") as loader:
        batches = list(itertools.islice(loader, 15))
        assert loader.state_dict() == here[1][0]
    assert [b["input_ids"].tolist() for b in batches] == [b["input_ids"].tolist() for b in here[0]]
    assert (tmp_path / "died").exists()


def test_a_bad_document_stops_the_run_at_its_own_step(service):
    data = documents("a", [8] * 100).map(lambda s: s if s["tokens"][0] != 1040 else 1 / 0)
    with fl.Loader(data.repeat().pack("tokens", 8).batch(4), service=service) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 10))) == 10
        with pytest.raises(fl.FeedlineError, match=r"(?s)sample 40.*ZeroDivisionError"):
            next(batches)


def test_a_document_that_a_worker_leaves_out_is_counted_at_its_own_step(service):
    data = documents("a", [8] * 100).map(lambda s: s if s["tokens"][0] != 1040 else 1 / 0)
    data = data.repeat().pack("tokens", 8).batch(4)
    with fl.Loader(data, service=service, on_error="replace", max_errors=0) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 10))) == 10
        with pytest.raises(fl.FeedlineError, match=r"(?s)max_errors=0.*sample 40"):
            next(batches)


def test_the_state_of_the_first_rank_alone_resumes_rightly():
    data = mixed({"a": 2, "b": 1}, size=6)
    with pytest.warns(UserWarning, match="read again"):
        later, _ = run(data, 3, 3, run(data, 20, 2)[1][0])
    assert frozen(later) == frozen(run(data, 23)[0][20:])


@pytest.mark.parametrize("options", [{}, {"whole": True, "too_long": "split"}])
def test_a_remix_repeats_and_skips_nothing(options):
    """Other weights, a part that leaves and comes back, a new one, other ranks and longer rows."""
    seen, states = [], None
    for weights, length, ranks in [
        ({"a": 1, "b": 3}, 16, 2),
        ({"c": 1, "a": 1}, 16, 1),
        ({"c": 1, "a": 1}, 16, 2),
        ({"b": 1, "a": 0, "c": 3}, 32, 1),
        ({"a": 1, "b": 20, "c": 1}, 32, 1),
    ]:
        batches, states = run(mixed(weights, length, 2, **options), 9, ranks, states, remix=True)
        seen += tokens_in(batches)
        if not options:
            total = sum(weights.values())
            assert all(abs(share_of(batches, n) - w / total) < 0.15 for n, w in weights.items())
    assert len(set(seen)) == len(seen)
    for name in FIRST if not options else ():
        batches, _ = run(mixed({name: 1}, 16, 2), 45)
        lanes = [tokens_in({n: v[[row]] for n, v in b.items()} for b in batches) for row in (0, 1)]
        own = {token for token in seen if token[0] // 1000 * 1000 == FIRST[name]}
        assert own <= set(tokens_in(batches))
        for lane in lanes:  # What was given is the start of the part's own order.
            given = [token in own for token in lane]
            assert given == sorted(given, reverse=True)


@pytest.mark.parametrize("stream", [False, True])
def test_random_stages_make_the_same_documents_after_a_remix(stream, tmp_path):
    def drawn(sample):
        return {"tokens": [sample["id"]] * (size := random.randint(1, 30)), "at": [*range(size)]}

    def data(*names):
        parts = {n: fl.jsonl(tmp_path / f"{n}.jsonl", stream=stream).map(drawn) for n in names}
        mix = fl.mix(parts, [1] * len(names), by="tokens")
        return mix.shuffle().repeat().pack("tokens", 8).batch(1)

    for name, first in FIRST.items():
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f'{{"id":{first + n}}}\n' for n in range(40))
        )
    first, states = run(data("a", "b"), 9)
    second, _ = run(data("b"), 9, states=states, remix=True)
    own = [token for token in tokens_in(first + second) if token[0] >= FIRST["b"]]
    assert own == tokens_in(run(data("b"), 18)[0])[: len(own)]


def test_a_document_that_was_cut_goes_on_when_its_part_comes_back():
    """By samples, each part that leaves stands within a document."""
    seen, states = [], None
    for names, steps in [("a", 1), ("b", 1), ("ab", 4)]:
        mix = fl.mix({n: documents(n, [10] * 9) for n in names}, [1] * len(names), by="samples")
        data = mix.repeat().pack("tokens", 4).batch(1)
        batches, states = run(data, steps, states=states, remix=True)
        seen += tokens_in(batches)
    rests = [(1000, at) for at in range(4, 10)] + [(2000, at) for at in range(4, 10)]
    assert seen[8:20] == rests and seen[20][1] == 0


def test_a_named_cache_gives_what_its_stages_would():
    """The same records draw otherwise in lanes than in a measured mix."""

    def data(name=None):
        part = fl.source(range(8)).map(lambda _: {"tokens": [random.getrandbits(30)]})
        parts = [each.cache(name=name) for each in (part, part.take(4))]
        return fl.mix(parts, [1, 1], by="samples").repeat()

    run(data("draws").batch(8), 2)
    kept, fresh = (run(each.pack("tokens", 4).batch(2), 2)[0] for each in (data("draws"), data()))
    assert frozen(kept) == frozen(fresh)


def test_a_remix_of_indexed_data_keeps_each_place():
    def data(**weights):
        parts = {name: fl.arrays({"n": np.arange(100) + FIRST[name]}) for name in weights}
        return fl.mix(parts, weights).shuffle().repeat().batch(10).take(3)

    first, states = run(data(a=3, b=1), 4)
    second, states = run(data(c=1, b=3), 4, states=states, remix=True)
    third, states = run(data(c=1, b=3), 4, states=states)
    fourth, _ = run(data(a=1), 2, states=states, remix=True)
    seen = np.concatenate([batch["n"] for batch in first + second + third + fourth])
    for name, count in {"a": 50, "b": 70, "c": 20}.items():
        alone = np.concatenate([batch["n"] for batch in run(data(**{name: 1}), 7)[0]])
        assert seen[seen // 1000 * 1000 == FIRST[name]].tolist() == alone[:count].tolist()


def test_a_remix_of_streams_keeps_each_place(tmp_path):
    for name, first in FIRST.items():
        lines = (json.dumps({"tokens": [first + n] * 3, "at": [0, 1, 2]}) for n in range(300))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))

    def data(**weights):
        parts = {name: fl.jsonl(tmp_path / f"{name}.jsonl", stream=True) for name in weights}
        mix = fl.mix({**parts, "c": documents("c", [3] * 300)}, {**weights, "c": 1}, by="tokens")
        return mix.shuffle().repeat().pack("tokens", 8).batch(4)

    first, states = run(data(a=1, b=2), 10)
    second, _ = run(data(b=3), 10, states=states, remix=True)
    assert len(set(tokens_in(first + second))) == 20 * 32
    assert share_of(second, "b") == pytest.approx(0.75, abs=0.03)


def test_a_remix_that_would_lose_a_place_is_refused(tmp_path):
    def of_file(name, text):
        (tmp_path / "a.jsonl").write_text(text)
        data = fl.mix({name: fl.jsonl(tmp_path / "a.jsonl")}, [1], by="tokens")
        return data.repeat().pack("tokens", 4).batch(2)

    _, states = run(of_file("a", one := '{"tokens": [1]}\n'), 1)
    for name, text, message in [("z", one, "Keep its old name"), ("a", one * 2, "other files")]:
        with pytest.raises(fl.FeedlineError, match=message):
            run(of_file(name, text), 1, states=states, remix=True)
    _, states = run(mixed({"a": 1, "b": 1}), 2, 2)
    for data, given, remix, message in [
        (mixed({"a": 1, "b": 2}), states, False, "pass remix=True"),
        (mixed({"a": 1, "b": 2}), states[0], True, "all ranks' states"),
        (mixed({"a": 1, "b": 2}, by="samples"), states, True, "Keep by="),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            run(data, 1, states=given, remix=remix)


@pytest.mark.parametrize("options", [{}, {"whole": True, "too_long": "split"}])
def test_statistics_count_what_each_part_has_given(options):
    with fl.Loader(mixed({"a": 1, "b": 3}, size=2, **options), workers=0) as loader:
        seen = tokens_in(itertools.islice(loader, 50))
        stats = json.loads(json.dumps(loader.stats()))["parts"]
    for name in "ab":
        own = [at for document, at in seen if document // 1000 * 1000 == FIRST[name]]
        assert (stats[name]["samples"], stats[name]["tokens"]) == (own.count(0), len(own))
        # Whole documents leave their order, and the passes go by the oldest that waits.
        assert stats[name]["passes"] == pytest.approx(own.count(0) / 400, abs=0.05)


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_statistics_of_a_packed_mix_that_ends(by, caplog):
    parts = {name: documents(name, [4, 4, 9] * 10) for name in "ab"}
    data = fl.mix(parts, [1, 1], by=by).pack("tokens", 8, whole=True, too_long="drop")
    with fl.Loader(data.batch(2), workers=0) as loader:
        *during, after = [loader.stats() for _ in loader]
    assert during[0]["too_long"] > 0 and after["too_long"] == 20
    assert caplog.text.count("applied to 20 documents") == 1
    passes = {name: part["passes"] for name, part in after["parts"].items()}
    assert passes == ({"a": 1, "b": 1} if by == "tokens" else {})


def test_statistics_give_a_part_of_a_pass_over_indexed_data_in_a_stream():
    parts = {"a": documents("a", [4] * 10), "b": documents("b", [4] * 40)}
    data = fl.mix(parts, [1, 1], by="tokens").shuffle().pack("tokens", 8)
    with fl.Loader(data.batch(2), workers=0) as loader:
        next(iter(loader))
        assert [part["passes"] for part in loader.stats()["parts"].values()] == [0.2, 0.05]


def test_statistics_count_the_parts_of_indexed_data():
    parts = {"a": fl.source(range(10)), "b": fl.source(range(40))}
    with fl.Loader(fl.mix(parts, [3, 1]).repeat().batch(4), workers=0) as loader:
        assert len(list(itertools.islice(loader, 5))) == 5
        assert loader.stats()["parts"]["a"] == {"samples": 15, "tokens": None, "passes": 1.5}


@pytest.mark.parametrize("stream", [False, fl.Streaming(block_size=4)])
@pytest.mark.parametrize("form", ["lanes", "measured", "whole", "batch", "bucket"])
def test_records_at_names_all_that_is_in_a_row(form, stream, tmp_path):
    for name, first in FIRST.items():
        lines = (json.dumps({"tokens": [first + n] * (1 + n % 5)}) for n in range(40))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    data = fl.jsonl(tmp_path / "*.jsonl", stream=stream).filter(lambda s: s["tokens"][0] % 3)
    padding = {"pad": {"tokens": 0}}
    data = {
        "lanes": lambda: (
            fl.mix({"all": data}, [1], by="tokens").shuffle().repeat().pack("tokens", 7)
        ),
        "measured": lambda: data.shuffle().pack("tokens", 7),
        "whole": lambda: data.shuffle().pack("tokens", 7, whole=True),
    }.get(form, data.shuffle)()
    if form == "bucket":
        data = data.bucket("tokens", max_total=12, max_size=4, **padding)
    with fl.Loader(data if form == "bucket" else data.batch(3, **padding), workers=0) as loader:
        rows, batch = loader.records_at(2), loader.batch_at(2)
    for row, tokens in zip(rows, batch["tokens"], strict=True):
        named = [FIRST[os.path.basename(each["file"])[0]] + each["record"] for each in row]
        assert named == [token for token, _ in itertools.groupby(tokens) if token]
        assert {each["part"] for each in row} == {"all" if form == "lanes" else None}


@pytest.mark.parametrize("endless", [False, True])
def test_whole_documents_are_not_cut_and_long_ones_follow_the_rule(endless):
    sizes = [*np.random.default_rng(0).integers(1, 40, 300), 100]

    def packed(**options):
        data = documents("a", sizes).shuffle()
        data, lanes = (data.repeat(), 1) if endless else (data, None)
        data = data.pack("tokens", 64, whole=True, lanes=lanes, **options)
        with fl.Loader(data.batch(120), workers=0) as loader:
            return next(iter(loader)), loader.stats()["too_long"]

    with pytest.raises(fl.FeedlineError, match=r"sample 300.* 100 tokens.*too_long='truncate'"):
        packed()
    for rule, kept in {"drop": 0, "truncate": 64, "split": 100}.items():
        batch, too_long = packed(too_long=rule)
        assert too_long >= 1 and np.mean(batch["segment_ids"] == 0) < 0.01
        seen = tokens_in([batch])
        assert {at for document, at in seen if document == 1300} == set(range(kept))
        for row in batch["tokens"].tolist():
            counts = collections.Counter(document for document in row if 0 < document < 1300)
            assert all(n % sizes[document - 1000] == 0 for document, n in counts.items())
        assert endless or len(set(seen)) == len(seen) == sum(sizes[:-1]) + kept


def test_whole_documents_come_once_before_they_come_again():
    """There are fewer of them than a lane chooses from."""
    data = documents("a", sizes_of("b")[:50]).shuffle().repeat().pack("tokens", 64, whole=True)
    begun = [document for document, at in tokens_in(run(data.batch(1), 40)[0]) if at == 0]
    assert len(set(begun[:45])) >= 42 and len(set(begun[:60])) == 50


@pytest.mark.parametrize("cut", [lambda d: d.batch(2).take(5), lambda d: d.take(10).batch(2)])
def test_epochs_that_are_cut_from_endless_rows_go_on(cut):
    rows = documents("a", [4] * 40).shuffle().repeat().pack("tokens", 4)
    assert len(set(tokens_in(run(cut(rows), 20)[0]))) == 160


def test_a_random_filter_keeps_the_same_documents_in_every_pass():
    data = documents("a", [4] * 50).filter(lambda _: random.random() < 0.2).shuffle().repeat()
    batches, _ = run(data.pack("tokens", 4).batch(1), 60)
    assert set(tokens_in(batches[:20])) == set(tokens_in(batches))


@pytest.mark.parametrize("names", [("text", "chat"), ("chat", "text")])
def test_labels_that_only_some_documents_have_are_never_dropped(names):
    samples = {"text": {"tokens": [5] * 4}, "chat": {"tokens": [1, 2], "labels": [-100, 2]}}
    data = fl.source([samples[name] for name in names]).repeat().pack("tokens", 2).batch(1)
    states = None
    with pytest.raises(fl.FeedlineError, match="'labels'"):
        for _ in range(3):  # Also as the first document after a resume.
            _, states = run(data, 1, states=states)


def test_pad_sets_a_fields_padding_and_requires_the_field():
    samples = [{"tokens": [1, 2, 3], "weights": [0.5] * 3}] * 2
    data = fl.source(samples).pack("tokens", 8, pad={"tokens": 9, "weights": -1.0})
    (batch,), _ = run(data.batch(2, remainder="pad"), 1)
    assert batch["tokens"].tolist() == [[1, 2, 3, 1, 2, 3, 9, 9], [9] * 8]
    assert batch["weights"].tolist() == [[0.5] * 6 + [-1] * 2, [-1] * 8]
    with pytest.raises(fl.FeedlineError, match="'other' is missing"):
        run(fl.source(samples).pack("tokens", 8, pad={"other": 0}).batch(1), 1)
    with pytest.raises(fl.FeedlineError, match="cannot hold"):
        run(fl.source(samples).pack("tokens", 8, pad={"tokens": 0.5}).batch(1), 1)


def test_a_filter_that_keeps_nothing_is_an_error_and_no_hang():
    data = documents("a", [3] * 5).filter(lambda s: False).repeat().pack("tokens", 4).batch(2)
    with pytest.raises(fl.FeedlineError, match="nothing to repeat"):
        run(data, 1)


def test_packed_rows_can_be_mixed_and_cut_into_epochs(service):
    parts = [documents(name, sizes_of(name)).shuffle().repeat().pack("tokens", 8) for name in "ab"]
    data = fl.mix(parts, [1, 2]).batch(global_size=4).take(3)
    assert "stream" in repr(data) and len(data) == 3
    whole, _ = run(data, 8, service=service, workers=None)
    head, states = run(data, 4, 2)
    assert frozen(head + run(data, 4, 1, states)[0]) == frozen(whole)
    assert len(set(tokens_in(whole))) == 8 * 4 * 8
