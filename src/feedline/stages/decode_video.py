"""The stage that turns a video into a clip of its frames, through image ops."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image.compose import output_form
from feedline.image.ops import Op
from feedline.media.extras import importing
from feedline.stages.decode_image import checked_ops
from feedline.stages.stage import Resources, Stage
from feedline.video.clips import Clip, checked_clip

if TYPE_CHECKING:
    from feedline.video.index import Indexes


@dataclass(frozen=True)
class DecodeVideo(Stage):
    """Decodes one field, and adds the time at which each of its frames was shown."""

    key_name = "DecodeVideo"

    field: str | int
    ops: tuple[Op, ...]
    clip: Clip
    indexes: "Indexes | None" = None  # See `on_worker`.

    @property
    def reads_in_part(self) -> str | int:
        return self.field

    @property
    def times_field(self) -> str:
        return f"{self.field}_times"

    def keeps(self, field: str | int) -> bool:
        return field not in (self.field, self.times_field)

    def on_worker(self, resources: Resources) -> "DecodeVideo":
        with importing("video"):
            from feedline.video.index import Indexes

        return replace(self, indexes=resources.get(Indexes))

    def purpose(self) -> tuple[Kind, str]:
        return "decoding", f"decode_video({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        from feedline.video.render import render

        times = np.empty((len(keys), self.clip.frames))

        @watchdog.timed
        def one(file: Any, key: int, shown: Any, out: Any = None) -> Any:
            assert self.indexes
            frames, shown[:] = render(file, self.indexes, self.clip, self.ops, key, out)
            return frames

        def clips(files: Any) -> Columns:
            try:
                if (form := output_form(self.ops, 3)) is None:
                    return nested.each_row(one, files, keys, times)
                block = allocate((len(keys), self.clip.frames, *form[0]), form[1])
                nested.each_row(one, files, keys, times, block)
            except SampleError as error:
                raise SampleError(f"field {self.field!r}: {error}", error.row) from None
            return block

        columns = nested.map_field(columns, self.field, clips)
        if isinstance(columns, list):
            return nested.each_row(self._with_times, columns, times)
        return self._with_times(columns, times)

    def _with_times(self, sample: Columns, times: Any) -> Columns:
        """A tuple has no names, so it stays as long as it was."""
        if not isinstance(sample, Mapping):
            return sample
        if self.times_field in sample:
            raise SampleError(
                f"the sample has a field {self.times_field!r}, which decode_video would replace by "
                "the frames' times. Rename it with map."
            )
        return {**sample, self.times_field: times}


def checked(field: str | int, ops: tuple[Any, ...], *clip: Any) -> DecodeVideo:
    """From the arguments of `Dataset.decode_video`."""
    return DecodeVideo(field, checked_ops(ops), checked_clip(*clip))
