"""Builds a rank's flow of steps from the pipeline, and makes its batches in the calling thread."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from enum import Enum

import msgspec

from feedline.core.errors import FeedlineError, UsageError
from feedline.order.lanes import lane_draws, rank_lanes, share
from feedline.pipeline.batching import with_valid
from feedline.pipeline.gathering import batch_here
from feedline.pipeline.pipeline import Joined, Pipeline, Unrolled
from feedline.pipeline.plan import NO_STEP, Delivery, Plan, Position
from feedline.pipeline.reorder import Reorder, Repeat, Shuffle, Skip, Take
from feedline.pipeline.request import Route
from feedline.pipeline.stream.deck import Deck
from feedline.pipeline.stream.flows import Chained, Flow, Lap, Open, staged
from feedline.pipeline.stream.lane import Lane, StandIn
from feedline.pipeline.stream.steps import Drawn, Steps
from feedline.pipeline.survey import Survey
from feedline.pipeline.transform import Sieve, Spread
from feedline.pipeline.workers import Workers


class _Unknown(Enum):
    FINITE = 1


Length = int | _Unknown | None  # None if endless.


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
                "them, and a saved state keeps them."
            )
        self.own_lanes = rank_lanes(self.lanes, self.global_size, rank, world_size)
        self._decks: dict[Route, Deck] = {}
        self._limit: int | None = None
        self._length = _lane_length(pipeline, 0, self.lanes)
        steps = _after(pipeline.step_order, self._count_known_batches())
        self.steps = steps if isinstance(steps, int) else None
        if steps is _Unknown.FINITE and world_size > 1 and not uneven:
            raise UsageError(
                f"This stream ends, and its {world_size} ranks may not all take the same steps, "
                "which would hang a collective. Write .repeat() before batch, and .take(steps) "
                "after it if epochs are wanted; or pass uneven=True to the loader."
            )

    def with_lanes(self, lanes: int) -> "StreamPlan":
        return StreamPlan(self.survey, self.rank, self.world_size, self._uneven, lanes)

    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        epoch, samples, _ = start
        flow = self._flow_at(workers, start)
        while True:
            upcoming = flow.draw(1)
            if not upcoming:
                yield Delivery(NO_STEP, Position(epoch + 1, 0))
                flow = self._open(workers)(Lap(epoch + 1, 0), None)
            while upcoming:
                samples += self.global_size
                drawn, after = upcoming.pop(), Position(epoch, samples, flow.save())
                if self.pipeline.endless:
                    yield self._deliver(drawn, after)
                    upcoming = flow.draw(1)
                    continue
                try:
                    upcoming = flow.draw(1)  # The epoch must advance with its last step.
                except FeedlineError:
                    yield self._deliver(drawn, after)
                    raise
                if not upcoming:
                    after = Position(epoch + 1, 0)
                    flow = self._open(workers)(Lap(epoch + 1, 0), None)
                yield self._deliver(drawn, after)
            epoch, samples = epoch + 1, 0

    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery:
        flow = self._replayed(workers, epoch, step)
        if not (drawn := flow.draw(1)):
            raise UsageError(f"step={step} is past the end of this stream's epoch.")
        return self._deliver(drawn[0], Position(0, 0))

    def check_resumable(self, position: Position) -> None:
        is_between_steps = position.samples % self.global_size
        if is_between_steps and (position.place is None or self.steps is not None):
            raise FeedlineError(
                f"This state is {position.samples} samples into its epoch, which is no whole "
                f"number of steps of {self.global_size}. Keep the global batch size, as with "
                "batch(global_size=), and pass a list of all ranks' states."
            )
        if position.samples and position.place is None:
            warnings.warn(
                "This state lacks some of this rank's lanes, so the stream is read again up to "
                f"step {position.samples // self.global_size}. To resume at once, pass a list of "
                "all ranks' states.",
                stacklevel=4,
            )

    def describe_order(self) -> tuple[str, str]:
        counts_steps = self.pipeline.step_order or self._group() > 1 or self._limit is not None
        return self._describe(()), self._describe_steps() if counts_steps else ""

    def _describe(self, route: Route) -> str:
        pipeline = self.pipeline.at(route)
        streaming = pipeline.streaming
        assert streaming is not None
        settings = f"open_files={streaming.open_files}, block_size={streaming.block_size}"
        if isinstance(pipeline.source, Joined):
            inner = (self._describe((*route, n)) for n in range(len(pipeline.nested)))
            start = f"concat({', '.join(inner)})"
        elif isinstance(pipeline.source, Unrolled):
            start = f"{self.survey.orders[*route, 0]}.stream({settings})".removeprefix(".")
        else:
            start = f"stream({settings})"
        choices = (s for s in pipeline.sample_transforms if isinstance(s, Spread | Sieve))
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
        return groups.pop() * self.multiple_of if is_even and len(groups) == 1 else _Unknown.FINITE

    def _rank_length(self, rank: int) -> int:
        lanes = rank_lanes(self.lanes, self.global_size, rank, self.world_size)
        lengths = (_lane_length(self.pipeline, lane, self.lanes) for lane in lanes)
        return sum(length for length in lengths if isinstance(length, int))

    def _group(self) -> int:
        return 1 if self._length is None else self.multiple_of

    def _flow_at(self, workers: Workers, position: Position) -> Flow:
        if position.place is None:
            return self._replayed(workers, position.epoch, position.samples // self.global_size)
        return self._open(workers)(Lap(position.epoch, 0), position.place)

    def _replayed(self, workers: Workers, epoch: int, steps: int) -> Flow:
        flow = self._open(workers)(Lap(epoch, 0), None)
        for _ in itertools.islice(iter(lambda: flow.draw(1), []), steps):
            pass
        return flow

    def _open(self, workers: Workers) -> Open:
        lanes = {lane: self._open_lane(workers, (), lane) for lane in self.own_lanes}
        layout = (self.lanes, self.global_size, self.rank, self.world_size)
        steps = functools.partial(
            Steps, self, lanes, lambda step: lane_draws(step, *layout), self._group(), self._limit
        )
        return staged(steps, self.pipeline.step_order)

    def _open_lane(self, workers: Workers, route: Route, lane: int) -> Open:
        pipeline = self.pipeline.at(route)
        inner: Open
        if isinstance(pipeline.source, Joined) and Shuffle() not in pipeline.sample_order:
            parts = [
                self._open_lane(workers, (*route, n), lane) for n in range(len(pipeline.nested))
            ]
            inner = functools.partial(Chained, parts)
        else:
            if route not in self._decks:
                self._decks[route] = Deck(self.survey, route, self.lanes, len(self.own_lanes))
            inner = functools.partial(Lane, self._decks[route], workers, lane)
        return staged(inner, pipeline.sample_order, lane, self.lanes)

    def _deliver(self, drawn: Drawn, after: Position) -> Delivery:
        samples, step = drawn
        bad = {row: s.fault for row, s in enumerate(samples) if type(s) is StandIn}
        if bad:
            samples = [s.sample if row in bad else s for row, s in enumerate(samples)]
        faults, masks, seed = list(bad.values()), self.survey.policy.masks, self.survey.seed
        if self.pipeline.batch is None:
            return Delivery(with_valid(samples[0], not bad) if masks else samples[0], after, faults)
        step = msgspec.structs.replace(step, masked=tuple(bad) if masks else None)
        return Delivery(batch_here(self.pipeline, samples, seed, step), after, faults)


def _lane_length(pipeline: Pipeline, lane: int, lanes: int) -> Length:
    length: Length = _Unknown.FINITE
    if isinstance(pipeline.source, Joined):
        lengths = [_lane_length(inner, lane, lanes) for inner in pipeline.nested]
        known = [n for n in lengths if isinstance(n, int)]
        length = sum(known) if len(known) == len(lengths) else length
    return _after(pipeline.sample_order, length, lane, lanes)


def _after(stages: Sequence[Reorder], length: Length, lane: int = 0, lanes: int = 1) -> Length:
    for stage in stages:
        if stage == Repeat(None):
            length = None
        elif isinstance(stage, Take | Skip) and not isinstance(length, _Unknown):
            length = type(stage)(share(stage.count, lane, lanes)).length(length)
        elif not isinstance(length, _Unknown):
            length = stage.length(length)
    return length
