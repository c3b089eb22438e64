from feedline.core.buffers import Array

Stream = tuple[int, int, int]  # A FLAC file's channels, bits, and most samples in a frame.

MAX_BITS: int

def find_frame(stream: Stream, data: bytes) -> tuple[int, int] | None:
    """The offset and the first sample of the first whole, undamaged frame in the data."""

def decode_frames(
    stream: Stream, data: bytes, sample: int, out: Array, first: int
) -> tuple[int, int]:
    """Fill float32 `out`, (samples, channels) from `first` on, from frames that begin at `sample`.

    It stops at a frame that is damaged or cut short, and returns the next offset and sample.
    """

def log_mel(
    samples: Array,
    out: Array,
    hop: int,
    window: Array,
    turns: Array,
    filters: Array,
    removes_mean: bool,
    preemphasis: float,
    floor: float,
) -> None:
    """Fill `out`, (frames, mels). All arrays are contiguous float32, as `kernel/mel.h` has them."""
