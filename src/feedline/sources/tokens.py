"""Documents from tokenised files: Megatron's, or flat ones."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError, UsageError, whole_number
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.formats import items, megatron, npy
from feedline.formats.items import DType, Items
from feedline.formats.picks import Picks
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Places, Scanned, Streaming
from feedline.sources import contents
from feedline.sources.contents import Contents
from feedline.sources.names import Files, Names, from_files, streamed
from feedline.sources.outlines import outline_of
from feedline.sources.versions import FileSource, note, remember, with_known_files
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.compression import with_compressed
from feedline.storage.files import (
    File,
    MissingError,
    changed_error,
    for_files,
    is_remote,
    open_file,
    shown,
    stat,
)
from feedline.storage.identity import identity
from feedline.storage.listing.folders import has_suffix
from feedline.storage.listing.listing import FileNames

SUFFIXES = with_compressed(".bin", ".npy")
_BIN, _IDX = (re.compile(rf"\.{end}(\.\w+)?(?=$|\?)") for end in ("bin", "idx"))
_CHUNK_BYTES = 1 << 22
_SAMPLE_BYTES = 4096  # Of a file with no header, on which its type is tried.
_INT32 = np.dtype(np.int32)


def tokens(
    files: Files,
    dtype: DTypeLike | None = None,
    *,
    eos: int | None = None,
    max_length: int = 131_072,
    stream: bool | Streaming = False,
) -> Dataset:
    """Read files that are already tokenised, and give each document as int32 `tokens`.

    The files may be Megatron's `.bin` with its `.idx`, flat `.bin` files, `.npy` files or shards of
    llm.c.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.bin`, a list of
            those, or a `file_list`.
        dtype: The type of the stored tokens, such as `"uint16"`. Only a file with no header or
            index needs it.
        eos: The token that ends a document in a flat file. Without it, the file is one document.
        max_length: The most tokens in a sample. A longer document comes in several pieces.
        stream: If true or a `Streaming`, the result is a stream. The files are still indexed first.
    """
    given = None if dtype is None else _integer(dtype)
    eos = None if eos is None else whole_number("eos", eos, 0)
    max_length = whole_number("max_length", max_length, 1, 2**28)

    def make_source(names: Names, streaming: Streaming | None) -> _Tokens:
        if streaming:
            raise UsageError(
                "tokens reads by index, which a pipe does not allow. Name files or URLs."
            )
        return _Tokens(names, given, eos, max_length)

    return streamed(from_files(files, False, make_source), stream)


class _Index(NamedTuple):
    contents: Contents
    dtype: DType
    table: Table  # Its "bounds" are the byte at which each sample starts, and the last ends.

    @property
    def digest(self) -> bytes:
        return self.table["digest"].tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class _Tokens(FileSource):
    """A record is an array of the file's own type."""

    names: Names
    dtype: DType | None
    eos: int | None
    max_length: int

    reads_together = reads_for_others = True

    def list_parts(self) -> list[Listed]:
        paths = _resolved(self.names)
        named, found = set(paths), for_files(_data_file, paths, paths)
        pairs = zip(paths, found, strict=True)  # A glob finds both files of a pair.
        return self.listed([data for path, data in pairs if data == path or data not in named])

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        def scan_one(part: Part) -> Scanned | int:
            file = stat(part.path)
            contents.refuse_unwritten(file.path, file.size)
            if (index := self._index(file, costly)) is None:
                return file.size
            count, noted = len(index.table["bounds"]) - 1, note(b"tokens", file)
            remember(replace(part, digest=index.digest, note=noted), file, index)
            return Scanned(count, index.digest, noted, file.size * bool(index.contents.compression))

        return for_files(scan_one, parts, [part.path for part in parts])

    def fetch(self, places: Places) -> list[Array]:
        (parts, counts), order = places.by_part(), places.in_stored_order()

        def read(indexes: list[_Index]) -> list[Array]:
            held, dtypes, found = zip(*indexes, strict=True)
            reader = contents.BlockReader(held, self, places)
            picks = Picks([*map(tables.held, found)], reader.files, counts, places.indexes[order])
            chunks = reader.each(picks.end_to_end())
            types = itertools.chain.from_iterable(map(itertools.repeat, dtypes, counts.tolist()))
            arrays = list(map(np.frombuffer, chunks, types))
            return [arrays[row] for row in np.argsort(order).tolist()]

        return with_known_files(parts, self._learn, read)

    def parse(self, records: list[Array]) -> Columns:
        wide = {t for t in {record.dtype for record in records} if not np.can_cast(t, _INT32)}
        if wide and not _fits(np.concatenate(records)):
            nested.each_row(_refuse_misfit, records)
        return {"tokens": [record.astype(_INT32) for record in records]}

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"document {index} of {shown(part.path)}"

    def _learn(self, part: Part, file: File) -> _Index:
        try:
            index = self._index(file, costly=True)
        except FeedlineError as error:  # It was sound when it was scanned.
            raise changed_error(part.path) from error
        if index is None or index.digest != part.digest:
            raise changed_error(part.path)
        return index

    def _index(self, file: File, costly: bool) -> _Index | None:
        """Unless `costly`, None if the file would have to be downloaded or unpacked."""
        if (outline := outline_of(file, costly)) is None:
            return None
        held = Contents.of(
            file, outline["compression"].tobytes().decode() or None, outline["size"].item()
        )
        beside, head = index_beside(file.path, self.dtype is not None), outline["head"].tobytes()

        def build() -> Table:
            found, bounds = self._of_megatron(held, beside) if beside else self._of_flat(held, head)
            bounds = _in_pieces(bounds, self.max_length) * found.stored.itemsize + found.offset
            digest = hashlib.sha256(outline["probe"].tobytes() + found.stored.str.encode())
            digest.update((bounds := bounds.astype("<i8", copy=False)).data)
            texts = {"digest": digest.digest()[:16], "dtype": found.stored.str.encode()}
            return {"bounds": bounds} | {n: np.frombuffer(t, np.uint8) for n, t in texts.items()}

        terms = (self.dtype, self.eos, self.max_length, beside and identity(beside))
        key = f"tokens {terms} of {identity(file)}"
        is_dear = self.eos is not None and not beside and is_remote(file.path) and not costly
        if (table := tables.load(key) if is_dear else tables.load_or_build(key, build)) is None:
            return None
        return _Index(held, np.dtype(table["dtype"].tobytes().decode()), table)

    def _of_megatron(self, held: Contents, index: File) -> tuple[Items, Array]:
        with open_file(index.path) as file:
            dtype, bounds = megatron.read_index(file, index.size, shown(index.path))
        if self.dtype is not None and self.dtype != dtype:
            raise FeedlineError(
                f"{shown(index.path)} says that its tokens are {dtype}, but dtype='{self.dtype}' "
                "was passed. Leave dtype out."
            )
        if (size := int(bounds[-1]) * dtype.itemsize) != held.size:
            raise FeedlineError(
                f"{shown(held.file.path)} has {held.size:,} bytes, but {shown(index.path)} "
                f"describes {size:,}. One is cut short, or they are not a pair: copy both again."
            )
        return Items(dtype, 0, None), bounds

    def _of_flat(self, held: Contents, head: bytes) -> tuple[Items, Array]:
        name = shown(held.file.path)
        found = items.read_items(head, name, self.dtype)
        if not found.offset and self.dtype is None:
            raise FeedlineError(
                f"{name} has no header, and no .idx of Megatron lies beside it. Copy that too, or "
                "for a flat file pass its type, as in fl.tokens(files, 'uint16')."
            )
        if found.stored.kind not in "iu":
            raise FeedlineError(f"{name} holds {found.native}, not tokens. Save whole numbers.")
        total = found.total(held.size, name)
        if not (found.offset or held.compression):
            _refuse_another_width(contents.read_head(held.file, _SAMPLE_BYTES), found.stored, name)
        header = npy.read_header(head, name)
        row = header.shape[-1] if header and len(header.shape) > 1 else total
        ends = [np.arange(0, total + 1, row or 1)]
        if self.eos is not None:
            if self.eos > np.iinfo(found.stored).max:
                raise FeedlineError(
                    f"{name} holds {found.native}, which cannot be eos={self.eos}. Check both."
                )
            with contents.open_to_scan(held.file, held.compression, copy_remote=False) as file:
                file.read(found.offset)
                done = 0
                while len(chunk := np.frombuffer(file.read(_CHUNK_BYTES), found.stored)):
                    ends.append(np.flatnonzero(chunk == self.eos) + done + 1)
                    done += len(chunk)
        return found, np.sort(np.concatenate(ends), kind="stable")


def index_beside(path: str, may_be_flat: bool = False) -> File | None:
    """Megatron's, for a `.bin`."""
    try:
        return stat(_BIN.sub(".idx", path)) if _BIN.search(path) else None
    except FeedlineError as error:
        is_signed = is_remote(path) and "?" in path  # A signature admits to one file only.
        if isinstance(error, MissingError) or (is_signed and may_be_flat):
            return None
        raise


def _resolved(names: Names) -> list[str]:
    """Megatron's `--data-path` names a pair by the part that both names share."""
    try:
        return names.resolve(SUFFIXES)
    except MissingError:
        if isinstance(names, FileNames):
            whole = (name if has_suffix(name, SUFFIXES) else f"{name}.bin" for name in names.names)
            with contextlib.suppress(MissingError):
                return dataclasses.replace(names, names=tuple(whole)).resolve(SUFFIXES)
        raise


def _data_file(path: str) -> str:
    """The `.bin` for a name of its index, or for a URL of the shared part, which is not listed."""
    if _IDX.search(path):
        return _IDX.sub(".bin", path)
    if is_remote(path) and not has_suffix(path, SUFFIXES) and "?" not in path:
        for name in path, f"{path}.bin":
            with contextlib.suppress(MissingError):
                return stat(name).path
    return path


def _in_pieces(bounds: Array, most: int) -> Array:
    """Bounds with no empty document between them, and none of more than `most` tokens."""
    bounds = bounds[np.diff(bounds, prepend=-1) > 0]
    cuts = (np.diff(bounds) - 1) // most
    cuts = cuts[long := np.flatnonzero(cuts)]
    numbers = np.arange(1, cuts.sum() + 1) - (np.cumsum(cuts) - cuts).repeat(cuts)
    return np.insert(bounds, long.repeat(cuts) + 1, bounds[long].repeat(cuts) + numbers * most)


def _refuse_another_width(head: bytes, dtype: DType, name: str) -> None:
    """Tokens that are read as too narrow alternate with zeros, and as too wide they are huge."""
    values = np.frombuffer(head, dtype).astype(np.float64)
    lows, highs = values[::2], values[1::2]
    is_narrow = dtype.itemsize > 1 and (highs <= 3).all() and len(set(lows[lows > 255])) > 32
    if is_narrow or (len(values) > 64 and np.median(np.abs(values)) > 2**22):
        raise FeedlineError(
            f"As {dtype}, {name} starts with {np.frombuffer(head, dtype)[:8].tolist()}, so its "
            f"tokens are of a {'wider' if is_narrow else 'narrower'} type. Pass that as dtype."
        )


def _fits(values: Array) -> bool:
    return bool(values.min() >= -(2**31) and values.max() < 2**31)


def _refuse_misfit(record: Array) -> None:
    if not _fits(record):
        raise SampleError(
            f"its values run from {record.min()} to {record.max()}, which tokens of int32 do not. "
            "Check dtype."
        )


def _integer(dtype: Any) -> DType:
    with contextlib.suppress(TypeError, ValueError):
        found: DType = np.dtype(dtype)
        if found.kind in "iu":
            return found
    raise UsageError(f"dtype={dtype!r} is not allowed. Pass a type of integer, such as 'uint16'.")
