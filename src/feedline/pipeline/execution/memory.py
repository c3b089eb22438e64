"""What a host's workers remember, on its disk: the values of `cache()`, and seek tables."""

import hashlib
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import msgspec

from feedline.core.errors import FeedlineError
from feedline.order.keys import Words
from feedline.pipeline.transform import Cache
from feedline.storage.records import LARGE_BYTES, RecordStore

if TYPE_CHECKING:
    from feedline.image.seek_tables import SeekTables

# A stored value is its large buffers, each padded, then its pickle, then a pickled list of the
# buffers' sizes and labels, and that list's size.
_FORMAT = 2
_ALIGNMENT = 64
_NUMBER = struct.Struct("<Q")

Label = str | int
Labelled = Callable[[Any], Iterable[tuple[Label, Any]]]


class Memory:
    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._stores: dict[str, RecordStore] = {}
        self._seek_tables: SeekTables | None = None

    def store(self, stage: Cache, key: Words) -> RecordStore:
        # Code can change unseen, so only what the user has named is kept for a later run.
        owner = f"run {self._run_name}" if stage.name is None else f"name {stage.name}"
        if (name := f"{owner} {key.item()} {_FORMAT}") not in self._stores:
            self._stores[name] = RecordStore(name, temporary=stage.name is None)
        return self._stores[name]

    def seek_tables(self) -> "SeekTables":
        from feedline.image.seek_tables import SeekTables

        self._seek_tables = self._seek_tables or SeekTables()
        return self._seek_tables

    def close(self) -> None:
        if self._seek_tables:
            self._seek_tables.close()
        while self._stores:
            self._stores.popitem()[1].close()


def hashed(*values: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()


def recall(store: RecordStore, keys: Sequence[bytes], only_read: Label | None = None) -> list[Any]:
    """A new copy of each value, or None.

    Large arrays with the label `only_read` stay where they lie, read-only, in the store's map.
    """
    return [None if data is None else _loaded(data, only_read) for data in store.get(keys)]


def remember(
    store: RecordStore,
    keys: Sequence[bytes],
    values: Sequence[Any],
    labelled: Labelled = lambda value: (),
) -> list[Any]:
    """Store values, and return them as `recall` would, so that the first pass is like the rest.

    `labelled` names parts of a value, which nothing else in it may refer to.
    """
    try:
        stored = [_dumped(value, labelled) for value in values]
    except Exception as error:
        raise FeedlineError(
            f"cache() cannot store a sample: {error}. Map it to arrays, numbers or strings first."
        ) from error
    store.put(list(zip(keys, stored, strict=True)))
    return [_loaded(data, None) for data in stored]


def _dumped(value: Any, labelled: Labelled) -> bytes:
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    pickled: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL, stays_inside)
    if not large:
        return pickled + _NUMBER.pack(0)
    labels = {id(part): label for label, part in labelled(value)}
    listed = pickle.dumps([(len(view), labels.get(id(view.obj))) for view in large])
    padded = [part for view in large for part in (view, bytes(-len(view) % _ALIGNMENT))]
    return b"".join([*padded, pickled, listed, _NUMBER.pack(len(listed))])


def _loaded(data: bytes | memoryview, only_read: Label | None) -> Any:
    (listed,) = _NUMBER.unpack(data[-_NUMBER.size :])
    if not listed:
        return pickle.loads(data)  # It stops at the pickle's end.
    rest, large = memoryview(data), list[memoryview | bytearray]()
    for size, label in pickle.loads(rest[-_NUMBER.size - listed :]):
        is_lent = label is not None and label == only_read
        large.append(rest[:size] if is_lent else bytearray(rest[:size]))
        rest = rest[size + -size % _ALIGNMENT :]
    return pickle.loads(rest, buffers=large)
