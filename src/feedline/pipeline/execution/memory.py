"""What a host's workers remember, on its disk: the values of `cache()`, and seek tables."""

import functools
import hashlib
import io
import logging
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from feedline.core import pictures
from feedline.core.errors import FeedlineError
from feedline.order.keys import Words
from feedline.pipeline.transform import Cache
from feedline.storage import mapped
from feedline.storage.records import LARGE_BYTES, RecordStore

if TYPE_CHECKING:
    from feedline.image.seek_tables import SeekTables

# A stored value is its large buffers, each padded, then its pickle, then a pickled list of the
# buffers' sizes and labels, and last that list's size and which Python alone can read it, or 0.
_FORMAT = 3
_ALIGNMENT = 64
_END = struct.Struct("<QH")
_PYTHON = 100 * sys.version_info.major + sys.version_info.minor

log = logging.getLogger("feedline")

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
    values = []
    for data in store.get(keys):
        try:
            values.append(None if data is None else _loaded(data, only_read))
        except MemoryError:
            raise
        except Exception as error:  # A class has moved since an earlier run, or a library changed.
            _warn_once(type(error).__name__)
            values.append(None)
    return values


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
        copies = [_loaded(data, None) for data in stored]
    except MemoryError:
        raise
    except Exception as error:
        raise FeedlineError(
            f"cache() cannot store a sample: {error}. Map it to arrays, numbers or strings first."
        ) from error
    if mapped.is_trusted():
        store.put(list(zip(keys, stored, strict=True)))
    return copies


@functools.cache
def _warn_once(kind: str) -> None:
    log.warning(
        "Reading what an earlier run kept under a name raised %s, so it is computed at every "
        "pass. Give the cache or filter another name.",
        kind,
    )


def _dumped(value: Any, labelled: Labelled) -> bytes:
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    pictures.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL, stays_inside).dump(value)
    pickled = file.getvalue()
    # It may hold a class's bytecode, which would crash another Python.
    python = _PYTHON if b"cloudpickle.cloudpickle" in pickled else 0
    if not large:
        return pickled + _END.pack(0, python)
    labels = {id(part): label for label, part in labelled(value)}
    listed = pickle.dumps([(len(view), labels.get(id(view.obj))) for view in large])
    padded = [part for view in large for part in (view, bytes(-len(view) % _ALIGNMENT))]
    return b"".join([*padded, pickled, listed, _END.pack(len(listed), python)])


def _loaded(data: bytes | memoryview, only_read: Label | None) -> Any:
    listed, python = _END.unpack(data[-_END.size :])
    if python not in (0, _PYTHON):
        raise pickle.UnpicklingError("it is for another Python")
    if not listed:
        return pickle.loads(data)  # It stops at the pickle's end.
    rest, large = memoryview(data), list[memoryview | bytearray]()
    for size, label in pickle.loads(rest[-_END.size - listed :]):
        is_lent = label is not None and label == only_read
        large.append(rest[:size] if is_lent else bytearray(rest[:size]))
        rest = rest[size + -size % _ALIGNMENT :]
    return pickle.loads(rest, buffers=large)
