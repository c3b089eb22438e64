"""Builds the flow of each lane from a stream's pipeline."""

import functools
from collections.abc import Sequence

from feedline.execution.evaluation import keyed_transforms
from feedline.order.keys import derive, root_key
from feedline.order.mixing import mixing
from feedline.pipeline.pipeline import Joined, Packed
from feedline.planning.stream.budget import Budget
from feedline.planning.stream.file_order import FileOrder
from feedline.planning.stream.lane import Lane
from feedline.planning.stream.shape import goes_on
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bucket import Bucketed, Buckets
from feedline.stages.concat import Chained
from feedline.stages.flow import Open
from feedline.stages.mix import Mixed
from feedline.stages.pack import PackedRows
from feedline.stages.reorder import Reorder
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Route


class LaneFlows:
    """Opens `count` of a stream's lanes. If they `are_shared`, other ranks read some too."""

    def __init__(
        self, survey: Survey, workers: Workers, lanes: int, count: int, are_shared: bool
    ) -> None:
        self._survey, self._budget, self._lanes = survey, Budget(workers), lanes
        self._new_file_order = functools.partial(FileOrder, survey, lanes, count, are_shared)
        self.file_orders: dict[Route, FileOrder] = {}

    def opener(self, lane: int) -> Open:
        """For a lane's samples, or with `bucket` its batches."""
        survey, samples = self._survey, self._samples((), lane)
        if not isinstance(buckets := survey.pipeline.batch, Buckets):
            return samples
        key, is_shuffled = derive(root_key(survey.seed, "buckets"), lane), survey.pipeline.varies
        return functools.partial(Bucketed, samples, buckets, key, is_shuffled, survey.policy)

    def _samples(self, route: Route, lane: int) -> Open:
        whole = self._survey.pipeline
        pipeline = whole.at(route)
        source = pipeline.source
        inner: Open
        parts = (self._samples((*route, n), lane) for n in range(len(pipeline.nested)))
        if isinstance(source, Packed):
            # Its rows never reach a worker, so the stages of all that holds it run here too.
            stages = [
                (stage, derive(key, lane))
                for depth in reversed(range(len(whole.workers_part(route)), len(route) + 1))
                for stage, key in keyed_transforms(whole, route[:depth], self._survey.seed)
            ]
            inner = functools.partial(PackedRows, next(parts), source, stages, self._survey.policy)
        elif isinstance(source, Joined) and source.counts:
            inner = functools.partial(Mixed, list(parts), mixing(source.counts), source.is_fixed)
        elif isinstance(source, Joined) and Shuffle() not in pipeline.sample_order:
            lasting = {n for n, part in enumerate(pipeline.nested) if goes_on(part)}
            inner = functools.partial(Chained, list(parts), lasting)
        else:
            if route not in self.file_orders:
                self.file_orders[route] = self._new_file_order(route)
            inner = functools.partial(Lane, self.file_orders[route], self._budget, lane)
        return staged(inner, pipeline.sample_order, lane, self._lanes)


def staged(inner: Open, stages: Sequence[Reorder], lane: int = 0, lanes: int = 1) -> Open:
    return functools.reduce(lambda flow, stage: stage.flow(flow, lane, lanes), stages, inner)
