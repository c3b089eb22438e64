"""Several datasets as one."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from feedline.core.errors import UsageError
from feedline.dataset.dataset import Dataset
from feedline.order.mixing import MAX_PERIOD, whole_counts
from feedline.pipeline.kinds import pipeline_of
from feedline.pipeline.pipeline import UNROLLED, Joined, Pipeline
from feedline.stages.mix import Weights


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets, so that the samples of each come in turn.

    Args:
        datasets: The datasets, each with its own stages. If one is a stream, so is the result.
    """
    pipelines = _parts("concat", datasets)
    for number, pipeline in enumerate(pipelines):
        if pipeline.endless:
            raise UsageError(
                f"concat's dataset {number} has no end. Add take(n), or call repeat after concat."
            )
    return Dataset(pipeline_of(Joined(pipelines)))


def mix(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    weights: Iterable[Any] | Mapping[str, float],
    *,
    by: str | None = None,
) -> Dataset:
    """Interleave several datasets in given proportions.

    A pass ends when the first dataset runs out. Add `repeat()` for a mix without end.

    Args:
        datasets: A list of datasets, or a dict that names them. With names, `Loader.stats` reports
            on each part, and a run can resume with other weights.
        weights: A number for each dataset, as a list or a dict. It may also be a schedule such as
            `[(0, first), (1_000_000, second)]`, in which each set of weights applies from that
            count on.
        by: What the weights and the schedule count. The default is `"samples"`. The name of a
            field, such as `"tokens"`, counts that field's length, or the number that it holds. A
            mix that is packed must state this.
    """
    if not (by is None or (isinstance(by, str) and by)):
        raise UsageError(f"by={by!r} is not allowed. Pass a field's name, or 'samples'.")
    names = list(datasets) if isinstance(datasets, Mapping) else []
    if not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"mix got the names {names!r:.100}. Name each part with a string.")
    pipelines = _parts("mix", datasets.values() if isinstance(datasets, Mapping) else datasets)
    schedule = [(at, _listed(each, names, len(pipelines))) for at, each in _phases(weights)]
    by_samples = by in (None, "samples")
    if by_samples and not names and len(schedule) == 1:
        first = schedule[0][1]
        used = tuple(pipeline for pipeline, weight in zip(pipelines, first, strict=True) if weight)
        counts = _counts([weight for weight in first if weight])
        return Dataset(pipeline_of(Joined(used, Weights(((0, counts),), by=by))))
    phases = tuple((at, _counts(each) if by_samples else _shares(each)) for at, each in schedule)
    if not by_samples:  # No order can say which sample comes next without their lengths.
        pipelines = tuple(pipeline.as_stream(cause="mix") for pipeline in pipelines)
    names = names or list(map(str, range(len(pipelines))))
    return Dataset(pipeline_of(Joined(pipelines, Weights(phases, tuple(names), by))))


def _phases(weights: Any) -> list[tuple[int, Any]]:
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable):
        return [(0, weights)]
    given = list(weights)
    if not (given and all(isinstance(each, tuple | list) and len(each) == 2 for each in given)):
        return [(0, given)]
    starts = [start for start, _ in given]
    are_whole = all(isinstance(start, Real) and float(start).is_integer() for start in starts)
    if not (are_whole and starts[0] == 0 and all(a < b for a, b in itertools.pairwise(starts))):
        raise UsageError(
            f"A schedule's starts are {starts!r:.100}. Pass whole numbers that rise from 0, as in "
            "[(0, first), (2_000_000_000, second)]."
        )
    return [(int(start), each) for start, each in given]


def _listed(weights: Any, names: list[str], count: int) -> list[float]:
    if isinstance(weights, Mapping) and set(weights) != set(names):
        raise UsageError(
            f"The weights are for {list(weights)!r:.200}, but the parts are {names or 'a list'}. "
            "Pass dicts with the same names, and 0 for a part to leave out."
        )
    given: list[Any] = list(weights) if isinstance(weights, Iterable) else []
    given = [weights[name] for name in names] if isinstance(weights, Mapping) else given
    is_sound = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in given)
    if len(given) != count or not is_sound or not any(given):
        raise UsageError(
            f"weights={weights!r:.100} is not allowed. Pass a number for each of the {count} "
            "datasets: none below 0, and some above."
        )
    return list(map(float, given))


def _counts(weights: list[float]) -> tuple[int, ...]:
    if (counts := whole_counts(weights)) is None:
        raise UsageError(
            f"weights={weights} has one below 1 in {MAX_PERIOD:,} of their sum. Raise it, or make "
            "it 0."
        )
    return counts


def _shares(weights: list[float]) -> tuple[float, ...]:
    """Rounded, so that 6 and 4 are the same as 0.6 and 0.4, and in whatever order."""
    total = math.fsum(weights)
    return tuple(float(f"{weight / total:.12g}") for weight in weights)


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
    # Indexed data is read as the stream is, in the same lanes.
    alike = replace(streams[0], block_size=min(streams[0].block_size, UNROLLED.block_size))
    return tuple(pipeline.as_stream(alike) for pipeline in pipelines)
