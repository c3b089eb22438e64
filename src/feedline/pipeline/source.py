"""What a source must do. Its methods run on workers, never in the trainer."""

import abc
from collections import defaultdict

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.nested import Columns
from feedline.order.keys import Words
from feedline.pipeline.request import Part


class Places:
    """Where a block's records lie: for each, a part and an index within it."""

    def __init__(self, parts: tuple[Part, ...], records: Words) -> None:
        starts = np.array([part.first_record for part in parts], np.uint64)
        self._parts = parts
        self._part_of = np.searchsorted(starts, records, side="right") - 1
        self.indexes = (records - starts[self._part_of]).astype(np.int64)

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, row: int) -> tuple[Part, int]:
        return self._parts[self._part_of[row]], int(self.indexes[row])

    def by_part(self) -> list[tuple[Part, list[tuple[int, int]]]]:
        """Each part, with the (row in the block, index in the part) of its records."""
        groups = defaultdict(list)
        for row, (part, index) in enumerate(
            zip(self._part_of.tolist(), self.indexes.tolist(), strict=True)
        ):
            groups[part].append((row, index))
        return [(self._parts[part], wanted) for part, wanted in groups.items()]


class Source(abc.ABC):
    parts_are_classes = False

    def list_parts(self) -> list[str]:
        """The parts' paths, in order. A source in memory has one part, with no path."""
        return [""]

    @abc.abstractmethod
    def scan(self, path: str) -> tuple[int, bytes]:
        """A part's number of records and the digest of its contents."""

    @abc.abstractmethod
    def read(self, places: Places) -> Columns:
        """The samples at these places. A part whose digest has changed must be refused."""

    def describe(self, part: Part, index: int) -> str:
        """Name a sample so that a person can find it."""
        return f"sample {index}"


def changed_error(path: str) -> FeedlineError:
    return FeedlineError(
        f"{path} is not what it was when the loader scanned it: it has changed, or this worker "
        "has another copy. Give all workers the same files, and start a new loader."
    )
