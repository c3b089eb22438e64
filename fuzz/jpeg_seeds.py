"""Small JPEGs of each kind that can be spliced."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

KERNEL = "src/feedline/image/kernel"


def write_seeds(folder: Path) -> None:
    rng = np.random.default_rng(0)
    kinds = [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)]
    for (mode, subsampling), optimize, restarts in itertools.product(kinds, (0, 1), (0, 1, 3)):
        image = Image.fromarray(rng.integers(0, 256, (*rng.integers(20, 50, 2), 3), np.uint8))
        options = {"subsampling": subsampling, "optimize": optimize}
        options |= {"restart_marker_blocks": restarts, "quality": int(rng.integers(20, 101))}
        image.convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        name = f"{mode}-{subsampling}-{optimize}-{restarts}.jpg"
        (folder / name).write_bytes(file.getvalue() + rng.bytes(8))
