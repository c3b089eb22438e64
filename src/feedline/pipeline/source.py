"""What a source must do. Its methods run on workers, never in the trainer.

Reading has two halves. `fetch` and `records` do the I/O, and give *records*: samples as they are
stored. `parse` decodes those, and is the only one that may blame a sample.
"""

import abc
import functools
import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.buffers import Allocate, Array
from feedline.core.errors import whole_number
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.formats.bookmark import Bookmark
from feedline.order.keys import Words, derive, root_key
from feedline.pipeline.request import Part
from feedline.stages.stage import NO_FIELDS, Fields

MAX_LANES = 2**20


@dataclass(frozen=True)
class Streaming:
    """Sets how a stream is read. Pass it to a source as `stream`.

    The files are dealt into lanes, and each lane reads a block from each of its open files in turn.
    All three arguments affect the order of the samples.

    Args:
        open_files: The number of files that a lane reads at once. More files shuffle better and
            keep more workers busy, but take more memory.
        block_size: The number of records that are read from a file at a time.
        lanes: The number of lanes. The default is one for each rank.
    """

    open_files: int = 8
    block_size: int = 256
    lanes: int | None = None

    def __post_init__(self) -> None:
        for name in ("open_files", "block_size"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if self.lanes is not None:
            object.__setattr__(self, "lanes", whole_number("lanes", self.lanes, 1, MAX_LANES))


class Listed(NamedTuple):
    """A part, as it is found."""

    path: str
    note: bytes = b""  # Comes back as `Part.note`.


class Scanned(NamedTuple):
    """What a part holds."""

    records: int
    digest: bytes  # Of the contents, never of their location or dates.
    note: bytes = b""  # Replaces `Part.note`. It travels with every request, so it is short.
    packed: int = 0  # The part's size, if it must be unpacked to be read out of order.
    former: bytes = b""  # `RECORDS:DIGEST` in states of version 1, if they had other records.


@dataclass(frozen=True)
class Places:
    """Where a block's records lie: for each row, a part and an index within it."""

    parts: tuple[Part, ...]
    part_of: Array
    indexes: Array  # As int64.
    records: Words  # Numbered through the whole pipeline.
    passes: Words
    seed: int
    whole_files: bool = False  # The rest of these parts is needed soon, so copies would pay.
    max_bytes: int | None = None  # If the records are more, they are not wanted after all.
    lazy: Fields = NO_FIELDS  # Fields of the samples that may be handles, and not yet read.

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, row: int) -> tuple[Part, int]:
        return self.parts[self.part_of[row]], int(self.indexes[row])

    def by_part(self) -> tuple[list[Part], Array]:
        """The parts that have rows, in order, and how many each has."""
        if len(self.parts) == 1 and len(self.indexes):
            return [*self.parts], np.array([len(self.indexes)])
        counts = np.bincount(self.part_of, minlength=len(self.parts))
        return list(itertools.compress(self.parts, counts.tolist())), counts[counts > 0]

    def in_stored_order(self) -> Array:
        """The rows, part by part and by index."""
        return self.records.argsort()

    @functools.cached_property
    def key_numbers(self) -> Words:
        """What stands for each record in its random keys."""
        offsets = np.array([part.key_offset for part in self.parts], np.uint64)
        return self.records + offsets[self.part_of]

    @functools.cached_property
    def keys(self) -> Words:
        """A random key for each row, for a source that draws."""
        return derive(root_key(self.seed, "source"), self.passes, self.key_numbers)

    def select(
        self,
        rows: Array,
        whole_files: bool = False,
        max_bytes: int | None = None,
        lazy: Fields = NO_FIELDS,
    ) -> "Places":
        arrays = (self.part_of[rows], self.indexes[rows], self.records[rows], self.passes[rows])
        return Places(self.parts, *arrays, self.seed, whole_files, max_bytes, lazy)


def place_records(parts: tuple[Part, ...], records: bytes, passes: bytes, seed: int) -> Places:
    numbers = np.frombuffer(records, np.uint64)
    starts = np.array([part.first_record for part in parts], np.uint64)
    part_of = starts[1:].searchsorted(numbers, "right")
    indexes = (numbers - starts[part_of]).view(np.int64)
    return Places(parts, part_of, indexes, numbers, np.frombuffer(passes, np.uint64), seed)


class Source(abc.ABC):
    """Indexed, with `scan` and `fetch`; or if `streaming` is set a stream, with `records`."""

    streaming: Streaming | None = None
    has_former = False  # Whether its scan, even of a stream's part, may give `Scanned.former`.
    reads_together = False  # Whether many records cost less each, and it heeds `max_bytes`.
    # Whether `fetch` and `parse` can serve the parts of a source that differs only in its `names`.
    reads_for_others = False
    # Whether its records come from an object that each rank has built for itself. Ranks then
    # compare their seeds and their `scan` of its first part.
    is_users_object = False
    maps_files = False  # Whether workers map the files of its `np.memmap`s, and get no copy.

    @property
    def stream_settings(self) -> Streaming:
        """For code that only a stream reaches."""
        assert self.streaming is not None
        return self.streaming

    @property
    def may_vary(self) -> bool:
        """Whether two runs may differ, so that lanes that divide a part must check it."""
        return False

    def list_parts(self) -> list[Listed]:
        """The parts, in order. A source in memory has one, with no path."""
        return [Listed("")]

    def listed_names(self) -> Sequence[str]:
        """The paths, URLs or patterns that `list_parts` starts from, if the program gives them."""
        return ()

    def field_of_parts(self, first: Part) -> str | None:
        """A field that has one value throughout each part, and another in every other."""
        return None

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        """What each part holds; or unless `costly`, the bytes to download or unpack to learn it."""
        raise NotImplementedError

    def agreed(self, parts: Sequence[Part], scans: Sequence[Scanned]) -> Sequence[Scanned]:
        """The parts' scans, with what all must share. It runs in the trainer, with no I/O."""
        return scans

    def common_terms(self, part: Part) -> bytes:
        """What a scanned part must have in common with others to be fetched beside them."""
        return b""

    def class_names(self) -> list[str] | None:
        """The name of each label, if its samples have labels. It runs in the trainer."""
        return None

    def stored_size(self, part: Part) -> int | None:
        """A scanned part's bytes, if they are known with no I/O."""
        return None

    def why_empty(self) -> str:
        """What a user should check about a part that has no records."""
        return "Check the path, and whatever wrote the data."

    def live_count(self) -> int | None:
        """The records of an object in memory, which the trainer can change. It runs there."""
        return None

    def fetch(self, places: Places) -> Any:
        """The record at each place, as a list or a block that is sliced and iterated like one.

        A part whose digest has changed must be refused. It runs no code of the user's, and may
        run in several threads at once.
        """
        raise NotImplementedError

    def records(self, part: Part, key: int) -> Generator[Any, None, None]:
        """A stream's records, the same each time for one random `key`. Closing it frees all."""
        raise NotImplementedError

    def answer(self, arguments: bytes, worker: int, allocate: Allocate) -> Any:
        """A `Call`'s answer, as plain values, on the worker of that number."""
        raise NotImplementedError

    def in_epoch(self, epoch: int) -> "Source":
        """The source to read in a pass, if that decides more than its random key."""
        return self

    def refuse_ranks(self, rank: int) -> None:  # noqa: B027
        """Refuse to be divided among ranks, if samples would be lost. It runs in the trainer."""

    def refuse_endless(self, part: Part, records: int, files: int) -> None:  # noqa: B027
        """For a part that goes on after `records`, while some of its lane's `files` wait for it."""

    def records_from(self, part: Part, key: int, bookmark: Bookmark) -> Generator[Any, None, None]:
        """In place of `records`, for a source that can begin at a bookmark."""
        return self.records(part, key)

    @abc.abstractmethod
    def parse(self, records: Any) -> Columns:
        """New samples for any slice of such records, which are left as they are."""

    def purpose(self) -> tuple[Kind, str]:
        """What the time in `records` counts as, and under which name."""
        return "storage", "reading files"

    def describe(self, part: Part, index: int, record: Any) -> str:
        """Name a sample so that a person can find it."""
        return f"sample {index}"

    def edition(self, part: Part) -> bytes | None:
        """What any edit of this worker's copy of a part changes, or None if nothing would show."""
        return part.digest

    def confirm(self, parts: Iterable[Part]) -> None:  # noqa: B027
        """Refuse a block that has been read, if its files have been written to during the run."""
