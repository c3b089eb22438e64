"""Runs a request. This one class makes every sample and batch, in the trainer or on any worker."""

import contextlib
import itertools
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np

from feedline.code import seeding
from feedline.code.causes import redacted, summary
from feedline.core import nested, timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.values import plain_columns
from feedline.execution import indexes
from feedline.execution.batching import assemble, refuse_none, step_stages, transform_batch
from feedline.execution.caches import Key, Memory, hashed
from feedline.execution.evaluation import BadSampleError, Evaluation, Fetch
from feedline.execution.explaining import describe, explained
from feedline.execution.fetches import IndexedRecords, PulledRecords
from feedline.execution.measures import Measures
from feedline.execution.readers import Readers
from feedline.execution.siblings import Siblings
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import (
    CHUNK_BYTES,
    CHUNK_SECONDS,
    Block,
    Call,
    Chunk,
    Collate,
    Indexes,
    Listing,
    Measure,
    Pull,
    Request,
    Revision,
    Scan,
    Step,
    Trial,
)
from feedline.stages.stage import Keyed, Route
from feedline.storage.cache import small_tables
from feedline.storage.cache.mapped import surviving
from feedline.storage.identity import begin_run

T = TypeVar("T")
SoFar = Callable[[Block], None]

_OVERRUN = 4  # A chunk is cut short once it is so many times as slow or as large as is meant.


class Finish(Protocol):
    """Answers a request. As a chunk's batches are made, `so_far` gets each shorter answer."""

    def __call__(self, allocate: Allocate, so_far: SoFar = ...) -> Any: ...


class Executor:
    """If it `lends`, a block may view users' arrays: copy it before the next request is run."""

    def __init__(self, pipeline: Pipeline, *, lends: bool = False) -> None:
        self.pipeline, self._lends, self._siblings = pipeline, lends, Siblings(pipeline)
        self._memory, self._readers = Memory(pipeline.run_name), Readers()
        self._measures = Measures(self._siblings, self._memory)
        self._threads = ThreadPoolExecutor(2, "feedline-fetch")
        self._on_trial: tuple[Request, Evaluation] | None = None
        # How many of the stages after `batch` lie up to the last cache.
        numbered = enumerate(pipeline.step_transforms, 1)
        self._cached_steps = max((n for n, stage in numbered if stage.kept_under), default=0)
        self._reads_ahead = not pipeline.has_cache

    def begin(self, request: Request, *, early: bool = False) -> Finish:
        """If `early`, its remote reads start now, in a thread."""
        begin_run(self.pipeline.run_name, self.pipeline.commits)
        records = None
        if isinstance(request, Chunk):
            records = IndexedRecords(self._siblings, request)
            if early and self._reads_ahead and not request.together_bytes:
                rows = _rows_of_steps(request) or [np.arange(len(records.places))]
                records.start(self._threads, rows[0])

        def finish(allocate: Allocate, so_far: SoFar = lambda _: None) -> Any:
            if records and isinstance(request, Chunk) and len(request.steps) > 1:
                return self._batches(request, records, allocate, so_far)
            return _guarded(request, partial(self._answer, request, allocate, records))

        return finish

    def close(self) -> None:
        self._readers.close()
        self._memory.close()
        small_tables.close()

    def _answer(self, request: Request, allocate: Allocate, records: Fetch | None = None) -> Any:
        pipeline = self.pipeline
        match request:
            case Chunk() | Measure() | Pull():
                return self._block(request, self._evaluation(request, allocate, records))
            case Listing(route):
                return [tuple(part) for part in pipeline.source_at(route).list_parts()]
            case Revision(branch):
                from feedline.storage.remote import hub

                return hub.latest_commit(branch)
            case Scan(parts):
                return indexes.scan(pipeline.source_at(parts[0].source), request)
            case Indexes():
                return indexes.keep(request)
            case Collate(samples, seed, step):
                return Block(
                    [assemble(pipeline, pickle.loads(samples), seed, step, allocate)], 1, []
                )
            case Call(arguments):
                return pipeline.source_at(()).answer(arguments, pipeline.worker, allocate)
            case Trial():
                return self._trial(request, allocate)
        raise AssertionError("An Advance is answered by flows, which ask for chunks.")

    def _evaluation(
        self, request: Chunk | Measure | Pull, allocate: Allocate, records: Fetch | None = None
    ) -> Evaluation:
        siblings, tolerant = self._siblings, True
        if isinstance(request, Pull):
            records = PulledRecords(self.pipeline, request, self._readers, self._memory)
        else:
            if isinstance(request, Measure):
                (siblings, _), request = self._measures.what_runs(request), request.chunk
            records, tolerant = records or IndexedRecords(siblings, request), request.tolerant
        return Evaluation(siblings, records.places, records, self._memory, allocate, tolerant)

    def _stages(
        self, request: Chunk | Measure | Pull, evaluation: Evaluation
    ) -> tuple[Route, list[Keyed]]:
        """The pipeline whose samples a request wants, and that one's stages up to there."""
        if isinstance(request, Measure):
            return request.pipeline, self._measures.what_runs(request)[1]
        parts = evaluation.places.parts
        route = self.pipeline.workers_part(parts[0].source if parts else ())
        return route, evaluation.stages(route)

    def _block(self, request: Chunk | Measure | Pull, evaluation: Evaluation) -> Block:
        if isinstance(request, Measure):
            return self._measures.answer(request, evaluation)
        count = len(evaluation.places)
        if isinstance(request, Chunk) and request.steps:
            return self._batch(evaluation, np.arange(count), request.steps[0])
        route, stages = self._stages(request, evaluation)
        if self._lends and count == len(stages) == 1 and isinstance(request, Chunk):
            # A lone record's sample goes straight to the trainer.
            stages = [(stage.lending(), key) for stage, key in stages]
        prepare = partial(self._samples, evaluation, route, stages)
        return evaluation.fetch.answer(prepare, is_whole=bool(evaluation.doomed))

    def _samples(
        self, evaluation: Evaluation, route: Route, stages: list[Keyed], rows: Array
    ) -> Block:
        samples, faults = evaluation.run(route, stages, rows)
        allocate = None if self._lends else evaluation.allocate
        try:
            columns = plain_columns(refuse_none(samples.columns), allocate)
        except SampleError as error:
            raise evaluation.blame(samples, error) from error.__cause__
        origins = samples.rows.astype(np.int32).tobytes()
        return Block(columns, len(samples.rows), faults, origins=origins)

    def _batches(
        self, chunk: Chunk, records: IndexedRecords, allocate: Allocate, so_far: SoFar
    ) -> Block:
        """As many of a chunk's batches as come before an error or an overrun, and at least one."""
        if chunk.together_bytes:
            with contextlib.suppress(FeedlineError):  # A record is bad, or they are too large.
                return _guarded(chunk, partial(self._together, chunk, allocate))
        evaluation, rows = self._evaluation(chunk, allocate, records), _rows_of_steps(chunk)
        made, began, size = Block([], 0, []), time.perf_counter(), 0
        for number, step in enumerate(chunk.steps):
            if self._reads_ahead and number + 1 < len(rows):
                records.start(self._threads, rows[number + 1])
            try:
                one = _guarded(chunk, partial(self._batch, evaluation, rows[number], step))
            except FeedlineError:
                if not number:
                    raise
                break
            so_far(made := Block(made.columns + one.columns, number + 1, made.faults + one.faults))
            size += nested.rough_size(one.columns)
            if max((time.perf_counter() - began) / CHUNK_SECONDS, size / CHUNK_BYTES) > _OVERRUN:
                break
        return made

    def _together(self, chunk: Chunk, allocate: Allocate) -> Block:
        """Small records are read and parsed as one block, which spreads the cost of each file."""
        records = IndexedRecords(self._siblings, chunk, _OVERRUN * chunk.together_bytes)
        evaluation = self._evaluation(chunk, allocate, records)
        columns = evaluation.output((), np.arange(len(records.places))).columns
        batches, start, began = [], 0, time.perf_counter()
        with timing.Recording():  # One span will do for all of them.
            for step in chunk.steps:
                own = nested.copied(columns, slice(start, start := start + step.size), allocate)
                batches.append(assemble(self.pipeline, own, chunk.seed, step, allocate))
        timing.record("batching", "stacking", began)
        return Block(batches, len(batches), [])

    def _batch(self, evaluation: Evaluation, rows: Array, step: Step) -> Block:
        if not (cut := self._cached_steps):
            return _assembled(evaluation, rows, step)
        stages = step_stages(self.pipeline, evaluation.places.seed)
        stage, key = stages[cut - 1]
        assert stage.kept_under
        cache = self._memory.cache(*stage.kept_under, key)
        first = msgspec.structs.replace(step, pass_number=0)
        names = [evaluation.cache_key(row).name for row in rows.tolist()]
        keys = [Key(hashed(names, (step.number, 0, step.rank, step.valid, step.masked)))]
        (kept,) = cache.recall(keys)
        if kept is None:
            with cache.making():
                made = _assembled(evaluation.in_first_pass(), rows, first, until=cut - 1)
            if made.faults:
                return made
            (kept,) = cache.remember(keys, [made.columns])
        return Block([transform_batch(stages[cut:], kept[0], step, evaluation.allocate)], 1, [])

    def _trial(self, trial: Trial, allocate: Allocate) -> Any:
        request = trial.request
        if not isinstance(request, Chunk | Measure | Pull):
            return self._answer(request, allocate) if trial.row is None else 0
        if self._on_trial is None or self._on_trial[0] != request:
            self._on_trial = (request, self._evaluation(request, np.empty))
        evaluation = replace(self._on_trial[1], doomed=trial.doomed)
        if trial.row is None:
            return self._block(request, replace(evaluation, allocate=allocate))
        if trial.row >= 0:
            if isinstance(request, Chunk) and self._cached_steps:
                evaluation = evaluation.in_first_pass()
            rows = np.array([trial.row])
            if trial.doomed:  # This raises, with the sample's name.
                replace(evaluation, tolerant=False).run((), [], rows)
            with contextlib.suppress(BadSampleError):  # Only a crash matters here.
                evaluation.through(*self._stages(request, evaluation), rows)
        return len(evaluation.places)


def initialise(pipeline: Pipeline) -> None:
    """Run the loader's `worker_init` in this process, whose own generators it must not seed."""
    if pipeline.worker_init is None:
        return
    try:
        with seeding.globals_restored():
            pipeline.worker_init()
    except Exception as error:
        raise FeedlineError(
            f"worker_init raised {summary(error)}. Fix that function."
        ) from redacted(error)


def batch_here(pipeline: Pipeline, samples: nested.Columns, seed: int, step: Step) -> Any:
    """A batch from samples that the trainer has, made as a worker would."""
    with explained(lambda: f"batch {step.number}"):
        return seeding.as_on_a_worker(lambda: assemble(pipeline, samples, seed, step, np.empty))


def _assembled(evaluation: Evaluation, rows: Array, step: Step, until: int | None = None) -> Block:
    samples, faults = evaluation.run((), evaluation.stages(()), rows)
    if faults:
        return Block([None], 1, faults)  # The planner asks again, with others in their place.
    pipeline, seed = evaluation.pipeline, evaluation.places.seed
    blame = partial(evaluation.blame, samples)
    batch = assemble(pipeline, samples.columns, seed, step, evaluation.allocate, blame, until)
    return Block([batch], 1, [])


def _guarded(request: Request, work: Callable[[], T]) -> T:
    with explained(partial(describe, request)):
        return seeding.as_on_a_worker(partial(seeding.with_retries, partial(surviving, work)))


def _rows_of_steps(chunk: Chunk) -> list[Array]:
    bounds = itertools.accumulate((step.size for step in chunk.steps), initial=0)
    return [np.arange(start, stop) for start, stop in itertools.pairwise(bounds)]
