"""What the engine knows of a stage that chooses records, and the orders that those make."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from feedline.order.keys import Words, derive, root_key
from feedline.stages.flow import Open
from feedline.stages.stage import Stage

S = TypeVar("S", bound="Reorder | Stage")
Located = tuple[Words, Words]  # Positions or records, and the pass that each belongs to.

_ENDLESS = 2**64 - 1  # As a length, it lies beyond every position.


class Reorder:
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

    def locate(self, positions: Words, passes: Words, before: int, key: Words) -> Located:
        """`before` is the length of its input, or if that is endless a vast number."""
        return positions, passes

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
    def locate(self, positions: Words, passes: Words) -> Located:
        """The record at each position, and the pass over the data that it belongs to."""

    def records(self, pass_number: int = 0) -> Words:
        positions = np.arange(self.length or 0, dtype=np.uint64)
        passes = np.full_like(positions, pass_number)
        return self.locate(positions, passes)[0] if self.length else positions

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

    def locate(self, positions: Words, passes: Words) -> Located:
        return positions + self.first, passes

    def __str__(self) -> str:
        return ""


class Staged(Order):
    """An order with one more stage."""

    def __init__(self, before: Order, stage: Reorder, key: Words) -> None:
        previous = before.stage if isinstance(before, Staged) else None
        self.stage: Reorder = stage.following(previous, before.length)
        self.before, self.key = before, key
        self.input_length = _ENDLESS if before.length is None else before.length
        self.length = self.stage.length(before.length)
        self.pass_length = before.length or before.pass_length
        self._text = f"{before}.{self.stage}".removeprefix(".")

    def locate(self, positions: Words, passes: Words) -> Located:
        located = self.stage.locate(positions, passes, self.input_length, self.key)
        records, own = self.before.locate(*located)
        if (copies := self.stage.copies(positions)) is None:
            return records, own
        return records, derive(self.key, own, copies)  # Each is augmented as if in its own pass.

    def innermost(self, position: int, pass_number: int) -> tuple[Order, int, int]:
        positions, passes = np.array([[position], [pass_number]], np.uint64)
        located = self.stage.locate(positions, passes, self.input_length, self.key)
        return self.before.innermost(*(int(numbers[0]) for numbers in located))

    def __str__(self) -> str:
        return self._text


class Tables:
    """For an order that is worked out a whole pass at a time. It keeps the latest two passes.

    `work_out` takes a pass's key, and gives what can be indexed by positions.
    """

    def __init__(self, work_out: Callable[[Words], Any]) -> None:
        self._work_out = work_out
        self._table = functools.lru_cache(2)(lambda key: work_out(np.array([key], np.uint64)))

    def look_up(self, positions: Words, passes: Words, key: Words) -> Words:
        found = np.empty_like(positions)
        for number in np.unique(passes).tolist():
            rows = passes == number
            found[rows] = self._table(derive(key, number).item())[positions[rows]]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self._work_out,)  # Lanes take their orders to workers.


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
