"""One rank's batches from a position on, through every later epoch."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from feedline.loader.state import Position
from feedline.pipeline.planner import Plan
from feedline.pipeline.request import Answer, Request, Run

# Lone samples travel in blocks that are worth a round trip, yet neither slow nor large.
_BLOCK_SECONDS = 0.02
_BLOCK_BYTES = 4 << 20
_MAX_BLOCK = 1024


def batches(run: Run, whole: Plan, start: Position) -> Iterator[Any]:
    return map(operator.attrgetter("value"), run(_requests(whole, start, lambda: 1)))


def samples(run: Run, whole: Plan, start: Position) -> Iterator[Any]:
    block = 1

    def current_block() -> int:
        return block

    for answer in run(_requests(whole, start, current_block)):
        block = _next_block(answer)
        yield from answer.value


def _requests(whole: Plan, start: Position, block: Callable[[], int]) -> Iterator[Request]:
    # Running on into the next epoch keeps the workers busy across the boundary.
    plan = whole.through(start.samples)
    yield from plan.requests(start.epoch, start.samples // plan.global_size, block)
    if whole.steps:
        for epoch in itertools.count(start.epoch + 1):
            yield from whole.requests(epoch, 0, block)


def _next_block(answer: Answer) -> int:
    count = len(answer.value)
    fullness = max(answer.seconds / _BLOCK_SECONDS, answer.size / _BLOCK_BYTES, 1 / 4)
    return max(1, min(int(count / fullness), _MAX_BLOCK))
