"""Builds a rank's flow of steps from the pipeline."""

import contextlib
import copy
import functools
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from feedline.core.errors import FeedlineError, UsageError
from feedline.execution.batching import with_valid
from feedline.execution.evaluation import keyed_transforms
from feedline.execution.readers import REPLAY_FAULT
from feedline.order.keys import derive, root_key
from feedline.order.lanes import lane_draws, rank_lanes
from feedline.order.mixing import mixing
from feedline.pipeline.pipeline import Joined, Packed, Pipeline, Unrolled
from feedline.pipeline.request import Scan
from feedline.pipeline.source import Scanned
from feedline.planning.here import Here
from feedline.planning.plan import NO_STEP, Delivery, Plan, Position
from feedline.planning.stream.collating import Unbatched, batched
from feedline.planning.stream.file_order import FileOrder
from feedline.planning.stream.lane import Lane
from feedline.planning.stream.lengths import Length, Unknown, lane_length, length_after
from feedline.planning.stream.steps import Drawn, Steps, joined_place
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import StandIn, fault_error
from feedline.stages.bucket import Bucketed, Buckets
from feedline.stages.concat import Chained
from feedline.stages.flow import Flow, Open, PassId
from feedline.stages.map import Spread
from feedline.stages.mix import Mixed
from feedline.stages.pack import PackedRows
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle
from feedline.stages.split import HashSplit
from feedline.stages.stage import Route
from feedline.stages.take import Skip, Take
from feedline.storage.files import is_pipe, shown

log = logging.getLogger("feedline")


class Layout(NamedTuple):
    """How a run was dealt to its ranks. As a position's place, it asks for a replay of that run."""

    world_size: int
    global_size: int


class StreamPlan(Plan):
    def __init__(
        self, survey: Survey, rank: int, world_size: int, uneven: bool, lanes: int | None = None
    ) -> None:
        super().__init__(survey, rank, world_size)
        pipeline = self.pipeline
        assert pipeline.streaming is not None
        self._uneven = uneven
        self.lanes = lanes or pipeline.streaming.lanes or world_size
        if self.lanes % world_size:
            raise UsageError(
                f"This stream has {self.lanes} lanes, which {world_size} ranks cannot share "
                "equally. Use a number of ranks that divides the lanes; Streaming(lanes=) sets "
                "them, on a source or on flat_map, and a saved state keeps them."
            )
        self.own_lanes = rank_lanes(self.lanes, self.global_size, rank, world_size)
        self._file_orders: dict[Route, FileOrder] = {}
        self._limit: int | None = None
        self._length = lane_length(pipeline, 0, self.lanes)
        if isinstance(pipeline.batch, Buckets) and self._length is not None:
            self._length = Unknown.FINITE
        steps = length_after(pipeline.step_order, self._count_known_batches())
        self.steps = steps if isinstance(steps, int) else None
        if steps is Unknown.FINITE and world_size > 1 and not uneven:
            raise UsageError(
                f"This stream ends, and its {world_size} ranks may not all take the same steps, "
                "which would hang a collective. Write .repeat() before batch, and any .take(steps) "
                "after it; or pass uneven=True to the loader. Indexed data is a stream after "
                "flat_map, and after filter, pack or bucket on samples that vary by epoch."
            )
        if self.lanes > 1:
            _refuse_skip(pipeline, self.lanes)
        self._goes_on = _goes_on(pipeline) and not pipeline.endless
        self._is_one_pass = _is_one_pass(pipeline)
        self.reached = Position(0, 0)  # The latest known, from which later epochs can be found.
        self.first_layout: Layout | None = None  # That of a restored state of version 1.

    def with_lanes(self, lanes: int) -> "StreamPlan":
        return StreamPlan(self.survey, self.rank, self.world_size, self._uneven, lanes)

    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        try:
            for delivery in batched(self.survey, workers, self._feed(workers, start)):
                self.reached = start = delivery.after
                yield delivery
        except FeedlineError as error:
            layout, self.first_layout = self.first_layout, None
            if not (layout and self._blames_corrected_file(workers, error)):
                raise
            self.reached = Position(0, 0)
            yield from self.feed(workers, start._replace(place=layout))

    def _blames_corrected_file(self, workers: Workers, error: FeedlineError) -> bool:
        """Whether cursors of version 1 fail only because their file had other records then."""
        sources, message = self.pipeline.sources(), str(error)
        scans = [
            Scan((part,), costly=True)
            for part in self.survey.manifest.parts
            if sources[part.source].has_former and not is_pipe(part.path)
            if REPLAY_FAULT in message and shown(part.path) in message
        ]
        workers.clear()
        return any(Scanned(*result).former for (result,) in workers.run(scans))

    def _feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        epoch, samples, _ = start
        flow = self._flow_at(workers, start)
        while True:
            if not (upcoming := self._draw(flow, samples)):
                after = self._next_epoch(flow, epoch)
                yield Delivery(NO_STEP, after)
            while upcoming:
                samples += self.global_size
                drawn, after = upcoming.pop(), Position(epoch, samples, flow.save())
                if self.pipeline.endless:
                    yield self._deliver(drawn, epoch, after)
                    upcoming = self._draw(flow, samples)
                    continue
                try:
                    upcoming = self._draw(flow, samples)  # The epoch advances with its last step.
                except FeedlineError:
                    yield self._deliver(drawn, epoch, after)
                    raise
                if not upcoming:
                    after = self._next_epoch(flow, epoch)
                yield self._deliver(drawn, epoch, after)
            epoch, samples = epoch + 1, 0

    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery:
        if not (drawn := self._replayed(workers, epoch, step).draw(1)):
            raise UsageError(f"step={step} is past the end of this stream's epoch.")
        return next(
            batched(self.survey, workers, iter([self._deliver(drawn[0], epoch, Position(0, 0))]))
        )

    def check_resumable(self, position: Position) -> None:
        if self.steps is not None and position.samples % self.global_size:
            raise FeedlineError(
                f"This state is {position.samples} samples into its epoch, which is no whole "
                f"number of steps of {self.global_size}. Keep the global batch size, as with "
                "batch(global_size=)."
            )
        if not isinstance(position.place, Layout):
            self.last_pass(position)  # Flows check their counters as they open.
        elif position.samples or position.epoch * self._goes_on:
            warnings.warn(
                "This state lacks some of this rank's lanes, so the stream is read again up to "
                f"step {position.samples // position.place.global_size} of epoch {position.epoch}. "
                "To resume at once, pass a list of all ranks' states.",
                stacklevel=5,
            )

    def last_pass(self, position: Position) -> int:
        """The furthest pass that a position's lanes are in. Nothing is read to learn it."""
        other = self.with_lanes(self.lanes)
        with contextlib.closing(Here(self.pipeline)) as idle:
            other._open(idle)(self._pass_id(position.epoch), position.place)
        return max((file_order.last_pass for file_order in other._file_orders.values()), default=0)

    def check_new_ranks(self, position: Position, old: Layout) -> None:
        """Lanes are saved as a group of steps began, and other ranks would draw it otherwise."""
        if (
            old.world_size != self.world_size
            and position.samples // old.global_size % self._group()
        ):
            raise FeedlineError(
                f"This state was saved on {old.world_size} ranks, within a group of multiple_of="
                f"{self.multiple_of} steps. Resume on as many, or save after a whole group."
            )

    def describe_order(self) -> tuple[str, str]:
        counts_steps = self.pipeline.step_order or self._group() > 1 or self._limit is not None
        buckets = f".{self.pipeline.batch}" if isinstance(self.pipeline.batch, Buckets) else ""
        return self._describe(()) + buckets, self._describe_steps() if counts_steps else ""

    def _describe(self, route: Route) -> str:
        pipeline = self.pipeline.at(route)
        streaming = pipeline.streaming
        assert streaming is not None
        settings = f"open_files={streaming.open_files}, block_size={streaming.block_size}"
        if isinstance(pipeline.source, Joined):
            inner = (self._describe((*route, n)) for n in range(len(pipeline.nested)))
            kind = f"mix{list(pipeline.source.counts)}" if pipeline.source.counts else "concat"
            start = f"{kind}({', '.join(inner)})"
        elif isinstance(pipeline.source, Packed):
            start = f"{self._describe((*route, 0))}.pack({pipeline.source.length})"
        elif isinstance(pipeline.source, Unrolled):
            start = f"{self.survey.orders[*route, 0]}.stream({settings})".removeprefix(".")
        else:
            start = f"stream({settings})"
        choices = (s for s in pipeline.sample_transforms if isinstance(s, Spread | HashSplit))
        return ".".join(map(str, (start, *choices, *pipeline.sample_order)))

    def _count_known_batches(self) -> Length:
        """Where `take` cuts an endless stream, each lane has a length, and so each rank."""
        if not isinstance(self._length, int):
            return self._length
        by_rank = [self._rank_length(rank) for rank in range(self.world_size)]
        if self.remainder == "drop":
            self._limit = self._count_batches(min(by_rank) * self.world_size)
            self.dropped = sum(by_rank) - self._limit * self.global_size
            return self._limit
        if self.world_size == 1:
            return self._count_batches(by_rank[0])
        group = self.global_size // self.world_size * self.multiple_of
        groups = {-(-length // group) for length in by_rank}
        is_even = self.remainder == "pad" or not any(length % group for length in by_rank)
        return groups.pop() * self.multiple_of if is_even and len(groups) == 1 else Unknown.FINITE

    def _rank_length(self, rank: int) -> int:
        lanes = rank_lanes(self.lanes, self.global_size, rank, self.world_size)
        lengths = (lane_length(self.pipeline, lane, self.lanes) for lane in lanes)
        return sum(length for length in lengths if isinstance(length, int))

    def _group(self) -> int:
        return 1 if self._length is None else self.multiple_of

    def _draw(self, flow: Flow, samples: int) -> list[Drawn]:
        drawn = flow.draw(1)
        is_owed = samples < (self.steps or 0) * self.global_size
        if not drawn and (self.pipeline.endless or is_owed):
            raise FeedlineError(
                "repeat() has nothing to repeat: this rank's lanes get no samples. Check that the "
                "files hold records, that filter, take and skip leave some for each rank, and that "
                "a batch with remainder='drop' is not larger than the data."
            )
        return drawn

    def _pass_id(self, epoch: int) -> PassId:
        return PassId(0 if self._is_one_pass else epoch, 0)

    def _next_epoch(self, flow: Flow, epoch: int) -> Position:
        flow.renew(self._pass_id(epoch + 1))
        return Position(epoch + 1, 0, flow.save() if self._goes_on else None)

    def _flow_at(self, workers: Workers, position: Position) -> Flow:
        epoch, samples, place = position
        if place is None and self._way_to(epoch).epoch < epoch:
            log.warning(
                "This stream's epochs follow on from each other, so to reach epoch %d it is read "
                "on from epoch %d. load_state_dict gets there at once, and take(steps) makes "
                "epochs shorter.",
                epoch,
                self._way_to(epoch).epoch,
            )
        if place is None or place == Layout(self.world_size, self.global_size):
            return self._replayed(workers, epoch, samples // self.global_size)
        if isinstance(place, Layout):
            # As the old ranks read it, since a lane that runs out is made up for within its rank.
            old_ranks = (self._as_rank(rank, place) for rank in range(place.world_size))
            places = [
                old._replayed(workers, epoch, samples // old.global_size).save()
                for old in old_ranks
                if set(old.own_lanes) & set(self.own_lanes)
            ]
            steps = max(place[-2] for place in places)  # A rank that had ended took fewer.
            place = joined_place([(*p[:-2], steps, p[-1]) for p in places], self.own_lanes, {})
        return self._open(workers)(self._pass_id(epoch), place)

    def _as_rank(self, rank: int, layout: Layout) -> "StreamPlan":
        other = copy.copy(self)
        other.rank, (other.world_size, other.global_size) = rank, layout
        other.own_lanes = rank_lanes(self.lanes, layout.global_size, rank, layout.world_size)
        other._file_orders, other.reached = {}, Position(0, 0)
        return other

    def _way_to(self, epoch: int) -> Position:
        """The nearest known position from which that epoch's start can be reached."""
        if not self._goes_on:
            return Position(epoch, 0)
        is_known = self.reached.place and not isinstance(self.reached.place, Layout)
        return self.reached if is_known and self.reached[:2] <= (epoch, 0) else Position(0, 0)

    def _replayed(self, workers: Workers, epoch: int, steps: int) -> Flow:
        first, _, place = self._way_to(epoch)
        flow = self._open(workers)(self._pass_id(first), place)
        for passed in range(first, epoch):
            while flow.draw(1):
                pass
            self._next_epoch(flow, passed)
        for _ in itertools.islice(iter(lambda: flow.draw(1), []), steps):
            pass
        return flow

    def _open(self, workers: Workers) -> Open:
        lanes = {lane: self._open_lane(workers, (), lane) for lane in self.own_lanes}
        if isinstance(buckets := self.pipeline.batch, Buckets):
            key, options = (
                root_key(self.survey.seed, "buckets"),
                (self.pipeline.varies, self.survey.policy),
            )
            lanes = {
                lane: functools.partial(Bucketed, inner, buckets, derive(key, lane), *options)
                for lane, inner in lanes.items()
            }
        layout = (self.lanes, self.global_size, self.rank, self.world_size)
        steps = functools.partial(
            Steps, self, lanes, lambda step: lane_draws(step, *layout), self._group(), self._limit
        )
        return _staged(steps, self.pipeline.step_order)

    def _open_lane(self, workers: Workers, route: Route, lane: int) -> Open:
        pipeline = self.pipeline.at(route)
        source = pipeline.source
        inner: Open
        parts = (self._open_lane(workers, (*route, n), lane) for n in range(len(pipeline.nested)))
        if isinstance(source, Packed):
            # Its rows never reach a worker, so the stages of all that holds it run here too.
            outermost = len(self.pipeline.workers_part(route))
            stages = [
                (stage, derive(key, lane))
                for depth in reversed(range(outermost, len(route) + 1))
                for stage, key in keyed_transforms(self.pipeline, route[:depth], self.survey.seed)
            ]
            inner = functools.partial(PackedRows, next(parts), source, stages, self.survey.policy)
        elif isinstance(source, Joined) and source.counts:
            inner = functools.partial(Mixed, list(parts), mixing(source.counts), source.is_fixed)
        elif isinstance(source, Joined) and Shuffle() not in pipeline.sample_order:
            lasting = {n for n, part in enumerate(pipeline.nested) if _goes_on(part)}
            inner = functools.partial(Chained, list(parts), lasting)
        else:
            if route not in self._file_orders:
                self._file_orders[route] = FileOrder(
                    self.survey, route, self.lanes, len(self.own_lanes)
                )
            inner = functools.partial(Lane, self._file_orders[route], workers, lane)
        return _staged(inner, pipeline.sample_order, lane, self.lanes)

    def _deliver(self, drawn: Drawn, epoch: int, after: Position) -> Delivery:
        samples, step = drawn
        if isinstance(self.pipeline.batch, Buckets):
            (samples,) = samples
            step = msgspec.structs.replace(step, size=len(samples), valid=len(samples))
        bad = {row: s.fault for row, s in enumerate(samples) if type(s) is StandIn}
        if bad and not self.survey.policy.tolerant:
            raise fault_error(bad[min(bad)])
        if (
            self._is_one_pass and not self.pipeline.step_order
        ):  # Its steps count anew in each epoch.
            step = msgspec.structs.replace(step, pass_number=epoch)
        if bad:
            samples = [s.sample if row in bad else s for row, s in enumerate(samples)]
        faults, masks = list(bad.values()), self.survey.policy.masks
        if self.pipeline.batch is None:
            return Delivery(with_valid(samples[0], not bad) if masks else samples[0], after, faults)
        step = msgspec.structs.replace(step, masked=tuple(bad) if masks else None)
        return Delivery(Unbatched(samples, step), after, faults)


def _staged(inner: Open, stages: Sequence[Reorder], lane: int = 0, lanes: int = 1) -> Open:
    return functools.reduce(lambda flow, stage: stage.flow(flow, lane, lanes), stages, inner)


def _goes_on(pipeline: Pipeline) -> bool:
    """Whether a pass begins at cursors that the one before it has left."""
    return any(inner.streaming and inner.goes_on_itself for _, inner in pipeline.walk())


def _is_one_pass(pipeline: Pipeline) -> bool:
    """Whether the epochs are cut from an endless, shuffled stream, and so all draw as the first."""
    last = "step_order" if pipeline.step_order else "sample_order"
    *earlier, cut = getattr(pipeline, last) or [None]
    stages = (stage for _, inner in pipeline.walk() if inner.streaming for stage in inner.order)
    uncut = replace(pipeline, **{last: tuple(earlier)})  # type: ignore[arg-type]
    return isinstance(cut, Take) and uncut.endless and Shuffle() in stages


def _refuse_skip(pipeline: Pipeline, lanes: int) -> None:
    for _, inner in pipeline.walk():
        before = itertools.takewhile(lambda stage: stage != Repeat(None), inner.order)
        if inner.streaming and any(isinstance(stage, Skip) and stage.count for stage in before):
            raise UsageError(
                f"A stream in {lanes} lanes has no first samples to skip, so what take holds out "
                "would be trained on. Hold data out with split, or by files; drop headers with "
                "filter."
            )
