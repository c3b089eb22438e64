"""Every error that Feedline raises. A message gives the value, the cause and the fix."""

import operator
import traceback
from collections.abc import Sequence
from numbers import Real
from typing import Any

from feedline.core.text import printable


class FeedlineError(Exception):
    """The base class of every error that Feedline raises.

    An error that a sample causes names its file and its key, and is raised at that sample's step.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class UsageError(FeedlineError, ValueError):
    """An argument, or an order of stages, that cannot work whatever the data."""


class NoLengthError(FeedlineError, TypeError):
    """A TypeError, since `list()` and progress bars take that to mean 'length unknown'."""


class NoClassesError(FeedlineError, AttributeError):
    """An AttributeError, so that `hasattr(dataset, "classes")` answers."""


class WorkersError(FeedlineError):
    """Workers cannot be started, reached or trusted. No sample is to blame."""


class SampleError(FeedlineError):
    """One sample is bad. Its raiser knows at most its row in the block; the executor names it."""

    def __init__(self, message: str, row: int = 0, *, lacks: str | int | None = None) -> None:
        super().__init__(message)
        self.row, self.lacks = row, lacks  # The field whose absence is the cause, if that is it.


class BatchError(FeedlineError):
    """A request fails as a whole, and no sample is bad. The executor names the request."""


def trace_of(error: FeedlineError) -> str:
    """The traceback of a foreign cause, as the end of a message that leaves this process."""
    if error.__cause__ is None or isinstance(error.__cause__, FeedlineError):
        return ""
    trace = "".join(traceback.format_exception(error.__cause__)).rstrip()
    return f"\n\nOn the worker:\n{printable(trace)}"


def whole_number(
    name: str, value: Any, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return an argument as an int, or refuse it by name."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
    elif maximum is not None and number > maximum:
        bound = f" of at most {maximum}"
    else:
        return number
    raise UsageError(f"{name}={value!r} is not allowed. Pass a whole number{bound}.")


def seconds(name: str, value: Any) -> float | None:
    """Return a time limit as a float, or refuse it by name."""
    if value is None or (
        isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
    ):
        return None if value is None else float(value)
    raise UsageError(f"{name}={value!r} is not allowed. Pass seconds, above 0.")


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        listed = " or ".join(map(repr, choices))
        raise UsageError(f"{name}={value!r} is not allowed. Pass {listed}.")
