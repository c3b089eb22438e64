"""Compares a service's batches with those of workers on this machine, byte for byte."""

import itertools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.progress import with_progress
from feedline.core.text import counted
from feedline.loader.loader import Loader
from feedline.service.net.listener import Address
from feedline.tools.pipelines import load_pipeline
from feedline.tools.terminal import say, unsigned

_END = object()


class DifferenceError(FeedlineError):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(f"Step {step} differs: {what}.")
        self.step = step


def run_verify(pipeline: str, service: str, steps: int, timeout: float | None) -> None:
    Address.parse(service)  # Before the user's script, which may be slow to import.
    data = load_pipeline(pipeline)
    # Not `workers=0`, whose hash seed is this process's own. One rank gets every sample.
    options: dict[str, Any] = {"rank": 0, "world_size": 1}
    with (
        Loader(data, **options) as here,
        Loader(data, service=service, service_timeout=timeout, **options) as there,
    ):
        try:
            count, is_whole = compare(here, there, steps)
        except DifferenceError as error:
            raise FeedlineError(f"{error} {_likely_cause(here, error.step)}") from None
    if count == 0:
        raise FeedlineError(f"{pipeline} gives no batches, so nothing was compared.")
    extent = "all of the first epoch" if is_whole else "the start of the first epoch"
    say(f"Same bytes here and from {service}: {counted(count, 'step')}, {extent}.")


def compare(here: Iterable[Any], there: Iterable[Any], steps: int) -> tuple[int, bool]:
    """How many steps were the same, and whether both sides ended there."""
    # The service first, so that a wrong address shows before any long scan here.
    pairs = itertools.zip_longest(there, here, fillvalue=_END)
    # One step further than asked, only to see whether it is there.
    for step in with_progress(range(steps + 1), steps + 1, "Comparing"):
        theirs, ours = next(pairs, (_END, _END))
        if ours is _END and theirs is _END:
            return step, True
        if theirs is _END:
            raise DifferenceError(step, "the service's epoch has ended, and the local one has not")
        if ours is _END:
            raise DifferenceError(step, "the local epoch has ended, and the service gives more")
        if step < steps and (found := difference(ours, theirs)):
            raise DifferenceError(step, found)
    return steps, False


def difference(ours: Any, theirs: Any, path: str = "batch") -> str | None:
    """The first place where two batches differ. NaN equals itself, and 0.0 is not -0.0."""
    if (kind := _kind(ours)) != (their_kind := _kind(theirs)):
        return _contrast(path, kind, their_kind)
    if isinstance(ours, dict | list | tuple):
        keys = ours if isinstance(ours, dict) else range(len(ours))
        found = (difference(ours[key], theirs[key], f"{path}[{key!r}]") for key in keys)
        return next(filter(None, found), None)
    if isinstance(ours, np.ndarray) and ours.ndim:
        return _array_difference(ours, theirs, path)
    if _content(ours) == _content(theirs):
        return None
    if isinstance(ours, str | bytes):
        ours, theirs = unsigned(ours), unsigned(theirs)
        if ours == theirs:
            return f"{path} is {ours!r} on both sides, but with another query or password"
        pairs = enumerate(itertools.zip_longest(ours, theirs))
        start = next(place for place, (one, other) in pairs if one != other)
        span = slice(start, start + 20)
        return _contrast(f"{path}[{start}:{span.stop}]", repr(ours[span]), repr(theirs[span]))
    return _contrast(path, str(ours), str(theirs))


def _array_difference(ours: np.ndarray, theirs: np.ndarray, path: str) -> str | None:
    one, other = ours.tobytes(), theirs.tobytes()
    if one == other:
        return None
    changed = np.frombuffer(one, np.uint8) != np.frombuffer(other, np.uint8)
    changed = changed.reshape(ours.size, -1).any(axis=1)
    first = np.unravel_index(changed.argmax(), ours.shape)
    place = f"{path}[{', '.join(map(str, first))}]"
    extent = f"{changed.sum():,} of {counted(ours.size, 'value')} changed"
    return f"{_contrast(place, str(ours[first]), str(theirs[first]))} ({extent})"


def _kind(value: Any) -> str:
    name = type(value).__name__
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} {value.shape}"
    if isinstance(value, dict):
        return f"a dict of {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {name} of {getattr(value, '_fields', len(value))}"
    return f"a NumPy {name}" if isinstance(value, np.generic) else f"of type {name}"


def _content(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return struct.pack("d", value) if isinstance(value, float) else value


def _contrast(path: str, ours: str, theirs: str) -> str:
    return f"{path} is {ours} here and {theirs} from the service"


def _likely_cause(here: Loader, step: int) -> str:
    try:
        is_repeatable = not difference(here.batch_at(step), here.batch_at(step))
    except FeedlineError:  # There is no such step here.
        is_repeatable = True
    if is_repeatable:
        return "Check that the workers have the same packages, files and environment as this host."
    return (
        "It also differs between two local runs, so the service is not the cause. Look for a "
        "function that reads the clock, keeps state, or has a random generator of its own."
    )
