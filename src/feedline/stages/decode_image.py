"""The stage that turns an encoded image into pixels, through its ops."""

import contextlib
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.code import inputs
from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image.geometry import BoxFormat
from feedline.image.ops import Op, output_size
from feedline.stages.read import is_bytes_and_path
from feedline.stages.stage import Resources, Stage
from feedline.storage.names import MissingError, shown

if TYPE_CHECKING:
    from feedline.image.seek_tables import SeekTables


@dataclass(frozen=True)
class DecodeImage(Stage):
    """Decodes one field, and moves its masks and boxes along with it."""

    key_name = "DecodeImage"

    field: str | int
    ops: tuple[Op, ...]
    gray: bool
    exif: bool
    masks: tuple[str | int, ...] = ()
    boxes: tuple[str | int, ...] = ()
    draft: bool = False
    box_format: BoxFormat | None = None
    seek_tables: "SeekTables | None" = None  # See `on_worker`.

    @property
    def only_reads(self) -> str | int:
        return self.field

    def keeps(self, field: str | int) -> bool:
        return field not in (self.field, *self.masks, *self.boxes)

    def on_worker(self, resources: Resources) -> "DecodeImage":
        from feedline.image.seek_tables import SeekTables

        return replace(self, seek_tables=resources.get(SeekTables))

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
        seek_table = tables.of if tables else None
        options = render.Options(self.gray, self.exif, self.draft, seek_table, self.box_format)

        @watchdog.timed
        def one(value: Any, mark: dict[Any, Any], key: int, out: Any = None) -> Any:
            if type(value) is dict:
                value = _unwrapped(value, key)
            if not mark:
                return render.render(value, self.ops, key, options, out)
            masks = {name: _unwrapped(mark[name], key) for name in self.masks}
            boxes = {name: mark[name] for name in self.boxes}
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


def _unwrapped(value: Any, key: int) -> Any:
    """The bytes in place of Hugging Face's dict, also in a list of masks."""
    if isinstance(value, list) and any(map(is_bytes_and_path, value)):
        return [_unwrapped(each, key) for each in value]
    if not is_bytes_and_path(value):
        return value
    if value["bytes"] is not None:
        return value["bytes"]
    if not isinstance(path := value["path"], str) or "\0" in path:
        raise SampleError("The image has neither bytes nor a path. Leave it out with filter.")
    if "://" not in path:  # Only `read` may send requests to wherever the data says.
        with contextlib.suppress(MissingError):
            return inputs.read_files([os.path.join(".", path)], [key])[0]
    raise MissingError(
        f"An image has no bytes, and its path {shown(path)} names no file on this disk. Put "
        ".read(field, root=FOLDER) before decode_image, which also takes URLs."
    )
