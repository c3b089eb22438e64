"""Where a request's records come from: places in indexed parts, or the next blocks of a file."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from feedline.code import inputs
from feedline.core import nested, timing
from feedline.core.buffers import Array
from feedline.execution.block_bytes import AT_ONCE, Meter
from feedline.execution.caches import Key, Memory, hashed
from feedline.execution.evaluation import Fetch, Pieces, documents_of
from feedline.execution.handles import lazy_at
from feedline.execution.readers import Cursor, Readers, replay_error
from feedline.execution.siblings import Siblings, keyed_transforms, split
from feedline.formats.slices import Records, Slices
from feedline.order.keys import derive, root_key
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Block, Chunk, Packing, Pull
from feedline.pipeline.source import Places, place_records
from feedline.stages.bad_samples import Fault
from feedline.stages.stage import NO_FIELDS, Fields, Route
from feedline.storage.cache.mapped import surviving
from feedline.storage.files import is_remote, shown


class IndexedRecords(Fetch):
    """The records of one request, each fetched once though a bad sample makes a second try."""

    def __init__(self, siblings: Siblings, chunk: Chunk, max_bytes: int | None = None) -> None:
        self._siblings, self._pipeline = siblings, siblings.pipeline
        self._chunk, self._max_bytes = chunk, max_bytes
        self.packs: dict[Route, tuple[Packing, IndexedRecords]] = {
            packing.pipeline: (packing, IndexedRecords(siblings, packing.documents))
            for packing in chunk.packings
        }
        self._started: dict[tuple[Route, bytes, Fields], Future[Any]] = {}
        self._fetched: dict[tuple[Route, bytes, Fields], Any] = {}

    @functools.cached_property
    def places(self) -> Places:  # type: ignore[override]
        chunk = self._chunk
        return place_records(chunk.parts, chunk.records, chunk.passes, chunk.seed)

    def start(self, threads: ThreadPoolExecutor, rows: Array) -> None:
        """Begin the remote reads for some rows."""
        for route, (_, documents) in self.packs.items():
            pieces = self._pieces[route]
            documents.start(threads, documents_of(pieces.get(row, []) for row in rows.tolist()))
        if not self._remote:
            return
        leads, group_of = self._groups
        for group, own in split(rows, group_of[self.places.part_of[rows]]):
            if group in self._remote:
                lazy = lazy_at(self._pipeline, route := leads[group])
                future = threads.submit(self._fetch, route, own, lazy)
                self._started[route, own.tobytes(), lazy] = future

    @functools.cached_property
    def _groups(self) -> tuple[list[Route], Array]:
        return self._siblings.groups(self._chunk.parts)

    @functools.cached_property
    def _remote(self) -> set[int]:
        """The groups that have remote parts."""
        parts = enumerate(self._chunk.parts)
        return {self._groups[1].item(n) for n, part in parts if is_remote(part.path)}

    @functools.cached_property
    def _pieces(self) -> dict[Route, dict[int, Pieces]]:
        """The records of each pack, by their rows."""
        parts, part_of = self.places.parts, self.places.part_of
        numbers = {part.source: number for number, part in enumerate(parts)}
        rows = {route: np.flatnonzero(part_of == numbers[route]).tolist() for route in self.packs}
        return {
            route: dict(zip(rows[route], packing.rows(), strict=True))
            for route, (packing, _) in self.packs.items()
        }

    def __call__(self, route: Route, rows: Array, lazy: Fields = NO_FIELDS) -> Any:
        if route in self.packs:
            return [self._pieces[route][row] for row in rows.tolist()]
        if (key := (route, rows.tobytes(), lazy)) not in self._fetched:
            future = self._started.pop(key, None)
            self._fetched[key] = future.result() if future else self._fetch(route, rows, lazy)
        return self._fetched[key]

    def confirm(self, route: Route) -> None:
        self._pipeline.source_at(route).confirm(p for p in self.places.parts if p.source == route)

    def let_go(self) -> None:
        self._fetched.clear()

    def _fetch(self, route: Route, rows: Array, lazy: Fields) -> Any:
        is_windowed = any(route[: len(outer)] == outer for outer in self._chunk.windowed)
        places = self.places.select(rows, is_windowed, self._max_bytes, lazy)
        # Here too, since this may run in a thread of its own and its result is kept.
        return surviving(functools.partial(self._pipeline.source_at(route).fetch, places))


class PulledRecords(Fetch):
    """Blocks of a stream. If a cache knows one's size and checksum, the file may stay closed."""

    def __init__(self, pipeline: Pipeline, pull: Pull, readers: Readers, memory: Memory) -> None:
        part, source = pull.part, pipeline.source_at(pull.part.source)
        block_size = source.stream_settings.block_size
        AT_ONCE.set(pull.at_once)
        if part.source not in readers.meters:
            readers.meters[part.source] = Meter(source.stream_settings)
        self._meter = readers.meters[part.source]
        stages = [
            keyed
            for depth in range(len(part.source) + 1)
            for keyed in keyed_transforms(pipeline, part.source[:depth], pull.seed)
        ]
        caches = [memory.cache(*s.kept_under, key) for s, key in stages if s.kept_under]
        file = root_key(part.number, f"file {pipeline.named(part.source)}")
        if any(stage.goes_by_place for stage, _ in stages):
            # A split goes by place, so a reader that shuffles must do so alike in every run.
            key, source = root_key(0, part.digest.hex()).item(), source.in_epoch(0)
        else:
            epoch = 0 if caches else pull.pass_number
            key = derive(root_key(pull.seed, "reader"), epoch, file).item()
            source = source.in_epoch(epoch) if epoch else source  # The user may have set one.
        self._part, self._read = part, functools.partial(readers.read, source, pull, key)
        self._records: Records | None = None
        self._earlier: list[Cursor] = []  # After each block but the last.
        self.checksum: int
        self._purpose = source.purpose()
        cursor = (pull.stride, pull.phase, block_size, pull.blocks, pull.checksum)
        edition = source.edition(part) if caches else None
        keys = [Key(hashed(part.source, part.number, edition, cursor))]
        if not (known := caches and caches[0].recall(keys)[0]):
            with contextlib.ExitStack() as stack:  # The reader comes before all of them.
                for cache in caches:
                    stack.enter_context(cache.making())
                if edition is None:
                    inputs.note_unknown(inputs.UNDATED)
                known = self._outline()
            if caches:
                caches[0].remember(keys, [known])
        size, self.checksum, *mark = known
        self.mark = tuple(mark)
        self.is_last = size < block_size * (len(self._earlier) + 1)
        self._cuts = [(n * block_size, c.checksum, c.mark) for n, c in enumerate(self._earlier, 1)]
        indexes = (pull.blocks * block_size + np.arange(size)) * pull.stride + pull.phase
        self.places = Places(
            parts=(part,),
            part_of=np.zeros(size, int),
            indexes=indexes,
            records=derive(file, indexes.astype(np.uint64)),
            passes=np.full(size, pull.pass_number, np.uint64),
            seed=pull.seed,
        )

    def __call__(self, route: Route, rows: Array, lazy: Fields = NO_FIELDS) -> Records:
        if self._records is None and self._outline()[1] != self.checksum:
            raise replay_error(shown(self._part.path))
        assert self._records is not None
        if isinstance(self._records, Slices):
            return self._records[rows]
        return [self._records[row] for row in rows.tolist()]

    def answer(self, prepare: Callable[[Array], Block], is_whole: bool) -> Block:
        """The block's samples. Until their size is known, they are prepared a few at a time."""
        rows = np.arange(len(self.places))
        if is_whole or not len(rows):
            block = prepare(rows)
        else:
            pieces = self._meter.pieces(len(rows), lambda a, b: prepare(rows[a:b]), self._part)
            block = _joined(list(pieces))
        return block._replace(
            checksum=self.checksum, is_last=self.is_last, mark=self.mark, cuts=self._cuts
        )

    def _outline(self) -> tuple[int, ...]:
        start = perf_counter()
        self._records, (*self._earlier, cursor) = self._read()
        timing.record(*self._purpose, start)
        return len(self._records), cursor.checksum, *cursor.mark


def _joined(pieces: list[Block]) -> Block:
    if len(pieces) == 1:
        return pieces[0]
    samples: list[Any] = []
    faults: list[Fault] = []
    origins = b"".join(piece.origins for piece in pieces)
    while pieces:  # Each is let go of once it is copied.
        piece, before = pieces.pop(0), len(samples)
        faults += [f if f.gap is None else f._replace(gap=f.gap + before) for f in piece.faults]
        samples += nested.rows(piece.columns, piece.size, own=True)
    return Block(samples, len(samples), faults, origins=origins)
