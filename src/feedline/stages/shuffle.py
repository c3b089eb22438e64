"""`shuffle`, and random draws."""

import functools
from dataclasses import dataclass

from feedline.order.keys import Words, derive
from feedline.order.permutation import permute
from feedline.order.windows import WindowShuffle
from feedline.stages.reorder import Located, Reorder, Tables


@dataclass(frozen=True)
class Shuffle(Reorder):
    """A new permutation for each pass. A stream's lanes shuffle its files and blocks instead."""

    key_name = "Shuffle"
    varies = takes_lengths = True

    window_files: int | None = None

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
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
        self._by_file = by_file
        self._tables = Tables(functools.partial(WindowShuffle, bounds, window_files))

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        found = self._tables.look_up(positions, passes, key)
        return found if self._by_file is None else self._by_file[found], passes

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

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        return Shuffle().locate(positions, passes, before, key)

    def __str__(self) -> str:
        return f"draw({self.every})"
