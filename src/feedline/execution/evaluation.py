"""Takes one request's records through the stages before `batch`."""

import abc
import functools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from feedline.code import inputs
from feedline.core import nested, timing
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import FeedlineError, SampleError, trace_of
from feedline.core.nested import Columns
from feedline.execution.batching import new_arrays
from feedline.execution.caches import Key, Memory, ValueCache, hashed
from feedline.execution.handles import apply_stage, lazy_at, lazy_before
from feedline.execution.siblings import Siblings, split
from feedline.execution.stored import Label
from feedline.order.keys import Words, derive, root_key
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Block, Packing
from feedline.pipeline.source import Places
from feedline.stages.bad_samples import Fault
from feedline.stages.packed_rows import Pack, packable, packed_row
from feedline.stages.samples import Faults, Identity, Samples
from feedline.stages.stage import NO_FIELDS, Fields, Keyed, Route, Stage

Branch = tuple[Route, list[Keyed]]
Pieces = list[list[int]]  # A packed row's record: for each piece, its document, start and stop.

_PARSED_AT_ONCE = 64  # In a request with a bad record, which may hold thousands of good ones.


class Fetch(abc.ABC):
    """Gives the records of one request."""

    places: Places
    packs: Mapping[Route, tuple[Packing, "Fetch"]] = {}  # Each with its documents.

    @abc.abstractmethod
    def __call__(self, route: Route, rows: Array, lazy: Fields = NO_FIELDS) -> Any:
        """The records at some rows, all from the source at a route."""

    def confirm(self, route: Route) -> None:  # noqa: B027
        """Refuse a source's records, which have been parsed, if their files have changed."""

    def let_go(self) -> None:  # noqa: B027
        """Of those that have become samples, before a batch is made of them."""

    def answer(self, prepare: Callable[[Array], Block], is_whole: bool) -> Block:
        """The samples of them all, which may be prepared in pieces unless `is_whole`."""
        return prepare(np.arange(len(self.places)))


class BadSampleError(FeedlineError):
    """Names its sample."""


def documents_of(rows: Iterable[Pieces]) -> Array:
    return np.array(sorted({piece[0] for pieces in rows for piece in pieces}), np.int64)


@dataclass
class Evaluation:
    """With `faults`, it goes a sample at a time and leaves out the bad ones."""

    siblings: Siblings
    places: Places
    fetch: Fetch
    memory: Memory
    allocate: Allocate
    tolerant: bool = False  # Whether bad samples are reported, or raised.
    doomed: Mapping[int, str] = field(default_factory=dict)  # Rows that crash, and how.
    faults: Faults | None = None
    # What has been worked out for one of a chunk's steps, and serves the others too.
    _joins: dict[Route, tuple[list[Branch], Array]] = field(default_factory=dict)
    _editions: dict[int, bytes] = field(default_factory=dict)
    _inners: dict[Route, "Evaluation"] = field(default_factory=dict)

    @property
    def pipeline(self) -> Pipeline:
        return self.siblings.pipeline

    def run(
        self, route: Route, stages: Sequence[Keyed], rows: Array
    ) -> tuple[Samples, list[Fault]]:
        """All rows as one block, which is fastest, and a sample at a time only if one is bad."""
        doomed, samples = self.doomed, None
        rows = np.setdiff1d(rows, list(doomed)) if doomed else rows
        faults: Faults = {(n,): Fault(n, 0, self._name((n,)), how) for n, how in doomed.items()}
        if faults and not self.tolerant:
            first, *_ = faults.values()
            raise BadSampleError(f"In {first.name}: {first.message}")
        try:
            samples = None if faults else self.through(route, stages, rows)
        except BadSampleError:
            if not self.tolerant:
                raise
        samples = samples or replace(self, faults=faults).through(route, stages, rows)
        self.fetch.let_go()
        return samples, [
            fault if fault.gap is None else fault._replace(gap=bisect_left(samples.rows, fault.row))
            for _, fault in sorted(faults.items())
        ]

    def output(self, route: Route, rows: Array, lazy: Fields = NO_FIELDS) -> Samples:
        return self.through(route, self.stages(route), rows, lazy=lazy)

    def stages(self, route: Route) -> list[Keyed]:
        return self.siblings.stages(route, self.places.seed)

    def through(
        self,
        route: Route,
        stages: Sequence[Keyed],
        rows: Array,
        then: Stage | None = None,
        lazy: Fields = NO_FIELDS,
    ) -> Samples:
        """The result goes to the stage `then`, and its `lazy` fields may be handles."""
        if not len(rows):
            return Samples([], rows)
        if not stages:
            return self._input(route, rows, lazy)
        stage, key = stages[-1]
        if kept := stage.kept_under:
            return self._cached(self.memory.cache(*kept, key), route, stages[:-1], rows, then)
        samples = self.through(route, stages[:-1], rows, stage, lazy_before(stage, lazy))
        if len(samples.rows):
            start = perf_counter()
            ready = (stage.leaving_unread(lazy) if lazy else stage).on_worker(self.memory.resources)
            samples = self._transformed(ready, key, samples)
            timing.record(*stage.purpose(), start)
        return stage.chosen(samples, self.faults or {}, self._where) if stage.chooses else samples

    def in_first_pass(self) -> "Evaluation":
        return replace(self, places=replace(self.places, passes=np.zeros_like(self.places.passes)))

    def blame(self, samples: Samples, error: SampleError) -> BadSampleError:
        return BadSampleError(f"In {self._name(samples.identity(error.row))}: {error}")

    def _input(self, route: Route, rows: Array, lazy: Fields) -> Samples:
        pipeline = self.pipeline.at(route)
        if pack := pipeline.pack:
            records = Samples(self.fetch(route, rows), rows)
            return self._guarded(records, lambda block, _: self._packed(route, pack, block))
        if not pipeline.nested:
            return self._parsed(route, rows, lazy)
        inner, branch_of = self._branches(route)
        pieces = [
            self.through(*inner[n], own, lazy=lazy)
            for n, own in split(rows, branch_of[self.places.part_of[rows]])
        ]
        if len(pieces) == 1:
            return pieces[0]
        listed = [sample for piece in pieces for sample in piece.listed()]
        rows = np.concatenate([piece.rows for piece in pieces])
        order = np.argsort(rows)
        return Samples([listed[place] for place in order.tolist()], rows[order])

    def _branches(self, route: Route) -> tuple[list[Branch], Array]:
        """What is evaluated at once within a pipeline that nests others, and each part's branch."""
        if route not in self._joins:
            parts, depth = self.places.parts, len(route) + 1
            leads, group_of = self.siblings.groups(parts)
            branches, numbers = list[Branch](), dict[int | Route, int]()
            branch_of = np.zeros(len(leads), int)
            for group, lead in enumerate(leads):
                if len(lead) < depth or lead[: depth - 1] != route:
                    continue
                name = group if len(lead) == depth else lead[:depth]
                branch_of[group] = numbers.setdefault(name, len(numbers))
                if len(numbers) > len(branches):
                    stages = self.stages(lead[:depth])
                    if stages and name == group:
                        stages = self._keyed_by_part(stages, np.flatnonzero(group_of == group))
                    branches.append((lead[:depth], stages))
            self._joins[route] = branches, branch_of[group_of]
        return self._joins[route]

    def _keyed_by_part(self, stages: list[Keyed], members: Array) -> list[Keyed]:
        """Stages that serve several siblings, with a key for each of the request's parts."""
        parts = self.places.parts
        if any(stage.kept_under for stage, _ in stages):  # It has no siblings, and one key.
            return stages
        keys = np.zeros((len(stages), len(parts)), np.uint64)
        each = [self.stages(parts[member].source) for member in members.tolist()]
        keys[:, members] = [[own[n][1].item() for own in each] for n in range(len(stages))]
        return [(stage, own) for (stage, _), own in zip(stages, keys, strict=True)]

    def _parsed(self, route: Route, rows: Array, lazy: Fields) -> Samples:
        source, start = self.pipeline.source_at(route), perf_counter()
        records = self.fetch(route, rows, lazy)
        timing.record("storage", "reading files", start)
        start = perf_counter()
        group = _PARSED_AT_ONCE if source.reads_together and not source.may_vary else 1
        samples = self._guarded(Samples(records, rows), lambda block, _: source.parse(block), group)
        self.fetch.confirm(route)
        if inputs.is_recording() and not all(
            map(self._edition, self.places.part_of[rows].tolist())
        ):
            inputs.note_unknown(inputs.UNDATED)
        timing.record("decoding", "parsing records", start)
        return samples

    def _packed(self, route: Route, pack: Pack, records: list[Pieces]) -> list[Any]:
        (packing, _), inner = self.fetch.packs[route], self._inner(route)
        wanted = documents_of(records)
        lengths = np.frombuffer(packing.lengths, np.int64)[wanted]
        as_measured = functools.partial(_as_measured, pack.field, packing.fields)
        try:
            made = inner.output((*route, 0), wanted)
            try:
                fields = nested.each_row(as_measured, made.listed(), lengths)
            except SampleError as error:
                raise inner.blame(made, error) from None
        except BadSampleError as error:
            if self.faults is None:
                raise
            raise SampleError(str(error)) from error.__cause__
        documents = dict(zip(wanted.tolist(), fields, strict=True))

        def row(pieces: Pieces) -> Any:
            return packed_row([(documents[n], start, stop) for n, start, stop in pieces], pack)

        return nested.each_row(row, records)

    def _transformed(self, stage: Stage, key: Words, samples: Samples) -> Samples:
        places, rows = self.places, samples.rows
        if stage.draws:
            key = key if len(key) == 1 else key[places.part_of[rows]]
            passes = 0 if stage.is_steady else places.passes[rows]
            keys = derive(key, passes, places.key_numbers[rows], *samples.lineage).tolist()
        else:
            keys = rows.tolist()
        samples = self._guarded(
            samples,
            lambda block, span: apply_stage(stage, block, keys[span], self.allocate),
            group=len(rows) if stage.overlaps_reads else 1,
        )
        if inputs.is_recording():
            inputs.assign(keys, places.records[rows].tolist())
        return samples

    def _guarded(
        self, samples: Samples, change: Callable[[Any, slice], Columns], group: int = 1
    ) -> Samples:
        """With `faults`, it tries a `group` at a time, and the samples of one that fails alone."""
        if self.faults is None:
            try:
                return Samples(change(samples.columns, slice(None)), samples.rows, samples.lineage)
            except SampleError as error:
                raise self.blame(samples, error) from error.__cause__
        results: list[Any] = []
        kept: list[int] = []
        every = range(len(samples.rows))
        waiting = [every[first : first + group] for first in reversed(every[::group])]
        while waiting:
            places = waiting.pop()
            span = slice(places.start, places.stop)
            try:
                made = change(nested.sliced(samples.columns, span), span)
                results += nested.rows(made, len(places))
                kept += places
            except SampleError as error:
                if len(places) > 1:
                    waiting += [range(place, place + 1) for place in reversed(places)]
                    continue
                identity = samples.identity(places[0])
                cause = (str(error), trace_of(error), error.lacks)
                self.faults[identity] = Fault(identity[0], 0, self._name(identity), *cause)
        return samples.picked(results, kept)

    def _cached(
        self,
        cache: ValueCache,
        route: Route,
        stages: Sequence[Keyed],
        rows: Array,
        then: Stage | None,
    ) -> Samples:
        """What is kept for a record is all the samples that it has become, with their lineage."""
        keys = {row: self.cache_key(row) for row in rows.tolist()}
        start = perf_counter()
        only_read = then.only_reads if then else None
        families = cache.recall(list(keys.values()), only_read)
        found = dict(zip(keys, families, strict=True))
        timing.record("storage", "cache()", start)
        if missing := [row for row, family in found.items() if family is None]:
            with cache.making():
                made = self.in_first_pass().through(route, stages, np.array(missing))
            found |= {row: [] for row in missing}
            detach = functools.partial(_detached, stages[-1][0].makes if stages else ())
            made = self._guarded(
                replace(made, columns=made.listed()),
                lambda block, _: nested.each_row(detach, block),
            )
            for place, sample in enumerate(made.listed()):
                row, *lineage = made.identity(place)
                found[row].append((lineage, sample))
            sound = sorted(set(missing) - {row for row, *_ in self.faults or ()})
            families = [found[row] for row in sound]
            stored = cache.remember([keys[row] for row in sound], families, _fields, only_read)
            found |= zip(sound, stored, strict=True)
        members = [member for family in found.values() for member in family]
        return Samples(
            [sample for _, sample in members],
            rows.repeat([len(family) for family in found.values()]),
            tuple(np.array([lineage for lineage, _ in members], np.uint64).T),
        )

    def cache_key(self, row: int) -> Key:
        """It changes with any edit of the files that the record comes from."""
        (part, index), record = self.places[row], int(self.places.records[row])
        edition = self._edition(int(self.places.part_of[row]))
        if part.source in self.fetch.packs:
            (pieces,), inner = self.fetch(part.source, np.array([row])), self._inner(part.source)
            edition = hashed(edition, [(inner.cache_key(n).name, *cut) for n, *cut in pieces])
        number = int(self.places.key_numbers[row])
        return Key(b"%d %d %d %b" % (number, part.number, index, edition), record)

    def block_key(self) -> bytes:
        """As `cache_key`, but for all the records, and without a step for each."""
        places = self.places
        if self.fetch.packs:
            return hashed([self.cache_key(row).name for row in range(len(places))])
        parts = [(p.number, p.first_record, self._edition(n)) for n, p in enumerate(places.parts)]
        return hashed(places.key_numbers.tobytes(), parts)

    def _inner(self, route: Route) -> "Evaluation":
        """That of a pack's documents."""
        if route not in self._inners:
            _, fetch = self.fetch.packs[route]
            inner = Evaluation(self.siblings, fetch.places, fetch, self.memory, np.empty)
            self._inners[route] = inner
        return self._inners[route]

    def _edition(self, number: int) -> bytes:
        """Of one of the parts; empty if no edit would show."""
        if number not in self._editions:
            part = self.places.parts[number]
            is_packed = part.source in self.fetch.packs
            edition = (
                part.digest if is_packed else self.pipeline.source_at(part.source).edition(part)
            )
            self._editions[number] = b"" if edition is None else hashed(edition)
        return self._editions[number]

    def _where(self, rows: Array) -> tuple[Words, Words]:
        # Not by `records`, which change when a file is added or one piece is put into a concat.
        parts = np.concatenate([root_key(0, part.digest.hex()) for part in self.places.parts])
        return parts[self.places.part_of[rows]], self.places.indexes[rows].astype(np.uint64)

    def _name(self, identity: Identity) -> str:
        row, *lineage = identity
        part, index = self.places[row]
        if part.source in self.fetch.packs:
            return f"packed row {index}"
        (record,) = self.fetch(part.source, np.array([row]), lazy_at(self.pipeline, part.source))
        name = self.pipeline.source_at(part.source).describe(part, index, record)
        if not part.path and len(self.pipeline.sources()) > 1:
            name += f" of concat's dataset {'.'.join(map(str, part.source))}"
        return "".join(f"child {child} of " for child in reversed(lineage)) + name


def _as_measured(field: str, names: Sequence[Any], document: Any, length: int) -> dict[Any, Array]:
    fields = packable(document, field, names)
    if len(fields[field]) != length:
        raise SampleError(
            f"field {field!r} has {len(fields[field])} tokens, but had {length} when pack measured "
            "it. Make the stages before pack depend only on the sample and the seeded generators."
        )
    return fields


def _detached(made: Sequence[Label], sample: Any) -> Any:
    new = {name: a for name, a in new_arrays(sample, made).items() if a.flags.c_contiguous}
    return nested.detached(sample | dict.fromkeys(new)) | new if new else nested.detached(sample)


def _fields(family: list[tuple[Any, Any]]) -> Iterator[tuple[Label, Any]]:
    """The fields that a stage could only read, where `detached` has made each array its own."""
    for _, sample in family:
        if type(sample) is dict:
            yield from (item for item in sample.items() if type(item[0]) in (str, int))
        elif isinstance(sample, tuple):
            yield from enumerate(sample)
