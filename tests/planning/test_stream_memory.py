"""A stream holds a bounded number of bytes, and has the same order under any bound."""

import itertools
import tracemalloc

import numpy as np
import pytest

import feedline as fl
from support import counter, frozen, ids, number_files, number_stream, run

SAMPLE = 100_000  # So that a block has 0.8 MB, and a round 3.2 MB.


def large(sample):
    return {**sample, "image": np.full(SAMPLE, sample["id"] % 251, np.uint8)}


def stream(folder, **settings):
    return number_stream(number_files(folder, [24] * 12), open_files=4, block_size=8, **settings)


@pytest.mark.parametrize(("lanes", "bound"), [(1, 4_200_000), (3, 10_000_000)])
def test_workers_run_ahead_only_as_far_as_fits(tmp_path, monkeypatch, lanes, bound):
    data, (noting, made) = (
        stream(tmp_path, lanes=lanes).shuffle().map(large),
        counter(tmp_path / "n"),
    )
    expected = frozen(run(data.batch(3)))[1]
    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", str(bound))
    with fl.Loader(data.map(noting).batch(3), workers=2) as loader:
        for step, batch in enumerate(loader):
            assert frozen(batch) == expected[step]
            finished = (step + 2) * 3 // (32 * lanes) * 32 * lanes  # Rounds that are let go of.
            assert (len(made()) - finished) * SAMPLE <= bound


def test_a_batch_that_spans_two_rounds_does_not_keep_the_first(tmp_path, monkeypatch):
    for n in range(4):
        (tmp_path / f"{n}.bin").write_bytes(bytes(192 * SAMPLE))
    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", "28MB")
    settings = fl.Streaming(open_files=4, block_size=64)
    data = fl.byte_windows(tmp_path / "*.bin", SAMPLE, stride=SAMPLE, stream=settings)
    data = data.shuffle().batch(5)
    with fl.Loader(data, workers=0) as loader:
        batches = iter(loader)
        next(batches)
        tracemalloc.start()
        try:
            assert sum(len(batch["tokens"]) for batch in batches) == 763
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 46_000_000  # A round has 25.6 MB, and reading a block takes 13 more.


def test_lanes_whose_rounds_do_not_fit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", "5MB")
    noting, made = counter(tmp_path / "n")
    with pytest.raises(fl.FeedlineError, match=r"than the 5 MB.*lanes.*FEEDLINE_STREAM_MEMORY"):
        run(stream(tmp_path, lanes=3).map(large).map(noting).batch(3))
    assert len(made()) == 7 * 8


def test_a_block_that_does_not_fit_is_refused_before_it_is_made(tmp_path, monkeypatch):
    def reader(file):
        return (noting(large({"id": n})) for n in itertools.count())

    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", "1MB")
    noting, made = counter(tmp_path / "n")
    (path,) = number_files(tmp_path, [300])
    (tmp_path / "long.txt").write_text(("x" * SAMPLE + "\n") * 30)
    for data in (
        fl.files(path, reader),
        number_stream(path, block_size=256).map(large).map(noting),
        fl.text_lines(tmp_path / "long.txt", stream=True),
    ):
        with pytest.raises(fl.FeedlineError, match=r"10 records of .*\.txt take 1 MB.*block_size"):
            run(data)
    assert len(made()) == 20
    data = number_stream(number_files(tmp_path, [300] * 8), block_size=256).map(large)
    with pytest.raises(fl.FeedlineError, match=r"5 records of .* made 2 at a time"):
        run(data, workers=2)


@pytest.mark.parametrize(("sizes", "workers"), [([16], 2), ([16] + [1] * 7, 0)])
def test_a_block_may_take_more_than_its_share_if_the_round_fits(
    tmp_path, monkeypatch, sizes, workers
):
    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", "3MB")
    data = number_stream(number_files(tmp_path, sizes), block_size=16).map(large)
    assert sorted(ids(run(data, workers=workers))) == list(range(sum(sizes)))


def test_one_long_sample_does_not_stand_for_a_block_of_many(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_STREAM_MEMORY", "20MB")
    data = number_stream(number_files(tmp_path, [1]))
    data = data.flat_map(lambda _: [{"text": "x" * 10_000}] + [{"text": "x"}] * 19_999)
    assert len(run(data.batch(10_000))) == 2


def test_an_open_file_does_not_keep_the_block_that_it_gave(tmp_path):
    def reader(file):
        return (large({"id": n}) for n in range(64))

    settings = fl.Streaming(block_size=16)
    data = fl.files(number_files(tmp_path, [1] * 8), reader, stream=settings)
    data = data.map(lambda sample: {"id": sample["id"]}).batch(64)
    run(data.take(1))  # For the imports.
    tracemalloc.start()
    try:
        run(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * 16 * SAMPLE


@pytest.mark.parametrize("workers", [0, 1])
def test_a_block_that_was_measured_in_pieces_is_writable_too(tmp_path, workers):
    def collate(samples):
        for sample in samples:
            sample["image"][0] = 255
        return np.stack([sample["image"][:2] for sample in samples])

    data = stream(tmp_path).map(large).batch(4, collate=collate).take(2)
    assert run(data, workers=workers)[0].tolist() == [[255, n] for n in range(4)]
