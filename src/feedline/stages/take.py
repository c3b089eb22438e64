"""`take` and `skip`, on indexed data and on a stream."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feedline.core.rows import Items
from feedline.order.keys import Words
from feedline.order.lanes import share
from feedline.stages.flow import Flow, Onward, Open, PassId, Saved, unpacked
from feedline.stages.reorder import Located, Reorder

_SKIPPED_AT_ONCE = 1024


@dataclass(frozen=True)
class _Count(Reorder):
    """A stage that counts positions from the start."""

    takes_lengths = keeps_order = True

    count: int

    def in_lane(self, lane: int, lanes: int) -> Self:
        return replace(self, count=share(self.count, lane, lanes))


class Take(_Count):
    """The first `count` positions."""

    def length(self, before: int | None) -> int | None:
        return self.count if before is None else min(self.count, before)

    def is_endless(self, before: bool) -> bool:
        return False

    def flow(self, inner: Open, lane: int, lanes: int) -> Open:
        return functools.partial(_Taken, inner, self.in_lane(lane, lanes).count)

    def __str__(self) -> str:
        return f"take({self.count})"


class Cut(Take):
    """A `take` that cuts one run of samples into passes: each begins where the last one stopped."""

    goes_on = True

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        whole, within = np.divmod(passes * np.uint64(self.count) + positions, np.uint64(before))
        is_uncut = before <= self.count
        return np.where(is_uncut, positions, within), np.where(is_uncut, passes, whole)

    def flow(self, inner: Open, lane: int, lanes: int) -> Open:
        return super().flow(functools.partial(Onward, inner, 0), lane, lanes)


class Skip(_Count):
    """All but the first `count` positions."""

    def length(self, before: int | None) -> int | None:
        return None if before is None else max(0, before - self.count)

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        return positions + np.uint64(self.count), passes

    def flow(self, inner: Open, lane: int, lanes: int) -> Open:
        return functools.partial(_Skipped, inner, self.in_lane(lane, lanes).count)

    def __str__(self) -> str:
        return f"skip({self.count})"


class _Taken(Flow):
    """A lane's first samples."""

    def __init__(self, inner: Open, limit: int, pass_id: PassId, saved: Saved | None) -> None:
        self._limit = limit
        (self._count,), rest = unpacked(saved, 1)
        # What is taken or skipped is the same in every pass, so lanes do not change files.
        self._inner = inner(pass_id._replace(turn=0), rest)

    def save(self) -> Saved:
        return (self._count, *self._inner.save())

    def renew(self, pass_id: PassId) -> None:
        self._count = 0
        self._inner.renew(pass_id._replace(turn=0))

    def draw(self, count: int) -> Items:
        count = min(count, self._limit - self._count)
        items = self._inner.draw(count) if count else []
        self._count += len(items)
        return items


class _Skipped(_Taken):
    """All but a lane's first samples."""

    def draw(self, count: int) -> Items:
        while super().draw(_SKIPPED_AT_ONCE):
            pass
        return self._inner.draw(count)
