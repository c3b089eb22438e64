"""A value as `cache()` stores it.

First come its large buffers, each padded, then its pickle, then a pickled list of the buffers'
sizes and labels, and last that list's size.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

from feedline.core import pictures
from feedline.storage.cache.records import LARGE_BYTES

FORMAT_VERSION = 4
_ALIGNMENT = 64
_END = struct.Struct("<Q")

Label = str | int
Labelled = Callable[[Any], Iterable[tuple[Label, Any]]]


def dumped(value: Any, labelled: Labelled) -> bytes:
    """`labelled` names parts of the value, which nothing else in it may refer to."""
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    pictures.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL, stays_inside).dump(value)
    pickled = file.getvalue()
    if not large:
        return pickled + _END.pack(0)
    labels = {id(part): label for label, part in labelled(value)}
    listed = pickle.dumps([(len(view), labels.get(id(view.obj))) for view in large])
    padded = [part for view in large for part in (view, bytes(-len(view) % _ALIGNMENT))]
    return b"".join([*padded, pickled, listed, _END.pack(len(listed))])


def loaded(data: bytes | memoryview, only_read: Label | None) -> Any:
    """A new copy, except that large arrays with the label `only_read` stay where they lie."""
    (listed,) = _END.unpack(data[-_END.size :])
    if not listed:
        return pickle.loads(data)  # It stops at the pickle's end.
    rest, large = memoryview(data), list[memoryview | bytearray]()
    for size, label in pickle.loads(rest[-_END.size - listed :]):
        is_lent = label is not None and label == only_read
        large.append(rest[:size] if is_lent else bytearray(rest[:size]))
        rest = rest[size + -size % _ALIGNMENT :]
    return pickle.loads(rest, buffers=large)
