"""`feedline verify`, and how a command finds a pipeline."""

import collections
import re
import sys

import numpy as np
import pytest

import feedline as fl
from feedline.tools.verify import DifferenceError, compare, difference
from support import free_port

SCRIPT = """
import argparse, dataclasses, os, time, numpy as np, feedline as fl
from factors import FACTOR

args = argparse.ArgumentParser().parse_args()
print("ran", flush=True)

@dataclasses.dataclass
class Scale:
    factor: int
    def __call__(self, sample):
        return {"id": sample["id"] * self.factor, "noise": np.random.rand(3)}

def by_host(sample):
    return {**sample, "size": int(sample["id"] == 9 and "ELSEWHERE" in os.environ)}

numbers = fl.arrays({"id": np.arange(20)})
data = numbers.shuffle().map(Scale(FACTOR)).batch(4)
local = numbers.map(by_host).batch(4)
timed = numbers.map(lambda _: time.time()).batch(4)
empty = numbers.batch(40, remainder="drop")

def endless():
    return data.repeat()

if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "factors.py").write_text("FACTOR = 3")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def verify(script, command, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(pipeline, service, *options, code):
        return command("verify", pipeline, "--service", service, *options, code=code)

    yield run
    for name in ("train", "factors"):
        sys.modules.pop(name, None)


def test_a_script_runs_once_and_its_epoch_is_compared(script, start, service):
    process = start("-P", "-m", "feedline", "verify", "train.py:data", "--service", service)
    said = process.communicate()[0]
    assert said == f"ran\nSame bytes here and from {service}: 5 steps, all of the first epoch.\n"
    assert process.returncode == 0


def test_a_module_may_offer_a_function(verify, service):
    said = verify("train:endless", service, "--steps", 12, code=0)
    assert "12 steps, the start of the first epoch" in said


def test_the_first_step_and_field_that_differ_are_named(verify, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ELSEWHERE", "yes")
        elsewhere = fl.Service(workers=1)
    with elsewhere:
        said = verify("train.py:local", elsewhere.address, code=1)
    assert "Step 2 differs: batch['size'][1] is 0 here and 1 from the service" in said
    assert "same packages, files and environment" in said


def test_a_pipeline_that_does_not_repeat_is_not_the_services_fault(verify, service):
    assert re.search("Step 0 .* two local runs", verify("train.py:timed", service, code=1))


def test_nothing_compared_is_no_success(verify, service):
    assert "nothing was compared" in verify("train.py:empty", service, code=1)
    nowhere = f"127.0.0.1:{free_port()}"
    assert "Cannot reach" in verify("train.py:data", nowhere, "--timeout", 0.1, code=1)


@pytest.mark.parametrize(
    ("pipeline", "code", "expected"),
    [
        ("train.py", 2, "as in train.py:data"),
        ("absent.py:data", 2, "Cannot read absent.py: No such file"),
        ("absent.module:data", 2, "There is no module absent.module"),
        ("train.py:date", 2, "has no date. Its datasets are: numbers, data, local"),
        ("train.py:args", 2, "gives a Namespace"),
        ("broken:data", 1, r"failed.\n  Trace.*\n.*broken.py.*\n.*import absent\n  ModuleNotFound"),
        ("exits.py:data", 1, r"ended with exit\(0\)"),
    ],
)
def test_a_wrong_pipeline_is_explained(verify, service, tmp_path, pipeline, code, expected):
    (tmp_path / "broken.py").write_text("import absent")
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    assert re.search(expected, verify(pipeline, service, code=code))


def test_missing_and_extra_batches_are_noticed():
    assert compare([1, 2], [1, 2], 2) == compare([1, 2], [1, 2], 9) == (2, True)
    assert compare([1, 2, 3], [1, 2, 4], 2) == (2, False)
    for steps in (2, 9):
        with pytest.raises(DifferenceError, match=r"Step 2 .* service's epoch has ended"):
            compare([1, 2, None], [1, 2], steps)
        with pytest.raises(DifferenceError, match=r"Step 2 .* service gives more"):
            compare([1, 2], [1, 2, None], steps)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (np.zeros((2, 3)), np.diag([0, -0.0, 0])[:2], "[1, 1] is 0.0 here and -0.0 from the"),
        (np.zeros(2, "u1"), np.zeros(2, "i1"), "uint8 (2,) here and an array of int8"),
        (np.zeros((1, 2)), np.zeros((2, 1)), "(1, 2) here"),
        (np.array(1), np.array(2), "batch is 1 here and 2"),
        ({"a": 1, "b": 1}, {"a": 1}, "a dict of ['a', 'b'] here and a dict of ['a']"),
        ({"a": (0, ["same", "start"])}, {"a": (0, ["same", "stop"])}, "['a'][1][1][2:22] is 'art'"),
        ([b"ab"], [b"abc"], "b'' here and b'c'"),
        ([1], [1, 2], "a list of 1 here"),
        (1, True, "of type int here and of type bool"),
        (0.0, -0.0, "0.0 here and -0.0"),
    ],
)
def test_any_change_is_a_difference(ours, theirs, expected):
    assert expected in difference(ours, theirs)


def test_equal_bytes_are_no_difference():
    def batch():
        pair = collections.namedtuple("Pair", "x y")
        return pair(np.full((2, 2), np.nan), {"z": [float("nan"), None, np.float32("nan"), "é"]})

    assert difference(batch(), batch()) is None
