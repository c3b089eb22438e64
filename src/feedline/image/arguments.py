"""The arguments of ops: checked, and brought into one form."""

import math
from numbers import Real
from typing import Any, get_args

from feedline.core.errors import UsageError, one_of, whole_number
from feedline.image.geometry import Interpolation, Sampling


def whole_numbers(
    name: str, value: Any, counts: tuple[int, ...], minimum: int, forms: str
) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return (whole_number(name, value, minimum),)
    if len(value) not in counts:
        raise UsageError(f"{name}={value!r} has {len(value)} numbers. Pass {forms}.")
    return tuple(whole_number(f"{name}[{i}]", item, minimum) for i, item in enumerate(value))


def size(value: Any) -> tuple[int, ...]:
    return (whole_numbers("size", value, (1, 2), 1, "one side, or (height, width)") * 2)[:2]


def sides(value: Any) -> tuple[int, ...]:
    forms = "one width, (left and right, top and bottom), or (left, top, right, bottom)"
    return (whole_numbers("padding", value, (1, 2, 4), 0, forms) * 4)[:4]


def colour(value: Any) -> tuple[int, ...]:
    levels = whole_numbers("fill", value, (1, 3), 0, "one level, or (red, green, blue)")
    if max(levels) > 255:
        raise UsageError(f"fill={value!r} does not fit a byte. Pass levels from 0 to 255.")
    return (levels * 3)[:3]


def interpolation(value: Any) -> Interpolation:
    name: Interpolation = getattr(value, "value", value)  # Of torchvision's InterpolationMode.
    one_of("interpolation", name, get_args(Interpolation))
    return name


def sampling(value: Any) -> Sampling:
    name: Sampling = getattr(value, "value", value)
    one_of("interpolation", name, get_args(Sampling))
    return name


def is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def bounds(name: str, value: Any, *, allow_zero: bool) -> tuple[float, float]:
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(is_finite, value)):
        low, high = map(float, value)
        if 0 < low <= high or (allow_zero and low == 0 < high):
            return low, high
    raise UsageError(f"{name}={value!r} is not a range. Pass two positive numbers, smaller first.")


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not (is_finite(value) and low <= value <= high):
        span = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}"
        raise UsageError(
            f"{name}={value!r} is not allowed. Pass a number{span * (low > -math.inf)}."
        )
    return float(value)


def numbers(
    name: str, value: Any, counts: tuple[int, ...], low: float = -math.inf, high: float = math.inf
) -> tuple[float, ...]:
    """One number stands for a list of one."""
    given = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(given, tuple | list) and 1 in counts:
        return (number(name, given, low, high),)
    if not isinstance(given, tuple | list) or len(given) not in counts:
        wanted = " or ".join(map(str, counts))
        raise UsageError(f"{name}={value!r} is not allowed. Pass {wanted} numbers.")
    return tuple(number(f"{name}[{i}]", item, low, high) for i, item in enumerate(given))


def span(
    name: str, value: Any, centre: float = 0, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """Two numbers, or how far they lie from `centre`."""
    if not isinstance(value, tuple | list):
        reach = number(name, value, 0, high - centre)
        return max(low, centre - reach), centre + reach
    first, last = numbers(name, value, (2,), low, high)
    if first > last:
        raise UsageError(f"{name}={value!r} is not a range. Pass the smaller number first.")
    return first, last


def probability(value: Any) -> float:
    if not (is_finite(value) and 0 <= value <= 1):
        raise UsageError(f"p={value!r} is not a probability. Pass a number from 0 to 1.")
    return float(value)
