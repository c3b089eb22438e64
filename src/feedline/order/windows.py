"""A shuffle that stays within a few files at a time."""

import numpy as np

from feedline.order.keys import Words, derive
from feedline.order.permutation import permute


class WindowShuffle:
    """Files come in a random order, and the samples of each `window` files are mixed together.

    `bounds` has where each file starts, and where the last ends. Memory is O(files).
    """

    def __init__(self, bounds: Words, window: int, key: Words) -> None:
        count = len(bounds) - 1
        files = permute(np.arange(count, dtype=np.uint64), count, derive(key, 0))
        sizes = np.diff(bounds)[files]
        self._key = derive(key, 1)
        self._old_starts = bounds[:-1][files]
        self._new_starts = np.cumsum(sizes) - sizes
        self._window_bounds = np.append(self._new_starts[::window], bounds[-1])

    def __getitem__(self, positions: Words) -> Words:
        windows = np.searchsorted(self._window_bounds, positions, side="right") - 1
        mixed = np.empty_like(positions)
        for window in np.unique(windows).tolist():
            start, stop = self._window_bounds[window : window + 2]
            inside, key = windows == window, derive(self._key, window)
            mixed[inside] = start + permute(positions[inside] - start, int(stop - start), key)
        files = np.searchsorted(self._new_starts, mixed, side="right") - 1
        result: Words = mixed - self._new_starts[files] + self._old_starts[files]
        return result
