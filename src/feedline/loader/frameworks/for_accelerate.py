"""A loader under Hugging Face's accelerate, whose `prepare` hands it back untouched."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Self

from feedline.core.callers import frames_of
from feedline.core.errors import UsageError
from feedline.dataset.dataset import was_measured
from feedline.loader.frameworks.model_parallel import accelerate_state, instances
from feedline.planning.indexed.planner import IndexedPlan

_WRAPPERS = "accelerate.data_loader"  # What `prepare` puts around torch's DataLoader.


class Accelerate:
    """What one loader must tell accelerate, or refuse. It does nothing without an `Accelerator`."""

    # From a length that no loop has followed yet, since a loader may be made just to be measured.
    _unclaimed: "weakref.WeakSet[Any] | None" = None

    def __init__(self) -> None:
        self._older_schedulers: weakref.WeakSet[Any] | None = None

    def note_length(self) -> None:
        """A schedule that is prepared from now on may have been measured by that length."""
        if self._older_schedulers is None:
            if Accelerate._unclaimed is None:
                Accelerate._unclaimed = weakref.WeakSet(_hurried_schedulers())
            self._older_schedulers = Accelerate._unclaimed

    def loop(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        unclaimed, Accelerate._unclaimed = Accelerate._unclaimed, None
        if self._older_schedulers is None:
            self._older_schedulers = unclaimed
        if not (state := accelerate_state()):
            return batches
        if any(frame.f_globals["__name__"] == _WRAPPERS for frame in frames_of("accelerate")):
            _refuse_second_sharding(loader, state["num_processes"])
            return batches
        # Trainer steps its schedule, accumulates and splits sequences by itself.
        if any(frames_of("transformers", "deepspeed")):
            return batches
        config = state.get("parallelism_config")
        if config and config.sp_enabled and not loader._ranks.given:
            raise UsageError(
                f"accelerate has sp_size={config.sp_size}, but its prepare splits the sequences "
                "of torch's DataLoader only. Loop over accelerator.deepspeed_ulysses_dl_adapter("
                "loader, model). To split them yourself, pass the loader rank= and world_size=."
            )
        batch = loader._pipeline.batch
        if batch and batch.global_size and was_measured(loader._pipeline):
            self._older_schedulers = weakref.WeakSet()  # The dataset's length is the loader's.
        if self._has_newer_scheduler() and loader._resolved_ranks().world_size > 1:
            gc.collect()  # It may be left from an earlier run.
            if self._has_newer_scheduler():
                raise _schedule_error(state["num_processes"])
        return _Loop(loader, batches)

    def _has_newer_scheduler(self) -> bool:
        older = self._older_schedulers
        return older is not None and any(each not in older for each in _hurried_schedulers())


def _refuse_second_sharding(loader: Any, processes: int) -> None:
    if processes > 1 and (ranks := loader._resolved_ranks()).world_size > 1:
        raise UsageError(
            f"This loader is rank {ranks.rank} of {ranks.world_size}, inside a DataLoader that "
            "accelerate divides among the ranks again, so most samples would never come. Use the "
            "loader directly (Trainer needs fl.TrainerMixin), or pass it rank=0 and world_size=1."
        )


def _hurried_schedulers() -> list[Any]:
    """Those that step once for each process, to make up for a length taken before sharding."""
    if accelerate_state().get("num_processes", 1) == 1:
        return []
    every = instances(sys.modules["accelerate.scheduler"].AcceleratedScheduler)
    return [each for each in every if each.step_with_optimizer and not each.split_batches]


def _schedule_error(processes: int) -> UsageError:
    """Slowing the scheduler instead would ruin a schedule that was multiplied to suit it."""
    return UsageError(
        f"accelerator.prepare has made the learning-rate scheduler step {processes} times for each "
        "of the optimizer's steps. But len(loader) is already one rank's steps, so a schedule of "
        f"that length would end {processes} times too early. Count the schedule in the optimizer's "
        "steps, with no factor of num_processes, and make it step once: "
        "Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))."
    )


class Progress:
    """What accelerate reads from the loader that is running."""

    end_of_dataloader = False  # Then `accumulate` syncs.
    remainder = -1  # The rows of that last step, on all ranks, that `gather_for_metrics` keeps.


class _Loop:
    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches, self._progress = loader, batches, Progress()
        gradients = sys.modules["accelerate.state"].GradientState
        gradients()._add_dataloader(progress := self._progress)
        # Also when a loop is left early, or this one would hide the loop around it.
        self._leave = weakref.finalize(self, lambda: gradients()._remove_dataloader(progress))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        epoch, samples, _ = self._loader._position
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if self._loader.epoch != epoch:
            self._progress.end_of_dataloader = True
            self._progress.remainder = _real_rows(self._loader._planned(), samples)
        return batch


def _real_rows(plan: Any, taken: int) -> int:
    """Of the last step, if they come before all its filler. Otherwise -1, which keeps every row."""
    if type(plan) is not IndexedPlan or plan.remainder != "pad" or plan.pipeline.step_order:
        return -1
    rows = (plan.survey.orders[()].length or 0) - taken
    is_gathered = plan.world_size == accelerate_state()["num_processes"]
    return rows if is_gathered and 0 < rows < plan.global_size else -1
