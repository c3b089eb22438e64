"""Lightning sets every loader's epoch to its own, and its users cannot leave that call out."""

from typing import Any

from feedline.core.callers import lightning_trainer
from feedline.core.errors import UsageError


def set_epoch(loader: Any, epoch: int) -> None:
    if trainer := lightning_trainer():
        if trainer.training and trainer.max_epochs != 1:
            _refuse_restarts(loader._pipeline)
        if loader._restored and loader._restored.epoch > epoch:
            epoch = loader._restored.epoch  # Beside a longer loader, it is run again and again.
        elif loader._pipeline.endless:
            loader.set_epoch(loader.epoch)  # Each validation is meant to start anew.
    loader.set_epoch(epoch)


def _refuse_restarts(pipeline: Any) -> None:
    """Going on instead would fail on resuming: at an epoch's end, Lightning loads no state."""
    if pipeline.endless and (pipeline.streaming or pipeline.goes_on):
        raise UsageError(
            "Lightning would start this endless stream or mix anew in each epoch, so samples would "
            "come again while the rest is never reached. Make epochs with take(steps) after batch, "
            "in place of limit_train_batches."
        )
