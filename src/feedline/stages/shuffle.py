"""`shuffle`, and random draws."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.order.keys import Words, derive
from feedline.order.permutation import permute
from feedline.order.windows import WindowShuffle
from feedline.stages.reorder import Reorder, each_pass


@dataclass(frozen=True)
class Shuffle(Reorder):
    """A new permutation for each pass. A stream's lanes shuffle its files and blocks instead."""

    key_name = "Shuffle"
    varies = takes_lengths = True

    window_files: int | None = None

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

    takes_lengths = False

    def __init__(self, window_files: int, bounds: Words, by_file: Words | None) -> None:
        super().__init__(window_files)
        self._bounds, self._by_file = bounds, by_file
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

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowedShuffle, (self.window_files, self._bounds, self._by_file)

    def __str__(self) -> str:
        return f"shuffle(window_files={self.window_files})"


@dataclass(frozen=True)
class Draw(Reorder):
    """One record in `every`, drawn anew for each pass."""

    key_name = "Draw"
    varies = True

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
