"""The stages that find a clip's files, and turn them into samples or features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from feedline.audio import manifests
from feedline.audio.manifests import Clip, Field
from feedline.audio.ops import Op
from feedline.core import nested, watchdog
from feedline.core.buffers import Allocate
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.media.extras import importing
from feedline.stages.read import Bundle, OpenFile
from feedline.stages.stage import Resources, Stage
from feedline.storage.handles import field_named
from feedline.storage.parallel import in_parallel

if TYPE_CHECKING:
    from feedline.audio.frame_indexes import FrameIndexes


@dataclass(frozen=True)
class OpenClip(OpenFile):
    """Leaves a `Bundle` in the field: the clip's files, and what the sample says of them."""

    offset: Field | None = None
    duration: Field | None = None

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        clips = nested.each_row(self._clip, nested.rows(columns, len(keys)))
        rows = [row for row, clip in enumerate(clips) for _ in clip.files]
        named = [file for clip in clips for file in clip.files]
        try:
            files = iter(self._contents(named, [keys[row] for row in rows]))
        except SampleError as error:
            error.row = rows[error.row]
            raise
        bundles = [Bundle([next(files) for _ in clip.files], clip) for clip in clips]
        return nested.map_field(columns, self.field, lambda _: bundles)

    def _clip(self, sample: Any) -> Clip:
        return manifests.clip_of(sample, self.field, self.offset, self.duration)


@dataclass(frozen=True)
class DecodeAudio(Stage):
    """Follows an `OpenClip`."""

    key_name = "DecodeAudio"

    field: Field
    ops: tuple[Op, ...]
    rate: int | None
    mono: bool
    offset: Field | None
    indexes: "FrameIndexes | None" = None  # See `on_worker`.

    @property
    def reads_in_part(self) -> Field:
        return self.field

    @property
    def _rate_field(self) -> str | None:
        return None if self.rate else f"{self.field}_rate"

    def keeps(self, field: Field) -> bool:
        return field not in (self.field, self._rate_field, self.offset, *manifests.APPLIED)

    def on_worker(self, resources: Resources) -> "DecodeAudio":
        from feedline.audio.frame_indexes import FrameIndexes

        return replace(self, indexes=resources.get(FrameIndexes))

    def purpose(self) -> tuple[Kind, str]:
        return "decoding", f"decode_audio({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        samples = nested.rows(columns, len(keys))
        with importing("audio"):
            sounds = self._rendered([sample[self.field] for sample in samples], keys)
        samples = list(map(self._completed, samples, sounds))
        return nested.map_field(samples, self.field, lambda _: [each.values for each in sounds])

    def _rendered(self, bundles: list[Bundle], keys: list[int]) -> list[Any]:
        from feedline.audio.render import render  # The trainer has no need of the decoders.

        def one(row: int) -> Any:
            assert self.indexes
            clip = bundles[row].about._replace(files=bundles[row].files)
            try:
                return render(clip, self.ops, self.rate, self.mono, keys[row], self.indexes)
            except SampleError as error:
                raise SampleError(f"{field_named(self.field, clip.files)}: {error}", row) from None

        rows = range(len(keys))
        if any(file.is_remote for bundle in bundles for file in bundle.files):
            # Finding a segment takes several requests, each of which depends on the last.
            return watchdog.timed(in_parallel, len(rows))(one, rows)
        return list(map(watchdog.timed(one), rows))

    def _completed(self, sample: Any, sound: Any) -> Any:
        """With its rate if that may vary, and with an offset, so that all lines can be batched."""
        if not isinstance(sample, Mapping):
            return sample
        if sample[self.field].about.columns:
            sample = {name: each for name, each in sample.items() if name not in manifests.APPLIED}
        added = {self._rate_field: sound.rate} if self._rate_field else {}
        if self.offset is not None and sample.get(self.offset) is None:
            added[self.offset] = 0.0  # type: ignore[index]
        return {**sample, **added}
