"""What a stream's pipeline tells before anything is read: its length, its epochs, its order."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum

from feedline.core.errors import UsageError
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled
from feedline.planning.survey import Survey
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Route
from feedline.stages.take import Skip, Take

IN_LANES = ".lanes()"  # In a state's order, after a `pack` that needed no measuring pass.


class Unknown(Enum):
    """A length is known only where `take` cuts a stream that is endless."""

    FINITE = 1


Length = int | Unknown | None  # None if endless.


def lane_length(pipeline: Pipeline, lane: int, lanes: int) -> Length:
    length: Length = Unknown.FINITE
    if pipeline.nested and all(inner.endless for inner in pipeline.nested):
        length = None
    elif isinstance(pipeline.source, Joined) and not pipeline.is_mix:
        lengths = [lane_length(inner, lane, lanes) for inner in pipeline.nested]
        known = [n for n in lengths if isinstance(n, int)]
        length = sum(known) if len(known) == len(lengths) else length
    return length_after(pipeline.sample_order, length, lane, lanes)


def total_length(pipeline: Pipeline, some: Iterable[int], lanes: int) -> int:
    lengths = (lane_length(pipeline, lane, lanes) for lane in some)
    return sum(length for length in lengths if isinstance(length, int))


def length_after(
    stages: Sequence[Reorder], length: Length, lane: int = 0, lanes: int = 1
) -> Length:
    for stage in stages:
        if stage == Repeat(None):
            length = None
        elif not isinstance(length, Unknown):
            length = stage.in_lane(lane, lanes).length(length)
    return length


def indexed_length(survey: Survey, route: Route) -> int | None:
    """Of one pass, if this is indexed data that is read as files, and gives each sample once."""
    part = survey.pipeline.at(route)
    is_indexed = isinstance(part.source, Unrolled) and not part.source.is_dealt
    holders = (survey.pipeline.at(route[:depth]) for depth in range(len(route) + 1))
    if not is_indexed or any(s.chooses for each in holders for s in each.sample_transforms):
        return None
    order = survey.orders[*route, 0]
    return order.length or order.pass_length


def goes_on(pipeline: Pipeline) -> bool:
    """Whether a pass begins at cursors that the one before it has left."""
    return any(inner.goes_on_itself for _, inner in pipeline.streams())


def is_one_pass(pipeline: Pipeline) -> bool:
    """Whether the epochs are cut from an endless, shuffled stream, and so all draw as the first."""
    last = "step_order" if pipeline.step_order else "sample_order"
    *earlier, cut = getattr(pipeline, last) or [None]
    stages = (stage for _, inner in pipeline.streams() for stage in inner.order)
    uncut = replace(pipeline, **{last: tuple(earlier)})  # type: ignore[arg-type]
    return isinstance(cut, Take) and uncut.endless and Shuffle() in stages


def refuse_skip(pipeline: Pipeline, lanes: int) -> None:
    for _, inner in pipeline.streams():
        before = itertools.takewhile(lambda stage: stage != Repeat(None), inner.order)
        if any(isinstance(stage, Skip) and stage.count for stage in before):
            raise UsageError(
                f"A stream in {lanes} lanes has no first samples to skip, so what take holds out "
                "would be trained on. Hold data out with split, or by files; drop headers with "
                "filter."
            )


def describe(survey: Survey, route: Route = ()) -> str:
    """What decides the order of the samples, as a saved state has it."""
    pipeline = survey.pipeline.at(route)
    choices = (s for s in pipeline.sample_transforms if s.chooses)
    return ".".join(map(str, (describe_source(survey, route), *choices, *pipeline.sample_order)))


def describe_source(survey: Survey, route: Route) -> str:
    pipeline = survey.pipeline.at(route)
    source, streaming = pipeline.source, pipeline.streaming
    assert streaming is not None
    settings = f"open_files={streaming.open_files}, block_size={streaming.block_size}"
    if isinstance(source, Joined):
        inner = ", ".join(describe(survey, (*route, n)) for n in range(len(pipeline.nested)))
        if not (weights := source.weights):
            return f"concat({inner})"
        labels = ", ".join(map(weights.label, range(len(pipeline.nested))))
        return f"mix[{labels}{f' by {weights.field}' if weights.field else ''}]({inner})"
    if isinstance(source, Packed):
        return f"{describe(survey, (*route, 0))}.pack({source.pack}){IN_LANES * source.in_lanes}"
    if isinstance(source, Unrolled):
        order = survey.orders[*route, 0]
        if not source.is_dealt:
            return f"{order}.stream({settings})".removeprefix(".")
        stages = (s for _, p in source.pipeline.walk() for s in p.sample_transforms)
        return ".".join(map(str, (order, *(s for s in stages if s.chooses))))
    return f"stream({settings})"
