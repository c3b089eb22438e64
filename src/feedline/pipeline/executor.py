"""Runs a request. This one function makes every batch, in the trainer or on any worker."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.nested import Columns
from feedline.order.keys import Words, derive, root_key
from feedline.pipeline import seeding
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.reorder import stage_keys
from feedline.pipeline.request import Answer, Request, Step
from feedline.pipeline.source import Places
from feedline.pipeline.transform import BatchError, Transform, refuse_none


def run_here(pipeline: Pipeline, requests: Iterable[Request]) -> Iterator[Answer]:
    for request in requests:
        start = time.perf_counter()
        value = execute(pipeline, request, np.empty)
        yield Answer(value, time.perf_counter() - start, 0)


def execute(pipeline: Pipeline, request: Request, allocate: Allocate) -> Any:
    """Paths, a (count, digest) for each part, a batch, or with no step a list of samples."""
    try:
        if request.action == "list":
            return pipeline.source.list_parts()
        if request.action == "scan":
            return [pipeline.source.scan(part.path) for part in request.parts]
        while True:
            had_torch = seeding.torch_is_imported()
            with seeding.one_torch_thread():
                result = _read(pipeline, request, allocate)
            # A function that imports torch as it runs uses it before it can be seeded.
            if seeding.torch_is_imported() == had_torch:
                return result
    except FeedlineError:
        raise
    except OSError as error:
        raise FeedlineError(
            f"Cannot read {error.filename or describe(request)}: {error.strerror or error}. "
            "Check that it is there, and that the workers may read it."
        ) from error
    except Exception as error:
        raise FeedlineError(
            f"Making {describe(request)} raised {type(error).__name__}: {error}"
        ) from error


def describe(request: Request) -> str:
    """Name a request with what the trainer knows, which is not the samples' keys."""
    if request.action == "list":
        return "the list of files"
    if request.action == "scan":
        return f"the index of {request.parts[0].path or 'the source'}"
    places = Places(request.parts, np.frombuffer(request.records, np.uint64))
    shown = [places[row] for row in range(min(len(places), 4))]
    names = [f"{index} of {part.path}" if part.path else str(index) for part, index in shown]
    more = f" and {len(places) - len(shown)} more" if len(places) > len(shown) else ""
    samples = f"sample{'s' * (len(places) > 1)} {', '.join(names)}{more}"
    return f"batch {request.step.number} ({samples})" if request.step else samples


def _read(pipeline: Pipeline, request: Request, allocate: Allocate) -> Any:
    records = np.frombuffer(request.records, np.uint64)
    identities = (np.frombuffer(request.passes, np.uint64), records)
    places = Places(request.parts, records)
    try:
        columns = pipeline.source.read(places)
        columns = _transform(
            pipeline.sample_transforms, columns, request.seed, "sample", identities, allocate
        )
        if request.step is None:
            return nested.each_plain(refuse_none(nested.rows(columns, len(places))), allocate)
        return _make_batch(pipeline, columns, len(places), request.seed, request.step, allocate)
    except SampleError as error:
        name = pipeline.source.describe(*places[error.row])
        raise FeedlineError(f"In {name}: {error}") from error.__cause__
    except BatchError as error:
        raise FeedlineError(f"In {describe(request)}: {error}") from error.__cause__


def _make_batch(
    pipeline: Pipeline, columns: Columns, count: int, seed: int, step: Step, allocate: Allocate
) -> Any:
    assert pipeline.batch is not None
    identity = (step.pass_number, step.number, step.rank)
    key = derive(root_key(seed, "collate"), *identity).item() if pipeline.batch.collate else 0
    batch = pipeline.batch.gather(columns, count, key, allocate)
    batch = pipeline.batch.mark_valid(batch, count, step.valid)
    if not pipeline.step_transforms:
        return batch
    try:
        mapped = _transform(pipeline.step_transforms, [batch], seed, "step", identity, allocate)
        return nested.plain(refuse_none(mapped)[0], allocate)
    except SampleError as error:
        raise BatchError(str(error)) from error.__cause__


def _transform(
    stages: Sequence[Transform],
    columns: Columns,
    seed: int,
    scope: str,
    identities: Sequence[Words | int],
    allocate: Allocate,
) -> Columns:
    for stage, key in zip(stages, stage_keys(stages, seed, scope), strict=True):
        columns = stage.apply(columns, derive(key, *identities).tolist(), allocate)
    return columns
