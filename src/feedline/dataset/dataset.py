"""`Dataset`: the methods that users chain, and the checks that refuse a mistake at its line."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, Literal, NoReturn, get_args

import numpy as np
from numpy.typing import ArrayLike

from feedline.audio import manifests
from feedline.audio import ops as audio_ops
from feedline.code.seeding import function_name
from feedline.core.errors import NoClassesError, NoLengthError, UsageError, one_of, whole_number
from feedline.core.padding import Alignment, Axes, Side, given_axis
from feedline.dataset import building
from feedline.dataset.lanes import in_lanes
from feedline.image.compose import Transform
from feedline.image.geometry import BoxFormat
from feedline.pipeline.digests import checked_name
from feedline.pipeline.pipeline import Packed, Pipeline
from feedline.pipeline.source import MAX_LANES, Streaming
from feedline.planning.manifest import Manifest
from feedline.planning.planning import planned_here
from feedline.stages import decode_image, decode_video
from feedline.stages.batch import Batch
from feedline.stages.batched_map import BatchedMap
from feedline.stages.bucket import Buckets, Length
from feedline.stages.cache import Cache
from feedline.stages.decode_audio import DecodeAudio, OpenClip
from feedline.stages.map import Filter, FlatMap, Map
from feedline.stages.packed_rows import Pack, TooLong
from feedline.stages.read import OpenFile, ReadFile
from feedline.stages.reorder import Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.sample import RepeatEach, checked_weights
from feedline.stages.shuffle import Shuffle
from feedline.stages.split import HashSplit, Split
from feedline.stages.stage import Stage
from feedline.stages.take import Skip
from feedline.stages.tokenize import Tokenize
from feedline.storage.listing import listing

Field = str | int
Remainder = Literal["keep", "drop", "pad"]

_OTHER_SAMPLES = (
    "would choose other samples in each epoch, and so mix training and held-out data (to resume a "
    "run, use the loader's load_state_dict)"
)

# What `len` has learnt, shared by every dataset that is built on one source.
_manifests: weakref.WeakKeyDictionary[object, Manifest] = weakref.WeakKeyDictionary()


class Dataset:
    """An immutable description of data and what to do with it. A `Loader` runs it.

    Sources such as `feedline.webdataset` make one, and each method returns a new one.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def shuffle(self, *, window_files: int | None = None) -> "Dataset":
        """Visit all samples in an order drawn anew for each pass, from the loader's seed.

        With `window_files`, files come in a random order and only so many are mixed at a time.
        """
        self._refuse_after_batch("shuffle", "would mix whole batches, not samples")
        if window_files is not None:
            window_files = whole_number("window_files", window_files, 1)
        return Dataset(building.shuffled(self._pipeline, Shuffle(window_files)))

    def repeat(self, times: int | None = None) -> "Dataset":
        """Make `times` passes in an epoch, or passes without end, each with its own randomness."""
        times = None if times is None else whole_number("times", times, 1)
        return self if self._pipeline.endless else self._reordered(Repeat(times))

    def sample(
        self, weights: Field | ArrayLike, n: int | None = None, *, replace: bool = True
    ) -> "Dataset":
        """Draw `n` samples in each pass, by default as many as there are, in place of `shuffle`.

        `weights` has a number for each sample. Or it names a field, whose values then come equally
        often. A sample that is drawn twice is augmented twice.
        """
        self._refuse_after_batch("sample", "would draw whole batches, not samples")
        one_of("replace", replace, (True, False))
        n = None if n is None else whole_number("n", n, 1)
        by = (
            weights
            if isinstance(weights, str) or type(weights) is int
            else checked_weights(weights)
        )
        return Dataset(building.sampled(self._pipeline, by, n, replace))

    def repeat_each(self, n: int) -> "Dataset":
        """Give each sample `n` times in a row, each time with its own augmentation."""
        self._refuse_after_batch("repeat_each", "would repeat whole batches")
        return Dataset(building.each_repeated(self._pipeline, whole_number("n", n, 1, 2**20)))

    def take(self, n: int) -> "Dataset":
        """Keep the first `n` samples, or after `batch` the first `n` steps."""
        return Dataset(building.taken(self._pipeline, whole_number("n", n, 0)))

    def skip(self, n: int) -> "Dataset":
        """Leave out the first `n` samples, or after `batch` the first `n` steps."""
        self._refuse_after_shuffle("skip")
        building.check_holding_out(self._pipeline, "skip")
        return self._reordered(Skip(whole_number("n", n, 0)))

    def split(self, fractions: Iterable[float], seed: int = 0) -> tuple["Dataset", ...]:
        """Divide the samples at random into disjoint datasets, the same in every epoch and run."""
        self._refuse_after_batch("split", "would divide batches, not samples")
        self._refuse_after_shuffle("split")
        building.check_stream_order(self._pipeline, "split")
        inside = [inner for _, inner in self._pipeline.walk()]
        if any(isinstance(stage, Repeat | RepeatEach) for inner in inside for stage in inner.order):
            raise UsageError(
                "split after repeat would put copies of a sample in different parts. Split first."
            )
        shares, seed = _shares(fractions), whole_number("seed", seed)
        pieces = range(len(shares))
        if not self._pipeline.streaming:
            building.check_holding_out(self._pipeline, "split")
            return tuple(self._reordered(Split(shares, piece, seed)) for piece in pieces)
        depth = sum(isinstance(s, HashSplit) for inner in inside for s in inner.sample_transforms)
        return tuple(self._transformed(HashSplit(shares, piece, seed, depth)) for piece in pieces)

    def map(
        self,
        fn: Callable[..., Any],
        *,
        seed_globals: bool = True,
        rng: bool = False,
        batched: bool = False,
        keeps: Field | Iterable[Field] = (),
    ) -> "Dataset":
        """Replace each sample, or after `batch` each batch, by `fn(sample)`.

        `random`, `numpy.random` and torch's CPU generator are seeded before each call, unless
        `seed_globals` is false. With `rng`, the call is `fn(sample, numpy_generator)`. With
        `batched`, it gets a dict of lists for several samples, and returns one of the same length.
        `keeps` names fields that it leaves as they are, which `bucket` then measures without it.
        """
        one_of("batched", batched, (True, False))
        if batched:
            self._refuse_after_batch("map with batched=True", "would get lists of batches")
        if batched and rng:
            raise UsageError(
                "map got batched=True and rng=True, but draws would depend on how the samples "
                "were grouped. Draw in a map without batched, or in one after batch."
            )
        kind, kept = BatchedMap if batched else Map, _fields("keeps=", keeps)
        return self._transformed(kind(fn, _label("map", fn), seed_globals, rng, kept))

    def filter(
        self, fn: Callable[[Any], object], *, seed_globals: bool = True, name: str | None = None
    ) -> "Dataset":
        """Keep the samples for which `fn(sample)` is true.

        Indexed data is measured once, at the start. With a `name`, later runs reuse the verdicts.
        """
        self._refuse_after_batch("filter", "would drop whole batches, and on some ranks only")
        building.check_stream_order(self._pipeline, "filter")
        predicate = Filter(fn, _label("filter", fn), seed_globals)
        return Dataset(building.filtered(self._pipeline, predicate, checked_name(name)))

    def flat_map(
        self,
        fn: Callable[..., Iterable[Any]],
        *,
        seed_globals: bool = True,
        rng: bool = False,
        stream: Streaming | None = None,
    ) -> "Dataset":
        """Replace each sample by all that `fn(sample)` yields.

        The result is a stream. If the data was indexed, `stream` says how it is read.
        """
        if stream is not None and (self._pipeline.streaming or not isinstance(stream, Streaming)):
            raise UsageError(
                f"flat_map got stream={stream!r}. Pass an fl.Streaming, and only on indexed data."
            )
        self._refuse_after_batch("flat_map", "would give the ranks different steps")
        building.check_stream_order(self._pipeline, "flat_map")
        stage = FlatMap(fn, _label("flat_map", fn), seed_globals, rng)
        return Dataset(building.as_stream(self._pipeline, stream, "flat_map"))._transformed(stage)

    def read(self, field: Field, root: listing.PathLike | None = None) -> "Dataset":
        """Replace a field's path or URL by that file's bytes. Relative paths start at `root`."""
        self._refuse_after_batch("read", "would get a list of names")
        _check_field("read", field)
        return self._transformed(ReadFile(field, listing.absolute("." if root is None else root)))

    def cache(self, *, name: str | None = None) -> "Dataset":
        """Compute each sample, or after `batch` each step, once, and keep it on the workers' disk.

        It lasts as long as the loader; or with a `name` into later runs, for as long as the code,
        the values and the files that made it stay the same.
        """
        self._refuse_after_shuffle("cache", "would repeat the first epoch's order or choice")
        if self._pipeline.streaming:
            self._refuse_after_batch("cache", "cannot keep a stream's steps, which no worker sees")
        return self._transformed(Cache(checked_name(name)))

    def decode_image(
        self,
        field: Field | Sequence[Field],
        *ops: Transform,
        views: Mapping[str, Sequence[Sequence[Transform]]] | None = None,
        mode: Literal["rgb", "gray", "rgba"] = "rgb",
        exif: bool = False,
        draft: bool = False,
        masks: Field | Iterable[Field] = (),
        boxes: Field | Iterable[Field] = (),
        box_format: BoxFormat | None = None,
    ) -> "Dataset":
        """Turn a field into uint8 (height, width, channels), through ops of `feedline.image`.

        An op may also be any function of a Pillow image. Several fields share one draw of the ops.
        `views` replaces the field by one for each name, with a row for each of its lists of ops.

        The fields named in `masks` and `boxes` go through the same geometry. Boxes come and go in
        `box_format`: by default "xyxy" in pixels, or the one that BoundingBoxes state. With
        `draft`, a JPEG that is to shrink by half or more is decoded at a smaller scale: faster,
        but not exact.
        """
        self._refuse_after_batch("decode_image", "would get a batch, not an image")
        fields = tuple(field) if isinstance(field, list | tuple) else (field,)
        for each in fields:
            _check_field("decode_image", each)
        marks = _fields("masks=", masks), _fields("boxes=", boxes)
        return self._transformed(
            decode_image.checked(fields, ops, views, mode, exif, draft, *marks, box_format)
        )

    def tokenize(
        self, tokenizer: Any, field: str = "text", *, eos: bool | str | int = True, prefix: str = ""
    ) -> "Dataset":
        """Replace a field by `tokens`, which end with `eos`. Text never becomes a special token.

        `tokenizer` is one of tokenizers or transformers, its name or its file. A list of messages
        goes through the chat template, and also gives `labels`: -100 outside the assistant's
        turns. `prefix` goes before the new fields' names.
        """
        self._refuse_after_batch("tokenize", "would get a batch, not a text")
        return self._transformed(Tokenize.of(tokenizer, field, eos, prefix))

    def decode_video(
        self,
        field: Field,
        *ops: Transform,
        frames: int = 16,
        stride: int = 1,
        fps: float | None = None,
        clip: Literal["random", "center", "uniform"] = "random",
        root: listing.PathLike | None = None,
    ) -> "Dataset":
        """Turn a video's bytes, path or URL into a clip: uint8 (frames, height, width, 3).

        Frames are `stride` apart, or come at `fps`, or with "uniform" span the whole video. One
        that is too short repeats its last frame. `FIELD_times` says when each was shown, in
        seconds. The ops are those of `feedline.image`, drawn once for the clip.
        """
        opened = self._opened("decode_video", field, root)
        return opened._transformed(decode_video.checked(field, ops, frames, stride, fps, clip))

    def decode_audio(
        self,
        field: Field,
        *ops: audio_ops.Op,
        rate: int | None = None,
        mono: bool = True,
        offset: Field | None = None,
        duration: Field | None = None,
        root: listing.PathLike | None = None,
    ) -> "Dataset":
        """Turn a field's bytes, path or URL into float32 samples, through ops of `feedline.audio`.

        The shape is (samples,), or unless `mono` (samples, channels). `offset` and `duration` name
        fields that hold seconds, and only that segment is read; NeMo's and Lhotse's are found
        unasked. Without a `rate`, each file keeps its own, which goes in `<field>_rate`.
        """
        for option, name in (("offset", offset), ("duration", duration)):
            if name is not None and (not isinstance(name, type(field)) or name == field):
                raise UsageError(
                    f"{option}={name!r} is not allowed. Name the field that holds each sample's "
                    f'seconds, as in {option}="{option}". RandomCrop gives clips of one length.'
                )
        one_of("mono", mono, (True, False))
        rate, offset = audio_ops.checked_rate(ops, rate), manifests.offset_field(field, offset)
        opener = functools.partial(OpenClip, offset=offset, duration=duration)
        opened = self._opened("decode_audio", field, root, opener)
        return opened._transformed(DecodeAudio(field, ops, rate, mono, offset))

    def pack(
        self,
        field: str,
        length: int,
        *,
        whole: bool = False,
        too_long: TooLong | None = None,
        pad: Mapping[str, float] | None = None,
        lanes: int | None = None,
    ) -> "Dataset":
        """Lay the documents' `field` end to end, and cut rows of `length`. No token is dropped.

        Rows get `segment_ids` and `positions`. Fields as long as `field` are packed alike, and the
        rest are left out. `pad` gives a field's padding, and says that it must be packed. With
        `whole`, no document is cut, and `too_long` says what becomes of one that no row can hold.
        Endless data is packed in `lanes`, by default one for each row of the global batch.
        """
        self._refuse_after_batch("pack", "would get batches, not documents")
        if not isinstance(field, str):
            raise UsageError(f"pack needs a field's name first, not {field!r}.")
        one_of("whole", whole, (True, False))
        if too_long is not None:
            one_of("too_long", too_long, get_args(TooLong))
            if not whole:
                raise UsageError(
                    f"too_long={too_long!r} has no effect, since a document goes on in the next "
                    "row. Pass whole=True too, or leave it out."
                )
        lanes = None if lanes is None else whole_number("lanes", lanes, 1, MAX_LANES)
        length = whole_number("length", length, 1)
        pack = Pack(field, length, whole, too_long, lanes, pad=_checked_pad(pad) or {})
        return Dataset(building.packed(self._pipeline, pack))

    def bucket(
        self,
        length: Field | Callable[[Any], float],
        *,
        max_total: float,
        max_size: int,
        remainder: Remainder | None = None,
        pad: Mapping[str, float] | None = None,
        pad_side: Side | Mapping[str, Side] = "right",
        pad_multiple: int = 1,
        pad_mask: bool | str | Sequence[str] = False,
        length_axis: Axes = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> "Dataset":
        """In place of `batch`: batch samples of like `length`, which is a field or a function.

        A rank's batch has at most `max_size` samples, and their count times the longest is at most
        `max_total`. `remainder` is for the last step's whole batches.
        """
        if isinstance(max_total, bool) or not (
            isinstance(max_total, Real) and 0 < max_total < math.inf
        ):
            raise UsageError(f"max_total={max_total!r} is not allowed. Pass a number above 0.")
        of = length if isinstance(length, str | int) else Map(length, _label("length", length))
        stacking = self._stacking(remainder, pad, length_axis, collate, str(length))
        alignment = Alignment.of([*(pad or ())], pad_side, pad_multiple, pad_mask)
        axis = given_axis(length_axis, str(length)) or 0
        multiple = alignment.multiple if isinstance(length, str) and length in (pad or ()) else 1
        buckets = Buckets(
            alignment=alignment,
            size=1,
            global_size=None,
            multiple_of=1,
            length=Length(of, float(max_total), axis, multiple),
            max_size=whole_number("max_size", max_size, 1),
            **stacking,
        )
        return Dataset(building.bucketed(self._pipeline, buckets))

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        remainder: Remainder | None = None,
        pad: Mapping[str, float] | None = None,
        pad_side: Side | Mapping[str, Side] = "right",
        pad_multiple: int = 1,
        pad_mask: bool | str | Sequence[str] = False,
        length_axis: Axes = None,
        collate: Callable[[list[Any]], Any] | None = None,
        multiple_of: int = 1,
    ) -> "Dataset":
        """Stack `size` samples on each rank, or `global_size` over all ranks, into a step.

        `remainder` says what becomes of the last, short step: "keep" it (the default, on one rank
        only), "drop" it, or "pad" it with real samples and add `__valid__` to every batch.
        `multiple_of` rounds the number of steps in the same way. `pad={field: value}` extends
        ragged fields and adds `<field>_length`, taken on `length_axis`. That axis is padded on
        `pad_side`, to a multiple of `pad_multiple`, and `pad_mask` adds `<field>_mask`. `collate`
        replaces the stacking.
        """
        if (size is None) == (global_size is None):
            raise UsageError(
                f"batch got size={size} and global_size={global_size}. Give exactly one: size is "
                "for each rank, and global_size for all ranks together."
            )
        batch = Batch(
            size=None if size is None else whole_number("size", size, 1),
            global_size=None if size is not None else whole_number("global_size", global_size, 1),
            multiple_of=whole_number("multiple_of", multiple_of, 1),
            **self._stacking(remainder, pad, length_axis, collate),
            alignment=Alignment.of([*(pad or ())], pad_side, pad_multiple, pad_mask),
        )
        return Dataset(replace(self._pipeline, batch=batch))

    def save(
        self,
        folder: listing.PathLike,
        *,
        workers: int | None = None,
        service: str | None = None,
        seed: int = 0,
        shard_size: int = 128_000_000,
    ) -> "Dataset":
        """Write an epoch's samples as Parquet shards, in order, and return those as a dataset.

        The same call goes on after a kill, and returns at once if the folder is finished. A shard
        holds about `shard_size` bytes of samples. The other arguments are as for a `Loader`.
        """
        from feedline.loader.saving import save  # It runs a loader, which is built on this class.

        return save(self, folder, shard_size, seed, workers=workers, service=service)[0]

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of their labels."""
        first, *others = (source.class_names() for source in self._pipeline.sources().values())
        if first is None or None in others:
            raise NoClassesError(
                "Only class folders in image_folder, coco's categories and a ClassLabel in arrow "
                "give a dataset classes."
            )
        if any(names != first for names in others):
            raise NoClassesError("These datasets have different classes. Ask each for its own.")
        return first

    def __len__(self) -> int:
        """Samples in an epoch, or after `batch` its steps on one rank. Scans in this process."""
        pipeline = self._pipeline
        refuse_unknown_length(pipeline)
        pipeline = in_lanes(pipeline)
        with planned_here(pipeline, _manifests.get(pipeline.source)) as (plan, _):
            _manifests[pipeline.source] = plan.survey.manifest
            return known_length(plan.steps)

    def __getitem__(self, index: object) -> NoReturn:
        # A `for` loop comes here too. With `__iter__`, a dataset would pass for a list of names.
        raise UsageError(
            "A Dataset only describes its samples, so it cannot be indexed or looped over. Run it "
            "with fl.Loader(data): for one look, next(iter(fl.Loader(data, workers=0)))."
        )

    def __repr__(self) -> str:
        pipeline = in_lanes(self._pipeline)
        traits = ["endless"] * pipeline.endless + ["batched"] * bool(pipeline.batch)
        return f"<Dataset: {', '.join([pipeline.kind, *traits])}>"

    def __bool__(self) -> bool:
        return True  # Otherwise `if dataset:` would call `len`, and scan.

    def _reordered(self, stage: Reorder) -> "Dataset":
        return Dataset(building.reordered(self._pipeline, stage))

    def _transformed(self, stage: Stage) -> "Dataset":
        return Dataset(building.transformed(self._pipeline, stage))

    def _opened(
        self,
        stage: str,
        field: Field,
        root: listing.PathLike | None,
        opener: Callable[..., Stage] = OpenFile,
    ) -> "Dataset":
        """Ready for a decoder of sound or video, whose field holds bytes, a path or a URL."""
        self._refuse_after_batch(stage, "would get a batch, not a file")
        _check_field(stage, field)
        return self._transformed(opener(field, listing.absolute("." if root is None else root)))

    def _stacking(
        self, remainder: Any, pad: Any, axes: Any, collate: Any, *measured: str
    ) -> dict[str, Any]:
        """The options that `batch` and `bucket` have in common."""
        if self._pipeline.batch:
            raise UsageError("This dataset is batched already. Call batch or bucket once.")
        if remainder is not None:
            one_of("remainder", remainder, ("keep", "drop", "pad"))
        pad = _checked_pad(pad)
        if pad and collate:
            raise UsageError(
                "pad is part of the stacking, which collate replaces. Pass one of them."
            )
        packs = [p.source.pack for _, p in self._pipeline.walk() if isinstance(p.source, Packed)]
        stacker = None if collate is None else Map(collate, _label("collate", collate))
        return {
            "remainder": remainder,
            "pad": pad,
            "length_axis": _axes(axes, [*(pad or ()), *measured]),
            "collate": stacker,
            "filler": {n: v for pack in packs for n, v in pack.pad.items()} if packs else None,
        }

    def _refuse_after_batch(self, stage: str, harm: str) -> None:
        if self._pipeline.batch:
            raise UsageError(f"{stage} after batch {harm}. Call {stage} before batch.")

    def _refuse_after_shuffle(self, stage: str, harm: str = _OTHER_SAMPLES) -> None:
        if self._pipeline.varies:
            raise UsageError(
                f"{stage} after shuffle {harm}. Call {stage} before shuffle and sample, and give "
                "byte_windows a stride."
            )


def refuse_unknown_length(pipeline: Pipeline) -> None:
    """Refuse at once what would be refused after the files were listed."""
    if pipeline.endless:
        raise NoLengthError("An endless repeat() has no length. Add take(n), or use repeat(times).")
    if pipeline.streaming and all(Repeat(None) not in p.order for _, p in pipeline.walk()):
        known_length(None)


def was_measured(pipeline: Pipeline) -> bool:
    """Whether `len` has been called on a dataset of its source."""
    return pipeline.source in _manifests


def known_length(steps: int | None) -> int:
    if steps is None:
        raise NoLengthError(
            "A stream has no length until it has been read. For epochs of a known length, write "
            ".repeat() before batch and .take(steps) after it."
        )
    return steps


def _checked_pad(pad: Any) -> dict[str, Any] | None:
    if pad is not None and not (
        isinstance(pad, Mapping)
        and all(isinstance(n, str) and isinstance(fill, Real | np.bool_) for n, fill in pad.items())
    ):
        raise UsageError(f"pad={pad!r} is not allowed. Pass a dict such as {{'tokens': 0}}.")
    return None if pad is None else dict(pad)


def _check_field(stage: str, field: object) -> None:
    if not isinstance(field, str | int):
        raise UsageError(
            f"{stage} needs a field's name first, not {field!r}. Write {stage}('image', ...)."
        )


def _fields(option: str, given: Field | Iterable[Field]) -> tuple[Field, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    fields: tuple[Any, ...] = tuple(given) if is_several else (given,)  # type: ignore[arg-type]
    if not all(isinstance(field, str | int) for field in fields):
        raise UsageError(f"{option} got {given!r:.80}. Pass the names of fields.")
    return fields


def _axes(given: Any, fields: list[str]) -> Axes:
    if not isinstance(given, Mapping):
        return None if given is None else whole_number("length_axis", given)
    if unknown := [name for name in given if name not in fields]:
        raise UsageError(f"length_axis names {unknown}, which pad does not. Name fields of pad.")
    return {name: whole_number("length_axis", axis) for name, axis in given.items()}


def _label(role: str, function: Any) -> str:
    if not callable(function):
        raise UsageError(f"{role} needs a function, not {function!r}. Pass it without calling it.")
    return f"the {role} function {function_name(function)}"


def _shares(fractions: Any) -> tuple[Fraction, ...]:
    given = list(fractions) if isinstance(fractions, Iterable) else []
    if not (
        all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in given)
        and math.isclose(sum(given), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"fractions={fractions!r} is not allowed. Pass numbers that add up to 1, such as "
            "[0.9, 0.1]."
        )
    # 0.1 is meant as one tenth, and 1 - 0.9 as the same.
    return tuple(Fraction(float(share)).limit_denominator(10**9) for share in given)
