"""What a format of records in files must do, to be read both by index and as a stream.

A *record* is a sample as it lies in the file: cut out, but neither checked nor decoded. It is made
of bytes, str, numbers, tuples, lists and dicts, and is the same whichever way it was read.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Annotated, Any, BinaryIO, ClassVar, Protocol

import msgspec
import numpy as np

from feedline.core.buffers import Array
from feedline.core.nested import Columns
from feedline.formats.bookmark import Bookmark
from feedline.formats.picks import Picks
from feedline.storage.cache.tables import Table
from feedline.storage.handles import Handle
from feedline.storage.ranges import Ranges

# As another file states them. The counts of millions of files still add up within 64 bits.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class Reader(Protocol):
    """Reads ranges of a block's files."""

    @property
    def lazy(self) -> Collection[str | int]:
        """Fields of the samples for which a format may give `handles`, in place of bytes."""

    @property
    def is_on_disk(self) -> bool:
        """Whether all lie plain on a disk, so that one more read costs only a system call."""

    def handles(self, ranges: Ranges) -> list[Handle]: ...
    def each(self, ranges: Ranges) -> list[bytes]: ...
    def joined(self, ranges: Ranges) -> bytes: ...


class IndexedFormat(abc.ABC):
    """An instance holds the user's options. Every `file` is unpacked already, and at its start.

    Damage that loses the place in a file is a `FeedlineError`, with `path` and the offset.
    """

    name: ClassVar[str]  # Indexes are kept under it, so no option may change an index.
    suffixes: ClassVar[tuple[str, ...]]  # Of the files that a folder stands for, as in `walk`.
    why_empty: ClassVar[str] = "Check the path, and whatever wrote the data."  # With no records.
    digests_everything: ClassVar[bool] = True  # Whether equal digests show equal records.
    may_vary: ClassVar[bool] = False  # Whether the user's code finds the records.

    @property
    def index_name(self) -> str:
        """In the cache. It is another whenever a file's index would be."""
        return "index"

    def is_current(self, table: Table) -> bool:
        """Whether a cached index still holds, where that depends on more than its file."""
        return True

    @abc.abstractmethod
    def compression(self, head: bytes) -> str | None:
        """How a file is compressed, by its first 512 bytes: a kind of `storage.compression`."""

    @abc.abstractmethod
    def index(self, file: BinaryIO, path: str) -> Table:
        """Where the records lie. `file` may not be seekable.

        The table has "count", one int64, and "digest", 16 uint8 that depend on contents alone.
        """

    @abc.abstractmethod
    def read(self, picks: Picks, reader: Reader, rows: Array) -> Iterable[Any]:
        """The records of `picks`, in the order of `rows`. Bytes that do not fit are refused.

        The result is a list, or a block that can be sliced, iterated and parsed as that would be.
        An index may be shared with a copy that was never scanned, so it holds a check of each.
        """

    @abc.abstractmethod
    def parse(self, records: Any) -> Columns:
        """New samples, whatever was parsed beside them. A bad record is a `SampleError`."""

    def describe(self, number: int, record: Any) -> str:
        """Name a record so that a person can find it in its file."""
        return f"record {number}"


class Format(IndexedFormat):
    """One that can also be read as a stream, with no index."""

    @abc.abstractmethod
    def records(self, file: BinaryIO, path: str) -> Iterator[Any]:
        """Every record in order, reading little ahead. `file` may not be seekable."""

    def records_from(self, file: BinaryIO, path: str, bookmark: Bookmark) -> Iterator[Any]:
        """The same, for a format that can begin at a bookmark. Others are read up to it.

        It may give several small records at once, as a `Slices` that is not empty.
        """
        return self.records(file, path)

    def stream(
        self, open_file: Callable[[], BinaryIO], path: str, bookmark: Bookmark
    ) -> Iterator[Any]:
        """The same, for a format that may have to look ahead, or to open the file again."""
        with open_file() as file:
            yield from self.records_from(file, path, bookmark)


def index_table(count: int, digest: bytes, **arrays: Array) -> Table:
    """What `Format.index` returns."""
    return {
        "count": np.array([count], "<i8"),
        "digest": np.frombuffer(digest[:16], np.uint8),
        **arrays,
    }
