"""Where the time of one request goes. It is measured by what runs the stages, not by them."""

import threading
from time import perf_counter
from typing import Literal

Kind = Literal["storage", "decoding", "function", "batching"]
Span = tuple[Kind, str, float, float]  # With a name, its start within the request, and its seconds.


class _Current(threading.local):
    spans: list[Span] | None = None
    began = 0.0


_current = _Current()


class Recording:
    """Gathers the spans of its `with` block. A generator would cost each request twice as much."""

    def __enter__(self) -> list[Span]:
        self._outer = _current.spans, _current.began
        spans: list[Span] = []
        _current.spans, _current.began = spans, perf_counter()
        return spans

    def __exit__(self, *exception: object) -> None:
        _current.spans, _current.began = self._outer


def record(kind: Kind, name: str, start: float) -> None:
    """Note something that began at the `perf_counter` time `start`, and ends now."""
    if (spans := _current.spans) is not None:
        spans.append((kind, name, start - _current.began, perf_counter() - start))
