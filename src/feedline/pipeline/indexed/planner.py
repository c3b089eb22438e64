"""Turns one rank's positions into requests, by arithmetic alone: any step costs the same."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words
from feedline.order.slices import rank_positions
from feedline.pipeline.indexed.shared import SharedWindow
from feedline.pipeline.indexed.window import Errand, Window
from feedline.pipeline.orders import Order, Span
from feedline.pipeline.plan import NO_STEP, Delivery, Plan, Position
from feedline.pipeline.reorder import stage_keys
from feedline.pipeline.request import Step
from feedline.pipeline.survey import Survey
from feedline.pipeline.workers import Workers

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
        length, stages = self._samples.length, self.pipeline.step_order
        batches = None if length is None else self._count_batches(max(0, length - offset))
        self._steps: Order = Span(0, batches)
        for stage, key in zip(stages, stage_keys(stages, survey.seed, "order"), strict=True):
            self._steps = self._steps.then(stage, key)
        self.steps = self._steps.length
        self._window = SharedWindow if survey.policy.is_shared else Window

    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        first = self._through(start.samples)

        def errands(block: Callable[[], int]) -> Iterator[Errand]:
            yield from first._errands(start.epoch, start.samples // self.global_size, block)
            # Running on into the next epoch keeps the workers busy across the boundary.
            for later in itertools.count(start.epoch + 1) if self.steps else ():
                yield from self._errands(later, 0, block)

        window = self._window(self.survey, workers, errands)
        plan, epoch, samples = first, start.epoch, start.samples
        while True:
            left = None if plan.steps is None else plan.steps - samples // self.global_size
            if left is not None and left <= 0:
                yield Delivery(NO_STEP, Position(epoch + 1, 0))
            for step in itertools.count() if left is None else range(left):
                samples += self.global_size
                after = Position(epoch + 1, 0) if step + 1 == left else Position(epoch, samples)
                yield window.deliver(epoch, after)
            plan, epoch, samples = self, epoch + 1, 0

    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery:
        errand = next(self._errands(epoch, step, lambda: 1))
        window = self._window(self.survey, workers, lambda _: iter([errand]))
        return window.deliver(epoch, Position(0, 0))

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

    def _dealt(self) -> Order:
        return self.survey.orders[()]

    def _through(self, samples: int) -> "IndexedPlan":
        """The plan in which a step begins after this many samples."""
        offset = samples % self.global_size
        return type(self)(self.survey, self.rank, self.world_size, offset) if offset else self

    def _errands(self, epoch: int, first_step: int, block: Callable[[], int]) -> Iterator[Errand]:
        """The rest of an epoch: an errand for each batch, or for each `block()` lone samples."""
        chunk = max(1, _POSITIONS_AT_ONCE * self.world_size // self.global_size)
        for start in itertools.count(first_step, chunk):
            stop = start + chunk if self.steps is None else min(start + chunk, self.steps)
            if start >= stop:
                return
            yield from self._chunk(epoch, np.arange(start, stop, dtype=np.uint64), block)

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

    def _chunk(self, epoch: int, steps: Words, block: Callable[[], int]) -> Iterator[Errand]:
        steps, step_passes, positions, valid = self._positions(epoch, steps)
        size = positions.shape[1]
        asked = (positions.ravel(), step_passes.repeat(size))
        spots = np.stack([*asked, asked[0], *self._samples.locate(*asked)])
        if self.pipeline.batch is None:
            done = 0
            while done < len(steps):
                rows = slice(done, done := done + block())
                yield Errand(epoch, None, spots[:, rows])
            return
        masked = () if self.survey.policy.masks else None
        for row, (number, pass_number, real) in enumerate(
            zip(steps.tolist(), step_passes.tolist(), valid.tolist(), strict=True)
        ):
            rows = slice(row * size, row * size + (size if self.remainder == "pad" else real))
            step = Step(number, pass_number, self.rank, real, masked)
            yield Errand(epoch, step, spots[:, rows])
