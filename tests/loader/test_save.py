"""`Dataset.save` and `feedline save`."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support import frozen, number_files, number_stream, numbers, run, wait_until

SCRIPT = """
import os, time, numpy as np, feedline as fl

def draw(sample, rng):
    while sample["id"] == 150 and os.path.exists({gate!r}):
        time.sleep(0.01)
    return {{"id": sample["id"], "tokens": rng.integers(0, 999, rng.integers(50), np.int32)}}

data = fl.arrays({{"id": np.arange(200)}}).map(draw, rng=True)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def failing(data, gate, at):
    def check(sample):
        if sample["id"] == at and os.path.exists(gate):
            raise ValueError("stop")
        return sample

    return data.map(check)


def test_samples_come_back_as_they_were(tmp_path):
    samples = [
        {
            "n": n,
            "weight": np.float32(n / 3),
            "text": "é" * n if n else None,
            "data": bytes(n),
            "tokens": np.arange(n, dtype=np.int32),
            "image": np.full((2, 3, 3), n, np.uint8),
            "frames": np.ones((n + 1, 2), np.float16),
            "wave": np.ones((2, n + 1), np.float32),
            "talk": [{"role": "user", "content": str(i)} for i in range(n)],
            "meta": {"id": n, "tags": ["a"] * n} if n != 1 else None,
        }
        for n in range(4)
    ]
    for size in 1, 10**6:
        saved = fl.source(samples).save(
            tmp_path / f"a={size} [{{x,y}}]", workers=0, shard_size=size
        )
        assert frozen(run(saved)) == frozen(samples)
    assert pq.read_table(tmp_path / f"a={size} [{{x,y}}]", partitioning=None).num_rows == 4


def test_a_save_on_a_service_that_is_killed_goes_on_to_the_same_files(tmp_path, service, start):
    def command(folder, *place):
        arguments = (f"{tmp_path}/job.py:data", tmp_path / folder, "--shard-size", 2000, *place)
        return start("-m", "feedline", "save", *arguments)

    (gate := tmp_path / "gate").touch()
    (tmp_path / "job.py").write_text(SCRIPT.format(gate=str(gate)))
    killed, folder = command("broken", "--service", service), tmp_path / "broken"
    wait_until((folder / "part-000002.parquet").exists)
    killed.kill()
    killed.wait()
    gate.unlink()
    first = (folder / "part-000000.parquet").stat()
    for name in folder, folder / "*.parquet", folder / "part-00000{0..1}.parquet", tmp_path:
        with pytest.raises(fl.FeedlineError, match="unfinished"):
            len(fl.parquet(name))
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table(folder)
    for process in [command("broken", "--service", service), command("whole", "--workers", 0)]:
        assert "Saved 200 samples" in process.communicate()[0]
    assert (folder / "part-000000.parquet").stat().st_ino == first.st_ino
    assert contents(folder) == contents(tmp_path / "whole")
    assert [sample["id"] for sample in run(fl.parquet(folder))] == list(range(200))


def test_a_stream_goes_on_from_any_shard(tmp_path, monkeypatch):
    data = number_stream(number_files(tmp_path, [9, 7, 8])).shuffle()
    expected = run(data.save(tmp_path / "whole", workers=0, shard_size=500))
    assert expected == run(data)
    replace = os.replace
    for fatal in range(8):  # Each of the writes.
        left = iter(range(fatal))

        def fails(old, new, left=left):
            if "broken" in str(new) and next(left, None) is None:
                raise KeyboardInterrupt
            replace(old, new)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", fails)
            data.save(folder := tmp_path / f"broken-{fatal}", workers=0, shard_size=500)
        data.save(folder, workers=0, shard_size=500)
        assert contents(folder) == contents(tmp_path / "whole")


def test_another_pipelines_shards_are_never_taken(tmp_path, caplog):
    (gate := tmp_path / "gate").touch()
    with pytest.raises(fl.FeedlineError, match="stop"):
        failing(numbers(30), str(gate), 29).save(out := tmp_path / "out", workers=0, shard_size=1)
    (path,) = number_files(tmp_path, [2])
    data = number_stream([path])
    assert run(data.save(out, workers=0)) == [{"id": 0}, {"id": 1}] == run(fl.parquet(out))
    assert "starts over" in caplog.text
    before = contents(out)
    assert len(data.save(out, workers=0)) == 2
    path.write_text("5\n6\n7\n")
    for changed in data, numbers(2):
        with pytest.raises(fl.FeedlineError, match="other code, settings or files"):
            changed.save(out, workers=0)
    assert contents(out) == before


def test_a_note_of_version_1_is_read_and_a_later_one_is_refused(tmp_path):
    note = '{"version":%d,"identity":"0","shards":1,"samples":3,"state":null}'
    for version, message in (1, "has lost part-000000.parquet"), (2, "later release"):
        (tmp_path / "_feedline.json").write_text(note % version)
        with pytest.raises(fl.FeedlineError, match=message):
            numbers(3).save(tmp_path, workers=0)


def test_what_cannot_be_saved(tmp_path):
    for number, (data, message) in enumerate(
        [
            (numbers(3).repeat(), "never end"),
            (numbers(3).batch(2), "before batch"),
            (numbers(3).take(0), "no samples"),
            (fl.source([1]), "to dicts"),
            (fl.source([{"a": {"b": "x"}}, {"a": {"b": b"x"}}]), "'a.b' holds bytes and str"),
            (fl.source([{"a": 1}, {"a": "1"}]), "'a' holds int and str"),
            (fl.source([{1: 1}]), "all strings"),
        ]
    ):
        with pytest.raises(fl.FeedlineError, match=message):
            data.save(tmp_path / str(number), workers=0)
    for folder, message in (tmp_path, "Name a new folder"), ("s3://bucket/out", "on a disk"):
        with pytest.raises(fl.FeedlineError, match=message):
            numbers(3).save(folder, workers=0)
