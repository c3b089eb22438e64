"""Finds the parts of a `concat` or a `mix` that differ only in their files.

Those are read, parsed and transformed as one block, so that a batch from 300 of them costs about
what a batch from one source does. Each sample keeps the random keys of its own part.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Source
from feedline.stages.reorder import keyed
from feedline.stages.stage import Keyed, Route

_MAX_DEPTH, _MAX_ITEMS = 8, 256  # Of what is looked into.


def keyed_transforms(pipeline: Pipeline, route: Route, seed: int) -> list[Keyed]:
    return keyed(pipeline.at(route).sample_transforms, seed, "sample", pipeline.named(route))


class Siblings:
    """Of those that are alike, the first that is met leads: its source and stages serve all."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._leads: dict[Route, tuple[Route, Source | None]] = {}
        self._by_signature: dict[Hashable, Route] = {}
        self._held: list[Any] = []  # What is compared by its id, which must never be another's.
        self._stages: dict[tuple[Route, int], list[Keyed]] = {}

    def stages(self, route: Route, seed: int) -> list[Keyed]:
        if (route, seed) not in self._stages:
            self._stages[route, seed] = keyed_transforms(self.pipeline, route, seed)
        return self._stages[route, seed]

    def groups(self, parts: Sequence[Part]) -> tuple[list[Route], Array]:
        """The lead of each group of parts that are read together, and each part's group."""
        numbers: dict[tuple[Route, bytes], int] = {}
        group_of = {}
        for route, part in {part.source: part for part in parts}.items():
            lead, source = self._leads.get(route) or self._find_lead(route)
            terms = source.common_terms(part) if source else b""
            group_of[route] = numbers.setdefault((lead, terms), len(numbers))
        return [lead for lead, _ in numbers], np.array([group_of[p.source] for p in parts], int)

    def _find_lead(self, route: Route) -> tuple[Route, Source | None]:
        inner = self.pipeline.at(route)
        source, stages = inner.source, inner.sample_transforms
        is_apart = not route or any(stage.kept_under or stage.chooses for stage in stages)
        if is_apart or not (isinstance(source, Source) and source.reads_for_others):
            self._leads[route] = route, None
        else:
            options = [value for name, value in vars(source).items() if name != "names"]
            is_windowed = any(stage.window_files for stage in inner.sample_order)
            signature = _signature(
                (route[:-1], type(source), options, stages, is_windowed), self._held
            )
            self._leads[route] = self._by_signature.setdefault(signature, route), source
        return self._leads[route]


def split(rows: Array, groups: Array) -> Iterator[tuple[int, Array]]:
    """Each group that some of the rows are in, and those rows."""
    if (groups == groups[:1]).all():
        return zip(groups[:1].tolist(), [rows], strict=False)
    order = np.argsort(groups, kind="stable")
    found, starts = np.unique(groups[order], return_index=True)
    return zip(found.tolist(), np.split(rows[order], starts[1:]), strict=True)


def _signature(value: Any, held: list[Any], depth: int = 0) -> Any:
    """Feedline's own descriptions are compared by what they hold, and all else by identity."""
    kind, inside = type(value), None
    if value is None or kind in (bool, int, float, str, bytes) or isinstance(value, np.dtype):
        return kind, repr(value)
    if kind in (tuple, list):
        inside = value
    elif kind is dict:
        inside = [each for item in value.items() for each in item]
    elif kind in (set, frozenset) and all(type(each) is str for each in value):
        inside = sorted(value)
    elif kind.__module__.startswith("feedline.") and getattr(value, "__dict__", None) is not None:
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(kind) else ()
        ignored = {field.name for field in fields if not field.compare}
        inside = [each for item in vars(value).items() if item[0] not in ignored for each in item]
    if inside is None or depth > _MAX_DEPTH or len(inside) > _MAX_ITEMS:
        held.append(value)
        return id(value)
    return kind, *(_signature(each, held, depth + 1) for each in inside)
