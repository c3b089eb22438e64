"""Lets a stream go on in the middle of a file, without reading what comes before."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.core.checksum import checksum

Place = tuple[int, ...]  # A record's offset, and whatever else its format needs to begin there.

_NEAR = 1 << 18  # To read so much again costs about what a seek does, and checks every record.


@dataclass
class Bookmark:
    """Tells a reader at which record to `start`, and learns from it where later ones lie.

    The reader sets `place_of`, which is only asked about a record of the last item that it gave. If
    the file can seek, its source sets `file_check`, from contents that every copy of it has.
    """

    start: Place = ()
    place_of: Callable[[Any], Place] | None = None
    file_check: int | None = None

    def mark(self, record: Any) -> tuple[int, ...]:
        """The record's place, and a checksum to know it by. Empty if it is to be read up to."""
        place = self.place_of(record) if self.place_of and self.file_check is not None else ()
        return (*place, checksum(record, self.file_check or 0)) if place[:1] >= (_NEAR,) else ()
