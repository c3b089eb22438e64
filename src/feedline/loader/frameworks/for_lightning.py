"""Lightning sets every loader's epoch to its own, and its users cannot leave that call out."""

import contextlib
from typing import Any

from feedline.core.callers import lightning_trainer
from feedline.core.errors import FeedlineError, UsageError


def set_epoch(loader: Any, epoch: int) -> None:
    if trainer := lightning_trainer():
        if trainer.training and trainer.max_epochs != 1:
            _refuse_restarts(loader._pipeline)
        if trainer.training:
            _load_what_lightning_left(trainer.fit_loop, loader, epoch)
        if loader._restored and loader._restored.epoch > epoch:
            epoch = loader._restored.epoch  # Beside a longer loader, it is run again and again.
        elif loader._pipeline.endless:
            loader.set_epoch(loader.epoch)  # Each validation is meant to start anew.
    loader.set_epoch(epoch)


def _load_what_lightning_left(fit: Any, loader: Any, epoch: int) -> None:
    """It loads no state that was saved at an epoch's end, where a stream has cursors too."""
    if loader.epoch >= epoch or not (states := fit._combined_loader_states_to_load):
        return
    loaders = [each for each in fit._combined_loader.flattened if hasattr(each, "state_dict")]
    for each, state in zip(loaders, states, strict=False):
        if each is loader and "stream" in state and state.get("epoch") == epoch:
            with contextlib.suppress(FeedlineError):  # A new epoch is free to have other data.
                loader.load_state_dict(state)


def _refuse_restarts(pipeline: Any) -> None:
    """Going on instead would give other batches after a resume that sets the epoch."""
    if pipeline.loses_by_restart:
        raise UsageError(
            "Lightning would start this endless stream or mix anew in each epoch, so samples would "
            "come again while the rest is never reached. Make epochs with take(steps) after batch, "
            "in place of limit_train_batches."
        )
