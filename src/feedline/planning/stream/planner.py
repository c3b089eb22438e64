"""A rank's steps of a stream, from any position on."""

import contextlib
import copy
import functools
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError, UsageError
from feedline.execution.readers import REPLAY_FAULT
from feedline.order.lanes import RowRange
from feedline.pipeline.kinds import StreamPipeline
from feedline.pipeline.pipeline import Packed, Unrolled
from feedline.pipeline.request import Scan
from feedline.pipeline.source import Scanned
from feedline.planning.here import Here
from feedline.planning.plan import NO_STEP, Delivery, Plan, Position
from feedline.planning.stream import shape
from feedline.planning.stream.collating import batched, delivery
from feedline.planning.stream.dealt import Deal
from feedline.planning.stream.flows import RankFlows, mixes_itself, staged
from feedline.planning.stream.shape import Length, Unknown
from feedline.planning.stream.steps import Drawn, Steps, joined_place, lanes_in
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bucket import Buckets
from feedline.stages.flow import Flow, PassId, Saved
from feedline.stages.mix import Progress, before_remix, summed
from feedline.stages.origins import Origins, origins_of
from feedline.stages.packer import Packer
from feedline.stages.stage import Route
from feedline.storage.files import is_pipe, shown

log = logging.getLogger("feedline")


class Layout(NamedTuple):
    """How a run was dealt to its ranks. As a position's place, it asks for a replay of that run."""

    world_size: int
    global_size: int


class StreamPlan(Plan):
    """Draws steps from the lanes that this rank's rows come from."""

    pipeline: StreamPipeline

    def __init__(
        self, survey: Survey, rank: int, world_size: int, uneven: bool, lanes: int | None = None
    ) -> None:
        super().__init__(survey, rank, world_size)
        pipeline = self.pipeline
        self._uneven = uneven
        usual = self.global_size if pipeline.is_dealt else world_size
        self.lanes = lanes or pipeline.streaming.lanes or usual
        self.lane_length = shape.lane_length(pipeline, 0, self.lanes)
        if isinstance(pipeline.batch, Buckets) and self.lane_length is not None:
            self.lane_length = Unknown.FINITE
        self.group = 1 if self.lane_length is None else self.multiple_of
        self._limit: int | None = None
        steps = shape.length_after(pipeline.step_order, self._count_known_batches())
        self.steps = steps if isinstance(steps, int) else None
        if steps is Unknown.FINITE and world_size > 1 and not uneven:
            raise UsageError(
                f"This stream ends, and its {world_size} ranks may not all take the same steps, "
                "which would hang a collective. Write .repeat() before batch, and any .take(steps) "
                "after it; or pass uneven=True to the loader. Indexed data is a stream after "
                "flat_map, and after filter, pack or bucket on samples that vary by epoch."
            )
        if self.lanes > 1:
            shape.refuse_skip(pipeline, self.lanes)
        self.goes_on = shape.goes_on(pipeline) and not pipeline.endless
        self.counts_steps = bool(pipeline.step_order) or self.group > 1 or self._limit is not None
        self._is_one_pass = shape.is_one_pass(pipeline)
        self.reached = Position(0, 0)  # The latest known, from which later epochs can be found.
        self.restored = Position(0, 0)  # From which later steps can be found.
        self.first_layout: Layout | None = None  # That of a restored state of version 1.
        self.moved_in: int | None = None  # The epoch in which it last went on with another layout.
        self._too_long_in: dict[int, int] = {}  # Each epoch that has ended.

    @property
    def layout(self) -> Layout:
        return Layout(self.world_size, self.global_size)

    @property
    def own_lanes(self) -> list[int]:
        return sorted(self._rows().needed)

    def with_lanes(self, lanes: int) -> "StreamPlan":
        return StreamPlan(self.survey, self.rank, self.world_size, self._uneven, lanes)

    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        steps = batched(self.survey, workers, self._feed(workers, start))
        while True:
            try:  # Not around the yield: at exit, the error's name may be gone before this ends.
                each = next(steps)
            except FeedlineError as error:
                layout, self.first_layout = self.first_layout, None
                if not (layout and _blames_corrected_file(self.survey, workers, error)):
                    raise
                break
            self.reached = start = each.after
            yield each
        self.reached = Position(0, 0)
        yield from self.feed(workers, start._replace(place=layout))

    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery:
        drawn = _next_step(self._replayed(workers, epoch, step), step)
        alone = iter([self._deliver(drawn, epoch, Position(0, 0))])
        return next(batched(self.survey, workers, alone))

    def origins_at(self, workers: Workers, step: int, epoch: int) -> list[Origins]:
        place = self._replayed(workers, epoch, step).save()
        samples, _ = _next_step(self._open(self._flows(workers, traces=True), epoch, place), step)
        samples = samples[0] if isinstance(self.pipeline.batch, Buckets) else samples
        return [origins_of(sample) or Origins(()) for sample in samples]

    def progress(self, position: Position) -> dict[str, Progress]:
        """This rank's lanes stand for all."""
        source, route = self.pipeline.source, self.pipeline.main_mix
        weights = None if route is None else self.pipeline.at(route).weights
        names = list(self.history.marks) if self.history else weights.names if weights else ()
        if route is None or not (weights and names) or isinstance(position.place, Layout):
            return {}
        counter = () if isinstance(source, Packed) and mixes_itself(source) else route
        opened = self._opened(position).opened
        lanes = [flow.progress() for (at, _), flow in opened.items() if at == counter]
        if not lanes:  # An indexed mix, whose samples reach the lanes without their parts' names.
            return {}
        parts = {name: summed(each, self.lanes) for name, *each in zip(names, *lanes, strict=False)}
        for number, name in enumerate(weights.names):
            if name in parts and (length := shape.indexed_length(self.survey, (*route, number))):
                parts[name] = parts[name]._replace(passes=parts[name].samples / length)
        return parts

    def too_long(self, position: Position) -> int:
        """Lanes count anew in each epoch, so between two it is the count of the one before."""
        ended = 0 if position.samples else self._too_long_in.get(position.epoch - 1, 0)
        return super().too_long(position) + (ended or self._too_long_in_lanes(position))

    def check_resumable(self, position: Position) -> None:
        epoch, samples, place = position
        if isinstance(self.lane_length, int) and self.steps and samples % self.global_size:
            raise FeedlineError(
                f"This state is {samples} samples into its epoch, which is not a whole number of "
                f"steps of {self.global_size}. Keep the global batch size, as with "
                "batch(global_size=)."
            )
        if not (is_replay := isinstance(place, Layout)):
            self.last_pass(position)  # Flows check their counters as they open.
        is_lacking = is_replay or (place and not lanes_in(place) >= set(self.own_lanes))
        if is_lacking and (samples or epoch * self.goes_on):
            if self._is_remixed:
                raise FeedlineError(
                    "This state lacks some of this rank's lanes, and across a remix they cannot be "
                    "read again. Pass a list of all ranks' states."
                )
            warnings.warn(
                "This state lacks some of this rank's lanes, so the stream is read again up to "
                f"step {samples // (place if is_replay else self).global_size} of epoch {epoch}. "
                "To resume at once, pass a list of all ranks' states.",
                stacklevel=5,
            )

    def last_pass(self, position: Position) -> int:
        """The furthest pass that a position's lanes are in. Nothing is read to learn it."""
        file_orders = self._opened(position).file_orders
        return max((each.last_pass for each in file_orders.values()), default=0)

    def resized(self, position: Position, old: Layout) -> Position:
        """Where steps are counted, a run on other ranks goes on at the same step."""
        epoch, samples, place = position
        if not self.counts_steps or isinstance(place, Layout):
            return position
        if place and self.lane_length is not None:  # Endless lanes go by the true count of rows.
            place = (*place[:-2], place[-2] // old.global_size * self.global_size, place[-1])
        return Position(epoch, samples // old.global_size * self.global_size, place)

    def describe_order(self) -> tuple[str, str]:
        buckets = f".{self.pipeline.batch}" if isinstance(self.pipeline.batch, Buckets) else ""
        steps = self._describe_steps() if self.counts_steps else ""
        return shape.describe(self.survey) + buckets, steps

    def describe_mix(self, route: Route) -> list[str] | None:
        if not ((self.pipeline.endless or self.goes_on) and route in dict(self.pipeline.streams())):
            return None
        numbers = range(len(self.pipeline.at(route).nested))
        parts = (shape.describe(self.survey, (*route, number)) for number in numbers)
        return [shape.describe_source(self.survey, route), *parts]

    def saved_place(self, position: Position) -> list[Any]:
        if isinstance(position.place, Layout):  # Restored, and not yet replayed.
            return [self.lanes, self.own_lanes, position.place, None]
        # Where lanes end, a replay knows one layout only, and a team's ranks can fall out of step.
        has_moved = self.moved_in is not None and (self.goes_on or self.moved_in == position.epoch)
        can_drift = self.lanes % self.world_size and self.pipeline.step_order
        stands_alone = self.lane_length is None or not (position.place and (has_moved or can_drift))
        return [self.lanes, self.own_lanes, self.layout, position.place, self.rank, stands_alone]

    def lanes_needed(self, lanes: int) -> list[int]:
        are_apart = self.pipeline.is_dealt and self.lane_length is None
        return self.with_lanes(lanes).own_lanes if are_apart else []

    @property
    def _is_remixed(self) -> bool:
        return bool(self.history and self.history.is_remixed)

    def _opened(self, position: Position) -> RankFlows:
        with contextlib.closing(Here(self.pipeline)) as idle:
            self._open(flows := self._flows(idle), position.epoch, position.place)
        return flows

    def _too_long_in_lanes(self, position: Position) -> int:
        packs = (inner.pack for _, inner in self.pipeline.streams())
        if isinstance(position.place, Layout) or not any(pack and pack.too_long for pack in packs):
            return 0
        flows = self._opened(position).opened.values()
        own = sum(flow.too_long() for flow in flows if isinstance(flow, Packer))
        return round(own * self.lanes / len(self.own_lanes))

    def _rows(self, rank: int | None = None) -> RowRange:
        """Those that a rank draws: its own, or if lanes can end its team's."""
        rank, size = self.rank if rank is None else rank, self.global_size // self.world_size
        members = self.world_size // math.gcd(self.lanes, self.world_size)
        if self.lane_length is not None:
            rank, size = rank // members, size * members
        # With a size for each rank, other ranks have other batches anyway.
        is_free = not (self.pipeline.batch and self.pipeline.batch.global_size)
        is_steady = is_free and members > 1 and self.lane_length is None
        return RowRange(self.lanes, self.global_size, rank * size, (rank + 1) * size, is_steady)

    def _count_known_batches(self) -> Length:
        """Where `take` cuts an endless stream, each lane has a length, and so each team."""
        if not isinstance(self.lane_length, int):
            return self.lane_length
        teams = math.gcd(self.lanes, self.world_size)
        lengths = [
            shape.total_length(self.pipeline, self._rows(rank).needed, self.lanes)
            for rank in range(0, self.world_size, self.world_size // teams)
        ]
        if self.remainder == "drop":
            self._limit = self._count_batches(min(lengths) * teams)
            self.dropped = sum(lengths) - self._limit * self.global_size
            return self._limit
        if self.world_size == 1:
            return self._count_batches(lengths[0])
        group = self.global_size // teams * self.multiple_of
        groups = {-(-length // group) for length in lengths}
        is_even = self.remainder == "pad" or not any(length % group for length in lengths)
        return groups.pop() * self.multiple_of if is_even and len(groups) == 1 else Unknown.FINITE

    def _feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        flow, (epoch, samples, _) = self._flow_at(workers, start)
        is_endless = self.pipeline.endless
        while is_endless:
            (drawn,), samples = self._draw(flow, samples), samples + self.global_size
            yield self._deliver(drawn, epoch, Position(epoch, samples, flow.save()))
        while True:
            if not (upcoming := self._draw(flow, samples)):
                yield Delivery(NO_STEP, self._end_epoch(flow, epoch))
            while upcoming:
                samples += self.global_size
                drawn, after = upcoming.pop(), Position(epoch, samples, flow.save())
                try:
                    upcoming = self._draw(flow, samples)  # The epoch advances with its last step.
                except FeedlineError:
                    yield self._deliver(drawn, epoch, after)
                    raise
                if not upcoming:
                    after = self._end_epoch(flow, epoch)
                yield self._deliver(drawn, epoch, after)
            epoch, samples = epoch + 1, 0

    def _draw(self, flow: Flow, samples: int) -> list[Drawn]:
        drawn = list(flow.draw(1))
        is_owed = samples < (self.steps or 0) * self.global_size
        if not drawn and (self.pipeline.endless or is_owed):
            raise FeedlineError(
                "repeat() has nothing to repeat: this rank's lanes get no samples. Check that the "
                "files hold records, that filter, take and skip leave some for each lane, and that "
                "a batch with remainder='drop' is not larger than the data."
            )
        return drawn

    def _deliver(self, drawn: Drawn, epoch: int, after: Position) -> Delivery:
        # Steps that are cut from one pass count anew in each epoch, and must not draw alike.
        is_anew = self._is_one_pass and not self.pipeline.step_order
        return delivery(self.survey, drawn, epoch if is_anew else drawn.step.pass_number, after)

    def _pass_id(self, epoch: int) -> PassId:
        return PassId(0 if self._is_one_pass else epoch, 0)

    def _end_epoch(self, flow: Flow, epoch: int) -> Position:
        if count := self._too_long_in_lanes(Position(epoch, 0, flow.save())):
            if not self._too_long_in:
                message = "In epoch %d, too_long= was applied to %d documents longer than a row."
                log.warning(message, epoch, count)
            self._too_long_in[epoch] = count
        return self._next_epoch(flow, epoch)

    def _next_epoch(self, flow: Flow, epoch: int) -> Position:
        flow.renew(self._pass_id(epoch + 1))
        return Position(epoch + 1, 0, flow.save() if self.goes_on else None)

    def _flow_at(self, workers: Workers, position: Position) -> tuple[Flow, Position]:
        epoch, samples, place = position
        if place is None and (known := self._way_to(epoch).epoch) < epoch:
            log.warning(
                "This stream's epochs follow on from each other, so to reach epoch %d it is read "
                "on from epoch %d. load_state_dict gets there at once, and take(steps) makes "
                "epochs shorter.",
                epoch,
                known,
            )
        if place is None or place == self.layout:
            return self._replayed(workers, epoch, samples // self.global_size), position
        if isinstance(place, Layout):
            found = self._replayed_by_teams(workers, epoch, samples // place.global_size, place)
            position = self.resized(Position(epoch, samples, found), place)
        return self._open(self._flows(workers), epoch, position.place), position

    def _replayed_by_teams(
        self, workers: Workers, epoch: int, steps: int, old: Layout
    ) -> Saved | None:
        """As the old ranks read it, since a lane that runs out is made up for within its team."""
        team, places = copy.copy(self), []
        team.world_size, team.global_size = math.gcd(self.lanes, old.world_size), old.global_size
        for number in range(team.world_size):
            team.rank, team.reached = number, Position(0, 0)
            if set(team.own_lanes) & set(self.own_lanes):
                places.append(team._replayed(workers, epoch, steps).save())
        most = max(place[-2] for place in places)  # A team that had ended took fewer rows.
        return joined_place([(*p[:-2], most, p[-1]) for p in places], self.own_lanes, {})

    def _way_to(self, epoch: int, steps: int = 0) -> Position:
        """The nearest known position from which that step can be reached."""
        start, restored = Position(0 if self.goes_on else epoch, 0), self.restored
        known = [self.reached] if self.goes_on and self.reached[:2] <= (epoch, 0) else []
        is_on_way = restored.place and restored.epoch >= start.epoch
        is_before = (restored.epoch, restored.samples // self.global_size) <= (epoch, steps)
        if is_on_way and is_before and self.lane_length is None:
            known.append(restored)  # No endless lane's place depends on the ranks.
        known = [each for each in known if each.place and not isinstance(each.place, Layout)]
        if self._is_remixed and is_on_way and not known:
            raise before_remix()
        return max(known, key=lambda each: each[:2], default=start)

    def _replayed(self, workers: Workers, epoch: int, steps: int) -> Flow:
        first, samples, place = self._way_to(epoch, steps)
        steps -= samples // self.global_size if first == epoch else 0
        flow = self._open(self._flows(workers), first, place)
        for passed in range(first, epoch):
            while flow.draw(1):
                pass
            self._next_epoch(flow, passed)
        while steps and flow.draw(1):
            steps -= 1
        return flow

    def _flows(self, workers: Workers, traces: bool = False) -> RankFlows:
        survey = self.survey
        orders = {
            (*route, 0): survey.orders[*route, 0]
            for route, inner in self.pipeline.walk()
            if isinstance(inner.source, Unrolled) and inner.source.is_dealt
        }
        deal = Deal(
            manifest=survey.manifest,
            orders=orders,
            windowed=tuple(survey.windowed),
            seed=survey.seed,
            on_error=survey.policy.on_error,
            shares_chunks=survey.policy.is_shared,
            lanes=self.lanes,
            rank_lanes=len(self.own_lanes),
            shares_lanes=bool(self.lanes % self.world_size),
            slots=list(self.history.marks) if self.history else [],
            traces=traces,
        )
        return RankFlows(survey, deal, workers)

    def _open(self, flows: RankFlows, epoch: int, place: Saved | None) -> Flow:
        lanes = {lane: flows.opener(lane) for lane in self.own_lanes}
        steps = functools.partial(Steps, self, lanes, self._rows(), self.group, self._limit)
        return staged(steps, self.pipeline.step_order)(self._pass_id(epoch), place)


def _next_step(flow: Flow, step: int) -> Drawn:
    if not (drawn := flow.draw(1)):
        raise UsageError(f"step={step} is past the end of this stream's epoch.")
    return Drawn(*drawn[0])


def _blames_corrected_file(survey: Survey, workers: Workers, error: FeedlineError) -> bool:
    """Whether cursors of version 1 fail only because their file had other records then."""
    sources, message = survey.pipeline.sources(), str(error)
    scans = [
        Scan((part,), costly=True)
        for part in survey.manifest.parts
        if sources[part.source].has_former and not is_pipe(part.path)
        if REPLAY_FAULT in message and shown(part.path) in message
    ]
    workers.clear()
    return any(Scanned(*result).former for (result,) in workers.run(scans))
