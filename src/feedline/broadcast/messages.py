"""A list of arrays as the frames of one message, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import UsageError
from feedline.formats import tenbin

Frames = Sequence[bytes]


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
        return tenbin.to_frames(plain, infos) if multipart else [tenbin.encode(plain, infos)]
    except (TypeError, ValueError) as error:
        raise UsageError(f"These arrays cannot be sent: {error}. Convert them first.") from None


def decode(frames: Sequence[memoryview]) -> tuple[list[Array], list[str]]:
    """Either framing: one with a frame for each part has at least two. Bad input: ValueError."""
    if len(frames) == 1 and (not frames[0] or frames[0][: len(tenbin.MAGIC)] == tenbin.MAGIC):
        return tenbin.decode(bytes(frames[0]))
    if len(frames) == 1:
        raise ValueError(f"its only frame begins with {bytes(frames[0][:16])!r}")
    return tenbin.from_frames(frames)
