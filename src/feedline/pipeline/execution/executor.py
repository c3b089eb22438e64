"""Runs a request. This one class makes every sample, in the trainer or on any worker."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.values import plain_columns
from feedline.order.keys import derive
from feedline.pipeline import seeding
from feedline.pipeline.batching import Keyed, gather, refuse_none, transform_batch
from feedline.pipeline.execution.evaluation import (
    BadSampleError,
    Evaluation,
    Samples,
    keyed_transforms,
)
from feedline.pipeline.execution.explaining import describe, explained
from feedline.pipeline.execution.fetches import IndexedRecords, PulledRecords
from feedline.pipeline.execution.memory import Key, Memory, hashed
from feedline.pipeline.execution.readers import Readers
from feedline.pipeline.packing import Census
from feedline.pipeline.pipeline import Pipeline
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
    Series,
    Step,
    Trial,
)
from feedline.pipeline.transform import Cache, Lookup
from feedline.storage.identity import begin_run
from feedline.storage.mapped import surviving

Records = IndexedRecords | PulledRecords
Evaluate = Callable[[Evaluation], tuple[Samples, list[Fault]]]


class Executor:
    """If it `lends`, a block may view users' arrays: copy it before the next request is run."""

    def __init__(self, pipeline: Pipeline, *, lends: bool = False) -> None:
        self._pipeline, self._lends = pipeline, lends
        self._memory, self._readers = Memory(pipeline.run_name), Readers()
        self._threads = ThreadPoolExecutor(2, "feedline-fetch")
        self._on_trial: tuple[Request, Records] | None = None

    def begin(self, request: Request, *, early: bool = False) -> Callable[[Allocate], Any]:
        """A call that answers a request. If `early`, its remote reads start now, in a thread."""
        begin_run(self._pipeline.run_name)
        records = None
        if early and isinstance(request, Read | Measure) and not self._pipeline.has_cache:
            records = IndexedRecords(self._pipeline, _read_of(request))
            records.start(self._threads)

        def finish(allocate: Allocate) -> Any:
            answer = functools.partial(self._answer, request, records, allocate, {})
            with explained(lambda: describe(request)):
                work = functools.partial(seeding.with_retries, lambda: surviving(answer))
                return seeding.as_on_a_worker(work)

        return finish

    def close(self) -> None:
        self._readers.close()
        self._memory.close()

    def _answer(
        self,
        request: Request,
        records: Records | None,
        allocate: Allocate,
        doomed: Mapping[int, str],
    ) -> Any:
        if isinstance(request, Listing):
            return [tuple(part) for part in self._pipeline.source_at(request.source).list_parts()]
        if isinstance(request, Scan):
            source = self._pipeline.source_at(request.parts[0].source)
            return source.scan(request.parts, costly=request.costly)
        if isinstance(request, Trial):
            return self._trial(request, allocate)
        if isinstance(request, Series):
            return self._series(request, allocate)
        records = records or self._records(request)
        evaluation = Evaluation(self._pipeline, records.places, records, self._memory, allocate)
        tolerant = isinstance(request, Pull) or _read_of(request).tolerant

        def evaluate(evaluation: Evaluation) -> tuple[Samples, list[Fault]]:
            route, stages = self._stages(request)
            if self._lends and len(evaluation.places) == 1 and _is_block(request):
                stages = _uncopied(stages)
            return evaluation.run(route, stages, tolerant, doomed)

        if isinstance(request, Measure):
            return _measured(*evaluate(evaluation))
        if isinstance(request, Read) and request.step:
            return self._batch(request, request.step, evaluation, evaluate)
        block = _block(evaluation, evaluate, None if self._lends else allocate)
        if isinstance(records, PulledRecords):
            return block._replace(checksum=records.checksum, is_last=records.is_last)
        return block

    def _records(self, request: Read | Measure | Pull) -> Records:
        if isinstance(request, Pull):
            return PulledRecords(self._pipeline, request, self._readers, self._memory)
        return IndexedRecords(self._pipeline, _read_of(request))

    def _stages(self, request: Read | Measure | Pull) -> tuple[Route, list[Keyed]]:
        """The pipeline whose samples a request wants, and that one's stages up to there."""
        if not isinstance(request, Measure):
            parts = [request.part] if isinstance(request, Pull) else request.parts
            route = self._pipeline.workers_part(parts[0].source if parts else ())
            return route, keyed_transforms(self._pipeline, route, request.seed)
        route, seed = request.pipeline, request.read.seed
        order = self._pipeline.at(route).sample_order
        keep, key = order[request.stage], stage_keys(order, seed, "order", route)[request.stage]
        assert isinstance(keep, Keep)
        transforms, stages, done = keyed_transforms(self._pipeline, route, seed), [], 0
        for number, (test, after) in enumerate(keep.tests):
            stages += [*transforms[done:after], (test, derive(key, number))]
            done = after
        return route, [*stages, (Cache(keep.name, keep.digest), key)] if keep.name else stages

    def _trial(self, trial: Trial, allocate: Allocate) -> Any:
        request = trial.request
        if not isinstance(request, Read | Measure | Pull):
            return self._answer(request, None, allocate, {}) if trial.row is None else 0
        if self._on_trial is None or self._on_trial[0] != request:
            self._on_trial = (request, self._records(request))
        records = self._on_trial[1]
        if trial.row is None:
            return self._answer(request, records, allocate, trial.doomed)
        if trial.row >= 0:
            evaluation = Evaluation(self._pipeline, records.places, records, self._memory, np.empty)
            if isinstance(request, Read) and self._cached_steps():
                evaluation = evaluation.in_first_pass()
            if trial.doomed:
                evaluation.run((), [], False, trial.doomed)  # It raises, with the sample's name.
            with contextlib.suppress(BadSampleError):  # Only a crash matters here.
                evaluation.through(*self._stages(request), np.array([trial.row]))
        return len(records.places)

    def _cached_steps(self) -> int:
        """How many of the stages after `batch` lie up to the last cache."""
        stages = self._pipeline.step_transforms
        return max((n + 1 for n, stage in enumerate(stages) if isinstance(stage, Cache)), default=0)

    def _batch(self, read: Read, step: Step, evaluation: Evaluation, evaluate: Evaluate) -> Block:
        transforms, cut = self._pipeline.step_transforms, self._cached_steps()
        stages = list(zip(transforms, stage_keys(transforms, read.seed, "step"), strict=True))
        if cut:
            block = self._cached_batch(step, evaluation, evaluate, stages[:cut])
        else:
            block = _gathered(step, evaluation, evaluate)
        if block.faults:
            return block
        batch = transform_batch(stages[cut:], block.columns, step, evaluation.allocate)
        return block._replace(columns=batch)

    def _series(self, series: Series, allocate: Allocate) -> Block:
        read, batch = series.read, self._pipeline.batch
        assert batch is not None
        records = IndexedRecords(self._pipeline, read, series.max_bytes)
        evaluation = Evaluation(self._pipeline, records.places, records, self._memory, allocate)
        columns = evaluation.output((), np.arange(len(records.places))).columns
        batches, start = [], 0
        for step, size in zip(series.steps, series.sizes, strict=True):
            own = nested.copied(columns, slice(start, start := start + size), allocate)
            batches.append(gather(batch, own, size, read.seed, step, allocate))
        return Block(batches, len(batches), [])

    def _cached_batch(
        self,
        step: Step,
        evaluation: Evaluation,
        evaluate: Evaluate,
        stages: list[Keyed],
    ) -> Block:
        stage, key = stages[-1]
        assert isinstance(stage, Cache)
        cache, step = self._memory.cache(stage, key), msgspec.structs.replace(step, pass_number=0)
        records = [evaluation.cache_key(row).name for row in range(len(evaluation.places))]
        keys = [Key(hashed(records, step))]
        (block,) = cache.recall(keys)
        if block is None:
            with cache.making():
                block = _gathered(step, evaluation.in_first_pass(), evaluate)
                if block.faults:
                    return block
                batch = transform_batch(stages[:-1], block.columns, step, np.empty)
            (block,) = cache.remember(keys, [(batch, *block[1:])])
        return Block(*block)


def _read_of(request: Read | Measure) -> Read:
    return request.read if isinstance(request, Measure) else request


def _is_block(request: Request) -> bool:
    return isinstance(request, Read) and request.step is None


def _uncopied(stages: list[Keyed]) -> list[Keyed]:
    """For a lone record, whose sample goes straight to the trainer."""
    match stages:
        case [(Lookup() as stage, key)]:
            return [(replace(stage, lends=True), key)]
    return stages


def _measured(kept: Samples, faults: list[Fault]) -> Block:
    """The rows that are left, their lengths, and for `pack` a census of their fields."""
    pairs = [value if isinstance(value, tuple) else (value, {}) for value in kept.listed()]
    census = Census()
    for _, fields in pairs:
        census.add(fields)
    lengths = np.array([length for length, _ in pairs], float)
    counts = {name: tuple(count) for name, count in census.items()}
    return Block((kept.rows, lengths, counts), len(pairs), faults)


def _gathered(step: Step, evaluation: Evaluation, evaluate: Evaluate) -> Block:
    samples, faults = evaluate(evaluation)
    if faults:
        return Block(None, 0, faults)  # The planner asks again, with others in their place.
    batch, size, seed = evaluation.pipeline.batch, len(samples.rows), evaluation.places.seed
    assert batch is not None
    try:
        return Block(
            gather(batch, samples.columns, size, seed, step, evaluation.allocate), size, []
        )
    except SampleError as error:
        raise evaluation.blame(samples, error) from error.__cause__


def _block(evaluation: Evaluation, evaluate: Evaluate, allocate: Allocate | None) -> Block:
    samples, faults = evaluate(evaluation)
    try:
        columns = plain_columns(refuse_none(samples.columns), allocate)
    except SampleError as error:
        raise evaluation.blame(samples, error) from error.__cause__
    return Block(columns, len(samples.rows), faults)
