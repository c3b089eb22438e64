"""Stages that choose records and touch no data.

Each maps positions in its output to positions in its input, along with the pass over the data
that each belongs to. A length of None means endless. Before `batch` positions count samples, and
after it steps. A stage's `str` goes into saved states, so it must not change.
"""

import abc
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words, derive, root_key, scramble
from feedline.order.permutation import permute
from feedline.order.slices import split_bounds
from feedline.order.windows import WindowShuffle
from feedline.pipeline.request import Route
from feedline.pipeline.transform import Transform


class Reorder(abc.ABC):
    key_name: ClassVar[str] = ""  # See `stage_keys`.

    @abc.abstractmethod
    def length(self, before: int | None) -> int | None: ...

    @abc.abstractmethod
    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]: ...


@dataclass(frozen=True)
class Shuffle(Reorder):
    key_name = "Shuffle"

    window_files: int | None = None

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


class WindowedShuffle(Shuffle):
    """What a `Shuffle` in windows becomes once the files are known.

    `bounds` cuts the input into files. If it is not in their order, `by_file` puts it so.
    """

    def __init__(self, window_files: int, bounds: Words, by_file: Words | None) -> None:
        super().__init__(window_files)
        self._by_file = by_file
        self._shuffle = functools.lru_cache(maxsize=2)(
            lambda key: WindowShuffle(bounds, window_files, np.array([key], np.uint64))
        )

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        result = each_pass(
            positions, passes, lambda n, rows: self._shuffle(derive(key, n).item()).locate(rows)
        )
        return result if self._by_file is None else self._by_file[result], passes

    def __str__(self) -> str:
        return f"shuffle(window_files={self.window_files})"


@dataclass(frozen=True)
class Draw(Reorder):
    """One record in `every`, drawn anew for each pass."""

    key_name = "Draw"

    every: int

    def length(self, before: int | None) -> int | None:
        assert before is not None
        return min(before, max(1, before // self.every))

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        return Shuffle().locate(positions, passes, before, key)

    def __str__(self) -> str:
        return f"draw({self.every})"


@dataclass(frozen=True, eq=False)
class Keep(Reorder):
    """One measuring pass over indexed data: filters, and then what gives each sample's length.

    Each test comes after so many of the pipeline's transforms. The survey fills in the results.
    """

    key_name = "Keep"

    tests: tuple[tuple[Transform, int], ...]
    name: str | None
    positions: Words | None = None
    lengths: Array | None = None
    digest: str = ""  # See `naming`.

    def length(self, before: int | None) -> int | None:
        assert self.positions is not None
        return len(self.positions)

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        assert self.positions is not None
        return self.positions[positions], passes

    def __str__(self) -> str:
        assert self.positions is not None
        digest = hashlib.sha256(self.positions.astype("<u8", copy=False).data)
        if self.lengths is not None:
            digest.update(self.lengths.astype("<f8", copy=False).data)
        return f"filter({len(self.positions)} kept, {digest.hexdigest()[:16]})"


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
        return within, self.first_passes(passes) + lap

    def first_passes(self, epochs: Words) -> Words:
        # Endless epochs cannot follow one another, so they start far apart; the first at 0.
        return scramble(epochs) if self.times is None else epochs * np.uint64(self.times)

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


class Cut(Take):
    """A `take` that cuts one run of samples into passes: each begins where the last one stopped."""

    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]:
        if before is not None and before <= self.count:
            return positions, passes
        onward = passes * np.uint64(self.count) + positions
        if before is None:
            return onward, np.zeros_like(passes)
        laps, within = np.divmod(onward, np.uint64(before))
        return within, laps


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


def each_pass(positions: Words, passes: Words, locate: Callable[[int, Words], Array]) -> Words:
    """For an order that is worked out a whole pass at a time."""
    result = np.empty_like(positions)
    for number in np.unique(passes).tolist():
        result[passes == number] = locate(number, positions[passes == number])
    return result


def stage_keys(
    stages: Sequence[Reorder | Transform], seed: int, scope: str, route: Route = ()
) -> list[Words]:
    """A key for each stage. Each kind is counted apart, so that other stages can come and go.

    A stage that uses its key has a `key_name`. That decides its draws, so it must never change.
    """
    scope = " ".join(map(str, (scope, *route)))
    seen: Counter[str] = Counter()
    keys = []
    for stage in stages:
        keys.append(root_key(seed, f"{scope} {stage.key_name} {seen[stage.key_name]}"))
        seen[stage.key_name] += 1
    return keys
