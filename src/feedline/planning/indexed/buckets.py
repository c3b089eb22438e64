"""Plans a `bucket`: whole batches are dealt to the ranks as lone samples would be."""

import numpy as np

from feedline.order.keys import Words
from feedline.pipeline.pipeline import without_last
from feedline.planning.indexed.planner import IndexedPlan
from feedline.planning.indexed.prefetcher import Planned
from feedline.stages.bucket import ByLength, Sweeps
from feedline.stages.reorder import Order, order_of
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle

_BATCHES_AT_ONCE = 64


class BucketPlan(IndexedPlan):
    """A plan whose positions count batches of unequal sizes."""

    unit = "batches"

    def describe_order(self) -> tuple[str, str]:
        batches, steps = super().describe_order()
        return f"{self.survey.orders[()]}.{batches}", steps

    def _dealt(self) -> Order:
        samples = self.survey.orders[()]
        assert isinstance(samples, ByLength)
        self._bounds = samples.batch_bounds
        later = without_last(self.pipeline, Shuffle, Repeat)[1]
        stages = [Sweeps()] * (Shuffle() in later) + [s for s in later if isinstance(s, Repeat)]
        return order_of(len(self._bounds) - 1, stages, self.survey.seed)

    def _steps_at_once(self) -> int:
        return _BATCHES_AT_ONCE

    def _planned(self, epoch: int, steps: Words) -> Planned:
        numbers, step_passes, places, valid = self._positions(epoch, steps)
        batches, passes = self._samples.locate(places.ravel(), step_passes)
        starts, stops = (
            self._bounds[batches.astype(np.int64) + n].astype(np.int64) for n in (0, 1)
        )
        positions = np.concatenate([*map(np.arange, starts, stops)]).astype(np.uint64)
        sizes = stops - starts
        listed = (numbers, step_passes, sizes, sizes * valid)
        return self._located(epoch, positions, passes.repeat(sizes), listed)
