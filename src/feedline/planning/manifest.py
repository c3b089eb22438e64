"""What the sources hold, learnt through requests so that the trainer need not see the files."""

import hashlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.progress import with_progress
from feedline.core.settings import size_text
from feedline.order.keys import Words, root_key
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Listing, Part, Scan
from feedline.pipeline.source import Scanned
from feedline.planning.workers import Workers
from feedline.stages.stage import Route
from feedline.storage.files import is_remote, shown
from feedline.storage.names import public_name

# Many small files share a request, while few large ones are spread over all the workers.
_SCAN_REQUESTS = 64
_MAX_PARTS_IN_A_SCAN = 256
_ASKED_AT_ONCE = 32  # Remote files whose versions a worker asks for together.

log = logging.getLogger("feedline")


class Manifest:
    """Every source's parts, with their records numbered through the whole pipeline."""

    def __init__(self, parts: Sequence[Part], scanned: Sequence[Scanned]) -> None:
        self.parts = parts
        self.packed = [each.packed for each in scanned]
        self.former = [each.former for each in scanned]
        self.length = sum(part.count for part in parts)
        contents = b"".join(b"%d:%b" % (part.count, part.digest) for part in parts)
        self.digest = hashlib.sha256(contents).hexdigest()[:32]
        self._starts = np.array([part.first_record for part in parts], np.uint64)

    def numbers_holding(self, records: Words) -> Any:
        return np.searchsorted(self._starts, records, side="right") - 1

    def parts_holding(self, records: Words) -> tuple[Part, ...]:
        numbers = self.numbers_holding(np.sort(records))  # Sorted ones are found much sooner.
        is_first = np.ones(len(numbers), bool)
        is_first[1:] = numbers[1:] != numbers[:-1]
        return tuple(map(self.parts.__getitem__, numbers[is_first].tolist()))

    def numbers_under(self, route: Route) -> list[int]:
        return [n for n, part in enumerate(self.parts) if part.source[: len(route)] == route]


def list_parts(pipeline: Pipeline, workers: Workers) -> list[Part]:
    routes = list(pipeline.sources())
    return [
        Part(os.fsencode(path), number, note=note, source=route)
        for listing, route in zip(workers.run(map(Listing, routes)), routes, strict=True)
        for number, (path, note) in enumerate(listing)
    ]


def scan(pipeline: Pipeline, workers: Workers, limit: int | None) -> Manifest:
    """List the parts, then scan those of indexed sources in parallel.

    It is refused if that would download or unpack more than `limit` bytes.
    """
    listed = list_parts(pipeline, workers)
    is_stream = {route: bool(source.streaming) for route, source in pipeline.sources().items()}
    indexed = [part for part in listed if not is_stream[part.source]]
    found = _scan_parts(workers, indexed, costly=limit is None)
    if costs := {part: cost for part, cost in found.items() if isinstance(cost, int)}:
        assert limit is not None
        _refuse_past_limit(costs, limit)
        found |= _scan_parts(workers, list(costs), costly=True)
    for route, members in itertools.groupby(indexed, lambda part: part.source):
        own = list(members)
        scans = pipeline.source_at(route).agreed(own, [Scanned(*found[part]) for part in own])
        found.update(zip(own, scans, strict=True))
    parts, scanned, first_record = [], [], 0
    namesakes: Counter[tuple[Route, str]] = Counter()
    key_offsets: dict[str, int] = {}
    for part in listed:
        result = Scanned(*found[part]) if part in found else _unscanned(part, namesakes)
        count, digest, note = result.records, result.digest, result.note
        numbers = {"first_record": first_record, "count": count}
        if part in found and (name := pipeline.main_part(part.source)) is not None:
            # A remix moves a named part's records, and they must still get the same draws.
            if name not in key_offsets:
                key_offsets[name] = (root_key(0, name).item() - first_record) % 2**64
            numbers["key_offset"] = key_offsets[name]
        parts.append(msgspec.structs.replace(part, **numbers, digest=digest, note=note))
        scanned.append(result)
        first_record += count
    for route, group in itertools.groupby(parts, lambda part: part.source):
        if not is_stream[route]:
            _report_empty(list(group), pipeline.source_at(route).why_empty())
    return Manifest(parts, scanned)


def refuse_other_lengths(pipeline: Pipeline, manifest: Manifest) -> None:
    for route, source in pipeline.sources().items():
        if (count := source.live_count()) is not None:
            (old,) = (manifest.parts[n].count for n in manifest.numbers_under(route))
            if count != old:
                raise FeedlineError(
                    f"The dataset given to source had {old} samples, and now has {count}. The "
                    "order depends on that number: make a new loader, and call its set_epoch."
                )


def _scan_parts(workers: Workers, parts: list[Part], *, costly: bool) -> dict[Part, Any]:
    size = max(1, min(len(parts) // _SCAN_REQUESTS, _MAX_PARTS_IN_A_SCAN))
    if not costly and all(is_remote(part.path) for part in parts):
        size = max(size, _ASKED_AT_ONCE)
    groups = [tuple(group) for _, group in itertools.groupby(parts, lambda part: part.source)]
    scans = [Scan(g[i : i + size], costly) for g in groups for i in range(0, len(g), size)]
    results = itertools.chain.from_iterable(workers.run(scans))
    shown_results = with_progress(results, len(parts), "Indexing")
    return {part: result for result, part in zip(shown_results, parts, strict=True)}


def _unscanned(part: Part, namesakes: Counter[tuple[Route, str]]) -> Scanned:
    """A stream's file is known by its name, and by running checksums once it is open."""
    name = public_name(part.path).rpartition("/")[2]
    earlier = namesakes[part.source, name]
    namesakes[part.source, name] += 1
    text = f"{name}/{earlier}" if earlier else name
    return Scanned(0, hashlib.sha256(os.fsencode(text)).digest()[:16], part.note)


def _refuse_past_limit(costs: dict[Part, int], limit: int) -> None:
    if (total := sum(costs.values())) > limit:
        raise FeedlineError(
            f"Indexing {_first_of(list(costs))} would download or unpack {size_text(total)}, "
            f"more than the {size_text(limit)} that FEEDLINE_SCAN_LIMIT allows. Pass "
            "stream=True to read the files as they come; or run `feedline index` on them once, "
            "with --output, and pass its result as index=."
        )


def _report_empty(parts: list[Part], advice: str) -> None:
    if empty := [part for part in parts if part.path and not part.count]:
        message = f"There are no samples in {_first_of(empty)}. {advice}"
        if len(empty) == len(parts):
            raise FeedlineError(message)
        log.warning("%s", message)


def _first_of(parts: list[Part]) -> str:
    return shown(parts[0].path) + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
