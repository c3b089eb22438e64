"""From a pipeline to its plan."""

import contextlib
from collections.abc import Iterator
from typing import Any

from feedline.core.settings import scan_limit
from feedline.pipeline.digests import Digests
from feedline.pipeline.kinds import StreamPipeline
from feedline.pipeline.pipeline import Pipeline
from feedline.planning.exchange import ALONE, Team
from feedline.planning.here import Here
from feedline.planning.indexed.buckets import BucketPlan
from feedline.planning.indexed.planner import IndexedPlan
from feedline.planning.manifest import Manifest, scan
from feedline.planning.plan import NO_STEP, Plan, Position
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import Policy
from feedline.stages.bucket import Buckets


def make_plan(survey: Survey, rank: int = 0, world_size: int = 1, uneven: bool = False) -> Plan:
    if isinstance(survey.pipeline, StreamPipeline):
        from feedline.planning.stream.planner import StreamPlan  # Large, and workers import this.

        return StreamPlan(survey, rank, world_size, uneven)
    kind = BucketPlan if isinstance(survey.pipeline.batch, Buckets) else IndexedPlan
    return kind(survey, rank, world_size)


@contextlib.contextmanager
def planned_here(
    pipeline: Pipeline, known: Manifest | None = None, team: Team = ALONE
) -> Iterator[tuple[Plan, Workers]]:
    """For questions that are asked outside a loader."""
    pipeline = pipeline.for_one_run()
    with contextlib.closing(Here(Digests(pipeline).applied())) as workers:
        manifest = known or scan(pipeline, workers, scan_limit(), team)
        yield make_plan(Survey(pipeline, manifest, workers, 0, Policy())), workers


def first_epoch(pipeline: Pipeline) -> Iterator[Any]:
    with planned_here(pipeline) as (plan, workers):
        for delivery in plan.feed(workers, Position(0, 0)):
            if delivery.value is not NO_STEP:
                yield delivery.value
            if delivery.after.epoch:
                return
