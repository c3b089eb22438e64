"""The two kinds of pipeline. Its source decides which one it is, and no stage changes that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import cast

from feedline.core.errors import UsageError
from feedline.pipeline.pipeline import UNROLLED, Joined, Packed, Pipeline, Unrolled, without_last
from feedline.pipeline.source import Source, Streaming
from feedline.stages.batched_map import BatchedMap
from feedline.stages.map import Map
from feedline.stages.measure import Keep
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle
from feedline.stages.split import HashSplit, Split
from feedline.stages.stage import Route, Stage


def pipeline_of(source: Source | Joined | Packed) -> Pipeline:
    return StreamPipeline(source) if source.streaming else IndexedPipeline(source)


@dataclass(frozen=True)
class IndexedPipeline(Pipeline):
    """Any of its samples can be reached at once."""

    def __post_init__(self) -> None:
        assert self.source.streaming is None

    @property
    def kind(self) -> str:
        return "indexed"

    def as_stream(self, streaming: Streaming = UNROLLED, cause: str = "") -> Pipeline:
        inner, repeats = without_last(self, Repeat) if self.endless else (self, ())
        return StreamPipeline(Unrolled(inner, streaming, cause)).reordered(*repeats)

    def measured(self, *tests: Stage, name: str | None = None) -> Pipeline | None:
        fixed, later = without_last(self, Shuffle, Repeat)
        if fixed.varies or fixed.goes_on or fixed.endless:
            return None
        placed = tuple((test, len(self.sample_transforms)) for test in tests)
        # Filters just before share the pass, unless what they leave out would then be remembered.
        if isinstance(last := (None, *fixed.sample_order)[-1], Keep) and not last.name:
            between = self.sample_transforms[last.tests[0][1] :]
            if not any(stage.kept_under for stage in between):
                fixed = replace(fixed, sample_order=fixed.sample_order[:-1])
                placed = last.tests[:-1] + placed
        return fixed.reordered(Keep(placed, name), *later)

    def split(self, shares: tuple[Fraction, ...], piece: int, seed: int) -> Pipeline:
        self.check_holding_out("split")
        return self.reordered(Split(shares, piece, seed))


@dataclass(frozen=True)
class StreamPipeline(Pipeline):
    """Its samples are read in order, in lanes."""

    def __post_init__(self) -> None:
        assert self.source.streaming is not None

    @property
    def kind(self) -> str:
        sources = (inner.source for _, inner in self.walk())
        cause = next((s.cause for s in sources if isinstance(s, Unrolled) and s.cause), None)
        return f"a stream from {cause} on" if cause else "a stream"

    @property
    def streaming(self) -> Streaming:
        return cast(Streaming, self.source.streaming)

    @property
    def packs_here(self) -> bool:
        return self.pack is not None

    @property
    def loses_by_restart(self) -> bool:
        return self.endless

    def streams(self, route: Route = ()) -> Iterator[tuple[Route, Pipeline]]:
        yield route, self
        for number, inner in enumerate(self.nested):
            yield from inner.streams((*route, number))

    def require_index(self, refusal: str) -> None:
        raise UsageError(refusal)

    def transformed(self, stage: Stage) -> Pipeline:
        follows_pack = not self.batch and any(inner.packs_here for _, inner in self.streams())
        if follows_pack and type(stage) not in (Map, BatchedMap):
            raise UsageError(
                "Only map can follow pack on a stream, on a mix or on other samples that change "
                "with each pass. Call the other stages before pack."
            )
        return super().transformed(stage)

    def as_stream(self, streaming: Streaming = UNROLLED, cause: str = "") -> Pipeline:
        return self

    def measured(self, *tests: Stage, name: str | None = None) -> None:
        return None

    def split(self, shares: tuple[Fraction, ...], piece: int, seed: int) -> Pipeline:
        stages = (stage for _, inner in self.streams() for stage in inner.sample_transforms)
        depth = sum(stage.goes_by_place for stage in stages)
        return self.transformed(HashSplit(shares, piece, seed, depth))
