"""The stage that turns an encoded image into pixels, through its ops."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from feedline.code import inputs
from feedline.core import dotted, nested, watchdog
from feedline.core.buffers import MAX_SLOTS, Allocate, Array
from feedline.core.errors import SampleError, UsageError, one_of
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image import compose
from feedline.image.geometry import BoxFormat
from feedline.image.last import ChannelsFirst, Normalize
from feedline.image.ops import Op, SizeKeeping, output_size
from feedline.stages.map import Map
from feedline.stages.read import is_bytes_and_path
from feedline.stages.stage import Resources, Stage
from feedline.storage.names import MissingError, shown

if TYPE_CHECKING:
    from feedline.image.render import Options, Plan
    from feedline.image.seek_tables import SeekTables

Field = str | int
Ops = tuple[Op, ...]
Row = dict[Field, Any]

_CHANNELS = {"rgb": 3, "gray": 1, "rgba": 4}


@dataclass(frozen=True)
class DecodeImage(Stage):
    """Decodes one field, and moves its masks, boxes and fellow images along with it."""

    key_name = "DecodeImage"

    field: Field
    ops: Ops
    gray: bool
    exif: bool
    masks: tuple[Field, ...] = ()
    boxes: tuple[Field, ...] = ()
    draft: bool = False
    box_format: BoxFormat | None = None
    seek_tables: "SeekTables | None" = None  # See `on_worker`.
    alpha: bool = False
    fellows: tuple[Field, ...] = ()  # Further images with the same geometry.
    views: tuple[tuple[str, tuple[Ops, ...]], ...] = ()  # These take the place of `field`.

    @property
    def only_reads(self) -> Field:
        return self.field

    @property
    def makes(self) -> tuple[Field, ...]:
        return tuple(dict(self.views)) or (self.field, *self.fellows, *self.masks, *self.boxes)

    def keeps(self, field: Field) -> bool:
        return not any(dotted.overlap(field, name) for name in (self.field, *self.makes))

    def on_worker(self, resources: Resources) -> "DecodeImage":
        from feedline.image.seek_tables import SeekTables

        return replace(self, seek_tables=resources.get(SeekTables))

    def purpose(self) -> tuple[Kind, str]:
        return "decoding", f"decode_image({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        from feedline.image.render import Options  # The trainer has no need of the decoders.

        self._refuse_left_behind(columns[0] if isinstance(columns, list) else columns)
        count, tables = len(keys), self.seek_tables
        assert tables
        names = (self.field, *self.fellows, *self.masks, *self.boxes)
        given = nested.rows({name: dotted.values(columns, name, count) for name in names}, count)
        options = Options(self.gray, self.exif, self.draft, tables.of, self.box_format, self.alpha)
        ends: dict[Any, Ops] = {name: (*self.ops, *group[0]) for name, group in self.views}
        ends = ends or dict.fromkeys((self.field, *self.fellows), self.ops)
        results = {name: Results(count, ops, allocate) for name, ops in ends.items()}
        tables.expect([row[name] for row in given for name in (self.field, *self.fellows)])
        try:
            if self.views:
                work = watchdog.timed(self._views)
                nested.each_row(lambda row, key: work(row, key, options, results), given, keys)
            else:
                moved = self._images(given, keys, options, results)
        finally:
            tables.save()
        made: dict[Any, Any] = {name: each.column() for name, each in results.items()}
        if self.views:
            return _in_place_of(columns, self.field, made, count)
        for name in self.masks + self.boxes:
            columns = dotted.replaced(columns, name, [row[name] for row in moved], count)
        for name, column in made.items():
            columns = dotted.replaced(columns, name, column, count)
        return columns

    def _refuse_left_behind(self, fields: Any) -> None:
        """Only these names, which `fl.coco` and torchvision use, surely describe this image."""
        if self.field != "image" or self.views or not isinstance(fields, dict):
            return
        for name in ("boxes", "masks"):
            if name in fields and name not in self.makes and any(map(_moves_pixels, self.ops)):
                raise UsageError(
                    f"decode_image would move the image, but not its field {name!r}. Pass "
                    f"{name}=[{name!r}]. To leave that field as it is, rename it first."
                )

    def _images(
        self, given: list[Row], keys: list[int], options: "Options", results: dict[Field, "Results"]
    ) -> list[Row]:
        """Returns each row's masks and boxes."""
        plan, paint = watchdog.timed(self._planned), watchdog.timed(self._painted)
        plans: Iterator[list[Plan]] = map(plan, given, keys, repeat(options))
        plans = plans if compose.calls(self.ops) else _ahead(plans)  # Functions make pixels.
        return nested.each_row(lambda *row: paint(*row, options, results), given, keys, plans)

    def _planned(self, row: Row, key: int, options: "Options") -> list["Plan"]:
        from feedline.image import render

        plans: list[Plan] = []
        for name in (self.field, *self.fellows):
            try:
                value = _unwrapped(row[name], key)
                plans.append(render.planned(value, self.ops, key, options, *plans[:1]))
            except SampleError as error:
                raise SampleError(f"field {name!r}: {error}") from self._cause(error)
        return plans

    def _painted(
        self,
        row: Row,
        key: int,
        plans: list["Plan"],
        options: "Options",
        results: dict[Field, "Results"],
    ) -> Row:
        name, first = self.field, plans[0]
        try:
            for name in results:
                plans.pop(0).painted(results[name])  # Its pixels go before the next row's come.
            if not (self.masks or self.boxes):
                return {}
            name, masks = self.field, {each: _unwrapped(row[each], key) for each in self.masks}
            return first.follow(
                masks, {each: row[each] for each in self.boxes}, options, results[name].own
            )
        except SampleError as error:
            raise SampleError(f"field {name!r}: {error}") from self._cause(error)

    def _views(
        self, row: Row, key: int, options: "Options", results: dict[Field, "Results"]
    ) -> None:
        from feedline.image import render

        groups = [group for _, group in self.views]
        try:
            value = _unwrapped(row[self.field], key)
            render.render_views(value, self.ops, groups, key, options, list(results.values()))
        except SampleError as error:
            raise SampleError(f"field {self.field!r}: {error}") from self._cause(error)

    def _cause(self, error: SampleError) -> BaseException | None:
        """A traceback is of use only if it may lead into the user's own code."""
        ops = (*self.ops, *(op for _, group in self.views for each in group for op in each))
        return error.__cause__ if compose.calls(ops) else None


class Results:
    """Allocates each row's array in turn: in one block, if the ops leave them all alike."""

    def __init__(self, count: int, ops: Ops, allocate: Allocate) -> None:
        self._count, self._allocate, self._are_alike = count, allocate, bool(output_size(ops))
        # For an array of one row's own. Many of them would leave the batch no shared memory.
        self.own: Allocate = allocate if count <= MAX_SLOTS // 8 else np.empty
        self._block: Array | None = None
        self._rows: list[Array] = []

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if self._are_alike and not self._rows:
            self._block = self._allocate((self._count, *shape), dtype)
        if self._block is not None and self._block.shape[1:] == shape:
            row: Array = self._block[len(self._rows)]
        else:
            self._block, row = None, self.own(shape, dtype)
        self._rows.append(row)
        return row

    def column(self) -> Columns:
        return self._rows if self._block is None else self._block


def checked(
    fields: tuple[Field, ...],
    ops: Iterable[Any],
    views: Any,
    mode: str,
    exif: bool,
    draft: bool,
    masks: tuple[Field, ...],
    boxes: tuple[Field, ...],
    box_format: BoxFormat | None,
) -> DecodeImage:
    """From the arguments of `Dataset.decode_image`."""
    every = [*fields, *masks, *boxes]
    if not fields or len(set(every)) < len(every):
        raise UsageError(
            f"decode_image got the fields {every}. Name each only once, the image first."
        )
    one_of("mode", mode, tuple(_CHANNELS))
    if box_format is not None:
        one_of("box_format", box_format, get_args(BoxFormat))
        if not boxes:
            raise UsageError(f"box_format={box_format!r} has no effect. Name fields in boxes=.")
    ops = checked_ops(ops, _CHANNELS[mode])
    moving = [call for call in compose.calls(ops) if compose.may_move_pixels(call.function)]
    if moving and (masks or boxes):
        raise UsageError(
            f"The op {moving[0].name} may move pixels, and masks and boxes could not follow it. "
            "Use fl.image's ops for geometry. If it moves none, give it to a second decode_image "
            "of the same field, without masks= and boxes=."
        )
    if views is not None and len(every) > 1:
        raise UsageError(
            f"views= makes several images of one field, so {every[1:]} could not follow it. Leave "
            "them out, or copy the fields with map and decode each copy."
        )
    groups = () if views is None else _checked_views(views, ops, _CHANNELS[mode])
    stage = DecodeImage(fields[0], ops, mode == "gray", exif, masks, boxes, bool(draft), box_format)
    return replace(stage, alpha=mode == "rgba", fellows=fields[1:], views=groups)


def checked_ops(given: Iterable[Any], channels: int = 3) -> Ops:
    """Users' functions among them are called as `map` calls its own."""
    ops = tuple(map(compose.as_op, given))
    compose.check_order(ops, channels)
    return compose.with_calls(
        ops,
        lambda call: functools.partial(
            _call, Map(call.function, f"the op {call.name}", lends=True)
        ),
    )


def _call(stage: Map, image: Any, key: int) -> Any:
    return stage.apply([image], [key], np.empty)[0]


def _checked_views(views: Any, ops: Ops, channels: int) -> tuple[tuple[str, tuple[Ops, ...]], ...]:
    example = "{'global': [ops, ops], 'local': [ops] * 8}, where ops is a list"
    if not (isinstance(views, Mapping) and views and all(isinstance(name, str) for name in views)):
        raise UsageError(f"views={views!r:.80} is not allowed. Pass a dict such as {example}.")
    if any(isinstance(op, Normalize | ChannelsFirst) for op in ops):
        raise UsageError(
            "Views start from the result of the other ops. Put Normalize and ChannelsFirst in "
            "each view."
        )
    found = []
    for name, group in views.items():
        if not (isinstance(group, list | tuple) and group) or any(
            isinstance(each, Op) for each in group
        ):
            raise UsageError(
                f"views[{name!r}] is not a list with the ops of each view. Pass {example}; for "
                "one view, write [ops]."
            )
        lists = tuple(
            checked_ops(each if isinstance(each, list | tuple) else [each], channels)
            for each in group
        )
        if len(sizes := {output_size((*ops, *each)) for each in lists} - {None}) > 1:
            raise UsageError(
                f"The views in {name!r} have the sizes {sorted(map(str, sizes))}, and cannot be "
                "stacked. Give each size a name of its own."
            )
        found.append((name, lists))
    return tuple(found)


def _in_place_of(columns: Columns, field: Field, made: dict[str, Any], count: int) -> Columns:
    def others(sample: Any) -> dict[Any, Any]:
        if not isinstance(sample, Mapping):
            raise SampleError(
                f"views= names its fields, but the sample is {nested.describe(sample)}. Map it "
                "to a dict."
            )
        rest = dotted.without(sample, field)
        if taken := [name for name in made if name in rest]:
            raise SampleError(f"the sample has a field {taken[0]!r} already. Rename that view.")
        return rest

    if isinstance(columns, dict) and field in columns:
        return others(columns) | made
    samples = nested.each_row(others, nested.rows(columns, count))
    if nested.are_alike_dicts(samples):
        return nested.by_field(samples) | made
    return [a | b for a, b in zip(samples, nested.rows(made, count), strict=True)]


def _ahead(rows: Iterator[list["Plan"]]) -> Iterator[list["Plan"]]:
    """Plans many rows before the first is painted, which drives the interpreter out of the cache.

    A row that holds pixels is painted at once, and an error waits for the rows before it.
    """
    waiting = []
    try:
        for plans in rows:
            waiting.append(plans)
            if any(plan.holds_pixels for plan in plans):
                yield from waiting
                waiting.clear()
    except SampleError:
        yield from waiting
        raise
    yield from waiting


def _moves_pixels(op: Op) -> bool:
    return not isinstance(op, SizeKeeping | compose.Call | compose.Group)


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
