"""From a step's samples to its batch: on a worker, or for a stream in the trainer."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from feedline.core import nested, timing
from feedline.core.buffers import Allocate
from feedline.core.errors import BatchError, SampleError
from feedline.core.nested import Columns
from feedline.core.padding import axis_of, padded
from feedline.core.stacking import stack
from feedline.core.values import plain
from feedline.order.keys import Words, derive, root_key
from feedline.pipeline.lengths import Buckets
from feedline.pipeline.packing import as_filler
from feedline.pipeline.request import Step
from feedline.pipeline.transform import Batch, Transform

VALID = "__valid__"

Keyed = tuple[Transform, Words]  # A stage, with its random key.


def gather(
    batch: Batch, columns: Columns, count: int, seed: int, step: Step, allocate: Allocate
) -> Any:
    """Stack or collate. A `SampleError` blames a row that does not fit with the others."""
    valid = None
    if batch.remainder == "pad" or step.masked is not None:
        valid = np.arange(count) < step.valid
        valid[list(step.masked or ())] = False
        if batch.is_packed and not valid.all():
            rows = zip(nested.rows(columns, count), valid, strict=True)
            columns = [row if is_valid else as_filler(row) for row, is_valid in rows]
    if batch.collate is None:
        start = perf_counter()
        columns = padded(refuse_none(columns), count, batch.pad or {}, batch.length_axis, allocate)
        result = stack(columns, allocate)
        timing.record("batching", "stacking", start)
    else:
        samples = nested.rows(columns, count)
        if isinstance(batch, Buckets) and isinstance(field := batch.length.of, str | int):
            values = [nested.field_of(sample, field) for sample in samples]
            axis_of(values, str(field), batch.length_axis)  # It may have been measured wrongly.
        collate = [(batch.collate, root_key(seed, "collate"))]
        result = transform_batch(collate, samples, step, allocate)
    return result if valid is None else with_valid(result, valid)


def transform_batch(stages: Sequence[Keyed], batch: Any, step: Step, allocate: Allocate) -> Any:
    if not stages:
        return batch
    block: Any = [batch]
    try:
        for stage, key in stages:
            keys = derive(key, step.pass_number, step.number, step.rank).tolist()
            start = perf_counter()
            block = stage.apply(block, keys, allocate)
            timing.record(*stage.purpose(), start)
        return plain(refuse_none(nested.rows(block, 1))[0], allocate)
    except SampleError as error:
        raise BatchError(str(error)) from error.__cause__


def with_valid(value: Any, valid: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping) or VALID in value:
        found = "has one already" if isinstance(value, Mapping) else "is not a dict"
        raise BatchError(
            f"remainder='pad' and on_error='mask' add the field {VALID}, but this {found}. Map "
            "the samples to dicts without that field, or use 'drop' or 'replace'."
        )
    return {**value, VALID: valid}


def refuse_none(columns: Any) -> Any:
    if isinstance(columns, list):
        for row, sample in enumerate(columns):
            if sample is None:
                raise SampleError("a function returned None. Make it return its result.", row)
    return columns
