"""What the engine knows of a stage that changes samples."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from feedline.core.buffers import Allocate
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.order.keys import Words

T = TypeVar("T")
# The way from the whole pipeline down to one that is nested in it, as by `concat`.
Route = tuple[int, ...]
Fields = frozenset[str | int]
NO_FIELDS: Fields = frozenset()


class Resources:
    """What stages keep on a worker from one block to the next, such as a store or a decoder."""

    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}

    def get(self, make: Callable[[], T]) -> T:
        """The worker's one result of `make`, which is closed with the worker."""
        if make not in self._made:
            self._made[make] = make()
        made: T = self._made[make]
        return made

    def close(self) -> None:
        while self._made:
            self._made.popitem()[1].close()


class Stage(abc.ABC):
    """Changes samples, a block at a time. It is a frozen dataclass, which is pickled for workers.

    A sample's result must depend only on that sample and its key. A bad one is a `SampleError`,
    which `nested.each_row` gives its row.
    """

    key_name: ClassVar[str] = ""  # See `stage_keys`.
    is_steady: ClassVar[bool] = False  # In every pass, it gets the keys of the first.
    draws: ClassVar[bool] = True  # If not, its keys only tell a block's records apart.
    overlaps_reads: ClassVar[bool] = False  # It changes nothing in place, and is best given many.

    @property
    def only_reads(self) -> str | int | None:
        """A field that it replaces and never writes to, so a cache need not copy it first."""
        return None

    @property
    def reads_in_part(self) -> str | int | None:
        """A field that it replaces, and wants as a `storage.handles.Handle` in place of bytes.

        Like a stage with `only_reads`, it must not look at the other fields that it `keeps`.
        """
        return None

    @property
    def makes(self) -> tuple[str | int, ...]:
        """Fields that it fills with new arrays, so that a plain list of samples needs no copy."""
        return ()

    def leaving_unread(self, fields: Fields) -> "Stage":
        """The stage to run if it may give handles for these fields, which are read in part."""
        return self

    def keeps(self, field: str | int) -> bool:
        """Whether it leaves every sample's field as it is, so that `bucket` need not run it."""
        return False

    def on_worker(self, resources: Resources) -> "Stage":
        """The stage to run, with whatever it keeps there."""
        return self

    def purpose(self) -> tuple[Kind, str]:
        """What its time counts as, and under which name."""
        return "batching", type(self).__name__.lower()

    @abc.abstractmethod
    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        """`keys` has a random key for each row. Arrays from `allocate` travel with no copy."""


Keyed = tuple[Stage, Words]  # A stage, with its random key.


class Marker(Stage):
    """A stage that needs more than samples and their keys, and so is the executor's work."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return columns
