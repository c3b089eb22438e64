"""Small records travel several blocks at a time and stay in columns, and must not show it."""

import gzip
import io
import itertools
import os
import threading

import numpy as np
import pytest

import feedline as fl
from feedline.core.checksum import checksum
from feedline.core.rows import Rows
from feedline.formats.bookmark import Bookmark
from feedline.formats.jsonl import JsonLines, _are_flat
from feedline.formats.slices import Slices, checksum_of, one_by_one
from feedline.formats.tfrecord import TFRecords
from feedline.pipeline.request import Answer, Pull
from feedline.planning.here import Here
from feedline.planning.stream import file_order, lane
from formats.wire import example, floats, framed, ints, strings
from support import frozen, number_files, run, wait_until, worker_processes


@pytest.fixture
def pulls(monkeypatch):
    """The tasks that read a stream with workers=0."""
    tasks, submit = [], Here.submit

    def note(self, task):
        tasks.extend([task] * isinstance(task.request, Pull))
        return submit(self, task)

    monkeypatch.setattr(Here, "submit", note)
    return tasks


def answers(tasks):
    return [task.outcome.value for task in tasks if isinstance(task.outcome, Answer)]


def blocks_in(tasks):
    return [len(answer.cuts) + 1 for answer in answers(tasks)]


def steps_and_states(data, workers=0, **options):
    found = []
    with fl.Loader(data, workers=workers, **options) as loader:
        try:
            for batch in loader:
                found.append((frozen(batch), loader.state_dict()))
                if workers and len(found) == 15:  # By now its requests are for several blocks.
                    wait_until(worker_processes)[0].kill()
        except fl.FeedlineError as error:
            found.append(str(error))
    return found


def plainly(monkeypatch, data, **options):
    """With a request for each block, and a dict for each sample."""
    with monkeypatch.context() as patch:
        patch.setattr(file_order, "_REQUEST_BLOCKS", 1)
        patch.setattr(lane, "_FEW", 10**9)
        return steps_and_states(data, **options)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    def record(file, n):
        some = ints(*range(n % 3 if file == 1 else 2))  # In columns an array, but in one a list.
        name = strings(b"%d" % n * (3000 if n % 50 == 49 else 1))  # Large ones come one by one.
        return example(id=ints(file * 1000 + n), x=floats(n), name=name, some=some)

    folder = tmp_path_factory.mktemp("examples")
    for file, count in enumerate([210, 40, 120]):
        records = [record(file, n) for n in range(count)]
        records[150:151] = [b"\xff"] * (file == 0)
        (folder / f"{file}.tfrecord").write_bytes(framed(*records))
    return folder


@pytest.mark.parametrize(
    ("lanes", "options", "on_error"),
    [
        (1, {"remainder": "pad", "pad": {"some": -1}}, "mask"),
        (2, {"collate": list}, "replace"),
        (4, {"pad": {"some": -1}}, "raise"),
    ],
)
def test_batches_and_states_are_the_same(examples, monkeypatch, pulls, lanes, options, on_error):
    data = fl.tfrecord(examples, ragged=["some"], stream=fl.Streaming(2, 6, lanes)).shuffle()
    data = data.repeat(2).batch(17 * lanes, **options)
    expected = plainly(monkeypatch, data, on_error=on_error)
    assert max(blocks_in(pulls)) == 1
    made = []
    monkeypatch.setattr(Rows, "columns", property(lambda r, old=Rows.columns: note(old.fget(r))))

    def note(columns):
        made.append(columns)
        return columns

    assert steps_and_states(data, on_error=on_error) == expected
    assert max(blocks_in(pulls)) > 1 and dict in map(type, made)
    if lanes == 1:
        assert steps_and_states(data, workers=1, on_error=on_error) == expected


def test_a_round_that_began_in_columns_gives_single_samples_too(tmp_path):
    data = fl.text_lines(number_files(tmp_path, [60]), stream=True).skip(20)
    assert run(data) == [{"text": str(n)} for n in range(20, 60)]
    mixed = fl.mix([data, data], [1, 1]).batch(20)
    assert sorted(run(mixed)[0]["text"]) == [str(n // 2) for n in range(40, 60)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_damage_in_a_later_block_comes_at_its_own_step(tmp_path, monkeypatch, pulls, pack):
    (tmp_path / "a").write_bytes(pack(framed(*(b"%d" % n for n in range(203)))[:-1]))
    data = fl.tfrecord(tmp_path / "a", parse=False, stream=fl.Streaming(1, 2)).batch(2)
    found = steps_and_states(data)
    assert any(t.can_split and isinstance(t.outcome, fl.FeedlineError) for t in pulls)
    assert len(found) == 102 and "inside the record" in found[-1]
    assert found == plainly(monkeypatch, data)


def test_a_bad_line_does_not_slow_the_rest_of_its_request(tmp_path, monkeypatch):
    lines = ["[" if n == 700 else f'{{"n": {n}}}' for n in range(1000)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    seen, parse = [], JsonLines.parse
    monkeypatch.setattr(JsonLines, "parse", lambda self, own: seen.append(own) or parse(self, own))
    data = fl.jsonl(tmp_path, stream=fl.Streaming(1, 1000)).batch(1000)
    (batch,) = run(data, on_error="mask")
    assert batch["n"][batch["__valid__"]].tolist() == [*range(700), *range(701, 1000)]
    assert len(seen) < 100
    assert _are_flat(seen[-1])  # It looks only at its own part of the buffer.


def test_a_request_holds_few_bytes_and_leaves_out_a_large_block(tmp_path, monkeypatch, pulls):
    lines = ["x" * (5000 if n % 101 == 100 else 36) for n in range(500)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    monkeypatch.setattr(file_order, "_REQUEST_BYTES", 1000)  # Five blocks, with their objects.
    data = fl.text_lines(tmp_path / "a.txt", stream=fl.Streaming(1, 2)).batch(20)
    assert [line for batch in run(data) for line in batch["text"]] == lines
    assert max(blocks_in(pulls)) == 5
    assert [a.size for a in answers(pulls) if lines[100] in str(a.columns)] == [2] * 4


def test_stages_pipes_and_readers_never_run_further_ahead(tmp_path, pulls):
    (path,), stream = number_files(tmp_path, [40]), fl.Streaming(1, 2)
    run(fl.concat([fl.text_lines(path, stream=stream)] * 2).map(dict))
    run(fl.text_lines(f"pipe:cat {path}", stream=stream))
    run(fl.files(path, list, stream=stream))
    os.mkfifo(named := tmp_path / "named")
    threading.Thread(target=named.write_text, args=["line\n" * 40], daemon=True).start()
    assert len(run(fl.text_lines(named, stream=stream))) == 40
    assert max(blocks_in(pulls)) == 1


@pytest.mark.parametrize("tail", [0, 4])
@pytest.mark.parametrize("count", [0, 15, 16, 65535, 65536])
def test_slices_have_the_checksum_of_their_records(count, tail):
    edges = [0, 127, 128, 255, 256, 65535, 65536]
    labels = np.resize([*edges, 2**32 - 1, 2**32, 2**63 - 1], count)
    starts, sizes = np.arange(count) % 9, np.array([*edges, *[1] * count])[:count]
    records = Slices(labels, np.random.default_rng(0).bytes(70_000), starts, starts + sizes, tail)
    assert checksum_of(records, 7) == checksum(list(records), 7)


def test_records_in_a_buffer_are_framed_as_they_are_one_by_one():
    def read(file):
        found = []
        try:
            found.extend(one_by_one(TFRecords().records_from(file, "FILE", Bookmark())))
        except fl.FeedlineError as error:
            found.append(str(error))
        return found

    sound = framed(b"a", b"", b"bc", b"d" * 300, b"e")
    cut = (sound[:size] for size in range(70))
    spoilt = (sound[:at] + b"\1" + sound[at + 1 :] for at in range(70))
    for data, size in itertools.product([sound, *cut, *spoilt], [40, 1000]):
        assert read(io.BufferedReader(io.BytesIO(data), size)) == read(io.BytesIO(data))
    items = TFRecords().records_from(io.BufferedReader(io.BytesIO(sound)), "FILE", Bookmark())
    assert list(map(len, items)) == [1, 4]
