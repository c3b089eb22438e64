"""`inspect` writes a pipeline that decodes clips, and `preview` draws them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.tools.inspect import run_inspect
from feedline.tools.preview import run_preview
from support import pasted, write_tar
from videos import encoded, write_classes

SUMMARY = "h264, 64 x 48, 1.3 s at 30 fps"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("actions"), 6)
    write_tar("clips.tar", {f"{name}.mp4": encoded(sound=True) for name in "ab"})
    Path("actions/list.jsonl").write_text(json.dumps({"file": "run/01.mp4", "label": 3}))
    Path("nameless").write_bytes(encoded("vp9", "webm"))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("actions", ["3: jump, run, swim", SUMMARY, 'fl.video_folder("actions")']),
        ("actions/run", ["Videos       2", SUMMARY]),
        ("actions/*/*.mp4", ["The first 6", 'glob.glob("actions/*/*.mp4"']),
        ("nameless", ["vp9, 64 x 48", '["nameless"]']),
        ("clips.tar", ["video: h264, 64 x 48", 'decode_video("mp4"']),
        ("actions/list.jsonl", ['decode_video("file"', 'root="actions"']),
    ],
)
def test_the_pipeline_that_inspect_writes_gives_clips(name, said, files, capsys):
    run_inspect([name])
    output = capsys.readouterr().out
    assert all(words in output for words in said), output
    assert (16, 224, 224, 3) in [np.shape(value)[1:] for value in pasted(output).values()]


def test_inspect_names_a_damaged_video(files, capsys):
    Path("actions/jump/00.mp4").write_bytes(encoded()[:2000])
    run_inspect(["actions"])
    assert "jump/00.mp4" in capsys.readouterr().out.partition("Damaged")[2]
    with pytest.raises(fl.FeedlineError, match=r"00\.mp4 is damaged"):
        run_inspect(["actions/jump/00.mp4"])


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_preview_draws_a_film_strip_for_each_clip(axes, files, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("train.py").write_text(
        "import feedline as fl\n"
        "clips = fl.video_folder('actions').decode_video('video', frames=5, clip='uniform')\n"
        f"data = clips.map(lambda s: {{**s, 'video': s['video'].transpose({axes})}}).batch(2)\n"
    )
    run_preview("train.py:data", "out.png", None, 0, 0, 0, None)
    clips = fl.video_folder("actions").decode_video("video", frames=5, clip="uniform")
    with fl.Loader(clips, workers=0) as loader:
        frames = loader.batch_at(0)["video"]
    sheet = np.asarray(Image.open("out.png"))
    for number, frame in enumerate(frames):  # Each is drawn at twice its size.
        assert np.array_equal(sheet[8:104:2, 8 + 130 * number :: 2][:, :64], frame)
