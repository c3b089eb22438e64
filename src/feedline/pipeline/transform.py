"""Stages that change samples. Each takes a block of columns, with a random key for each row."""

import abc
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns
from feedline.image.ops import Op, output_size
from feedline.pipeline import seeding

VALID = "__valid__"


class Transform(abc.ABC):
    @abc.abstractmethod
    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns: ...


@dataclass(frozen=True)
class Map(Transform):
    function: Callable[..., Any]
    label: str
    seed_globals: bool = True
    rng: bool = False

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[Any]:
        with seeding.globals_restored() if self.seed_globals else contextlib.nullcontext():
            return nested.each_row(self._call, nested.rows(columns, len(keys)), keys)

    def _call(self, sample: Any, key: int) -> Any:
        if self.seed_globals:
            seeding.seed_globals(key)
        extra = [np.random.default_rng(key)] if self.rng else []
        return seeding.call(self.label, self.function, sample, *extra)


@dataclass(frozen=True)
class DecodeImage(Transform):
    field: str | int
    ops: tuple[Op, ...]
    gray: bool
    exif: bool

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return nested.map_field(columns, self.field, lambda v: self._render(v, keys, allocate))

    def _render(self, values: Any, keys: list[int], allocate: Allocate) -> Columns:
        from feedline.image.render import render  # The trainer has no need of the decoders.

        def one(value: Any, key: int, out: Any = None) -> Any:
            return render(value, self.ops, key, gray=self.gray, exif=self.exif, out=out)

        values = nested.rows(values, len(keys))
        try:
            if (size := output_size(self.ops)) is None:
                return nested.each_row(one, values, keys)
            images = allocate((len(keys), *size, 1 if self.gray else 3), np.uint8)
            nested.each_row(one, values, keys, images)
        except SampleError as error:
            raise SampleError(f"field {self.field!r}: {error}", error.row) from None
        return images


@dataclass(frozen=True)
class Batch:
    size: int | None
    global_size: int | None
    remainder: str | None
    collate: Map | None
    multiple_of: int

    def gather(self, columns: Columns, count: int, key: int, allocate: Allocate) -> Any:
        if self.collate is None:
            return nested.stack(refuse_none(columns), allocate)
        try:
            (batch,) = self.collate.apply([nested.rows(columns, count)], [key], allocate)
            return nested.plain(refuse_none([batch])[0], allocate)
        except SampleError as error:
            raise BatchError(str(error)) from error.__cause__

    def mark_valid(self, batch: Any, count: int, valid: int) -> Any:
        if self.remainder != "pad":
            return batch
        if not isinstance(batch, Mapping) or VALID in batch:
            found = "has one already" if isinstance(batch, Mapping) else "is not a dict"
            raise BatchError(
                f"remainder='pad' adds the field {VALID}, but this batch {found}. Map the "
                "samples to dicts without that field, or use remainder='drop'."
            )
        return {**batch, VALID: np.arange(count) < valid}


class BatchError(FeedlineError):
    """A whole batch is bad, and no one sample is known to be the cause."""


def refuse_none(columns: Any) -> Any:
    if isinstance(columns, list):
        for row, sample in enumerate(columns):
            if sample is None:
                raise SampleError("a function returned None. Make it return its result.", row)
    return columns
