"""`take`, `skip`, `repeat` and `concat` on a stream: of one lane's samples, or of steps.

A flow saves itself as a tuple of its own counter and then its inner flow's, so the tuple is small,
immutable and fit for JSON. Its layout is part of the state's format.
"""

import abc
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.order.lanes import share
from feedline.pipeline.reorder import Cut, Reorder, Repeat, Skip, Take

Saved = Sequence[Any]

# Marks before a flow's counters, which version 1 of the state lacks.
_ONWARD, _KEPT = "onward", "kept"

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

    @abc.abstractmethod
    def renew(self, lap: Lap) -> None:
        """Begin another pass. Only what lies within an `Onward` keeps its place."""


Open = Callable[[Lap, Saved | None], Flow]


def unpacked(saved: Saved | None, count: int, bits: int = 63) -> tuple[Sequence[int], Saved | None]:
    """A flow's own counters, which begin at 0, and the rest. A ValueError means a damaged state."""
    if saved is None:
        return (0,) * count, None
    own = saved[:count]
    if len(own) < count or not all(type(number) is int and 0 <= number < 2**bits for number in own):
        raise ValueError("these are no counters")
    return own, saved[count:]


def staged(inner: Open, stages: Sequence[Reorder], lane: int = 0, lanes: int = 1) -> Open:
    """A lane takes and skips its own share, so that no lane depends on another."""
    for stage in stages:
        if isinstance(stage, Cut):
            inner = functools.partial(Onward, inner, 0)
        if isinstance(stage, Take | Skip):
            kind = _Taken if isinstance(stage, Take) else _Skipped
            inner = functools.partial(kind, inner, share(stage.count, lane, lanes))
        elif isinstance(stage, Repeat):
            patience = 1 if lanes == 1 else _EMPTY_LAPS_PER_LANE * lanes
            inner = functools.partial(_Repeated, inner, stage, patience)
    return inner


class Onward(Flow):
    """Keeps its place from one pass of what holds it to the next, and counts passes of its own.

    It ends only when it has been gone through from its start since the last `renew`. Each of its
    passes is `turns` on from the last.
    """

    def __init__(self, inner: Open, turns: int, lap: Lap, saved: Saved | None) -> None:
        self._turns, self._is_from_start = turns, 1
        if saved is not None and saved[0] == _ONWARD:
            (*numbers, self._is_from_start), saved = unpacked(saved[1:], 3, bits=64)
            lap = Lap(*numbers)
        self._lap, self._inner = lap, inner(lap, saved)

    def draw(self, count: int) -> list[Any]:
        items = self._inner.draw(count)
        if len(items) < count and not self._is_from_start:
            self._lap = Lap((self._lap.pass_number + 1) % 2**64, self._lap.turn + self._turns)
            self._is_from_start = 1
            self._inner.renew(self._lap)
            items += self._inner.draw(count - len(items))
        return items

    def save(self) -> Saved:
        return (_ONWARD, *self._lap, self._is_from_start, *self._inner.save())

    def renew(self, lap: Lap) -> None:
        self._is_from_start = 0


class _Counted(Flow):
    def __init__(self, inner: Open, limit: int, lap: Lap, saved: Saved | None) -> None:
        self._limit = limit
        (self._count,), rest = unpacked(saved, 1)
        # What is taken or skipped is the same in every lap, so lanes do not change files.
        self._inner = inner(lap._replace(turn=0), rest)

    def save(self) -> Saved:
        return (self._count, *self._inner.save())

    def renew(self, lap: Lap) -> None:
        self._count = 0
        self._inner.renew(lap._replace(turn=0))

    def _draw_counted(self, count: int) -> list[Any]:
        count = min(count, self._limit - self._count)
        items = self._inner.draw(count) if count else []
        self._count += len(items)
        return items


class _Taken(_Counted):
    def draw(self, count: int) -> list[Any]:
        return self._draw_counted(count)


class _Skipped(_Counted):
    def draw(self, count: int) -> list[Any]:
        while self._draw_counted(_SKIPPED_AT_ONCE):
            pass
        return self._inner.draw(count)


class _Series(Flow):
    """Flows, one after another."""

    _number: int
    _inner: Flow

    @abc.abstractmethod
    def _begin(self, number: int) -> None: ...

    @abc.abstractmethod
    def _has_next(self, empty_in_a_row: int) -> bool: ...

    def draw(self, count: int) -> list[Any]:
        items, empty_in_a_row = self._inner.draw(count), 0
        while len(items) < count and self._has_next(empty_in_a_row):
            self._begin(self._number + 1)
            more = self._inner.draw(count - len(items))
            items, empty_in_a_row = items + more, 0 if more else empty_in_a_row + 1
        return items

    def save(self) -> Saved:
        return (self._number, *self._inner.save())


class _Repeated(_Series):
    def __init__(
        self, inner: Open, stage: Repeat, patience: int, lap: Lap, saved: Saved | None
    ) -> None:
        self._stage, self._patience, self._lap = stage, patience, lap
        self._has_given_up = False
        (self._number,), rest = unpacked(saved, 1)
        self._inner = inner(self._inner_lap(), rest)

    def renew(self, lap: Lap) -> None:
        self._lap, self._has_given_up = lap, False
        self._begin(0)

    def _begin(self, number: int) -> None:
        self._number = number
        self._inner.renew(self._inner_lap())

    def _inner_lap(self) -> Lap:
        first = int(self._stage.first_passes(np.array([self._lap.pass_number], np.uint64))[0])
        turn = self._lap.turn * (self._stage.times or 1) + self._number
        return Lap((first + self._number) % 2**64, turn)

    def _has_next(self, empty_in_a_row: int) -> bool:
        if self._stage.times is None:
            self._has_given_up |= empty_in_a_row >= self._patience
            return not self._has_given_up
        return self._number + 1 < self._stage.times


class Chained(_Series):
    """The parts that are `lasting` have places to keep while the others are read."""

    def __init__(
        self, parts: Sequence[Open], lasting: Collection[int], lap: Lap, saved: Saved | None
    ) -> None:
        self._parts, self._lasting, self._lap = parts, lasting, lap
        self._kept: dict[int, Flow] = {}
        if saved is not None and saved[0] == _KEPT:
            self._kept, saved = {n: parts[n](lap, place) for n, place in saved[1]}, saved[2:]
        (self._number,), rest = unpacked(saved, 1)
        self._inner = parts[self._number](lap, rest)

    def save(self) -> Saved:
        kept = tuple((number, part.save()) for number, part in self._kept.items())
        return (_KEPT, kept, *super().save()) if kept else super().save()

    def renew(self, lap: Lap) -> None:
        self._lap = lap
        self._begin(0)

    def _begin(self, number: int) -> None:
        if self._number in self._lasting:
            self._kept[self._number] = self._inner
        self._number = number
        if number in self._kept:
            self._inner = self._kept.pop(number)
            self._inner.renew(self._lap)
        else:
            self._inner = self._parts[number](self._lap, None)

    def _has_next(self, empty_in_a_row: int) -> bool:
        return self._number + 1 < len(self._parts)
