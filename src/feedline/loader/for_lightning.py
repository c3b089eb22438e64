"""Lightning sets every loader's epoch to its own, and its users cannot leave that call out."""

from typing import Any

from feedline.core.callers import lightning_strategy


def set_epoch(loader: Any, epoch: int) -> None:
    if lightning_strategy():
        if loader._restored and loader._restored.epoch > epoch:
            epoch = loader._restored.epoch  # Beside a longer loader, it is run again and again.
        elif loader._pipeline.endless:
            loader.set_epoch(loader.epoch)  # Each validation is meant to start anew.
    loader.set_epoch(epoch)
