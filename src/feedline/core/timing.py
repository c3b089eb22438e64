"""Where the time of one request goes. It is measured by what runs the stages, not by them."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Literal

Kind = Literal["storage", "decoding", "function", "batching"]
Span = tuple[Kind, str, float, float]  # With a name, its start within the request, and its seconds.


class _Current(threading.local):
    spans: list[Span] | None = None
    began = 0.0


_current = _Current()


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    outer = _current.spans, _current.began
    spans: list[Span] = []
    _current.spans, _current.began = spans, perf_counter()
    try:
        yield spans
    finally:
        _current.spans, _current.began = outer


def record(kind: Kind, name: str, start: float) -> None:
    """Note something that began at the `perf_counter` time `start`, and ends now."""
    if (spans := _current.spans) is not None:
        spans.append((kind, name, start - _current.began, perf_counter() - start))
