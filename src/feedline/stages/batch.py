"""`batch`. Its samples are put together in `execution/batching.py`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.core.padding import Alignment, Axes
from feedline.stages.map import Map

_PLAIN = Alignment()


@dataclass(frozen=True)
class Batch:
    """The options of `batch`."""

    size: int | None = 1
    global_size: int | None = None
    remainder: str | None = None
    collate: Map | None = None
    multiple_of: int = 1
    pad: Mapping[str, Any] | None = None
    length_axis: Axes = None
    alignment: Alignment = _PLAIN
    filler: Mapping[str, Any] | None = None  # If its samples are rows of `pack`, that one's `pad`.

    def check(self, samples: list[Any]) -> None:
        """Before `collate`, which takes the place of the stacking and its checks."""
