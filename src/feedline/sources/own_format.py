"""A format of the user's own, from a function that finds its records and one that parses them."""

import array
import contextlib
import io
import itertools
import operator
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash

from feedline.code import causes, inputs, seeding
from feedline.code.digest import digest_of
from feedline.code.generators import OwnGenerators
from feedline.code.seeding import function_name
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import RECORD
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.formats.base import Format, Reader, index_table
from feedline.formats.picks import Picks
from feedline.formats.refusals import too_large
from feedline.formats.rewindable import Rewindable
from feedline.pipeline.source import Streaming
from feedline.sources.names import Files
from feedline.sources.records import record_files
from feedline.storage.cache.tables import Table
from feedline.storage.compression import detect
from feedline.storage.files import File
from feedline.storage.identity import this_run
from feedline.storage.ranges import Ranges

Scan = Callable[[BinaryIO], Iterable[tuple[int, int]]]

# Remote files are indexed in threads, which a user's function does not expect.
_one_scan = threading.RLock()
_digests: weakref.WeakKeyDictionary["_Own", tuple[str, str]] = weakref.WeakKeyDictionary()


def records(
    files: Files,
    scan: Scan,
    parse: Callable[[bytes], Any] | None = None,
    *,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read a file format of your own, in which each record is a range of bytes.

    The result is indexed, so it can be shuffled in full and resumes at once.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.rec`, a list of
            those, or a `file_list`.
        scan: A function that takes an open binary file, and yields `(offset, size)` for each record
            in it.
        parse: A function that turns a record's bytes into a sample. It is seeded as a `map`
            function is. Without it, each sample is `{"record": bytes}`.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
    """
    if not callable(scan):
        raise UsageError(f"records needs a function as its scan, not {scan!r}.")
    if not (parse is None or callable(parse)):
        raise UsageError(f"records needs a function as its parse, not {parse!r}.")
    data = record_files(files, _Own(scan, is_parsed=parse is not None), stream=stream)
    return data if parse is None else data.map(parse)


@dataclass(frozen=True, eq=False)
class _Own(Format):
    """Its records are bytes. To parse them is the user's code, and so a `Map` like any other."""

    scan: Scan
    is_parsed: bool

    name, suffixes, may_vary = "records", (), True
    why_empty = "Check that the scan function yields (offset, size) for each record."

    @property
    def index_name(self) -> str:
        """It is fixed for a run before the first scan, which may change what `scan` holds."""
        with _one_scan:
            if (known := _digests.get(self)) is None or known[0] != this_run():
                known = _digests[self] = this_run(), digest_of(self.scan, this_run())
        return f"index by {known[1]}"

    def compression(self, head: bytes) -> str | None:
        kind = detect(head, ("gzip", "zstd", "bzip2", "xz"))
        try:  # The magic number of gzip is short enough to be a record's length.
            zlib.decompressobj(31).decompress(head if kind == "gzip" else b"", len(head))
        except zlib.error:
            return None
        return kind

    def index(self, file: BinaryIO, path: str) -> Table:
        digest, offsets, sizes = xxhash.xxh3_128(), array.array("q"), array.array("q")
        with _one_scan, self._seeded(), inputs.opened_here() as opened:
            for offset, size, pieces in self._spans(file, path):
                offsets.append(offset)
                sizes.append(size)
                for piece in pieces:
                    digest.update(piece)
        digest.update(sizes.tobytes())
        others = [(os.fsencode(each.path), each.size, each.version) for each in opened]
        return index_table(
            len(sizes),
            digest.digest(),
            offsets=np.array(offsets, "<i8"),
            sizes=np.array(sizes, "<i8"),
            opened=np.frombuffer(msgspec.msgpack.encode(others), np.uint8),
        )

    def is_current(self, table: Table) -> bool:
        """Not if another file that `scan` read has changed."""
        opened = msgspec.msgpack.decode(table["opened"].tobytes())
        files = [File(os.fsdecode(path), *rest) for path, *rest in opened]
        return not files or all(inputs.are_unchanged(files))

    def read(self, picks: Picks, reader: Reader, rows: Array) -> list[Any]:
        ranges = Ranges(picks.counts, picks.column("offsets"), picks.column("sizes"))
        picks.refuse_large(ranges.sizes, "record")
        return list(map(reader.each(ranges).__getitem__, rows.tolist()))

    def records(self, file: BinaryIO, path: str) -> Iterator[bytes]:
        for number, (_, size, pieces) in enumerate(self._spans(file, path)):
            whole = io.BytesIO()
            for piece in pieces:
                if whole.write(piece) and whole.tell() > RECORD.value:
                    raise too_large(path, f"record {number:,}", size)
            yield whole.getvalue()

    def parse(self, records: list[Any]) -> Columns:
        return list(records) if self.is_parsed else {"record": list(records)}

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Each host indexes for itself, so a scan that draws must draw the same on all."""
        (own := OwnGenerators()).find(self.scan)
        with seeding.globals_restored(), own.restored():
            seeding.seed_globals(0)
            own.seed(0)
            yield

    def _spans(self, source: BinaryIO, path: str) -> Iterator[tuple[int, int, Iterator[bytes]]]:
        """Each record's offset and size, and its bytes in pieces."""
        with contextlib.ExitStack() as stack:
            file = Rewindable(source, path, stack)
            for number, found in enumerate(self._scanned(file)):
                try:
                    offset, size = map(operator.index, found)
                except (TypeError, ValueError):
                    offset = size = -1
                if min(offset, size) < 0 or offset + size >= 2**63:
                    raise FeedlineError(
                        f"For record {number} of {path}, the scan {function_name(self.scan)} gave "
                        f"{found!r:.80}. Yield (offset, size), as two whole numbers from 0 on."
                    )
                yield offset, size, self._pieces(file, number, offset, size)
            # A command that failed and a wrong checksum show only at the end.
            while not source.seekable() and source.read(1 << 20):
                pass

    def _scanned(self, file: Rewindable) -> Iterator[Any]:
        count = 0
        try:
            with inputs.watched(only_files=True):
                spans: object = self.scan(io.BufferedReader(file))
            if not isinstance(spans, Iterable):
                raise TypeError(f"it returned {type(spans).__name__}, not a list or a generator")
            for span in _watched(iter(spans)):
                file.raise_fault()
                yield span
                count += 1
            file.raise_fault()
        except Exception as error:
            file.raise_fault()
            raise FeedlineError(
                f"In {file.name}, after {count} records, the scan {function_name(self.scan)} "
                f"raised {causes.summary(error)}\nMend the scan or the file; or if this file is of "
                "another format, name only the right ones."
            ) from causes.redacted(error)

    def _pieces(self, file: Rewindable, number: int, offset: int, size: int) -> Iterator[bytes]:
        at, stop = offset, offset + size
        while at < stop and (piece := file.piece(at, stop - at)):
            yield piece
            at += len(piece)
        if at < stop or (stop and not size and not file.piece(stop - 1, 1)):
            raise FeedlineError(
                f"{file.name} has {file.length():,} bytes, but the scan {function_name(self.scan)} "
                f"puts record {number} at bytes {offset:,} to {stop:,}. Copy the file again if it "
                "is cut short; or else make the scan yield (offset, size)."
            )


def _watched(spans: Iterator[Any]) -> Iterator[Any]:
    """A named cache after a stream must see the other files that the scan opens."""
    while True:
        with inputs.watched(only_files=True):
            found = list(itertools.islice(spans, 1))
        if not found:
            return
        yield from found
