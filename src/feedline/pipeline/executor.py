"""Runs a request. This one class makes every sample, in the trainer or on any worker."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.pipeline import seeding
from feedline.pipeline.batching import Keyed, gather, refuse_none, transform_batch
from feedline.pipeline.evaluation import BadSampleError, Evaluation, Samples, keyed_transforms
from feedline.pipeline.explaining import describe, explained
from feedline.pipeline.fetches import IndexedRecords, PulledRecords
from feedline.pipeline.memory import Memory, hashed, recall, remember
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.readers import Readers
from feedline.pipeline.reorder import Keep, stage_keys
from feedline.pipeline.request import (
    Block,
    Fault,
    Listing,
    Measure,
    Pull,
    Read,
    Request,
    Route,
    Scan,
    Step,
)
from feedline.pipeline.transform import Cache


class Executor:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._memory, self._readers = Memory(pipeline.run_name), Readers()
        self._threads = ThreadPoolExecutor(2, "feedline-fetch")

    def begin(self, request: Request, *, early: bool = False) -> Callable[[Allocate], Any]:
        """A call that answers a request. If `early`, its remote reads start now, in a thread."""
        read = request.read if isinstance(request, Measure) else request
        records = IndexedRecords(self._pipeline, read) if isinstance(read, Read) else None
        if early and records and not self._pipeline.has_cache:  # A cache may spare the reads.
            records.start(self._threads)

        def finish(allocate: Allocate) -> Any:
            with explained(lambda: describe(request)):
                return seeding.as_on_a_worker(lambda: self._answer(request, records, allocate))

        return finish

    def close(self) -> None:
        self._readers.close()
        self._memory.close()

    def _answer(self, request: Request, records: IndexedRecords | None, allocate: Allocate) -> Any:
        if isinstance(request, Listing):
            return [tuple(part) for part in self._pipeline.source_at(request.source).list_parts()]
        if isinstance(request, Scan):
            source = self._pipeline.source_at(request.parts[0].source)
            return source.scan(request.parts, costly=request.costly)
        if isinstance(request, Pull):
            return self._pull(request, allocate)
        assert records is not None
        evaluation = self._evaluation(records, allocate)
        if isinstance(request, Measure):
            return self._measure(request, evaluation)
        if request.step is None:
            return _block(evaluation, request.tolerant)
        return self._batch(request, request.step, evaluation)

    def _measure(self, request: Measure, evaluation: Evaluation) -> Block:
        route, seed = request.pipeline, request.read.seed
        order = self._pipeline.at(route).sample_order
        keep, key = order[request.stage], stage_keys(order, seed, "order", route)[request.stage]
        assert isinstance(keep, Keep)
        stages: list[Keyed] = keyed_transforms(self._pipeline, route, seed)[: keep.transforms]
        stages += [(keep.predicate, key), *([(Cache(keep.name), key)] if keep.name else [])]
        verdicts, faults = _evaluate(evaluation, request.read.tolerant, route, stages)
        kept = verdicts.rows[np.array(verdicts.columns, bool)]
        return Block(kept, len(kept), faults)

    def _batch(self, request: Read, step: Step, evaluation: Evaluation) -> Block:
        transforms = self._pipeline.step_transforms
        stages = list(zip(transforms, stage_keys(transforms, request.seed, "step"), strict=True))
        cut = max((n + 1 for n, s in enumerate(transforms) if isinstance(s, Cache)), default=0)
        if cut:
            block = self._cached_batch(request, step, evaluation, stages[:cut])
        else:
            block = self._gathered(request, step, evaluation)
        if block.faults:
            return block
        batch = transform_batch(stages[cut:], block.columns, step, evaluation.allocate)
        return block._replace(columns=batch)

    def _gathered(self, request: Read, step: Step, evaluation: Evaluation) -> Block:
        assert self._pipeline.batch is not None
        samples, faults = _evaluate(evaluation, request.tolerant)
        if faults:
            return Block(None, 0, faults)  # The planner asks again, with others in their place.
        size, allocate = len(samples.rows), evaluation.allocate
        try:
            batch = gather(
                self._pipeline.batch, samples.columns, size, request.seed, step, allocate
            )
        except SampleError as error:
            raise evaluation.blame(samples, error) from error.__cause__
        return Block(batch, size, [])

    def _cached_batch(
        self, request: Read, step: Step, evaluation: Evaluation, stages: list[Keyed]
    ) -> Block:
        stage, key = stages[-1]
        assert isinstance(stage, Cache)
        store, step = self._memory.store(stage, key), msgspec.structs.replace(step, pass_number=0)
        name = hashed([part.digest for part in request.parts], request.records, step)
        (block,) = recall(store, [name])
        if block is None:
            block = self._gathered(request, step, evaluation.in_first_pass())
            if not block.faults:
                batch = transform_batch(stages[:-1], block.columns, step, np.empty)
                (block,) = remember(store, [name], [block._replace(columns=batch)])
        return Block(*block)

    def _pull(self, pull: Pull, allocate: Allocate) -> Block:
        records = PulledRecords(self._pipeline, pull, self._readers, self._memory)
        block = _block(self._evaluation(records, allocate), pull.tolerant)
        return block._replace(checksum=records.checksum, is_last=records.is_last)

    def _evaluation(
        self, records: IndexedRecords | PulledRecords, allocate: Allocate
    ) -> Evaluation:
        return Evaluation(self._pipeline, records.places, records, self._memory, allocate)


def _evaluate(
    evaluation: Evaluation, tolerant: bool, route: Route = (), stages: list[Keyed] | None = None
) -> tuple[Samples, list[Fault]]:
    """All rows as one block, which is fastest, and a sample at a time only if one is bad."""
    rows = np.arange(len(evaluation.places))
    stages = stages or keyed_transforms(evaluation.pipeline, route, evaluation.places.seed)
    try:
        return evaluation.through(route, stages, rows), []
    except BadSampleError:
        if not tolerant:
            raise
    careful = replace(evaluation, faults=[])
    samples = careful.through(route, stages, rows)
    return samples, [
        Fault(row, int(np.searchsorted(samples.rows, row)), name, message)
        for (row, *_), name, message in sorted(careful.faults or ())
    ]


def _block(evaluation: Evaluation, tolerant: bool) -> Block:
    if not len(evaluation.places):
        return Block([], 0, [])
    samples, faults = _evaluate(evaluation, tolerant)
    try:
        columns = nested.plain_columns(refuse_none(samples.columns), evaluation.allocate)
    except SampleError as error:
        raise evaluation.blame(samples, error) from error.__cause__
    return Block(columns, len(samples.rows), faults)
