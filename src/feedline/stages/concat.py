"""`concat`, on indexed data and on streams."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from feedline.order.keys import Words
from feedline.stages.flow import Flow, InTurn, Open, PassId, Saved, unpacked
from feedline.stages.parts import Parts
from feedline.stages.reorder import Located, Order

_KEPT = "kept"  # A mark before the counters, which version 1 of the state lacks.


class Concatenation(Order):
    """Orders, one after another."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self._orders, self._parts = orders, Parts(orders)
        bounds = [0, *itertools.accumulate(order.length or 0 for order in orders)]
        self._starts, self.length = np.array(bounds[:-1], np.uint64), bounds[-1]

    def locate(self, positions: Words, passes: Words) -> Located:
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        return self._parts.locate(owners, positions - self._starts[owners], passes)

    def __str__(self) -> str:
        return f"concat({', '.join(f'{order.length}:{order}' for order in self._orders)})"


class Chained(InTurn):
    """The parts that are `lasting` have places to keep while the others are read."""

    def __init__(
        self, parts: Sequence[Open], lasting: Collection[int], pass_id: PassId, saved: Saved | None
    ) -> None:
        self._parts, self._lasting, self._pass_id = parts, lasting, pass_id
        self._kept: dict[int, Flow] = {}
        if saved is not None and saved[0] == _KEPT:
            self._kept, saved = {n: parts[n](pass_id, place) for n, place in saved[1]}, saved[2:]
        (self._number,), rest = unpacked(saved, 1)
        self._inner = parts[self._number](pass_id, rest)

    def save(self) -> Saved:
        kept = tuple((number, part.save()) for number, part in self._kept.items())
        return (_KEPT, kept, *super().save()) if kept else super().save()

    def renew(self, pass_id: PassId) -> None:
        self._pass_id = pass_id
        self._begin(0)

    def _begin(self, number: int) -> None:
        if self._number in self._lasting:
            self._kept[self._number] = self._inner
        self._number = number
        if number in self._kept:
            self._inner = self._kept.pop(number)
            self._inner.renew(self._pass_id)
        else:
            self._inner = self._parts[number](self._pass_id, None)

    def _has_next(self, empty_in_a_row: int) -> bool:
        return self._number + 1 < len(self._parts)
