"""`Loader`: a position in a pipeline, and the rules by which it moves."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal, Self

from feedline.core.errors import FeedlineError, UsageError, WorkersError, one_of, whole_number
from feedline.loader import feed, frameworks, state
from feedline.loader.ranks import Ranks, detect_ranks, given_ranks, refuse_torch_workers
from feedline.loader.runner import Runner
from feedline.loader.state import MAX_EPOCH, Position
from feedline.pipeline.dataset import Dataset, refuse_endless_length
from feedline.pipeline.manifest import survey
from feedline.pipeline.planner import Plan
from feedline.pipeline.request import Run

log = logging.getLogger("feedline")


class Loader:
    """Runs a `Dataset`. Each `for` loop over it is one epoch.

    Batches depend only on the dataset, `seed`, the epoch, the step and the rank: never on where
    they are made. `workers` is a number of local processes (by default this rank's share of the
    cores; 0 is the calling thread), and `service` a dispatcher's address to use instead, waited
    for during `service_timeout` seconds. `rank` and `world_size` default to those of torch, JAX
    or the environment. Nothing starts until the loader is first used.
    """

    def __init__(
        self,
        data: Dataset,
        *,
        seed: int = 0,
        workers: int | None = None,
        service: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise"] = "raise",
        to: Literal["numpy", "torch"] = "numpy",
        service_timeout: float | None = None,
    ) -> None:
        if not isinstance(data, Dataset):
            raise UsageError(
                f"Loader needs a Dataset, not {type(data).__name__}. Wrap a torch dataset or a "
                "list in fl.source(...), and unpack what split returns."
            )
        one_of("on_error", on_error, ("raise",))
        self._pipeline = data._pipeline
        self._seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        self._given_ranks = given_ranks(rank, world_size)
        self._runner = Runner(self._pipeline, workers, service, service_timeout)
        self._convert = frameworks.converter(to)
        self._ranks: Ranks | None = self._given_ranks
        self._plan: Plan | None = None
        self._position = Position(0, 0)
        self._restored = False  # The position was loaded, and nothing has been taken since.
        self._feed: Iterator[Any] | None = None  # If not None, it stands at the position.
        self._warned_of_restart = self._closed = False
        self._turn = threading.RLock()  # Threads take turns, since they share one run of workers.

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.epoch

    @property
    def sampler(self) -> SimpleNamespace:
        """For loops written for torch, which call `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position just restored in that epoch is kept."""
        epoch = whole_number("epoch", epoch, 0, MAX_EPOCH)
        if self._restored and epoch == self.epoch:
            return
        if self._restored and (self._position.samples or epoch < self.epoch):
            warnings.warn(
                f"set_epoch({epoch}) discards the restored position, {self._position.samples} "
                f"samples into epoch {self.epoch}. To resume, count epochs from loader.epoch.",
                stacklevel=2,
            )
        with self._turn:
            self._move_to(Position(epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        self._refuse_if_closed()
        self._check_ranks()
        if self._position.samples and not (self._restored or self._pipeline.endless):
            if not self._warned_of_restart:
                self._warned_of_restart = True
                warnings.warn(
                    f"The last pass stopped early, so epoch {self.epoch} starts again, with the "
                    "same batches. Call set_epoch to move on, or keep the iterator to continue.",
                    stacklevel=2,
                )
            with self._turn:
                self._move_to(Position(self.epoch, 0))
        return _Pass(self)

    def __len__(self) -> int:
        """Steps in an epoch, the same on every rank."""
        refuse_endless_length(self._pipeline)
        steps = self._planned().steps
        assert steps is not None
        return steps

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would call `len`, and start the workers.

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Compute any of this rank's batches again. The loader's position does not move."""
        plan = self._planned()
        last = 2**63 // plan.global_size if plan.steps is None else plan.steps - 1
        step = whole_number("step", step, 0, last)
        epoch = whole_number("epoch", epoch, 0, MAX_EPOCH)
        with self._turn, self._running() as run:
            self._feed = None
            (answer,) = run([next(plan.requests(epoch, step))])
        return self._convert(answer.value if self._pipeline.batch else answer.value[0])

    def state_dict(self) -> dict[str, Any]:
        """What the trainer has taken so far, as small JSON that is the same on every rank."""
        return state.save(self._position, self._fingerprint())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, on any number of ranks. Nothing before it is read."""
        position = state.restore(state_dict, self._fingerprint())
        plan = self._planned()
        if not plan.has_position(position.samples):
            raise FeedlineError(
                f"This state is {position.samples} samples into an epoch that is shorter. Pass "
                "what state_dict() returned, unchanged."
            )
        plan.through(position.samples)  # Refuses if the rest cannot be dealt evenly.
        with self._turn:
            self._move_to(position)
            self._restored = True

    def close(self) -> None:
        """End the workers. Batches already handed over stay valid, and so does `state_dict`."""
        self._closed, self._feed = True, None
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self) -> Any:
        self._refuse_if_closed()
        epoch, samples = self._position
        plan = self._planned().through(samples)
        step = samples // plan.global_size
        if plan.steps is not None and step >= plan.steps:
            self._move_to(Position(epoch + 1, 0))
            raise StopIteration
        # The feed is put back last, so that no interruption can leave it ahead of the position.
        current, self._feed = self._feed, None
        current, batch = self._fetch(current)
        batch = self._convert(batch)
        is_last = step + 1 == plan.steps
        self._move_to(
            Position(epoch + 1, 0) if is_last else Position(epoch, samples + plan.global_size)
        )
        self._feed = current
        return batch

    def _fetch(self, current: Iterator[Any] | None) -> tuple[Iterator[Any], Any]:
        with self._running() as run:
            try:
                if current is not None:
                    return current, next(current)
            except FeedlineError as error:
                # A block of lone samples fails as a whole. A new feed starts with a block of one,
                # so the error comes at the bad sample's place, however the blocks had fallen.
                if self._pipeline.batch or isinstance(error, WorkersError):
                    raise
            open_feed = feed.batches if self._pipeline.batch else feed.samples
            current = open_feed(run, self._planned(), self._position)
            return current, next(current)

    def _move_to(self, position: Position) -> None:
        if position != self._position:
            self._feed, self._position = None, position
        self._restored = False

    def _planned(self) -> Plan:
        with self._turn:
            if self._plan is None:
                with self._running() as run:
                    manifest = survey(run)
                    self._plan = Plan(self._pipeline, manifest, self._seed, *self._resolved_ranks())
                _report_dropped(self._plan)
            return self._plan

    def _fingerprint(self) -> dict[str, Any]:
        plan = self._planned()
        return state.fingerprint(self._pipeline, plan.manifest, self._seed, plan.global_size)

    @contextlib.contextmanager
    def _running(self) -> Iterator[Run]:
        self._refuse_if_closed()
        try:
            yield functools.partial(self._runner.run, ranks=self._resolved_ranks())
        except BaseException:
            # An error or Ctrl-C can strike anywhere. Workers hold nothing, so the sure way back
            # to a known state is to end them; using the loader again starts new ones.
            self._runner.stop()
            raise

    def _resolved_ranks(self) -> Ranks:
        if self._ranks is None:
            self._ranks, origin = detect_ranks()
            log.info("This loader is rank %d of %d, from %s.", *self._ranks, origin)
        return self._ranks

    def _check_ranks(self) -> None:
        if self._given_ranks is not None:
            return
        refuse_torch_workers()
        if self._ranks is not None:
            now, origin = detect_ranks()
            if now != self._ranks and now.world_size > 1:
                raise UsageError(
                    f"This loader was first used as rank {self._ranks.rank} of "
                    f"{self._ranks.world_size}, but {origin} now says {now.rank} of "
                    f"{now.world_size}. Initialise the ranks before using the loader, or pass "
                    "rank= and world_size=."
                )

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise UsageError("This loader is closed. Use it inside its `with` block.")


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
        with self._loader._turn:
            return self._advance(self._loader)

    def _advance(self, loader: Loader) -> Any:
        if self._ended:
            raise StopIteration
        if self._left_at not in (None, loader._position):
            raise UsageError(
                "The loader was moved under this iterator, by another iterator, set_epoch or "
                "load_state_dict. A loader has one position: start a new loop, or make a second "
                "loader."
            )
        epoch = loader.epoch
        try:
            return loader._next()
        finally:
            self._left_at, self._ended = loader._position, loader.epoch != epoch
