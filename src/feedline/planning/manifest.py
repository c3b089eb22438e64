"""What the sources hold, learnt through requests so that the trainer need not see the files."""

import hashlib
import itertools
import logging
import operator
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.progress import with_progress
from feedline.core.settings import size_text
from feedline.order.keys import Words, root_key
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Scanned
from feedline.planning import scanning
from feedline.planning.exchange import ALONE, Team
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
        if len(self.parts) == 1 and len(records):
            return (self.parts[0],)
        numbers = self.numbers_holding(np.sort(records))  # Sorted ones are found much sooner.
        is_first = np.ones(len(numbers), bool)
        is_first[1:] = numbers[1:] != numbers[:-1]
        return tuple(map(self.parts.__getitem__, numbers[is_first].tolist()))

    def numbers_under(self, route: Route) -> list[int]:
        return [n for n, part in enumerate(self.parts) if part.source[: len(route)] == route]


def scan(pipeline: Pipeline, workers: Workers, limit: int | None, team: Team = ALONE) -> Manifest:
    """List the parts, then scan those of indexed sources in parallel.

    It is refused if that would download or unpack more than `limit` bytes.
    """
    listed = {
        route: [Part(os.fsencode(path), n, note=note, source=route) for n, (path, note) in found]
        for route, listing in scanning.listings(pipeline, workers, team).items()
        for found in [enumerate(listing)]
    }
    sources = pipeline.sources()
    indexed = [
        part for route, own in listed.items() if not sources[route].streaming for part in own
    ]
    found = _scan_parts(pipeline, workers, team, indexed, costly=limit is None)
    if unscanned := [n for n, result in enumerate(found) if isinstance(result, int)]:
        assert limit is not None
        costs = {indexed[n]: found[n] for n in unscanned}
        _refuse_past_limit(costs, limit)
        later = _scan_parts(pipeline, workers, team, list(costs), costly=True)
        for number, result in zip(unscanned, later, strict=True):
            found[number] = result
    parts, scanned, first_record = list[Part](), list[Scanned](), 0
    results, key_offsets = itertools.starmap(Scanned, found), dict[str, int]()
    for route, own in filter(operator.itemgetter(1), listed.items()):
        key_offset, is_stream = 0, sources[route].streaming
        if is_stream:
            namesakes = Counter[str]()
            scans: Sequence[Scanned] = [_unscanned(part, namesakes) for part in own]
        else:
            scans = sources[route].agreed(own, list(itertools.islice(results, len(own))))
            if (name := pipeline.main_part(route)) is not None:
                # A remix moves a named part's records, and they must still get the same draws.
                offset = (root_key(0, name).item() - first_record) % 2**64
                key_offset = key_offsets.setdefault(name, offset)
        for part, (count, digest, note, _, _) in zip(own, scans, strict=True):
            path, number = part.encoded_path, part.number
            parts.append(Part(path, number, first_record, count, digest, note, route, key_offset))
            first_record += count
        scanned += scans
        if not is_stream:
            _report_empty(parts[-len(own) :], sources[route].why_empty())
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


def _scan_parts(
    pipeline: Pipeline, workers: Workers, team: Team, parts: list[Part], *, costly: bool
) -> list[Any]:
    size = max(1, min(len(parts) // max(_SCAN_REQUESTS, team.world_size), _MAX_PARTS_IN_A_SCAN))
    if not costly and all(is_remote(part.path) for part in parts):
        size = max(size, _ASKED_AT_ONCE)
    groups = [tuple(group) for _, group in itertools.groupby(parts, lambda part: part.source)]
    groups = [g[i : i + size] for g in groups for i in range(0, len(g), size)]
    results = scanning.scans(pipeline, groups, costly, workers, team)
    found = list(with_progress(results, len(parts), "Indexing"))
    found.sort(key=lambda pair: (pair[0].source, pair[0].number))
    return [result for _, result in found]


def _unscanned(part: Part, namesakes: Counter[str]) -> Scanned:
    """A stream's file is known by its name, and by running checksums once it is open."""
    name = public_name(part.path).rpartition("/")[2]
    earlier = namesakes[name]
    namesakes[name] += 1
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
    if empty := [part for part in parts if not part.count and part.path]:
        message = f"There are no samples in {_first_of(empty)}. {advice}"
        if len(empty) == len(parts):
            raise FeedlineError(message)
        log.warning("%s", message)


def _first_of(parts: list[Part]) -> str:
    return shown(parts[0].path) + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
