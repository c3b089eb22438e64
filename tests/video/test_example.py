"""The manual's whole example."""

from pathlib import Path

from videos import write_classes

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "video_classes.py"


def test_it_trains_and_evaluates(tmp_path, start_with):
    options = ["--epochs", 2, "--batch-size", 4, "--size", 16, "--workers", 0]
    program = start_with("torch", EXAMPLE, write_classes(tmp_path, 15), *options)
    output = program.communicate()[0]
    assert program.returncode == 0, output
    assert "Epoch 2: loss" in output and "of 3 held out right" in output
