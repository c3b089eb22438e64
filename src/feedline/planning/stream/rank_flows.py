"""The flows of a rank's lanes, in the trainer."""

import functools
from collections.abc import Callable, Sequence

from feedline.order.keys import derive, root_key
from feedline.pipeline.pipeline import Packed, Unrolled
from feedline.pipeline.request import Answer, Chunk
from feedline.planning.stream.budget import Budget
from feedline.planning.stream.dealt import Deal
from feedline.planning.stream.file_order import FileOrder
from feedline.planning.stream.flows import Flows
from feedline.planning.stream.lane import Lane
from feedline.planning.stream.lane_groups import LaneGroups, RemoteLane
from feedline.planning.stream.worker_lanes import Setting
from feedline.planning.survey import Survey
from feedline.planning.workers import Task, Workers
from feedline.stages.bucket import Bucketed, Buckets
from feedline.stages.flow import Open
from feedline.stages.stage import Route


class RankFlows(Flows):
    """Opens `count` of a stream's lanes. If they `are_shared`, other ranks read some too."""

    def __init__(
        self,
        survey: Survey,
        workers: Workers,
        lanes: int,
        count: int,
        are_shared: bool,
        slots: Sequence[str],
    ) -> None:
        pipeline, policy = survey.pipeline, survey.policy
        orders = {
            (*route, 0): survey.orders[*route, 0]
            for route, inner in pipeline.walk()
            if isinstance(inner.source, Unrolled) and inner.source.is_dealt
        }
        windowed = tuple(survey.windowed)
        deal = Deal(survey.manifest, orders, windowed, survey.seed, lanes, count, policy.is_shared)
        super().__init__(pipeline, deal, functools.partial(_ask, workers), policy, slots)
        self._survey, self._budget = survey, Budget(workers)
        self._new_file_order = functools.partial(FileOrder, survey, lanes, count, are_shared)
        self.file_orders: dict[Route, FileOrder] = {}
        self._groups: dict[Route, LaneGroups] = {}

    def opener(self, lane: int) -> Open:
        """For a lane's samples, or with `bucket` its batches."""
        survey, samples = self._survey, self.samples((), lane)
        if not isinstance(buckets := survey.pipeline.batch, Buckets):
            return samples
        key, is_shuffled = derive(root_key(survey.seed, "buckets"), lane), survey.pipeline.varies
        return functools.partial(Bucketed, samples, buckets, key, is_shuffled, survey.policy)

    def source(self, route: Route, lane: int) -> Open:
        here, pipeline = super().source(route, lane), self._pipeline.at(route)
        workers, policy = self._budget.workers, self._policy
        # Jobs that share have the documents in common, and not the rows.
        can_move = workers.are_elsewhere and not (policy.is_shared or self.traces)
        if not (can_move and isinstance(pipeline.source, Packed) and pipeline.is_dealt):
            return here
        if route not in self._groups:
            setting = Setting(self._deal, policy.on_error, self._slots)
            is_batched = self._pipeline.batch is not None
            self._groups[route] = LaneGroups(workers, route, setting, policy, is_batched)
        return functools.partial(RemoteLane, self._groups[route], lane, here)

    def files(self, route: Route, lane: int) -> Open:
        if route not in self.file_orders:
            self.file_orders[route] = self._new_file_order(route)
        return functools.partial(Lane, self.file_orders[route], self._budget, lane, self.traces)


def _ask(workers: Workers, chunk: Chunk) -> Callable[[], Answer]:
    early = workers.submit(Task(chunk)) if workers.are_elsewhere else None

    def answer() -> Answer:
        task = early or workers.submit(Task(chunk))
        workers.wait(lambda: task.outcome)
        return task.answer()

    return answer
