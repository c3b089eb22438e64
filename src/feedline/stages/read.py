"""The stages that replace a file's name by its bytes."""

import os
from dataclasses import dataclass, replace
from typing import Any

from feedline.code import inputs
from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.stages.stage import Fields, Stage
from feedline.storage import files
from feedline.storage.archives import paths as archives
from feedline.storage.handles import Handle, as_handle


def is_bytes_and_path(value: Any) -> bool:
    """How Hugging Face's datasets hold a file: its bytes, or if those are None its path."""
    return isinstance(value, dict) and "bytes" in value and "path" in value


def _are_plain_names(values: list[Any]) -> bool:
    """None is a URL, a command or a bad sample. That is usual, and quick to tell of all at once."""
    if set(map(type, values)) != {str} or not all(values):
        return False
    return ":" not in (text := "".join(values)) and "\0" not in text


@dataclass(frozen=True)
class Bundle:
    """A field that stands for several files, each of which a decoder gets as a handle."""

    files: list[Any]
    about: Any


@dataclass(frozen=True)
class ReadFile(Stage):
    """Replaces a path or a URL by that file's bytes."""

    overlaps_reads, draws = True, False

    field: str | int
    root: str
    is_lazy: bool = False  # See `leaving_unread`.

    @property
    def only_reads(self) -> str | int:
        return self.field

    def leaving_unread(self, fields: Fields) -> "ReadFile":
        return replace(self, is_lazy=self.field in fields)

    def keeps(self, field: str | int) -> bool:
        return field != self.field

    def purpose(self) -> tuple[Kind, str]:
        return "storage", f"read({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return nested.map_field(
            columns, self.field, lambda column: self._contents(nested.rows(column, len(keys)), keys)
        )

    def _contents(self, values: list[Any], keys: list[int]) -> list[Any]:
        if _are_plain_names(values):
            return self._read(values, keys)
        found = nested.each_row(self._bytes_or_path, values)
        names = {row: each for row, each in enumerate(found) if isinstance(each, str)}
        read = iter(self._read([*names.values()], [keys[row] for row in names]))
        return [next(read) if isinstance(each, str) else each for each in found]

    def _read(self, names: list[str], keys: list[int]) -> list[Any]:
        root = os.path.join(archives.as_folder(self.root), "")
        paths = [name if name[0] == "/" or "://" in name else root + name for name in names]
        try:
            found = inputs.read_files(paths, keys, self.is_lazy)
        except files.MissingError as error:
            if paths == names:
                raise
            raise files.MissingError(
                f"{error} Relative names in field {self.field!r} start from "
                f"{files.shown(self.root)}. If they lie elsewhere, pass that folder as root=."
            ) from None
        return list(map(as_handle, found, paths)) if self.is_lazy else found

    def _bytes_or_path(self, value: Any) -> bytes | str:
        if not is_bytes_and_path(value):
            return self._path(value)
        return self._path(value["path"]) if value["bytes"] is None else bytes(value["bytes"])

    def _path(self, name: Any) -> str:
        path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        if not path or "\0" in path:
            raise SampleError(
                f"field {self.field!r} holds {name!r:.60}, which is not a path or URL. Name a "
                "field that holds one."
            )
        if files.is_pipe(path):
            raise SampleError(
                f"field {self.field!r} holds a pipe: command, which data may not run. Name a file."
            )
        return path


@dataclass(frozen=True)
class OpenFile(ReadFile):
    """Goes just before a decoder that `reads_in_part`, and lets its field be a path or a URL too.

    Bytes are the file itself here, where `read` would take them for its name.
    """

    def keeps(self, field: str | int) -> bool:
        return True  # It is still the same file, so a source may leave it unread.

    def _bytes_or_path(self, value: Any) -> Any:
        content = value["bytes"] if is_bytes_and_path(value) else value
        if isinstance(content, bytes | bytearray | memoryview | Handle):
            return content
        return super()._bytes_or_path(value)
