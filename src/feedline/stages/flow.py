"""A stream as a cursor that moves.

A flow saves itself as a tuple of its own counter and then its inner flow's, so the tuple is small,
immutable and fit for JSON. Its layout is part of the state's format.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from feedline.core.rows import Items

Saved = Sequence[Any]
_ONWARD = "onward"  # A mark before the counters, which version 1 of the state lacks.


class PassId(NamedTuple):
    """Which pass over a stream this is."""

    pass_number: int  # Decides all that is random.
    turn: int  # Counts repeats within an epoch, so that lanes can take turns at the files.


class Flow(abc.ABC):
    """A cursor that moves through a stream's samples or steps, and can be saved."""

    @abc.abstractmethod
    def draw(self, count: int) -> Items:
        """The next items, and fewer only at the end."""

    @abc.abstractmethod
    def save(self) -> Saved: ...

    @abc.abstractmethod
    def renew(self, pass_id: PassId) -> None:
        """Begin another pass. Only what lies within an `Onward` keeps its place."""

    def passes(self) -> float:
        """How often it has gone through its data, as far as it can tell."""
        return 0.0

    def name_of_last(self) -> str:
        """Of the sample that it has just given, if it knows where that lies."""
        return ""


Open = Callable[[PassId, Saved | None], Flow]


def unpacked(saved: Saved | None, count: int, bits: int = 63) -> tuple[Sequence[int], Saved | None]:
    """A flow's own counters, which begin at 0, and the rest. A ValueError means a damaged state."""
    if saved is None:
        return (0,) * count, None
    own = saved[:count]
    if len(own) < count or not all(type(number) is int and 0 <= number < 2**bits for number in own):
        raise ValueError("these are no counters")
    return own, saved[count:]


class Generated(Flow):
    """An endless flow whose `renew` starts a generator of items, each with the place after it.

    The generator must not refer to the flow, or only the collector could free its workers.
    """

    _place: Saved
    _items: Iterator[tuple[Any, Saved]]

    def draw(self, count: int) -> list[Any]:
        items = []
        for _ in range(count):
            item, self._place = next(self._items)
            items.append(item)
        return items

    def save(self) -> Saved:
        return self._place


class Onward(Flow):
    """Keeps its place from one pass of what holds it to the next, and counts passes of its own.

    It ends only when it has been gone through from its start since the last `renew`. Each of its
    passes is `turns` on from the last.
    """

    def __init__(self, inner: Open, turns: int, pass_id: PassId, saved: Saved | None) -> None:
        self._turns, self._is_from_start = turns, 1
        if saved is not None and saved[0] == _ONWARD:
            (*numbers, self._is_from_start), saved = unpacked(saved[1:], 3, bits=64)
            pass_id = PassId(*numbers)
        self._pass_id, self._inner = pass_id, inner(pass_id, saved)

    def draw(self, count: int) -> Items:
        items = self._inner.draw(count)
        if len(items) < count and not self._is_from_start:
            self._pass_id = PassId(
                (self._pass_id.pass_number + 1) % 2**64, self._pass_id.turn + self._turns
            )
            self._is_from_start = 1
            self._inner.renew(self._pass_id)
            items += self._inner.draw(count - len(items))
        return items

    def save(self) -> Saved:
        return (_ONWARD, *self._pass_id, self._is_from_start, *self._inner.save())

    def renew(self, pass_id: PassId) -> None:
        self._is_from_start = 0

    def passes(self) -> float:
        return self._inner.passes() or float(self._pass_id.turn)


class Idle(Flow):
    """Keeps the place of a mix's part that this run leaves out, for a later one."""

    def __init__(self, pass_id: PassId, saved: Saved | None) -> None:
        self._saved = saved

    def draw(self, count: int) -> Items:
        return []

    def save(self) -> Any:
        return self._saved

    def renew(self, pass_id: PassId) -> None:
        pass


class InTurn(Flow):
    """Flows, one after another."""

    _number: int
    _inner: Flow

    @abc.abstractmethod
    def _begin(self, number: int) -> None: ...

    @abc.abstractmethod
    def _has_next(self, empty_in_a_row: int) -> bool: ...

    def draw(self, count: int) -> Items:
        items, empty_in_a_row = self._inner.draw(count), 0
        while len(items) < count and self._has_next(empty_in_a_row):
            self._begin(self._number + 1)
            more = self._inner.draw(count - len(items))
            items, empty_in_a_row = items + more, 0 if more else empty_in_a_row + 1
        return items

    def save(self) -> Saved:
        return (self._number, *self._inner.save())
