"""Parquet's rows in any order. Importing this loads pyarrow.

Reaching one row means decoding its row group. So each section is decoded once, into Arrow's own
format in the cache, which all of a host's workers map. Without a cache, each keeps a few in memory.
"""

import bisect
import contextlib
import functools
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.settings import cache_limit
from feedline.formats import parquet
from feedline.formats.parquet import Names, Row
from feedline.storage.cache import mapped
from feedline.storage.cache.cache import how_to_make_room
from feedline.storage.cache.copies import local_copy
from feedline.storage.cache.space import Space
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, is_remote, refuse_a_change, shown
from feedline.storage.identity import identity
from feedline.storage.recent import Recent

_MEMORY_BYTES = 1 << 30
_MAX_SECTIONS = 16_384  # Their share of the kernel's limit on mappings.

log = logging.getLogger("feedline")


def read_rows(file: File, table: Table, names: Names, numbers: Sequence[int]) -> list[Row]:
    places = np.searchsorted(table["rows"], numbers, side="right") - 1
    rows: list[Any] = [None] * len(numbers)
    for place in sorted(set(places.tolist())):
        section, first = _section(file, table, names, place), table["rows"].item(place)
        mapped.confirm(section.memory)  # Arrow believes its offsets, and damage could crash it.
        for n in np.flatnonzero(places == place).tolist():
            rows[n] = section.row(numbers[n] - first)
        mapped.confirm(section.memory)
    # No byte of the file may have been read. Asking a server would cost a request, though.
    if not is_remote(file.path):
        refuse_a_change(file)
    return rows


class _Section:
    def __init__(
        self, batches: list[pa.RecordBatch], names: Names, memory: memoryview | None = None
    ) -> None:
        self._getters = [parquet.row_getter(batch, names) for batch in batches]
        self._starts = [0, *itertools.accumulate(batch.num_rows for batch in batches)]
        self.size: int = sum(batch.nbytes for batch in batches)
        self.memory = memory

    def row(self, number: int) -> Row:
        batch = bisect.bisect(self._starts, number) - 1
        return self._getters[batch](number - self._starts[batch])


# Open sections. Mapped ones and those in memory each have a budget of their own.
_mapped: Recent[_Section] = Recent(_MAX_SECTIONS, attrgetter("size"))
_in_memory: Recent[_Section] = Recent(_MAX_SECTIONS, attrgetter("size"))


def _section(file: File, table: Table, names: Names, place: int) -> _Section:
    key = f"parquet rows {table['rows'][place : place + 2].tolist()} {names} {identity(file)}"
    kept_as = f"{key} {mapped.losses()}"
    if section := _mapped.get(kept_as) or _in_memory.get(kept_as):
        return section
    decode = functools.partial(parquet.batches, file, table, names, [place], shown(file.path))
    size = table["sizes"].item(place)
    with (
        local_copy(key, lambda: io.BufferedReader(Encoder(decode())), size, whole=True) as copy,
        contextlib.suppress(mapped.LostError),
    ):
        if copy:
            memory = copy.mapped()
            section = _Section(list(pa.ipc.open_stream(pa.py_buffer(memory))), names, memory)
    if section:  # A mapping keeps its file's room on the disk, even once the cache has evicted it.
        _mapped.put(kept_as, section, cache_limit())
        return section
    section = _Section(list(decode()), names)
    if _in_memory.put(kept_as, section, _MEMORY_BYTES):
        _warn_once()
    return section


@functools.cache
def _warn_once() -> None:
    log.warning(
        "Decoded Parquet rows fit neither in the cache nor in a worker's memory, so a shuffled "
        "epoch decodes them many times. %s. Or use shuffle(window_files=N) or stream=True.",
        how_to_make_room(Space.current()),
    )


class Encoder(io.RawIOBase):
    """Batches as an Arrow stream, so that a large row group is never all in memory."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._written = io.BytesIO()
        self._writer: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._written.readinto(buffer):
            return count
        self._written.seek(0)
        self._written.truncate()
        if (batch := next(self._batches, None)) is not None:
            self._writer = self._writer or pa.ipc.new_stream(self._written, batch.schema)
            self._writer.write_batch(batch)
        self._written.seek(0)
        return self._written.readinto(buffer)
