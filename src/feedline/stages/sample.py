"""`sample` and `repeat_each`: orders in which a record may come several times in one pass."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError, UsageError
from feedline.order.keys import Words, derive
from feedline.stages.bucket import Length
from feedline.stages.measure import Keep
from feedline.stages.reorder import Located, Reorder, Tables


@dataclass(frozen=True)
class RepeatEach(Reorder):
    """Each position `times` times in a row."""

    key_name = "RepeatEach"

    times: int

    def length(self, before: int | None) -> int | None:
        return None if before is None else before * self.times

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        return positions // np.uint64(self.times), passes

    def copies(self, positions: Words) -> Words:
        return positions % np.uint64(self.times)

    def __str__(self) -> str:
        return f"repeat_each({self.times})"


@dataclass(frozen=True)
class Value(Length):
    """A number that stands for a field's value, by which `sample` counts equal ones."""

    only_compares = True

    def _plain_numbers(self, columns: nested.Columns) -> None:
        """No number may stand for itself, or it would differ from its like in a mixed block."""

    def _checked(self, value: Any) -> float:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if not isinstance(value, str | bytes | int | float | None):
            raise SampleError(
                f"field {self.of!r} is {nested.describe(value)}, so sample cannot count its "
                "values. Name a field that holds a number or a string, or pass weights."
            )
        value = int(value) if isinstance(value, int | float) and value % 1 == 0 else value
        return float(xxhash.xxh3_64_intdigest(ascii(value).encode()) >> 11)


@dataclass(frozen=True, eq=False)
class Sample(Reorder):
    """`count` draws in each pass. Without `weights`, it follows the `Keep` that has the values."""

    key_name = "Sample"
    varies = True

    weights: Array | None
    count: int | None
    replaces: bool

    def following(self, previous: Reorder | None, length: int | None) -> Reorder:
        weights = self.weights
        if weights is None:
            assert isinstance(previous, Keep) and previous.lengths is not None
            _, kinds, counts = np.unique(previous.lengths, return_inverse=True, return_counts=True)
            weights = 1 / counts[kinds]
        if len(weights) != length:
            raise FeedlineError(
                f"sample got {len(weights):,} weights for {length:,} samples. Pass one for each "
                "sample that is left after split, take and filter, in their order."
            )
        count = len(weights) if self.count is None else self.count
        if count > (possible := np.count_nonzero(weights)) and not (self.replaces and possible):
            raise FeedlineError(
                f"sample cannot draw {count:,} samples, since only {possible:,} can be drawn. Pass "
                "a smaller n" + (", or replace=True." if possible else ", or check the data.")
            )
        return _Draws(weights, count, self.replaces)


class _Draws(Reorder):
    """What a `Sample` becomes once its weights are known."""

    def __init__(self, weights: Array, count: int, replaces: bool) -> None:
        self._count, self._totals = count, np.cumsum(weights) if replaces else None
        self._races = Tables(functools.partial(_first_to_come, weights, count))
        digest = hashlib.sha256(weights.astype("<f8", copy=False).data).hexdigest()[:16]
        self._text = f"sample({digest}, {count}, replace={replaces})"

    def length(self, before: int | None) -> int | None:
        return self._count

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        if self._totals is None:
            return self._races.look_up(positions, passes, key), passes
        points = _uniform(derive(key, passes, positions)) * self._totals[-1]
        return np.searchsorted(self._totals, points).astype(np.uint64), passes

    def copies(self, positions: Words) -> Words | None:
        return None if self._totals is None else positions

    def __str__(self) -> str:
        return self._text


def checked_weights(given: Any) -> Array:
    """A copy, scaled so that no sum overflows."""
    try:
        weights = np.asarray(given.tolist() if hasattr(given, "is_cuda") else given)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.ndim != 1 or not weights.size or weights.dtype.kind not in "biuf":
        raise UsageError(
            f"sample got weights={given!r:.80}. Pass a list or an array with a number for each "
            "sample, or the name of a field."
        )
    weights = weights.astype(float)
    if (wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))).size:
        raise UsageError(
            f"sample's weight number {wrong[0]} is {weights[wrong[0]]}. Pass finite numbers of at "
            "least 0."
        )
    if not weights.any():
        raise UsageError("sample's weights are all 0, so nothing can be drawn. Raise some.")
    scaled: Array = weights / weights.max()
    return scaled


def _first_to_come(weights: Array, count: int, key: Words) -> Array:
    """Each waits a random time, whose rate is its weight. That is the same as drawing in turn."""
    possible = np.flatnonzero(weights)
    draws = _uniform(derive(key, possible.astype(np.uint64)))
    with np.errstate(over="ignore"):
        return possible[np.argsort(-np.log(draws) / weights[possible], kind="stable")[:count]]


def _uniform(words: Words) -> Array:
    """Above 0, so that a weight of 0 is never drawn, and up to 1."""
    return ((words >> np.uint64(11)) + np.uint64(1)) / 2.0**53
