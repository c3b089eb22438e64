"""`Loader`: a position in a pipeline, and the rules by which it moves."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NoReturn, Self

from feedline.code import generators
from feedline.core.callers import lightning_trainer
from feedline.core.errors import FeedlineError, UsageError, one_of, whole_number
from feedline.core.settings import scan_limit
from feedline.dataset.dataset import Dataset, known_length, refuse_unknown_length
from feedline.dataset.lanes import in_lanes
from feedline.loader import parts, revisions, state
from feedline.loader.field_types import FieldTypes
from feedline.loader.frameworks import checkpoints, for_lightning, frameworks
from feedline.loader.frameworks.for_accelerate import Accelerate
from feedline.loader.migration import is_of_measured_pack, measured_otherwise
from feedline.loader.ranks import RankFinder, Ranks, refuse_torch_workers
from feedline.loader.runner import Runner
from feedline.loader.seeds import refuse_other_orders
from feedline.loader.state import MAX_EPOCH, MAX_PASSES
from feedline.loader.statistics import Statistics
from feedline.pipeline.request import Revision
from feedline.planning.exchange import Team
from feedline.planning.manifest import Manifest, refuse_other_lengths, scan
from feedline.planning.plan import NO_STEP, Delivery, Plan, Position
from feedline.planning.planning import make_plan
from feedline.planning.survey import Survey
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import OnError, Policy
from feedline.storage import hub_names

log = logging.getLogger("feedline")


class _CopyError(UsageError, TypeError):
    """A TypeError, which is what code that tries whether a value can be pickled expects."""


class Loader:
    """Runs a `Dataset` and hands over its batches. Each `for` loop over it is one epoch.

    A batch depends only on the dataset, the seed, the epoch, the step and the rank, and never on
    where it is made. Nothing is read until the loader is first used. Use it in a `with` block, or
    call `close`, to end its workers.

    Args:
        data: The dataset to run.
        seed: Decides the order and all augmentation. Give every rank the same seed.
        workers: The number of local worker processes. The default is this rank's share of the
            cores. With 0, batches are made in the calling thread, which helps with debugging.
        service: The `"host:port"` of a service's dispatcher, to use in place of local workers.
        rank: This process's data-parallel rank. By default it is taken from torch, JAX or the
            launcher's environment variables.
        world_size: The number of data-parallel ranks, which is detected in the same way. Pass
            `rank=0, world_size=1` to read all the data on one rank.
        on_error: What to do with a bad sample, which is one that cannot be decoded or on which your
            function raises. `"raise"` stops the run. `"replace"` gives its place to another sample.
            `"mask"` does so too, and adds to every batch a boolean `__valid__` that is false there.
        max_errors: The number of different bad samples that one rank may replace before the run
            stops. `None` is no limit.
        ordered: If false, batches come as soon as they are ready, and there is no state to save.
        uneven: If true, the ranks of a finite stream may take different numbers of steps.
        to: Whose arrays to give, `"numpy"`, `"torch"`, `"jax"` or `"tensorflow"`.
        device: A device of that framework, or a JAX sharding, to which batches are prefetched.
        service_timeout: The most seconds to wait for a service. The default is 10 for a dispatcher
            that has never answered, and 120 for a service that has no workers.
        sample_timeout: The most seconds that one call on one sample may take on a worker. A sample
            that takes longer is a bad sample. By default there is no limit.
        mode: With `"distributed_epoch"`, an epoch has each sample once. With `"parallel_epochs"`,
            it is several passes over the data, as in tf.data service.
        passes: The number of passes in an epoch of `"parallel_epochs"`. The default is one for each
            worker. On several ranks it must be given.
        share: A name under which jobs on one service share their work. Jobs with the same name,
            seed and stages before `batch` pay once for each sample.
        worker_init: A function with no arguments, which runs once in each worker before its first
            sample.
        remix: The default for `load_state_dict`, for frameworks that call that method themselves.
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`.

    def __init__(
        self,
        data: Dataset,
        *,
        seed: int = 0,
        workers: int | None = None,
        service: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = 100,
        ordered: bool = True,
        uneven: bool = False,
        to: frameworks.Framework = "numpy",
        device: Any = None,
        service_timeout: float | None = None,
        sample_timeout: float | None = None,
        mode: Literal["distributed_epoch", "parallel_epochs"] = "distributed_epoch",
        passes: int | None = None,
        share: str | None = None,
        worker_init: Callable[[], object] | None = None,
        remix: bool = False,
    ) -> None:
        if not isinstance(data, Dataset):
            raise UsageError(
                f"Loader needs a Dataset, not {type(data).__name__}. Wrap a torch dataset or a "
                "list in fl.source(...), and unpack what split returns."
            )
        one_of("on_error", on_error, ("raise", "replace", "mask"))
        one_of("ordered", ordered, (True, False))
        one_of("uneven", uneven, (True, False))
        one_of("remix", remix, (True, False))
        max_errors = None if max_errors is None else whole_number("max_errors", max_errors, 0)
        self._policy, self._uneven = Policy(on_error, max_errors, ordered, bool(share)), uneven
        self._pipeline = data._pipeline.for_one_run(worker_init)
        self._seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        self._ranks, self._accelerate = RankFinder(rank, world_size), Accelerate()
        timeouts = (service_timeout, sample_timeout)
        self._in_lanes, self._remix = in_lanes(self._pipeline), remix
        self._runner = Runner(self._in_lanes, workers, service, *timeouts, share, self._seed)
        self._statistics = Statistics(self._runner.tally)
        one_of("mode", mode, ("distributed_epoch", "parallel_epochs"))
        self._is_parallel = mode == "parallel_epochs"
        if passes is not None and not self._is_parallel:
            raise UsageError(f"passes={passes} needs mode='parallel_epochs'. Or use repeat(times).")
        self._passes = self._given_passes = (
            None if passes is None else whole_number("passes", passes, 1, MAX_PASSES)
        )
        self._target, self._prefetches = frameworks.target(to, device), device is not None
        self._plan: Plan | None = None
        self._types = FieldTypes()
        self._position = self._epoch_start = Position(0, 0)
        self._restored: Position | None = None  # What was loaded, until a loop goes on from it.
        self._loop_start, self._taken = self._position, 0  # Of the latest loop.
        self._feed: Iterator[Delivery] | None = None  # If not None, it stands at the position.
        self._has_looked = self._closed = self._is_measure_stale = False
        self._turn = threading.RLock()  # Threads take turns, since they share one run of workers.
        self._runner.begin_imports()

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next batch belongs to, counted from 0."""
        return self._position.epoch

    @property
    def passes(self) -> int:
        """The number of passes over the data in one epoch, which `mode` decides.

        With `"parallel_epochs"`, asking may start the workers in order to count them.
        """
        if self._is_parallel:
            self._planned()
        return self._passes or 1

    @property
    def sampler(self) -> SimpleNamespace:
        """An object that has `set_epoch`, for training loops that were written for torch."""
        return SimpleNamespace(set_epoch=functools.partial(for_lightning.set_epoch, self))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Ordinary loops need not call this, since the epoch advances by itself. If a state has just
        been loaded in that epoch, its position is kept.

        Args:
            epoch: The number of the epoch, counted from 0.
        """
        epoch = whole_number("epoch", epoch, 0, MAX_EPOCH)
        with self._turn:
            if self._restored and self._restored.epoch == epoch:
                self._move_to(self._restored)
            else:
                self._refuse_leaving_endless(epoch)
                self._move_to(self._start_of(epoch))
            self._taken, self._has_looked = 0, False

    def __iter__(self) -> Iterator[Any]:
        """Return an iterator over one epoch's batches, or its samples if the data is not batched.

        A new loop after one that stopped early begins the next epoch. After `load_state_dict`, and
        on endless data, it goes on from where the loader stands. A single look such as
        `next(iter(loader))` loses nothing, because the next loop begins with that batch again.
        """
        self._refuse_if_closed()
        refuse_torch_workers()
        self._ranks.check()
        with self._turn:
            if self._taken and self._position.samples and not self._pipeline.endless:
                self._leave_early_stop()
            self._loop_start, self._taken = self._position, 0
            self._notice_changes()
        return self._accelerate.loop(self, _Pass(self))

    def __len__(self) -> int:
        """Count the steps in an epoch, which are the same on every rank."""
        refuse_unknown_length(self._pipeline)
        self._accelerate.note_length()
        return known_length(self._planned().steps)

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would call `len`, and start the workers.

    def __getitem__(self, index: object) -> NoReturn:
        """Torch's DataLoader calls this, having taken the loader for a dataset."""
        raise UsageError(
            "A loader cannot be indexed, or be the dataset of torch's DataLoader. Loop over it "
            "directly, or call batch_at. Hugging Face's Trainer takes one only with "
            "fl.TrainerMixin as its first base class."
        )

    def __reduce__(self) -> NoReturn:
        raise _CopyError(
            "A loader cannot be pickled or copied, since each copy would give the same batches. "
            "Pass the Dataset to the other process and make the loader there, or save state_dict()."
        )

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Compute and return any of this rank's batches, without moving the loader's position.

        Indexed data gives it at once, and a stream is read up to that step.

        Args:
            step: The step within the epoch, counted from 0.
            epoch: The epoch, counted from 0.
        """
        plan, step, epoch = self._checked_step(step, epoch)
        with self._turn, self._running() as workers:
            delivery = plan.step_at(workers, step, epoch)
            unique = delivery._replace(after=Position(epoch, -1 - step))  # Ranks compare by this.
            return self._handed_over(self._sender(plan)(unique))

    def records_at(self, step: int, epoch: int = 0) -> list[list[dict[str, Any]]]:
        """Name the records that one of this rank's batches was made of.

        The result has a list for each row, with an entry for each record in that row, such as
        `{"part": "web", "file": "docs-3.jsonl", "record": 1207}`.

        Args:
            step: The step within the epoch, counted from 0.
            epoch: The epoch, counted from 0.
        """
        plan, step, epoch = self._checked_step(step, epoch)
        with self._turn, self._running() as workers:
            rows = plan.origins_at(workers, step, epoch)
        return [parts.described(plan.pipeline, origins) for origins in rows]

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, as a small dict that can be saved as JSON.

        It counts only the batches that you have taken. For indexed data it is the same on every
        rank. For a stream, save the states of all ranks.
        """
        own = self._state_at(self._position)
        return checkpoints.to_save(own, self._planned(), self._resolved_ranks(), self._uneven)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        remix: bool | None = None,
    ) -> None:
        """Go on from a saved position, on any number of ranks.

        A state is refused if the seed, the files or the stages that decide the order have changed.

        Args:
            state_dict: What `state_dict` returned, or for a stream a list of all ranks' states.
            remix: If true, an endless mix may go on with other weights, other named parts or
                another length of packed rows. A part that stays keeps its place. The default is the
                loader's own `remix`.
        """
        self._refuse_if_unordered()
        one_of("remix", remix := self._remix if remix is None else remix, (True, False))
        state_dict = checkpoints.to_load(state_dict, self._uneven)
        with self._turn, self._as_saved(state.listed(state_dict)):
            passes = state.saved_passes(state_dict) if self._is_parallel else None
            passes = self._given_passes or passes or self._passes
            is_planned = self._plan is not None and passes == self._passes
            plan, passes = (self._planned(), passes) if is_planned else self._make_plan(passes)
            if measured_otherwise(state.listed(state_dict)[0], plan):
                plan, _ = self._make_plan(passes, not plan.survey.whole_samples)
            self._plan, position = state.restore(plan, state_dict, remix)
            self._passes = passes
            self._epoch_start = Position(0, 0) if position.samples else position
            self._feed, self._position, self._restored = None, position, position
            self._taken, self._has_looked = 0, False

    def stats(self) -> dict[str, Any]:
        """Say where the time has gone since the first batch, as a dict that can be saved as JSON.

        `verdict` is one sentence on what limits the rate. `waited_share` is the share of its time
        that the trainer has waited, `stage_seconds` is the workers' time in each stage, and
        `enough_workers` estimates how many would end the waiting. `parts` says how far each named
        part of a mix has come.
        """
        progress = parts.progress(self._plan, self._position) if self._plan else {}
        return {**self._statistics.report(), "parts": {}, "too_long": 0, **progress}

    def close(self) -> None:
        """End the workers. Batches that you hold stay valid, and `state_dict` still works."""
        self._closed, self._feed = True, None
        self._runner.close()

    def __enter__(self) -> Self:
        """Return the loader, which is closed at the end of the `with` block."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _state_at(self, position: Position) -> dict[str, Any]:
        self._refuse_if_unordered()
        saved = state.save(self._planned(), position, self._passes)
        return saved | revisions.to_state(self._runner.commits)

    @contextlib.contextmanager
    def _as_saved(self, states: Sequence[Any]) -> Iterator[None]:
        """A run keeps its commits, and a `pack` that was measured. A refusal changes neither."""
        runner, before, plan = self._runner, self._runner.pipeline, self._plan
        commits = runner.commits | revisions.from_states(states)
        form = self._pipeline if is_of_measured_pack(states[0]) else self._in_lanes
        if form.source is before.source and commits == runner.commits:
            yield
            return
        self._plan, self._feed = None, None
        runner.change_to(form)
        runner.read_at(commits)
        try:
            yield
        except BaseException:
            self._plan = plan
            runner.change_to(before)
            raise

    def _next(self) -> Any:
        asked_at = time.perf_counter()
        self._refuse_if_closed()
        plan = self._plan or self._planned()
        if self._feed is None and self._position.samples and not self._policy.ordered:
            raise UsageError(
                "With ordered=False, a loader that was interrupted cannot tell which samples are "
                "still to come. Call set_epoch, and start a new loop."
            )
        if self._taken == 1:  # A loop that began as a look may have outlived the ranks' start.
            self._ranks.check()
        if self._restored:
            _refuse_going_back(self._restored, self.epoch)
        # The feed is put back last, so that no interruption can leave it ahead of the position.
        feed, self._feed = self._feed, None
        try:  # As in `_running`, which would double the cost of this call.
            if feed is None:
                workers = self._runner.workers(self._resolved_ranks())
                workers.clear()
                feed = self._new_feed(plan, workers)
            delivery = next(feed)
        except BaseException:
            self._runner.stop()
            raise
        batch = self._handed_over(delivery)
        self._move_to(delivery.after)
        self._feed, self._taken = feed, self._taken + 1
        if self._taken == 2:
            self._restored, self._has_looked = None, False
        if not delivery.after.samples:
            self._runner.settle()
        if batch is NO_STEP:
            raise StopIteration
        self._statistics.took(asked_at)
        return batch

    def _new_feed(self, plan: Plan, workers: Workers) -> Iterator[Delivery]:
        # The feed must not refer to the loader, or one that is dropped would keep its workers.
        feed = plan.feed(workers, self._position)
        feed = map(
            self._sender(plan), map(self._types.checked, feed) if self._pipeline.batch else feed
        )
        return frameworks.one_ahead(feed, self._runner.stop) if self._prefetches else feed

    def _sender(self, plan: Plan) -> Callable[[Delivery], Delivery]:
        self._target.begin(plan)
        return functools.partial(frameworks.sent, self._target)

    def _handed_over(self, sent: Delivery) -> Any:
        self._policy.report(sent.faults)
        return sent.value()

    def _notice_changes(self) -> None:
        """Between loops, the trainer may have changed its dataset or what its functions use."""
        generators.search_again()
        if self._plan:
            refuse_other_lengths(self._runner.pipeline, self._plan.survey.manifest)
        changes = self._runner.notice_changes()
        if changes.samples:
            self._feed = None
        if self._plan and (changes.measures or self._is_measure_stale):
            self._measure_again(self._plan)

    def _measure_again(self, old: Plan) -> None:
        self._is_measure_stale = True  # Until it has succeeded, so that a new loop tries again.
        new, _ = self._make_plan(self._passes, old.survey.whole_samples)
        if self._position.samples or self._position.place:
            if new.describe_order() != old.describe_order():
                raise FeedlineError(
                    "The dataset or a function has changed what filter keeps, or the lengths for "
                    f"pack or bucket, while the loader stands within epoch {self.epoch}. Its order "
                    "rests on those: undo the change, or make a new loader."
                )
            new = old
        self._plan, self._is_measure_stale = new, False

    def _leave_early_stop(self) -> None:
        """One batch was only a look, unless the loop before it was one too."""
        if self._taken == 1 and not self._has_looked:
            self._has_looked = True
            self._move_to(self._loop_start)
        else:
            self._move_to(self._start_of(self.epoch + 1))

    def _start_of(self, epoch: int) -> Position:
        # A stream's epoch may begin at cursors, which only a replay could find again.
        return self._epoch_start if self._epoch_start.epoch == epoch else Position(epoch, 0)

    def _move_to(self, position: Position) -> None:
        if not position.samples:
            self._epoch_start = position
        if position != self._position:
            self._feed, self._position = None, position

    def _checked_step(self, step: int, epoch: int) -> tuple[Plan, int, int]:
        self._ranks.check()
        plan, epoch = self._planned(), whole_number("epoch", epoch, 0, MAX_EPOCH)
        return plan, whole_number("step", step, 0, plan.last_step()), epoch

    def _planned(self) -> Plan:
        with self._turn:
            if self._plan is None:
                self._plan, self._passes = self._make_plan(self._passes)
            return self._plan

    def _make_plan(
        self, passes: int | None, whole_samples: bool = False
    ) -> tuple[Plan, int | None]:
        ranks = self._resolved_ranks()
        if self._is_parallel and passes is None and ranks.world_size > 1:
            raise UsageError(
                "On several ranks, mode='parallel_epochs' needs passes=, since each rank could "
                "find another number of workers."
            )
        if self._plan is None:  # The code may have been mended since a first try failed.
            self._runner.notice_changes()
        manifest = self._scanned()
        pipeline = self._runner.pipeline
        with self._running() as workers:
            if self._is_parallel:
                passes = passes or workers.count()
                pipeline = Dataset(pipeline).repeat(passes)._pipeline
            team = Team(*ranks, self._runner.measures_digest())
            settings = (self._seed, self._policy, whole_samples)
            survey = Survey(pipeline, manifest, workers, *settings, team)
            plan = make_plan(survey, *ranks, self._uneven)
            if self._plan is None:
                refuse_other_orders(plan, workers)
        self._runner.settle()
        _report_dropped(plan)
        return plan, passes

    def _scanned(self) -> Manifest:
        """With each of the hub's branches at one commit. Those of a list file show only later."""
        paths = revisions.names_in(self._pipeline)
        while True:
            if loose := [b for b in hub_names.branches(paths) if b not in self._runner.commits]:
                with self._running() as workers:
                    found = dict(zip(loose, workers.run(map(Revision, loose)), strict=True))
                self._runner.read_at(self._runner.commits | revisions.agreed(found))
            with self._running() as workers:
                team = Team(*self._resolved_ranks())
                manifest = scan(self._runner.pipeline, workers, scan_limit(), team)
            paths = [part.path for part in manifest.parts]
            if self._runner.commits.keys() >= set(hub_names.branches(paths)):
                return manifest

    @contextlib.contextmanager
    def _running(self) -> Iterator[Workers]:
        self._refuse_if_closed()
        try:
            yield self._runner.workers(self._resolved_ranks())
        except BaseException:
            # An error or Ctrl-C can strike anywhere. Workers hold nothing, so the sure way back
            # to a known state is to end them; using the loader again starts new ones.
            self._feed = None
            self._runner.stop()
            raise

    def _resolved_ranks(self) -> Ranks:
        return self._ranks.ranks()

    def _refuse_leaving_endless(self, epoch: int) -> None:
        has_begun = self._taken > 1 or self._restored
        is_going = has_begun and self._position.samples and epoch > self.epoch
        if is_going and self._pipeline.loses_by_restart:
            raise UsageError(
                f"set_epoch({epoch}) would start an endless stream or mix anew, so samples would "
                "come again while the rest is never reached. Leave the call out, since a new loop "
                "goes on by itself; or make epochs with take(steps) after batch."
            )

    def _refuse_if_unordered(self) -> None:
        if not self._policy.ordered:
            raise UsageError(
                "A loader with ordered=False has no state, since its order cannot be repeated. "
                "Leave that option out to save and resume."
            )

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise UsageError("This loader is closed. Use it inside its `with` block.")


def _refuse_going_back(restored: Position, epoch: int) -> None:
    """Not in `set_epoch` itself: Lightning may set an epoch that is over, and then the next."""
    if epoch < restored.epoch:
        raise UsageError(
            f"set_epoch({epoch}) would give batches again, since the loaded state is in epoch "
            f"{restored.epoch}. To resume, count epochs from loader.epoch. To start over, leave "
            "out load_state_dict."
        )


def _report_dropped(plan: Plan) -> None:
    if plan.dropped and plan.steps == 0:
        log.warning(
            "An epoch has no steps: remainder='drop' leaves out all %d samples. Use a smaller "
            "batch, or remainder='pad'.",
            plan.dropped,
        )
    elif plan.dropped:
        log.info("remainder='drop' leaves out %d samples a pass.", plan.dropped)


class _Pass:
    """One epoch. Not a generator, which after an error would end as if the epoch were over."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._left_at: Position | None = None
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        refuse_torch_workers()  # The iterator may have been made before the fork.
        with self._loader._turn:
            return self._advance(self._loader)

    def _advance(self, loader: Loader) -> Any:
        if self._ended:
            raise StopIteration
        if self._left_at not in (None, loader._position):
            in_lightning = (
                " Lightning does this to a loader that has no length, whose state it would save a "
                "step late: end that pipeline with take(steps)."
            )
            raise UsageError(
                "The loader was moved under this iterator, by another iterator, set_epoch or "
                "load_state_dict. A loader has one position: start a new loop, or make a second "
                f"loader.{in_lightning if lightning_trainer() else ''}"
            )
        epoch = loader._position.epoch
        try:
            return loader._next()
        finally:
            self._left_at, self._ended = loader._position, loader._position.epoch != epoch
