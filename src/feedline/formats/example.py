"""TensorFlow's Example and SequenceExample, without TensorFlow.

The kernel decodes one key of a whole block at a time. Here its values get their shapes: as one
array or list where the records agree, and otherwise record by record.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.formats import _kernel

_NO_KIND, _STRINGS, _FLOATS, _INTS = range(4)

Places = Mapping[str, bytearray]


def parse_examples(
    records: Sequence[bytes], selection: Mapping[str, str] | None, ragged: Collection[str]
) -> Columns:
    """The features, or those that `selection` maps new names to. The rest are not decoded."""
    records = tuple(records)
    try:
        features, sequences = _kernel.entries(records)
        # Writers put keys in any order, even within a file.
        names = selection or {name: name for name in sorted(features | sequences)}
        found = [
            (name, _rows(places), shape(_Features(records, places, is_list), name in ragged))
            for name, stored in names.items()
            for places, is_list, shape in (
                (features.get(stored), False, _column),
                (sequences.get(stored), True, _sequences),
            )
            if places
        ]
    except ValueError as error:
        cause, row = error.args
        raise SampleError(
            f"the record, which starts with {records[row][:20]!r}, is not an Example or a "
            f"SequenceExample ({cause}). Pass parse=False to get its bytes.",
            row,
        ) from None
    columns: dict[str, Columns]
    columns = {name: values for name, rows, values in found if len(rows) == len(records)}
    if len(columns) == len(names) == len(found):
        return columns
    for stored in names.values():
        _refuse_all_but_one(stored, features, sequences, len(records), may_lack=not selection)
    samples: list[dict[str, Any]] = [{} for _ in records]
    for name, rows, values in found:
        for row, value in zip(rows.tolist(), values, strict=True):
            samples[row][name] = value
    return samples


class _Features:
    """All of one key's: one for each record, or for each step of each record."""

    def __init__(self, records: tuple[bytes, ...], places: bytearray, is_list: bool) -> None:
        steps, forms, strings, floats, ints = _kernel.column(records, places, is_list)
        self.steps = np.frombuffer(steps, np.int64)
        self.forms = np.frombuffer(forms, np.int64).reshape(-1, 2)  # Each one's kind and count.
        self.items: dict[int, Any] = {
            _STRINGS: strings,
            _FLOATS: np.frombuffer(floats, "<f4").astype(np.float32, copy=False),
            _INTS: np.frombuffer(ints, np.int64),
        }

    def common_form(self) -> tuple[int, int]:
        """The kind and the count that all have, or else no kind."""
        is_common = len(self.forms) and (self.forms == self.forms[0]).all()
        return tuple(self.forms[0].tolist()) if is_common else (_NO_KIND, 0)

    def __iter__(self) -> Iterator[Any]:
        """Each as a list of bytes, an array, or None if it has no kind."""
        taken = dict.fromkeys(self.items, 0)
        for kind, count in self.forms.tolist():
            if kind == _NO_KIND:
                yield None
            else:
                taken[kind] = stop = taken[kind] + count
                yield self.items[kind][stop - count : stop]


def _column(features: _Features, is_ragged: bool) -> list[Any] | Array:
    kind, count = features.common_form()
    if kind and count == 1 and not is_ragged:
        return _scalars(features.items[kind])
    if kind in (_FLOATS, _INTS):
        return np.reshape(features.items[kind], (len(features.forms), count))
    if is_ragged:
        return list(features)
    return [_scalars(v)[0] if v is not None and len(v) == 1 else v for v in features]


def _scalars(items: list[bytes] | Array) -> list[Any] | Array:
    # Floats stay in their array, since a Python float would batch as float64.
    return items.tolist() if isinstance(items, np.ndarray) and items.dtype.kind == "i" else items


def _sequences(features: _Features, is_ragged: bool) -> list[Any]:
    kind, count = features.common_form()
    if kind in (_FLOATS, _INTS) and not is_ragged:
        items = features.items[kind]
        steps = items if count == 1 else items.reshape(len(features.forms), count)
        bounds = itertools.pairwise([0, *np.cumsum(features.steps).tolist()])
        return [steps[start:stop] if start < stop else [] for start, stop in bounds]
    each = iter(features)
    lists = [list(itertools.islice(each, length)) for length in features.steps.tolist()]
    return lists if is_ragged else list(map(_rectangular, lists))


def _rectangular(steps: list[Any]) -> Any:
    forms = {None if step is None else (getattr(step, "dtype", ""), len(step)) for step in steps}
    if len(forms) != 1 or steps[0] is None:
        return steps
    if isinstance(steps[0], list):
        return [step[0] for step in steps] if len(steps[0]) == 1 else steps
    return np.concatenate(steps) if len(steps[0]) == 1 else np.array(steps)


def _rows(places: bytearray | None) -> Array:
    return np.frombuffer(places or b"", np.int64)[::3]


def _refuse_all_but_one(
    stored: str, features: Places, sequences: Places, count: int, may_lack: bool
) -> None:
    rows = np.concatenate([_rows(features.get(stored)), _rows(sequences.get(stored))])
    times = np.bincount(rows, minlength=count)
    if times.max() > 1:
        raise SampleError(
            f"{stored!r} names both a feature and a feature list. Leave it out with fields=, or "
            "pass parse=False to get the record's bytes.",
            int(times.argmax()),
        )
    if not (may_lack or times.all()):
        row = int(times.argmin())
        keys = (key for each in (features, sequences) for key in each if row in _rows(each[key]))
        raise SampleError(
            f"there is no feature {stored!r}: the record has {sorted(keys)}. Name those in "
            "fields=; or if only some records lack it, leave fields= out and fill it with map.",
            row,
        )
