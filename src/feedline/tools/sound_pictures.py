"""Draws what `decode_audio` gives: a waveform for samples, and a spectrogram for features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from feedline.audio.ops import LogMel
from feedline.core.buffers import Array
from feedline.dataset.dataset import Dataset
from feedline.stages.decode_audio import DecodeAudio

_WIDTH, _HEIGHT = 256, 96
_LEAST_SAMPLES = 256  # Under another name, a shorter array is more likely labels or an embedding.
_BLANK, _PAPER, _WAVE = (225, 225, 225), (255, 255, 255), (30, 80, 160)
_HEAT = np.array([(0, 0, 20), (80, 20, 120), (190, 55, 110), (250, 140, 60), (252, 250, 190)])


def decoders_of(data: Dataset) -> list[DecodeAudio]:
    stages = (stage for _, inner in data._pipeline.walk() for stage in inner.sample_transforms)
    return [stage for stage in stages if isinstance(stage, DecodeAudio)]


def pictures(
    name: str, values: Sequence[Any], decoders: Sequence[DecodeAudio]
) -> list[Image.Image]:
    """All on one scale of time and of level. None, unless the values have a decoder's shape.

    It goes by shapes, since a later `map` often renames the field.
    """
    if not all(isinstance(v, np.ndarray) and v.dtype.kind == "f" and v.size for v in values):
        return []
    for decoder in decoders:
        features = next((op for op in decoder.ops if isinstance(op, LogMel)), None)
        axes = 1 + (not decoder.mono) + bool(features)
        if any(value.ndim != axes for value in values):
            continue
        clips = [np.nan_to_num(value.astype(float), posinf=0, neginf=0) for value in values]
        if features and features.time_last:
            clips = [np.moveaxis(clip, -1, 0) for clip in clips]
        if features and all(clip.shape[-1] == features.mels for clip in clips):
            return _spectrograms([clip.reshape(len(clip), -1) for clip in clips])
        if not features and (name == str(decoder.field) or max(map(len, clips)) >= _LEAST_SAMPLES):
            return _waveforms([clip.reshape(len(clip), -1) for clip in clips])
    return []


def _waveforms(clips: Sequence[Array]) -> list[Image.Image]:
    """Each column goes from its lowest sample to its highest. Channels lie one above another."""
    peak, drawn = max(np.abs(clip).max() for clip in clips) or 1, []
    for clip, width in zip(clips, _widths(clips), strict=True):
        starts, rows = np.arange(width) * len(clip) // width, max(3, _HEIGHT // clip.shape[1])
        levels = np.linspace(peak, -peak, rows)[:, None]
        lows, highs = np.minimum.reduceat(clip, starts).T, np.maximum.reduceat(clip, starts).T
        slack = peak / (rows - 1)  # Half a row, so that silence is a line.
        is_wave = (levels >= lows[:, None] - slack) & (levels <= highs[:, None] + slack)
        drawn.append(_framed(np.where(is_wave.reshape(-1, width, 1), _WAVE, _PAPER), width))
    return drawn


def _spectrograms(clips: Sequence[Array]) -> list[Image.Image]:
    """Low frequencies are at the bottom."""
    ends = np.percentile(np.concatenate([clip.ravel() for clip in clips]), [1, 100])
    marks = np.linspace(ends[0], ends[1], len(_HEAT))
    return [
        _framed(np.dstack([np.interp(clip.T[::-1], marks, part) for part in _HEAT.T]), width)
        for clip, width in zip(clips, _widths(clips), strict=True)
    ]


def _widths(clips: Sequence[Array]) -> list[int]:
    longest = max(map(len, clips))
    return [max(1, _WIDTH * len(clip) // longest) for clip in clips]


def _framed(pixels: Array, width: int) -> Image.Image:
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), _BLANK)
    picture.paste(
        Image.fromarray(pixels.astype("u1")).resize((width, _HEIGHT), Image.Resampling.BOX)
    )
    return picture
