"""What is known of a stream's length: only where `take` cuts one that is endless."""

from collections.abc import Sequence
from enum import Enum

from feedline.pipeline.pipeline import Joined, Pipeline
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat


class Unknown(Enum):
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


def length_after(
    stages: Sequence[Reorder], length: Length, lane: int = 0, lanes: int = 1
) -> Length:
    for stage in stages:
        if stage == Repeat(None):
            length = None
        elif not isinstance(length, Unknown):
            length = stage.in_lane(lane, lanes).length(length)
    return length
