"""Log-mel features: each convention's frames, window and filters, for the kernel to apply."""

import functools
from typing import NamedTuple

import numpy as np

from feedline.audio import _kernel
from feedline.audio.ops import LogMel
from feedline.core.buffers import Array
from feedline.core.errors import SampleError

_KALDI_LOWEST, _LHOTSE_MARGIN = 20, 400  # Hertz.
_WHISPER_RANGE = 8  # Powers of ten below a clip's loudest bin.


class _Bank(NamedTuple):
    """The arguments of `_kernel.log_mel`."""

    hop: int
    window: Array
    turns: Array
    filters: Array
    removes_mean: bool
    preemphasis: float
    floor: float


def log_mel(op: LogMel, samples: Array, rate: int) -> Array:
    """(frames, mels) for one channel."""
    bank = _bank(op, rate)
    if (frames := frame_count(op, len(samples), rate)) < 1:
        raise SampleError(
            f"the clip has {len(samples)} samples, too few for one frame of LogMel. Leave such "
            "clips out with filter."
        )
    width = len(bank.window)
    if op.convention == "whisper":
        samples = np.pad(samples, width // 2, "reflect")
    elif op.convention == "lhotse":
        samples = np.pad(samples, width, "symmetric")[width + bank.hop // 2 - width // 2 :]
    features = np.empty((frames, op.mels), np.float32)
    _kernel.log_mel(np.ascontiguousarray(samples), features, *bank)
    if op.convention == "whisper":
        features *= np.float32(1 / np.log(10))
        features = (np.maximum(features, features.max() - _WHISPER_RANGE) + 4) / 4
    return features


def frame_count(op: LogMel, samples: int, rate: int) -> int:
    hop, width = (bank := _bank(op, rate)).hop, len(bank.window)
    return (
        samples + {"kaldi": hop - width, "lhotse": hop // 2, "whisper": 0}[op.convention]
    ) // hop


@functools.lru_cache(maxsize=16)
def _bank(op: LogMel, rate: int) -> _Bank:
    # Kaldi rounds down, but 0.03 * 16000 must not become 479.
    hop, width = (int(seconds * rate + 1e-6) for seconds in (op.hop, op.window))
    if op.convention == "whisper":
        size = width + width % 2
        window, filters = np.hanning(size + 1)[:-1], _slaney_filters(op.mels, size, rate)
        shaping = (False, 0.0, 1e-10)
    else:
        size, is_kaldi = 1 << (width - 1).bit_length(), op.convention == "kaldi"
        window = np.hanning(width) ** 0.85 * (32768 if is_kaldi else 1)  # Kaldi reads int16.
        filters = _kaldi_filters(op.mels, size, rate, 0 if is_kaldi else _LHOTSE_MARGIN)
        shaping = (True, 0.97, float(np.finfo(np.float32).eps))
    # Rounded, so that a cosine of 0 is the same whatever a machine's library makes of it.
    turns = np.exp(-2j * np.pi * np.arange(size) / size).round(12).astype(np.complex64)
    return _Bank(hop, window.astype(np.float32), turns, filters.astype(np.float32), *shaping)


def _kaldi_filters(mels: int, size: int, rate: int, margin: int) -> Array:
    """Triangles on the mel scale, of height 1."""
    low, high = np.log1p(np.array([_KALDI_LOWEST, rate / 2 - margin]) / 700)
    bins = np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700)
    return _triangles(np.linspace(low, high, mels + 2), bins)


def _slaney_filters(mels: int, size: int, rate: int) -> Array:
    """Triangles in hertz, of area 1. Their scale is linear up to 1 kHz, which is 15 mels."""
    step = np.log(6.4) / 27
    marks = np.linspace(0, 15 + np.log(rate / 2000) / step, mels + 2)
    edges = np.where(marks < 15, marks * 200 / 3, 1000 * np.exp((marks - 15) * step))
    heights = 2 / (edges[2:] - edges[:-2])
    filters: Array = _triangles(edges, np.fft.rfftfreq(size, 1 / rate)) * heights[:, None]
    return filters


def _triangles(edges: Array, bins: Array) -> Array:
    left, centre, right = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    weights: Array = np.maximum(0, np.minimum(rising, falling)).round(12)
    return weights
