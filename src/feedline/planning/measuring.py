"""A measuring pass, which ranks share. Those of one host or one service also meet in the cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.core.progress import with_progress
from feedline.pipeline.request import Block, Measure
from feedline.planning.exchange import Numbered, Pass, Team, answers
from feedline.planning.workers import Workers
from feedline.stages.bad_samples import Fault

_PATIENCE_SECONDS = 60.0


def measured(
    request: Callable[[int], Measure], starts: range, workers: Workers, team: Team, kind: str
) -> Numbered:
    """Each block's number and answer, in any order. `kind` is all else that decides them."""
    work = Pass(f"{starts} {kind}", len(starts), request, _packed, _unpacked, _PATIENCE_SECONDS)
    blocks = answers(work, workers, team)
    return blocks if team.rank else with_progress(blocks, len(starts), "Measuring")


def _packed(blocks: list[Block]) -> list[Any]:
    return [
        (rows.astype("<i8").tobytes(), lengths.astype("<f8").tobytes(), census, block.faults)
        for block in blocks
        for rows, lengths, census in [block.columns]
    ]


def _unpacked(plain: list[Any]) -> Iterator[Block]:
    for rows, lengths, census, faults in plain:
        columns = np.frombuffer(rows, "<i8"), np.frombuffer(lengths, "<f8"), census
        yield Block(columns, len(columns[0]), list(map(Fault._make, faults)))
