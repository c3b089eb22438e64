"""A DataLoader's dataset on a worker: what it can be asked, and how it answers."""

import contextlib
import functools
import io
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.core import timing
from feedline.core.buffers import Allocate
from feedline.core.nested import Columns
from feedline.dataloader import objects, to_tensor
from feedline.dataloader.fetchers import Lane, Lookup, Recipe, Seeds, as_worker, seed_as_torch
from feedline.dataloader.inherited import Inherited
from feedline.dataloader.tensors import Memory
from feedline.pipeline.request import Block
from feedline.pipeline.source import Source
from feedline.workers.job import Pickler

_SHARED_BYTES = 16 << 20  # A larger array is lent to a lane, and not copied.


class Batches(NamedTuple):
    """Asks for batches of a map-style dataset."""

    seed: int
    draws: list[tuple[bytes, int]]  # For each: its pickled indices, and its random key.


class Stretch(NamedTuple):
    """Asks for the next batches of a lane. Each comes with the lane's checksum after it."""

    run: int  # Loops of one run use the same copy of the dataset, as persistent workers do.
    live_runs: frozenset[int]
    history: int  # How many of the run's loops came before this one.
    seed: int
    others: Seeds | None
    lane: int
    start: int
    size: int


@dataclass(eq=False)
class TorchSource(Source):
    """The trainer renews its fields at each loop, and workers start again if they have changed."""

    recipe: Recipe
    inherited: Inherited
    is_trusted: bool
    maps_files: bool

    def parse(self, records: Any) -> Columns:
        raise NotImplementedError  # It has no records: `answer` makes whole batches.

    def answer(self, arguments: bytes, worker: int, allocate: Allocate) -> Block:
        began, memory = time.perf_counter(), Memory(allocate)
        packer = objects.Packer(memory, self._here.sent, self.is_trusted)
        with memory.stacking(), to_tensor.in_one_pass():
            if isinstance(asked := pickle.loads(arguments), Batches):
                block = self._here.batches(asked, worker, packer)
            else:
                block = self._here.stretch(asked, packer, memory)
        timing.record("function", "the dataset and collate_fn", began)
        return block

    @functools.cached_property
    def _here(self) -> "_OnWorker":
        self.inherited.adopt()
        return _OnWorker(self.recipe)


class _OnWorker:
    """What a process keeps from one request to the next. All of it can be made again."""

    def __init__(self, recipe: Recipe) -> None:
        self.sent, self._recipe = objects.sent_classes(), recipe
        self._lookup: Lookup | None = None
        self._lanes: dict[tuple[int, int], tuple[Lane, int]] = {}  # With its history.

    def batches(self, asked: Batches, worker: int, packer: objects.Packer) -> Block:
        info = self._recipe.info(worker, asked.seed)

        def batch(indices: bytes, key: int) -> Any:
            if self._lookup is None:
                seed_as_torch(asked.seed, info.id if info else 0)
                self._recipe.initialise(info)
                self._lookup = Lookup(self._recipe)
            return self._lookup.batch(pickle.loads(indices), key)

        with as_worker(info):
            number = info.id if info else worker
            made = [_packed(functools.partial(batch, *d), packer, number) for d in asked.draws]
        return Block(made, len(made), [])

    def stretch(self, asked: Stretch, packer: objects.Packer, memory: Memory) -> Block:
        """It has fewer batches than were asked for if the lane ends."""
        lane = self._lane(asked)
        while lane.made < asked.start and _passed_over(lane):
            memory.end_batch()
        before, made = lane.checksum, list[Any]()
        with contextlib.suppress(StopIteration):
            while len(made) < asked.size:
                made.append((_packed(lane.batch, packer, asked.lane, StopIteration), lane.checksum))
        return Block(made, len(made), [], before)

    def _lane(self, asked: Stretch) -> Lane:
        self._lanes = {
            name: kept for name, kept in self._lanes.items() if name[0] in asked.live_runs
        }
        lane, history = self._lanes.get(name := (asked.run, asked.lane), (None, 0))
        if (
            lane
            and (history, lane.seed) == (asked.history, asked.seed)
            and lane.made <= asked.start
        ):
            return lane
        if lane is None or history + 1 != asked.history:
            lane = Lane(self._copy(), asked.lane, is_copy=True)
            # A dataset that is not told its epoch may count its own.
            for _ in range(0 if hasattr(self._recipe.dataset, "set_epoch") else asked.history):
                lane.start(asked.seed, asked.others)
                _passed_over(lane)
        lane.start(asked.seed, asked.others)
        self._lanes[name] = lane, asked.history
        return lane

    @functools.cached_property
    def _copy(self) -> Callable[[], Recipe]:
        """By a pickle, since `deepcopy` would leave functions referring to the original."""
        large: list[memoryview] = []

        def is_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes <= _SHARED_BYTES):
                large.append(buffer.raw().toreadonly())
            return is_small

        pickler = Pickler(file := io.BytesIO(), 5, is_inside)
        pickler.maps_files = True
        pickler.dump(self._recipe)
        return functools.partial(pickle.loads, file.getvalue(), buffers=large)


def _packed(make: Callable[[], Any], packer: objects.Packer, worker: int, *ends: type) -> Any:
    try:
        batch = make()
    except Exception as error:
        if isinstance(error, (MemoryError, *ends)):  # A fresh process may have room.
            raise
        return packer.error(error, f"in DataLoader worker process {worker}")
    return packer.batch(batch)


def _passed_over(lane: Lane) -> bool:
    """Make a batch that the trainer has had, or that was an error then. False at the end."""
    with contextlib.suppress(Exception):
        try:
            lane.batch()
        except StopIteration:
            return False
    return True
