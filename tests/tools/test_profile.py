"""`loader.stats()` and `feedline profile`, on pipelines with one planted cause."""

import io
import itertools
import json
import re
import sys
import time

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.loader import statistics
from support import number_files, numbers, read_numbers, wait_until, write_tar


def dawdle(sample):
    time.sleep(0.02)
    return {**sample, "large": np.zeros(10_000)}


def stats_after(data, steps, step_seconds=0.0, **options):
    with fl.Loader(data.repeat().batch(2).take(steps), **options) as loader:
        for _ in loader:
            time.sleep(step_seconds)
        return loader.stats()


def test_stats_name_a_slow_function(anywhere):
    stats = stats_after(numbers(9).map(dawdle), 20, **anywhere)
    assert json.loads(json.dumps(stats)) == stats
    assert stats["steps"] == 20
    assert next(iter(stats["stage_seconds"])) == "the map function dawdle"
    assert 0.4 <= sum(stats["stage_seconds"].values()) <= stats["worker_seconds"]
    assert (stats["bytes"] > 10 * 160_000) == (anywhere != {"workers": 0})
    assert "your code (the map function dawdle)" in stats["verdict"]
    assert stats["enough_workers"] > stats["workers"]


def test_stats_name_a_slow_trainer():
    stats = stats_after(numbers(9), 10, 0.1, workers=1)
    assert stats["verdict"].startswith("The trainer is the limit")
    assert (stats["enough_workers"], stats["queues"]["ready"] > 0) == (1, True)


def test_batches_that_are_made_ahead_do_not_count_as_work_of_the_steps_so_far():
    with fl.Loader(numbers(99).map(dawdle).batch(1), workers=1) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        before = loader.stats()
        wait_until(lambda: not loader.stats()["queues"]["requested"])
        after = loader.stats()
    assert after["queues"]["ready"] >= 2
    assert after["bytes"] < 2 * 80_000
    assert after["worker_seconds"] == pytest.approx(before["worker_seconds"], abs=0.01)


def slow_reader(file):
    return map(dawdle, read_numbers(file))


def test_stats_name_a_slow_reader_and_workers_that_one_file_cannot_keep_busy(tmp_path):
    data = fl.files(number_files(tmp_path, [400]), slow_reader, stream=fl.Streaming(block_size=2))
    with fl.Loader(data.batch(2), workers=3) as loader:
        batches = iter(loader)
        wait_until(lambda: next(batches) and loader.stats()["workers"] == 3)
        list(itertools.islice(batches, 20))
        verdict = loader.stats()["verdict"]
    assert "your code (the reader slow_reader" in verdict and "too few open files" in verdict


def test_stats_name_slow_decoding():
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    data = fl.source([{"image": file.getvalue()}]).decode_image("image", fl.image.Resize(8))
    assert "decoding (decode_image('image'))" in stats_after(data, 10, workers=0)["verdict"]


def test_stats_name_slow_storage(tmp_path, proxied):
    url, proxy = proxied("http", write_tar(tmp_path / "s.tar", {"a.cls": b"1", "b.cls": b"2"}))
    proxy.delay = 0.05
    assert "storage (reading files)" in stats_after(fl.webdataset(url), 10, workers=1)["verdict"]


def test_stats_name_work_in_the_trainers_thread():
    data = numbers(900).flat_map(lambda s: [{"t": [1, 2]}]).pack("t", 2).map(dawdle).batch(2)
    with fl.Loader(data.take(20), workers=1) as loader:
        assert loader.stats()["enough_workers"] is None
        list(loader)
        assert "in its own thread" in loader.stats()["verdict"]


@pytest.mark.parametrize(("step_seconds", "warnings"), [(0.0, 1), (0.5, 0)])
def test_a_starved_loader_says_so_once(step_seconds, warnings, monkeypatch, caplog):
    monkeypatch.setattr(statistics, "_STARVED_SECONDS", 0.1)
    stats_after(numbers(9).map(dawdle), 4 if step_seconds else 15, step_seconds, workers=1)
    assert caplog.text.count("waits for data") == warnings


@pytest.fixture
def profile(tmp_path, command, monkeypatch):
    """Runs the command, and gives its lines."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(
        "import time, feedline as fl\n"
        "def slow(n): return time.sleep(0.1) or n\n"
        "data = fl.source(range(6)).map(slow).batch(2)\n"
        "empty = data.take(0)"
    )
    return lambda *arguments, code=0: command("profile", *arguments, code=code).splitlines()


def test_profile_ends_with_its_verdict_and_writes_a_trace(profile, tmp_path):
    options = ["--workers", 1, "--step-seconds", 0.08, "--seconds", 1, "--trace", "trace.json"]
    lines = profile("job.py:data", *options)
    assert lines[1].startswith("the map function slow")
    assert re.fullmatch(r"The trainer waits.*slow\); [2-4] workers would be enough.", lines[-1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {name: [e for e in events if e["tid"] == n and "ts" in e] for n, name in tracks.items()}
    trainer, worker = spans.pop("trainer"), *spans.values()
    slow = [event["dur"] for event in worker if event["name"] == "the map function slow"]
    assert len(trainer) >= 5 and len(slow) >= 9 and min(slow) >= 200_000
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(worker))


def test_profile_with_no_trainer_counts_workers_for_a_step_that_it_names(profile, monkeypatch):
    monkeypatch.setattr("feedline.tools.profile._LEAST_STEPS", 2)
    lines = profile("job.py:data", "--workers", 0, "--seconds", 0)
    assert re.search(r"; [34] workers would be enough for steps of 0.1 s", lines[-1])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["job.py:empty", "--workers", 0], 1, "gives no batches"),
        (["job.py:data", "--trace", "absent/trace.json"], 2, "a folder that exists"),
        (["job.py:data", "--seconds", "inf"], 2, "--seconds inf is not allowed"),
    ],
)
def test_profile_explains_mistakes(profile, arguments, code, message):
    assert message in profile(*arguments, code=code)[-1]
