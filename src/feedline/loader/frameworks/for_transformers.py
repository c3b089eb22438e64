"""A loader as the data of `transformers.Trainer`, with its state in the checkpoints."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError, NoLengthError, UsageError
from feedline.loader.frameworks.checkpoints import read_states, write_state
from feedline.loader.frameworks.evaluation import Evaluation
from feedline.loader.loader import Loader
from feedline.planning.plan import Position

# Among the callbacks' states, in trainer_state.json, which only rank 0 writes.
_STATES, _PIECES, _RANKS = "feedline.Loader", "feedline.pieces", "feedline.ranks"


class TrainerMixin:
    """Lets Hugging Face's Trainer train, evaluate and predict on Feedline's loaders.

    Put it first among the bases, as in `class Trainer(fl.TrainerMixin, transformers.Trainer)`, and
    pass loaders with `to="torch"` as `train_dataset` and `eval_dataset`. Checkpoints then hold the
    loader's state, so a run resumes without reading any data again.
    """

    args: Any
    state: Any
    train_dataset: Any
    eval_dataset: Any
    _loader_run: "_Run | None" = None

    def get_train_dataloader(self) -> Any:
        trainer: Any = super()
        if not isinstance(self.train_dataset, Loader):
            return trainer.get_train_dataloader()
        if not hasattr(trainer, "get_resumed_dataloader"):  # It would call none of what follows.
            raise UsageError("TrainerMixin needs transformers 5.27 or later. Upgrade that.")
        _check_ranks(self, self.train_dataset)
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        trainer: Any = super()
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return data if isinstance(data, Loader) else trainer.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        trainer: Any = super()
        is_ours = isinstance(test_dataset, Loader)
        return test_dataset if is_ours else trainer.get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        trainer: Any = super()
        options = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, Loader):
            return trainer.evaluation_loop(dataloader, *options)
        _check_ranks(self, dataloader)
        batches = Evaluation(self, dataloader, functools.partial(_check_segments, self))
        return batches.run(lambda: trainer.evaluation_loop(batches, *options), metric_key_prefix)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        trainer: Any = super()
        if self._loader_run:
            return dataloader
        return trainer.get_resumed_dataloader(dataloader, num_batches)

    def _init_training_state(
        self, max_steps: int, epoch_steps: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> Any:
        """Reads the checkpoint, and returns the epochs and the batches that are done."""
        trainer: Any = super()
        done = trainer._init_training_state(max_steps, epoch_steps, epochs, checkpoint, trial)
        self._loader_run = None
        if isinstance(self.train_dataset, Loader):
            self._loader_run = run = _Run(self, self.train_dataset)
            if checkpoint and self.state.global_step and not self.args.ignore_data_skip:
                return run.resume(Path(checkpoint), max_steps, epoch_steps, epochs) or done
            self.train_dataset.set_epoch(done[0])
        return done

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **options: Any) -> Any:
        trainer: Any = super()
        if self._loader_run:
            train_dataloader = self._loader_run.epoch(epoch, train_dataloader)
        return trainer._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> Any:
        trainer: Any = super()
        if self._loader_run:
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            self._loader_run.save(folder)
        return trainer._save_checkpoint(model, trial)


class _Mark(NamedTuple):
    """Sequence parallelism hands over each of the loader's batches as several pieces."""

    position: Position
    pieces: int = 0  # Those taken, of the batch at that position.


class _Run:
    """How far Trainer has got in a loader, during one call of `train`."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self._loader = trainer, loader
        self._pieces: int = trainer.get_sp_size()
        self._to_skip = self._epochs_ahead = 0
        self._is_first = True
        self._latest = _Mark(loader._position, self._pieces)  # The batch that was taken last.
        self._step_began: tuple[int, _Mark] | None = None
        try:
            self._has_length = len(loader) > 0
        except NoLengthError:
            self._has_length = False

    def resume(
        self, folder: Path, max_steps: int, epoch_steps: int, epochs: int
    ) -> tuple[int, int] | None:
        """Trainer would work out its place from its steps, so it is given the loader's."""
        loader, saved = self._loader, self._trainer.state.stateful_callbacks
        if _STATES not in saved:
            raise FeedlineError(
                f"The checkpoint of step {self._trainer.state.global_step} has no loader's state, "
                "so its data would come again. Resume one that was saved with TrainerMixin, or set "
                "ignore_data_skip=True to begin the epoch anew."
            )
        files = (_state_file(folder, rank) for rank in range(1, saved.get(_RANKS, 1)))
        loader.load_state_dict([*saved[_STATES], *read_states(files)])
        self._to_skip = saved.get(_PIECES, 0) % self._pieces
        if not self._has_length:
            return None
        epoch, samples, _ = loader._position
        done = samples // loader._planned().global_size * self._pieces + self._to_skip
        accumulated = self._trainer.args.gradient_accumulation_steps
        # With another batch size, the epochs that are left might not hold the steps that are.
        to_go = max_steps - self._trainer.state.global_step + done // accumulated
        first = min(epoch, epochs - math.ceil(to_go / epoch_steps))
        self._epochs_ahead = epoch - first
        return first, done - done % accumulated

    def epoch(self, number: int, dataloader: Iterable[Any]) -> Iterator[Any]:
        if self._has_length:  # Without one, a resumed Trainer counts its epochs from 0 again.
            self._loader.set_epoch(number + self._epochs_ahead)
        skip, self._to_skip = self._to_skip, 0
        items = itertools.islice(self._counted(dataloader), skip, None)
        self._note_step(_Mark(self._loader._position, skip) if skip else self._mark())
        for item in items:
            if self._is_first:
                _check_segments(self._trainer, item)
            self._is_first = False
            yield item
            self._note_step(self._mark())

    def save(self, folder: Path) -> None:
        # A checkpoint made just in time can come within a step, whose batches are then still owed.
        step, mark = self._step_began or (None, self._mark())
        if step != self._trainer.state.global_step:
            mark = self._mark()
        state, args = self._loader._state_at(mark.position), self._trainer.args
        ranks = args.world_size if "stream" in state else 1  # Only a stream's differs by rank.
        saved = {_STATES: [state], _PIECES: mark.pieces, _RANKS: ranks}
        self._trainer.state.stateful_callbacks.update(saved)
        # Not by a collective, since each rank makes such a checkpoint when its own timer fires.
        if 0 < args.process_index < ranks:
            write_state(_state_file(folder, args.process_index), state)

    def _counted(self, dataloader: Iterable[Any]) -> Iterator[Any]:
        # DeepSpeed's adapter reports the end of an epoch only when the next asks for a batch.
        for _ in range(2):
            began = before = self._loader._position
            for item in dataloader:
                if self._loader._position is not before:
                    self._latest, before = _Mark(before), self._loader._position
                self._latest = self._latest._replace(pieces=self._latest.pieces + 1)
                yield item
            if before is not began or self._pieces == 1:
                return

    def _mark(self) -> _Mark:
        return self._latest if self._latest.pieces < self._pieces else _Mark(self._loader._position)

    def _note_step(self, mark: _Mark) -> None:
        step = self._trainer.state.global_step
        if not self._step_began or self._step_began[0] != step:
            self._step_began = step, mark


def _check_segments(trainer: Any, first_batch: Any) -> None:
    if _has_unheeded_segments(first_batch, trainer.model):
        _refuse_segments_once(trainer.model)


def _has_unheeded_segments(batch: Any, model: Any) -> bool:
    if not (isinstance(batch, Mapping) and batch.keys() >= {"segment_ids", "positions"}):
        return False
    forwards = {type(module).forward for module in model.modules()}
    return not any("segment_ids" in inspect.signature(each).parameters for each in forwards)


def _refuse_segments_once(model: Any) -> None:
    """At the model's first call, since a subclass's `compute_loss` may yet make use of them."""

    def check(module: Any, arguments: Any, named: Mapping[str, Any]) -> None:
        hook.remove()
        if "segment_ids" in named and "position_ids" not in named:
            raise UsageError(
                "The model ignores pack's segment_ids, so its documents would attend to each "
                "other. Add .map(fl.text.causal_lm()) after batch. If they are meant to, drop "
                "segment_ids with map."
            )

    hook = model.register_forward_pre_hook(check, with_kwargs=True)


def _state_file(folder: Path, rank: int) -> Path:
    return folder / f"loader_state_{rank}.json"


def _check_ranks(trainer: Any, loader: Loader) -> None:
    """Ranks that each hold a part of one model, or of one sequence, must get the same batch."""
    sharing = trainer.get_tp_size() * trainer.get_cp_size()
    replica, replicas = trainer.args.process_index // sharing, trainer.args.world_size // sharing
    ranks = loader._resolved_ranks()
    if sharing > 1 and ranks.world_size > 1 and ranks != (replica, replicas):
        raise UsageError(
            f"Trainer gives each batch to {sharing} ranks, for tensor or context parallelism, but "
            f"the loader is rank {ranks.rank} of {ranks.world_size}. Pass it rank={replica} and "
            f"world_size={replicas} in this process."
        )
