"""Refuses a field whose type changes from one batch to the next.

A batch depends on its own samples alone, so no worker can know the types of the others. Only the
trainer sees them all.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.nested import inside, subject
from feedline.planning.plan import Delivery

_MAX_FIELDS = 4096  # A batch's keys may be data, such as ids.


class _Array(NamedTuple):
    dtype: np.dtype[Any]
    axes: int

    def __str__(self) -> str:
        return f"a {self.axes}-D array of {self.dtype}"


class _Other(enum.StrEnum):
    DICT = "a dict"
    TUPLE = "a tuple"
    LIST = "a list"
    TEXTS = "a list of str"
    BYTES = "a list of bytes"
    LISTS = "a list of lists"
    RAGGED = "empty or ragged lists"  # Of numbers, which stack when they happen to be of one shape.


_Kind = _Array | _Other


class FieldTypes:
    def __init__(self) -> None:
        self._known: dict[str, _Kind] = {}
        self._passed: Any = None

    def checked(self, delivery: Delivery) -> Delivery:
        if (form := _form(delivery.value)) != self._passed:
            self._passed = form if self._check(delivery.value, "") else None
        return delivery

    def _check(self, value: Any, path: str) -> bool:
        """Says whether all values of the same `_form` may pass unseen."""
        if (kind := _kind(value)) is None:
            return True
        known = self._known.get(path, kind)
        if not (known == kind or _allows(known, kind) or _allows(kind, known)):
            raise FeedlineError(
                f"In this batch {subject(path)} is {kind}, but in an earlier one it was {known}. "
                f"Give it one type with map before batch{_hint(known, kind)}."
            )
        if isinstance(kind, _Array) or path not in self._known:
            known = kind
            if len(self._known) < _MAX_FIELDS:
                self._known[path] = kind
        if isinstance(value, dict | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return False not in [self._check(item, inside(path, name)) for name, item in items]
        return known == kind or not isinstance(known, _Array)


def _form(value: Any) -> Any:
    """Quick to make and to compare, and the same for nearly all of a run's batches."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.ndim, not value.size
    if kind is dict:
        return [*value, *map(_form, value.values())]
    if kind is list:
        return {type(value[0]) if value else None}
    return (kind, [*map(_form, value)]) if isinstance(value, tuple) else kind


def _kind(value: Any) -> _Kind | None:
    """None for what has no say: nothing at all, or a lone value that a function has added."""
    if isinstance(value, dict | tuple):
        return _Other.DICT if isinstance(value, dict) else _Other.TUPLE
    if isinstance(value, np.ndarray):
        if value.size:
            return _Array(value.dtype, value.ndim)
        return _Other.RAGGED if len(value) else None
    if not isinstance(value, list) or not value:
        return None
    if isinstance(value[0], list):
        return _Other.RAGGED if _has_only_numbers(value) else _Other.LISTS
    if isinstance(value[0], str | bytes):
        return _Other.TEXTS if isinstance(value[0], str) else _Other.BYTES
    return _Other.LIST


def _has_only_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_has_only_numbers, value))
    return isinstance(value, int | float | np.ndarray | np.number | np.bool_)


def _allows(one: _Kind, other: _Kind) -> bool:
    if one is _Other.RAGGED:
        return other.axes > 1 if isinstance(other, _Array) else other is _Other.LISTS
    return one is _Other.LIST and other in (_Other.TEXTS, _Other.BYTES, _Other.LISTS, _Other.RAGGED)


def _hint(one: _Kind, other: _Kind) -> str:
    if isinstance(one, _Array) and isinstance(other, _Array) and one.axes == other.axes:
        return ", as by float(value) or np.asarray(value, dtype)"
    if _Other.LIST in (one, other):
        return ". A None in one sample makes its field a list: replace it, or filter it out"
    return ". If it is a TFRecord feature whose length varies, name it in ragged="
