"""What a host's workers remember, on its disk: the values of `cache()`."""

import contextlib
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from feedline.code import inputs
from feedline.core.errors import FeedlineError
from feedline.execution.stored import FORMAT_VERSION, Label, Labelled, dumped, loaded
from feedline.order.keys import Words
from feedline.stages.stage import Resources
from feedline.storage.cache import mapped
from feedline.storage.cache.records import RecordStore
from feedline.storage.names import File

_CHECKED = b"checked "  # Before a key in the run's store: its inputs were found unchanged.

_FIXES = {
    inputs.UNDATED: "Read the data from files, or from a server that dates them",
    inputs.UNWATCHED: "To keep the samples, write them with save",
}

log = logging.getLogger("feedline")


class Key(NamedTuple):
    """What a cached value is found by."""

    name: bytes
    record: int = -1  # The one that its value is made from, if that is one.


class ValueCache:
    """Values in a store. Those of a `cache()` with no name last as long as its loader."""

    def __init__(self, store: RecordStore, *, is_lasting: bool = False) -> None:
        self._store, self._is_lasting = store, is_lasting

    def making(self) -> contextlib.AbstractContextManager[None]:
        """Around the work whose results are then remembered."""
        return contextlib.nullcontext()

    def recall(self, keys: Sequence[Key], only_read: Label | None = None) -> list[Any]:
        """A new copy of each value, or None. `only_read` is as for `Stored.value`."""
        if inputs.is_recording() and not self._is_lasting:
            return [None] * len(keys)  # A named cache further on must see what they read.
        return [_value(data, only_read) for data in self._store.get([key.name for key in keys])]

    def remember(
        self,
        keys: Sequence[Key],
        values: Sequence[Any],
        labelled: Labelled = lambda value: (),
        only_read: Label | None = None,
    ) -> list[Any]:
        """Returns them as `recall` would, so that the first pass is like the rest."""
        try:
            stored = [dumped(value, labelled) for value in values]
            copies = [each.value(only_read) for each in stored]
        except MemoryError:
            raise
        except Exception as error:
            raise FeedlineError(
                f"cache() cannot store a sample: {error}. Map it to arrays, numbers or strings "
                "first."
            ) from error
        if mapped.is_trusted():
            items = [(key.name, each.pieces()) for key, each in zip(keys, stored, strict=True)]
            self._store.put(items, replace=self._is_lasting)
        return copies


class NamedCache(ValueCache):
    """Keeps each value for later runs, with the versions of the files that were read to make it.

    Those that functions have opened are many, and so are stored once, as a *trail*: the files of
    one block, and the names of earlier trails. A value with unknown inputs lasts only for the run.
    """

    def __init__(
        self,
        run_store: RecordStore,
        store: RecordStore,
        trails: RecordStore,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(run_store)
        self._lasting = ValueCache(store, is_lasting=True)
        self._trails, self._inputs = trails, inputs.Inputs()
        self._is_current = {b"": True}  # Of each trail that has been followed.
        self._tell = functools.cache(tell)  # Once: why values are not kept.

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        self._inputs.by_record.clear()
        with inputs.recording(self._inputs):
            yield

    def recall(self, keys: Sequence[Key], only_read: Label | None = None) -> list[Any]:
        values = super().recall(keys, only_read)
        rows = [row for row, value in enumerate(values) if value is None]
        found = zip(rows, self._lasting.recall([keys[row] for row in rows], only_read), strict=True)
        entries = {row: entry for row, entry in found if entry}
        stale = self._stale({keys[row].name: entry[1:] for row, entry in entries.items()})
        for row, (value, read, trail) in entries.items():
            if keys[row].name not in stale:
                values[row] = value
                inputs.note(keys[row].record, list(map(File._make, read)), trail)
        return values

    def remember(
        self,
        keys: Sequence[Key],
        values: Sequence[Any],
        labelled: Labelled = lambda value: (),
        only_read: Label | None = None,
    ) -> list[Any]:
        if self._inputs.unknown:
            self._tell(self._inputs.unknown)
            return super().remember(keys, values, labelled, only_read)
        by_record, trail = self._inputs.by_record, self._seal_trail()
        own = [by_record.pop(key.record, []) for key in keys]
        others = [file for read in by_record.values() for file in read]  # Of a batch or a pack.
        entries = [
            (value, list(map(tuple, read + others)), trail)
            for value, read in zip(values, own, strict=True)
        ]
        copies = self._lasting.remember(keys, entries, lambda entry: labelled(entry[0]), only_read)
        pairs = zip(keys, entries, strict=True)
        self._store.put([(_CHECKED + key.name, b"") for key, entry in pairs if any(entry[1:])])
        return [value for value, *_ in copies]

    def _seal_trail(self) -> bytes:
        opened, trails = self._inputs.opened, self._inputs.trails
        if opened or len(trails) > 1:
            data = pickle.dumps((sorted(trails), list(map(tuple, opened.values()))))
            self._trails.put([(name := hashed(data), data)])
            self._inputs.opened, self._inputs.trails = {}, {name}
        return next(iter(self._inputs.trails), b"")

    def _stale(self, entries: dict[bytes, tuple[list[Any], bytes]]) -> set[bytes]:
        """Each entry is checked once in a run, since that may ask a server."""
        names = [name for name, entry in entries.items() if any(entry)]
        marks = self._store.get([_CHECKED + name for name in names])
        names = [name for name, mark in zip(names, marks, strict=True) if mark is None]
        read = list({File._make(file) for name in names for file in entries[name][0]})
        same = {
            file for file, is_same in zip(read, inputs.are_unchanged(read), strict=True) if is_same
        }
        stale = {
            name
            for name in names
            if not (same.issuperset(entries[name][0]) and self._follow(entries[name][1]))
        }
        self._store.put([(_CHECKED + name, b"") for name in names if name not in stale])
        return stale

    def _follow(self, trail: bytes) -> bool:
        """Whether all its files are unchanged. With no recursion, since trails grow long."""
        known, waiting, earlier = self._is_current, [trail], dict[bytes, list[bytes]]()
        while waiting:
            if (name := waiting.pop()) in earlier:
                known[name] = all(known[other] for other in earlier.pop(name))
            elif name not in known:
                (data,) = self._trails.get([name])
                others, opened = pickle.loads(data) if data else ([], [])
                if data and all(inputs.are_unchanged(list(map(File._make, opened)))):
                    earlier[name] = others
                    waiting += [name, *others]
                else:
                    known[name] = False
        return known[trail]


class Memory:
    """All that one executor keeps between requests."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._caches: dict[str, ValueCache] = {}
        self._stores: list[RecordStore] = []
        self.resources = Resources()

    def cache(self, given_name: str | None, digest: str, key: Words) -> ValueCache:
        if (name := f"{given_name!a} {digest} {key.item()}") not in self._caches:
            assert digest
            self._caches[name] = (
                ValueCache(self._run_store(name))
                if given_name is None
                else self.named(f"name {name}", _warn_not_kept)
            )
        return self._caches[name]

    def named(self, name: str, tell: Callable[[str], None]) -> NamedCache:
        return NamedCache(self._run_store(name), self._store(name), self._trails, tell)

    def close(self) -> None:
        self.resources.close()
        while self._stores:
            self._stores.pop().close()

    @functools.cached_property
    def _trails(self) -> RecordStore:
        """All named caches share them, since one may be made from another."""
        return self._store("trails")

    def _run_store(self, name: str) -> RecordStore:
        return self._store(f"run {self._run_name} {name}", temporary=True)

    def _store(self, name: str, *, temporary: bool = False) -> RecordStore:
        self._stores.append(RecordStore(f"{name} {FORMAT_VERSION}", temporary=temporary))
        return self._stores[-1]


def hashed(*values: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()


def _warn_not_kept(reason: str) -> None:
    log.warning(
        "A named cache or filter is kept for this run only, since %s, and a change there would not "
        "show. %s.",
        reason,
        _FIXES.get(reason, "Read files with .read(field), or with Python's open"),
    )


def _value(data: bytes | memoryview | None, only_read: Label | None) -> Any:
    try:
        return None if data is None else loaded(data).value(only_read)
    except MemoryError:
        raise
    except Exception:  # A class has moved since an earlier run, so the value is made again.
        return None
