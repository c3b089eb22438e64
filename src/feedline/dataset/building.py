"""Where a new stage goes in a pipeline, when that is not simply the end."""

import math
from dataclasses import replace

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import UsageError
from feedline.pipeline.kinds import IndexedPipeline, StreamPipeline
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled, without_last
from feedline.stages.bucket import Buckets
from feedline.stages.map import Filter
from feedline.stages.measure import Counted
from feedline.stages.pack import TokenCount
from feedline.stages.packed_rows import Pack
from feedline.stages.repeat import Repeat
from feedline.stages.sample import RepeatEach, Sample, Value
from feedline.stages.shuffle import Draw, Shuffle
from feedline.stages.take import Cut, Skip, Take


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
    if any(inner.is_mix or inner.packs_here for _, inner in old.streams()):
        raise UsageError(
            "shuffle would deal out the files of a stream's mix or pack together with others. "
            "Call shuffle before concat."
        )
    return (old if stage.window_files else _with_shuffled_mixes(old)).reordered(stage)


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
    return shuffled(finite, stage).reordered(*repeats)


def taken(old: Pipeline, count: int) -> Pipeline:
    """Where taking from the start in every pass would leave the rest unseen, it takes the next.

    That holds for a shuffled stream, whose files would never be read to their ends, and for a mix.
    But the first samples of a mix that is neither shuffled nor endless are a fixed set.
    """
    is_shuffled = any(Shuffle() in inner.order for _, inner in old.streams())
    is_cut = any(isinstance(s, Cut) for _, inner in old.walk() for s in inner.order)
    if (
        is_cut
        or (is_shuffled and (old.file_streams() or old.endless))
        or (old.goes_on and (old.varies or old.endless))
    ):
        return old.reordered(Cut(count))
    return _with_fixed_mixes(old).reordered(Take(count))


def _with_fixed_mixes(old: Pipeline) -> Pipeline:
    if not old.goes_on:
        return old
    new = old.with_nested([_with_fixed_mixes(part) for part in old.nested])
    if isinstance(new.source, Joined) and new.is_mix:
        return replace(new, source=replace(new.source, is_fixed=True))
    return new


def packed(old: Pipeline, pack: Pack) -> Pipeline:
    """The form that any stage can follow. A loader then puts an endless one into lanes."""
    for _, part in old.walk():
        if part.weights and part.weights.by is None and len(part.nested) > 1:
            raise UsageError(
                "This mix is packed, so it must say what its weights count. Pass "
                f"by={pack.field!r} to mix for shares of the tokens, or by='samples' for shares "
                "of the documents, whose lengths then decide the shares of the tokens."
            )
    if pack.lanes and (not old.endless or old.file_streams()):
        raise UsageError(
            f"pack got lanes={pack.lanes}, which is for endless indexed data. Call repeat() before "
            "pack; or for a stream, pass stream=fl.Streaming(lanes=...) to its source."
        )
    finite, repeats = without_last(old, Repeat) if old.endless else (old, ())
    if (inner := finite.measured(TokenCount(pack))) is None:
        return StreamPipeline(Packed(old.as_stream(cause="pack"), pack))
    return IndexedPipeline(Packed(inner, pack, was_endless=old.endless)).reordered(*repeats)


def bucketed(old: Pipeline, buckets: Buckets) -> Pipeline:
    # Sorting all samples by length would undo what windows of files are for.
    is_local = any(stage.window_files for stage in old.sample_order)
    inner = None if is_local else old.measured(buckets.length)
    return replace(inner or old.as_stream(cause="bucket"), batch=buckets)


def filtered(old: Pipeline, test: Filter, name: str | None) -> Pipeline:
    if indexed := old.measured(test, Counted(), name=name):
        return indexed
    if name is not None:
        raise UsageError(
            "filter got a name, but here it has no verdicts to keep: it follows a stream, "
            "or a choice of samples that changes. Leave the name out, or filter earlier."
        )
    return old.as_stream(cause="filter").transformed(test)


def sampled(old: Pipeline, by: str | int | Array, count: int | None, replaces: bool) -> Pipeline:
    """`by` is a field, or the weights."""
    old.require_index(
        "sample needs indexed data. Leave out stream=True, and call it before flat_map. To weigh "
        "streams, use fl.mix."
    )
    if old.endless:
        raise UsageError("sample needs indexed data of a known length. Call it before repeat.")
    if old.varies or old.goes_on:
        raise UsageError(
            "sample after shuffle, sample or mix would give each weight to another sample in every "
            "epoch. Call it first: its draws come in a random order already."
        )
    if isinstance(by, np.ndarray):
        return old.reordered(Sample(by, count, replaces))
    if any(isinstance(stage, Repeat) for stage in old.sample_order[-1:]):
        raise UsageError("sample by a field cannot follow repeat. Pass n, or repeat afterwards.")
    counted = old.measured(Value(by, math.inf))
    assert counted is not None
    return counted.reordered(Sample(None, count, replaces))


def each_repeated(old: Pipeline, times: int) -> Pipeline:
    old.require_index(
        "repeat_each needs indexed data. On a stream, write "
        f".flat_map(lambda sample: [sample] * {times}) before the augmentation."
    )
    for _, inner in old.walk():
        is_drawn = any(isinstance(stage, Draw) for stage in inner.sample_order)
        if is_drawn or (inner.pack and inner.nested[0].varies):
            raise UsageError(
                "repeat_each cannot follow random byte windows or a pack of shuffled documents, "
                "since each copy would be cut anew. Give byte_windows a stride, or shuffle after "
                "pack."
            )
    return old.reordered(RepeatEach(times))


def check_stream_order(pipeline: Pipeline, stage: str) -> None:
    """Workers shuffle and choose a stream's records before the trainer counts them."""
    for route, inner in pipeline.streams():
        # Shuffling a concat deals all its files together, once each.
        kinds = (Take, Skip, Repeat) if route and stage == "shuffle" else (Take, Skip)
        if earlier := next((s for s in inner.sample_order if isinstance(s, kinds)), None):
            weigh = " To weigh the parts of a concat, list one twice, or split it." * bool(route)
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
    pipeline.require_index(
        "window_files is for indexed data. A stream mixes the files that it has open: pass "
        "stream=fl.Streaming(open_files=...), and call shuffle() with no argument."
    )
    if pipeline.varies:
        cause, fix = why_it_varies(pipeline, "shuffle")
        raise UsageError(
            f"window_files needs the samples in their files' order, which is lost after {cause}. "
            f"{'Shuffle only once' if cause == 'shuffle' else fix}."
        )
