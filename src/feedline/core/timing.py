"""Where the time of one request goes. It is measured by what runs the stages, not by them."""

import threading
from time import perf_counter
from typing import Literal

Kind = Literal["storage", "decoding", "function", "batching"]
Span = tuple[Kind, str, float, float]  # With a name, its start within the request, and its seconds.


class _Current(threading.local):
    spans: list[Span] | None = None
    began = 0.0
    parts: dict[tuple[Kind, str], float]  # Of the span that is under way.


_current = _Current()


class Recording:
    """Gathers the spans of its `with` block. A generator would cost each request twice as much."""

    def __enter__(self) -> list[Span]:
        self._outer = _current.spans, _current.began
        spans: list[Span] = []
        _current.spans, _current.began, _current.parts = spans, perf_counter(), {}
        return spans

    def __exit__(self, *exception: object) -> None:
        _current.spans, _current.began = self._outer


def record(kind: Kind, name: str, start: float) -> None:
    """Note something that began at the `perf_counter` time `start`, and ends now."""
    if (spans := _current.spans) is not None:
        parts, start, end = _current.parts, start - _current.began, perf_counter() - _current.began
        while parts:
            (its_kind, its_name), seconds = parts.popitem()
            seconds = min(max(0.0, seconds), end - start)
            spans.append((its_kind, f"{name}: {its_name}", end := end - seconds, seconds))
        spans.append((kind, name, start, end - start))


def add_part(kind: Kind, name: str, seconds: float) -> None:
    """Give a name of its own to some of the time of what will be recorded next."""
    if _current.spans is not None:
        parts, key = _current.parts, (kind, name)
        parts[key] = parts.get(key, 0.0) + seconds
