"""Several datasets as one."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from feedline.core.errors import UsageError
from feedline.dataset.building import as_stream_beside
from feedline.dataset.dataset import Dataset
from feedline.order.mixing import MAX_PERIOD, whole_counts
from feedline.pipeline.pipeline import Joined, Pipeline


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of each dataset in turn. If one is a stream, so is the result."""
    pipelines = _parts("concat", datasets)
    for number, pipeline in enumerate(pipelines):
        if pipeline.endless:
            raise UsageError(
                f"concat's dataset {number} has no end. Add take(n), or call repeat after concat."
            )
    return Dataset(Pipeline(Joined(pipelines)))


def mix(datasets: Iterable[Dataset], weights: Iterable[float]) -> Dataset:
    """Samples of the datasets, interleaved in these proportions until one of them runs out."""
    pipelines = _parts("mix", datasets)
    given: list[Any] = list(weights) if isinstance(weights, Iterable) else []
    is_sound = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in given)
    if len(given) != len(pipelines) or not is_sound or not any(given):
        raise UsageError(
            f"weights={weights!r:.100} is not allowed. Pass a number for each of the "
            f"{len(pipelines)} datasets: none below 0, and some above."
        )
    if (counts := whole_counts([float(weight) for weight in given if weight])) is None:
        raise UsageError(
            f"weights={given} has one below 1 in {MAX_PERIOD:,} of their sum. Raise it, or make "
            "it 0."
        )
    used = tuple(pipeline for pipeline, weight in zip(pipelines, given, strict=True) if weight)
    return Dataset(Pipeline(Joined(used, counts)))


def _parts(name: str, datasets: Iterable[Dataset]) -> tuple[Pipeline, ...]:
    given = list(datasets) if isinstance(datasets, Iterable) else []
    if not given or not all(isinstance(dataset, Dataset) for dataset in given):
        raise UsageError(f"{name} needs a list of datasets, not {datasets!r:.100}.")
    pipelines = tuple(dataset._pipeline for dataset in given)
    for number, pipeline in enumerate(pipelines):
        if pipeline.batch:
            raise UsageError(f"{name}'s dataset {number} is batched. Call batch after {name}.")
    if not (streams := [pipeline.streaming for pipeline in pipelines if pipeline.streaming]):
        return pipelines
    if len(lanes := {streaming.lanes for streaming in streams}) > 1:
        raise UsageError(f"{name}'s streams have the lanes {lanes}. Give them all the same number.")
    return tuple(as_stream_beside(pipeline, streams[0]) for pipeline in pipelines)
