import gzip
import io

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support import run


@pytest.fixture(scope="session")
def digits(shared_data):
    """MNIST's test set, read with nothing of the presets'."""
    images, labels = (
        gzip.decompress((shared_data / "mnist" / f"t10k-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    images = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return images, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


@pytest.fixture(scope="session")
def cifar(shared_data):
    """The images and labels of each split, decoded by Pillow."""

    def read(split):
        samples = run(fl.tfrecord(shared_data / "cifar10" / f"cifar10_{split}.tfrecord"))
        images = np.stack([Image.open(io.BytesIO(sample["image"])) for sample in samples])
        return images, np.array([sample["label"] for sample in samples])

    return {split: read(split) for split in ("train", "test")}
