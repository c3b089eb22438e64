"""`map`, `filter` and `flat_map`: the stages that call a function of the user's."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.code import seeding, twisters
from feedline.code.generators import OwnGenerators
from feedline.code.inputs import watched
from feedline.code.mappings import OwnMappings
from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.checksum import contents_of
from feedline.core.errors import BatchError, SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image import torch_transforms
from feedline.stages.samples import Faults, Samples
from feedline.stages.stage import Stage, Where


@dataclass(frozen=True)
class Map(Stage):
    """Calls the user's function for each sample, with its generators seeded."""

    key_name = "Map"

    function: Callable[..., Any]
    label: str
    seed_globals: bool = True
    rng: bool = False
    kept: tuple[str | int, ...] = ()  # The fields that the user says it leaves as they are.
    lends: bool = False  # Its result is not copied, since it is used up before the next call.
    generators: OwnGenerators = field(default_factory=OwnGenerators, compare=False)
    mappings: OwnMappings = field(default_factory=OwnMappings, compare=False)

    @property
    def holds_nothing(self) -> bool:
        return getattr(self.function, "holds_nothing", False) is True  # As some of ours say.

    def lending(self) -> "Map":
        return replace(self, lends=True)

    def keeps(self, field: str | int) -> bool:
        return field in self.kept

    def purpose(self) -> tuple[Kind, str]:
        return "function", self.label

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[Any]:
        samples = nested.rows(columns, len(keys))
        if not self.kept:
            return self._results(samples, keys)
        before = nested.each_row(self._kept_contents, samples)  # It may work in place.
        results = self._results(samples, keys)
        nested.each_row(self._check_kept, results, before)
        return results

    def _kept_contents(self, sample: Any) -> dict[str | int, Any]:
        return {name: contents_of(nested.field_of(sample, name)) for name in self.kept}

    def _check_kept(self, result: Any, before: dict[str | int, Any]) -> None:
        for name, contents in before.items():
            with contextlib.suppress(SampleError):
                if contents_of(nested.field_of(result, name)) == contents:
                    continue
            raise BatchError(
                f"{self.label} has changed or dropped the field {name!r}, which keeps= says it "
                "leaves as it is. Return that field unchanged, or take it out of keeps."
            )

    def _results(self, samples: list[Any], keys: list[int], each: int = 1) -> list[Any]:
        """Of a call for each sample, which has the time for `each` of them."""
        seed = twisters.seeder(keys) if self.seed_globals else None
        call = seeding.retrying(watchdog.timed(functools.partial(self._call, seed), each))
        if is_first := keys and not self.generators.are_known:
            self.mappings.find(self.function)
            self.generators.find(self.function)
            call = functools.partial(self._first_call, call)
        self.mappings.confirm()  # Also before, since to touch a file that has shrunk is fatal.
        shared = seeding.globals_restored() if self.seed_globals else contextlib.nullcontext()
        with shared, self.generators.restored(), torch_transforms.refusing_arrays(), watched():
            made = nested.each_row(call, samples, keys)
        if is_first:
            self.mappings.find(self.function, has_run=True)
        self.mappings.confirm()
        return made

    def _first_call(self, call: Callable[..., Any], sample: Any, key: int) -> Any:
        """A generator that this call makes is used before it can be seeded."""
        if self.generators.are_known:  # It is a later call for the first block.
            return call(sample, key)
        spare = sample
        with contextlib.suppress(SampleError):  # The function may be what flattens it.
            spare = nested.detached(sample, own=())
        result = call(sample, key)
        return call(spare, key) if self.generators.find(self.function, is_final=True) else result

    def _call(self, seed: Callable[[int], None] | None, sample: Any, key: int) -> Any:
        if seed:
            seed(key)
        self.generators.seed(key)
        return self._run(sample, np.random.default_rng(key)) if self.rng else self._run(sample)

    def _run(self, sample: Any, *extra: Any) -> Any:
        return seeding.call(self.label, self._result, sample, *extra)

    def _result(self, sample: Any, *extra: Any) -> Any:
        """The function may return a buffer that it fills again, so what is new in it is copied."""
        if self.lends:
            return self.function(sample, *extra)
        given = sample.values() if type(sample) is dict else sample if type(sample) is tuple else ()
        held = (sample, *given)  # So that their ids stay theirs.
        return nested.detached(self.function(sample, *extra), False, {*map(id, held)})


class Lookup(Map):
    """Takes a sample from the user's object, and copies it so that later stages may change it."""

    def _result(self, sample: Any, *extra: Any) -> Any:
        return nested.detached(self.function(sample), self.lends)


class Filter(Map):
    """Keeps the samples that the user's function accepts."""

    key_name, chooses = "Filter", True

    def chosen(self, made: Samples, faults: Faults, where: Where) -> Samples:
        # It might not have kept the bad samples, so they have no place among the others.
        faults |= {identity: fault._replace(gap=None) for identity, fault in faults.items()}
        kept = made.listed()  # For each sample, a list that holds it or is empty.
        places = np.flatnonzero(np.fromiter(map(len, kept), np.int64))
        return made.picked([*itertools.chain.from_iterable(kept)], places)

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        return [sample] if self.function(sample) else []

    def __str__(self) -> str:
        return "filter()"


class SteadyFilter(Filter):
    """One that takes the place of a measuring pass, and so must keep the same samples each time."""

    is_steady = True


class FlatMap(Map):
    """Replaces each sample by all that the user's function yields."""

    key_name, chooses = "FlatMap", True

    def chosen(self, made: Samples, faults: Faults, where: Where) -> Samples:
        families = made.listed()
        sizes = np.fromiter(map(len, families), np.int64)
        numbers = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
        parents = np.arange(len(sizes)).repeat(sizes)
        children = made.picked([*itertools.chain.from_iterable(families)], parents)
        return replace(children, lineage=(*children.lineage, numbers.astype(np.uint64)))

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        children = self.function(sample, *extra)
        if isinstance(children, Mapping | str | bytes) or not isinstance(children, Iterable):
            raise TypeError(f"it returned {type(children).__name__}, not a list or a generator")
        # A generator may yield one object again and again, with changes.
        return [nested.detached(child) for child in children]

    def __str__(self) -> str:
        return "flat_map()"
