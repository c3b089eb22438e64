"""Lists and arrays that all runs of an iterable share, such as a function's global list of files.

If one run shuffled or emptied such a list, the next would depend on which worker it ran on.
"""

import contextlib
import copy
import operator
from typing import Any

import numpy as np

from feedline.code.generators import held_by
from feedline.core.errors import FeedlineError

_HEAD = 64  # The items that are compared after each block, and copied of a large array.
_MAX_COPIED = 4 << 20


class SharedLists:
    """As they were when a run began. A cache may still grow, and a buffer be filled again."""

    def __init__(self, obj: object) -> None:
        found = held_by(obj, lambda value: type(value) in (list, np.ndarray))
        self._copies = [(value, _copied(value)) for value in found if _may_change(value)]

    def refuse_changes(self, name: str) -> None:
        for now, old in self._copies:
            if len(now) < len(old) or (_has_other_head(now, old) and _is_shuffled(now, old)):
                raise FeedlineError(
                    f"{name} has shuffled or shortened a {type(now).__name__} that outlasts it, "
                    f"which began with {old[:2]!r:.80}. Its other shards, lanes and epochs would "
                    "see that on some workers only, and lose or repeat samples. Change a copy."
                )


def _may_change(value: Any) -> bool:
    if type(value) is list:
        return bool(value)
    is_cheap = value.ndim == 1 or (value.ndim and value.nbytes <= _MAX_COPIED)
    return bool(is_cheap and value.flags.writeable)


def _copied(value: Any) -> Any:
    is_large = type(value) is np.ndarray and value.nbytes > _MAX_COPIED
    return copy.copy(value[:_HEAD] if is_large else value)


def _has_other_head(now: Any, old: Any) -> bool:
    if type(now) is list:
        return any(map(operator.is_not, now, old[:_HEAD]))
    return bool(now[:_HEAD].tobytes() != old[:_HEAD].tobytes())


def _is_shuffled(now: Any, old: Any) -> bool:
    """Not if it is sorted, which gives the same however often it is done."""
    if type(now) is list:
        with contextlib.suppress(TypeError, ValueError):
            if now == sorted(now):
                return False
        return sorted(map(id, now)) == sorted(map(id, old))
    with contextlib.suppress(TypeError, ValueError):  # Its objects may have no order.
        if len(old) < len(now):
            return len(np.unique(old)) == _HEAD and bool(np.isin(old, now).all())
        is_mask = len(np.unique(old)) <= 2  # A buffer for one holds the same values each time.
        return not is_mask and np.array_equal(np.sort(old, None), np.sort(now, None))
    return False
