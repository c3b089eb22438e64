"""Which of a video's frames make a clip. Arithmetic only, so the trainer loads no decoder."""

import math
import random
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from feedline.core import limits
from feedline.core.buffers import Array
from feedline.core.errors import UsageError, one_of, whole_number

Place: TypeAlias = Literal["random", "center", "uniform"]

_SLACK = 0.001001  # Seconds. Matroska rounds each frame's time to a millisecond.


@dataclass(frozen=True)
class Clip:
    frames: int
    stride: int
    fps: float | None
    place: Place

    def choose(self, times: Array, key: int) -> Array:
        """The frames' numbers, in order, in a video whose frames are shown at these times.

        A video that is too short is taken from its start, and its last frame fills the rest.
        """
        last, steps = len(times) - 1, np.arange(self.frames)
        if self.place == "uniform":
            gaps = self.frames - 1
            return (2 * last * steps + gaps) // (2 * gaps) if gaps else steps + last // 2
        draw = random.Random(f"clip {key}").random()  # Apart from the ops' draws.
        if self.fps is None:
            spare = max(0, last - (self.frames - 1) * self.stride)
            start = spare // 2 if self.place == "center" else int(draw * (spare + 1))
            return np.minimum(start + steps * self.stride, last)
        latest = max(times[0], times[-1] - (self.frames - 1) / self.fps)
        if self.place == "center":
            start = int(_on_screen(times, (times[0] + latest) / 2))
        else:
            start = int(draw * (_on_screen(times, latest) + 1))
        return _on_screen(times, times[start] + steps / self.fps)


def checked_clip(frames: Any, stride: Any, fps: Any, place: Any) -> Clip:
    """From the arguments of `decode_video`."""
    most = limits.VIDEO_FRAMES.value
    frames, stride = (
        whole_number("frames", frames, 1, most),
        whole_number("stride", stride, 1, most),
    )
    one_of("clip", place, get_args(Place))
    if fps is not None:
        if isinstance(fps, bool) or not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
            raise UsageError(f"fps={fps!r} is not allowed. Pass frames for each second, above 0.")
        if stride != 1:
            raise UsageError(f"stride={stride} and fps={fps} both space the frames. Pass only one.")
    if place == "uniform" and (fps is not None or stride != 1):
        given = f"stride={stride}" if fps is None else f"fps={fps}"
        raise UsageError(
            f"{given} has no effect, since clip='uniform' spreads the frames over the whole video. "
            "Leave it out, or pass clip='center'."
        )
    return Clip(frames, stride, None if fps is None else float(fps), place)


def _on_screen(times: Array, moments: Any) -> Array:
    return np.asarray(np.searchsorted(times, moments + _SLACK, "right") - 1)
