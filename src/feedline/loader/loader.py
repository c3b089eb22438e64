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
from feedline.planning.manifest import Manifest, refuse_other_lengths, scan
from feedline.planning.measuring import Team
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
    """Runs a `Dataset`. Each `for` loop over it is one epoch.

    Batches depend only on the dataset, `seed`, the epoch, the step and the rank: never on where
    they are made. `workers` is a number of local processes (by default this rank's share of the
    cores; 0 is the calling thread), and `service` a dispatcher's address to use instead, waited
    for during `service_timeout` seconds. `rank` and `world_size` default to those of torch, JAX
    or the environment. Nothing starts until the loader is first used. `to` names the framework
    whose tensors come, and `device` one of its devices, or a JAX sharding, to prefetch them to.

    `on_error` can "replace" or "mask" up to `max_errors` different bad samples. `uneven` lets the
    ranks of a finite stream take different numbers of steps. Unless `ordered`, batches come as
    they are ready, and there is no state to save. `sample_timeout` makes a sample bad if one call
    on it takes longer. With mode="parallel_epochs" an epoch is `passes` passes over the data, by
    default one for each worker. Jobs on one service with one `share` name pay once for a sample.
    `worker_init()` runs once in each worker, for settings of the process. `remix` is the default of
    `load_state_dict`, for frameworks that call that themselves.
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

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.epoch

    @property
    def passes(self) -> int:
        """How many passes `mode` makes an epoch. Asking may start the workers, to count them."""
        if self._is_parallel:
            self._planned()
        return self._passes or 1

    @property
    def sampler(self) -> SimpleNamespace:
        """For loops written for torch, which call `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=functools.partial(for_lightning.set_epoch, self))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position just restored in that epoch is kept."""
        epoch = whole_number("epoch", epoch, 0, MAX_EPOCH)
        with self._turn:
            if self._restored and self._restored.epoch == epoch:
                self._move_to(self._restored)
            else:
                self._refuse_leaving_endless(epoch)
                self._move_to(self._start_of(epoch))
            self._taken, self._has_looked = 0, False

    def __iter__(self) -> Iterator[Any]:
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
        """Steps in an epoch, the same on every rank."""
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
        """Compute any of this rank's batches again. The loader's position does not move."""
        self._ranks.check()
        plan, epoch = self._planned(), whole_number("epoch", epoch, 0, MAX_EPOCH)
        step = whole_number("step", step, 0, plan.last_step())
        with self._turn, self._running() as workers:
            delivery = plan.step_at(workers, step, epoch)
            unique = delivery._replace(after=Position(epoch, -1 - step))  # Ranks compare by this.
            return self._handed_over(self._sender(plan)(unique))

    def records_at(self, step: int, epoch: int = 0) -> list[list[dict[str, Any]]]:
        """For each row of one of this rank's batches: the part, file and record of all in it."""
        self._ranks.check()
        plan, epoch = self._planned(), whole_number("epoch", epoch, 0, MAX_EPOCH)
        step = whole_number("step", step, 0, plan.last_step())
        with self._turn, self._running() as workers:
            rows = plan.origins_at(workers, step, epoch)
        return [parts.described(plan.pipeline, origins) for origins in rows]

    def state_dict(self) -> dict[str, Any]:
        """What the trainer has taken so far, as small JSON. Only a stream's differs by rank."""
        own = self._state_at(self._position)
        return checkpoints.to_save(own, self._resolved_ranks(), self._uneven)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        remix: bool | None = None,
    ) -> None:
        """Go on from a saved state, or a list of all ranks' states, on any number of ranks.

        With `remix`, the weights, the named parts and the length of packed rows may be others than
        the state's. A part that stays keeps its place.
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
        """Where the time has gone since the first batch, as JSON, with a verdict.

        It also says how far each named part of a mix has come.
        """
        progress = parts.progress(self._plan, self._position) if self._plan else {}
        return {**self._statistics.report(), "parts": {}, "too_long": 0, **progress}

    def close(self) -> None:
        """End the workers. Batches already handed over stay valid, and so does `state_dict`."""
        self._closed, self._feed = True, None
        self._runner.close()

    def __enter__(self) -> Self:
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
                manifest = scan(self._runner.pipeline, workers, scan_limit())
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
        pipeline, has_begun = self._pipeline, self._taken > 1 or self._restored
        is_going = has_begun and self._position.samples and epoch > self.epoch
        if is_going and pipeline.endless and (pipeline.streaming or pipeline.goes_on):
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
            raise UsageError(
                "The loader was moved under this iterator, by another iterator, set_epoch or "
                "load_state_dict. A loader has one position: start a new loop, or make a second "
                "loader. Lightning does this to a loader that has no length, whose state it would "
                "save a step late: end that pipeline with take(steps)."
            )
        epoch = loader._position.epoch
        try:
            return loader._next()
        finally:
            self._left_at, self._ended = loader._position, loader._position.epoch != epoch
