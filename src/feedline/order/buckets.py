"""Batches of samples that are about equally long, and an order for those batches."""

import numpy as np

from feedline.core.buffers import Array
from feedline.order.keys import Words, derive, hashes

_BAND = 0.97  # Samples this near in length may trade places, which costs about 1.5% in padding.
_RUN = 8  # Batches that stay together, so that a step of up to so many ranks has one length.
_SWEEP = 32  # Runs from the longest to the shortest, or back.


def cut_batches(lengths: Array, max_total: float, max_size: int) -> tuple[Array, Array]:
    """Cut falling lengths into bands of whole batches. Returns the bounds of each.

    All of a band's batches have one size, which is safe whichever of its samples they get.
    """
    rising, bands, batches = -lengths, [0], [np.zeros(1, int)]
    while (start := bands[-1]) < len(lengths):
        longest = float(lengths[start])
        size = max_size if max_size * longest <= max_total else int(max_total // longest)
        size += size < max_size and (size + 1) * longest <= max_total  # As 1.0 // 0.1 is 9.
        alike = int(np.searchsorted(rising, -longest * _BAND, side="right")) - start
        stop = min(start + max(1, alike // size) * size, len(lengths))
        bands.append(stop)
        batches.append(np.append(np.arange(start + size, stop, size), stop))
    return np.array(bands), np.concatenate(batches)


def within_bands(bands: Array, key: Words) -> Array:
    """A permutation that keeps each sample in its band."""
    sizes = np.diff(bands)
    return np.lexsort((hashes(bands[-1], key), np.arange(len(sizes)).repeat(sizes)))


def sweeps(count: int, key: Words) -> Array:
    """An order for batches that are sorted by length, in which neighbours are alike.

    It sweeps up and down the lengths, so it serves any number of ranks.
    """
    runs, spare = divmod(count, _RUN)
    gap, turn = (hashes(2, key) % np.uint64(runs + 1)).tolist()
    # The batches that fill no run come last, where `remainder` may drop them, so they vary.
    last = np.arange(gap * _RUN, gap * _RUN + spare)
    grid = np.delete(np.arange(count), last).reshape(runs, _RUN)
    rounds, numbers = max(1, -(-runs // _SWEEP)), np.arange(runs)
    sweep_of = np.empty(runs, int)
    sweep_of[np.lexsort((hashes(runs, derive(key, 2)), numbers // rounds))] = numbers % rounds
    order = np.lexsort((np.where(sweep_of % 2, -numbers, numbers), sweep_of))
    return np.concatenate([grid[np.roll(order, turn)].ravel(), last])
