"""Turns one rank's positions into requests, by arithmetic alone: any step costs the same."""

import itertools
from collections.abc import Iterator

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words
from feedline.order.slices import rank_positions
from feedline.pipeline.request import Step
from feedline.planning.indexed.prefetcher import RECORD, ChunkSize, Planned, Prefetcher
from feedline.planning.indexed.shared import SharedPrefetcher
from feedline.planning.origins import origins_in
from feedline.planning.plan import NO_STEP, Delivery, History, Plan, Position
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.mix import Mixture, Progress
from feedline.stages.origins import Origins
from feedline.stages.reorder import Order, order_of
from feedline.stages.stage import Route

# NumPy's cost per call outweighs its cost per element until arrays are about this long.
_POSITIONS_AT_ONCE = 4096


class IndexedPlan(Plan):
    """Steps start `offset` samples into the epoch.

    That is 0, except in an epoch that is resumed with another global batch size, between two of
    the new steps.
    """

    def __init__(self, survey: Survey, rank: int, world_size: int, offset: int = 0) -> None:
        super().__init__(survey, rank, world_size)
        self._samples, self._offset = self._dealt(), offset
        length = self._samples.length
        batches = None if length is None else self._count_batches(max(0, length - offset))
        self._steps = order_of(batches, self.pipeline.step_order, survey.seed)
        self.steps = self._steps.length
        self._prefetcher = SharedPrefetcher if survey.policy.is_shared else Prefetcher

    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        first = self._through(start.samples)

        def upcoming(size: ChunkSize) -> Iterator[Planned]:
            yield from first._chunks(start.epoch, start.samples // self.global_size, size)
            # Running on into the next epoch keeps the workers busy across the boundary.
            for later in itertools.count(start.epoch + 1) if self.steps else ():
                yield from self._chunks(later, 0, size)

        prefetcher = self._prefetcher(self.survey, workers, upcoming)
        plan, epoch, samples = first, start.epoch, start.samples
        while True:
            left = None if plan.steps is None else plan.steps - samples // self.global_size
            if left is not None and left <= 0:
                yield Delivery(NO_STEP, Position(epoch + 1, 0))
            for step in itertools.count() if left is None else range(left):
                samples += self.global_size
                after = Position(epoch + 1, 0) if step + 1 == left else Position(epoch, samples)
                yield prefetcher.deliver(epoch, after)
            plan, epoch, samples = self, epoch + 1, 0

    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery:
        return self._alone(self._planned(epoch, np.array([step], np.uint64)), workers)

    def origins_at(self, workers: Workers, step: int, epoch: int) -> list[Origins]:
        planned = self._planned(epoch, np.array([step], np.uint64))
        if self.survey.policy.tolerant:  # Only making it shows which samples have stand-ins.
            self._alone(planned, workers)
        return origins_in(self.survey.chunk(*planned.spots[RECORD:]))

    def progress(self, position: Position) -> dict[str, Progress]:
        if not self._names:
            return {}
        mixture, *place = self._mixture_at(position)
        return dict(zip(self._names, mixture.progress(*place), strict=True))

    def describe_mix(self, route: Route) -> list[str] | None:
        if not self._names or self._mixture_at(Position(0, 0))[0].length is not None:
            return None
        parts = (self.survey.orders[number,] for number in range(len(self._names)))
        return list(map(str, (self.survey.mixes[-1], *parts)))

    def given(self, position: Position) -> list[int]:
        mixture, *place = self._mixture_at(position)
        return mixture.given(*place)

    def go_on(self, history: History | None, position: Position, is_remix: bool) -> None:
        """An endless mix begins each part where the state has it."""
        self.history = history
        if self.describe_mix(()):
            mixture, now, _ = self._mixture_at(position)
            start, given = (history.start, history.given) if history else (0, {})
            start = now if is_remix else start
            mixture.phases.begin(start, [0] * len(self._names))
            since = zip(self._names, mixture.phases.given(now), strict=True)
            mixture.phases.begin(start, [given.get(name, n) - n for name, n in since])
            self.history = history and history._replace(start=start)

    def _mixture_at(self, position: Position) -> tuple[Mixture, int, int]:
        """The main mix, with its own position and pass."""
        step, within = divmod(position.samples, self.global_size)
        _, step, pass_number = self._steps.innermost(step, position.epoch)
        mixture, *place = self._samples.innermost(step * self.global_size + within, pass_number)
        assert isinstance(mixture, Mixture)
        return mixture, place[0], place[1]

    @property
    def _names(self) -> tuple[str, ...]:
        """Those of its mix's parts, if its samples come in that one's order."""
        weights = self.pipeline.weights
        is_in_order = all(stage.keeps_order for stage in self.pipeline.order)
        return weights.names if weights and is_in_order and self.steps != 0 else ()

    def check_resumable(self, position: Position) -> None:
        end = max(self._samples.length or 0, (self.steps or 0) * self.global_size)
        if self.steps is not None and position.samples > end:
            raise FeedlineError(
                f"This state is {position.samples} samples into an epoch that is shorter. Pass "
                "what state_dict() returned, unchanged."
            )
        self._through(position.samples)  # Refuses if the rest cannot be dealt evenly.

    def describe_order(self) -> tuple[str, str]:
        # How samples are cut into batches has no effect on their order, unless steps are reordered.
        return str(self._samples), self._describe_steps() if self.pipeline.step_order else ""

    def _alone(self, planned: Planned, workers: Workers) -> Delivery:
        prefetcher = self._prefetcher(self.survey, workers, lambda _: iter([planned]))
        return prefetcher.deliver(planned.epoch, Position(0, 0))

    def _dealt(self) -> Order:
        return self.survey.orders[()]

    def _through(self, samples: int) -> "IndexedPlan":
        """The plan in which a step begins after this many samples."""
        offset = samples % self.global_size
        return type(self)(self.survey, self.rank, self.world_size, offset) if offset else self

    def _chunks(self, epoch: int, start: int, size: ChunkSize) -> Iterator[Planned]:
        """The rest of an epoch."""
        while self.steps is None or start < self.steps:
            stop = start + size() * max(1, self._steps_at_once() // size())
            stop = stop if self.steps is None else min(stop, self.steps)
            yield from self._planned(epoch, np.arange(start, stop, dtype=np.uint64)).split(size)
            start = stop

    def _steps_at_once(self) -> int:
        return _POSITIONS_AT_ONCE * self.world_size // self.global_size

    def _positions(self, epoch: int, steps: Words) -> tuple[Words, Words, Words, Array]:
        """Each step's number and pass, its positions, and how many of those are not padding."""
        steps, step_passes = self._steps.locate(steps, np.full_like(steps, epoch))
        positions = rank_positions(steps, self.global_size, self.rank, self.world_size)
        positions += np.uint64(self._offset)  # (steps, size)
        valid = np.full(len(steps), positions.shape[1])
        if (length := self._samples.length) is not None:
            valid = (positions < length).sum(axis=1)
            positions %= np.uint64(length)  # Padding is real samples, from the epoch's start.
        return steps, step_passes, positions, valid

    def _planned(self, epoch: int, steps: Words) -> Planned:
        numbers, passes, positions, valid = self._positions(epoch, steps)
        sizes = np.full_like(valid, positions.shape[1]) if self.remainder == "pad" else valid
        kept = positions[np.arange(positions.shape[1]) < sizes[:, None]]
        return self._located(epoch, kept, passes.repeat(sizes), (numbers, passes, sizes, valid))

    def _located(
        self, epoch: int, positions: Words, passes: Words, steps: tuple[Array, Array, Array, Array]
    ) -> Planned:
        """`steps` has each step's number, its pass, its size, and how much of it is not padding."""
        records = self.survey.orders[()].locate(positions, passes)
        spots = np.stack([positions, passes, positions, *records])
        if self.pipeline.batch is None:
            return Planned(epoch, (), range(len(positions) + 1), spots)
        masked = () if self.survey.policy.masks else None
        listed = [
            Step(number, pass_number, self.rank, size, valid, masked)
            for number, pass_number, size, valid in zip(*(a.tolist() for a in steps), strict=True)
        ]
        return Planned(epoch, listed, [0, *np.cumsum(steps[2]).tolist()], spots)
