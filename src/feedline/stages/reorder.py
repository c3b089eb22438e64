"""What the engine knows of a stage that chooses records, and the orders that those make."""

import abc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from feedline.core.buffers import Array
from feedline.order.keys import Words, derive, root_key
from feedline.stages.flow import Open
from feedline.stages.stage import Stage

S = TypeVar("S", bound="Reorder | Stage")


class Reorder(abc.ABC):
    """A stage that chooses records and touches no data. Its `str` goes into saved states.

    On indexed data it maps positions in its output to those in its input, each with the pass that
    it belongs to. A length of None means endless. After `batch`, positions count steps.
    """

    key_name: ClassVar[str] = ""  # See `keyed`.
    varies: ClassVar[bool] = False  # Whether a position may hold another record in each pass.
    # Whether `locate` also takes arrays as `before` and `key`, with a value for each position.
    takes_lengths: ClassVar[bool] = False
    keeps_order: ClassVar[bool] = False  # Whether it only cuts its input short, or repeats it.
    goes_on: ClassVar[bool] = False  # Whether each pass begins where the last one stopped.
    window_files: int | None = None  # If set, the records of so many files come together.

    def length(self, before: int | None) -> int | None:
        return before

    def is_endless(self, before: bool) -> bool:
        """As `length`, for a pipeline whose files have not been scanned."""
        return before

    @abc.abstractmethod
    def locate(
        self, positions: Words, passes: Words, before: int | None, key: Words
    ) -> tuple[Words, Words]: ...

    def following(self, previous: "Reorder | None", length: int | None) -> "Reorder":
        """The stage to use, once its input and the stage that made that are known."""
        return self

    def copies(self, positions: Words) -> Words | None:
        """If a record can come twice in a pass, a number that tells those times apart."""
        return None

    def flow(self, inner: Open, lane: int, lanes: int) -> Open:
        """What it makes of one of a stream's lanes."""
        return inner

    def in_lane(self, lane: int, lanes: int) -> "Reorder":
        """One lane's share of it, so that no lane depends on another."""
        return self


class Order(abc.ABC):
    """Which record stands at each position of indexed data. Its `str` goes into saved states."""

    length: int | None  # None if endless.
    pass_length: int | None = None  # If it is endless, that of what it repeats.

    @abc.abstractmethod
    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        """The record at each position, and the pass over the data that it belongs to."""

    def records(self, pass_number: int = 0) -> Words:
        positions = np.arange(self.length or 0, dtype=np.uint64)
        return (
            self.locate(positions, np.full_like(positions, pass_number))[0]
            if self.length
            else positions
        )

    def then(self, stage: Reorder, key: Words) -> "Order":
        return Staged(self, stage, key)

    def innermost(self, position: int, pass_number: int) -> tuple["Order", int, int]:
        """The order before all its stages, and the position and the pass there."""
        return self, position, pass_number

    def stand_ins(self, position: int) -> range:
        """The positions whose samples may take this one's place."""
        return range(self.length or 2**63 - 1)


class Span(Order):
    """Consecutive records, as they are stored."""

    def __init__(self, first: int, length: int | None) -> None:
        self.first, self.length = np.uint64(first), length

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        return positions + self.first, passes

    def __str__(self) -> str:
        return ""


class Staged(Order):
    """An order with one more stage."""

    def __init__(self, before: Order, stage: Reorder, key: Words) -> None:
        previous = before.stage if isinstance(before, Staged) else None
        stage = stage.following(previous, before.length)
        self.stage: Reorder = stage
        self.before, self.key = before, key
        self.length = stage.length(before.length)
        self.pass_length = before.length or before.pass_length
        self._text = f"{before}.{stage}".removeprefix(".")

    def locate(self, positions: Words, passes: Words) -> tuple[Words, Words]:
        located = self.stage.locate(positions, passes, self.before.length, self.key)
        records, own = self.before.locate(*located)
        if (copies := self.stage.copies(positions)) is None:
            return records, own
        return records, derive(self.key, own, copies)  # Each is augmented as if in its own pass.

    def innermost(self, position: int, pass_number: int) -> tuple[Order, int, int]:
        positions, passes = np.array([[position], [pass_number]], np.uint64)
        located = self.stage.locate(positions, passes, self.before.length, self.key)
        return self.before.innermost(*(int(numbers[0]) for numbers in located))

    def __str__(self) -> str:
        return self._text


def each_pass(positions: Words, passes: Words, locate: Callable[[int, Words], Array]) -> Words:
    """For an order that is worked out a whole pass at a time."""
    result = np.empty_like(positions)
    for number in np.unique(passes).tolist():
        result[passes == number] = locate(number, positions[passes == number])
    return result


def keyed(
    stages: Sequence[S], seed: int, scope: str, route: Sequence[int | str] = ()
) -> list[tuple[S, Words]]:
    """Each stage with a key. Each kind is counted apart, so that other stages can come and go.

    A stage that uses its key has a `key_name`. That decides its draws, so it must never change.
    """
    scope = " ".join(map(str, (scope, *route)))
    seen: Counter[str] = Counter()
    pairs = []
    for stage in stages:
        pairs.append((stage, root_key(seed, f"{scope} {stage.key_name} {seen[stage.key_name]}")))
        seen[stage.key_name] += 1
    return pairs


def order_of(count: int | None, stages: Sequence[Reorder], seed: int) -> Order:
    """Of so many batches."""
    order: Order = Span(0, count)
    for stage, key in keyed(stages, seed, "order"):
        order = order.then(stage, key)
    return order
