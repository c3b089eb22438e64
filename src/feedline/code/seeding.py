"""Calls to users' functions: seeded from a key, with the caller's own generators left alone."""

import contextlib
import contextvars
import functools
import random
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from feedline.code.causes import io_fault, may_pass, redacted, shortage, summary
from feedline.code.generators import global_generators, restored, torch_generator
from feedline.core import nested
from feedline.core.errors import BatchError, SampleError
from feedline.core.settings import io_retries
from feedline.storage.remote.replies import pause_after

T = TypeVar("T")

_may_retry = contextvars.ContextVar("may_retry", default=False)


class PassingError(BatchError):
    """A function has met a fault of a disk or a server, which may pass."""


def call(label: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raised = f"{label} raised {summary(error)}\n"
        if lacking := shortage(error):
            raise BatchError(raised + lacking) from redacted(error)
        if fault := io_fault(error):
            raise (PassingError if may_pass(fault) else BatchError)(
                f"{raised}Check the file or the server. No sample is replaced for such a fault, "
                "since it may pass; if the sample is bad, catch the error and raise a ValueError."
            ) from redacted(error)
        raise SampleError(
            f"{raised}Fix the function or the sample. With workers=0 it runs in this process, "
            "where a debugger can follow it."
        ) from redacted(error)


def with_retries(work: Callable[[], T]) -> T:
    """A call can be tried again only on a copy of its sample, which none pays for until a fault."""
    with contextlib.suppress(PassingError):
        return work()
    token = _may_retry.set(True)
    try:
        return work()
    finally:
        _may_retry.reset(token)


def retrying(attempt: Callable[[Any, int], T]) -> Callable[[Any, int], T]:
    return functools.partial(_retried, attempt) if _may_retry.get() else attempt


def _retried(attempt: Callable[[Any, int], T], sample: Any, key: int) -> T:
    for faults in range(1, io_retries() + 1):
        spare = nested.detached(sample, own=())
        with contextlib.suppress(PassingError):
            return attempt(sample, key)
        if isinstance(sample, dict):  # Its caller may look at what the function does to it.
            sample.clear()
            sample.update(spare)
        else:
            sample = spare
        time.sleep(pause_after(faults))
    return attempt(sample, key)


def seed_globals(key: int) -> None:
    # All three share an algorithm, so equal seeds could give them equal numbers. Torch takes the
    # key's low half. NumPy gets the high half, since a wider seed would take it six times as long.
    random.seed(key)
    np.random.seed(key >> 32)
    if generator := torch_generator():
        generator.manual_seed(key)


def globals_restored() -> contextlib.AbstractContextManager[None]:
    return restored(global_generators())


def as_on_a_worker(work: Callable[[], T]) -> T:
    while True:
        torch = torch_generator()
        result = _on_one_torch_thread(work) if torch else work()
        # A function that imports torch as it runs uses it before it can be seeded.
        if torch_generator() is torch:
            return result


def _on_one_torch_thread(work: Callable[[], T]) -> T:
    """The last bits of a sum depend on how threads divide it."""
    torch = sys.modules["torch"]
    if (threads := torch.get_num_threads()) == 1:
        return work()
    torch.set_num_threads(1)
    try:
        return work()
    finally:
        torch.set_num_threads(threads)


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
