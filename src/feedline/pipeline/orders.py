"""Which record stands at each position of indexed data. Its `str` goes into saved states."""

import abc
import copy
import itertools
from collections.abc import Sequence

import numpy as np

from feedline.order.keys import Words
from feedline.order.mixing import Mixing
from feedline.pipeline.reorder import Cut, Reorder, Repeat

_NO_KEY = np.zeros(1, np.uint64)  # For stages that draw nothing.


class Order(abc.ABC):
    length: int | None  # None if endless.

    @abc.abstractmethod
    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        """The record at each position, and the pass over the data that it belongs to."""

    def records(self, pass_number: int = 0) -> Words:
        positions = np.arange(self.length or 0, dtype=np.uint64)
        return (
            self.locate(positions, np.full_like(positions, pass_number))[0]
            if self.length
            else positions
        )

    def then(self, stage: Reorder, key: Words) -> "Order":
        return Staged(self, stage, key)

    def stand_ins(self, position: int) -> range:
        """The positions whose samples may take this one's place."""
        return range(self.length or 2**63 - 1)


class Span(Order):
    def __init__(self, first: int, length: int | None) -> None:
        self.first, self.length = np.uint64(first), length

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        return positions + self.first, passes

    def __str__(self) -> str:
        return ""


class Staged(Order):
    def __init__(self, before: Order, stage: Reorder, key: Words) -> None:
        self._before, self._stage, self._key = before, stage, key
        self.length = stage.length(before.length)
        self._text = f"{before}.{stage}".removeprefix(".")

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        located = self._stage.locate(positions, passes, self._before.length, self._key)
        return self._before.locate(*located)

    def __str__(self) -> str:
        return self._text


class Concatenation(Order):
    def __init__(self, orders: Sequence[Order]) -> None:
        self._orders = orders
        bounds = [0, *itertools.accumulate(order.length or 0 for order in orders)]
        self._starts, self.length = np.array(bounds[:-1], np.uint64), bounds[-1]

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        return _from_parts(self._orders, owners, positions - self._starts[owners], passes)

    def __str__(self) -> str:
        return f"concat({', '.join(f'{order.length}:{order}' for order in self._orders)})"


class Mixture(Order):
    """Unless it `is_fixed`, each part goes on in the next pass from where it stopped."""

    def __init__(self, parts: Sequence[Order], mixing: Mixing, is_fixed: bool) -> None:
        self._parts = self._orders = parts
        self._mixing, self.length = mixing, mixing.length([part.length for part in parts])
        if self.length is not None and not is_fixed:
            shares = zip(parts, mixing.given(self.length), strict=True)
            self._orders = [part.then(Cut(share), _NO_KEY) for part, share in shares]
        weighed = zip(mixing.counts, parts, strict=True)
        self._text = f"mix({', '.join(f'{n} of {part.length}:{part}' for n, part in weighed)})"

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        return _from_parts(self._orders, *self._mixing.locate(positions), passes)

    def then(self, stage: Reorder, key: Words) -> Order:
        if stage != Repeat(None):
            return super().then(stage, key)
        # If the pattern began anew with each pass, a rare part's turn might never come.
        endless = copy.copy(self)
        endless._orders = [p if p.length is None else p.then(stage, key) for p in self._parts]
        endless.length, endless._text = None, f"{self}.{stage}"
        return endless

    def __str__(self) -> str:
        return self._text


def _from_parts(
    orders: Sequence[Order], owners: np.ndarray, within: Words, passes: Words
) -> tuple[Words, Words]:
    records, inner_passes = np.empty_like(within), np.empty_like(passes)
    for owner in np.unique(owners).tolist():
        rows = owners == owner
        records[rows], inner_passes[rows] = orders[owner].locate(within[rows], passes[rows])
    return records, inner_passes
