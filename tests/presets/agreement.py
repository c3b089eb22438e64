"""Checks host, device and fused normalising against float64, in the framework that is named.

python agreement.py FRAMEWORK DATA_FOLDER
"""

import functools
import importlib
import sys
from pathlib import Path

import numpy as np

import feedline as fl

to, data = sys.argv[1], Path(sys.argv[2])
library = importlib.import_module({"jax": "jax.numpy"}.get(to, to))
imported_before = set(sys.modules)
HALF_A_STEP = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}


def standardised(x):
    deviation = x.std((1, 2, 3), keepdims=True)
    return (x - x.mean((1, 2, 3), keepdims=True)) / np.where(deviation, deviation, 1)


FORMULAS = {
    "mnist": lambda x: x / 255,
    "cifar10": standardised,
    "imagenet": lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
}


def first_images(preset, to):
    with fl.Loader(preset.data, workers=0, to=to) as loader:
        return loader.batch_at(0)["image"]


def as_float64(array):
    return np.asarray(array.float() if to == "torch" else array).astype(np.float64)


@functools.cache
def expected_of(name):
    plain = fl.presets.get(name)(*SETS[name], 4)
    return FORMULAS[name](first_images(plain, "numpy").astype(np.float64))


def check(name, dtype, how):
    # Each framework's own name for the type will do.
    given = dtype if to == "numpy" else getattr(library, dtype)
    preset = fl.presets.get(name)(*SETS[name], 4, dtype=given, **how)
    sent = first_images(preset, to)
    result = preset.on_device(sent)
    assert type(result) is type(sent)
    assert dtype in str(result.dtype)
    assert result is sent if how.get("preprocess") else "uint8" in str(sent.dtype)
    result, expected = as_float64(result), expected_of(name)
    if how.get("fused") and name != "mnist":
        expected = np.pad(expected, [(0, 0)] * 3 + [(0, 1)])
        assert not result[..., 3].any()
    assert result.shape == expected.shape
    # The constant is for float32's own sums, which come before the rounding.
    np.testing.assert_allclose(result, expected, rtol=HALF_A_STEP[dtype], atol=2e-6)


photographs = sorted(data.glob("imagenet/images/*/*"))[:4]
SETS = {
    "mnist": (data / "mnist", "test"),
    "cifar10": (data / "cifar10", "train"),
    "imagenet": (fl.source([(path.read_bytes(), 0) for path in photographs]), "train"),
}
# torch takes seconds to compile each step.
FUSED_IN_TORCH = {("imagenet", "float16"), ("cifar10", "bfloat16")}
for name in SETS:
    for dtype in HALF_A_STEP:
        check(name, dtype, {})
        if dtype != "bfloat16":
            check(name, dtype, {"preprocess": "host"})
        if to != "torch" or (name, dtype) in FUSED_IN_TORCH:
            check(name, dtype, {"fused": True})

flat = fl.presets.cifar10(
    fl.source([(np.full((32, 32, 3), 7 * n, "u1"), 0) for n in (0, 5)]), "test"
)
assert np.abs(as_float64(flat.on_device(first_images(flat, to)))).max() < 1e-3

invented = fl.presets.imagenet(batch_size=2, synthetic="device")
images, expected = (invented.on_device(first_images(invented, each)) for each in (to, "numpy"))
np.testing.assert_allclose(as_float64(images), expected, atol=2e-6)

# Inside the trainer's own compiled step.
preset = fl.presets.cifar10(*SETS["cifar10"], 4)
images = first_images(preset, to)
compiled = {
    "numpy": lambda step: step,
    "torch": lambda step: library.compile(step, backend="eager", fullgraph=True),
    "jax": lambda step: sys.modules["jax"].jit(step),
    "tensorflow": lambda step: library.function(
        step, input_signature=[library.TensorSpec((None, 32, 32, 3), "uint8")]
    ),
}[to](lambda images: preset.on_device(images))
expected = as_float64(preset.on_device(images))
np.testing.assert_allclose(as_float64(compiled(images)), expected, atol=2e-6)
assert {"torch", "jax", "tensorflow"}.isdisjoint(sys.modules.keys() - imported_before)
print("All agree.")
