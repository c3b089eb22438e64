"""A worker's half of a measuring pass. Its answers are kept, for other ranks and later runs."""

import functools
import logging
from dataclasses import replace
from typing import Any, cast

import numpy as np

from feedline.code import inputs
from feedline.core import limits
from feedline.execution.caches import Key, Memory, NamedCache, hashed
from feedline.execution.evaluation import Evaluation
from feedline.execution.siblings import Siblings
from feedline.order.keys import derive
from feedline.pipeline.request import Block, Measure
from feedline.stages.cache import Cache
from feedline.stages.measure import Keep
from feedline.stages.packed_rows import Census
from feedline.stages.reorder import keyed
from feedline.stages.stage import Keyed
from feedline.storage.cache.space import Space

log = logging.getLogger("feedline")


class Measures:
    """Answers the `Measure` requests of one pipeline."""

    def __init__(self, siblings: Siblings, memory: Memory) -> None:
        self._siblings, self._pipeline, self._memory = siblings, siblings.pipeline, memory
        self._passes: dict[tuple[Any, ...], tuple[Siblings, list[Keyed]]] = {}

    def what_runs(self, request: Measure) -> tuple[Siblings, list[Keyed]]:
        """The pipeline without the stages that a pass can do without, and its stages and tests."""
        name = (request.pipeline, request.stage, request.field, request.chunk.seed)
        if name not in self._passes:
            siblings = self._siblings if request.field is None else self._shortened(request)
            self._passes[name] = siblings, self._with_tests(request, siblings)
        return self._passes[name]

    def answer(self, request: Measure, evaluation: Evaluation) -> Block:
        """Of the processes that lack it, one measures and the rest wait."""
        digest, (_, stages) = self._keep(request).digest, self.what_runs(request)
        if not digest or evaluation.doomed:
            return _measured(request, evaluation, stages)
        settings = (str(request.chunk.seed), request.pipeline, request.field, limits.current())
        keys = [key.tobytes() for _, key in stages]
        name = hashed(digest, settings, keys, evaluation.block_key())
        if block := self._kept(name):
            return block
        with Space.current().turn("records", name.hex()):
            if block := self._kept(name):
                return block
            with self._cache.making():
                if self._pipeline.worker_init:
                    inputs.note_unknown("worker_init may have read anything")
                block = _measured(request, evaluation, stages)
            if not block.faults:  # They may have been this run's own, as a crash is.
                self._cache.remember([Key(name)], [(block.columns, block.size)])
        return block

    @functools.cached_property
    def _cache(self) -> NamedCache:
        """One for all passes, since a function may remember a file from an earlier one."""
        # Nobody asked for it to be kept, so it is no warning.
        tell = functools.partial(log.info, "What is measured is not kept for later runs, since %s.")
        return self._memory.named("measuring passes", tell)

    def _kept(self, name: bytes) -> Block | None:
        (kept,) = self._cache.recall([Key(name)])
        return None if kept is None else Block(kept[0], kept[1], [])

    def _keep(self, request: Measure) -> Keep:
        return cast(Keep, self._pipeline.at(request.pipeline).sample_order[request.stage])

    def _shortened(self, request: Measure) -> Siblings:
        assert request.field is not None
        *filtered, last = (after for _, after in self._keep(request).tests)
        inner = self._pipeline.at(request.pipeline)
        inner = replace(inner, sample_transforms=inner.sample_transforms[:last])
        inner = inner.for_field(request.field, max(filtered, default=None))
        return Siblings(self._pipeline.with_at(request.pipeline, inner))

    def _with_tests(self, request: Measure, siblings: Siblings) -> list[Keyed]:
        route, seed, keep = request.pipeline, request.chunk.seed, self._keep(request)
        order = self._pipeline.at(route).sample_order
        _, key = keyed(order, seed, "order", self._pipeline.named(route))[request.stage]
        transforms, stages, done = siblings.stages(route, seed), [], 0
        for number, (test, after) in enumerate(keep.tests):
            stages += [*transforms[done:after], (test, derive(key, number))]
            done = after
        return [*stages, (Cache(keep.name, keep.digest), key)] if keep.name else stages


def _measured(request: Measure, evaluation: Evaluation, stages: list[Keyed]) -> Block:
    samples, faults = evaluation.run(request.pipeline, stages, np.arange(len(evaluation.places)))
    lengths, census = samples.listed(), Census()
    if tuple in set(map(type, lengths)):  # `pack` gives a census of the fields with each length.
        pairs = [value if isinstance(value, tuple) else (value, {}) for value in lengths]
        lengths = [length for length, _ in pairs]
        for _, fields in pairs:
            census.add(fields)
    counts = {name: tuple(count) for name, count in census.items()}
    columns = samples.rows.astype("<u8").tobytes(), np.array(lengths, "<f8").tobytes(), counts
    return Block(columns, len(lengths), faults)
