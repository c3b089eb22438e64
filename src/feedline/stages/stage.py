"""What the engine knows of a stage that changes samples."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from feedline.core.buffers import Allocate, Array
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.order.keys import Words
from feedline.stages.samples import Faults, Samples

T = TypeVar("T")
# The way from the whole pipeline down to one that is nested in it, as by `concat`.
Route = tuple[int, ...]
Fields = frozenset[str | int]
NO_FIELDS: Fields = frozenset()
Where = Callable[[Array], tuple[Words, Words]]  # For some rows: each one's file's key, and index.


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

    key_name: ClassVar[str] = ""  # See `keyed`.
    is_steady: ClassVar[bool] = False  # In every pass, it gets the keys of the first.
    draws: ClassVar[bool] = True  # If not, its keys only tell a block's records apart.
    overlaps_reads: ClassVar[bool] = False  # It changes nothing in place, and is best given many.
    chooses: ClassVar[bool] = False  # It has `chosen`, and its `str` goes into a stream's states.
    goes_by_place: ClassVar[bool] = False  # It uses `where`, so readers must keep to one order.

    @property
    def kept_under(self) -> tuple[str | None, str] | None:
        """A name and a digest, if the stages before it are to run only once for each record."""
        return None

    @property
    def needs(self) -> str | int | None:
        """A field that each part of an endless mix is tried for, before the first batch."""
        return None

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

    @property
    def holds_nothing(self) -> bool:
        """Whether it gives a plain batch and keeps no hold on it, so that no copy is needed."""
        return False

    def lending(self) -> "Stage":
        """The stage to run if each result is used up before the next call."""
        return self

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

    def chosen(self, made: Samples, faults: Faults, where: Where) -> Samples:
        """The samples that go on after `apply`. It may change the `faults` of those left out."""
        return made


Keyed = tuple[Stage, Words]  # A stage, with its random key.


class Marker(Stage):
    """A stage that changes no sample."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return columns
