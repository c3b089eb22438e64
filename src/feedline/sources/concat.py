"""Datasets, one after another."""

from collections.abc import Iterable

from feedline.core.errors import UsageError
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.pipeline import Joined, Pipeline


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The samples of each dataset in turn. They must be all indexed, or all streams."""
    given = list(datasets) if isinstance(datasets, Iterable) else []
    if not given or not all(isinstance(dataset, Dataset) for dataset in given):
        raise UsageError(f"concat needs a list of datasets, not {datasets!r:.100}.")
    pipelines = tuple(dataset._pipeline for dataset in given)
    for number, pipeline in enumerate(pipelines):
        if pipeline.batch:
            raise UsageError(f"concat's dataset {number} is batched. Call batch after concat.")
        if pipeline.endless:
            raise UsageError(
                f"concat's dataset {number} has no end. Add take(n), or call repeat after concat."
            )
    streams = [pipeline.streaming for pipeline in pipelines if pipeline.streaming]
    if 0 < len(streams) < len(pipelines):
        raise UsageError(
            f"concat got {len(streams)} streams among {len(pipelines)} datasets. Pass stream=True "
            "to all of their sources, or to none."
        )
    if len(lanes := {streaming.lanes for streaming in streams}) > 1:
        raise UsageError(f"concat's streams have the lanes {lanes}. Give them all the same number.")
    return Dataset(Pipeline(Joined(pipelines)))
