"""`bucket`: by measured lengths on indexed data, and in windows of each lane on a stream."""

import bisect
import functools
import math
from collections.abc import Sized
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns
from feedline.core.padding import axis_of, length_of
from feedline.order.buckets import cut_batches, sweeps, within_bands
from feedline.order.keys import Words, derive
from feedline.order.permutation import random_order
from feedline.stages.bad_samples import Policy, StandIn, fault_of
from feedline.stages.batch import Batch
from feedline.stages.flow import Flow, Open, PassId, Saved, unpacked
from feedline.stages.map import Map
from feedline.stages.measure import Measurer
from feedline.stages.reorder import Located, Order, Reorder, Tables

_WINDOW_BATCHES = 64  # Sorted together. Fewer would need more padding, and more would need memory.
_DRAWN_AT_ONCE = 64


@dataclass(frozen=True)
class Length(Measurer):
    """A field's length, or its value if it is a number; or what a function says."""

    of: str | int | Map
    limit: float
    axis: int = 0  # Of a field that has several.
    multiple: int = 1  # To which the field is padded.

    @property
    def field(self) -> str | int | None:
        return None if isinstance(self.of, Map) else self.of

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[float]:
        if isinstance(self.of, Map):
            return nested.each_row(self._checked, self.of.apply(columns, keys, allocate))
        if (numbers := self._plain_numbers(columns)) is not None:
            return numbers
        samples = nested.rows(columns, len(keys))
        return nested.each_row(lambda s: self._checked(nested.field_of(s, self.of)), samples)

    def _plain_numbers(self, columns: Columns) -> list[float] | None:
        """A manifest has millions of durations, which are checked a block at a time."""
        values: Any = columns.get(self.of) if isinstance(columns, dict) else None
        if isinstance(columns, list) and set(map(type, columns)) == {dict}:
            values = [sample.get(self.of) for sample in columns]
        if not (isinstance(values, list) and set(map(type, values)) <= {int, float}):
            return None
        numbers = np.array(values)  # Of objects, if one is too large for any other type.
        is_good = ((numbers >= 0) & (numbers <= self.limit)).all()
        return numbers.astype(float).tolist() if is_good else None

    def _checked(self, value: Any) -> float:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        length = length_of(value, self.axis, str(self.of)) if isinstance(value, Sized) else value
        if not (isinstance(length, Real) and 0 <= float(length) < math.inf):
            raise SampleError(
                f"bucket got {value!r:.60} as its length. Name a field that holds a sequence or "
                "a number, or pass a function that returns a number."
            )
        if self.multiple > 1:
            length = math.ceil(float(length) / self.multiple) * self.multiple
        if float(length) > self.limit:
            raise SampleError(
                f"its length is {length}, more than max_total={self.limit:.15g} allows a whole "
                "batch. Both are in the field's own unit, such as seconds, frames or tokens. "
                "Raise max_total, or filter or cut such samples first."
            )
        return float(length)


@dataclass(frozen=True, kw_only=True)
class Buckets(Batch):
    """To the planners it is a batch of one: they count whole batches, and not samples."""

    length: Length
    max_size: int

    def check(self, samples: list[Any]) -> None:
        if (field := self.length.field) is not None:  # It may have been measured on the wrong axis.
            axis_of([nested.field_of(s, field) for s in samples], str(field), self.length_axis)

    def __str__(self) -> str:
        total = repr(self.length.limit).removesuffix(".0")
        multiple = f", pad_multiple={self.length.multiple}" * (self.length.multiple > 1)
        return f"bucket(max_total={total}, max_size={self.max_size}{multiple})"


class ByLength(Order):
    """From the longest sample to the shortest. If shuffled, like ones trade places in each pass."""

    def __init__(self, before: Order, lengths: Array, buckets: Buckets, key: Words | None) -> None:
        self._before, self._text = before, f"{before}.{buckets}{'.shuffle()' * (key is not None)}"
        self.length = before.length
        self._falling = np.argsort(-lengths, kind="stable").astype(np.uint64)
        self._lengths, self._limit = lengths, buckets.length.limit
        limits = (self._limit, buckets.max_size)
        bands, self.batch_bounds = cut_batches(lengths[self._falling], *limits)
        self._key, self._trades = key, Tables(functools.partial(within_bands, bands))

    def locate(self, positions: Words, passes: Words) -> Located:
        if self._key is not None:
            positions = self._trades.look_up(positions, passes, self._key)
        return self._before.locate(self._falling[positions], passes)

    def stand_ins(self, position: int) -> range:
        """None that is too long for this sample's batch."""
        batch = np.searchsorted(self.batch_bounds, position, side="right") - 1
        size = self.batch_bounds[batch + 1] - self.batch_bounds[batch]
        longest = bisect.bisect_left(
            self._falling, True, key=lambda sample: size * self._lengths[sample] <= self._limit
        )
        return range(longest, len(self._falling))

    def __str__(self) -> str:
        return self._text


class Sweeps(Reorder):
    """What `shuffle` does to those batches."""

    key_name = "Sweeps"

    def __init__(self, count: int = 0) -> None:
        self._tables = Tables(functools.partial(sweeps, count))

    def following(self, previous: Reorder | None, length: int | None) -> Reorder:
        return Sweeps(length or 0)

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        return self._tables.look_up(positions, passes, key), passes

    def __str__(self) -> str:
        return "sweeps()"


class Bucketed(Flow):
    """Its items are whole batches. It saves the place where its window began."""

    def __init__(
        self,
        inner: Open,
        buckets: Buckets,
        key: Words,
        is_shuffled: bool,
        policy: Policy,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._buckets, self._is_shuffled, self._policy = buckets, is_shuffled, policy
        self._key, self._pass_id = key, pass_id
        (self._window, self._taken), rest = unpacked(saved, 2)
        self._inner = inner(pass_id, rest)
        self._before = self._inner.save()
        self._batches: list[list[Any]] = []

    def draw(self, count: int) -> list[Any]:
        drawn: list[Any] = []
        while len(drawn) < count and (batches := self._batches or self._next_window()):
            drawn.append(batches[self._taken])
            self._batches, self._taken = batches, self._taken + 1
            if self._taken == len(batches):
                self._batches, self._window, self._taken = [], self._window + 1, 0
                self._before = self._inner.save()
        return drawn

    def save(self) -> Saved:
        return (self._window, self._taken, *self._before)

    def renew(self, pass_id: PassId) -> None:
        self._inner.renew(pass_id)
        if pass_id != self._pass_id:  # Epochs may be cut from one pass.
            self._window = 0
        self._pass_id, self._taken, self._batches = pass_id, 0, []
        self._before = self._inner.save()

    def _next_window(self) -> list[list[Any]]:
        limit, max_size = self._buckets.length.limit, self._buckets.max_size
        key = derive(self._key, self._pass_id.pass_number, self._window)
        samples: list[Any] = []
        lengths: list[float] = []
        total, seen = 0.0, 0
        while total < _WINDOW_BATCHES * limit and (drawn := self._inner.draw(_DRAWN_AT_ONCE)):
            keys = derive(key, np.arange(seen, seen := seen + len(drawn), dtype=np.uint64))
            for sample, own_key in zip(drawn, keys.tolist(), strict=True):
                if (length := self._length(sample, own_key)) is not None:
                    samples.append(sample)
                    lengths.append(length)
                    total += max(length, limit / max_size)
        falling = np.argsort(-np.array(lengths), kind="stable")
        bounds = cut_batches(np.array(lengths)[falling], limit, max_size)[1]
        batches = [[samples[n] for n in batch] for batch in np.split(falling, bounds[1:])[:-1]]
        if self._taken > max(0, len(batches) - 1):
            raise FeedlineError(
                "bucket found other lengths than when this state was saved. Keep its function."
            )
        order = random_order(len(batches), key) if self._is_shuffled else range(len(batches))
        return [batches[n] for n in order]

    def _length(self, sample: Any, key: int) -> float | None:
        try:
            if type(sample) is not StandIn:
                return self._buckets.length.apply([sample], [key], np.empty)[0]
            self._policy.leave_out(sample.fault)
        except SampleError as error:
            self._policy.leave_out(fault_of(sample, error))
        return None
