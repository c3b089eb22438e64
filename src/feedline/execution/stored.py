"""A value as `cache()` stores it.

First come its large buffers, each padded, then its pickle, then a pickled list of the buffers'
sizes and labels, and last that list's size.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.core import pictures
from feedline.storage.cache.records import LARGE_BYTES

FORMAT_VERSION = 4
_ALIGNMENT = 64
_END = struct.Struct("<Q")

Label = str | int
Labelled = Callable[[Any], Iterable[tuple[Label, Any]]]


class Stored(NamedTuple):
    """Its large buffers stay where they lie, in the value or in the store."""

    pickled: bytes | memoryview
    large: list[tuple[memoryview, Label | None]]

    def pieces(self) -> list[bytes | memoryview]:
        """What the store keeps, end to end."""
        sizes = [(len(view), label) for view, label in self.large]
        listed = pickle.dumps(sizes) if sizes else b""
        padded = [part for view, _ in self.large for part in (view, bytes(-len(view) % _ALIGNMENT))]
        return [*padded, self.pickled, listed, _END.pack(len(listed))]

    def value(self, only_read: Label | None) -> Any:
        """A new copy, except for large arrays with the label `only_read`."""
        large = [
            view.toreadonly() if label is not None and label == only_read else bytearray(view)
            for view, label in self.large
        ]
        return pickle.loads(self.pickled, buffers=large)  # It stops at the pickle's end.


def dumped(value: Any, labelled: Labelled) -> Stored:
    """`labelled` names parts of the value, which nothing else in it may refer to."""
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    pictures.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL, stays_inside).dump(value)
    labels = {id(part): label for label, part in labelled(value)} if large else {}
    return Stored(file.getvalue(), [(view, labels.get(id(view.obj))) for view in large])


def loaded(data: bytes | memoryview) -> Stored:
    (listed,) = _END.unpack(data[-_END.size :])
    rest, large = memoryview(data), []
    for size, label in pickle.loads(rest[-_END.size - listed :]) if listed else ():
        large.append((rest[:size], label))
        rest = rest[size + -size % _ALIGNMENT :]
    return Stored(rest, large)
