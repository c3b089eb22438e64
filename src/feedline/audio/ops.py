"""The audio ops. Those that cut or stretch only move a window, so that no more than it is read."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import UsageError, one_of, whole_number

Draw: TypeAlias = Callable[[], float]  # Uniform in [0, 1).
Convention = Literal["kaldi", "lhotse", "whisper"]

SPEECH_RATE = 16_000


class Window(NamedTuple):
    """Some samples of a recording, as it would be if all of it were resampled."""

    rate: int
    first: int
    heard: int
    size: int  # The rest, after those that are heard, is silence.
    speed: Fraction = Fraction(1)


@dataclass(frozen=True)
class RandomCrop:
    """Keeps a stretch from a random place in the clip. Only that stretch is read.

    Args:
        seconds: The length of the stretch.
        pad: If true, a shorter clip gets silence at its end.
    """

    seconds: float
    pad: bool = True

    def __post_init__(self) -> None:
        vars(self).update(seconds=_number("seconds", self.seconds, 0.001, 86_400))
        one_of("pad", self.pad, (True, False))

    def apply(self, window: Window, draw: Draw) -> Window:
        size = round(self.seconds * window.rate)
        skipped = _up_to(max(0, window.size - size), draw)
        return window._replace(
            first=window.first + skipped,
            heard=max(0, min(window.heard - skipped, size)),
            size=size if self.pad else min(size, window.size),
        )


@dataclass(frozen=True)
class RandomSpeed:
    """Plays the clip faster or slower, which changes its pitch too, as in Kaldi.

    Args:
        factors: The speeds, of which one is chosen at random for each clip.
    """

    factors: Sequence[float] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        if not (given := tuple(self.factors) if isinstance(self.factors, Iterable) else ()):
            raise UsageError(
                f"factors={self.factors!r} is not allowed. Pass a list such as [0.9, 1.0, 1.1]."
            )
        vars(self).update(factors=tuple(_number("a factor", each, 0.1, 10) for each in given))

    def apply(self, window: Window, draw: Draw) -> Window:
        factor = Fraction(self.factors[_up_to(len(self.factors) - 1, draw)])
        first, heard, size = (round(n / factor) for n in (window.first, window.heard, window.size))
        return Window(window.rate, first, heard, size, window.speed * factor)


@dataclass(frozen=True)
class LogMel:
    """Turns the clip into log-mel features of shape (frames, mels).

    With `mono=False` the shape is (frames, channels, mels). Whisper's models take
    `LogMel("whisper", pad_to=30, time_last=True)`.

    Args:
        convention: Whose features to match, `"kaldi"`, `"lhotse"` or `"whisper"`.
        mels: The number of mel bands.
        window: The length of a frame, in seconds.
        hop: The time from one frame to the next, in seconds.
        pad_to: If given, silence is first added up to this many seconds. A longer clip is then a
            bad sample.
        time_last: If true, the frames are on the last axis.
    """

    convention: Convention = "kaldi"
    mels: int = 80
    _: KW_ONLY
    window: float = 0.025
    hop: float = 0.01
    pad_to: float | None = None
    time_last: bool = False

    def __post_init__(self) -> None:
        one_of("convention", self.convention, get_args(Convention))
        one_of("time_last", self.time_last, (True, False))
        vars(self).update(
            mels=whole_number("mels", self.mels, 1, 1024),
            window=_number("window", self.window, 0.002, 1),
            hop=_number("hop", self.hop, 0.001, 1),
            pad_to=None if self.pad_to is None else _number("pad_to", self.pad_to, 0.001, 86_400),
        )


@dataclass(frozen=True, kw_only=True)
class SpecAugment:
    """Hides random bands and stretches of log-mel features, by setting them to the clip's mean.

    It comes after `LogMel`. The width of each mask is drawn evenly from 0 to the greatest width.

    Args:
        freq_masks: The number of masks over the mel bands.
        freq_width: The greatest width of such a mask, in bands.
        time_masks: The number of masks over time.
        time_width: The greatest width of such a mask, in frames. A number below 1 is a share of the
            clip's frames.
    """

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 10
    time_width: float = 0.05

    def __post_init__(self) -> None:
        for name in ("freq_masks", "freq_width", "time_masks"):
            vars(self)[name] = whole_number(name, getattr(self, name), 0, 1024)
        width = self.time_width
        if isinstance(width, Real) and not isinstance(width, Integral) and 0 <= width < 1:
            vars(self).update(time_width=float(width))
        else:
            vars(self).update(time_width=whole_number("time_width", width, 0))

    def apply(self, features: Array, draw: Draw) -> None:
        """In place, on (frames, ..., mels)."""
        mean, width = features.mean(dtype=np.float64), self.time_width
        frames = int(width * len(features) if width < 1 else width)
        for _ in range(self.freq_masks):
            features[..., _stretch(features.shape[-1], self.freq_width, draw)] = mean
        for _ in range(self.time_masks):
            features[_stretch(len(features), frames, draw)] = mean


Op: TypeAlias = RandomCrop | RandomSpeed | LogMel | SpecAugment


def checked_rate(ops: Sequence[Any], rate: int | None) -> int | None:
    """The rate to decode at, if these ops can follow each other."""
    rate = None if rate is None else whole_number("rate", rate, 1000, 768_000)
    features = None
    for op in ops:
        if not isinstance(op, Op):
            raise UsageError(
                f"{op!r} is not an audio op. Pass ops such as fl.audio.LogMel(), one by one, and "
                "the rate as rate=16000. Call other functions in a map."
            )
        if isinstance(op, SpecAugment) != bool(features):
            raise UsageError(
                f"{type(op).__name__} cannot stand there. Put RandomCrop and RandomSpeed first, "
                "then one LogMel, and then SpecAugment."
            )
        features = op if isinstance(op, LogMel) else features
    if features and features.convention == "whisper" and rate not in (None, SPEECH_RATE):
        raise UsageError(f"Whisper's features are not defined at rate={rate}. Pass rate=16000.")
    return rate or (SPEECH_RATE if features else None)


def _up_to(last: int, draw: Draw) -> int:
    return int(draw() * (last + 1))


def _stretch(length: int, widest: int, draw: Draw) -> slice:
    width = _up_to(min(widest, length), draw)
    return slice(start := _up_to(length - width, draw), start + width)


def _number(name: str, value: Any, least: float, most: float) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not least <= number <= most:
        raise UsageError(f"{name}={value!r} is not allowed. Pass a number from {least} to {most}.")
    return number
