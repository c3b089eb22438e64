"""Inputs to start flac.c from."""

import io
import itertools
from pathlib import Path

import av
import numpy as np

KERNEL = "src/feedline/audio/kernel"


def write_seeds(folder: Path) -> None:
    draw = np.random.default_rng(0)
    modes = ["left_side", "right_side", "mid_side", "indep"]
    for number, (mode, order, noise) in enumerate(
        itertools.product(modes, (1, 9, 32), (0, 9, 9e3))
    ):
        tone = np.sin(np.arange(1400) / (3 + number)) * 9000 * (number % 5 > 0)
        samples = (tone + draw.uniform(-noise, noise, tone.shape)).astype(np.int16)
        options = {"ch_mode": mode, "frame_size": "256", "max_prediction_order": str(order)}
        with av.open(io.BytesIO(), "w", "flac") as out:
            stream = out.add_stream("flac", 8000, {**options, "min_prediction_order": str(order)})
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "stereo")
            frame.rate = 8000
            frames = b"".join(map(bytes, stream.encode(frame) + stream.encode()))
        (folder / f"{number}.frames").write_bytes(bytes([1, 15]) + frames)
