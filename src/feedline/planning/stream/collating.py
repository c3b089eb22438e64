"""A stream's samples are put in order in the trainer. Users' code then gets them on a worker."""

import io
import itertools
from collections import deque
from collections.abc import Iterator

import msgspec

from feedline.core import pictures
from feedline.core.errors import FeedlineError
from feedline.core.rows import Rows
from feedline.execution.batching import with_valid
from feedline.execution.executor import batch_here
from feedline.execution.explaining import explained
from feedline.pipeline.request import Collate
from feedline.planning.plan import Delivery, Position
from feedline.planning.stream.steps import Drawn
from feedline.planning.survey import Survey
from feedline.planning.workers import Task, Workers
from feedline.stages.bad_samples import StandIn, fault_error
from feedline.stages.bucket import Buckets


def delivery(survey: Survey, drawn: Drawn, pass_number: int, after: Position) -> Delivery:
    """A step with stand-ins for its bad samples. With `batch`, its value is still a `Drawn`."""
    samples, step = drawn
    batch, masks = survey.pipeline.batch, survey.policy.masks
    if isinstance(batch, Buckets):
        (samples,) = samples
        step = msgspec.structs.replace(step, size=len(samples), valid=len(samples))
    samples = samples.columns if isinstance(samples, Rows) else samples
    listed = samples if isinstance(samples, list) else []
    bad = {row: s.fault for row, s in enumerate(listed) if type(s) is StandIn}
    if bad and not survey.policy.tolerant:
        raise fault_error(bad[min(bad)])
    if bad:
        samples = [s.sample if row in bad else s for row, s in enumerate(listed)]
    faults = list(bad.values())
    if batch is None:
        return Delivery(with_valid(samples[0], not bad) if masks else samples[0], after, faults)
    masked = tuple(bad) if masks else None
    step = msgspec.structs.replace(step, pass_number=pass_number, masked=masked)
    return Delivery(Drawn(samples, step), after, faults)


def batched(survey: Survey, workers: Workers, feed: Iterator[Delivery]) -> Iterator[Delivery]:
    """The feed, with a batch in place of each `Drawn` value."""
    pipeline = survey.pipeline
    has_work = pipeline.step_transforms or (pipeline.batch and pipeline.batch.collate)
    # Stacking alone costs less than the journey, and a shared job's workers know no batches.
    if has_work and workers.are_elsewhere and not survey.policy.is_shared:
        yield from _on_workers(workers, feed, survey.seed)
        return
    for value, after, faults in feed:
        if isinstance(value, Drawn):
            value = batch_here(pipeline, value.samples, survey.seed, value.step)
        yield Delivery(value, after, faults)


def _on_workers(workers: Workers, feed: Iterator[Delivery], seed: int) -> Iterator[Delivery]:
    out: deque[Delivery | FeedlineError] = deque()
    upcoming: Iterator[Delivery] = (_submitted(workers, each, seed) for each in feed)
    while True:
        # Two more for each one taken, so that the first batch need not wait for a whole window.
        try:
            out += itertools.islice(upcoming, min(2, max(not out, workers.window() - len(out))))
        except FeedlineError as error:
            out.append(error)  # It has ended `upcoming`, and is raised at its own step.
        if not out:
            return
        if isinstance(each := out.popleft(), FeedlineError):
            raise each
        if isinstance(each.value, Task):
            each = each._replace(value=workers.awaited(each.value).value.columns[0])
        yield each


def _submitted(workers: Workers, each: Delivery, seed: int) -> Delivery:
    if not isinstance(drawn := each.value, Drawn):
        return each
    with explained(lambda: f"batch {drawn.step.number}"):
        pictures.Pickler(file := io.BytesIO(), 5).dump(drawn.samples)
    return each._replace(value=workers.submit(Task(Collate(file.getvalue(), seed, drawn.step))))
