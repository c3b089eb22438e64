"""Builds a lane's flow from a pipeline, in the trainer or on a worker."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from feedline.execution.siblings import keyed_transforms
from feedline.order.keys import derive, root_key
from feedline.order.mixing import mixing
from feedline.order.shares import Shares
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled
from feedline.pipeline.request import Answer, Chunk
from feedline.planning.stream.budget import Budget
from feedline.planning.stream.dealt import Ask, Deal, Dealt
from feedline.planning.stream.file_order import FileOrder
from feedline.planning.stream.lane import Lane
from feedline.planning.stream.lane_groups import LaneGroups, RemoteLane
from feedline.planning.stream.shape import goes_on
from feedline.planning.survey import Survey
from feedline.planning.workers import Task, Workers
from feedline.stages.bad_samples import Policy
from feedline.stages.batch import Batch
from feedline.stages.bucket import Bucketed, Buckets
from feedline.stages.concat import Chained
from feedline.stages.flow import Flow, Idle, Open, PassId, Saved
from feedline.stages.mix import Mixed, Pattern, Turns
from feedline.stages.packer import Packer, Packing
from feedline.stages.reorder import Reorder
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Route


class Flows:
    """Those that can run anywhere, since they ask only for chunks."""

    def __init__(self, pipeline: Pipeline, deal: Deal, ask: Ask, policy: Policy) -> None:
        self._pipeline, self._deal, self._ask, self._policy = pipeline, deal, ask, policy
        self._main = pipeline.main_mix
        self.opened: dict[tuple[Route, int], Mixed | Packer] = {}  # The latest, by route and lane.

    def samples(self, route: Route, lane: int) -> Open:
        order = self._pipeline.at(route).sample_order
        return staged(self.source(route, lane), order, lane, self._deal.lanes)

    def source(self, route: Route, lane: int) -> Open:
        pipeline = self._pipeline.at(route)
        source = pipeline.source
        if isinstance(source, Packed):
            return self._noted(route, lane, Packer, self._packing(route, source, lane))
        if isinstance(source, Joined) and source.weights:
            parts, turns = self._mix(route, lane, 1)
            return self._noted(route, lane, Mixed, parts, turns, source.weights, source.is_fixed)
        if isinstance(source, Joined) and Shuffle() not in pipeline.sample_order:
            parts = [self.samples((*route, n), lane) for n in range(len(pipeline.nested))]
            lasting = {n for n, part in enumerate(pipeline.nested) if goes_on(part)}
            return functools.partial(Chained, parts, lasting)
        if isinstance(source, Unrolled) and source.is_dealt:
            return functools.partial(Dealt, self._deal, (*route, 0), self._ask, lane)
        return self.files(route, lane)

    def files(self, route: Route, lane: int) -> Open:
        raise NotImplementedError  # Only the trainer has lanes of files.

    def _noted(self, route: Route, lane: int, kind: type[Mixed | Packer], *settings: Any) -> Open:
        opened = self.opened  # Not `self`, which would keep the workers for as long as any flow.

        def open_flow(pass_id: PassId, saved: Saved | None) -> Flow:
            flow = opened[route, lane] = kind(*settings, pass_id, saved)  # type: ignore[call-arg]
            return flow

        return open_flow

    def _mix(self, route: Route, lane: int, unit: int) -> tuple[list[Open], Callable[[Any], Turns]]:
        weights = self._pipeline.at(route).weights
        assert weights is not None
        parts = [self.samples((*route, n), lane) for n in range(len(weights.first))]
        if not weights.names:
            return parts, functools.partial(Pattern, mixing(weights.first))
        numbers = {name: number for number, name in enumerate(weights.names)}
        slots = [*map(numbers.get, (route == self._main and self._deal.slots) or numbers)]
        schedule = [
            (start, [0 if n is None else each[n] for n in slots])
            for start, each in weights.schedule
        ]
        turns = functools.partial(Shares, schedule, unit, lane, self._deal.lanes)
        return [Idle if n is None else parts[n] for n in slots], turns

    def _packing(self, route: Route, source: Packed, lane: int) -> Packing:
        whole, documents, pack = self._pipeline, source.pipeline, source.pack
        # Its rows never reach the executor, so the stages of all that holds it run here too.
        stages = [
            (stage, derive(key, lane))
            for depth in reversed(range(len(whole.workers_part(route)), len(route) + 1))
            for stage, key in keyed_transforms(whole, route[:depth], self._deal.seed)
        ]
        if mixes_itself(source) and documents.weights:
            by = documents.weights.field
            parts, turns = self._mix((*route, 0), lane, pack.length if by == pack.field else 1)
        else:
            by, parts = None, [self.samples((*route, 0), lane)]
            turns = functools.partial(Shares, [(0, [1])], 1, 0, 1)
        is_outermost = not any(whole.at(route[:depth]).packs_here for depth in range(len(route)))
        is_brief = type(whole.batch) is Batch and is_outermost and not stages
        traits = (documents.endless, source.in_lanes, is_brief)
        return Packing(pack, parts, turns, by, stages, self._policy, *traits)


class RankFlows(Flows):
    """The trainer's. They also read files, and send endless packing to the workers."""

    def __init__(self, survey: Survey, deal: Deal, workers: Workers) -> None:
        super().__init__(survey.pipeline, deal, functools.partial(_ask, workers), survey.policy)
        self._survey, self._budget = survey, Budget(workers)
        self.file_orders: dict[Route, FileOrder] = {}
        self._groups: dict[Route, LaneGroups] = {}

    def opener(self, lane: int) -> Open:
        """For a lane's samples, or with `bucket` its batches."""
        pipeline, samples = self._pipeline, self.samples((), lane)
        if not isinstance(buckets := pipeline.batch, Buckets):
            return samples
        key = derive(root_key(self._deal.seed, "buckets"), lane)
        return functools.partial(Bucketed, samples, buckets, key, pipeline.varies, self._policy)

    def source(self, route: Route, lane: int) -> Open:
        here, pipeline = super().source(route, lane), self._pipeline.at(route)
        workers, deal = self._budget.workers, self._deal
        # Jobs that share have the documents in common, and not the rows.
        can_move = workers.are_elsewhere and not (deal.shares_chunks or deal.traces)
        if not (can_move and pipeline.pack and pipeline.is_dealt):
            return here
        if route not in self._groups:
            is_batched = self._pipeline.batch is not None
            self._groups[route] = LaneGroups(workers, route, deal, self._policy, is_batched)
        return functools.partial(RemoteLane, self._groups[route], lane, here)

    def files(self, route: Route, lane: int) -> Open:
        if route not in self.file_orders:
            self.file_orders[route] = FileOrder(self._survey, self._deal, route)
        return functools.partial(Lane, self.file_orders[route], self._budget, lane)


def _ask(workers: Workers, chunk: Chunk) -> Callable[[], Answer]:
    task = Task(chunk)
    if not workers.are_elsewhere:  # It would run during any wait, whether or not it is needed.
        return lambda: workers.awaited(workers.submit(task))
    return functools.partial(workers.awaited, workers.submit(task))


def mixes_itself(source: Packed) -> bool:
    """Whether its packer draws from a mix's parts, and not from the mix."""
    return source.in_lanes and source.pipeline.is_mix and not source.pipeline.sample_order


def staged(inner: Open, stages: Sequence[Reorder], lane: int = 0, lanes: int = 1) -> Open:
    return functools.reduce(lambda flow, stage: stage.flow(flow, lane, lanes), stages, inner)
