"""A worker's side of lanes: it runs their flows, and keeps them for the next request."""

import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.core import timing
from feedline.core.buffers import Allocate
from feedline.core.nested import rough_size
from feedline.core.stacking import stack_alike
from feedline.core.values import plain_columns
from feedline.execution.executor import Executor
from feedline.execution.explaining import describe, explained
from feedline.pipeline.request import Advance, Answer, Block, Chunk
from feedline.planning.stream.flows import Flows
from feedline.stages.bad_samples import Fault, Policy
from feedline.stages.flow import Flow, PassId
from feedline.stages.stage import Route

# Larger than for a chunk, since each request costs the trainer something for every lane.
_SECONDS, _BYTES = 0.1, 8 << 20

Met = dict[int, list[Fault]]  # The bad samples that were left out, by row.


@dataclass
class _Noting(Policy):
    """The trainer counts a bad sample, once it takes the row that met it."""

    faults: list[Fault] = field(default_factory=list)

    def report(self, faults: Iterable[Fault], outcome: str = "") -> None:
        self.faults += faults


class WorkerLanes:
    """Answers with rows, round by round: their `Block`, each one's place, and its faults."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._digest, self._reading = executor, b"", 0.0
        self._kept: dict[tuple[Route, int], tuple[int, str, Flow]] = {}

    def answer(self, request: Advance, allocate: Allocate) -> tuple[Block, list[str], Met] | None:
        if request.setting_digest != self._digest:
            if not request.setting:
                return None
            deal = pickle.loads(request.setting)
            self._policy, self._kept = _Noting(deal.on_error), {}
            self._flows = Flows(self._executor.pipeline, deal, self._ask, self._policy)
            self._digest = request.setting_digest
        began, self._reading = time.perf_counter(), 0.0
        with explained(lambda: describe(request)):
            rows, places, met = self._rounds(request)
            columns = plain_columns(rows, None)
        if isinstance(columns, dict):
            columns = {name: _stacked(column, allocate) for name, column in columns.items()}
        timing.record("batching", "packing", began + self._reading)
        return Block(columns, len(rows), []), places, met

    def _rounds(self, request: Advance) -> tuple[list[Any], list[str], Met]:
        """As many as come before an overrun. After an error, the trainer finds that one's row."""
        flows = [self._flow(request.pipeline, *lane) for lane in request.lanes]
        rows: list[Any] = []
        places: list[str] = []
        met: Met = {}
        deadline, self._policy.faults = time.perf_counter() + _SECONDS, []
        for _ in range(request.rows):
            for flow in flows:
                rows += flow.draw(1)
                places += flow.save()
                if self._policy.faults:
                    met[len(rows) - 1], self._policy.faults = self._policy.faults, []
            if time.perf_counter() > deadline or rough_size(rows) > _BYTES:
                break
        lasts = zip(request.lanes, places[-len(flows) :], flows, strict=True)
        for (lane, pass_number, _), place, flow in lasts:
            self._kept[request.pipeline, lane] = (pass_number, place, flow)
        return rows, places, met

    def _flow(self, route: Route, lane: int, pass_number: int, place: str) -> Flow:
        if (kept := self._kept.pop((route, lane), None)) and kept[:2] == (pass_number, place):
            return kept[2]
        return self._flows.source(route, lane)(PassId(pass_number, 0), (place,))

    def _ask(self, chunk: Chunk) -> Callable[[], Answer]:
        finish = self._executor.begin(chunk, early=True)

        def answer() -> Answer:
            # By the processor's time: a slow server calls for larger blocks, and not smaller.
            began, used = time.perf_counter(), time.process_time()
            block = finish(np.empty)
            self._reading += time.perf_counter() - began
            return Answer(block, time.process_time() - used, 0)

        return answer


def _stacked(column: Any, allocate: Allocate) -> Any:
    """Only rows that are alike, or their type would depend on which came together."""
    are_arrays = isinstance(column, list) and set(map(type, column)) == {np.ndarray}
    stacked = stack_alike(column, allocate) if are_arrays and column[0].ndim else None
    return column if stacked is None else stacked
