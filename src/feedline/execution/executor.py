"""Runs a request. This one class makes every sample and batch, in the trainer or on any worker."""

import contextlib
import functools
import itertools
import pickle
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

import msgspec
import numpy as np

from feedline.code import seeding
from feedline.code.causes import redacted, summary
from feedline.core import limits, nested, timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.values import plain_columns
from feedline.execution import indexes
from feedline.execution.batching import assemble, refuse_none, step_stages, transform_batch
from feedline.execution.caches import Key, Memory, hashed
from feedline.execution.evaluation import BadSampleError, Evaluation, Fetch
from feedline.execution.explaining import describe, explained
from feedline.execution.fetches import IndexedRecords, PulledRecords
from feedline.execution.measures import KeptMeasures
from feedline.execution.readers import Readers
from feedline.execution.siblings import Siblings
from feedline.order.keys import derive
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import (
    CHUNK_BYTES,
    CHUNK_SECONDS,
    Advance,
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
from feedline.stages.cache import Cache
from feedline.stages.measure import Keep
from feedline.stages.packed_rows import Census
from feedline.stages.reorder import keyed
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
        self._threads = ThreadPoolExecutor(2, "feedline-fetch")
        self._on_trial: tuple[Request, Fetch] | None = None
        # How many of the stages after `batch` lie up to the last cache.
        numbered = enumerate(pipeline.step_transforms, 1)
        self._cached_steps = max((n for n, stage in numbered if stage.kept_under), default=0)
        self._reads_ahead = not pipeline.has_cache

    def begin(self, request: Request, *, early: bool = False) -> Finish:
        """If `early`, its remote reads start now, in a thread."""
        begin_run(self.pipeline.run_name, self.pipeline.commits)
        records = None
        if isinstance(request, Chunk | Measure):
            records = IndexedRecords(self._siblings, chunk := _chunk_of(request))
            # A measure may have been kept, and then nothing is read.
            if early and self._reads_ahead and not chunk.together_bytes and chunk is request:
                rows = _rows_of_steps(chunk) or [np.arange(len(records.places))]
                records.start(self._threads, rows[0])

        def finish(allocate: Allocate, so_far: SoFar = lambda _: None) -> Any:
            if records and isinstance(request, Chunk) and len(request.steps) > 1:
                return self._batches(request, records, allocate, so_far)
            return _guarded(request, lambda: self._answer(request, records, allocate, {}))

        return finish

    def close(self) -> None:
        self._readers.close()
        self._memory.close()
        small_tables.close()

    def _answer(
        self,
        request: Request,
        records: Fetch | None,
        allocate: Allocate,
        doomed: Mapping[int, str],
    ) -> Any:
        if isinstance(request, Listing):
            return [tuple(part) for part in self.pipeline.source_at(request.source).list_parts()]
        if isinstance(request, Revision):
            from feedline.storage.remote import hub

            return hub.latest_commit(request.branch)
        if isinstance(request, Scan):
            return indexes.scan(self.pipeline.source_at(request.parts[0].source), request)
        if isinstance(request, Indexes):
            return indexes.keep(request)
        if isinstance(request, Collate):
            samples, seed, step = pickle.loads(request.samples), request.seed, request.step
            return Block([assemble(self.pipeline, samples, seed, step, allocate)], 1, [])
        if isinstance(request, Call):
            source = self.pipeline.source_at(())
            return source.answer(request.arguments, self.pipeline.worker, allocate)
        if isinstance(request, Trial):
            return self._trial(request, allocate)
        assert not isinstance(request, Advance)  # Its flows ask for chunks.
        records = records or self._records(request)
        evaluation = self._evaluation(request, records, allocate, doomed)
        rows = np.arange(len(records.places))
        if isinstance(request, Chunk) and request.steps:
            return self._batch(evaluation, rows, request.steps[0])
        route, stages = self._stages(request, evaluation)
        if isinstance(request, Measure):
            return self._measured(request, evaluation, stages, rows)
        if self._lends and len(rows) == len(stages) == 1 and isinstance(request, Chunk):
            # A lone record's sample goes straight to the trainer.
            stages = [(stage.lending(), key) for stage, key in stages]
        prepare = functools.partial(self._samples, evaluation, route, stages)
        return records.answer(prepare, is_whole=bool(doomed))

    def _measured(
        self, request: Measure, evaluation: Evaluation, stages: list[Keyed], rows: Array
    ) -> Block:
        def measure() -> Block:
            if self.pipeline.worker_init:
                self._measures.distrust("worker_init may have read anything")
            samples, faults = evaluation.run(request.pipeline, stages, rows)
            return Block((samples.rows, *_lengths(samples.listed())), len(samples.rows), faults)

        digest = self._keep(request).digest
        if not digest or evaluation.doomed:
            return measure()
        settings = (str(request.chunk.seed), request.pipeline, request.field, limits.current())
        keys = [key.tobytes() for _, key in stages]
        name = hashed(digest, settings, keys, evaluation.block_key())
        return self._measures.answer(name, measure)

    @functools.cached_property
    def _measures(self) -> KeptMeasures:
        return self._memory.lasting(KeptMeasures, "measures")

    def _samples(
        self, evaluation: Evaluation, route: Route, stages: list[Keyed], rows: Array
    ) -> Block:
        samples, faults = evaluation.run(route, stages, rows)
        evaluation.fetch.let_go()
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
                return _guarded(chunk, lambda: self._together(chunk, allocate))
        evaluation, rows = self._evaluation(chunk, records, allocate, {}), _rows_of_steps(chunk)
        made, began, size = Block([], 0, []), time.perf_counter(), 0
        for number, step in enumerate(chunk.steps):
            if self._reads_ahead and number + 1 < len(rows):
                records.start(self._threads, rows[number + 1])
            try:
                one = _guarded(
                    chunk, functools.partial(self._batch, evaluation, rows[number], step)
                )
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
        evaluation = self._evaluation(chunk, records, allocate, {})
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
            return self._assembled(evaluation, rows, step)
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
                made = self._assembled(evaluation.in_first_pass(), rows, first, until=cut - 1)
            if made.faults:
                return made
            (kept,) = cache.remember(keys, [made.columns])
        return Block([transform_batch(stages[cut:], kept[0], step, evaluation.allocate)], 1, [])

    def _assembled(
        self, evaluation: Evaluation, rows: Array, step: Step, until: int | None = None
    ) -> Block:
        pipeline, seed = self.pipeline, evaluation.places.seed
        samples, faults = evaluation.run((), evaluation.stages(()), rows)
        evaluation.fetch.let_go()
        if faults:
            return Block([None], 1, faults)  # The planner asks again, with others in their place.
        blame = functools.partial(evaluation.blame, samples)
        batch = assemble(pipeline, samples.columns, seed, step, evaluation.allocate, blame, until)
        return Block([batch], 1, [])

    def _records(self, request: Chunk | Measure | Pull) -> Fetch:
        if isinstance(request, Pull):
            return PulledRecords(self.pipeline, request, self._readers, self._memory)
        return IndexedRecords(self._siblings, _chunk_of(request))

    def _evaluation(
        self,
        request: Chunk | Measure | Pull,
        records: Fetch,
        allocate: Allocate,
        doomed: Mapping[int, str],
    ) -> Evaluation:
        tolerant = isinstance(request, Pull) or _chunk_of(request).tolerant
        siblings = self._siblings
        if isinstance(request, Measure) and request.field is not None:
            inner, (*filters, (_, last)) = (
                self.pipeline.at(request.pipeline),
                self._keep(request).tests,
            )
            inner = replace(inner, sample_transforms=inner.sample_transforms[:last])
            inner = inner.for_field(
                request.field, max((after for _, after in filters), default=None)
            )
            siblings = Siblings(self.pipeline.with_at(request.pipeline, inner))
        return Evaluation(
            siblings, records.places, records, self._memory, allocate, tolerant, doomed
        )

    def _keep(self, request: Measure) -> Keep:
        return cast(Keep, self.pipeline.at(request.pipeline).sample_order[request.stage])

    def _stages(
        self, request: Chunk | Measure | Pull, evaluation: Evaluation
    ) -> tuple[Route, list[Keyed]]:
        """The pipeline whose samples a request wants, and that one's stages up to there."""
        if not isinstance(request, Measure):
            parts = evaluation.places.parts
            route = self.pipeline.workers_part(parts[0].source if parts else ())
            return route, evaluation.stages(route)
        route, keep = request.pipeline, self._keep(request)
        order = self.pipeline.at(route).sample_order
        _, key = keyed(order, request.chunk.seed, "order", self.pipeline.named(route))[
            request.stage
        ]
        transforms = evaluation.stages(route)
        stages, done = [], 0
        for number, (test, after) in enumerate(keep.tests):
            stages += [*transforms[done:after], (test, derive(key, number))]
            done = after
        return route, [*stages, (Cache(keep.name, keep.digest), key)] if keep.name else stages

    def _trial(self, trial: Trial, allocate: Allocate) -> Any:
        request = trial.request
        if not isinstance(request, Chunk | Measure | Pull):
            return self._answer(request, None, allocate, {}) if trial.row is None else 0
        if self._on_trial is None or self._on_trial[0] != request:
            self._on_trial = (request, self._records(request))
        records = self._on_trial[1]
        if trial.row is None:
            return self._answer(request, records, allocate, trial.doomed)
        if trial.row >= 0:
            evaluation = self._evaluation(request, records, np.empty, trial.doomed)
            if isinstance(request, Chunk) and self._cached_steps:
                evaluation = evaluation.in_first_pass()
            rows = np.array([trial.row])
            if trial.doomed:  # This raises, with the sample's name.
                replace(evaluation, tolerant=False).run((), [], rows)
            with contextlib.suppress(BadSampleError):  # Only a crash matters here.
                evaluation.through(*self._stages(request, evaluation), rows)
        return len(records.places)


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


def _guarded(request: Request, work: Callable[[], T]) -> T:
    with explained(lambda: describe(request)):
        return seeding.as_on_a_worker(lambda: seeding.with_retries(lambda: surviving(work)))


def _chunk_of(request: Chunk | Measure) -> Chunk:
    return request.chunk if isinstance(request, Measure) else request


def _rows_of_steps(chunk: Chunk) -> list[Array]:
    bounds = itertools.accumulate((step.size for step in chunk.steps), initial=0)
    return [np.arange(start, stop) for start, stop in itertools.pairwise(bounds)]


def _lengths(measured: list[Any]) -> tuple[Array, dict[Any, tuple[int, ...]]]:
    """With a census of the samples' fields, for `pack`."""
    if tuple not in set(map(type, measured)):
        return np.array(measured, float), {}
    pairs = [value if isinstance(value, tuple) else (value, {}) for value in measured]
    census = Census()
    for _, fields in pairs:
        census.add(fields)
    counts = {name: tuple(count) for name, count in census.items()}
    return np.array([length for length, _ in pairs], float), counts
