"""TensorFlow's Example and SequenceExample, without TensorFlow.

An Example is a SequenceExample with no feature lists, so one parser reads both. It follows
protobuf's rules: unknown fields are passed over, the last entry with a key wins, and a message
that comes in several pieces is their sum.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import SampleError
from feedline.formats.protobuf import fields, int64s

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of sized fields 1 to 3.
_BYTES, _FLOATS, _INTS = _FIRST, _SECOND, _THIRD
_UNPACKED = {_BYTES: _FIRST, _FLOATS: 0x0D, _INTS: 0x08}

Spans = list[tuple[int, int]]  # The pieces of a message.


def parse_example(
    data: bytes, selection: Mapping[str, str] | None, ragged: Collection[str]
) -> dict[str, Any]:
    """The features, or those that `selection` maps new names to. The rest are not decoded."""
    try:
        features, sequences = _entries(data)
        if selection is None:
            # Writers put keys in any order, even within a file.
            selection = {name: name for name in sorted(features | sequences)}
        sample = {}
        for name, stored in selection.items():
            if (stored in features) == (stored in sequences):
                raise _not_one(stored, features, sequences)
            if stored in sequences:
                sample[name] = _sequence(data, sequences[stored], name in ragged)
                continue
            values = _values(data, features[stored])
            if values is not None and len(values) == 1 and name not in ragged:
                # A Python float would batch as float64.
                is_int = not isinstance(values, list) and values.dtype.kind == "i"
                values = values.item() if is_int else values[0]
            sample[name] = values
        return sample
    except (ValueError, IndexError) as error:
        cause = "it ends inside a field" if isinstance(error, IndexError) else error
        raise SampleError(
            f"the record, which starts with {data[:20]!r}, is not an Example or a SequenceExample "
            f"({cause}). Pass parse=False to get its bytes."
        ) from None


def _entries(data: bytes) -> tuple[dict[str, Spans], dict[str, Spans]]:
    """Where each feature lies, and each feature list."""
    maps: dict[int, dict[str, Spans]] = {_FIRST: {}, _SECOND: {}}
    messages = [field for field in fields(data, 0, len(data)) if field[0] in maps]
    if data and not messages:
        raise ValueError("it has only other fields")
    for which, map_start, map_end in messages:
        for tag, entry_start, entry_end in fields(data, map_start, map_end):
            if tag != _FIRST:
                continue
            key, spans = "", []
            for tag, start, end in fields(data, entry_start, entry_end):
                if tag == _FIRST:
                    key = data[start:end].decode()
                elif tag == _SECOND:
                    spans.append((start, end))
            maps[which][key] = spans
    return maps[_FIRST], maps[_SECOND]


def _values(data: bytes, spans: Spans) -> Any:
    """A Feature as a list of bytes, an array, or None if it has no kind."""
    kind = 0
    pieces: list[bytes] = []
    for span in spans:
        for tag, list_start, list_end in fields(data, *span):
            if tag not in _UNPACKED:
                continue
            if tag != kind:
                kind, pieces = tag, []
            # Values that are unpacked have the bytes that they would have when packed.
            for inner, start, end in fields(data, list_start, list_end):
                if inner == _FIRST or inner == _UNPACKED[kind]:
                    pieces.append(data[start:end])
    if kind == _INTS:
        return int64s(b"".join(pieces))
    if kind == _FLOATS:
        return np.frombuffer(b"".join(pieces), "<f4").astype(np.float32)
    return pieces if kind else None


def _sequence(data: bytes, spans: Spans, is_ragged: bool) -> Any:
    steps = [
        _values(data, [(start, end)])
        for span in spans
        for tag, start, end in fields(data, *span)
        if tag == _FIRST
    ]
    forms = {None if step is None else (getattr(step, "dtype", ""), len(step)) for step in steps}
    if is_ragged or len(forms) != 1 or steps[0] is None:
        return steps
    if isinstance(steps[0], list):
        return [step[0] for step in steps] if len(steps[0]) == 1 else steps
    return np.concatenate(steps) if len(steps[0]) == 1 else np.array(steps)


def _not_one(stored: str, features: Collection[str], sequences: Collection[str]) -> SampleError:
    if stored in features:
        return SampleError(
            f"{stored!r} names both a feature and a feature list. Leave it out with fields=, or "
            "pass parse=False to get the record's bytes."
        )
    return SampleError(
        f"there is no feature {stored!r}: the record has {sorted([*features, *sequences])}. Name "
        "those in fields=; or if only some records lack it, leave fields= out and fill it with map."
    )
