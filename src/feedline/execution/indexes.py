"""Carries indexes from one host's cache to another's."""

from typing import Any

from feedline.pipeline.request import Indexes, Scan
from feedline.pipeline.source import Source
from feedline.storage.cache import tables

_MAX_ANSWER_BYTES = 256 << 20


def scan(source: Source, request: Scan) -> Any:
    if not request.with_indexes:
        return source.scan(request.parts, costly=request.costly)
    with tables.noting() as used:
        results = source.scan(request.parts, costly=request.costly)
    indexes, room = [], _MAX_ANSWER_BYTES
    for name, table in sorted(used.items()):
        if (room := room - len(data := tables.serialise(table))) < 0:
            break
        indexes.append((*name, data))
    return results, indexes


def keep(request: Indexes) -> bool:
    with tables.together(ascii([name for name, _, _ in request.given])):
        for name, is_small, data in request.given:
            if table := tables.deserialise(data):
                tables.load_or_build(name, table.copy, is_small)
    return not all(tables.load(*name) is not None for name in request.wanted)
