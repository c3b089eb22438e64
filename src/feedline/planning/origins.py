"""Which records a request's samples were made of."""

from typing import Any

import numpy as np

from feedline.pipeline.request import Block, Chunk, Pull
from feedline.pipeline.source import place_records
from feedline.stages.origins import Origins, tagged


def origins_in(chunk: Chunk) -> list[Origins]:
    """For each of its rows. A packed row has those of its documents."""
    places = place_records(chunk.parts, chunk.records, chunk.passes, chunk.seed)
    packed = {}
    for packing in chunk.packings:
        documents = origins_in(packing.documents)
        rows = [sum((documents[n].records for n, _, _ in pieces), ()) for pieces in packing.rows()]
        packed[packing.pipeline] = iter(rows)
    return [
        Origins(next(packed[p.source]) if p.source in packed else ((p.source, p.path, index),))
        for p, index in map(places.__getitem__, range(len(places)))
    ]


def traced(samples: list[Any], request: Any, block: Block, block_size: int = 0) -> list[Any]:
    """A block's samples, each with its origins."""
    rows = np.frombuffer(block.origins, np.int32).tolist()
    if isinstance(request, Pull):
        first, part = request.blocks * block_size, request.part
        indexes = ((first + row) * request.stride + request.phase for row in rows)
        origins = [Origins(((part.source, part.path, index),)) for index in indexes]
    else:
        origins = list(map(origins_in(request).__getitem__, rows))
    return list(map(tagged, samples, origins))
