"""Calls to users' functions: seeded from a key, with the caller's own generators left alone."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from feedline.core.errors import BatchError, SampleError
from feedline.pipeline.causes import redacted, shortage, summary

T = TypeVar("T")


def call(label: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raised = f"{label} raised {summary(error)}\n"
        if lacking := shortage(error):
            raise BatchError(raised + lacking) from redacted(error)
        raise SampleError(
            f"{raised}Mend the function or the sample. With workers=0 it runs in this process, "
            "where a debugger can follow it."
        ) from redacted(error)


def seed_globals(key: int) -> None:
    # All three share an algorithm, so equal seeds could give them equal numbers. Torch takes the
    # key's low half. NumPy gets the high half, since a wider seed would take it six times as long.
    random.seed(key)
    np.random.seed(key >> 32)
    if generator := _torch_generator():
        generator.manual_seed(key)


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":  # It is read back word by word, fastest thus.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    generator = _torch_generator()
    torch_state = generator and generator.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if generator:
            generator.set_state(torch_state)


def as_on_a_worker(work: Callable[[], T]) -> T:
    while True:
        had_torch = _torch_is_imported()
        result = _on_one_torch_thread(work) if had_torch else work()
        # A function that imports torch as it runs uses it before it can be seeded.
        if _torch_is_imported() == had_torch:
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


def _torch_is_imported() -> bool:
    return _torch_generator() is not None


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
