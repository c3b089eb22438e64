"""What a newcomer runs first."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from feedline.tools.demo import run_demo

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_training_killed_and_resumed_ends_with_the_same_weights(
    shards, start_with, tmp_path, service
):
    import torch

    first_shard = shards.replace("{0000..0003}", "0000")  # Its 70 photographs are 5 steps.

    def train(name, *more):
        options = ["--epochs", 2, "--batch-size", 14, "--image-size", 32, "--checkpoint-every", 3]
        script = ROOT / "examples" / "train_imagenet.py"
        command = (script, first_shard, "--checkpoint", tmp_path / name, *options, *more)
        return start_with("torch", *command)

    assert "step 10" in train("unbroken.pt").communicate()[0]
    broken = train("broken.pt")
    assert "step 3" in broken.stdout.readline()
    broken.kill()
    broken.wait()
    output = train("broken.pt", "--service", service).communicate()[0]
    assert re.match("Resumed at step [36].*step 10", output, re.DOTALL)
    first, second = (torch.load(tmp_path / name)["model"] for name in ("unbroken.pt", "broken.pt"))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_demo(start):
    smaller = "from feedline.tools import demo; demo._BATCH, demo._PER_SHARD = 8, 16"
    demo = start("-c", f"{smaller}; import feedline.__main__", "demo")
    output = demo.communicate()[0]
    assert demo.returncode == 0, output
    assert output.count("images/s") == 5
    assert "Its work goes to another" in output and "memory" not in output


@pytest.mark.slow
def test_the_demo_on_a_folder_of_photographs(photographs, monkeypatch, capsys):
    monkeypatch.setattr("feedline.tools.demo._BATCH", 2)
    run_demo(str(photographs[0].parents[1]))
    output = capsys.readouterr().out
    assert output.startswith("250 photographs") and output.count("images/s") == 5


def test_the_demo_names_a_wrong_folder(start, tmp_path):
    demo = start("-m", "feedline", "demo", tmp_path)
    assert f"feedline: {tmp_path} has no class folders" in demo.communicate()[0]
    assert demo.returncode == 1


def test_importing_loads_no_framework_or_decoder(start):
    heavy = {"torch", "jax", "tensorflow", "PIL", "simplejpeg", "rich", "typer"}
    script = f"import sys, feedline; print({heavy} & set(sys.modules))"
    assert start("-c", script).communicate()[0] == "set()\n"


def test_the_vision_examples_take_their_steps(start_with, tmp_path, monkeypatch):
    """In one process, which imports the models once."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # One worker for a loader.
    images, objects = [], []
    for n in range(2):
        (tmp_path / f"photos/{n}").mkdir(parents=True)
        Image.effect_noise((48, 40), 60).save(tmp_path / f"photos/{n}/{n}.jpg")
        images.append({"id": n, "file_name": f"{n}/{n}.jpg", "width": 48, "height": 40})
        shape = {"bbox": [4, 4, 30, 20], "segmentation": [[4, 4, 34, 4, 34, 24]], "area": 300}
        objects.append({"id": n, "image_id": n, "category_id": 1, "iscrowd": 0, **shape})
    coco = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "wedge"}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    commands = [
        ["deit.py", tmp_path / "photos", "--model", "test_vit"],
        ["dino.py", tmp_path / "photos"],
        ["detection.py", tmp_path / "coco.json", tmp_path / "photos", "--proposals", 4],
    ]
    small = ["--image-size", 32, "--batch-size", 2, "--steps", 1]
    lines = [[*map(str, (ROOT / "examples" / name, *rest, *small))] for name, *rest in commands]
    (script := tmp_path / "all.py").write_text(
        f"import runpy, sys\nfor sys.argv in {lines}: runpy.run_path(sys.argv[0], None, '__main__')"
    )
    output = start_with("torch", script).communicate()[0]
    assert len(re.findall(r"Step 1: loss \d", output)) == 3, output
