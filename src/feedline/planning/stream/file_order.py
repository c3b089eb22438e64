"""A stream's files: which of them a lane gets in a pass, and the request for each block."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.execution.block_bytes import stream_memory
from feedline.execution.readers import Cursor
from feedline.order.keys import derive, root_key
from feedline.order.permutation import permute
from feedline.pipeline.pipeline import Joined, Pipeline, Unrolled
from feedline.pipeline.request import Block, Part, Pull, Request
from feedline.pipeline.source import Source
from feedline.planning.origins import traced
from feedline.planning.stream.dealt import Deal
from feedline.planning.survey import Survey
from feedline.stages.flow import PassId
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Route
from feedline.stages.take import Skip, Take
from feedline.storage.files import is_pipe, shown
from feedline.storage.names import UNKNOWN_SIZE

_DEALT_AT_ONCE = 1024
_ENDLESS = 2**62
_MIX_OPEN_LIMIT = 512  # A process may usually have 1,024 files open.
# A request for small blocks costs more than to read one, so it asks for several.
_REQUEST_BLOCKS, _REQUEST_BYTES, _ALL_REQUESTS_BYTES = 32, 2 << 20, 32 << 20


class FileOrder:
    """All the files under one pipeline, numbered through its sources."""

    def __init__(self, survey: Survey, deal: Deal, route: Route) -> None:
        pipeline, lanes, self.traces = survey.pipeline.at(route), deal.lanes, deal.traces
        assert pipeline.streaming is not None
        self.survey, self.lanes, self.open_files = survey, lanes, pipeline.streaming.open_files
        self.is_shuffled = Shuffle() in pipeline.sample_order
        # Which block was ready first must not decide what is held out, or left to another rank.
        stages = (stage for _, inner in survey.pipeline.walk() for stage in inner.order)
        is_counted = not self.is_shuffled and any(isinstance(s, Take | Skip) for s in stages)
        self.is_ordered = survey.policy.ordered or is_counted or deal.shares_lanes
        self.key = root_key(survey.seed, f"stream {survey.pipeline.named(route)}")
        self.last_pass = 0  # The furthest that has been asked for.
        each = 2 * deal.rank_lanes  # The next files are opened early.
        of_all_parts = min(each * _open_files(survey.pipeline), _MIX_OPEN_LIMIT)
        self._open_limit = max(each * self.open_files, of_all_parts)
        room = min(_ALL_REQUESTS_BYTES, stream_memory() // 64)
        self.request_bytes = min(_REQUEST_BYTES, room // self._open_limit)
        self.blocks_taken = 0  # Requests grow with it, so a short run reads little ahead.
        self._sources = self._find_sources(pipeline, route)
        self._starts = [0, *itertools.accumulate(len(files) for _, files in self._sources)]
        # With fewer files than lanes, each lane reads them all and keeps its share of the records.
        self._stride = lanes if self._starts[-1] < lanes else 1
        self._lane_files = -(-self._starts[-1] * self._stride // lanes)  # Of the fullest lane.
        self._is_divided = deal.shares_lanes or self._stride > 1

    def deal(self, lane: int, pass_id: PassId, dealt: int) -> Iterator[int]:
        """The numbers of a lane's files after the first `dealt`, in the order of their opening."""
        count, key = self._starts[-1], derive(self.key, pass_id.pass_number, 0)
        step = self.lanes // self._stride
        first = (lane + pass_id.turn) % step
        for start in range(first + dealt * step, count, _DEALT_AT_ONCE * step):
            stop = min(start + _DEALT_AT_ONCE * step, count)
            slots = np.arange(start, stop, step, dtype=np.uint64)
            yield from (permute(slots, count, key) if self.is_shuffled else slots).tolist()

    def request(
        self, file: int, lane: int, pass_id: PassId, cursor: Cursor, workers: int
    ) -> Request:
        route, files, number = self._find(file)
        self.last_pass = max(self.last_pass, pass_id.pass_number)
        phase = (lane + pass_id.turn - file) % self._stride
        if isinstance(files, range):
            return self._run(route, files, number, phase, pass_id)
        part = self.survey.manifest.parts[files[number]]
        source = self.survey.pipeline.source_at(route)
        if self._lane_files > self.open_files:
            records = cursor.blocks * source.stream_settings.block_size * self._stride
            source.refuse_endless(part, records, self._lane_files)
        wanted = min(_REQUEST_BLOCKS, 1 + self.blocks_taken // self._open_limit)
        return Pull(
            part=part,
            seed=self.survey.seed,
            pass_number=pass_id.pass_number,
            stride=self._stride,
            phase=phase,
            blocks=cursor.blocks,
            checksum=cursor.checksum,
            mark=cursor.mark,
            open_limit=self._open_limit,
            is_divided=self._is_divided,
            at_once=max(1, min(workers, self.open_files, self._lane_files)),
            most_blocks=wanted if self._is_only_read(source, part) else 1,
            most_bytes=self.request_bytes,
        )

    def traced(self, samples: list[Any], request: Request, block: Block) -> list[Any]:
        if not isinstance(request, Pull):
            return traced(samples, request, block)
        source = self.survey.pipeline.source_at(request.part.source)
        return traced(samples, request, block, source.stream_settings.block_size)

    def name(self, file: int) -> str:
        _, files, number = self._find(file)
        if isinstance(files, range):
            return f"the samples from {files[number]} on"
        return shown(self.survey.manifest.parts[files[number]].path)

    def _is_only_read(self, source: Source, part: Part) -> bool:
        """Whether to read on in it runs no stage or code of the user's, and waits for no writer."""
        holders = (self.survey.pipeline.at(part.source[:n]) for n in range(len(part.source) + 1))
        if self.survey.policy.is_shared or any(each.sample_transforms for each in holders):
            return False
        # A named pipe has no size, and cannot be read again to find an error's own block.
        is_piped = is_pipe(part.path) or source.stored_size(part) == UNKNOWN_SIZE
        return source.reads_together and not (source.may_vary or is_piped)

    def _find(self, file: int) -> tuple[Route, Sequence[int], int]:
        source = bisect.bisect_right(self._starts, file) - 1
        return *self._sources[source], file - self._starts[source]

    def _find_sources(self, pipeline: Pipeline, route: Route) -> list[tuple[Route, Sequence[int]]]:
        """Each source's files: a list of its parts, or a range of where its runs start."""
        if isinstance(pipeline.source, Joined):
            inner = enumerate(pipeline.nested)
            return [source for n, part in inner for source in self._find_sources(part, (*route, n))]
        if isinstance(pipeline.source, Unrolled):
            length = self.survey.orders[*route, 0].length
            length = _ENDLESS if length is None else length
            size = min(
                pipeline.source.streaming.block_size, length // self.lanes // self.open_files
            )
            return [((*route, 0), range(0, length, max(1, size)))]
        return [(route, self.survey.manifest.numbers_under(route))]

    def _run(self, route: Route, runs: range, number: int, phase: int, pass_id: PassId) -> Request:
        start, stop = runs[number], min(runs[number] + runs.step, runs.stop)
        positions = np.arange(start + phase, stop, self._stride, dtype=np.uint64)
        if not len(positions):
            return self.survey.chunk(positions, positions)
        if self.is_shuffled:  # Indexed data need not settle for shuffling whole runs.
            numbers = (n for n in self.survey.pipeline.named(route) if isinstance(n, int))
            key = derive(self.key, pass_id.pass_number, 1, *numbers)
            positions = permute(positions, runs.stop, key)
        passes = np.full_like(positions, pass_id.pass_number)
        return self.survey.chunk(
            *self.survey.orders[route].locate(positions, passes), tolerant=True
        )


def _open_files(pipeline: Pipeline) -> int:
    """How many a lane has open at once. The parts of a mix are read side by side."""
    own = pipeline.streaming.open_files if pipeline.streaming else 0
    inner = list(map(_open_files, pipeline.nested))
    return sum(inner) if pipeline.is_mix else max([own, *inner])
