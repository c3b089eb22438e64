"""Stages that change samples. Each takes a block of columns, with a random key for each row."""

import abc
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from feedline.code.generators import OwnGenerators
from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.padding import Axes
from feedline.core.timing import Kind
from feedline.image import torch_transforms
from feedline.pipeline import seeding
from feedline.pipeline.inputs import watched
from feedline.pipeline.mappings import OwnMappings


class Transform(abc.ABC):
    key_name: ClassVar[str] = ""  # See `stage_keys`.

    def purpose(self) -> tuple[Kind, str]:
        """What its time counts as, and under which name."""
        return "batching", type(self).__name__.lower()

    @abc.abstractmethod
    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns: ...


@dataclass(frozen=True)
class Map(Transform):
    key_name = "Map"

    function: Callable[..., Any]
    label: str
    seed_globals: bool = True
    rng: bool = False
    lends: bool = False  # Its result is not copied, since it is used up before the next call.
    generators: OwnGenerators = field(default_factory=OwnGenerators, compare=False)
    mappings: OwnMappings = field(default_factory=OwnMappings, compare=False)

    def purpose(self) -> tuple[Kind, str]:
        return "function", self.label

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[Any]:
        call = functools.partial(seeding.retried, watchdog.timed(self._call))
        calls = [call] * len(keys)
        if is_first := keys and not self.generators.are_known:
            self.mappings.find(self.function)
            self.generators.find(self.function)
            calls[0] = functools.partial(self._first_call, call)
        self.mappings.confirm()  # Also before, since to touch a file that has shrunk is fatal.
        shared = seeding.globals_restored() if self.seed_globals else contextlib.nullcontext()
        with shared, self.generators.restored(), torch_transforms.refusing_arrays(), watched():
            made = nested.each_row(operator.call, calls, nested.rows(columns, len(keys)), keys)
        if is_first:
            self.mappings.find(self.function, has_run=True)
        self.mappings.confirm()
        return made

    def _first_call(self, call: Callable[..., Any], sample: Any, key: int) -> Any:
        """A generator that this call makes is used before it can be seeded."""
        spare = sample
        with contextlib.suppress(SampleError):  # The function may be what flattens it.
            spare = nested.detached(sample, own=())
        result = call(sample, key)
        return call(spare, key) if self.generators.find(self.function, is_final=True) else result

    def _call(self, sample: Any, key: int) -> Any:
        if self.seed_globals:
            seeding.seed_globals(key)
        self.generators.seed(key)
        extra = [np.random.default_rng(key)] if self.rng else []
        return seeding.call(self.label, self._result, sample, *extra)

    def _result(self, sample: Any, *extra: Any) -> Any:
        """The function may return a buffer that it fills again, so what is new in it is copied."""
        if self.lends:
            return self.function(sample, *extra)
        given = sample.values() if type(sample) is dict else sample if type(sample) is tuple else ()
        own = {id(value): value for value in (sample, *given)}
        return nested.detached(self.function(sample, *extra), own=own)


class Lookup(Map):
    """Takes a sample from the user's object, and copies it so that later stages may change it."""

    def _result(self, sample: Any, *extra: Any) -> Any:
        return nested.detached(self.function(sample), self.lends)


class Spread(Map):
    """Gives a list for each sample, whose items take its place. Only a stream can have one."""


class Filter(Spread):
    key_name = "Filter"

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        return [sample] if self.function(sample) else []

    def __str__(self) -> str:
        return "filter()"


class FlatMap(Spread):
    key_name = "FlatMap"

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        children = self.function(sample, *extra)
        if isinstance(children, Mapping | str | bytes) or not isinstance(children, Iterable):
            raise TypeError(f"it returned {type(children).__name__}, not a list or a generator")
        # A generator may yield one object again and again, with changes.
        return [nested.detached(child) for child in children]

    def __str__(self) -> str:
        return "flat_map()"


class Marker(Transform):
    """A stage that needs more than samples and their keys, and so is the executor's work."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return columns


@dataclass(frozen=True)
class Cache(Marker):
    key_name = "Cache"

    name: str | None
    digest: str = ""  # See `naming`.


@dataclass(frozen=True)
class Sieve(Marker):
    """A stream's `split`: a fixed hash of where each sample lies decides its piece."""

    shares: tuple[Fraction, ...]
    piece: int
    seed: int
    depth: int  # How many splits come before it, each of which must hash in its own way.

    def __str__(self) -> str:
        return f"split([{', '.join(map(str, self.shares))}], seed={self.seed})[{self.piece}]"


@dataclass(frozen=True)
class Batch:
    size: int | None
    global_size: int | None
    remainder: str | None
    collate: Map | None
    multiple_of: int
    pad: Mapping[str, Any] | None = None
    length_axis: Axes = None
    is_packed: bool = False  # Whether its samples are rows that `pack` made.
