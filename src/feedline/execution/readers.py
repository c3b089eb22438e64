"""A worker's open files of a stream. They are only a cache: any block can be had by rereading."""

import contextlib
import itertools
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from feedline.core.checksum import checksum
from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Pull
from feedline.pipeline.source import Source
from feedline.storage.files import is_pipe, shown

REPLAY_FAULT = "gave other records when it was read again"


@dataclass
class _Reader:
    source: Source
    records: Generator[Any, None, None]
    blocks: int = 0
    checksum: int = 0

    def next_block(self, pull: Pull, size: int) -> list[Any]:
        try:
            stop = size * pull.stride
            block = list(itertools.islice(self.records, pull.phase, stop, pull.stride))
        finally:  # A change is also the true cause of what looks like damage.
            self.source.confirm([pull.part])
        self.blocks += 1
        self.checksum = checksum(block, self.checksum)
        return block


class Readers:
    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], _Reader] = {}  # The longest unused comes first.

    def read(self, source: Source, pull: Pull, key: int) -> tuple[list[Any], int]:
        """The records of a block, and the running checksum after it."""
        assert source.streaming is not None
        size = source.streaming.block_size
        name = (pull.part, pull.pass_number, pull.stride, pull.phase)
        reader = self._open.pop(name, None)
        if reader and reader.blocks > pull.blocks:
            reader.records.close()
            reader = None
        reader = reader or _Reader(source, _records(source, pull, key))
        try:
            while reader.blocks < pull.blocks:
                if len(reader.next_block(pull, size)) < size:
                    raise replay_error(shown(pull.part.path))
            if reader.checksum != pull.checksum:
                raise replay_error(shown(pull.part.path))
            block = reader.next_block(pull, size)
            if len(block) == size:
                self._open[name] = reader
            return block, reader.checksum
        finally:
            if name not in self._open:
                reader.records.close()
            self.close(keep=pull.open_limit)

    def close(self, keep: int = 0) -> None:
        while len(self._open) > keep:
            self._open.pop(next(iter(self._open))).records.close()


def _records(source: Source, pull: Pull, key: int) -> Generator[Any, None, None]:
    if pull.is_divided and (source.is_users_object or is_pipe(pull.part.path)):
        return _run_twice(source, pull, key)
    return source.records(pull.part, key)


def _run_twice(source: Source, pull: Pull, key: int) -> Generator[Any, None, None]:
    """Those that divide a command or an iterable each run it, and cannot compare what they got."""
    with (
        contextlib.closing(source.records(pull.part, key)) as first,
        contextlib.closing(source.records(pull.part, key)) as second,
    ):
        sums = map(checksum, second)
        for record in first:
            if checksum(record) != next(sums, None):
                raise _varying_error(pull)
            yield record
        if next(sums, None) is not None:
            raise _varying_error(pull)


def _varying_error(pull: Pull) -> FeedlineError:
    return FeedlineError(
        f"{shown(pull.part.path)} gives other records each time that it runs. Several lanes or "
        "ranks run it and each keeps a share, so samples would be lost or come twice. Give each "
        "lane a shard or a command of its own, on ranks that divide the lanes; or make the output "
        "the same each time and leave shuffling to shuffle()."
    )


def replay_error(name: str) -> FeedlineError:
    return FeedlineError(
        f"{name} {REPLAY_FAULT}, so the stream cannot go on from where it was. Keep the files "
        "unchanged and alike on all workers, and make commands, readers and iterables give the "
        "same output each time."
    )
