"""The training examples, with small settings."""

import re
from pathlib import Path

import pytest

from presets.building import write_idx
from warm import TORCHRUN

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def train(start_with):
    def output_of(*command):
        process = start_with(*command)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
        assert last < 0.8 * first, output
        return output

    return output_of


@pytest.mark.slow
def test_mnist_in_jax(train, digits, tmp_path):
    images, labels = digits
    write_idx(tmp_path, "train", images[:9000], labels[:9000])
    write_idx(tmp_path, "t10k", images[9000:], labels[9000:])
    output = train("jax", EXAMPLES / "mnist_jax.py", tmp_path, "--epochs", 3)
    assert int(re.findall(r"(\d+) of 1000 right", output)[-1]) > 850


@pytest.mark.slow
def test_cifar_under_torchrun(train, shared_data):
    torchrun = ["torch", TORCHRUN, "--nproc-per-node", 2]
    torchrun += ["--run-path", "--start-method", "fork"]  # So the ranks import nothing again.
    sizes = ["--epochs", 8, "--batch-size", 10, "--global-size", 40]
    output = train(*torchrun, EXAMPLES / "cifar10_torchrun.py", shared_data / "cifar10", *sizes)
    assert output.count("of 128 right") == 8


def test_a_model_of_bytes(train, shared_data):
    sizes = ["--steps", 30, "--length", 32, "--batch-size", 16]
    train("torch", EXAMPLES / "byte_model.py", shared_data / "text" / "*.txt", *sizes)


def test_packed_text(train, shared_data):
    sizes = ["--epochs", 3, "--length", 64, "--batch-size", 8]
    text = shared_data / "text" / "sample_text.txt"
    output = train("torch", EXAMPLES / "packed_text.py", text, *sizes)
    assert float(re.findall(r"([\d.]+)% full", output)[-1]) >= 98
