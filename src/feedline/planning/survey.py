"""All that must be learnt before steps can be planned: the files, filters and lengths."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.progress import with_progress
from feedline.order.keys import Words, root_key
from feedline.pipeline.pipeline import Joined, Packed, Pipeline
from feedline.pipeline.request import Chunk, Measure, Packing, Part, Step
from feedline.planning.exchange import ALONE, Pass, Team, answers
from feedline.planning.manifest import Manifest
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import Fault, Policy
from feedline.stages.bucket import Buckets, ByLength
from feedline.stages.concat import Concatenation
from feedline.stages.measure import Keep
from feedline.stages.mix import Mixture
from feedline.stages.pack import CutRows, Rows, WholeRows
from feedline.stages.packed_rows import Census
from feedline.stages.reorder import Order, Span, keyed
from feedline.stages.shuffle import Shuffle, WindowedShuffle
from feedline.stages.stage import Route
from feedline.storage.names import is_remote

# These are part of the order, so they cannot follow a host's cache. See docs/indexes.md.
_LARGE_PACKED_SET = 4 << 30
_PACKED_WINDOW = 2 << 30

# Packed rows are numbered as records too, in ranges of their own beyond any real ones.
_FIRST_ROW, _ROWS_APART = 2**62, 2**48

_TRIED = 8  # Records of each part.
_MEASURE_REQUESTS = 64
_MIN_MEASURED_BLOCK, _MAX_MEASURED_BLOCK = 4, 256
_MAX_STORED_BLOCK, _STORED_BLOCK_BYTES = 8192, 2 << 20
_TIMEOUT_SECONDS = 60.0

log = logging.getLogger("feedline")


class Survey:
    """Makes the measuring passes, and holds the order of each indexed pipeline."""

    def __init__(
        self,
        pipeline: Pipeline,
        manifest: Manifest,
        workers: Workers,
        seed: int,
        policy: Policy,
        whole_samples: bool = False,
        team: Team = ALONE,
    ) -> None:
        self._team = team
        self.whole_samples = whole_samples  # Whether `bucket` runs stages that keep its field too.
        self.pipeline, self.manifest, self.seed, self.policy = pipeline, manifest, seed, policy
        # Remote reads are better begun a batch ahead, to overlap the work.
        self.reads_together = pipeline.reads_together and not (
            policy.is_shared or any(is_remote(part.path) for part in manifest.parts)
        )
        self.windowed: list[Route] = []
        self.packs: dict[Route, Rows] = {}
        self._measured: dict[Route, tuple[Order, Array]] = {}  # What is kept, and its lengths.
        self._packed_fields: dict[Route, tuple[str | int, ...]] = {}
        self.mixes: list[Mixture] = []
        self.orders: dict[Route, Order] = {}  # Of each indexed pipeline.
        for route, inner in sorted(pipeline.walk(), key=lambda pair: -len(pair[0])):
            if not inner.streaming:
                self.orders[route] = self._order(route, inner, workers)
        if pipeline.is_dealt and len(pipeline.sources()) > 1:
            self._try_fields(workers)

    def chunk(
        self, records: Words, passes: Words, steps: Sequence[Step] = (), *, tolerant: bool = False
    ) -> Chunk:
        stored = records[records < _FIRST_ROW] if self.packs else records
        parts, packings = self.manifest.parts_holding(stored), []
        for route, rows in self.packs.items():
            if (wanted := (records >= rows.first) & (records < rows.first + _ROWS_APART)).any():
                digest = rows.digest + self.manifest.digest.encode()
                parts += (Part(b"", 0, rows.first, rows.length or 0, digest, source=route),)
                documents, *sizes = rows.contents(records[wanted] - rows.first, passes[wanted])
                # In the first pass, since in any other they could have other lengths.
                chunk = self.chunk(documents, np.zeros_like(documents))
                fields = self._packed_fields[*route, 0]
                packings.append(Packing(route, fields, chunk, *(a.tobytes() for a in sizes)))
        return Chunk(
            parts=parts,
            seed=self.seed,
            records=records.tobytes(),
            passes=passes.tobytes(),
            tolerant=tolerant or self.policy.tolerant,
            windowed=tuple(self.windowed),
            steps=tuple(steps),
            packings=tuple(packings),
        )

    def _try_fields(self, workers: Workers) -> None:
        """A part with a small weight, or a late one, might not show a wrong field for hours.

        Remote parts are left out, since a few of their records can cost a large download.
        """
        tried = []
        for route, order in self.orders.items():
            part = self.pipeline.at(route)
            needed = [stage.needs for stage in part.sample_transforms if stage.needs is not None]
            if needed and not part.nested and order.length != 0:
                positions = np.arange(min(_TRIED, order.length or _TRIED), dtype=np.uint64)
                located = order.locate(positions, np.zeros_like(positions))
                chunk = self.chunk(*located, tolerant=True)
                if not any(is_remote(each.path) for each in chunk.parts):
                    tried.append((chunk, needed[0], len(positions)))
        blocks = workers.run(chunk for chunk, _, _ in tried)
        for (_, field, count), block in zip(tried, blocks, strict=True):
            lacking = [fault for fault in block.faults if fault.lacks == field]
            if len({fault.row for fault in lacking}) == count:
                raise FeedlineError(f"In {lacking[0].name}: {lacking[0].message}")

    def _order(self, route: Route, pipeline: Pipeline, workers: Workers) -> Order:
        order, stages = self._source_order(route, pipeline), pipeline.sample_order
        varies = any(inner.varies for inner in pipeline.nested)
        pairs = keyed(stages, self.seed, "order", self.pipeline.named(route))
        for number, (stage, key) in enumerate(pairs):
            lengths = None
            if isinstance(stage, Keep):
                known = self._by_parts(route, pipeline, stage, order)
                stage = known or self._measure(route, number, stage, order, workers)
                lengths = stage.lengths
            elif isinstance(stage, Shuffle) and not varies:
                stage = self._in_windows(route, stage, order) or stage
            varies = varies or stage.varies
            order = order.then(stage, key)
            if lengths is not None:
                self._measured[route] = (order, lengths)
                if isinstance(pipeline.batch, Buckets):  # Its plan shuffles and repeats batches.
                    mixer = root_key(self.seed, "bands") if Shuffle() in stages else None
                    return ByLength(order, lengths, pipeline.batch, mixer)
        return order

    def _source_order(self, route: Route, pipeline: Pipeline) -> Order:
        source = pipeline.source
        inner = [self.orders[*route, n] for n in range(len(pipeline.nested))]
        if isinstance(source, Joined):
            if not source.weights:
                return Concatenation(inner)
            self.mixes.append(Mixture(inner, source.weights, source.is_fixed))
            return self.mixes[-1]
        if isinstance(source, Packed):
            kept, lengths = self._measured[*route, 0]
            first = _FIRST_ROW + _ROWS_APART * len(self.packs)
            kind = WholeRows if source.pack.whole else CutRows
            self.packs[route] = rows = kind(inner[0], kept.records(), lengths, source.pack, first)
            if isinstance(rows, WholeRows) and source.pipeline.varies:
                rows.key = root_key(self.seed, f"rows {self.pipeline.named(route)}")
            if rows.too_long:
                message = "%d documents are longer than a row, and get too_long=%r."
                log.warning(message, rows.too_long, source.pack.too_long)
            return rows
        parts = [self.manifest.parts[n] for n in self.manifest.numbers_under(route)]
        return Span(parts[0].first_record, sum(part.count for part in parts))

    def _by_parts(self, route: Route, pipeline: Pipeline, keep: Keep, before: Order) -> Keep | None:
        """What measuring would find, if each part has its own value, as a class's folder has."""
        *filters, (_, after) = keep.tests
        if filters or pipeline.nested or not keep.measurer.only_compares:
            return None
        first = self.manifest.parts[self.manifest.numbers_under(route)[0]]
        field = pipeline.source_at(()).field_of_parts(first)
        if field is None or field != keep.measurer.field:
            return None
        if not all(stage.keeps(field) for stage in pipeline.sample_transforms[:after]):
            return None
        parts = self.manifest.numbers_holding(before.records())
        positions = np.arange(len(parts), dtype=np.uint64)
        return replace(keep, positions=positions, lengths=parts.astype(float))

    def _measure(
        self, route: Route, stage: int, keep: Keep, before: Order, workers: Workers
    ) -> Keep:
        length, measurer = before.length or 0, keep.measurer
        field = None if self.whole_samples else measurer.field
        size = min(length // _MEASURE_REQUESTS, self._largest_block(keep, field))
        starts = range(0, length, size := max(_MIN_MEASURED_BLOCK, size))

        def request(number: int) -> Measure:
            positions = np.arange(
                starts[number], min(starts[number] + size, length), dtype=np.uint64
            )
            first_pass = np.zeros_like(positions)
            records = before.locate(positions, first_pass)[0]
            return Measure(self.chunk(records, first_pass), route, stage, field)

        settings = (self.seed, self.policy.tolerant, route, stage, field)
        kind = f"{starts} {self.manifest.digest} {before} {settings}"
        work = Pass(kind, len(starts), request, _TIMEOUT_SECONDS)
        blocks, columns = answers(work, workers, self._team), {}
        if not self._team.rank:
            blocks = with_progress(blocks, len(starts), "Measuring")
        for number, plain in blocks:  # Those of other ranks are plain lists.
            columns[number], _, faults, *_ = plain
            self.policy.report(map(Fault._make, faults), "Left out")
        kept, lengths, census = [np.empty(0, np.uint64)], [np.empty(0)], Census()
        for number, start in enumerate(starts):
            rows, values, fields = columns.pop(number)
            rows, values = np.frombuffer(rows, "<u8"), np.frombuffer(values, "<f8")
            census.add(fields)
            used = values > 0 if measurer.drops_empty else slice(None)
            kept.append(rows[used] + np.uint64(start))
            lengths += [values[used]] if measurer.has_lengths else []
        positions = np.concatenate(kept)
        self._packed_fields[route] = measurer.packed_fields(census, len(positions))
        if length and not len(positions):
            log.warning("None of %d samples is kept. Check what your filter returns.", length)
        found = np.concatenate(lengths) if measurer.has_lengths else None
        return replace(keep, tests=(), positions=positions, lengths=found)

    def _largest_block(self, keep: Keep, field: str | int | None) -> int:
        """Where a field of small records is only read, as in a manifest, requests are the cost."""
        if field is None or any(after for _, after in keep.tests[:-1]):
            return _MAX_MEASURED_BLOCK
        inside = [inner for _, inner in self.pipeline.for_field(field).walk()]
        if any(inner.sample_transforms or inner.pack for inner in inside):
            return _MAX_MEASURED_BLOCK
        most = _MAX_STORED_BLOCK
        for part in filter(lambda part: part.count, self.manifest.parts):
            size = self.pipeline.source_at(part.source).stored_size(part)
            most = min(most, part.count * _STORED_BLOCK_BYTES // size if size else 0)
        return max(most, _MAX_MEASURED_BLOCK)

    def _in_windows(self, route: Route, stage: Shuffle, before: Order) -> WindowedShuffle | None:
        numbers = self.manifest.numbers_under(route)
        packed = sum(self.manifest.packed[n] for n in numbers)
        window = stage.window_files
        if window is None and packed > _LARGE_PACKED_SET:
            window = max(2, _PACKED_WINDOW * len(numbers) // packed)
            log.info("These files are compressed, so they are shuffled %d at a time.", window)
        if window is None or not before.length or any(r[: len(route)] == route for r in self.packs):
            return None
        by_file = None
        if isinstance(before, Span):
            sizes = np.array([self.manifest.parts[n].count for n in numbers])
        else:  # Other stages have chosen among the records, so their files must be looked up.
            files = self.manifest.numbers_holding(before.records())
            by_file, sizes = np.argsort(files, kind="stable").astype(np.uint64), np.bincount(files)
        self.windowed.append(route)
        return WindowedShuffle(window, np.cumsum([0, *sizes[sizes > 0]]).astype(np.uint64), by_file)
