"""Stages that say how long each sample is, for `pack` and `bucket`."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from numbers import Real
from typing import Any

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.padding import length_of
from feedline.pipeline.packing import Census
from feedline.pipeline.transform import Batch, Map, Transform


@dataclass(frozen=True)
class Counted(Transform):
    """For a filter, which needs only to know what is left."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return [1] * len(keys)


@dataclass(frozen=True)
class TokenCount(Transform):
    """Gives each document's length, and its census."""

    field: str

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        def count(document: Any) -> tuple[int, Census]:
            census = Census.of(document, self.field)
            return census[self.field].longest if census else 0, census

        return nested.each_row(count, nested.rows(columns, len(keys)))


@dataclass(frozen=True)
class Length(Transform):
    """A field's length, or its value if it is a number; or what a function says."""

    of: str | int | Map
    limit: float
    axis: int = 0  # Of a field that has several.

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[float]:
        if isinstance(self.of, Map):
            return nested.each_row(self._checked, self.of.apply(columns, keys, allocate))
        samples = nested.rows(columns, len(keys))
        return nested.each_row(lambda s: self._checked(nested.field_of(s, self.of)), samples)

    def _checked(self, value: Any) -> float:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        length = length_of(value, self.axis, str(self.of)) if isinstance(value, Sized) else value
        if not (isinstance(length, Real) and 0 <= float(length) < math.inf):
            raise SampleError(
                f"bucket got {value!r:.60} as its length. Name a field that holds a sequence or "
                "a number, or pass a function that returns a number."
            )
        if float(length) > self.limit:
            raise SampleError(
                f"its length is {length}, more than max_total={self.limit:.15g} allows a whole "
                "batch. Raise max_total, or filter or cut such samples first."
            )
        return float(length)


@dataclass(frozen=True, kw_only=True)
class Buckets(Batch):
    """To the planners it is a batch of one: they count whole batches, and not samples."""

    length: Length
    max_size: int

    def __str__(self) -> str:
        total = repr(self.length.limit).removesuffix(".0")
        return f"bucket(max_total={total}, max_size={self.max_size})"
