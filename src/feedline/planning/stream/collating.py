"""A stream's samples are put in order in the trainer. Users' code then gets them on a worker."""

import io
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.core import pictures
from feedline.core.errors import FeedlineError
from feedline.execution.executor import batch_here
from feedline.execution.explaining import explained
from feedline.pipeline.request import Collate, Step
from feedline.planning.plan import Delivery
from feedline.planning.survey import Survey
from feedline.planning.workers import Task, Workers


class Unbatched(NamedTuple):
    samples: list[Any]
    step: Step


def batched(survey: Survey, workers: Workers, feed: Iterator[Delivery]) -> Iterator[Delivery]:
    """The feed, with a batch in place of each `Unbatched` value."""
    pipeline = survey.pipeline
    has_work = pipeline.step_transforms or (pipeline.batch and pipeline.batch.collate)
    # Stacking alone costs less than the journey, and a shared job's workers know no batches.
    if has_work and workers.are_elsewhere and not survey.policy.is_shared:
        yield from _on_workers(workers, feed, survey.seed)
        return
    for value, after, faults in feed:
        if isinstance(value, Unbatched):
            value = batch_here(pipeline, value.samples, survey.seed, value.step)
        yield Delivery(value, after, faults)


def _on_workers(workers: Workers, feed: Iterator[Delivery], seed: int) -> Iterator[Delivery]:
    out: deque[Delivery] = deque()
    failure = None  # It is raised at its own step.
    while True:
        # Two more for each one taken, so that the first batch need not wait for a whole window.
        for _ in range(0 if failure else min(2, max(not out, workers.window() - len(out)))):
            try:
                if (delivery := next(feed, None)) is None:
                    break
                if isinstance(delivery.value, Unbatched):
                    task = workers.submit(Task(_request(delivery.value, seed)))
                    delivery = delivery._replace(value=task)
            except FeedlineError as error:
                failure = error
                break
            out.append(delivery)
        if not out:
            if failure:
                raise failure
            return
        value, after, faults = out.popleft()
        yield Delivery(_batch(workers, value) if isinstance(value, Task) else value, after, faults)


def _request(unbatched: Unbatched, seed: int) -> Collate:
    with explained(lambda: f"batch {unbatched.step.number}"):
        pictures.Pickler(file := io.BytesIO(), 5).dump(unbatched.samples)
    return Collate(file.getvalue(), seed, unbatched.step)


def _batch(workers: Workers, task: Task) -> Any:
    workers.wait(lambda: task.outcome)
    return task.answer().value.columns[0]
