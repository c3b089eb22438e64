"""`mix`, on indexed data and on streams."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.order.keys import Words
from feedline.order.mixing import Mixing
from feedline.stages.flow import Flow, Onward, Open, PassId, Saved, unpacked
from feedline.stages.reorder import Order, Reorder, from_parts
from feedline.stages.repeat import Repeat
from feedline.stages.take import Cut

_NO_KEY = np.zeros(1, np.uint64)  # For stages that draw nothing.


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
        return from_parts(self._orders, *self._mixing.locate(positions), passes)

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


class Mixed(Flow):
    """Unless it `is_fixed`, the pattern of the parts goes on from one pass to the next."""

    def __init__(
        self,
        parts: Sequence[Open],
        mixing: Mixing,
        is_fixed: bool,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._mixing, self._is_fixed = mixing, is_fixed
        (self._count,), rest = unpacked(saved, 1)
        places = zip(parts, [None] * len(parts) if rest is None else rest, strict=True)
        self._parts = [
            part(pass_id, at) if is_fixed else Onward(part, 1, pass_id, at) for part, at in places
        ]

    def draw(self, count: int) -> list[Any]:
        positions = np.arange(self._count, self._count + count, dtype=np.uint64)
        items: list[Any] = []
        # In turn, since what was drawn beyond the end would be lost to the next pass.
        for owner in self._mixing.locate(positions)[0].tolist():
            if not (drawn := self._parts[owner].draw(1)):  # It has run out, and so has the mix.
                break
            items += drawn
        self._count += len(items)
        return items

    def save(self) -> Saved:
        return (self._count, *(part.save() for part in self._parts))

    def renew(self, pass_id: PassId) -> None:
        self._count = 0 if self._is_fixed else self._count
        for part in self._parts:
            part.renew(pass_id)
