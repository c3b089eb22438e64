"""`take`, `skip`, `repeat` and `concat` on a stream: of one lane's samples, or of steps.

A flow saves itself as a tuple of its own counter and then its inner flow's, so the tuple is small,
immutable and fit for JSON. Its layout is part of the state's format.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.order.lanes import share
from feedline.pipeline.reorder import Reorder, Repeat, Skip, Take

Saved = Sequence[Any]

_SKIPPED_AT_ONCE = 1024
_EMPTY_LAPS_PER_LANE = 24  # So many that a lane is not given up for a run of bad luck.


class Lap(NamedTuple):
    pass_number: int  # Decides all that is random.
    turn: int  # Counts repeats within an epoch, so that lanes can take turns at the files.


class Flow(abc.ABC):
    @abc.abstractmethod
    def draw(self, count: int) -> list[Any]:
        """The next items, and fewer only at the end."""

    @abc.abstractmethod
    def save(self) -> Saved: ...

    def renew(self) -> None:
        """Let the outermost `take` count anew, from where the stream stands."""
        raise NotImplementedError


Open = Callable[[Lap, Saved | None], Flow]


def unpacked(saved: Saved | None, count: int) -> tuple[Sequence[int], Saved | None]:
    """A flow's own counters, which begin at 0, and the rest. A ValueError means a damaged state."""
    if saved is None:
        return (0,) * count, None
    own = saved[:count]
    if len(own) < count or not all(type(number) is int and 0 <= number < 2**63 for number in own):
        raise ValueError("these are no counters")
    return own, saved[count:]


def staged(inner: Open, stages: Sequence[Reorder], lane: int = 0, lanes: int = 1) -> Open:
    """A lane takes and skips its own share, so that no lane depends on another."""
    for stage in stages:
        if isinstance(stage, Take | Skip):
            kind = _Taken if isinstance(stage, Take) else _Skipped
            inner = functools.partial(kind, inner, share(stage.count, lane, lanes))
        elif isinstance(stage, Repeat):
            patience = 1 if lanes == 1 else _EMPTY_LAPS_PER_LANE * lanes
            inner = functools.partial(_Repeated, inner, stage, patience)
    return inner


class _Counted(Flow):
    def __init__(self, inner: Open, limit: int, lap: Lap, saved: Saved | None) -> None:
        self._limit = limit
        (self._count,), rest = unpacked(saved, 1)
        # What is taken or skipped is the same in every lap, so lanes do not change files.
        self._inner = inner(lap._replace(turn=0), rest)

    def save(self) -> Saved:
        return (self._count, *self._inner.save())

    def _draw_counted(self, count: int) -> list[Any]:
        count = min(count, self._limit - self._count)
        items = self._inner.draw(count) if count else []
        self._count += len(items)
        return items


class _Taken(_Counted):
    def draw(self, count: int) -> list[Any]:
        return self._draw_counted(count)

    def renew(self) -> None:
        self._count = 0


class _Skipped(_Counted):
    def draw(self, count: int) -> list[Any]:
        while self._draw_counted(_SKIPPED_AT_ONCE):
            pass
        return self._inner.draw(count)


class _Series(Flow):
    """Flows, one after another."""

    def __init__(self, saved: Saved | None) -> None:
        (self._number,), rest = unpacked(saved, 1)
        self._inner = self._open(rest)

    @abc.abstractmethod
    def _open(self, saved: Saved | None) -> Flow: ...

    @abc.abstractmethod
    def _has_next(self, empty_in_a_row: int) -> bool: ...

    def draw(self, count: int) -> list[Any]:
        items, empty_in_a_row = self._inner.draw(count), 0
        while len(items) < count and self._has_next(empty_in_a_row):
            self._number += 1
            self._inner = self._open(None)
            more = self._inner.draw(count - len(items))
            items, empty_in_a_row = items + more, 0 if more else empty_in_a_row + 1
        return items

    def save(self) -> Saved:
        return (self._number, *self._inner.save())


class _Repeated(_Series):
    def __init__(
        self, inner: Open, stage: Repeat, patience: int, lap: Lap, saved: Saved | None
    ) -> None:
        self._again, self._times = inner, stage.times
        self._patience, self._turn = patience, lap.turn
        self._first_pass = int(stage.first_passes(np.array([lap.pass_number], np.uint64))[0])
        super().__init__(saved)

    def _open(self, saved: Saved | None) -> Flow:
        turn = self._turn * (self._times or 1) + self._number
        return self._again(Lap((self._first_pass + self._number) % 2**64, turn), saved)

    def _has_next(self, empty_in_a_row: int) -> bool:
        if self._times is None:
            self._patience *= empty_in_a_row < self._patience  # Once given up, it stays so.
            return self._patience > 0
        return self._number + 1 < self._times


class Chained(_Series):
    def __init__(self, parts: Sequence[Open], lap: Lap, saved: Saved | None) -> None:
        self._parts, self._lap = parts, lap
        super().__init__(saved)

    def _open(self, saved: Saved | None) -> Flow:
        return self._parts[self._number](self._lap, saved)

    def _has_next(self, empty_in_a_row: int) -> bool:
        return self._number + 1 < len(self._parts)
