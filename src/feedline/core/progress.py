"""A progress bar for work that turns out to be slow."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from feedline.core.text import printable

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
    from rich.markup import escape
    from rich.progress import Progress

    # Rich would send what the program prints meanwhile to its own stream, and read it as markup.
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(escape(printable(description)), total=total, completed=done)
        for item in remaining:
            yield item
            bar.advance(task)
