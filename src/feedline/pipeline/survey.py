"""All that must be learnt before steps can be planned: the files, and what filters keep."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline.core.progress import with_progress
from feedline.order.keys import Words
from feedline.pipeline.manifest import Manifest
from feedline.pipeline.orders import Concatenation, Order, Span, Staged
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.policy import Policy
from feedline.pipeline.reorder import Draw, Keep, Shuffle, WindowedShuffle, stage_keys
from feedline.pipeline.request import Measure, Read, Route, Step
from feedline.pipeline.workers import Workers

# These are part of the order, so they cannot follow a host's cache. See docs/indexes.md.
_LARGE_PACKED_SET = 4 << 30
_PACKED_WINDOW = 2 << 30

_MEASURE_REQUESTS = 64
_MAX_MEASURED_BLOCK = 256

log = logging.getLogger("feedline")


class Survey:
    def __init__(
        self, pipeline: Pipeline, manifest: Manifest, workers: Workers, seed: int, policy: Policy
    ) -> None:
        self.pipeline, self.manifest, self.seed, self.policy = pipeline, manifest, seed, policy
        self._windowed: list[Route] = []
        self.orders: dict[Route, Order] = {}  # Of each indexed pipeline.
        for route, inner in sorted(pipeline.walk(), key=lambda pair: -len(pair[0])):
            if not inner.streaming:
                self.orders[route] = self._order(route, inner, workers)

    def read(
        self, records: Words, passes: Words, step: Step | None = None, *, tolerant: bool = False
    ) -> Read:
        parts, tolerant = self.manifest.parts_holding(records), tolerant or self.policy.tolerant
        windowed = tuple(self._windowed)
        return Read(parts, self.seed, records.tobytes(), passes.tobytes(), tolerant, windowed, step)

    def _order(self, route: Route, pipeline: Pipeline, workers: Workers) -> Order:
        order: Order
        if pipeline.nested:
            order = Concatenation([self.orders[*route, n] for n in range(len(pipeline.nested))])
        else:
            parts = [self.manifest.parts[n] for n in self.manifest.numbers_under(route)]
            order = Span(parts[0].first_record, sum(part.count for part in parts))
        stages, varies = pipeline.sample_order, any(inner.varies for inner in pipeline.nested)
        for number, key in enumerate(stage_keys(stages, self.seed, "order", route)):
            stage = stages[number]
            if isinstance(stage, Keep):
                stage = replace(stage, positions=self._measure(route, number, order, workers))
            elif isinstance(stage, Shuffle) and not varies:
                stage = self._in_windows(route, stage, order) or stage
            varies = varies or isinstance(stage, Shuffle | Draw)
            order = Staged(order, stage, key)
        return order

    def _measure(self, route: Route, stage: int, before: Order, workers: Workers) -> Words:
        length = before.length or 0
        size = max(1, min(length // _MEASURE_REQUESTS, _MAX_MEASURED_BLOCK))
        starts = range(0, length, size)

        def requests() -> Iterator[Measure]:
            for start in starts:
                records = _records(before, start, min(start + size, length))
                yield Measure(self.read(records, np.zeros_like(records)), route, stage)

        kept = [np.empty(0, np.uint64)]
        blocks = with_progress(workers.run(requests()), len(starts), "Filtering")
        for block, start in zip(blocks, starts, strict=True):
            self.policy.report(block.faults, "A filter left out")
            kept.append(block.columns.astype(np.uint64) + np.uint64(start))
        positions = np.concatenate(kept)
        if length and not len(positions):
            log.warning("filter keeps none of %d samples. Check what its function returns.", length)
        return positions

    def _in_windows(self, route: Route, stage: Shuffle, before: Order) -> WindowedShuffle | None:
        numbers = self.manifest.numbers_under(route)
        packed = sum(self.manifest.packed[n] for n in numbers)
        window = stage.window_files
        if window is None and packed > _LARGE_PACKED_SET:
            window = max(2, _PACKED_WINDOW * len(numbers) // packed)
            log.info("These files are compressed, so they are shuffled %d at a time.", window)
        if window is None or not before.length:
            return None
        by_file = None
        if isinstance(before, Span):
            sizes = np.array([self.manifest.parts[n].count for n in numbers])
        else:  # Other stages have chosen among the records, so their files must be looked up.
            files = self.manifest.numbers_holding(_records(before, 0, before.length))
            by_file, sizes = np.argsort(files, kind="stable").astype(np.uint64), np.bincount(files)
        self._windowed.append(route)
        return WindowedShuffle(window, np.cumsum([0, *sizes[sizes > 0]]).astype(np.uint64), by_file)


def _records(order: Order, start: int, stop: int) -> Words:
    positions = np.arange(start, stop, dtype=np.uint64)
    return order.locate(positions, np.zeros_like(positions))[0]
