"""`loader.stats()` and `feedline profile`, on pipelines with one planted cause."""

import io
import json
import re
import time

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.loader import statistics
from feedline.tools.profile import run_profile
from support import numbers, write_tar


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


def test_stats_name_slow_decoding():
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    data = fl.source([{"image": file.getvalue()}]).decode_image("image", fl.image.Resize(8))
    assert "decoding (decode_image('image'))" in stats_after(data, 10, workers=0)["verdict"]


def test_stats_name_slow_storage(tmp_path, proxied):
    url, proxy = proxied("http", write_tar(tmp_path / "s.tar", {"a.cls": b"1", "b.cls": b"2"}))
    proxy.delay = 0.05
    assert "reading from storage" in stats_after(fl.webdataset(url), 10, workers=1)["verdict"]


def test_stats_name_work_in_the_trainers_thread():
    data = numbers(900).flat_map(lambda sample: [sample]).batch(2).map(dawdle)
    with fl.Loader(data.take(20), workers=1) as loader:
        assert loader.stats()["enough_workers"] is None
        list(loader)
        assert "in its own thread" in loader.stats()["verdict"]


@pytest.mark.parametrize(("step_seconds", "warnings"), [(0.0, 1), (0.5, 0)])
def test_a_starved_loader_says_so_once(step_seconds, warnings, monkeypatch, caplog):
    monkeypatch.setattr(statistics, "_STARVED_SECONDS", 0.1)
    stats_after(numbers(9).map(dawdle), 4 if step_seconds else 15, step_seconds, workers=1)
    assert caplog.text.count("waits for data") == warnings


def test_profile_ends_with_its_verdict_and_writes_a_trace(tmp_path, capsys):
    (tmp_path / "job.py").write_text(
        "import time, feedline as fl\n"
        "def slow(n): return time.sleep(0.05) or n\n"
        "data = fl.source(range(14)).map(slow).batch(2)"
    )
    run_profile(f"{tmp_path}/job.py:data", 20, 1, None, 0.04, str(tmp_path / "trace.json"), 0)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("the map function slow")
    assert re.fullmatch(
        r"The trainer waits.*function slow\); [2-4] workers would be enough.", lines[-1]
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slow = [event for event in events if event["name"] == "the map function slow"]
    assert len(slow) >= 24 and min(event["dur"] for event in slow) >= 100_000
    assert sum(event["name"] == "waiting for data" for event in events) == 24
