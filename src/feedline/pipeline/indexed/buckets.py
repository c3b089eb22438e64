"""Plans a `bucket`: whole batches are dealt to the ranks as lone samples would be."""

from collections.abc import Callable, Iterator

import numpy as np

from feedline.order.keys import Words
from feedline.pipeline.building import without_last
from feedline.pipeline.indexed.grouping import ByLength, Sweeps
from feedline.pipeline.indexed.planner import IndexedPlan
from feedline.pipeline.indexed.window import Errand
from feedline.pipeline.orders import Order, Span
from feedline.pipeline.reorder import Repeat, Shuffle, stage_keys
from feedline.pipeline.request import Step


class BucketPlan(IndexedPlan):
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
        order: Order = Span(0, len(self._bounds) - 1)
        for stage, key in zip(stages, stage_keys(stages, self.survey.seed, "order"), strict=True):
            order = order.then(stage, key)
        return order

    def _chunk(self, epoch: int, steps: Words, block: Callable[[], int]) -> Iterator[Errand]:
        steps, step_passes, places, valid = self._positions(epoch, steps)
        batches, passes = self._samples.locate(places.ravel(), step_passes)
        masked = () if self.survey.policy.masks else None
        for row, batch in enumerate(batches.tolist()):
            positions = np.arange(*self._bounds[batch : batch + 2], dtype=np.uint64)
            asked = (positions, np.full_like(positions, passes[row]))
            spots = np.stack([*asked, positions, *self.survey.orders[()].locate(*asked)])
            real = len(positions) * int(valid[row])
            step = Step(int(steps[row]), int(step_passes[row]), self.rank, real, masked)
            yield Errand(epoch, step, spots)
