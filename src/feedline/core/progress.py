"""A progress bar for work that turns out to be slow."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 0.5


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items`, with a bar on a terminal once they have taken a noticeable time."""
    remaining, done = iter(items), 0
    deadline = time.monotonic() + _QUIET_SECONDS
    for item in remaining:
        yield item
        done += 1
        if done < total and time.monotonic() > deadline and sys.stderr and sys.stderr.isatty():
            break
    else:
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total, completed=done)
        for item in remaining:
            yield item
            bar.advance(task)
