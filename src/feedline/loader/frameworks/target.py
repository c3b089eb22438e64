"""What a loader needs of a framework: a batch of NumPy arrays as its tensors, on its device."""

import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.nested import inside, like_tuple
from feedline.planning.plan import Plan, Position

Arrival = Callable[[], Any]  # Gives the batch, or raises, in the thread that will use it.


class Target:
    """Where batches go. This one leaves them as they are.

    A large array lies in a slot that is written again once the array is gone. So whatever shares
    its memory, or is still copying from it, must hold a reference to the array.
    """

    def begin(self, plan: Plan) -> None:
        """Learn whose batches will come."""

    def send(self, batch: Any, step: Position) -> Arrival:
        """Start a batch on its way, without waiting for a device. All ranks have one `step`."""
        return lambda: batch


def imported(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FeedlineError(
            f"{user} needs {module}, which cannot be imported ({error}). Install it with "
            f"`pip install {module}`."
        ) from error


def each_array(value: Any, convert: Callable[[Array, str], Any], path: str = "") -> Any:
    """Replace each array by `convert(array, its name for a message)`."""
    if isinstance(value, np.ndarray):
        return convert(value, f"field {path!r}" if path else "the batch")
    if isinstance(value, dict):
        return {name: each_array(item, convert, inside(path, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [each_array(item, convert, inside(path, i)) for i, item in enumerate(value)]
        return like_tuple(value, items) if isinstance(value, tuple) else items
    return value


def no_such_type(framework: str, array: Array, name: str) -> FeedlineError:
    return FeedlineError(
        f"{framework} has no type for {name}, an array of {array.dtype}. Convert it with map."
    )


def copier() -> ThreadPoolExecutor:
    """A thread for copies, which release the GIL. It starts when used, and ends when dropped."""
    return ThreadPoolExecutor(1, "feedline-copy")
