"""How deep decoded values lie. A decoder's own limit differs with the stack that calls it."""

import itertools
import math
from typing import Any

from feedline.core.limits import NESTING
from feedline.formats.refusals import PastLimitError

_CONTAINERS = frozenset({dict, list, tuple})


def too_deep() -> PastLimitError:
    return PastLimitError(f"is nested {NESTING.refusal()}")


def refuse_deep(values: list[Any], limit: int, most_items: float = math.inf) -> None:
    """A flat list or dict is one level. `most_items` is for formats that can share a value."""
    for depth in itertools.count():
        if _CONTAINERS.isdisjoint(map(type, values)):
            return
        if depth == limit:
            raise too_deep()
        inner = [v.values() if type(v) is dict else v for v in values if type(v) in _CONTAINERS]
        if (most_items := most_items - sum(map(len, inner))) < 0:
            raise ValueError("its shared values stand for more items than it has bytes")
        values = list(itertools.chain.from_iterable(inner))
