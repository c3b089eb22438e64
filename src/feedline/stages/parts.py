"""The orders of a `concat`'s or a `mix`'s parts, located together however many they are."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.order.keys import Words
from feedline.stages.reorder import Located, Order, Span, Staged


class Parts:
    """Undoes each part's last stage, in one call for all that have the same, and so on inwards."""

    def __init__(self, orders: Sequence[Order | None]) -> None:
        self._orders = orders
        staged = [o if isinstance(o, Staged) and o.stage.takes_lengths else None for o in orders]
        kinds = (s.stage if s else _kind(order) for order, s in zip(orders, staged, strict=True))
        firsts: dict[Hashable, int] = {}
        self._first_alike = np.array([firsts.setdefault(kind, n) for n, kind in enumerate(kinds)])
        self._lengths = np.array([s.input_length if s else 0 for s in staged], np.uint64)
        self._keys = np.array([s.key.item() if s else 0 for s in staged], np.uint64)
        self._firsts = np.array([o.first if type(o) is Span else 0 for o in orders], np.uint64)
        self._is_staged = np.array([s is not None for s in staged])
        self._inner = Parts([s and s.before for s in staged]) if any(staged) else None

    def locate(self, owners: Array, positions: Words, passes: Words) -> Located:
        """As `Order.locate`, for positions within the parts that `owners` names."""
        found, own = np.empty_like(positions), np.empty_like(passes)
        groups = self._first_alike[owners]
        order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
        present = np.flatnonzero(counts)
        ends = np.cumsum(counts[present]).tolist()
        for first, start, stop in zip(present.tolist(), [0, *ends], ends, strict=False):
            rows = order[start:stop]
            found[rows], own[rows] = self._step(first, owners[rows], positions[rows], passes[rows])
        if self._inner and len(rows := np.flatnonzero(self._is_staged[owners])):
            found[rows], own[rows] = self._inner.locate(owners[rows], found[rows], own[rows])
        return found, own

    def _step(self, first: int, owners: Array, positions: Words, passes: Words) -> Located:
        order = self._orders[first]
        assert order is not None
        if type(order) is Span:
            return positions + self._firsts[owners], passes
        if not (isinstance(order, Staged) and self._is_staged[first]):
            return order.locate(positions, passes)
        if (owners == first).all():  # One length and one key are cheaper.
            return order.stage.locate(positions, passes, order.input_length, order.key)
        lengths: Any = self._lengths[owners]
        return order.stage.locate(positions, passes, lengths, self._keys[owners])


def _kind(order: Order | None) -> Hashable:
    return Span if type(order) is Span else id(order)
