"""Where a new stage goes in a pipeline, when that is not simply the end."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import UsageError
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled, without_last
from feedline.pipeline.source import Source, Streaming
from feedline.stages.batched_map import BatchedMap
from feedline.stages.bucket import Buckets
from feedline.stages.cache import Cache
from feedline.stages.map import Filter, Map
from feedline.stages.measure import Counted, Keep
from feedline.stages.pack import TokenCount
from feedline.stages.packed_rows import Pack
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.sample import RepeatEach, Sample, Value
from feedline.stages.shuffle import Draw, Shuffle
from feedline.stages.stage import Stage
from feedline.stages.take import Cut, Skip, Take

# All that a block's samples become is held at once, so `flat_map` takes fewer than a file gives.
_UNROLLED = Streaming(block_size=64)


def reordered(old: Pipeline, *stages: Reorder) -> Pipeline:
    if old.batch:
        return replace(old, step_order=old.step_order + stages)
    return replace(old, sample_order=old.sample_order + stages)


def transformed(old: Pipeline, stage: Stage) -> Pipeline:
    if old.batch:
        return replace(old, step_transforms=(*old.step_transforms, stage))
    if type(stage) not in (Map, BatchedMap) and any(inner.packs_here for _, inner in old.walk()):
        raise UsageError(
            "Only map can follow pack on a stream, on a mix or on other samples that change with "
            "each pass. Call the other stages before pack."
        )
    return replace(old, sample_transforms=(*old.sample_transforms, stage))


def as_stream(old: Pipeline, streaming: Streaming | None = None, cause: str = "") -> Pipeline:
    if old.streaming:
        return old
    inner, repeats = without_last(old, Repeat) if old.endless else (old, ())
    return reordered(Pipeline(Unrolled(inner, streaming or _UNROLLED, cause)), *repeats)


def as_stream_beside(old: Pipeline, other: Streaming) -> Pipeline:
    """Indexed data that is joined with a stream is read as that one is, in the same lanes."""
    return as_stream(old, replace(other, block_size=min(other.block_size, _UNROLLED.block_size)))


def shuffled(old: Pipeline, stage: Shuffle) -> Pipeline:
    """A mix is shuffled in its parts, so that no tail goes unseen, and so is a stream's pack."""
    if (old.is_mix or old.packs_here) and all(
        isinstance(s, Repeat) and s.times for s in old.sample_order
    ):
        return old.with_nested([shuffled_part(part, stage) for part in old.nested])
    if old.endless:
        raise UsageError(
            "shuffle after an endless repeat cannot shuffle data that never ends. Write "
            ".shuffle().repeat(), which reshuffles each pass."
        )
    if stage.window_files is not None:
        _check_windows(old)
    check_stream_order(old, "shuffle")
    if any(inner.is_mix or inner.packs_here for _, inner in _stream_parts(old)):
        raise UsageError(
            "shuffle would deal out the files of a stream's mix or pack together with others. "
            "Call shuffle before concat."
        )
    return reordered(old if stage.window_files else _with_shuffled_mixes(old), stage)


def _with_shuffled_mixes(old: Pipeline) -> Pipeline:
    """A pass holds only a stretch of a mix's large part, which must not follow the files' order."""
    if not old.goes_on:
        return old
    if old.is_mix:
        parts = (part if part.varies else shuffled_part(part, Shuffle()) for part in old.nested)
        return old.with_nested(list(parts))
    return old.with_nested([_with_shuffled_mixes(part) for part in old.nested])


def shuffled_part(part: Pipeline, stage: Shuffle) -> Pipeline:
    if part.endless and part.varies:
        return part
    if isinstance(part.source, Unrolled) and part.nested[0].endless:  # A mix of endless parts.
        return part.with_nested([shuffled(part.nested[0], stage)])
    finite, repeats = without_last(part, Repeat) if part.endless else (part, ())
    return reordered(shuffled(finite, stage), *repeats)


def taken(old: Pipeline, count: int) -> Pipeline:
    """Where taking from the start in every pass would leave the rest unseen, it takes the next.

    That holds for a shuffled stream, whose files would never be read to their ends, and for a mix.
    But the first samples of a mix that is neither shuffled nor endless are a fixed set.
    """
    streams = [inner for _, inner in _stream_parts(old)]
    has_files = any(isinstance(inner.source, Source) for inner in streams)
    is_shuffled = any(Shuffle() in inner.order for inner in streams)
    is_cut = any(isinstance(s, Cut) for _, inner in old.walk() for s in inner.order)
    if (
        is_cut
        or (is_shuffled and (has_files or old.endless))
        or (old.goes_on and (old.varies or old.endless))
    ):
        return reordered(old, Cut(count))
    return reordered(_with_fixed_mixes(old), Take(count))


def _with_fixed_mixes(old: Pipeline) -> Pipeline:
    if not old.goes_on:
        return old
    new = old.with_nested([_with_fixed_mixes(part) for part in old.nested])
    if isinstance(new.source, Joined) and new.is_mix:
        return replace(new, source=replace(new.source, is_fixed=True))
    return new


def check_holding_out(old: Pipeline, stage: str) -> None:
    """Positions in a mix hold other samples in each pass, so they cannot keep any apart."""
    if old.goes_on and not old.endless:
        raise UsageError(
            f"{stage} after mix would choose other samples in each epoch, since the parts of a mix "
            f"go on where they stopped, and so mix training and held-out data. Call {stage} on the "
            "parts, and mix the results. Or fix the mix's samples first: mix.take(len(mix))."
        )


def packed(old: Pipeline, pack: Pack) -> Pipeline:
    """The form that any stage can follow. A loader then puts an endless one into lanes."""
    for _, part in old.walk():
        if part.weights and part.weights.by is None and len(part.nested) > 1:
            raise UsageError(
                "This mix is packed, so it must say what its weights count. Pass "
                f"by={pack.field!r} to mix for shares of the tokens, or by='samples' for shares "
                "of the documents, whose lengths then decide the shares of the tokens."
            )
    if pack.lanes and (not old.endless or any(s.streaming for s in old.sources().values())):
        raise UsageError(
            f"pack got lanes={pack.lanes}, which is for endless indexed data. Call repeat() before "
            "pack; or for a stream, pass stream=fl.Streaming(lanes=...) to its source."
        )
    finite, repeats = without_last(old, Repeat) if old.endless else (old, ())
    if (inner := _measured(finite, TokenCount(pack))) is None:
        return Pipeline(Packed(as_stream(old, cause="pack"), pack))
    return reordered(Pipeline(Packed(inner, pack, was_endless=old.endless)), *repeats)


def bucketed(old: Pipeline, buckets: Buckets) -> Pipeline:
    # Sorting all samples by length would undo what windows of files are for.
    is_local = any(isinstance(s, Shuffle) and s.window_files for s in old.sample_order)
    inner = None if is_local else _measured(old, buckets.length)
    return replace(inner or as_stream(old, cause="bucket"), batch=buckets)


def _measured(old: Pipeline, *tests: Stage, name: str | None = None) -> Pipeline | None:
    """Indexed data stays so if a measuring pass would meet the same samples in every pass."""
    fixed, later = without_last(old, Shuffle, Repeat)
    if old.streaming or fixed.varies or fixed.goes_on or fixed.endless:
        return None
    placed = tuple((test, len(old.sample_transforms)) for test in tests)
    # Filters just before share the pass, unless what they leave out would then be remembered.
    if isinstance(last := (None, *fixed.sample_order)[-1], Keep) and not last.name:
        between = old.sample_transforms[last.tests[0][1] :]
        if not any(isinstance(stage, Cache) for stage in between):
            fixed = replace(fixed, sample_order=fixed.sample_order[:-1])
            placed = last.tests[:-1] + placed
    return reordered(fixed, Keep(placed, name), *later)


def filtered(old: Pipeline, test: Filter, name: str | None) -> Pipeline:
    if indexed := _measured(old, test, Counted(), name=name):
        return indexed
    if name is not None:
        raise UsageError(
            "filter got a name, but here it has no verdicts to keep: it follows a stream, "
            "or a choice of samples that changes. Leave the name out, or filter earlier."
        )
    return transformed(as_stream(old, cause="filter"), test)


def sampled(old: Pipeline, by: str | int | Array, count: int | None, replaces: bool) -> Pipeline:
    """`by` is a field, or the weights."""
    if old.streaming or old.endless:
        raise UsageError(
            "sample needs indexed data of a known length. Leave out stream=True, and call it "
            "before repeat and flat_map. To weigh streams, use fl.mix."
        )
    if old.varies or old.goes_on:
        raise UsageError(
            "sample after shuffle, sample or mix would give each weight to another sample in every "
            "epoch. Call it first: its draws come in a random order already."
        )
    if isinstance(by, np.ndarray):
        return reordered(old, Sample(by, count, replaces))
    if any(isinstance(stage, Repeat) for stage in old.sample_order[-1:]):
        raise UsageError("sample by a field cannot follow repeat. Pass n, or repeat afterwards.")
    counted = _measured(old, Value(by, math.inf))
    assert counted is not None
    return reordered(counted, Sample(None, count, replaces))


def each_repeated(old: Pipeline, times: int) -> Pipeline:
    if old.streaming:
        raise UsageError(
            "repeat_each needs indexed data. On a stream, write "
            f".flat_map(lambda sample: [sample] * {times}) before the augmentation."
        )
    for _, inner in old.walk():
        is_drawn = any(isinstance(stage, Draw) for stage in inner.sample_order)
        if is_drawn or (isinstance(inner.source, Packed) and inner.nested[0].varies):
            raise UsageError(
                "repeat_each cannot follow random byte windows or a pack of shuffled documents, "
                "since each copy would be cut anew. Give byte_windows a stride, or shuffle after "
                "pack."
            )
    return reordered(old, RepeatEach(times))


def check_stream_order(pipeline: Pipeline, stage: str) -> None:
    """Workers shuffle and choose a stream's records before the trainer counts them."""
    for depth, inner in _stream_parts(pipeline):
        # Shuffling a concat deals all its files together, once each.
        kinds = (Take, Skip, Repeat) if depth and stage == "shuffle" else (Take, Skip)
        if earlier := next((s for s in inner.sample_order if isinstance(s, kinds)), None):
            weigh = " To weigh the parts of a concat, list one twice, or split it." * bool(depth)
            raise UsageError(
                f"{stage} cannot follow {earlier} on a stream, whose samples are counted last. "
                f"Call {stage} first, or hold data out with split.{weigh}"
            )


def why_it_varies(pipeline: Pipeline, stage: str) -> tuple[str, str]:
    """What gives other samples in each pass, and how `stage` can come without that."""
    kinds = {type(each) for _, inner in pipeline.walk() for each in inner.sample_order}
    if Draw in kinds:
        return "random byte windows", "Give byte_windows a stride"
    cause = "sample" if Sample in kinds else "shuffle"
    return cause, f"Call {stage} before {cause}"


def _check_windows(pipeline: Pipeline) -> None:
    if pipeline.streaming:
        raise UsageError(
            "window_files is for indexed data. A stream mixes the files that it has open: pass "
            "stream=fl.Streaming(open_files=...), and call shuffle() with no argument."
        )
    if pipeline.varies:
        cause, fix = why_it_varies(pipeline, "shuffle")
        raise UsageError(
            f"window_files needs the samples in their files' order, which is lost after {cause}. "
            f"{'Shuffle only once' if cause == 'shuffle' else fix}."
        )


def _stream_parts(pipeline: Pipeline) -> Iterator[tuple[int, Pipeline]]:
    return ((len(route), inner) for route, inner in pipeline.walk() if inner.streaming)
