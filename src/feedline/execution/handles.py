"""Which fields are left unread for a stage that reads them in part, and how it gets them."""

from typing import Any

from feedline.core import nested
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.pipeline.pipeline import Pipeline
from feedline.stages.read import Bundle, is_bytes_and_path
from feedline.stages.stage import NO_FIELDS, Fields, Route, Stage
from feedline.storage.handles import Handle, as_handle


def lazy_before(stage: Stage, later: Fields) -> Fields:
    """The fields that may come to a stage as handles, if those in `later` may leave it so."""
    own = stage.reads_in_part
    if own is None and stage.only_reads is None:  # It may look at any field.
        return NO_FIELDS
    return frozenset(filter(stage.keeps, later)) | (NO_FIELDS if own is None else {own})


def lazy_at(pipeline: Pipeline, route: Route) -> Fields:
    """Those that a source may give as handles, if all the stages after it run."""
    lazy = NO_FIELDS
    for depth in range(len(route) + 1):
        inner = pipeline.at(route[:depth])
        for stage in reversed(inner.sample_transforms):
            lazy = lazy_before(stage, lazy)
        lazy = NO_FIELDS if inner.pack else lazy
    return lazy


def apply_stage(stage: Stage, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
    if (field := stage.reads_in_part) is None:
        return stage.apply(columns, keys, allocate)
    given: list[Handle] = []

    def opened(value: Any) -> Handle | Bundle:
        if isinstance(value, Bundle):
            return Bundle(list(map(opened, value.files)), value.about)
        if (handle := as_handle(value["bytes"] if is_bytes_and_path(value) else value)) is None:
            raise SampleError(
                f"field {field!r} holds {value!r:.60}, and not a file's bytes. If it names a file, "
                f"put .read({field!r}) before {stage.purpose()[1]}."
            )
        given.append(handle)
        return handle

    def handles(column: Columns) -> list[Handle | Bundle]:
        return nested.each_row(opened, nested.rows(column, len(keys)))

    try:
        return stage.apply(nested.map_field(columns, field, handles), keys, allocate)
    finally:  # Whatever a decoder has made of a fault in reading, no sample is to blame.
        for handle in given:
            handle.raise_fault()
