"""The frozen description of a pipeline: all that planners and the executor know of it."""

import abc
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from feedline.core.errors import UsageError
from feedline.pipeline.source import Source, Streaming
from feedline.stages.batch import Batch
from feedline.stages.mix import Weights
from feedline.stages.packed_rows import Pack
from feedline.stages.reorder import Reorder
from feedline.stages.stage import Route, Stage

# All that a block's samples become is held at once, so `flat_map` takes fewer than a file gives.
UNROLLED = Streaming(block_size=64)


@dataclass(frozen=True, eq=False)
class Joined:
    """Pipelines, all indexed or all streams: one after another, or with `weights` interleaved."""

    pipelines: tuple["Pipeline", ...]
    weights: Weights | None = None
    is_fixed: bool = False  # Whether a mix starts its parts anew in each pass.

    @property
    def streaming(self) -> Streaming | None:
        return self.pipelines[0].source.streaming


@dataclass(frozen=True, eq=False)
class Packed:
    """A pipeline's documents as rows: by their measured lengths, or in a stream's lanes."""

    pipeline: "Pipeline"
    pack: Pack
    was_endless: bool = False  # Whether the `repeat` after it was written before it.
    in_lanes: bool = False  # See `dataset/lanes.py`.

    @property
    def streaming(self) -> Streaming | None:
        return self.pipeline.source.streaming


@dataclass(frozen=True, eq=False)
class Unrolled:
    """An indexed pipeline as a stream, in which each run of its samples counts as a file."""

    pipeline: "Pipeline"
    streaming: Streaming
    cause: str = ""  # The stage that needed a stream.
    is_dealt: bool = False  # If so, it is endless, and its samples go to the lanes one by one.


@dataclass(frozen=True)
class Pipeline(abc.ABC):
    """A source and its stages. It is one of the two types in `kinds.py`.

    Randomness is keyed by record, so transforms and reorderings commute and are kept apart.
    """

    source: Source | Joined | Packed | Unrolled
    sample_order: tuple[Reorder, ...] = ()
    sample_transforms: tuple[Stage, ...] = ()
    batch: Batch | None = None
    step_order: tuple[Reorder, ...] = ()
    step_transforms: tuple[Stage, ...] = ()
    run_name: str = ""  # A loader's own name for what its caches hold.
    worker_init: Callable[[], object] | None = None  # A loader's too.
    commits: tuple[tuple[str, str], ...] = ()  # Those at which a loader reads the hub's branches.
    worker: int = 0  # On a worker: a small number that none of the loader's others has.

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """For people, who cannot see from a stage's name whether it has made a stream."""

    @abc.abstractmethod
    def as_stream(self, streaming: Streaming = UNROLLED, cause: str = "") -> "Pipeline": ...

    @abc.abstractmethod
    def measured(self, *tests: Stage, name: str | None = None) -> "Pipeline | None":
        """With a measuring pass, if that would meet the same samples in every pass."""

    @abc.abstractmethod
    def split(self, shares: tuple[Fraction, ...], piece: int, seed: int) -> "Pipeline": ...

    def require_index(self, refusal: str) -> None:  # noqa: B027
        """For what a stream cannot do."""

    @property
    def order(self) -> tuple[Reorder, ...]:
        return self.sample_order + self.step_order

    @property
    def endless(self) -> bool:
        endless = bool(self.nested) and all(inner.endless for inner in self.nested)
        for stage in self.order:
            endless = stage.is_endless(endless)
        return endless

    @property
    def varies(self) -> bool:
        """Whether a position may hold another record in each pass."""
        return any(s.varies for _, p in self.walk() for s in p.sample_order)

    @property
    def goes_on(self) -> bool:
        """Whether something in it begins each pass where the last one stopped."""
        return any(inner.goes_on_itself for _, inner in self.walk())

    @property
    def goes_on_itself(self) -> bool:
        source = self.source
        is_moving = isinstance(source, Joined) and bool(source.weights) and not source.is_fixed
        return is_moving or any(stage.goes_on for stage in self.order)

    @property
    def loses_by_restart(self) -> bool:
        """Whether a new epoch would give samples again, while others are never reached."""
        return self.endless and self.goes_on

    @property
    def has_cache(self) -> bool:
        stages = (s for _, p in self.walk() for s in p.sample_transforms + p.step_transforms)
        return any(stage.kept_under for stage in stages)

    @property
    def reads_together(self) -> bool:
        """Whether several batches may be read and parsed at once, since they are only stacked."""
        changes = self.step_transforms or any(p.sample_transforms for _, p in self.walk())
        packs = any(p.pack for _, p in self.walk())
        if changes or packs or self.batch is None or self.batch.collate:
            return False
        return all(source.reads_together for source in self.sources().values())

    @property
    def streaming(self) -> Streaming | None:
        return self.source.streaming

    @property
    def nested(self) -> tuple["Pipeline", ...]:
        if isinstance(self.source, Joined):
            return self.source.pipelines
        return (self.source.pipeline,) if isinstance(self.source, Packed | Unrolled) else ()

    @property
    def is_mix(self) -> bool:
        return self.weights is not None

    @property
    def weights(self) -> Weights | None:
        return self.source.weights if isinstance(self.source, Joined) else None

    @property
    def pack(self) -> Pack | None:
        return self.source.pack if isinstance(self.source, Packed) else None

    @property
    def is_dealt(self) -> bool:
        """Whether all its samples are dealt from indexed data, so that lanes cost little."""
        if isinstance(self.source, Unrolled):
            return self.source.is_dealt
        return bool(self.nested) and all(inner.is_dealt for inner in self.nested)

    @property
    def main_mix(self) -> Route | None:
        """The one that all its samples come through."""
        if self.is_mix:
            return ()
        inner = self.nested[0].main_mix if isinstance(self.source, Packed | Unrolled) else None
        return None if inner is None else (0, *inner)

    def main_part(self, route: Route) -> str | None:
        """The name of the main mix's part in which a source lies, if it has one."""
        weights = None if (main := self.main_mix) is None else self.at(main).weights
        return weights.names[route[len(main or ())]] if weights and weights.names else None

    @property
    def packs_here(self) -> bool:
        """Whether its source is rows that lanes make, which the executor never sees."""
        return False

    def reordered(self, *stages: Reorder) -> "Pipeline":
        if self.batch:
            return replace(self, step_order=self.step_order + stages)
        return replace(self, sample_order=self.sample_order + stages)

    def transformed(self, stage: Stage) -> "Pipeline":
        if self.batch:
            return replace(self, step_transforms=(*self.step_transforms, stage))
        return replace(self, sample_transforms=(*self.sample_transforms, stage))

    def check_holding_out(self, stage: str) -> None:
        """Positions in a mix hold other samples in each pass, so they cannot keep any apart."""
        if self.goes_on and not self.endless:
            raise UsageError(
                f"{stage} after mix would choose other samples in each epoch, since the parts of a "
                "mix go on where they stopped, and so mix training and held-out data. Call "
                f"{stage} on the parts, and mix the results. Or fix the mix's samples first: "
                "mix.take(len(mix))."
            )

    def with_nested(self, nested: Sequence["Pipeline"]) -> "Pipeline":
        if isinstance(self.source, Joined):
            return replace(self, source=replace(self.source, pipelines=tuple(nested)))
        if isinstance(self.source, Packed | Unrolled):
            return replace(self, source=replace(self.source, pipeline=nested[0]))
        return self

    def with_at(self, route: Route, new: "Pipeline") -> "Pipeline":
        if not route:
            return new
        nested = list(self.nested)
        nested[route[0]] = nested[route[0]].with_at(route[1:], new)
        return self.with_nested(nested)

    def workers_part(self, route: Route) -> Route:
        """The outermost pipeline on the way to a source whose stages run on workers."""
        depths = (depth + 1 for depth in range(len(route)) if self.at(route[:depth]).packs_here)
        return route[: max(depths, default=0)]

    def for_field(self, field: str | int, tested: int | None = None) -> "Pipeline":
        """Without its last stages that keep a field, but for the first few that a filter needs."""
        stages = list(self.sample_transforms)
        while len(stages) > (tested or 0) and stages[-1].keeps(field):
            stages.pop()
        shorter = replace(self, sample_transforms=tuple(stages))
        if stages or tested is not None or not isinstance(self.source, Joined):
            return shorter
        return shorter.with_nested([inner.for_field(field) for inner in self.nested])

    def for_one_run(self, worker_init: Callable[[], object] | None = None) -> "Pipeline":
        return replace(self, run_name=secrets.token_hex(16), worker_init=worker_init)

    def walk(self, route: Route = ()) -> Iterator[tuple[Route, "Pipeline"]]:
        """This pipeline and all those within it."""
        yield route, self
        for number, inner in enumerate(self.nested):
            yield from inner.walk((*route, number))

    def streams(self, route: Route = ()) -> Iterator[tuple[Route, "Pipeline"]]:
        """As `walk`, but only the streams. Indexed data has none within it."""
        return iter(())

    def file_streams(self) -> list[Streaming]:
        """The settings of the sources that are read in order."""
        return [source.streaming for source in self.sources().values() if source.streaming]

    def named(self, route: Route) -> tuple[int | str, ...]:
        """For random keys, so that a part draws the same wherever it stands in its mix."""
        if not route:
            return ()
        name = self.weights.names[route[0]] if self.weights and self.weights.names else route[0]
        own = route[0] if name == str(route[0]) else name
        return (own, *self.nested[route[0]].named(route[1:]))

    def at(self, route: Route) -> "Pipeline":
        return self.nested[route[0]].at(route[1:]) if route else self

    def sources(self) -> dict[Route, Source]:
        return {route: p.source for route, p in self.walk() if isinstance(p.source, Source)}

    def source_at(self, route: Route) -> Source:
        source = self.at(route).source
        assert isinstance(source, Source)
        return source


def without_last(old: Pipeline, *kinds: type[Reorder]) -> tuple[Pipeline, Sequence[Reorder]]:
    """The pipeline before its last stages of these kinds, and those stages."""
    cut = len(old.sample_order)
    while cut and isinstance(old.sample_order[cut - 1], kinds):
        cut -= 1
    return replace(old, sample_order=old.sample_order[:cut]), old.sample_order[cut:]
