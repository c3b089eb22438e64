"""What every reader of sound gives, and what they all say of a bad file."""

from dataclasses import dataclass
from typing import Protocol

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.limits import SOUND

# Seconds by which a stated length may be off. Manifests round theirs, and tools differ by up to
# three frames in what they count of an MP3.
TOLERANCE = 0.2
# Seconds that a lossy decoder runs before a segment, until it has forgotten where it began.
PREROLL = 1


class Recording(Protocol):
    rate: int
    channels: int
    length: int  # Samples in each channel: exactly those of a whole decode.

    def read(self, start: int, stop: int) -> Array:
        """float32 (stop - start, channels). The range lies within the length."""


@dataclass
class Decoded:
    """A recording that is in memory."""

    rate: int
    samples: Array

    def __post_init__(self) -> None:
        self.length, self.channels = self.samples.shape

    def read(self, start: int, stop: int) -> Array:
        return self.samples[start:stop]


def damaged(cause: str) -> SampleError:
    return SampleError(f"the file is damaged: {cause}. Replace it, or leave it out.")


def refuse_long(samples: int, *, is_all: bool = True) -> None:
    """`samples` counts every channel."""
    if samples > SOUND.value:
        raise SampleError(
            f"the clip has {SOUND.refusal(samples if is_all else None)} Or decode a part of it, "
            "with offset= and duration=, or with RandomCrop."
        )
