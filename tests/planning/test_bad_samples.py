"""`on_error` and `max_errors`."""

import errno
import itertools

import numpy as np
import pytest

import feedline as fl
from support import capped, frozen, ids, number_files, number_stream, numbers, run

BAD = {3, 4, 17}


def failing_on(bad):
    def check(sample):
        if sample["id"] in bad:
            raise ValueError("spoilt")
        sample["calls"] = sample.get("calls", 0) + 1  # In place, so a second try would show.
        return sample

    return check


@pytest.fixture(params=["indexed", "stream"])
def twenty(request, tmp_path):
    if request.param == "indexed":
        return numbers(20)
    return number_stream(number_files(tmp_path, [20]), block_size=8)


def column(batches, name):
    return np.hstack([batch[name] for batch in batches])


@pytest.mark.parametrize("cut", [lambda d: d, lambda d: d.batch(6), lambda d: d.cache().batch(6)])
def test_a_good_sample_stands_in_for_each_bad_one(twenty, cut, anywhere, caplog):
    data = cut(twenty.map(failing_on(BAD)))
    masked = run(data, epochs=2, on_error="mask", max_errors=3, **anywhere)
    assert caplog.text.count("Masked sample") == 3
    assert "sample 17" in caplog.text and "ValueError: spoilt" in caplog.text
    found, places = column(masked, "id"), np.arange(40) % 20
    assert column(masked, "__valid__").tolist() == [n not in BAD for n in places]
    assert ((found == places) == column(masked, "__valid__")).all()
    assert BAD.isdisjoint(found)
    assert set(column(masked, "calls")) == {1}
    for batch in masked:
        del batch["__valid__"]
    assert frozen(run(data, epochs=2, on_error="replace")) == frozen(masked)


def test_stand_ins_do_not_depend_on_the_ranks_or_the_batches():
    data = numbers(24).shuffle().map(failing_on(BAD))
    expected = ids(run(data, on_error="replace"))
    for world_size in (1, 3):
        options = {"world_size": world_size, "on_error": "replace"}
        slices = [run(data.batch(global_size=6), rank=r, **options) for r in range(world_size)]
        assert column(itertools.chain(*zip(*slices, strict=True)), "id").tolist() == expected


def test_stand_ins_never_come_from_held_out_data():
    train, _ = numbers(50).split([0.2, 0.8])
    members = ids(run(train))
    found = ids(run(train.map(failing_on(set(members[1:]))), epochs=2, on_error="replace"))
    assert found == [members[0]] * 20


def test_mask_and_pad_mark_one_field():
    data = numbers(5).map(failing_on({1})).batch(4, remainder="pad")
    batches = run(data, on_error="mask")
    assert column(batches, "__valid__").tolist() == [1, 0, 1, 1, 1, 0, 0, 0]


def test_the_run_stops_past_max_errors(twenty, anywhere):
    data = twenty.map(failing_on(BAD)).batch(2)
    with fl.Loader(data, on_error="replace", max_errors=2, **anywhere) as loader:
        batches = []
        with pytest.raises(fl.FeedlineError, match=r"max_errors=2.*sample (17|3|4).*spoilt"):
            batches.extend(loader)
        assert loader.state_dict()["samples"] == 2 * len(batches) <= 16


@pytest.mark.parametrize("max_errors", [100, None])
def test_data_that_is_all_bad_ends_in_an_error(max_errors):
    data = numbers(300).map(failing_on(range(300))).batch(4)
    with pytest.raises(fl.FeedlineError, match=r"(max_errors=100|stand in for sample 0).*spoilt"):
        run(data, on_error="replace", max_errors=max_errors)


def test_a_stream_with_no_stand_in_at_hand_leaves_the_sample_out(tmp_path, caplog):
    data = number_stream(number_files(tmp_path, [1, 1, 1]), open_files=1).map(failing_on({1}))
    assert ids(run(data, on_error="replace")) == [0, 2]
    assert "Left out sample 0 of" in caplog.text


def test_a_bad_child_does_not_take_its_siblings_with_it(caplog):
    data = numbers(1).flat_map(lambda _: [{"id": n} for n in range(5)]).map(failing_on({3}))
    samples = run(data, on_error="mask")
    assert sorted(s["id"] for s in samples if s["__valid__"]) == [0, 1, 2, 4]
    assert "child 3 of sample 0" in caplog.text


def test_a_filter_leaves_out_what_it_cannot_judge(caplog):
    data = numbers(6).filter(failing_on({3, 4}))
    assert ids(run(data, on_error="replace")) == [0, 1, 2, 5]
    assert caplog.text.count("Left out") == 2
    with pytest.raises(fl.FeedlineError, match="max_errors=1"):
        run(data, on_error="replace", max_errors=1)


def test_a_streams_filter_and_split_get_no_stand_ins_for_what_they_would_not_keep(tmp_path):
    data = number_stream(number_files(tmp_path, [40]), block_size=40)
    assert len(run(data.filter(failing_on(BAD)), on_error="replace")) == 37
    for piece, clean in zip(
        *(d.split([0.5, 0.5]) for d in (data.map(failing_on(BAD)), data)), strict=True
    ):
        assert len(run(piece, on_error="replace")) == len(run(clean))


def test_each_piece_of_a_split_meets_a_bad_parent_though_its_block_has_no_other(tmp_path):
    parents = number_stream(number_files(tmp_path, [3]), block_size=1).map(failing_on({1}))
    for piece in parents.flat_map(lambda sample: [sample] * 8).split([0.5, 0.5]):
        with pytest.raises(fl.FeedlineError, match="sample 1 of"):
            run(piece)


def test_a_stream_raises_only_for_a_sample_that_it_hands_over(tmp_path, anywhere):
    data = number_stream(number_files(tmp_path, [20]), block_size=50).map(failing_on(BAD))
    assert ids(run(data.skip(5).take(12), **anywhere)) == list(range(5, 17))
    samples = []
    with fl.Loader(data, **anywhere) as loader:
        with pytest.raises(fl.FeedlineError, match=r'(?s)sample 3 of.*raise ValueError\("spoilt'):
            samples.extend(loader)
        assert ids(samples) == [0, 1, 2]


def test_samples_that_do_not_fit_together_are_never_replaced():
    data = numbers(4).map(lambda sample: np.zeros(1 + (sample["id"] == 2))).batch(4)
    with pytest.raises(fl.FeedlineError, match=r"sample 2.*shape"):
        run(data, on_error="replace")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "skip"}, "'raise' or 'replace' or 'mask'"),
        ({"max_errors": -1}, "max_errors=-1"),
        ({"on_error": "mask"}, "is not a dict"),
    ],
)
def test_mistakes_are_refused_with_the_fix(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(fl.source([1, 2]).batch(2), **options)


@pytest.mark.parametrize("on_error", ["raise", "replace", "mask"])
@pytest.mark.parametrize(
    ("error", "lacking"),
    [
        (MemoryError(), "memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "memory"),
        (OSError(errno.EMFILE, "Too many open files"), "file descriptors.*ulimit"),
        (OSError(errno.ENOSPC, "No space left on device"), "disk space"),
        (OSError(errno.EAGAIN, "Resource temporarily unavailable"), "threads or processes"),
        (RuntimeError("can't start new thread"), "threads or processes.*ulimit"),
        (ModuleNotFoundError("No module named 'cv2'"), "every worker can import"),
    ],
)
def test_no_sample_is_replaced_for_what_the_machine_lacks(twenty, error, lacking, on_error):
    def check(sample):
        if sample["id"] == 5:
            raise error
        return sample

    with pytest.raises(fl.FeedlineError, match=f"(?s)In .*check raised.*\\n.*{lacking}"):
        run(twenty.map(check).batch(2), on_error=on_error)


def test_a_process_that_is_really_short_of_memory_or_disk_gives_no_other_batch(tmp_path):
    output = capped(
        """
        import resource, numpy as np, feedline as fl

        def ids(data):
            return np.hstack(list(fl.Loader(data, workers=0, on_error="replace"))).tolist()

        eight = fl.source(range(8))
        for data in (
            eight.map(lambda n: len(np.ones(10**10 if n == 5 else n))),
            eight.map(lambda n: np.broadcast_to(n, 10**10)),
        ):
            try:
                ids(data.batch(2))
            except fl.FeedlineError as error:
                print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        large = eight.map(lambda n: np.full(10_000, n)).cache().map(lambda row: row[-1])
        assert ids(large.batch(2).repeat(2)) == [*range(8)] * 2
        """,
        env={"FEEDLINE_CACHE": str(tmp_path)},
    )
    assert output.count("run out of memory. Use fewer workers") == 2
    assert "batch 2 (samples 4, 5)" in output and "computed at every pass" in output
