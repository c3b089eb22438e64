"""Names such as "target.boxes", which lead into nested samples. A key with a dot comes first."""

from collections.abc import Mapping
from typing import Any

from feedline.core import nested
from feedline.core.nested import Columns


def overlap(first: str | int, second: str | int) -> bool:
    """Whether they may name the same value, or one a part of the other."""
    a, b = f"{first}.", f"{second}."
    return a.startswith(b) or b.startswith(a)


def values(columns: Columns, name: str | int, count: int) -> list[Any]:
    if not isinstance(columns, list) and len(_path(columns, name)) == 1:
        return nested.rows(nested.field_of(columns, name), count)
    return nested.each_row(lambda sample: _value(sample, name), nested.rows(columns, count))


def replaced(columns: Columns, name: str | int, column: Columns, count: int) -> Columns:
    """A block with a new column for a field that it has. An array is kept whole where it can be."""
    samples = columns if isinstance(columns, list) else [columns]
    heads = {_path(sample, name) for sample in samples}
    if len(heads) > 1:
        pairs = zip(samples, nested.rows(column, count), strict=True)
        return [nested.rows(replaced([old], name, [new], 1), 1)[0] for old, new in pairs]
    head, *rest = heads.pop()
    return nested.map_field(
        columns, head, lambda inner: replaced(inner, rest[0], column, count) if rest else column
    )


def without(sample: Mapping[Any, Any], name: str | int) -> dict[Any, Any]:
    head, *rest = _path(sample, name)
    if rest and isinstance(sample[head], Mapping):
        return {**sample, head: without(sample[head], rest[0])}
    if rest:  # A tuple keeps its length.
        return {**sample, head: nested.rows(replaced([sample[head]], rest[0], [None], 1), 1)[0]}
    return {key: value for key, value in sample.items() if key != head}


def _value(sample: Any, name: str | int) -> Any:
    head, *rest = _path(sample, name)
    value = nested.field_of(sample, head)
    return _value(value, rest[0]) if rest else value


def _path(sample: Any, name: str | int) -> tuple[Any, ...]:
    """The sample's own field, and the rest of the name if that leads into it."""
    if isinstance(name, int) or (isinstance(sample, Mapping) and name in sample):
        return (name,)
    head, dot, rest = name.partition(".")
    if isinstance(sample, tuple) and head.isdecimal() and dot:
        return int(head), int(rest) if rest.isdecimal() else rest
    if isinstance(sample, Mapping) and head in sample and dot:
        is_place = rest.isdecimal() and not isinstance(sample[head], Mapping)
        return head, int(rest) if is_place else rest
    return (name,)
