"""A loader as the training data of `transformers.Trainer`, with its state in the checkpoints."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from feedline.core.errors import FeedlineError, NoLengthError, UsageError
from feedline.loader.loader import Loader

_KEY = "feedline.Loader"  # Among the callbacks' states, in trainer_state.json.


class TrainerMixin:
    """Lets a Trainer take a loader as its `train_dataset`, and resume it without a replay.

    Put it first: `class Trainer(fl.TrainerMixin, transformers.Trainer)`.
    """

    args: Any
    state: Any
    train_dataset: Any

    def get_train_dataloader(self) -> Any:
        trainer: Any = super()
        if not isinstance(self.train_dataset, Loader):
            return trainer.get_train_dataloader()
        _check_ranks(self, self.train_dataset)
        if not hasattr(trainer, "get_resumed_dataloader"):  # Older releases have only this switch.
            self.args.ignore_data_skip = True
        return _Run(self, self.train_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        trainer: Any = super()
        if isinstance(dataloader, _Run):
            return dataloader
        return trainer.get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        trainer: Any = super()
        if isinstance(self.train_dataset, Loader):
            self.state.stateful_callbacks[_KEY] = _from_all_ranks(self.train_dataset.state_dict())
        return trainer._save_checkpoint(*arguments, **options)


class _Run:
    """The loader, for one call of `train`."""

    def __init__(self, trainer: TrainerMixin, loader: Loader) -> None:
        self._trainer, self._loader = trainer, loader
        self._has_begun = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Trainer's first call after it has read its checkpoint."""
        is_first, self._has_begun = not self._has_begun, True
        if is_first and self._trainer.state.global_step:
            self._restore()
        elif is_first:
            self._loader.set_epoch(0)
        # With no length to divide by, a resumed Trainer counts its epochs from 0 again.
        if _has_length(self._loader):
            self._loader.set_epoch(epoch)

    def _restore(self) -> None:
        state = self._trainer.state
        if _KEY not in state.stateful_callbacks:
            raise FeedlineError(
                f"The checkpoint of step {state.global_step} has no loader's state, so its data "
                "would come again. Resume one that was saved with TrainerMixin, or load only the "
                "model from it."
            )
        self._loader.load_state_dict(state.stateful_callbacks[_KEY])


def _check_ranks(trainer: Any, loader: Loader) -> None:
    """Ranks that each hold a part of one model, or of one sequence, must get the same batch."""
    sharing = math.prod(
        getattr(trainer, name, lambda: 1)() for name in ("get_tp_size", "get_cp_size")
    )
    replicas, found = trainer.args.world_size // sharing, loader._resolved_ranks().world_size
    if sharing > 1 and found > replicas:
        raise UsageError(
            f"Trainer gives each batch to {sharing} ranks, for tensor or context parallelism, but "
            f"the loader deals different batches to {found}. Pass it the data-parallel rank=, and "
            f"world_size={replicas}."
        )


def _has_length(loader: Loader) -> bool:
    try:
        len(loader)
    except NoLengthError:
        return False
    return True


def _from_all_ranks(state: dict[str, Any]) -> list[Any]:
    """Only rank 0 writes the checkpoint, and a stream's state differs by rank."""
    distributed = sys.modules["torch.distributed"]
    if "stream" not in state or not (distributed.is_available() and distributed.is_initialized()):
        return [state]
    states = [None] * distributed.get_world_size()
    distributed.all_gather_object(states, state)
    return states
