"""Gives an endless `pack` the form in which a loader runs it: in lanes, with no measuring pass.

Each part of its input becomes endless by itself, and its samples are dealt to the lanes, which
filter, mix and pack for themselves. This comes last, since it is only possible if all the later
stages suit a stream. The form that was built also serves the states that were saved with it.
"""

from dataclasses import replace
from typing import Any

from feedline.dataset import building
from feedline.pipeline.kinds import StreamPipeline
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled, without_last
from feedline.pipeline.source import Streaming
from feedline.stages.batched_map import BatchedMap
from feedline.stages.bucket import Buckets
from feedline.stages.map import Filter, Map, SteadyFilter
from feedline.stages.measure import Keep
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle
from feedline.stages.take import Cut, Skip, Take

_ENDLESS = Repeat(None)


def in_lanes(pipeline: Pipeline) -> Pipeline:
    """The same object, if it has no such `pack`."""
    return _converted(pipeline) or pipeline


def _converted(old: Pipeline) -> Pipeline | None:
    source, order = old.source, old.sample_order
    if isinstance(source, Joined):
        parts = list(map(_converted, old.nested))
        if old.streaming and any(parts):
            return old.with_nested(
                [new or same for new, same in zip(parts, old.nested, strict=True)]
            )
        if all(parts) and all(part.endless for part in old.nested) and _suits_stream(old):
            return _over(replace(source, pipelines=tuple(filter(None, parts))), old)
    if not isinstance(source, Packed):
        return None
    if source.was_endless:
        old = replace(old, sample_order=order[order.index(_ENDLESS) + 1 :])
    if not (source.pipeline.endless or (source.was_endless and _suits_stream(old))):
        return None
    streams = source.pipeline.file_streams()
    if streams and not (source.pipeline.weights and source.pipeline.weights.names):
        return None  # Its files are in lanes already.
    if any(inner.pack for _, inner in source.pipeline.walk()):
        return None
    lanes = streams[0].lanes if streams else source.pack.lanes
    documents = _endless(source.pipeline, Streaming(1, 1, lanes))
    if documents.varies:
        old = replace(old, sample_order=_cut(old.sample_order), step_order=_cut(old.step_order))
    return _over(Packed(documents, source.pack, in_lanes=True), old)


def _over(source: Joined | Packed, old: Pipeline) -> Pipeline:
    """A pipeline's stages, on the stream that its source has become."""
    fields: dict[str, Any] = vars(old) | {"source": source}
    return StreamPipeline(**fields)


def _cut(order: tuple[Reorder, ...]) -> tuple[Reorder, ...]:
    """Shuffled anew for each epoch, documents would come again while others never do."""
    return tuple(Cut(stage.count) if isinstance(stage, Take) else stage for stage in order)


def _suits_stream(rows: Pipeline) -> bool:
    """Whether the stages after an indexed `pack` do on a stream all that they would do on it."""
    is_cut = bool(rows.sample_order)
    return (
        all(type(stage) in (Map, BatchedMap) for stage in rows.sample_transforms)
        and all(isinstance(stage, Take) for stage in rows.sample_order)
        and not (is_cut and rows.batch and rows.batch.remainder == "pad")
        and not isinstance(rows.batch, Buckets)
        and not any(isinstance(stage, Skip) for stage in rows.step_order)
        and not any(stage.kept_under for stage in rows.step_transforms)
    )


def _endless(old: Pipeline, how: Streaming) -> Pipeline:
    source, (bare, _) = old.source, without_last(old, Repeat)
    if isinstance(source, Joined) and source.weights and not (source.is_fixed or bare.order):
        names = source.weights.names or tuple(map(str, range(len(old.nested))))
        parts = tuple(_endless(part, how) for part in old.nested)
        return _over(Joined(parts, replace(source.weights, names=names)), bare)
    if isinstance(source, Unrolled) and not without_last(old, Shuffle, Repeat)[0].order:
        inner = source.pipeline
        if Shuffle() in old.order and not (inner.endless and inner.varies):
            inner = building.shuffled_part(inner, Shuffle())
        inner = _endless(inner, how)
        return replace(inner, sample_transforms=inner.sample_transforms + old.sample_transforms)
    endless = old if old.endless else old.reordered(_ENDLESS)
    if old.streaming:
        return endless
    return StreamPipeline(Unrolled(_unmeasured(endless), how, "pack", is_dealt=True))


def _unmeasured(old: Pipeline) -> Pipeline:
    """With the filters as stages, unless they have names or a later stage counts what they keep."""
    order, stages = list(old.sample_order), list(old.sample_transforms)
    for number, stage in reversed(list(enumerate(order))):
        if isinstance(stage, Keep) and not stage.name:
            del order[number]
            for test, after in reversed(stage.tests):
                if isinstance(test, Filter):
                    stages.insert(after, SteadyFilter(**vars(test)))
        elif not isinstance(stage, Shuffle | Repeat):
            break
    else:
        if isinstance(old.source, Joined) and not old.is_mix:
            old = old.with_nested(list(map(_unmeasured, old.nested)))
    return replace(old, sample_order=tuple(order), sample_transforms=tuple(stages))
