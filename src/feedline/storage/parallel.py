"""Threads for work that waits on a network or a disk."""

import os
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

from feedline.storage.names import is_remote

T = TypeVar("T")
R = TypeVar("R")

_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
# Threads, and also kept connections. A thread that copies a file holds four descriptors, and the
# process needs some for the rest of its work. A limit below 0 means none.
AT_ONCE = max(1, _DESCRIPTORS // 8) if 0 <= _DESCRIPTORS < 1024 else 128
MAX_THREADS = 64  # In one call.

_spare = threading.Semaphore(AT_ONCE)  # For the whole process, however calls nest.


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item, in order. The earliest item that fails gives the error.

    The caller works too, so nested calls cannot deadlock, and no thread outlives the call.
    """
    work = list(items)
    waiting = iter(range(len(work)))
    results: list[Any] = [None] * len(work)
    errors: dict[int, BaseException] = {}
    spare = _spare

    def drain() -> None:
        while not errors and (number := next(waiting, None)) is not None:
            try:
                results[number] = function(work[number])
            except Exception as error:
                errors[number] = error

    def assist() -> None:
        try:
            drain()
        except BaseException as error:
            errors[-1] = error
        finally:
            spare.release()

    threads = []
    try:
        for _ in range(min(len(work), MAX_THREADS) - 1):
            if errors or not spare.acquire(blocking=False):
                break
            thread = threading.Thread(
                None, copy_context().run, "feedline-storage", [assist], daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # The system allows no more threads.
                spare.release()
                break
            threads.append(thread)
        drain()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        errors[-1] = interruption
    if errors:
        raise errors[min(errors)]
    return results


def in_groups(function: Callable[[Sequence[T]], object], items: Sequence[T]) -> None:
    """For a `function` that has a connection for each item, which counts as a thread would."""
    spare = _spare
    while items:
        taken, wanted = 0, min(len(items), MAX_THREADS) - 1
        try:
            while taken < wanted and spare.acquire(blocking=False):
                taken += 1
            function(items[: taken + 1])
        finally:
            if taken:
                spare.release(taken)
        items = items[taken + 1 :]


def for_files(function: Callable[[T], R], items: Sequence[T], paths: Sequence[str]) -> list[R]:
    """`function` of each item: in threads if they wait on a network, where alone that pays."""
    if any(map(is_remote, paths)):
        return in_parallel(function, items)
    return [function(item) for item in items]


def _forget_the_parents_threads() -> None:
    global _spare
    _spare = threading.Semaphore(AT_ONCE)


os.register_at_fork(after_in_child=_forget_the_parents_threads)
