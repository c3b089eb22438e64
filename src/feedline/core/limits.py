"""The most that input may ask of Feedline, so that a damaged or hostile file is refused early.

A limit can decide whether a sample is bad, and so what a batch holds. Workers therefore take the
trainer's limits, not those of their own machines.
"""

import os
from typing import NamedTuple

from feedline.core import settings


class Limit(NamedTuple):
    setting: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        if self.setting not in os.environ:
            return self.default
        read = settings.size if self.unit == "bytes" else settings.count
        return read(self.setting, str(self.default))

    def refusal(self, amount: int | None = None) -> str:
        """The end of a message such as "The line has ...". `amount` is None if counting stopped."""
        past = "more" if amount is None else f"{amount:,} {self.unit}, which is more"
        return (
            f"{past} than the limit of {self.value:,} {self.unit}. "
            f"If that is right, raise {self.setting}."
        )


RECORD = Limit("FEEDLINE_MAX_RECORD_SIZE", 2_000_000_000, "bytes")
UNPACKED = Limit("FEEDLINE_MAX_UNPACKED_SIZE", 200_000_000_000, "bytes")
FRAME = Limit("FEEDLINE_MAX_FRAME_SIZE", 64_000_000_000, "bytes")
PIXELS = Limit("FEEDLINE_MAX_PIXELS", 250_000_000, "pixels")
VIDEO_PIXELS = Limit("FEEDLINE_MAX_VIDEO_PIXELS", 40_000_000, "pixels")
VIDEO_FRAMES = Limit("FEEDLINE_MAX_VIDEO_FRAMES", 2_000_000, "frames")
SOUND = Limit("FEEDLINE_MAX_SOUND_SAMPLES", 500_000_000, "samples")
NESTING = Limit("FEEDLINE_MAX_NESTING", 100, "levels")
NAMES = Limit("FEEDLINE_MAX_NAMES", 5_000_000, "names")
SHARD = Limit("FEEDLINE_MAX_SHARD_SAMPLES", 1_000_000, "samples")  # Only the trainer applies it.

_ALL = (RECORD, UNPACKED, FRAME, PIXELS, VIDEO_PIXELS, VIDEO_FRAMES, SOUND, NESTING, NAMES)


def current() -> dict[str, int]:
    return {limit.setting: limit.value for limit in _ALL}


def adopt(values: dict[str, int]) -> None:
    """Make another process's `current()` this one's."""
    for limit in _ALL:
        if values[limit.setting] == limit.default:
            os.environ.pop(limit.setting, None)
        else:
            os.environ[limit.setting] = str(values[limit.setting])
