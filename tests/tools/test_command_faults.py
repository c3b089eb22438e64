"""Commands whose disk is full, or whose output nobody takes."""

import os
import resource
import subprocess
import sys

import pytest

from support import python

SCRIPT = """
import numpy as np, feedline as fl
data = fl.arrays({"x": np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), "u1")}).batch(4)
"""


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    """Under a limit on the size of files, Python would keep bytecode that is cut short."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo"], "Cannot write in the temporary folder, which TMPDIR names"),
        (["preview", "train.py:data"], "Cannot write preview.png"),
        (["index", "a.txt", "--workers", 0, "-o", "a.index"], "Cannot write in the temporary"),
        (["index", "a.txt", "--workers", 0], "cannot keep the result"),
    ],
)
def test_a_full_disk_is_explained_and_leaves_nothing(
    tmp_path, tmp_path_factory, arguments, message
):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "a.txt").write_text("a line\n" * 20_000)
    process = python(
        *("-m", "feedline", *arguments),
        cwd=tmp_path,
        env={"TMPDIR": str(tmp_path), "FEEDLINE_CACHE": str(tmp_path_factory.mktemp("cache"))},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)),
    )
    said = process.communicate()[0]
    assert process.returncode == 1 and message in said and "Traceback" not in said, said
    assert "File too large" in said
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "train.py"]


def outcome(**options):
    command = [sys.executable, "-m", "feedline", "cache"]
    process = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)
    return process.returncode, process.stderr


def test_a_pipe_that_nobody_reads_ends_a_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert outcome(stdout=pipe) == (1, "")


def test_a_command_needs_no_standard_output():
    assert outcome(preexec_fn=lambda: os.close(1)) == (0, "")


def test_output_to_a_full_disk_is_a_failure(tmp_path):
    with open(tmp_path / "log", "wb") as log:
        code, said = outcome(
            stdout=log, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        )
    assert code == 1
    assert (
        said
        == "feedline: Cannot write to standard output: File too large. Redirect it elsewhere.\n"
    )
