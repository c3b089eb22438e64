"""`repeat`, on indexed data and on a stream."""

import functools
from dataclasses import dataclass

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, scramble
from feedline.stages.flow import InTurn, Open, PassId, Saved, unpacked
from feedline.stages.reorder import Located, Reorder

_EMPTY_PASSES_PER_LANE = 24  # So many that a lane is not given up for a run of bad luck.


@dataclass(frozen=True)
class Repeat(Reorder):
    """Several passes in one epoch, or with None passes without end."""

    takes_lengths = keeps_order = True

    times: int | None

    def length(self, before: int | None) -> int | None:
        assert before is not None
        if self.times is not None:
            return before * self.times
        if before == 0:
            raise FeedlineError(
                "repeat() has nothing to repeat. Check that take, skip and split leave samples, "
                "and that a batch with remainder='drop' is not larger than the data."
            )
        return None

    def is_endless(self, before: bool) -> bool:
        return before or self.times is None

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        whole, within = np.divmod(positions, np.uint64(before))
        return within, self.first_passes(passes) + whole

    def flow(self, inner: Open, lane: int, lanes: int) -> Open:
        max_empty = 1 if lanes == 1 else _EMPTY_PASSES_PER_LANE * lanes
        return functools.partial(_Repeated, inner, self, max_empty)

    def first_passes(self, epochs: Words) -> Words:
        # Endless epochs cannot follow one another, so they start far apart; the first at 0.
        return scramble(epochs) if self.times is None else epochs * np.uint64(self.times)

    def __str__(self) -> str:
        return f"repeat({'' if self.times is None else self.times})"


class _Repeated(InTurn):
    """A stream's passes, one after another."""

    def __init__(
        self, inner: Open, stage: Repeat, max_empty: int, pass_id: PassId, saved: Saved | None
    ) -> None:
        self._stage, self._max_empty, self._pass_id = stage, max_empty, pass_id
        self._has_given_up = False
        (self._number,), rest = unpacked(saved, 1)
        self._inner = inner(self._inner_pass_id(), rest)

    def renew(self, pass_id: PassId) -> None:
        self._pass_id, self._has_given_up = pass_id, False
        self._begin(0)

    def passes(self) -> float:
        return float(self._number)

    def _begin(self, number: int) -> None:
        self._number = number
        self._inner.renew(self._inner_pass_id())

    def _inner_pass_id(self) -> PassId:
        first = int(self._stage.first_passes(np.array([self._pass_id.pass_number], np.uint64))[0])
        turn = self._pass_id.turn * (self._stage.times or 1) + self._number
        return PassId((first + self._number) % 2**64, turn)

    def _has_next(self, empty_in_a_row: int) -> bool:
        if self._stage.times is None:
            self._has_given_up |= empty_in_a_row >= self._max_empty
            return not self._has_given_up
        return self._number + 1 < self._stage.times
