"""What a DataLoader must mind under Lightning."""

import contextlib
from collections.abc import Iterator

import msgspec
from torch import distributed

from feedline.core.callers import frames_of, lightning_trainer
from feedline.dataloader.inherited import ranks
from feedline.dataloader.state import Place


@contextlib.contextmanager
def without_trainer() -> Iterator[None]:
    """A data module's method, as `collate_fn`, would take the whole running trainer to workers."""
    if (module := getattr(lightning_trainer(), "datamodule", None)) is None:
        yield
        return
    trainer, module.trainer = module.trainer, None
    try:
        yield
    finally:
        module.trainer = trainer


def places(place: Place, has_length: bool) -> list[Place]:
    """Only this one, unless it is Lightning that asks."""
    frames = frames_of("lightning", "pytorch_lightning")
    frame = next((each for each in frames if each.f_code.co_name == "dump_checkpoint"), None)
    if frame is None:
        return [place]
    if frame.f_locals["self"].trainer.is_last_batch:  # It never asks for the batch after that.
        place = msgspec.structs.replace(place, is_over=True)
    elif place.taken and not has_length:  # It has taken one more, to see whether this is the last.
        place = msgspec.structs.replace(place, taken=place.taken - 1)
    every = [place] * (ranks() or (0, 1))[1]
    if len(every) > 1:  # All ranks make the checkpoint, and only the first one's is kept.
        distributed.all_gather_object(every, place)
    return every
