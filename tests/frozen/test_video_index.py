"""A video's index of version 1, under the name and the key that it was stored with."""

import contextlib
from pathlib import Path

import av
import pytest

from feedline.storage.cache.records import RollingStore
from feedline.video import render
from videos import assert_same, clips, plain_decode

HERE = Path(__file__).parent
KEY = bytes.fromhex("7f0acd6c3a9db6d53582d824577d4684") + b"2000000 40000000"


def test_it_still_finds_every_frame_of_its_video(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    name = f"video indexes 1 {av.ffmpeg_version_info}"
    with contextlib.closing(RollingStore(name, share=1)) as store:
        store.put([(KEY, (HERE / "video_index.v1").read_bytes())])
    monkeypatch.setattr(render, "scan", lambda _: pytest.fail("It was made again"))

    frames, _ = plain_decode(data := (HERE / "video_index.mp4").read_bytes())
    for sample in clips(data, 30, frames=2, stride=5):
        numbers = (sample["video_times"] * 30).round().astype(int)
        assert_same(sample["video"], [frames[n] for n in numbers])
