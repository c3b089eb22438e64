"""From a step's samples to its batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from feedline.core import nested, timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import BatchError, SampleError
from feedline.core.nested import Columns
from feedline.core.padding import VALID, padded
from feedline.core.stacking import stack
from feedline.core.values import plain
from feedline.order.keys import derive, root_key
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Step
from feedline.stages.map import Map
from feedline.stages.packed_rows import as_filler, completed
from feedline.stages.reorder import keyed
from feedline.stages.stage import Keyed, Stage


def assemble(
    pipeline: Pipeline,
    samples: Columns,
    seed: int,
    step: Step,
    allocate: Allocate,
    blame: Callable[[SampleError], Exception] = lambda e: BatchError(f"row {e.row}: {e}"),
    until: int | None = None,
) -> Any:
    """Stack or collate, and run the stages after `batch`, or those `until` a cache."""
    batch, count, valid = pipeline.batch, step.size, None
    assert batch is not None
    if batch.remainder == "pad" or step.masked is not None:
        valid = np.arange(count) < step.valid
        valid[list(step.masked or ())] = False
    try:
        if batch.filler is not None:
            samples = completed(samples, allocate)
            if valid is not None and not valid.all():
                rows = zip(nested.rows(samples, count), valid, strict=True)
                samples = [
                    row if is_real else as_filler(row, batch.filler) for row, is_real in rows
                ]
        if batch.collate is None:
            start, padding = perf_counter(), (batch.pad or {}, batch.length_axis, batch.alignment)
            samples = padded(refuse_none(samples), count, *padding, allocate)
            made = stack(samples, allocate)
            timing.record("batching", "stacking", start)
        else:
            batch.check(samples := nested.rows(samples, count))
            made = _collated(pipeline, batch.collate, samples, seed, step, allocate)
    except SampleError as error:  # A row does not fit with the others.
        raise blame(error) from error.__cause__
    made = made if valid is None else _marked(made, valid, batch.collate)
    return transform_batch(step_stages(pipeline, seed)[:until], made, step, allocate)


def step_stages(pipeline: Pipeline, seed: int) -> list[Keyed]:
    stages = pipeline.step_transforms
    return keyed(stages, seed, "step") if stages else []


def _collated(
    pipeline: Pipeline, collate: Map, samples: list[Any], seed: int, step: Step, allocate: Allocate
) -> Any:
    stages = [(collate, root_key(seed, "collate"))]
    if collate.function is not list:
        return transform_batch(stages, samples, step, allocate)
    # The plain list that detection models take can hand over a decoder's arrays as they are.
    fields = pipeline.sample_transforms[-1].makes if pipeline.sample_transforms else ()
    new = [new_arrays(sample, fields) for sample in samples]
    rest = [s | dict.fromkeys(own) if own else s for s, own in zip(samples, new, strict=True)]
    made = transform_batch(stages, rest, step, allocate)
    return [sample | own if own else sample for sample, own in zip(made, new, strict=True)]


def new_arrays(sample: Any, made: Sequence[str | int]) -> dict[Any, Array]:
    """In the fields that the last stage `makes`. They are the sample's own, and need no copy."""
    found = sample if type(sample) is dict else {}
    return {name: found[name] for name in made if type(found.get(name)) is np.ndarray}


def _marked(batch: Any, valid: Array, collate: Map | None) -> Any:
    if collate and collate.function is list:
        return list(map(with_valid, batch, valid.tolist()))
    if collate and not isinstance(batch, Mapping):
        raise BatchError(
            f"remainder='pad' and on_error='mask' add the field {VALID}, but collate returned "
            f"a {type(batch).__name__}, which is not a dict. Make collate return a dict, or "
            "leave out remainder='pad' and use on_error='replace'."
        )
    return with_valid(batch, valid)


def transform_batch(stages: Sequence[Keyed], batch: Any, step: Step, allocate: Allocate) -> Any:
    if not stages:
        return batch
    try:
        for number, (stage, key) in enumerate(stages, 1):
            stage = stage.lending() if number == len(stages) else stage
            keys = derive(key, step.pass_number, step.number, step.rank).tolist()
            start = perf_counter()
            (result,) = refuse_none(nested.rows(stage.apply([batch], keys, allocate), 1))
            timing.record(*stage.purpose(), start)
            valid = _marks(batch)  # Unless they were popped.
            batch = result if valid is None else _still_marked(result, valid, stage)
        return batch if all(stage.holds_nothing for stage, _ in stages) else plain(batch, allocate)
    except SampleError as error:
        raise BatchError(str(error)) from error.__cause__


def _marks(batch: Any) -> Any:
    """A dict has them in one field, and a list of samples in each of those. Otherwise None."""
    if isinstance(batch, list) and all(isinstance(s, Mapping) and VALID in s for s in batch):
        return [sample[VALID] for sample in batch] or None
    return batch.get(VALID) if isinstance(batch, Mapping) else None


def _still_marked(result: Any, valid: Any, stage: Stage) -> Any:
    """Padding and stand-ins would otherwise pass for samples."""
    if _marks(result) is not None or (isinstance(result, list) and not result):
        return result
    valid, leaves = np.asarray(valid), list(_leaves(result))
    if isinstance(result, Mapping):
        sizes = {len(leaf) for leaf in leaves}
        is_sifted = len(valid) not in sizes and valid.sum() in sizes
        return {**result, VALID: valid[valid] if is_sifted else valid}
    if any(getattr(leaf, "ndim", 0) == 1 and leaf.tolist() == valid.tolist() for leaf in leaves):
        return result
    raise BatchError(
        f"{stage.purpose()[1]} returned {nested.describe(result)}, which leaves no place for "
        f"{VALID}, so padding would pass for samples. Return a dict, or take the field out with "
        f"batch.pop({VALID!r}) and use it."
    )


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The values in a batch that have rows."""
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part, nested.deeper(depth))
    elif isinstance(value, list):
        yield from (value, *(part for part in value if getattr(part, "ndim", None)))
    elif getattr(value, "ndim", None):
        yield value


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
