"""Where a new stage goes in a pipeline, when that is not simply the end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from feedline.core.errors import UsageError
from feedline.pipeline.pipeline import Pipeline, Unrolled
from feedline.pipeline.reorder import Keep, Reorder, Repeat, Shuffle, Skip, Take
from feedline.pipeline.source import Streaming
from feedline.pipeline.transform import Filter, Map, Transform, Verdict

# All that a block's samples become is held at once, so `flat_map` takes fewer than a file gives.
_UNROLLED = Streaming(block_size=64)


def reordered(old: Pipeline, *stages: Reorder) -> Pipeline:
    if old.batch:
        return replace(old, step_order=old.step_order + stages)
    return replace(old, sample_order=old.sample_order + stages)


def transformed(old: Pipeline, stage: Transform) -> Pipeline:
    if old.batch:
        return replace(old, step_transforms=(*old.step_transforms, stage))
    return replace(old, sample_transforms=(*old.sample_transforms, stage))


def without_last(old: Pipeline, *kinds: type[Reorder]) -> tuple[Pipeline, Sequence[Reorder]]:
    """The pipeline before its last stages of these kinds, and those stages."""
    cut = len(old.sample_order)
    while cut and isinstance(old.sample_order[cut - 1], kinds):
        cut -= 1
    return replace(old, sample_order=old.sample_order[:cut]), old.sample_order[cut:]


def as_stream(old: Pipeline, streaming: Streaming | None = None) -> Pipeline:
    if old.streaming:
        return old
    inner, repeats = without_last(old, Repeat) if old.endless else (old, ())
    if inner.endless:
        raise UsageError(
            "skip after an endless repeat cannot come before flat_map or filter. Call skip after "
            "them, or before repeat."
        )
    return reordered(Pipeline(Unrolled(inner, streaming or _UNROLLED)), *repeats)


def filtered(old: Pipeline, test: Map, name: str | None) -> Pipeline:
    """Indexed data stays so if the filter has the same samples to choose from in each pass."""
    fixed, later = without_last(old, Shuffle, Repeat)
    options = (test.function, test.label, test.seed_globals)
    if not (old.streaming or fixed.varies or fixed.endless):
        return reordered(fixed, Keep(Verdict(*options), len(old.sample_transforms), name), *later)
    if name is not None:
        raise UsageError(
            "filter got a name, but here it has no verdicts to keep: it follows a stream, "
            "or a choice of samples that changes. Leave the name out, or filter earlier."
        )
    return transformed(as_stream(old), Filter(*options))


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


def check_windows(pipeline: Pipeline) -> None:
    if pipeline.streaming:
        raise UsageError(
            "window_files is for indexed data. A stream mixes the files that it has open: pass "
            "stream=fl.Streaming(open_files=...), and call shuffle() with no argument."
        )
    if pipeline.varies:
        raise UsageError(
            "window_files needs the samples in their files' order, but they are shuffled or "
            "drawn at random already. Shuffle once, and give byte_windows a stride."
        )


def _stream_parts(pipeline: Pipeline) -> Iterator[tuple[int, Pipeline]]:
    return ((len(route), inner) for route, inner in pipeline.walk() if inner.streaming)
