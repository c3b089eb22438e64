"""A loader as what `transformers.Trainer` evaluates, with each row and token counted once.

Trainer's own loop averages the steps' mean losses, and expects equal steps of equal size on all
ranks. It is kept, since it prepares the model, but the counting and gathering are done here.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.padding import IGNORED_LABEL, VALID
from feedline.loader.frameworks.for_accelerate import Progress
from feedline.loader.loader import Loader


class Evaluation:
    """The batches of a loader's first epoch, and the sums over them.

    Ranks meet in each step, so one that has no rows for a step runs it on rows that do not count.
    """

    def __init__(self, trainer: Any, loader: Loader, check_first: Callable[[Any], None]) -> None:
        if loader._pipeline.endless:
            raise UsageError(
                "This loader is endless, so an evaluation on it would never end. Leave out "
                "repeat(), or end it with take(steps)."
            )
        if trainer.is_in_train and loader is trainer.train_dataset:
            raise UsageError(
                "Evaluating on the training loader would move its position. Make a second loader."
            )
        self._trainer, self._loader, self._torch = trainer, loader, sys.modules["torch"]
        self._accelerate, self._check_first = sys.modules["accelerate.utils"], check_first
        self._keep = self._torch.zeros(0, dtype=self._torch.bool)  # This step's rows that count.
        self._is_first_copy = self._loss_is_next = False
        self._loss = self._weight = self._rows = 0.0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._is_first_copy = self._check_ranks()
        self._loader.set_epoch(0)  # So that all evaluations compare.
        batches, progress = iter(self._loader), Progress()
        gradients = self._trainer.accelerator.gradient_state
        gradients._add_dataloader(progress)
        try:
            latest = batch = next(batches, None)
            if not any(have := self._from_all(batch is not None)):
                return
            if not all(have):
                lender = have.index(True)
                latest = self._from_all(batch if lender == self._process else None)[lender]
            self._check_first(latest)
            while not progress.end_of_dataloader:
                latest, counts = (latest, False) if batch is None else (batch, True)
                batch = next(batches, None)
                progress.end_of_dataloader = not self._summed([batch is not None])[0]
                yield self._without_filler(latest, counts)
        finally:
            gradients._remove_dataloader(progress)

    def run(self, loop: Callable[[], Any], prefix: str) -> Any:
        """Trainer's `evaluation_loop` over these batches, with the right loss and count."""
        trainer = self._trainer
        step, count = trainer.prediction_step, trainer._get_num_items_in_batch
        shared = trainer.get_tp_size() * trainer.get_sp_size()

        def own_items(*arguments: Any) -> Any:
            """Trainer divides by those, as if it had summed over the ranks."""
            return None if (items := count(*arguments)) is None else items * shared

        with (
            _replaced(trainer.args, average_tokens_across_devices=False),
            _replaced(
                trainer,
                gather_function=self._gather,
                prediction_step=lambda *given, **named: self._step(step, *given, **named),
                _get_num_items_in_batch=own_items,
            ),
        ):
            output = loop()
        loss, weight, rows = self._summed([self._loss, self._weight, self._rows])
        if f"{prefix}_loss" in output.metrics:
            output.metrics[f"{prefix}_loss"] = loss / weight if weight else float("nan")
        return output._replace(num_samples=int(rows))

    @property
    def _process(self) -> int:
        return int(self._trainer.args.process_index)

    def _check_ranks(self) -> bool:
        """Whether this is the first of the processes that have these rows."""
        ranks = self._from_all(own := tuple(self._loader._resolved_ranks()))
        if set(ranks) != {(rank, own[1]) for rank in range(own[1])}:
            raise UsageError(
                f"In Trainer's processes, this loader's (rank, world_size) is {ranks}, so some of "
                "its samples would not be evaluated once. Leave out rank= and world_size=."
            )
        return ranks.index(own) == self._process

    def _without_filler(self, batch: Any, counts: bool) -> Any:
        torch, loader = self._torch, self._loader
        if not isinstance(batch, Mapping) or any(isinstance(v, np.ndarray) for v in batch.values()):
            raise UsageError("Trainer needs batches that are dicts of tensors. Pass to='torch'.")
        batch = dict(batch)
        marks, settings = batch.pop(VALID, None), loader._pipeline.batch
        if marks is not None:
            keep = marks.cpu()
            if keep.any() and not keep.all():
                batch = {name: _rows_of(value, keep) for name, value in batch.items()}
                keep = keep[keep]
        elif not (settings and (settings.remainder == "pad" or loader._policy.masks)):
            keep = torch.ones(self._accelerate.find_batch_size(batch), dtype=torch.bool)
        elif settings.filler is not None and (labels := self._labels(batch)) is not None:
            keep = (labels != IGNORED_LABEL).flatten(1).any(1).cpu()  # Its filler has no labels.
        else:
            raise UsageError(
                f"These batches may have rows that only fill them, and {VALID} has been removed, "
                "so they would be evaluated too. Leave it in: Trainer takes it out."
            )
        self._keep = keep & counts
        return batch

    def _labels(self, batch: Mapping[str, Any]) -> Any:
        """The classes or tokens that the loss is a mean over. None if it is over rows."""
        names = self._trainer.label_names
        labels = batch.get("shift_labels", batch.get(names[0] if len(names) == 1 else "labels"))
        if not self._torch.is_tensor(labels) or labels.is_floating_point():
            return None
        is_shifted = self._trainer._loss_shifts_labels and labels is batch.get("labels")
        return labels[..., 1:] if is_shifted else labels

    def _step(
        self, step: Callable[..., Any], model: Any, batch: Any, *more: Any, **named: Any
    ) -> Any:
        labels, weight = self._labels(batch), int(self._keep.sum())
        self._rows += weight * self._is_first_copy
        if weight and labels is not None:
            weight = int((labels != IGNORED_LABEL).sum())
        loss, logits, labels = step(model, batch, *more, **named)
        if loss is not None and weight:  # A mean over no tokens is NaN.
            self._loss, self._weight = self._loss + float(loss) * weight, self._weight + weight
        self._loss_is_next = loss is not None
        return loss, logits, labels

    def _gather(self, tensors: Any) -> Any:
        """The rows of all ranks that count, in the order that one rank would have them."""
        accelerator, device = self._trainer.accelerator, self._trainer.args.device
        if self._loss_is_next:  # It has been repeated by a batch size that is not the loader's.
            tensors, self._loss_is_next = tensors[:1].repeat(len(self._keep)), False
        keep = (self._keep & self._is_first_copy).to(device, self._torch.int64)
        keep, tensors = accelerator.gather(accelerator.pad_across_processes((keep, tensors)))
        return self._accelerate.recursively_apply(_rows_of, tensors, keep.bool())

    def _summed(self, numbers: list[Any]) -> list[float]:
        return [sum(column) for column in zip(*self._from_all(numbers), strict=True)]

    def _from_all(self, value: Any) -> list[Any]:
        return list(self._accelerate.gather_object([value]))


def _rows_of(value: Any, keep: Any) -> Any:
    """Whatever does not have an entry for each row stays as it is."""
    if isinstance(value, list) and len(value) == len(keep):
        return [item for item, is_kept in zip(value, keep.tolist(), strict=True) if is_kept]
    return value[keep] if getattr(value, "shape", ())[:1] == keep.shape else value


@contextlib.contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    """On the object itself, since a subclass's own methods need not call the mixin's."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)
