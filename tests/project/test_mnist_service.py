"""`examples/mnist_service.py`, with real Keras, on the first images of a real TFDS file."""

import re
import struct
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "mnist_service.py"

# Runs the example three times, with a loader that spoils what comes from the service.
SPOILING = """
import runpy, sys, feedline as fl
sys.argv.pop(0)
def changed(batches):
    batches[3]["image"][5, 6, 7] += 1e-6
    return batches
honest = fl.Loader.__iter__
class Spoiled(fl.Loader):
    def __init__(self, data, **options):
        super().__init__(data, **options)
        self.spoil = spoil if "service" in options else list
    def __iter__(self):
        return iter(self.spoil([batch for batch in honest(self)]))
fl.Loader = Spoiled
for spoil in (changed, lambda batches: batches[:-1], lambda batches: batches + batches[:1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if "many" in error.code:
            raise
        print(error.code, flush=True)
"""


@pytest.fixture(scope="module")
def images(shared_data, tmp_path_factory):
    records = (shared_data / "tfds/mnist/3.0.1/mnist-test.tfrecord-00000-of-00001").read_bytes()
    end = 0
    for _ in range(1000):
        end += 16 + struct.unpack_from("<Q", records, end)[0]
    path = tmp_path_factory.mktemp("mnist") / "mnist-test.tfrecord"
    path.write_bytes(records[:end])
    return path


@pytest.fixture
def example(start_with, images):
    def run(*options, code=0, wrapper=()):
        process = start_with("tensorflow", *wrapper, EXAMPLE, images, *options)
        output = process.communicate()[0]
        assert process.returncode == code and "Traceback" not in output, output
        return output

    return run


def accuracy(output):
    return float(re.findall(r"at [\d.]+ s: training accuracy (.*)%", output)[-1])


@pytest.mark.slow
def test_parallel_epochs_on_a_service_of_its_own(example):
    output = example("--local")
    assert "16 batches an epoch; passes: 2" in output and "All 32 batches" in output
    assert accuracy(output) > 70  # Pixels scaled twice would give about 30.


def test_a_distributed_epoch_on_a_service_that_it_joins(example, service):
    output = example("--service", service, "--distribute", "--epochs", 4)
    assert "8 batches an epoch; passes: 1" in output and "All 32 batches" in output
    assert accuracy(output) > 70


@pytest.mark.slow
def test_a_changed_a_missing_and_an_extra_batch_each_end_it(example, tmp_path):
    (spoiling := tmp_path / "spoiling.py").write_text(SPOILING)
    output = example("--local", "--distribute", code=1, wrapper=[spoiling])
    assert re.findall("^Step.*", output, re.MULTILINE) == [
        "Step 3: the service's batch differs from the local one.",
        "Step 7: the service gave too few batches.",
        "Step 8: the service gave too many batches.",
    ]
    assert "equal" not in output
