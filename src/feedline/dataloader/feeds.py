"""The batches of one loop, in torch's order: from a sampler, or from an iterable's lanes."""

import abc
import functools
import itertools
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import xxhash

from feedline.code import seeding
from feedline.core.checksum import checksum, contents_of
from feedline.core.errors import FeedlineError
from feedline.dataloader import objects
from feedline.dataloader.crew import Crew
from feedline.dataloader.fetchers import Lane, Lookup, Recipe, drawn_seeds
from feedline.dataloader.source import Batches, Stretch
from feedline.dataloader.state import Causes, Place
from feedline.pipeline.request import Answer, Call
from feedline.planning.indexed.prefetcher import ChunkSize
from feedline.planning.workers import Task

Arrival = Callable[[], Any]  # Gives the batch, or raises the dataset's error.

_KEPT_CHECKSUMS = 64  # accelerate reads a batch ahead for each of its ranks.


class Feed(abc.ABC):
    """It raises StopIteration at the end. Its loop counts what is taken."""

    @abc.abstractmethod
    def take(self) -> Arrival: ...

    def fill(self) -> None:  # noqa: B027
        """Ask for as many batches as are to be in the making."""

    def peek(self) -> Arrival | None:
        """What `take` will give next, if it has come."""
        return None


class Draws:
    """A sampler's run. Each draw is a batch's indices, with a random key for that batch."""

    def __init__(self, sampler: Iterator[Any], place: Place, causes: Causes, is_sent: bool) -> None:
        self._sampler, self._place, self._causes, self._is_sent = sampler, place, causes, is_sent
        self.ready: deque[tuple[Any, int]] = deque()
        self.count, self.has_ended, self.at_once, self._checksum = 0, False, causes.draws_at_once, 0

    def draw(self) -> bool:
        if self.has_ended:
            return False
        if not self.count:
            self._place.starts.append(self._causes.snapshot())
        try:
            indices = next(self._sampler)
        except StopIteration:
            self.has_ended = True
        else:
            # Ranks often have one seed, and are told apart by their indices.
            self._checksum = checksum(contents_of(indices), self._checksum)
            key = xxhash.xxh3_64_intdigest(
                f"{self._place.seed} {self.count} {self._checksum}".encode()
            )
            # At once, since a sampler may fill the same list again.
            self.ready.append((cloudpickle.dumps(indices) if self._is_sent else indices, key))
        self.count += 1
        if self.count == 1 or not self.at_once:
            self._place.drawn = self.count
            self._place.note(self.count, self._checksum)
        return not self.has_ended


class SampledHere(Feed):
    """A map-style dataset, in the calling thread."""

    def __init__(self, draws: Draws, recipe: Recipe) -> None:
        self._draws, self._lookup = draws, Lookup(recipe)

    def take(self) -> Arrival:
        if not (self._draws.ready or self._draws.draw()):
            raise StopIteration
        return functools.partial(self._batch, *self._draws.ready.popleft())

    def _batch(self, indices: Any, key: int) -> Any:
        with seeding.globals_restored():
            return seeding.as_on_a_worker(lambda: self._lookup.batch(indices, key))


class IteratedHere(Feed):
    """An iterable dataset, in the calling thread."""

    def __init__(self, place: Place, recipe: Recipe) -> None:
        self._place, self._lane = place, Lane(recipe, 0, is_copy=False)
        with seeding.globals_restored():
            self._lane.start(place.seed or 0, drawn_seeds())

    def take(self) -> Arrival:
        had_drawn = self._lane.has_drawn
        try:
            batch = seeding.as_on_a_worker(self._lane.batch)
        except StopIteration:
            raise
        except Exception as error:
            _note_batch(self._place, self._lane.checksum)
            return functools.partial(_raise, error)
        finally:
            if self._lane.has_drawn and not had_drawn:
                drawn_seeds()  # As in torch, only a dataset that draws moves the trainer's on.
        _note_batch(self._place, self._lane.checksum)
        return lambda: batch


def _note_batch(place: Place, lanes_checksum: int) -> None:
    running = checksum(lanes_checksum, place.checksums.get(place.taken, 0))
    place.note(place.taken + 1, running, _KEPT_CHECKSUMS)


def _raise(error: Exception) -> None:
    raise error


@dataclass(eq=False)
class _Chunk:
    """Some batches that have been asked for."""

    task: Task
    size: int
    values: deque[Any] | None = None


class _OnWorkers(Feed):
    """Keeps chunks out. If the workers have been ended, their successors are asked again."""

    def __init__(self, place: Place, crew: Crew, queues: int) -> None:
        self._place, self._crew, self._workers = place, crew, crew.workers()
        self._queues: list[deque[_Chunk]] = [deque() for _ in range(queues)]
        self._size = ChunkSize()

    def _ask(self, asked: Batches | Stretch, size: int, subject: str, home: int | None) -> None:
        task = Task(Call(pickle.dumps(asked), subject), home=home)
        self._queues[home or 0].append(_Chunk(self._workers.submit(task), size))

    def _renew(self) -> None:
        if (workers := self._crew.workers()) is not self._workers:
            for chunk in itertools.chain.from_iterable(self._queues):
                if chunk.task.outcome is None:
                    chunk.task = workers.submit(Task(chunk.task.request, home=chunk.task.home))
            self._workers = workers

    def _values(self, queue: deque[_Chunk]) -> deque[Any]:
        """Those of the first chunk that have not been taken."""
        chunk, crew, since = queue[0], self._crew, time.monotonic()

        def has_come() -> bool | None:
            nonlocal since
            self.fill()  # The window grows as workers join.
            if crew.are_starting():  # Their imports do not count.
                since = time.monotonic()
            if chunk.task.outcome is None and 0 < crew.timeout < time.monotonic() - since:
                raise TimedOutError(f"DataLoader timed out after {crew.timeout} seconds")
            return chunk.task.outcome is not None or None

        if chunk.values is None:
            self._workers.wait(has_come)
            if isinstance(error := chunk.task.outcome, FeedlineError):
                chunk.task = self._workers.submit(Task(chunk.task.request, home=chunk.task.home))
                raise error
            self._size.note(chunk.size, answer := chunk.task.answer())
            chunk.values, answer.value.columns[:] = deque(answer.value.columns), []
        return chunk.values

    def _peeked(self, queue: deque[_Chunk]) -> Any:
        if not queue or not isinstance(answer := queue[0].task.outcome, Answer):
            return None
        return next(iter(queue[0].values or answer.value.columns), None)

    def _arrival(self, packed: objects.Packed) -> Arrival:
        return functools.partial(objects.unpacked, packed, self._crew.is_trusted)


class TimedOutError(FeedlineError, RuntimeError):
    """A RuntimeError, as torch's is."""


class Sampled(_OnWorkers):
    """A map-style dataset, of which any worker makes any batch.

    Most samplers are asked exactly when torch would ask them. They may share a generator with the
    training loop or follow its progress, and then their draws depend on when they are made.
    """

    def __init__(self, draws: Draws, place: Place, crew: Crew) -> None:
        super().__init__(place, crew, 1)
        self._draws, self._asked, self._spare = draws, place.taken, 0

    def fill(self) -> None:
        draws = self._draws
        while self._has_room():
            size = self._size() if draws.at_once else 1
            while len(draws.ready) < size and draws.draw():
                pass
            if not (size := min(size, len(draws.ready))):
                return
            asked = Batches(self._place.seed or 0, [draws.ready.popleft() for _ in range(size)])
            subject = f"batch {self._asked}" + f" and {size - 1} more" * (size > 1)
            self._ask(asked, size, subject, None)
            self._asked += size

    def _has_room(self) -> bool:
        ahead, out = self._crew.ahead, len(self._queues[0]) - self._spare
        is_paced = ahead and not self._draws.at_once
        return out < (ahead if is_paced else max(ahead, self._workers.window()))

    def take(self) -> Arrival:
        self._renew()
        queue = self._queues[0]
        self._spare = int(not queue or len(queue[0].values or ()) <= 1)  # It is about to go.
        try:
            self.fill()
            if not queue:
                raise StopIteration
            packed = (values := self._values(queue)).popleft()
        finally:
            self._spare = 0
        if not values:
            queue.popleft()
        return self._arrival(packed)

    def peek(self) -> Arrival | None:
        return (packed := self._peeked(self._queues[0])) and self._arrival(packed)


class Iterated(_OnWorkers):
    """An iterable dataset, of which each worker runs a copy. They give a batch each in turn."""

    def __init__(self, run: int, place: Place, crew: Crew, workers: int) -> None:
        super().__init__(place, crew, lanes := workers or 1)
        self._others = None if workers else drawn_seeds()
        crew.runs[self] = run
        self._run, self._turns = run, deque(range(lanes))
        self._asked, self._checksums = [0] * lanes, [0] * lanes

    def fill(self) -> None:
        place, window = self._place, max(self._crew.ahead, self._workers.window())
        for lane in self._turns:
            while len(self._queues[lane]) < max(1, window // len(self._queues)):
                start, size = self._asked[lane], self._size()
                run = self._run, frozenset(self._crew.runs.values()), place.history, place.seed or 0
                subject = f"batch {start} of worker {lane}'s copy of the dataset"
                self._ask(Stretch(*run, self._others, lane, start, size), size, subject, lane)
                self._asked[lane] += size

    def take(self) -> Arrival:
        self._renew()
        while self._turns:
            self.fill()
            queue = self._queues[lane := self._turns[0]]
            values, block = self._values(queue), queue[0].task.answer().value
            if len(values) == block.size and block.checksum != self._checksums[lane]:
                raise _replay_error(lane)
            if not values:
                self._turns.popleft()
                queue.clear()
                continue
            packed, self._checksums[lane] = values.popleft()
            if not values and block.size == queue[0].size:
                queue.popleft()
            self._turns.rotate(-1)
            _note_batch(self._place, self._checksums[lane])
            return self._arrival(packed)
        raise StopIteration

    def peek(self) -> Arrival | None:
        found = self._peeked(self._queues[self._turns[0]]) if self._turns else None
        return found and self._arrival(found[0])


def _replay_error(lane: int) -> FeedlineError:
    return FeedlineError(
        f"Worker {lane} was lost, and its successor got other batches from the dataset, so going "
        "on would lose or repeat samples. Make __iter__ draw only from the global generators or "
        "from seeded ones, and not from the clock or a queue. A new loop starts the epoch again."
    )
