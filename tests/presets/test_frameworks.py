"""`on_device` in each framework, which gets a process of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from support import run


@pytest.mark.parametrize(
    "framework", ["numpy", pytest.param("torch", marks=pytest.mark.slow), "jax", "tensorflow"]
)
def test_host_device_and_fused_agree(framework, shared_data, start_with):
    script = Path(__file__).with_name("agreement.py")
    output = start_with(framework, script, framework, shared_data).communicate()[0]
    assert "All agree." in output, output


@pytest.mark.parametrize("fused", [False, True])
def test_on_a_gpu(fused, shared_data):
    # Importing torch only to skip would take seconds.
    if not (shutil.which("nvidia-smi") and pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("There is no GPU")
    preset = fl.presets.imagenet(shared_data / "imagenet", "train", 8, fused=fused)
    (batch,) = run(preset.data.take(1), to="torch", device="cuda")
    images = preset.on_device(batch["image"])
    assert images.is_cuda
    np.testing.assert_allclose(
        images.cpu(), preset.on_device(batch["image"].cpu().numpy()), 0, 1e-5
    )
