"""Measures a stream's block as it is made, so that one that is too large is refused in time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from feedline.core import settings
from feedline.core.errors import FeedlineError
from feedline.core.machine import rank_memory
from feedline.core.settings import size_text
from feedline.formats.slices import Records, end_to_end
from feedline.pipeline.request import Part
from feedline.pipeline.source import Streaming
from feedline.storage.files import shown

SETTING = "FEEDLINE_STREAM_MEMORY"
# How many blocks share the bound with the one that is being made. Its request says so.
AT_ONCE = ContextVar("at_once", default=1)

_GROWTH = 16  # A piece has at most so many times the records that have been measured.
_SAMPLED = 2  # Items that stand for a list, unless it seems large.
_LARGE_BYTES, _COUNTED = 16 << 20, 1 << 13
_OBJECT_BYTES = 32

_rank_memory = functools.cache(rank_memory)


def stream_memory() -> int:
    """The most bytes that a rank's blocks may have together."""
    return settings.size(SETTING, str(_rank_memory() // 2))


def size_of(value: Any) -> int:
    """About how many bytes a record, a sample or a block holds."""
    if isinstance(value, str | bytes):
        return _OBJECT_BYTES + len(value)
    if isinstance(value, dict | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, list) and value:
        size = _estimated(value, _SAMPLED)
        return (
            size if size < _LARGE_BYTES or len(value) <= _SAMPLED else _estimated(value, _COUNTED)
        )
    stated = getattr(value, "nbytes", None)  # Of an array, a tensor or `Slices`.
    return stated if type(stated) is int else _OBJECT_BYTES


def _estimated(items: list[Any], count: int) -> int:
    some = items[:: max(1, len(items) // count)]
    return sum(map(size_of, some)) * len(items) // len(some)


class Meter:
    """Makes a source's blocks in pieces that should fit, going by the records so far."""

    def __init__(self, streaming: Streaming) -> None:
        self._streaming, self._bound = streaming, stream_memory()
        self._records = self._bytes = 0

    def pieces(self, count: int, make: Callable[[int, int], Any], part: Part) -> Iterator[Any]:
        """What `make(start, stop)` gives for each piece of `count` records."""
        start, size, limit = 0, 0, self._bound // AT_ONCE.get()
        while start < count:
            fitting = (limit - size) * self._records // max(1, self._bytes)
            stop = min(count, start + max(1, min(fitting, _GROWTH * self._records)))
            added = size_of(piece := make(start, stop))
            self._records, self._bytes = self._records + stop - start, self._bytes + added
            if (size := size + added) > limit:
                raise self._refusal(part, stop, size)
            yield piece
            start = stop

    def block(self, take: Callable[[int], Records], count: int, part: Part) -> Records:
        """The next records, of which `take` gives as many as it is asked for until the end."""
        pieces = self.pieces(count, lambda start, stop: take(stop - start), part)
        return end_to_end(itertools.takewhile(len, pieces))

    def _refusal(self, part: Part, count: int, size: int) -> FeedlineError:
        return FeedlineError(
            f"{count} records of {shown(part.path)} take {size_text(size)}, so blocks of "
            f"{self._streaming.block_size}, made {AT_ONCE.get()} at a time, would not fit in the "
            f"{size_text(self._bound)} that a stream may hold. Lower block_size or open_files "
            f"in stream=fl.Streaming(...), which changes the order; or raise {SETTING}, where the "
            "workers run too."
        )
