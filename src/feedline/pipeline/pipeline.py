"""The frozen description of a pipeline: all that planners and the executor know of it."""

from dataclasses import dataclass

from feedline.pipeline.reorder import Reorder, Repeat, Take
from feedline.pipeline.source import Source
from feedline.pipeline.transform import Batch, Transform


@dataclass(frozen=True)
class Pipeline:
    """Randomness is keyed by record, so transforms and reorderings commute and are kept apart."""

    source: Source
    sample_order: tuple[Reorder, ...] = ()
    sample_transforms: tuple[Transform, ...] = ()
    batch: Batch | None = None
    step_order: tuple[Reorder, ...] = ()
    step_transforms: tuple[Transform, ...] = ()

    @property
    def order(self) -> tuple[Reorder, ...]:
        return self.sample_order + self.step_order

    @property
    def endless(self) -> bool:
        for stage in reversed(self.order):
            if isinstance(stage, Take):
                return False
            if stage == Repeat(None):
                return True
        return False
