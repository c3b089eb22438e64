"""Frameworks tell an iterable nothing of who runs it, so that is read from the stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames_of(*packages: str) -> Iterator[FrameType]:
    """The calls into these packages that led here, the latest first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            yield frame
        frame = frame.f_back


def lightning_trainer() -> Any:
    """The one that is calling, or None."""
    for frame in frames_of("lightning", "pytorch_lightning"):
        if frame.f_code.co_qualname == "Trainer._run":
            return frame.f_locals["self"]
    return None


def lightning_strategy() -> Any:
    return getattr(lightning_trainer(), "strategy", None)
