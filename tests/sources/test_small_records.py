"""Batches of small records are made several at a time, and must not show it."""

import itertools
import random

import numpy as np
import pytest

import feedline as fl
from feedline.core.nested import rough_size
from feedline.execution import executor
from feedline.planning.here import Here
from feedline.planning.indexed import prefetcher
from formats.wire import example, floats, framed, ints, strings
from support import frozen, write_tar

COUNT = 110  # In each of three files.


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """The tasks that ask for several batches with workers=0. No clock decides their sizes."""
    tasks, submit = [], Here.submit

    def note(self, task):
        tasks.extend([task] * task.can_split)
        return submit(self, task)

    monkeypatch.setattr(prefetcher, "_TOGETHER", prefetcher._TOGETHER._replace(seconds=1e9))
    monkeypatch.setattr(executor, "CHUNK_SECONDS", 1e9)
    monkeypatch.setattr(Here, "submit", note)
    return tasks


def examples(path, rng):
    def record(n):
        fields = {"id": ints(n), "x": floats(n), "name": strings(b"%d" % n), "pair": ints(n, -n)}
        return example(**fields, some=ints(*range(rng.randint(0, 3))))

    path.write_bytes(framed(*(record(rng.getrandbits(40)) for _ in range(COUNT))))


def lines(path, rng):
    path.write_text("".join(f'{{"é": {rng.random()}}}\r\n' for _ in range(COUNT)).rstrip())


def spaced_lines(path, rng):
    path.write_text("".join(f'{{"a": {rng.random()}}}\n' + "\n" * (n > 50) for n in range(COUNT)))


def shard(path, rng):
    names = [(f"{n}.{rng.choice(['jpg'] * 30 + ['png'])}", f"{n}.cls") for n in range(COUNT)]
    write_tar(path, {name: b"%d" % rng.getrandbits(40) for pair in names for name in pair})


def numbers(path, rng):
    with path.open("wb") as file:
        order, count = {"0": ("<", 3), "1": (">", 600), "2": ("<", 900)}[path.name]
        np.save(file, np.array(rng.choices(range(60_000), k=count), f"{order}u2"))


TAR_FIELDS = {"image": "jpg;png", "label": "cls", "key": "__key__", "url": "__url__"}
SOURCES = {
    "tfrecord": (examples, lambda files: fl.tfrecord(files, ragged=["some"])),
    "text": (lines, fl.text_lines),
    "jsonl": (spaced_lines, fl.jsonl),
    "tar": (shard, lambda files: fl.webdataset(files, TAR_FIELDS)),
    "windows": (numbers, lambda files: fl.byte_windows(files, 5)),
    "mix": (lines, lambda files: fl.mix([fl.text_lines(file) for file in files], [1, 2, 2])),
}


def source(kind, folder):
    (write, read), rng = SOURCES[kind], random.Random(0)
    for path in (files := [folder / str(number) for number in range(3)]):
        write(path, rng)
    return read(files)


def assert_as_if_alone(data, **options):
    with fl.Loader(data, **{"workers": 0, **options}) as loader:
        epochs = [list(loader) for _ in range(2)]
        for epoch, batches in enumerate(epochs):
            alone = [loader.batch_at(step, epoch) for step in range(len(loader))]
            assert frozen(batches) == frozen(alone)
    return epochs[0]


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_batch_in_a_chunk_is_the_batch_alone(tmp_path, chunks, kind, remainder):
    pad = {"some": -1} if kind == "tfrecord" else None
    data = source(kind, tmp_path).shuffle().batch(7, remainder=remainder, pad=pad).repeat(2)
    assert_as_if_alone(data)
    assert max(len(task.request.steps) for task in chunks) > 30
    batches = [batch for task in chunks if task.outcome for batch in task.answer().value.columns]
    arrays = [value for batch in batches for value in batch.values() if hasattr(value, "base")]
    assert all(array.base is None and array.flags.writeable for array in arrays)


def test_chunks_travel_from_workers_to_each_rank(tmp_path):
    data = source("tfrecord", tmp_path).shuffle().batch(4, remainder="pad", pad={"some": 0})
    assert_as_if_alone(data, workers=1, rank=1, world_size=2)


def test_unordered_chunks_stay_within_their_epochs(tmp_path):
    data = source("text", tmp_path).shuffle().batch(7)
    with fl.Loader(data, workers=2, ordered=False) as loader:
        for _ in range(4):
            texts = [text for batch in loader for text in batch["text"]]
            assert len(texts) == len(set(texts)) == 3 * COUNT


@pytest.fixture
def one_bad_line(tmp_path):
    (tmp_path / "a").write_bytes(
        b"".join(b"\xff\n" if n == 250 else b"%d\n" % n for n in range(400))
    )
    return fl.text_lines(tmp_path / "a").batch(10)


def test_an_error_comes_at_its_step_and_names_its_record(one_bad_line, chunks):
    batches = iter(fl.Loader(one_bad_line, workers=0))
    assert [batch["text"][0] for batch in itertools.islice(batches, 25)][-1] == "240"
    with pytest.raises(fl.FeedlineError, match=r"In line 251 of .*a: the line is not UTF-8"):
        next(batches)
    assert chunks[-1].answer().value.size < len(chunks[-1].request.steps)


def test_the_first_of_several_bad_records_is_named(tmp_path):
    good = framed(example(a=ints(1)))
    (tmp_path / "a").write_bytes(good + framed(example(b=ints(1)), b"\xff") + good[:-1] + b"?")
    with pytest.raises(fl.FeedlineError, match=r"In record 1 at .* there is no feature 'a'"):
        list(fl.Loader(fl.tfrecord(tmp_path / "a", fields=["a"]).batch(4), workers=0))
    write_tar(tmp_path / "b", {"0.cls": b"0", "0.json": b"?", "1.cls": b"?", "1.json": b"1"})
    with pytest.raises(fl.FeedlineError, match=r"In sample '0' of .* the field 'json'"):
        list(fl.Loader(fl.webdataset(tmp_path / "b").batch(2), workers=0))


@pytest.mark.parametrize("on_error", ["replace", "mask"])
def test_a_bad_record_in_a_chunk_gets_its_stand_in(one_bad_line, chunks, on_error):
    batches = assert_as_if_alone(one_bad_line, on_error=on_error)
    assert sum(len(batch["text"]) for batch in batches) == 400
    assert any(task.outcome and task.answer().value.faults for task in chunks)


@pytest.mark.parametrize("read", [fl.text_lines, lambda path: fl.byte_windows(path, 100)])
def test_a_chunk_keeps_to_its_bytes_with_no_workers(tmp_path, monkeypatch, chunks, read):
    monkeypatch.setattr(prefetcher, "_TOGETHER", prefetcher._TOGETHER._replace(size=1000))
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1000)
    (tmp_path / "a").write_text(f"{'a' * 100}\n" * 200)
    list(fl.Loader(read(tmp_path / "a").batch(2), workers=0))
    assert max(len(task.request.steps) for task in chunks) == 5


def test_records_that_turn_out_large_are_not_read_together(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(prefetcher, "_TOGETHER", prefetcher._TOGETHER._replace(size=1000))
    monkeypatch.setattr(executor, "CHUNK_BYTES", 1000)
    (tmp_path / "a").write_text("small\n" * 21 + f"{'large' * 1000}\n" * 50)
    assert len(assert_as_if_alone(fl.text_lines(tmp_path / "a").batch(1))) == 71
    assert max(rough_size(task.answer().value.columns) for task in chunks if task.outcome) < 6000


@pytest.mark.parametrize("ordered", [True, False])
def test_a_chunk_that_is_taken_apart_keeps_to_the_window(one_bad_line, monkeypatch, ordered):
    monkeypatch.setattr(Here, "window", lambda self: 3)
    waiting, submit = [], Here.submit

    def note(self, task):
        waiting.append(len(self._waiting))
        return submit(self, task)

    monkeypatch.setattr(Here, "submit", note)
    with fl.Loader(one_bad_line, workers=0, on_error="replace", ordered=ordered) as loader:
        firsts = [int(batch["text"][1]) for batch in loader]
    assert (firsts if ordered else sorted(firsts)) == list(range(1, 400, 10))
    assert max(waiting) < 6


def test_a_users_function_is_never_run_for_a_chunk(tmp_path, chunks):
    data = source("text", tmp_path)
    for made in (data.map(dict).batch(7), data.batch(7).map(dict), data.batch(7, collate=list)):
        list(fl.Loader(made, workers=0))
    assert not chunks
