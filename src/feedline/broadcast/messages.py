"""A list of arrays as the frames of one message, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import FRAME, RECORD, Limit
from feedline.formats import tenbin

Frames = Sequence[bytes]


def part_limit() -> Limit:
    """For each of ZeroMQ's frames, which is an array or a `.ten` file. FRAME is for all of them."""
    return min(RECORD, FRAME, key=lambda limit: limit.value)


def check_sizes(sizes: Sequence[int], subject: str) -> None:
    """`sizes` are those of a message's frames."""
    if sum(sizes) > FRAME.value:
        raise FeedlineError(f"{subject} has {FRAME.refusal(sum(sizes))}")
    if max(sizes) > RECORD.value:
        raise FeedlineError(f"{subject} has a frame of {RECORD.refusal(max(sizes))}")


def encode(arrays: Sequence[Any], infos: Sequence[str] | None, multipart: bool) -> Frames:
    """A copy, so the caller may change its arrays while the message waits in a queue."""
    if not (isinstance(arrays, list | tuple) and arrays):
        raise UsageError(
            f"send needs a list of one or more arrays, and got {arrays!r:.40} "
            f"({type(arrays).__name__}). Write send([images, labels])."
        )
    if infos is not None and not (
        isinstance(infos, list | tuple)
        and len(infos) == len(arrays)
        and all(isinstance(info, str) for info in infos)
    ):
        raise UsageError(f"infos={infos!r} is not allowed. Pass a list with a str for each array.")
    try:
        plain = [np.atleast_1d(array) for array in arrays]  # tensorcom cannot read a 0-d array.
        sizes = [array.nbytes for array in plain]
        check_sizes(sizes if multipart else [sum(sizes)], "This message")  # Before it is copied.
        frames = tenbin.to_frames(plain, infos) if multipart else [tenbin.encode(plain, infos)]
    except (TypeError, ValueError) as error:
        raise UsageError(f"These arrays cannot be sent: {error}. Convert them first.") from None
    check_sizes(list(map(len, frames)), "This message")  # With the headers, as a receiver counts.
    return frames


def decode(frames: Sequence[memoryview]) -> tuple[list[Array], list[str]]:
    """Either framing: one with a frame for each part has at least two. Bad input: ValueError."""
    if len(frames) == 1 and (not frames[0] or frames[0][: len(tenbin.MAGIC)] == tenbin.MAGIC):
        return tenbin.decode(bytes(frames[0]))
    if len(frames) == 1:
        raise ValueError(f"its only frame begins with {bytes(frames[0][:16])!r}")
    return tenbin.from_frames(frames)
