"""A worker's open files of a stream. They are only a cache: any block can be found again."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from feedline.core.checksum import contents_of
from feedline.core.errors import FeedlineError
from feedline.execution.block_bytes import Meter, size_of
from feedline.formats.bookmark import Bookmark, Place
from feedline.formats.slices import Records, Slices, checksum_of, end_to_end, one_by_one
from feedline.pipeline.request import Pull
from feedline.pipeline.source import Source
from feedline.stages.stage import Route
from feedline.storage.files import is_pipe, shown

REPLAY_FAULT = "gave other records when it was read again"
_END = object()


class Cursor(NamedTuple):
    """A place between two blocks of a file."""

    blocks: int = 0
    checksum: int = 0  # Of all the records before it.
    mark: tuple[int, ...] = ()


class _Reader:
    """One open file."""

    def __init__(self, source: Source, pull: Pull, key: int, start: Place = ()) -> None:
        self._source, self._part, self._bookmark = source, pull.part, Bookmark(start)
        if pull.is_divided and (source.may_vary or is_pipe(pull.part.path)):
            self.records = _run_twice(source, pull, key)
        else:
            self.records = source.records_from(pull.part, key, self._bookmark)
        self._own: Iterator[Any] = self.records
        if pull.stride > 1:
            first = 0 if start else pull.phase
            self._own = itertools.islice(one_by_one(self.records), first, None, pull.stride)
        self._run: Records = []  # What is left of several records that came at once.
        self._meter, self.cursor = Meter(source.stream_settings), Cursor()
        self._put_back: tuple[Records, Cursor] | None = None

    def next_blocks(self, size: int, pull: Pull) -> tuple[Records, list[Cursor]]:
        """The records of as many as a request wants, and the cursor after each."""
        blocks, cursors = [self.next_block(size)], [self.cursor]
        room = pull.most_bytes - (last := size_of(blocks[0]))
        while len(blocks) < pull.most_blocks and len(blocks[-1]) == size and last <= room:
            last = size_of(block := self.next_block(size))
            if last > room + pull.most_bytes:  # It must wait for its own round to make room.
                self._put_back, self.cursor = (block, self.cursor), cursors[-1]
                break
            blocks.append(block)
            cursors.append(self.cursor)
            room -= last
        return end_to_end(blocks), cursors

    def next_block(self, size: int) -> Records:
        if self._put_back:
            (block, self.cursor), self._put_back = self._put_back, None
            return block
        try:
            block = self._meter.block(self._take, size, self._part)
        finally:  # A change is also the true cause of what looks like damage.
            self._source.confirm([self._part])
        mark = self._bookmark.mark(*block[-1:]) if len(block) == size else ()
        self.cursor = Cursor(self.cursor.blocks + 1, checksum_of(block, self.cursor.checksum), mark)
        return block

    def _take(self, count: int) -> Records:
        pieces: list[Records] = []
        while True:
            pieces.append(self._run[:count])
            self._run, count = self._run[count:] or [], count - len(pieces[-1])
            singles: list[Any] = []
            pieces.append(singles)
            for item in itertools.islice(self._own, count):
                if type(item) is Slices:
                    self._run, count = item, count - len(singles)
                    break
                singles.append(item)
            else:
                return end_to_end(pieces)


def _at_mark(source: Source, pull: Pull, key: int) -> _Reader | None:
    """None unless the marked record is still there. Reading from the start then tells why."""
    reader = _Reader(source, pull, key, pull.mark[:-1])
    with contextlib.suppress(FeedlineError, ValueError, LookupError, OverflowError, OSError):
        reader.next_block(1)
    if reader.cursor.mark != pull.mark:
        reader.records.close()
        return None
    reader.cursor = Cursor(pull.blocks, pull.checksum, pull.mark)
    return reader


class Readers:
    """The files that a worker has open, each at the end of the block that it gave last."""

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], _Reader] = {}  # The longest unused comes first.
        self.meters: dict[Route, Meter] = {}  # For each source's prepared samples.

    def read(self, source: Source, pull: Pull, key: int) -> tuple[Records, list[Cursor]]:
        """The records of a request's blocks, and the cursor after each."""
        size = source.stream_settings.block_size
        name = (pull.part, pull.pass_number, pull.stride, pull.phase)
        reader = self._open.pop(name, None)
        if reader and (behind := pull.blocks - reader.cursor.blocks) and (behind < 0 or pull.mark):
            reader.records.close()
            reader = None
        if pull.mark and not reader:
            reader = _at_mark(source, pull, key)
        reader = reader or _Reader(source, pull, key)
        try:
            while reader.cursor.blocks < pull.blocks:
                if len(reader.next_block(size)) < size:
                    raise replay_error(shown(pull.part.path))
            if reader.cursor.checksum != pull.checksum:
                raise replay_error(shown(pull.part.path))
            records, cursors = reader.next_blocks(size, pull)
            if len(records) == size * len(cursors):
                self._open[name] = reader
            return records, cursors
        finally:
            if name not in self._open:
                reader.records.close()
            self.close(keep=pull.open_limit)

    def close(self, keep: int = 0) -> None:
        while len(self._open) > keep:
            self._open.pop(next(iter(self._open))).records.close()


def _run_twice(source: Source, pull: Pull, key: int) -> Generator[Any, None, None]:
    """Those that divide a command's or a function's output cannot compare what they each got."""
    with (
        contextlib.closing(source.records_from(pull.part, key, Bookmark())) as first,
        contextlib.closing(source.records_from(pull.part, key, Bookmark())) as second,
    ):
        pairs = itertools.zip_longest(one_by_one(first), one_by_one(second), fillvalue=_END)
        for record, again in pairs:
            if record is _END or again is _END or contents_of(record) != contents_of(again):
                raise FeedlineError(
                    f"{shown(pull.part.path)} gives other records each time that it runs. Several "
                    "lanes or ranks run it and each keeps a share, so samples would be lost or "
                    "come twice. Give each lane a file, shard or command of its own, on ranks that "
                    "divide the lanes; or make the output the same each time and leave shuffling "
                    "to shuffle()."
                )
            yield record


def replay_error(name: str) -> FeedlineError:
    return FeedlineError(
        f"{name} {REPLAY_FAULT}, so the stream cannot go on from where it was. Keep the files "
        "unchanged and alike on all workers, and make commands, readers and iterables give the "
        "same output each time."
    )
