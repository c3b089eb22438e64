"""The requests that list and scan files. A job's ranks share those for remote files.

A host's own disk may hold another copy than its neighbour's, so each rank looks there for itself.
"""

import functools
import hashlib
import logging
import os
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from feedline.code.digest import digest_of
from feedline.core.job_store import JobStore
from feedline.core.settings import size_text
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.request import Indexes, Listing, Part, Scan
from feedline.planning.exchange import Numbered, Pass, Team, answers, encoded, post, posted
from feedline.planning.workers import Workers
from feedline.stages.stage import Route
from feedline.storage.hub_names import is_hub
from feedline.storage.names import CLOUDS, is_web, public_name, scheme

_TIMEOUT = 900.0  # Seconds. One request may download many large files.
_MAX_AGE = 300.0  # Files may have come or gone since.
_MAX_POSTED_BYTES = 1 << 30  # Of indexes, compressed. The first rank's host holds them to the end.
_ENDPOINT = re.compile(r"(AWS|AZURE|GOOGLE|HF)_\w*(ENDPOINT|BASE_URL|ACCOUNT_NAME)\w*")
_LOOPBACK = re.compile(r"//(localhost\b|127\.|0\.0\.0\.0|\[::1\])")

log = logging.getLogger("feedline")


def listings(pipeline: Pipeline, workers: Workers, team: Team) -> dict[Route, list[Any]]:
    """Each source's paths and notes."""
    urls = {route: source.listed_names() for route, source in pipeline.sources().items()}
    shared = [r for r, names in urls.items() if team.store and names and _are_common(names)]
    own = sorted(urls.keys() - shared)
    found = dict(zip(own, workers.run(map(Listing, own)), strict=True))
    kind = _kind("list", pipeline, shared, [name for route in shared for name in urls[route]])
    requests = list(map(Listing, shared))
    work = Pass(kind, len(shared), requests.__getitem__, _TIMEOUT, _MAX_AGE, _if_public, _if_public)
    found |= {shared[number]: listing for number, listing in answers(work, workers, team)}
    return {route: found[route] for route in urls}


def scans(
    pipeline: Pipeline, groups: Sequence[Sequence[Part]], costly: bool, workers: Workers, team: Team
) -> Iterator[tuple[Part, Any]]:
    """Each part with what `Source.scan` says of it, in any order. A group is one request."""
    store, own, shared = team.store, list[Scan](), list[Scan]()
    for group in groups:
        is_shared = bool(store) and _are_common([part.path for part in group])
        (shared if is_shared else own).append(Scan(tuple(group), costly, is_shared))
    for scan, results in zip(own, workers.run(own), strict=True):
        yield from zip(scan.parts, results, strict=True)
    if store and shared:
        for number, (results, _) in _shared_scans(pipeline, shared, store, workers, team):
            yield from zip(shared[number].parts, results, strict=True)


def _shared_scans(
    pipeline: Pipeline, shared: list[Scan], store: JobStore, workers: Workers, team: Team
) -> Numbered:
    """The indexes go round too, or every host would scan each file when it first reads that."""

    def pack(done: list[Any]) -> Any:
        indexes = [index for _, some in done for index in some]
        names = [(name, is_small) for name, is_small, _ in indexes]
        if names and store.values.add(f"{(key := _key(store, names))} claims", 1) == 1:
            data = encoded(indexes)
            has_room = store.values.add(store.key("index bytes"), len(data)) <= _MAX_POSTED_BYTES
            post(store, key, data if has_room else b"")
        return [results for results, _ in done], names

    def unpack(plain: Any) -> list[Any]:
        results, names = plain
        key = _key(store, names := list(map(tuple, names)))
        if names and any(workers.run([Indexes(tuple(names))])) and store.values.check([key]):
            if indexes := posted(store, key):
                list(workers.run([Indexes((), tuple(map(tuple, indexes)))]))
            else:
                _warn_too_large()
        return [(each, ()) for each in results]

    routes = sorted({scan.parts[0].source for scan in shared})
    paths = [part.path for scan in shared for part in scan.parts]
    requests = hashlib.sha256(msgspec.msgpack.encode(shared)).hexdigest()
    kind = _kind(f"scan {requests}", pipeline, routes, paths)
    work = Pass(kind, len(shared), shared.__getitem__, _TIMEOUT, _MAX_AGE, pack, unpack)
    return answers(work, workers, team)


def _are_common(paths: Sequence[str]) -> bool:
    """Whether they name the same files on every host."""
    return all(scheme(path) in CLOUDS or is_web(path) or is_hub(path) for path in paths)


def _if_public(listed: list[Any]) -> list[Any] | None:
    """Whoever reaches the store can read and write it. So no secret goes in, and no command out."""
    paths = [path for listing in listed for path, _ in listing]
    is_public = _are_common(paths) and all(p.isascii() or p.isprintable() for p in paths)
    return listed if is_public and all(public_name(path) == path for path in paths) else None


def _kind(work: str, pipeline: Pipeline, routes: Sequence[Route], urls: Sequence[str]) -> str:
    if not routes:
        return ""
    sources = digest_of([pipeline.source_at(route) for route in routes], pipeline.run_name)
    endpoints = sorted(item for item in os.environ.items() if _ENDPOINT.fullmatch(item[0]))
    is_local = any(map(_LOOPBACK.search, [*urls, *(value for _, value in endpoints)]))
    return ascii((work, sources, pipeline.commits, endpoints, is_local and socket.gethostname()))


def _key(store: JobStore, names: list[Any]) -> str:
    """By their names, so that a later loader of the same files posts nothing more."""
    return store.key(f"indexes {hashlib.sha256(msgspec.msgpack.encode(names)).hexdigest()}")


@functools.cache
def _warn_too_large() -> None:
    log.warning(
        "This job's indexes take more than the %s that its ranks exchange, so each host scans the "
        "other files for itself. Run `feedline index` on them once, with --output, and pass its "
        "result as index=.",
        size_text(_MAX_POSTED_BYTES),
    )
