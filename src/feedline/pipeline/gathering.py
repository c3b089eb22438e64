"""Streams and shared jobs receive samples, and make their batches in the calling thread."""

from typing import Any

import numpy as np

from feedline.core.errors import BatchError, SampleError
from feedline.pipeline import seeding
from feedline.pipeline.batching import gather, transform_batch
from feedline.pipeline.execution.explaining import explained
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.reorder import stage_keys
from feedline.pipeline.request import Step


def batch_here(pipeline: Pipeline, samples: list[Any], seed: int, step: Step) -> Any:
    transforms = pipeline.step_transforms
    stages = list(zip(transforms, stage_keys(transforms, seed, "step"), strict=True))

    def make() -> Any:
        assert pipeline.batch is not None
        try:
            batch = gather(pipeline.batch, samples, len(samples), seed, step, np.empty)
        except SampleError as error:
            raise BatchError(f"row {error.row}: {error}") from error.__cause__
        return transform_batch(stages, batch, step, np.empty)

    with explained(lambda: f"batch {step.number}"):
        return seeding.as_on_a_worker(make)
