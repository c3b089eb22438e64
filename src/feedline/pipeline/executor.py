"""Runs a request. This one class makes every sample, in the trainer or on any worker."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.order.keys import derive, root_key
from feedline.pipeline import seeding
from feedline.pipeline.batching import BatchError, Keyed, gather, refuse_none, transform_batch
from feedline.pipeline.evaluation import BadSampleError, Evaluation, Samples, keyed_transforms
from feedline.pipeline.memory import Memory, recall, remember
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.readers import Readers, replay_error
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
from feedline.pipeline.source import Places, place_records
from feedline.pipeline.transform import Cache
from feedline.storage.files import is_remote, shown


class _Fetches:
    """The records of one request, each fetched once though a bad sample makes a second try."""

    def __init__(self, pipeline: Pipeline, request: Read) -> None:
        self._pipeline, self._windowed = pipeline, request.windowed
        self.places = place_records(request.parts, request.records, request.passes, request.seed)
        self._fetched: dict[tuple[Route, bytes], Future[Any]] = {}

    def start(self, threads: ThreadPoolExecutor) -> None:
        parts = self.places.parts
        for route in {part.source for part in parts if is_remote(part.path)}:
            is_inside = np.array([part.source == route for part in parts])
            rows = np.flatnonzero(is_inside[self.places.part_of])
            self._fetched[route, rows.tobytes()] = threads.submit(self._fetch, route, rows)

    def __call__(self, route: Route, rows: Array) -> Any:
        if (future := self._fetched.get((route, rows.tobytes()))) is None:
            future = Future()
            future.set_result(self._fetch(route, rows))
            self._fetched[route, rows.tobytes()] = future
        return future.result()

    def _fetch(self, route: Route, rows: Array) -> Any:
        is_windowed = any(route[: len(outer)] == outer for outer in self._windowed)
        places = replace(self.places.select(rows), whole_files=is_windowed)
        return self._pipeline.source_at(route).fetch(places)


class Executor:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._memory, self._readers = Memory(pipeline.run_name), Readers()
        self._threads = ThreadPoolExecutor(2, "feedline-fetch")

    def begin(self, request: Request, *, early: bool = False) -> Callable[[Allocate], Any]:
        """A call that answers a request. If `early`, its remote reads start now, in a thread."""
        read = request.read if isinstance(request, Measure) else request
        fetches = _Fetches(self._pipeline, read) if isinstance(read, Read) else None
        if early and fetches and not self._pipeline.has_cache:  # A cache may spare the reads.
            fetches.start(self._threads)

        def finish(allocate: Allocate) -> Any:
            with explained(lambda: describe(request)):
                return seeding.as_on_a_worker(lambda: self._answer(request, fetches, allocate))

        return finish

    def close(self) -> None:
        self._readers.close()
        self._memory.close()

    def _answer(self, request: Request, fetches: _Fetches | None, allocate: Allocate) -> Any:
        if isinstance(request, Listing):
            return [tuple(part) for part in self._pipeline.source_at(request.source).list_parts()]
        if isinstance(request, Scan):
            source = self._pipeline.source_at(request.parts[0].source)
            return source.scan(request.parts, costly=request.costly)
        if isinstance(request, Pull):
            return self._pull(request, allocate)
        assert fetches is not None
        evaluation = Evaluation(
            self._pipeline, fetches.places, fetches, self._memory, allocate, None
        )
        if not len(fetches.places):
            return Block([], 0, [])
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
        name = _hashed([part.digest for part in request.parts], request.records, step)
        (block,) = recall(store, [name])
        if block is None:
            places = replace(evaluation.places, passes=np.zeros_like(evaluation.places.passes))
            block = self._gathered(request, step, replace(evaluation, places=places))
            if not block.faults:
                batch = transform_batch(stages[:-1], block.columns, step, np.empty)
                (block,) = remember(store, [name], [block._replace(columns=batch)])
        return Block(*block)

    def _pull(self, pull: Pull, allocate: Allocate) -> Block:
        part, source = pull.part, self._pipeline.source_at(pull.part.source)
        assert source.streaming is not None
        block_size = source.streaming.block_size
        caches = [
            self._memory.store(stage, key)
            for depth in range(len(part.source) + 1)
            for stage, key in keyed_transforms(self._pipeline, part.source[:depth], pull.seed)
            if isinstance(stage, Cache)
        ]
        file = derive(root_key(part.number, f"file {part.source}"))
        key = derive(root_key(pull.seed, "reader"), 0 if caches else pull.pass_number, file).item()
        records: list[Any] | None = None
        # A cache also keeps each block's size and checksum, so that the file need not be opened.
        cursor = (pull.stride, pull.phase, block_size, pull.blocks, pull.checksum)
        name = _hashed(part.source, part.number, source.edition(part), cursor) if caches else b""
        if not caches or (outline := recall(caches[0], [name])[0]) is None:
            records, checksum = self._readers.read(source, pull, key)
            outline = (len(records), checksum)
            if caches:
                remember(caches[0], [name], [outline])
        size, checksum = outline

        def fetch(route: Route, rows: Array) -> list[Any]:
            nonlocal records
            if records is None:
                records, found = self._readers.read(source, pull, key)
                if found != checksum:
                    raise replay_error(shown(part.path))
            return [records[row] for row in rows.tolist()]

        if not size:
            return Block([], 0, [], checksum)
        indexes = (pull.blocks * block_size + np.arange(size)) * pull.stride + pull.phase
        places = Places(
            parts=(part,),
            part_of=np.zeros(size, int),
            indexes=indexes,
            records=derive(file, indexes.astype(np.uint64)),
            passes=np.full(size, pull.pass_number, np.uint64),
            seed=pull.seed,
        )
        evaluation = Evaluation(self._pipeline, places, fetch, self._memory, allocate, None)
        block = _block(evaluation, pull.tolerant)
        return block._replace(checksum=checksum, is_last=size < block_size)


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
    samples, faults = _evaluate(evaluation, tolerant)
    try:
        columns = nested.plain_columns(refuse_none(samples.columns), evaluation.allocate)
    except SampleError as error:
        raise evaluation.blame(samples, error) from error.__cause__
    return Block(columns, len(samples.rows), faults)


def _hashed(*values: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()


@contextlib.contextmanager
def explained(subject: Callable[[], str]) -> Iterator[None]:
    """Turn any error into Feedline's own, which says what was being made."""
    try:
        yield
    except BatchError as error:
        raise FeedlineError(f"In {subject()}: {error}") from error.__cause__
    except FeedlineError:
        raise
    except OSError as error:
        raise FeedlineError(
            f"Cannot read {error.filename or subject()}: {error.strerror or error}. "
            "Check that it is there, and that the workers may read it."
        ) from error
    except Exception as error:
        raise FeedlineError(f"Making {subject()} raised {type(error).__name__}: {error}") from error


def describe(request: Request) -> str:
    """Name a request with what the trainer knows, which is not the samples' keys."""
    if isinstance(request, Listing):
        return "the list of files"
    if isinstance(request, Scan):
        others = f" and {len(request.parts) - 1} more" * (len(request.parts) > 1)
        return f"the index of {shown(request.parts[0].path) or 'the source'}{others}"
    if isinstance(request, Pull):
        return f"block {request.blocks} of {shown(request.part.path)}"
    if isinstance(request, Measure):
        return f"the filter's choice of {describe(request.read)}"
    places = place_records(request.parts, request.records, request.passes, request.seed)
    first = [places[row] for row in range(min(len(places), 4))]
    names = [f"{index} of {shown(part.path)}" if part.path else str(index) for part, index in first]
    more = f" and {len(places) - len(first)} more" if len(places) > len(first) else ""
    samples = f"sample{'s' * (len(places) > 1)} {', '.join(names)}{more}"
    return f"batch {request.step.number} ({samples})" if request.step else samples
