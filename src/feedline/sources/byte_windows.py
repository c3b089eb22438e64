"""Windows of a fixed length, cut from files of text or tokens."""

import functools
import hashlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError, whole_number
from feedline.core.nested import NUMERIC_KINDS, Columns
from feedline.dataset.dataset import Dataset
from feedline.formats import items, npy
from feedline.formats.items import DType, Items
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Source, Streaming
from feedline.sources import contents
from feedline.sources.contents import Contents
from feedline.sources.names import Files, Names, from_files, streamed
from feedline.sources.outlines import outline_of
from feedline.sources.versions import FileSource, note, terms_of, with_known_files
from feedline.stages.shuffle import Draw
from feedline.storage.cache.tables import Table
from feedline.storage.compression import with_compressed
from feedline.storage.files import File, changed_error, for_files, is_pipe, shown, stat
from feedline.storage.listing import listing
from feedline.storage.listing.folders import has_suffix
from feedline.storage.listing.selection import Selection, refusal
from feedline.storage.ranges import Ranges

_TEXT_SUFFIXES = with_compressed(".txt", ".text")
_TOKEN_SUFFIXES = with_compressed(".bin", ".npy", ".raw", ".tokens")
_CHUNK_BYTES = 1 << 18


class _Default(str):
    """Tells a dtype that was left out, which a header overrides, from one that was given."""


_BYTES = _Default("uint8")


def byte_windows(
    files: Files,
    length: int,
    dtype: DTypeLike = _BYTES,
    stride: int | None = None,
    *,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read fixed-length windows of bytes or tokens, and give each as `{"tokens": array}`.

    By default each window starts at a random place, in a file that is drawn in proportion to its
    size. An epoch then has as many windows as fit in all the files together.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.bin`, a list of
            those, or a `file_list`.
        length: The number of items in a window. A shorter file is padded with zeros.
        dtype: The type of the items. A `.npy` file or a shard of llm.c states its own.
        stride: If given, an epoch has every whole window that starts at a multiple of this, in
            order. Use it for validation.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
    """
    length = whole_number("length", length, 1)
    stride = None if stride is None else whole_number("stride", stride, 1)
    given = None if dtype is _BYTES or dtype is None else _numeric(dtype)

    def make_source(names: Names, streaming: Streaming | None) -> Source:
        if streaming and not stride:
            raise UsageError(
                "Random windows need the size of every file, which a pipe does not give. Pass "
                "stride= to read its windows in order, or name files or URLs."
            )
        return _Windows(names, length, stride, given, streaming)

    if stride:
        return from_files(files, stream, make_source)
    pipeline = from_files(files, False, make_source)._pipeline
    order = (Draw(length), *pipeline.sample_order)
    return streamed(Dataset(replace(pipeline, sample_order=order)), stream)


class Run(NamedTuple):
    """A file's items."""

    contents: Contents
    is_swapped: bool  # Whether they are stored in the other byte order.
    offset: int
    items: int


@dataclass(frozen=True, eq=False)
class _Windows(FileSource):
    """Without a stride a record is an item, so drawing records weights the files by size."""

    names: Names
    length: int
    stride: int | None
    dtype: DType | None
    streaming: Streaming | None

    reads_together = reads_for_others = has_former = True

    def list_parts(self) -> list[Listed]:
        selections = self.names.select(_TEXT_SUFFIXES + _TOKEN_SUFFIXES)
        for each in selections:
            _refuse_a_mixture(each)
        paths = listing.checked_paths(selections)
        return self.listed(paths, [self._common_type(paths).str.encode()] * len(paths))

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        def scan_one(part: Part) -> Scanned | int:
            file = stat(part.path)
            contents.refuse_unwritten(file.path, file.size)
            if (outline := outline_of(file, costly)) is None:
                return file.size
            run, digest = self._run(part, file, outline)
            packed = file.size if run.contents.compression else 0
            noted = note(terms_of(part), file)
            return Scanned(self._count(run.items), digest, noted, packed, self._former(outline))

        return for_files(scan_one, parts, [part.path for part in parts])

    def common_terms(self, part: Part) -> bytes:
        return terms_of(part)

    def fetch(self, places: Places) -> Array:
        parts, counts = places.by_part()
        dtype, order = np.dtype(terms_of(parts[0]).decode()), places.in_stored_order()

        def read(runs: list[Run]) -> Array:
            held, *numbers = zip(*runs, strict=True)
            is_swapped, offsets, totals = np.array(numbers, np.int64).repeat(counts, axis=1)
            rows, starts = order, places.indexes[order] * (self.stride or 1)
            if not self.stride:
                choices = np.maximum(1, totals - self.length + 1).astype(np.uint64)
                drawn = (places.keys[order] % choices).astype(np.int64)
                # In each file by offset, so that windows which lie close are read together.
                by_offset = np.argsort(places.records[order].astype(np.int64) - starts + drawn)
                rows, starts = order[by_offset], drawn[by_offset]
            sizes = np.minimum(totals, self.length) * dtype.itemsize
            ranges = Ranges(counts, offsets + starts * dtype.itemsize, sizes)
            reader = contents.BlockReader(held, self, places)
            if sizes.min() == (width := self.length * dtype.itemsize):
                data = reader.joined(ranges)
            else:
                data = b"".join([chunk.ljust(width, b"\0") for chunk in reader.each(ranges)])
            windows = np.empty((len(rows), self.length), dtype)
            windows[rows] = np.frombuffer(data, dtype).reshape(windows.shape)
            if len(swapped := rows[is_swapped > 0]):
                windows[swapped] = windows[swapped].byteswap()
            return windows

        return with_known_files(parts, self._learn, read)

    def records(self, part: Part, key: int) -> Generator[tuple[str, bytes], None, None]:
        assert self.stride
        name = shown(part.path)
        with _open(part) as file:
            held = file.read(npy.MAX_HEADER_BYTES)
            found = self._items(part, held)
            width, step = (n * found.stored.itemsize for n in (self.length, self.stride))
            size, start, is_short = len(held), found.offset, True
            while True:
                while start + width <= len(held):
                    yield found.stored.str, held[start : start + width]
                    start, is_short = start + step, False
                if not (more := file.read(max(width, _CHUNK_BYTES))):
                    break
                used = min(start, len(held))
                held, start, size = held[used:] + more, start - used, size + len(more)
        if found.total(size, name) and is_short:
            yield found.stored.str, held[start:].ljust(width, b"\0")

    def parse(self, records: Any) -> Columns:
        if isinstance(records, np.ndarray):
            return {"tokens": records.copy()}
        windows = [np.frombuffer(data, stored) for stored, data in records]
        return {"tokens": np.array(windows, windows[0].dtype.newbyteorder("="))}

    def describe(self, part: Part, index: int, record: Any) -> str:
        where = f"the window at item {index * self.stride:,}" if self.stride else "a window"
        return f"{where} of {shown(part.path)}"

    def _common_type(self, paths: Sequence[str]) -> DType:
        """That of the first file with anything in it, since a batch has one type."""
        if self.dtype is not None:
            return self.dtype.newbyteorder("=")
        for path in paths:
            if is_pipe(path):  # A command is run only to be read.
                break
            if self.streaming or (outline := outline_of(stat(path), costly=False)) is None:
                with _open(path) as file:
                    head = file.read(npy.MAX_HEADER_BYTES)
            else:
                head = outline["head"].tobytes()
            if head:
                return items.read_items(head, shown(path), None).native
        return np.dtype(np.uint8)

    def _items(self, part: Part, head: bytes) -> Items:
        found = items.read_items(head, shown(part.path), self.dtype)
        if head and found.native != (common := np.dtype(terms_of(part).decode())):
            raise FeedlineError(
                f"{shown(part.path)} holds {found.native}, but the dataset's type is {common}, "
                "from its first file. Give all the files one type, and pass it as dtype= if any "
                "of them is a pipe or has no header."
            )
        return found

    def _run(self, part: Part, file: File, outline: Table) -> tuple[Run, bytes]:
        found = self._items(part, outline["head"].tobytes())
        size = outline["size"].item()
        held = Contents.of(file, outline["compression"].tobytes().decode() or None, size)
        run = Run(
            held, not found.stored.isnative, found.offset, found.total(size, shown(file.path))
        )
        mark = " llm.c" if items.is_llmc(outline["head"].tobytes()) else ""
        return run, self._digest(outline, found.stored.str + mark)

    def _former(self, outline: Table) -> bytes:
        """States of version 1 took llm.c's header for tokens."""
        if not items.is_llmc(outline["head"].tobytes()):
            return b""
        stored = np.dtype(np.uint8) if self.dtype is None else self.dtype
        count = self._count(outline["size"].item() // stored.itemsize)
        return b"%d:%b" % (count, self._digest(outline, stored.str))

    def _digest(self, outline: Table, stored: str) -> bytes:
        terms = f"{outline['size'].item()} {stored} {self.length} {self.stride}".encode()
        return hashlib.sha256(outline["probe"].tobytes() + terms).digest()[:16]

    def _learn(self, part: Part, file: File) -> Run:
        outline = outline_of(file, costly=True)
        assert outline is not None
        try:
            run, digest = self._run(part, file, outline)
        except FeedlineError as error:  # It was sound when it was scanned.
            raise changed_error(part.path) from error
        if digest != part.digest:
            raise changed_error(part.path)
        return run

    def _count(self, total: int) -> int:
        if self.stride is None or not total:
            return total
        return max(0, total - self.length) // self.stride + 1


def _open(source: str | Part) -> BinaryIO:
    path = source if isinstance(source, str) else source.path
    sniff = functools.partial(items.compression, name=shown(path))
    return contents.open_in_order(source, sniff, items.TRIAL_BYTES)


def _refuse_a_mixture(selection: Selection) -> None:
    """Tokenizers leave their output beside their input, and a folder stands for both."""
    text, tokens = (
        next((path for path in selection.paths if has_suffix(path, suffixes)), None)
        for suffixes in (_TEXT_SUFFIXES, _TOKEN_SUFFIXES)
    )
    if selection.pattern and text and tokens:
        raise refusal(
            selection.pattern,
            f"has both text, such as {shown(text)}, and numbers, such as {shown(tokens)}, which "
            "would be read as one type. Name those that are meant with a glob",
        )


def _numeric(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype)
        if found.kind in NUMERIC_KINDS:
            return found
    except (TypeError, ValueError):
        pass
    raise UsageError(f"dtype={dtype!r} is not allowed. Pass a type of number, such as 'uint16'.")
