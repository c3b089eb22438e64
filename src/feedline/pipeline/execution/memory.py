"""What `cache()` remembers: values by key, on this host's disk, shared by its workers."""

import hashlib
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import msgspec

from feedline.core.errors import FeedlineError
from feedline.order.keys import Words
from feedline.pipeline.transform import Cache
from feedline.storage.records import RecordStore


class Memory:
    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._stores: dict[str, RecordStore] = {}

    def store(self, stage: Cache, key: Words) -> RecordStore:
        # Code can change unseen, so only what the user has named is kept for a later run.
        owner = f"run {self._run_name}" if stage.name is None else f"name {stage.name}"
        if (name := f"{owner} {key.item()}") not in self._stores:
            self._stores[name] = RecordStore(name, temporary=stage.name is None)
        return self._stores[name]

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1].close()


def hashed(*values: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()


def recall(store: RecordStore, keys: Sequence[bytes]) -> list[Any]:
    """A new copy of each value, or None."""
    return [None if data is None else pickle.loads(data) for data in store.get(keys)]


def remember(store: RecordStore, keys: Sequence[bytes], values: Sequence[Any]) -> list[Any]:
    """Store values, and return them as `recall` would, so that the first pass is like the rest."""
    try:
        pickles = [cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
    except Exception as error:
        raise FeedlineError(
            f"cache() cannot store a sample: {error}. Map it to arrays, numbers or strings first."
        ) from error
    store.put(list(zip(keys, pickles, strict=True)))
    return [pickle.loads(data) for data in pickles]
