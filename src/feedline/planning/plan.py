"""What a loader needs of a planner. There is one for indexed data, and one for streams."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.core.errors import UsageError
from feedline.order.slices import step_count
from feedline.pipeline.pipeline import Pipeline
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import Fault
from feedline.stages.mix import Progress
from feedline.stages.origins import Origins
from feedline.stages.stage import Route

NO_STEP = object()  # The value with which an epoch is found to have no more steps.


class Position(NamedTuple):
    """Where a loader stands."""

    epoch: int
    samples: int  # Taken in this epoch by all ranks together.
    place: Any = None  # A stream's counters and cursors. Without them it replays.


class Delivery(NamedTuple):
    """One step's value, the position after it, and the bad samples that it met."""

    value: Any
    after: Position
    faults: Sequence[Fault] = ()


class History(NamedTuple):
    """What a run's remixes have left behind. See `loader/remix.py`."""

    marks: dict[str, str]  # Every part that it has had, in the order in which they came.
    given: Mapping[str, int] = {}
    start: int = 0
    is_remixed: bool = False


class Plan(abc.ABC):
    """The steps of any epoch, for one rank."""

    steps: int | None = None  # In an epoch, if that is known and finite.
    dropped = 0
    unit = "samples"  # What positions count.
    history: History | None = None

    def __init__(self, survey: Survey, rank: int, world_size: int) -> None:
        self.survey, self.pipeline = survey, survey.pipeline
        self.rank, self.world_size = rank, world_size
        self.global_size = _global_size(self.pipeline, world_size)
        batch = self.pipeline.batch
        self.remainder = (batch and batch.remainder) or "keep"
        self.multiple_of = batch.multiple_of if batch else 1

    @abc.abstractmethod
    def feed(self, workers: Workers, start: Position) -> Iterator[Delivery]:
        """Every step from a position on, through every later epoch."""

    @abc.abstractmethod
    def step_at(self, workers: Workers, step: int, epoch: int) -> Delivery: ...

    @abc.abstractmethod
    def origins_at(self, workers: Workers, step: int, epoch: int) -> list[Origins]:
        """For each row of that step."""

    @abc.abstractmethod
    def progress(self, position: Position) -> dict[str, Progress]:
        """Of each named part of the main mix, in the whole run."""

    def too_long(self, position: Position) -> int:
        """The documents that `too_long=` has been applied to."""
        return sum(rows.too_long for rows in self.survey.packs.values())

    @abc.abstractmethod
    def check_resumable(self, position: Position) -> None: ...

    @abc.abstractmethod
    def describe_order(self) -> tuple[str, str]:
        """What decides the order of the samples, and of the steps, as a saved state has them."""

    @abc.abstractmethod
    def describe_mix(self, route: Route) -> list[str] | None:
        """The same for the main mix and then for each of its parts, if a remix can change it."""

    def given(self, position: Position) -> list[int]:
        """How many samples each of those parts has given, unless the position holds that."""
        return []

    def go_on(self, history: History | None, position: Position, is_remix: bool) -> None:
        """Take up a restored run."""
        self.history = history

    def saved_place(self, position: Position) -> list[Any]:
        """What a state must hold beside the position's epoch and samples."""
        return []

    def lanes_needed(self, lanes: int) -> Sequence[int]:
        """Of a run with so many, those whose states are enough for this rank. Empty means all."""
        return ()

    def last_step(self) -> int:
        return 2**63 // self.global_size if self.steps is None else self.steps - 1

    def _describe_steps(self) -> str:
        cut = f"global_size={self.global_size}, {self.remainder}, multiple_of={self.multiple_of}"
        return ".".join([f"batch({cut})", *map(str, self.pipeline.step_order)])

    def _count_batches(self, length: int) -> int:
        drop = self.remainder == "drop"
        steps = step_count(length, self.global_size, drop=drop, multiple_of=self.multiple_of)
        if drop:
            self.dropped = length - steps * self.global_size
        elif self.remainder != "pad":
            self._check_kept_remainder(length, steps)
        return steps

    def _check_kept_remainder(self, length: int, steps: int) -> None:
        choose = "Pass remainder='drop' or remainder='pad'"
        if self.world_size > 1 and length % self.global_size:
            if self.pipeline.batch is None:
                even = length - length % self.world_size
                choose = f"Add take({even}), or batch with remainder='drop' or remainder='pad'"
            raise UsageError(
                f"{length} {self.unit} do not divide into steps of {self.global_size}, so the "
                f"{self.world_size} ranks would not all take the same steps. {choose}."
            )
        if steps != (kept := step_count(length, self.global_size, drop=False)):
            raise UsageError(
                f"{length} samples make {kept} steps, which multiple_of does not divide. {choose}."
            )


def _global_size(pipeline: Pipeline, world_size: int) -> int:
    """Samples in one step of all ranks. Unbatched samples are dealt in turn, one to a rank."""
    batch = pipeline.batch
    if batch is None:
        return world_size
    if batch.size is not None:
        return batch.size * world_size
    assert batch.global_size is not None
    if batch.global_size % world_size:
        raise UsageError(
            f"global_size={batch.global_size} cannot be divided among {world_size} ranks. "
            f"Choose a multiple of {world_size}."
        )
    return batch.global_size
