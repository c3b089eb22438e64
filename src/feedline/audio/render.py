"""From a clip's files to its samples or features: segment, crop, mix, resample, and the rest."""

import contextlib
import math
import random
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import soxr

from feedline.audio.frame_indexes import FrameIndexes
from feedline.audio.manifests import Clip
from feedline.audio.mel import frame_count, log_mel
from feedline.audio.opening import open_recording
from feedline.audio.ops import Draw, LogMel, Op, RandomCrop, RandomSpeed, SpecAugment, Window
from feedline.audio.recording import TOLERANCE, Recording, damaged, refuse_long
from feedline.core.buffers import Array
from feedline.core.errors import SampleError

_REACH = 256  # Of the resampler's filter, in samples at the lower of its two rates.
_MOST_RATIO = 256


class Sound(NamedTuple):
    values: Array
    rate: int


def render(
    clip: Clip, ops: Sequence[Op], rate: int | None, mono: bool, key: int, indexes: FrameIndexes
) -> Sound:
    draw = random.Random(key).random  # The one method whose stream Python promises to keep.
    is_whole = clip.offset is None and not any(isinstance(op, RandomCrop) for op in ops)
    with contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(open_recording(file, indexes, is_whole=is_whole))
            for file in clip.files
        ]
        recording = opened[0] if len(opened) == 1 and not clip.columns else _Joined(opened, clip)
        window = _segment(clip, recording, rate or clip.rate or recording.rate)
        for op in ops:
            window = op.apply(window, draw) if isinstance(op, RandomCrop | RandomSpeed) else window
        samples = _samples(recording, window, mono)
    features = next((op for op in ops if isinstance(op, LogMel)), None)
    if features is None:
        return Sound(samples, window.rate)
    masks = [op for op in ops if isinstance(op, SpecAugment)]
    return Sound(_features(samples, window.rate, features, masks, draw), window.rate)


class _Joined:
    """Chosen channels of one file or of several."""

    def __init__(self, parts: list[Recording], clip: Clip) -> None:
        self._parts, self.rate = parts, parts[0].rate
        self.length, held = min(part.length for part in parts), sum(p.channels for p in parts)
        if any(p.rate != self.rate or p.length > self.length + TOLERANCE * p.rate for p in parts):
            raise SampleError("its files differ in their rates or lengths. Fix the manifest.")
        self._columns = list(clip.columns or range(held))
        if max(self._columns) >= held:
            raise SampleError(
                f"the manifest lists more channels than the {held} that are there. Fix it."
            )
        self.channels, self._held = len(self._columns), held

    def read(self, start: int, stop: int) -> Array:
        refuse_long((stop - start) * self._held)
        parts = [part.read(start, stop) for part in self._parts]
        samples = parts[0] if len(parts) == 1 else np.hstack(parts)
        return samples if self._columns == [*range(self._held)] else samples[:, self._columns]


def _segment(clip: Clip, recording: Recording, rate: int) -> Window:
    """The part that the manifest names, unless the file contradicts it."""
    if recording.length < 1:
        raise SampleError("the file holds no samples. Leave it out with filter.")
    seconds, offset, duration = recording.length / recording.rate, clip.offset, clip.duration
    size = (2 * recording.length * rate + recording.rate) // (2 * recording.rate)
    if offset is None and duration is not None and abs(seconds - duration) > TOLERANCE:
        part = (
            " For a part of the file, name the field that holds its start in decode_audio's "
            "offset=, and add an offset of 0 to lines that lack one."
        )
        raise SampleError(
            f"its duration is given as {duration:g} s, but the file lasts {seconds:.3f} s. Fix "
            f"the manifest, whose times must be in seconds.{part * (duration < seconds)}"
        )
    if offset is None:
        return Window(rate, 0, size, size)
    if offset >= seconds or offset + (duration or 0) > seconds + TOLERANCE:
        end = "on" if duration is None else f"to {offset + duration:g} s"
        raise SampleError(
            f"its segment goes from {offset:g} s {end}, but the file lasts {seconds:.3f} s. Fix "
            "the manifest, whose times must be in seconds."
        )
    size -= (first := round(offset * rate))
    if (size := size if duration is None else min(size, round(duration * rate))) < 1:
        raise SampleError("its segment holds no samples. Leave it out with filter.")
    return Window(rate, first, size, size)


def _samples(recording: Recording, window: Window, mono: bool) -> Array:
    """The window's part of what resampling all of the recording would give."""
    step = Fraction(recording.rate, window.rate) * window.speed  # Of the file, for each sample.
    if not 1 / _MOST_RATIO <= step <= _MOST_RATIO:
        raise SampleError(
            f"its rate of {recording.rate} Hz is over {_MOST_RATIO} times from the {window.rate} "
            "Hz that are wanted. Leave it out with filter."
        )
    reach = 0 if step == 1 else max(_REACH, math.ceil(_REACH / step))
    first = max(0, window.first - reach)
    if window.speed == 1:  # Begin where the samples of both rates fall together.
        first -= first % step.denominator
    start = min(round(first * step), recording.length - 1)
    stop = min(math.ceil((window.first + window.heard + reach) * step), recording.length)
    refuse_long(max(stop - start, window.size) * recording.channels)
    samples = recording.read(start, max(stop, start + 1))
    if not np.isfinite([samples.min(), samples.max()]).all():
        raise damaged("it holds samples that are infinite or not numbers")
    samples = _mixed(samples) if mono else samples
    if step != 1:
        samples = soxr.resample(samples, float(window.rate * step), window.rate, "HQ")
    return _padded(samples[window.first - first :][: window.heard], window.size)


def _mixed(samples: Array) -> Array:
    first, *others = samples.T  # NumPy's mean over so short an axis is ten times slower.
    mixed: Array = sum(others, first) / np.float32(len(others) + 1) if others else first
    return mixed


def _padded(samples: Array, size: int) -> Array:
    """A copy, which keeps no larger array in memory."""
    padded = np.zeros((size, *samples.shape[1:]), np.float32)
    padded[: len(samples)] = samples
    return padded


def _features(
    samples: Array, rate: int, op: LogMel, masks: Sequence[SpecAugment], draw: Draw
) -> Array:
    heard = max(1, frame_count(op, len(samples), rate))
    if op.pad_to is not None:
        if len(samples) > (size := round(op.pad_to * rate)):
            raise SampleError(
                f"it lasts {len(samples) / rate:.3f} s, more than LogMel's pad_to={op.pad_to:g}. "
                "Leave longer clips out with filter, or put a RandomCrop first."
            )
        refuse_long(size * math.prod(samples.shape[1:]))
        samples = _padded(samples, size)
    if samples.ndim == 1:
        features = log_mel(op, samples, rate)
    else:
        features = np.stack([log_mel(op, channel, rate) for channel in samples.T], axis=1)
    for mask in masks:
        mask.apply(features[:heard], draw)
    return np.ascontiguousarray(np.moveaxis(features, 0, -1)) if op.time_last else features
