"""Stages that change samples. Each takes a block of columns, with a random key for each row."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image.ops import Op, output_size
from feedline.pipeline import seeding
from feedline.storage import files

if TYPE_CHECKING:
    from feedline.image.seek_tables import SeekTables


class Transform(abc.ABC):
    key_name: ClassVar[str] = ""  # See `stage_keys`.

    def purpose(self) -> tuple[Kind, str]:
        """What its time counts as, and under which name."""
        return "batching", type(self).__name__.lower()

    @abc.abstractmethod
    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns: ...


@dataclass(frozen=True)
class Map(Transform):
    key_name = "Map"

    function: Callable[..., Any]
    label: str
    seed_globals: bool = True
    rng: bool = False

    def purpose(self) -> tuple[Kind, str]:
        return "function", self.label

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> list[Any]:
        with seeding.globals_restored() if self.seed_globals else contextlib.nullcontext():
            return nested.each_row(
                watchdog.timed(self._call), nested.rows(columns, len(keys)), keys
            )

    def _call(self, sample: Any, key: int) -> Any:
        if self.seed_globals:
            seeding.seed_globals(key)
        extra = [np.random.default_rng(key)] if self.rng else []
        return seeding.call(self.label, self._result, sample, *extra)

    def _result(self, sample: Any, *extra: Any) -> Any:
        return self.function(sample, *extra)


@dataclass(frozen=True)
class Lookup(Map):
    """Takes a sample from the user's object, and copies it so that later stages may change it."""

    lends: bool = False  # Its arrays are not copied, since nothing else runs before they are sent.

    def _result(self, sample: Any, *extra: Any) -> Any:
        return nested.detached(self.function(sample), self.lends)


class Spread(Map):
    """Gives a list for each sample, whose items take its place. Only a stream can have one."""


class Filter(Spread):
    key_name = "Filter"

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        return [sample] if self.function(sample) else []

    def __str__(self) -> str:
        return "filter()"


class FlatMap(Spread):
    key_name = "FlatMap"

    def _result(self, sample: Any, *extra: Any) -> list[Any]:
        children = self.function(sample, *extra)
        if isinstance(children, Mapping | str | bytes) or not isinstance(children, Iterable):
            raise TypeError(f"it returned {type(children).__name__}, not a list or a generator")
        # A generator may yield one object again and again, with changes.
        return [nested.detached(child) for child in children]

    def __str__(self) -> str:
        return "flat_map()"


class Marker(Transform):
    """A stage that needs more than samples and their keys, and so is the executor's work."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        return columns


@dataclass(frozen=True)
class Cache(Marker):
    key_name = "Cache"

    name: str | None


@dataclass(frozen=True)
class Sieve(Marker):
    """A stream's `split`: a fixed hash of where each sample lies decides its piece."""

    shares: tuple[Fraction, ...]
    piece: int
    seed: int
    depth: int  # How many splits come before it, each of which must hash in its own way.

    def __str__(self) -> str:
        return f"split([{', '.join(map(str, self.shares))}], seed={self.seed})[{self.piece}]"


@dataclass(frozen=True)
class ReadFile(Transform):
    field: str | int
    root: str

    def purpose(self) -> tuple[Kind, str]:
        return "storage", f"read({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        def contents(names: Columns) -> list[bytes]:
            return files.read_files(nested.each_row(self._path, nested.rows(names, len(keys))))

        return nested.map_field(columns, self.field, contents)

    def _path(self, name: Any) -> str:
        path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        if not path or "\0" in path:
            raise SampleError(
                f"field {self.field!r} holds {name!r:.60}, which is no path or URL. Give read a "
                "field that names a file."
            )
        if files.is_pipe(path):
            raise SampleError(
                f"field {self.field!r} holds a pipe: command, which data may not run. Name a file."
            )
        return path if "://" in path else os.path.join(self.root, path)


@dataclass(frozen=True)
class DecodeImage(Transform):
    key_name = "DecodeImage"

    field: str | int
    ops: tuple[Op, ...]
    gray: bool
    exif: bool
    masks: tuple[str | int, ...] = ()
    boxes: tuple[str | int, ...] = ()
    draft: bool = False
    seek_tables: "SeekTables | None" = None  # The executor's, while it runs this stage.

    def purpose(self) -> tuple[Kind, str]:
        return "decoding", f"decode_image({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        # Each row's masks and boxes, which `_render` moves along with its image.
        marks: list[dict[Any, Any]] = [{}] * len(keys)
        if marked := self.masks + self.boxes:
            marks = nested.each_row(
                lambda sample: {name: nested.field_of(sample, name) for name in marked},
                nested.rows(columns, len(keys)),
            )
        columns = nested.map_field(
            columns, self.field, lambda values: self._render(values, marks, keys, allocate)
        )
        for name in marked:
            moved = [row[name] for row in marks]
            columns = nested.map_field(columns, name, lambda _, moved=moved: moved)  # type: ignore[misc]
        return columns

    def _render(
        self, values: Any, marks: list[dict[Any, Any]], keys: list[int], allocate: Allocate
    ) -> Columns:
        from feedline.image import render  # The trainer has no need of the decoders.

        tables = self.seek_tables
        options = render.Options(self.gray, self.exif, self.draft, tables.of if tables else None)

        @watchdog.timed
        def one(value: Any, mark: dict[Any, Any], key: int, out: Any = None) -> Any:
            if not mark:
                return render.render(value, self.ops, key, options, out)
            masks, boxes = ({n: mark[n] for n in names} for names in (self.masks, self.boxes))
            image, moved = render.render_annotated(
                value, self.ops, key, options, out, masks=masks, boxes=boxes
            )
            mark.update(moved)
            return image

        values = nested.rows(values, len(keys))
        try:
            if (size := output_size(self.ops)) is None:
                return nested.each_row(one, values, marks, keys)
            images = allocate((len(keys), *size, 1 if self.gray else 3), np.uint8)
            nested.each_row(one, values, marks, keys, images)
        except SampleError as error:
            raise SampleError(f"field {self.field!r}: {error}", error.row) from None
        finally:
            if tables:
                tables.save()
        return images


@dataclass(frozen=True)
class Batch:
    size: int | None
    global_size: int | None
    remainder: str | None
    collate: Map | None
    multiple_of: int
    pad: Mapping[str, Any] | None = None
