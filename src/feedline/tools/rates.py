"""How fast batches pass: a line that renews itself on a terminal, or else a line now and then."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from feedline.core.buffers import Array
from feedline.core.settings import size_text
from feedline.core.text import counted
from feedline.tools.terminal import printable, say

_REFRESH_SECONDS = 0.5


class _Count(NamedTuple):
    time: float
    batches: int = 0
    samples: int = 0
    size: int = 0


class Meter:
    """Reports after each `every` batches, or never if that is 0. `details` go below a live rate."""

    def __init__(self, every: int, details: Callable[[], Sequence[str]] = tuple) -> None:
        self._every, self._details = every, details
        self._total = self._first = self._reported = _Count(time.monotonic())
        self._live = None
        if every and sys.stdout.isatty():
            self._live = Live(console=Console(), auto_refresh=False, transient=True)

    @property
    def batches(self) -> int:
        return self._total.batches

    def add(self, arrays: Sequence[Array]) -> None:
        _, batches, samples, size = self._total
        samples += len(arrays[0]) if arrays and arrays[0].ndim else 1
        size += sum(array.nbytes for array in arrays)
        self._total = now = _Count(time.monotonic(), batches + 1, samples, size)
        if now.batches == 1:  # Rates begin here, since the wait for the other end is no part.
            self._first = self._reported = now
        if not self._every or now.batches % self._every:
            return
        if not self._live or now.time - self._reported.time >= _REFRESH_SECONDS:
            self.show(f"{counted(now.batches, 'batch', 'batches')}{_rates(self._reported, now)}")
            self._reported = now

    def show(self, line: str) -> None:
        if self._live:
            self._live.update(
                Text("\n".join(map(printable, [line, *self._details()]))), refresh=True
            )
        else:
            say(line)

    def summary(self) -> str:
        _, batches, samples, size = self._total
        amount = f"{counted(batches, 'batch', 'batches')} ({counted(samples, 'sample')}"
        return f"{amount}, {size_text(size)}){_rates(self._first, self._total)}"

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()


@contextlib.contextmanager
def until_stopped(is_endless: bool) -> Iterator[None]:
    """Ctrl-C or SIGTERM is how endless work is meant to end. For other work it is a failure."""
    with contextlib.ExitStack() as stack:
        for stop in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        with contextlib.suppress(*[KeyboardInterrupt] * is_endless):
            yield


def _rates(start: _Count, end: _Count) -> str:
    seconds, batches, samples, size = (b - a for a, b in zip(start, end, strict=True))
    if not (batches and seconds):
        return ""
    return (
        f": {batches / seconds:,.1f} batches/s, {samples / seconds:,.0f} samples/s, "
        f"{size_text(int(size / seconds))}/s"
    )
