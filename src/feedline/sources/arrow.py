"""Arrow files, and the folders that Hugging Face's `save_to_disk` writes."""

import functools
import importlib
import posixpath
import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from feedline.core.errors import FeedlineError
from feedline.dataset.dataset import Dataset
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Scanned, Streaming
from feedline.sources.column_files import ColumnFiles, RowReader, refuse_other_classes
from feedline.sources.contents import probe
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import Files, from_files
from feedline.sources.sidecars import stat_if_there
from feedline.sources.versions import note, open_part, terms_of
from feedline.storage.archives.paths import as_folder
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import (
    File,
    changed_error,
    for_files,
    is_pipe,
    is_remote,
    join,
    open_file,
    read_files,
    shown,
    stat,
)
from feedline.storage.identity import identity
from feedline.storage.listing.listing import FileNames, checked_paths

if TYPE_CHECKING:
    from feedline.formats.arrow_files import Schema

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
STATE_NAME, SPLITS_NAME = "state.json", "dataset_dict.json"
_LEFT_BY_MAP = re.compile(r".*/cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")

Record = tuple[dict[str, Any] | str, dict[str, Any]]  # A row, and its `Schema.annotated`.


def arrow(files: Files, fields: Fields = None, *, stream: bool | Streaming = False) -> Dataset:
    """Read Arrow or Feather files, or a saved Hugging Face dataset, and give each row as a dict.

    Workers need `pip install 'feedline[arrow]'`.

    Args:
        files: The folder that `save_to_disk` wrote, or a path, URL, glob or brace pattern, or a
            list of those.
        fields: A list of the columns to read, or a dict `{name: stored name}` that also renames
            them. By default all are read.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
    """
    selection = stored_names(fields, "columns", {"text": "content"})
    return from_files(files, stream, lambda names, streaming: _Rows(names, selection, streaming))


class _Saved(msgspec.Struct):
    files: list[dict[str, str]] = msgspec.field(name="_data_files")


class _Splits(msgspec.Struct):
    splits: list[str]


class _Rows(ColumnFiles):
    def list_parts(self) -> list[Listed]:
        paths = self._paths()
        # A stream has no scan in which to compare its files.
        is_compared = self.streaming and len(paths) > 1 and not is_pipe(paths[0])
        classes = self._first_schema(paths[0]).class_names if is_compared else {}
        return self.listed(paths, [self._terms(classes)] * len(paths))

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        scan_one = functools.partial(self._scan, costly=costly)
        return for_files(scan_one, parts, [part.path for part in parts])

    def agreed(self, parts: Sequence[Part], scans: Sequence[Scanned]) -> Sequence[Scanned]:
        scanned = [msgspec.structs.replace(parts[0], note=scan.note) for scan in scans]
        for part, each in zip(parts, scanned, strict=True):
            refuse_other_classes(_classes(scanned[0]), _classes(each), part)
        return scans

    def class_names(self) -> list[str] | None:
        labels = self._first_schema(self._paths()[0]).labels
        return labels[0] if len(labels) == 1 else None

    def row_reader(self, part: Part, file: File) -> RowReader:
        if (table := self._index(file))["digest"].tobytes() != part.digest:
            raise changed_error(part.path)
        reader, columns = _reader(), self.columns
        annotated = reader.Schema.of(table).annotated
        return lambda rows: ((row, annotated) for row in reader.read_rows(file, columns, rows))

    def records(self, part: Part, key: int) -> Generator[Record, None, None]:
        with open_part(part) as file, _reader().opened(file, shown(part.path)) as (stored, batches):
            schema = _reader().schema_of(stored, self.columns, shown(part.path))
            refuse_other_classes(_classes(part), schema.class_names, part)
            for batch in batches:
                rows = map(_reader().row_getter(batch, self.columns), range(batch.num_rows))
                yield from ((row, schema.annotated) for row in rows)

    def values(self, record: Record) -> dict[str, Any] | str:
        row, annotated = record
        if annotated and not isinstance(row, str):
            row = _reader().annotations.completed(row, annotated)
        return row

    def _terms(self, classes: dict[str, int]) -> bytes:
        return msgspec.msgpack.encode(("arrow", self.columns, classes))

    def _paths(self) -> list[str]:
        names = self.names
        if isinstance(names, FileNames) and names.origin == "program":
            found = [path for name in names.names for path in _saved(name, names.working_directory)]
            names = replace(names, names=tuple(found))
        selections = names.select(SUFFIXES)
        for each in selections:
            left = [path for path in each.paths if _LEFT_BY_MAP.fullmatch(path)]
            if left and len(left) < len(each.paths):
                raise FeedlineError(
                    f"{shown(left[0])} is what a map or a shuffle of Hugging Face's left, so rows "
                    "would come twice. Name the other files with a glob, such as 'data-*.arrow'."
                )
        return checked_paths(selections)

    def _first_schema(self, path: str) -> "Schema":
        with open_file(path) as file, _reader().opened(file, shown(path)) as (stored, _):
            schema: Schema = _reader().schema_of(stored, self.columns, shown(path))
            return schema

    def _scan(self, part: Part, costly: bool) -> Scanned | int:
        file = stat(part.path)
        if not costly and is_remote(file.path) and tables.load(self._key(file)) is None:
            return file.size
        table = self._index(file)
        noted = note(self._terms(_reader().Schema.of(table).class_names), file)
        return Scanned(
            table["count"].item(), table["digest"].tobytes(), noted, table["decoded"].item()
        )

    def _index(self, file: File) -> Table:
        def build() -> Table:
            table: Table = _reader().index(file, self.columns, probe(file).digest)
            return table

        return tables.load_or_build(self._key(file), build)

    def _key(self, file: File) -> str:
        return f"arrow index for {self.columns} of {identity(file)}"


def _saved(name: str, working_directory: str) -> list[str]:
    """The files of a saved dataset, if the name is its folder, and otherwise the name."""
    if is_pipe(name) or name.lower().endswith(SUFFIXES) or not set(name).isdisjoint("*?{"):
        return [name]
    folder = as_folder(join(working_directory, name)).rstrip("/")
    try:
        if stat_if_there(path := f"{folder}/{STATE_NAME}"):
            files = msgspec.json.decode(read_files([path])[0], type=_Saved).files
            return [f"{folder}/{posixpath.basename(file['filename'])}" for file in files]
        if not stat_if_there(path := f"{folder}/{SPLITS_NAME}"):
            return [name]
        splits = msgspec.json.decode(read_files([path])[0], type=_Splits).splits
    except (ValueError, KeyError, RecursionError) as error:
        raise FeedlineError(
            f"{shown(path)} is not as save_to_disk writes it ({error}). Copy it again, or name the "
            "Arrow files with a glob."
        ) from None
    if len(splits) == 1 and splits[0].strip("./"):
        return _saved(f"{folder}/{splits[0].replace('/', '')}", working_directory)
    raise FeedlineError(f"{shown(folder)} holds the splits {splits}. Pass the folder of one.")


def _classes(part: Part) -> dict[str, int]:
    classes: dict[str, int] = msgspec.msgpack.decode(terms_of(part))[-1]
    return classes


def _reader() -> Any:
    try:
        return importlib.import_module("feedline.formats.arrow_files")
    except ImportError as error:
        raise FeedlineError(
            f"Reading Arrow files needs pyarrow on every worker ({error}). Run "
            "`pip install 'feedline[arrow]'`."
        ) from None
