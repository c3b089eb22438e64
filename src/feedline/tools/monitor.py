"""Reports a broadcast's rate, and the shapes, types and values of its arrays."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from feedline.broadcast.addresses import parse
from feedline.broadcast.receiver import Receiver, SilenceError, silence
from feedline.core.buffers import Array
from feedline.core.errors import seconds
from feedline.tools.fields import shape_text
from feedline.tools.rates import Meter, until_stopped
from feedline.tools.terminal import columns, say

_TITLES = ("Array", "Type", "Shape", "Min", "Max", "Mean", "Std", "NaN or inf")
_QUIET_SECONDS, _POLL_SECONDS = 2.0, 0.1
# Mean and deviation come from about so many values of each array, or they would limit the rate.
_SAMPLED = 20_000


class ArrayStats:
    """What has come at one place in the messages."""

    def __init__(self) -> None:
        self._info = ""
        self._types: dict[str, None] = {}
        self._sides: dict[int, list[tuple[int, int]]] = {}  # Least and most, by number of axes.
        self._low, self._high, self._unusable = math.inf, -math.inf, 0
        self._count, self._mean, self._variance = 0, 0.0, 0.0

    def add(self, array: Array, info: str) -> None:
        self._info = info
        self._types[array.dtype.name] = None
        known = self._sides.get(array.ndim, [(side, side) for side in array.shape])
        self._sides[array.ndim] = [
            (min(low, side), max(high, side))
            for (low, high), side in zip(known, array.shape, strict=True)
        ]
        values = array.ravel()
        if array.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            values = values[finite]
            self._unusable += array.size - values.size
        if values.size:
            self._low = min(self._low, values.min().item())
            self._high = max(self._high, values.max().item())
            self._add_moments(values)

    def row(self, place: int) -> list[str]:
        shapes = " or ".join(map(shape_text, self._sides.values()))
        figures = (self._low, self._high, self._mean, math.sqrt(self._variance))
        return [
            f"{place} {self._info}".strip(),
            " or ".join(self._types),
            shapes,
            *(_number(figure) if self._count else "-" for figure in figures),
            f"{self._unusable:,}",
        ]

    def _add_moments(self, values: Array) -> None:
        step = max(1, values.size // _SAMPLED)
        while math.gcd(step, values.size) > 1:  # Or it might see one channel or column only.
            step += 1
        sample = values[::step].astype(np.float64)
        self._count += values.size
        share = values.size / self._count
        with np.errstate(all="ignore"):
            shift = float(sample.mean()) - self._mean
            own = float(sample.var()) + (1 - share) * shift * shift
        self._mean += share * shift
        self._variance += share * (own - self._variance)


def run_monitor(urls: Sequence[str], report: int, count: int | None, timeout: float | None) -> None:
    addresses, timeout = parse(urls, "receiver"), seconds("--timeout", timeout) or math.inf
    stats: list[ArrayStats] = []
    meter = Meter(report, lambda: _table(stats))
    waiting = f"Waiting for a sender at {', '.join(address.partner for address in addresses)}"
    with (
        until_stopped(is_endless=count is None),
        Receiver(urls, timeout=_POLL_SECONDS) as receiver,
    ):
        say(f"Receiving at {', '.join(address.url for address in addresses)}")
        try:
            with meter:
                while meter.batches != count:
                    arrays = _next_within(receiver, timeout, lambda: meter.show(waiting))
                    if arrays is None:
                        raise SilenceError(silence(addresses, timeout))
                    stats += [ArrayStats() for _ in arrays[len(stats) :]]
                    for each, array, info in zip(stats, arrays, receiver.infos, strict=False):
                        each.add(array, info)
                    meter.add(arrays)
        finally:
            if meter.batches:
                say(f"Received {meter.summary()}", *_table(stats))


def _next_within(
    receiver: Receiver, timeout: float, on_silence: Callable[[], None]
) -> list[Array] | None:
    start, has_told = time.monotonic(), False
    while True:
        with contextlib.suppress(SilenceError):
            return next(receiver)
        if (silent := time.monotonic() - start) >= timeout:
            return None
        if silent >= _QUIET_SECONDS and not has_told:
            on_silence()
            has_told = True


def _table(stats: Sequence[ArrayStats]) -> list[str]:
    rows = [_TITLES, *(each.row(place) for place, each in enumerate(stats))]
    return ["", *columns(rows)] if stats else []


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"
