"""Stages that choose records and touch no data.

Each maps positions in its output to positions in its input, along with the pass over the data
that each belongs to. A length of None means endless. Before `batch` positions count samples, and
after it steps. A stage's `str` goes into saved states, so it must not change.
"""

import abc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, derive, root_key, scramble
from feedline.order.permutation import permute
from feedline.order.slices import split_bounds


class Reorder(abc.ABC):
    @abc.abstractmethod
    def length(self, before: int | None) -> int | None: ...

    @abc.abstractmethod
    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]: ...


@dataclass(frozen=True)
class Shuffle(Reorder):
    def length(self, before: int | None) -> int | None:
        return before

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        assert before is not None
        one_pass = passes.min() == passes.max()  # Nearly always, and one key is much cheaper.
        return permute(positions, before, derive(key, passes[:1] if one_pass else passes)), passes

    def __str__(self) -> str:
        return "shuffle()"


@dataclass(frozen=True)
class Repeat(Reorder):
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

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        assert before is not None
        lap, within = np.divmod(positions, np.uint64(before))
        # Endless epochs cannot follow one another, so they start far apart; the first at 0.
        first = scramble(passes) if self.times is None else passes * np.uint64(self.times)
        return within, first + lap

    def __str__(self) -> str:
        return f"repeat({'' if self.times is None else self.times})"


@dataclass(frozen=True)
class Take(Reorder):
    count: int

    def length(self, before: int | None) -> int | None:
        return self.count if before is None else min(self.count, before)

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        return positions, passes

    def __str__(self) -> str:
        return f"take({self.count})"


@dataclass(frozen=True)
class Skip(Reorder):
    count: int

    def length(self, before: int | None) -> int | None:
        return None if before is None else max(0, before - self.count)

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        return positions + np.uint64(self.count), passes

    def __str__(self) -> str:
        return f"skip({self.count})"


@dataclass(frozen=True)
class Split(Reorder):
    """One piece of a fixed permutation, the same whatever the loader's seed and the epoch."""

    shares: tuple[Fraction, ...]
    piece: int
    seed: int

    def length(self, before: int | None) -> int | None:
        assert before is not None
        bounds = split_bounds(before, self.shares)
        return bounds[self.piece + 1] - bounds[self.piece]

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        assert before is not None
        start = np.uint64(split_bounds(before, self.shares)[self.piece])
        return permute(positions + start, before, root_key(self.seed, "split")), passes

    def __str__(self) -> str:
        return f"split([{', '.join(map(str, self.shares))}], seed={self.seed})[{self.piece}]"


def stage_keys(stages: Sequence[object], seed: int, scope: str) -> list[Words]:
    """A key for each stage. Each kind is counted apart, so that other stages can come and go."""
    seen: Counter[str] = Counter()
    keys = []
    for stage in stages:
        kind = type(stage).__name__
        keys.append(root_key(seed, f"{scope} {kind} {seen[kind]}"))
        seen[kind] += 1
    return keys


class Order:
    """Several such stages, one after another, over an input of known length."""

    def __init__(self, stages: Sequence[Reorder], length: int | None, seed: int) -> None:
        self._stages = []
        for stage, key in zip(stages, stage_keys(stages, seed, "order"), strict=True):
            self._stages.append((stage, length, key))
            length = stage.length(length)
        self.length = length

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        for stage, before, key in reversed(self._stages):
            positions, passes = stage.locate(positions, passes, before, key)
        return positions, passes
