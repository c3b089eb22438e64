"""Arrays in memory or mapped from disk, a row of each to a sample."""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from feedline.code.digest import mapped_path
from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import UsageError
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.pipeline.kinds import IndexedPipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Scanned, Source
from feedline.sources.versions import note, refuse_if_written
from feedline.storage import stamps
from feedline.storage.files import File, MissingError, changed_error, stat
from feedline.storage.identity import identity

# A digest covers evenly spaced rows, since all of them could be terabytes.
_DIGEST_BYTES = 16 << 20
_DIGEST_LIST_ROWS = 4096

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[tuple[bytes, bytes]]).decode


def arrays(dict_or_tuple: Any) -> Dataset:
    """Make a dataset of arrays in memory, in which a sample is one row of each array.

    Args:
        dict_or_tuple: The arrays, which must be equally long. Each sample has the same structure.
    """
    if isinstance(dict_or_tuple, list):
        raise UsageError(
            "arrays got a list, which could hold either fields or samples. Pass a dict or tuple "
            "of arrays, or give a list of samples to fl.source."
        )
    columns = _as_columns(dict_or_tuple, "")
    lengths = {name or "the array": column.length for name, column in _leaves(columns, "")}
    if len(set(lengths.values())) != 1:
        raise UsageError(
            f"arrays needs at least one array, and the same length in all, but got {lengths}. "
            "The first axis counts samples."
        )
    has_files = any(column.path for _, column in _leaves(columns, ""))
    return Dataset(IndexedPipeline(_Arrays(columns, has_files)))


class _Column:
    """One array. If it is a file mapped for reading, workers map the file and get no copy."""

    def __init__(self, values: Array | list[Any]) -> None:
        self._values = values
        self.length = len(values)
        self.path = mapped_path(values)

    def take(self, indexes: Array) -> Array | list[Any]:
        values = self._values
        if isinstance(values, list):
            return [nested.detached(values[index]) for index in indexes.tolist()]
        return np.ascontiguousarray(values[indexes], values.dtype.newbyteorder("="))

    def digest(self) -> bytes:
        values = self._values
        if isinstance(values, list):
            return _digest(values[:: max(1, self.length // _DIGEST_LIST_ROWS)])
        return _digest(values[:: 1 + values.nbytes // _DIGEST_BYTES])

    def __reduce__(self) -> tuple[Any, ...]:
        values = self._values
        # A slice of a mapped file has another array as its base, and a misleading offset.
        if (
            isinstance(values, np.memmap)
            and isinstance(values.base, mmap.mmap)
            and values.mode != "c"
            and values.filename
            and os.path.exists(values.filename)
        ):
            order = "C" if values.flags.c_contiguous else "F"
            layout = (values.dtype, "r", values.offset, values.shape, order)
            return _mapped_column, (os.fspath(values.filename), layout, self.digest())
        return _Column, (values,)


def _digest(value: Any) -> bytes:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in nested.NUMERIC_KINDS:
        contents = f"{value.dtype} {value.shape}".encode() + value.tobytes()
    elif isinstance(value, list | tuple | dict):
        contents = b"".join(map(_digest, value.items() if isinstance(value, dict) else value))
    else:  # The text of another type could hold an address, which differs in every run.
        contents = ascii(value).encode() if isinstance(value, str | bytes | int | float) else b""
    return hashlib.sha256(contents).digest()


def _mapped_column(path: str, layout: tuple[Any, ...], digest: bytes) -> _Column:
    column = _Column(np.memmap(path, *layout))
    if column.digest() != digest:
        raise changed_error(path)
    return column


@dataclass(frozen=True, eq=False)
class _Arrays(Source):
    columns: Any
    has_files: bool

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        columns = [column for _, column in _leaves(self.columns, "")]
        digest = hashlib.sha256(b"".join(sorted(column.digest() for column in columns)))
        files = [_flushed(path) for path in self._paths() if os.path.isfile(path)]
        notes = [(os.fsencode(file.path), note(b"", file)) for file in files]
        return [Scanned(columns[0].length, digest.digest()[:16], _encode(notes))]

    def fetch(self, places: Places) -> Array:
        # Before as well as after, since to touch a mapping of a file that has shrunk is fatal.
        if self.has_files:
            self.confirm([places[0][0]])
        return places.indexes

    def parse(self, records: Array) -> Columns:
        return _take(self.columns, records)

    def confirm(self, parts: Iterable[Part]) -> None:
        for part in parts if self.has_files else ():
            for path, noted in _decode(part.note):
                with contextlib.suppress(MissingError):  # Its mapping is as it was.
                    refuse_if_written(Part(path, 0, note=noted))

    def edition(self, part: Part) -> bytes | None:
        """The digest covers only some rows. Arrays in memory count as part of the code."""
        return part.digest + b"".join(
            os.fsencode(identity(stat(path))) for path in self._paths() if os.path.isfile(path)
        )

    def _paths(self) -> list[str]:
        return sorted({column.path for _, column in _leaves(self.columns, "") if column.path})


def _flushed(path: str) -> File:
    stamps.flush(path)
    return stat(path)


def _take(columns: Any, indexes: Array) -> Columns:
    if isinstance(columns, _Column):
        return columns.take(indexes)
    if isinstance(columns, dict):
        return {name: _take(column, indexes) for name, column in columns.items()}
    return nested.like_tuple(columns, (_take(column, indexes) for column in columns))


def _as_columns(value: Any, path: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_columns(item, nested.inside(path, name)) for name, item in value.items()}
    if isinstance(value, tuple):
        items = (_as_columns(item, nested.inside(path, i)) for i, item in enumerate(value))
        return nested.like_tuple(value, items)
    if isinstance(value, list):
        return _Column(list(value))
    subject = f"The field {path!r}" if path else "The data"
    try:
        array = np.asanyarray(value)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"{subject} is not an array that NumPy can read: {error}") from None
    if array.ndim == 0:
        raise UsageError(
            f"{subject} is {type(value).__name__}, which has no rows. Give arrays a "
            "dict or tuple of arrays; for other objects use fl.source."
        )
    if array.dtype.kind in "USTO":
        return _Column(array.tolist())
    if array.dtype.kind not in nested.NUMERIC_KINDS or isinstance(array, np.ma.MaskedArray):
        raise UsageError(
            f"{subject} is a {type(array).__name__} of {array.dtype}, which cannot go "
            "into a batch. Convert it to a plain array of numbers or strings."
        )
    return _Column(array)


def _leaves(columns: Any, path: str) -> Iterator[tuple[str, _Column]]:
    if isinstance(columns, _Column):
        yield path, columns
    else:
        for name, column in columns.items() if isinstance(columns, dict) else enumerate(columns):
            yield from _leaves(column, nested.inside(path, name))
