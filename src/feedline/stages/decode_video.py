"""The stage that turns a video into a clip of its frames, through image ops."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.image.ops import Op
from feedline.media.extras import importing
from feedline.stages.decode_image import Results
from feedline.stages.stage import Resources, Stage
from feedline.storage.handles import Handle, field_named
from feedline.storage.parallel import in_parallel
from feedline.video.clips import Clip

if TYPE_CHECKING:
    from feedline.video.index import Indexes

_AT_ONCE = 8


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
        times = np.empty((len(keys), self.clip.frames))
        columns = nested.map_field(
            columns, self.field, lambda files: self._clips(files, keys, times, allocate)
        )
        if isinstance(columns, list):
            return nested.each_row(self._with_times, columns, times)
        return self._with_times(columns, times)

    def _clips(
        self, files: list[Handle], keys: list[int], times: Array, allocate: Allocate
    ) -> Columns:
        from feedline.video import render

        def fetch(row: int) -> render.Fetched:
            assert self.indexes
            with self._blaming(row, files[row]):
                return render.fetch(files[row], self.indexes, self.clip, keys[row])

        results = Results(len(keys), self.ops, allocate)
        # Several clips wait for a network together. They are decoded in turn, in one thread.
        step = _AT_ONCE if any(file.is_remote for file in files) else 1
        for start in range(0, len(keys), step):
            rows = range(start, min(start + step, len(keys)))
            fetched = watchdog.timed(in_parallel, len(rows))(fetch, rows)
            for row, clip in zip(rows, fetched, strict=True):
                times[row] = clip.times
                with self._blaming(row, files[row]):
                    watchdog.timed(render.render)(clip, self.ops, keys[row], results)
        return results.column()

    @contextlib.contextmanager
    def _blaming(self, row: int, file: Handle) -> Iterator[None]:
        try:
            yield
        except SampleError as error:  # Its cause, if any, is in a function among the ops.
            field = field_named(self.field, [file])
            raise SampleError(f"{field}: {error}", row) from error.__cause__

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
