"""What `inspect` knows of a manifest's own columns for the start and the end of a segment."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from feedline.audio.recording import TOLERANCE

_COLUMN = re.compile(
    r"(?:(?:seg|segment|utt|clip|audio|time|t)[ _-]?)?"
    r"(?P<role>start|begin|onset|offset|end|stop|duration|dur)"
    r"(?:[ _-]?(?:time|timestamp|ts))?"
    r"(?:[ _(-]*(?:(?P<s>s|secs?|seconds?)|(?P<ms>ms|msec|milliseconds?)|"
    r"(?P<other>samples?|frames?))\)?)?",
    re.IGNORECASE,
)
# The likeliest first. Beside an onset, an offset is the end.
_STARTS = ("start", "begin", "onset", "offset")
_ENDS, _DURATIONS = ("end", "stop", "offset"), ("duration", "dur")
_USUAL_SECONDS = 60  # No segment has so few milliseconds or samples.

Samples = Sequence[Mapping[str, Any]]


class Segments(NamedTuple):
    """Two columns. `end` may hold durations."""

    start: str
    end: str
    per_second: int | None = None  # None if the unit is unclear.
    longest: float = 0  # In seconds.

    @property
    def has_ends(self) -> bool:
        return _part(self.end, "role") not in _DURATIONS

    def stages(self) -> list[str]:
        """What leaves seconds in `start` and in the field `duration`."""
        if self.per_second == 1 and self.end == "duration":
            return []
        in_seconds = {1: "{}", 1000: "{} / 1000", None: "seconds({})"}[self.per_second]
        start, end = (in_seconds.format(f'line["{name}"]') for name in (self.start, self.end))
        fields = [f'"{self.start}": {start}'] * (self.per_second != 1)
        fields.append(f'"duration": {end}' + f" - {start}" * self.has_ends)
        doubt = (
            f'# The unit of "{self.start}" and "{self.end}" is unclear. Write the function '
            "seconds, which converts one."
        )
        return [
            *[doubt] * (not self.per_second),
            f".map(lambda line: {{**line, {', '.join(fields)}}})",
        ]


def columns_in(samples: Samples) -> Segments | None:
    """By their names alone."""
    roles = {_part(name, "role"): name for sample in samples for name in sample}
    start = next((roles.pop(role) for role in _STARTS if role in roles), None)
    end = next((roles[role] for role in (*_ENDS, *_DURATIONS) if role in roles), None)
    return Segments(start, end) if start and end else None


def measured(found: Segments, samples: Samples, lengths: Sequence[float | None]) -> Segments | None:
    """With their unit, or None if the files, whose first `lengths` are given, are cut already."""
    times: list[Any] = [
        [sample.get(name) for name in (found.start, found.end)] for sample in samples
    ]
    units = {unit for name in found[:2] for unit in ("s", "ms", "other") if _part(name, unit)}
    if units - {"s", "ms"} or not all(isinstance(n, Real) for pair in times for n in pair):
        return found
    are_ms = [bool(_part(name, "ms")) for name in found[:2]]
    if any(are_ms) != all(are_ms):
        return found
    per_second = 1000 if all(are_ms) else 1
    spans = [(a / per_second, (b - a * found.has_ends) / per_second) for a, b in times]
    known = [(*span, whole) for span, whole in zip(spans, lengths, strict=False) if whole]
    if any(start + size > whole + TOLERANCE for start, size, whole in known):
        return None if all(abs(size - whole) < TOLERANCE for _, size, whole in known) else found
    longest = max(size for _, size in spans)
    # None of these proves seconds alone: the first milliseconds of a long recording fit it too.
    signs = [
        bool(known),
        longest <= _USUAL_SECONDS,
        any(start % 1 or size % 1 for start, size in spans),
    ]
    return (
        found._replace(per_second=per_second, longest=longest) if units or sum(signs) > 1 else found
    )


def _part(name: Any, group: str) -> str:
    match = _COLUMN.fullmatch(str(name))
    return (match[group] or "").lower() if match else ""
