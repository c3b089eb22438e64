"""`Dataset`: the methods that users chain, and the checks that refuse a mistake at its line."""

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
from feedline.pipeline.pipeline import UNROLLED, Pipeline
from feedline.pipeline.source import MAX_LANES, Streaming
from feedline.planning.exchange import whole_job
from feedline.planning.manifest import Manifest
from feedline.planning.planning import planned_here
from feedline.stages import decode_image
from feedline.stages.batch import Batch
from feedline.stages.batched_map import BatchedMap
from feedline.stages.bucket import Buckets, Length
from feedline.stages.cache import Cache
from feedline.stages.decode_audio import DecodeAudio, OpenClip
from feedline.stages.decode_video import DecodeVideo
from feedline.stages.map import Filter, FlatMap, Map
from feedline.stages.packed_rows import Pack, TooLong
from feedline.stages.read import OpenFile, ReadFile
from feedline.stages.repeat import Repeat
from feedline.stages.sample import RepeatEach, checked_weights
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Stage
from feedline.stages.take import Skip
from feedline.stages.tokenize import Tokenize
from feedline.storage.listing import listing
from feedline.video.clips import checked_clip

Field = str | int
Remainder = Literal["keep", "drop", "pad"]

_OTHER_SAMPLES = (
    "would choose other samples in each epoch, and so mix training and held-out data (to resume a "
    "run, use the loader's load_state_dict)"
)

# What `len` has learnt, shared by every dataset that is built on one source.
_manifests: weakref.WeakKeyDictionary[object, Manifest] = weakref.WeakKeyDictionary()


class Dataset:
    """An immutable description of some data and of what to do with it.

    Sources such as `feedline.webdataset` make a dataset, and each method returns a new one with a
    further stage. Do not call the class itself. Building a dataset reads nothing; pass it to a
    `Loader` to get its samples or batches.

    A dataset is either indexed, which means that its length is known and that any sample can be
    reached at once, or a stream, which is read in order. `print(data)` says which.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def shuffle(self, *, window_files: int | None = None) -> "Dataset":
        """Shuffle all the samples, anew for each pass. The loader's seed decides the order.

        Args:
            window_files: If given, the files come in a random order, and the samples of only this
                many are mixed at a time.
        """
        self._refuse_after_batch("shuffle", "would mix whole batches, not samples")
        if window_files is not None:
            window_files = whole_number("window_files", window_files, 1)
        return Dataset(building.shuffled(self._pipeline, Shuffle(window_files)))

    def repeat(self, times: int | None = None) -> "Dataset":
        """Make several passes over the data in one epoch, each with its own randomness.

        Args:
            times: The number of passes. By default they never end.
        """
        times = None if times is None else whole_number("times", times, 1)
        return self if self._pipeline.endless else Dataset(self._pipeline.reordered(Repeat(times)))

    def sample(
        self, weights: Field | ArrayLike, n: int | None = None, *, replace: bool = True
    ) -> "Dataset":
        """Draw samples at random by their weights, anew for each pass, in place of `shuffle`.

        The data must be indexed. A sample that is drawn twice is augmented differently each time.

        Args:
            weights: A number for each sample. Or the name of a field, such as `"label"`, whose
                values then come equally often.
            n: The number of draws in a pass. The default is the number of samples.
            replace: If false, no sample comes twice in a pass.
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
        """Give each sample several times in a row, each time with its own augmentation.

        Args:
            n: The number of copies. The epoch becomes that many times as long.
        """
        self._refuse_after_batch("repeat_each", "would repeat whole batches")
        return Dataset(building.each_repeated(self._pipeline, whole_number("n", n, 1, 2**20)))

    def take(self, n: int) -> "Dataset":
        """Keep only the beginning of the data. After `shuffle`, each epoch gets other samples.

        Args:
            n: The number of samples to keep, or after `batch` the number of steps.
        """
        return Dataset(building.taken(self._pipeline, whole_number("n", n, 0)))

    def skip(self, n: int) -> "Dataset":
        """Leave out the beginning of the data. Call it before `shuffle`.

        Args:
            n: The number of samples to leave out, or after `batch` the number of steps.
        """
        self._refuse_after_shuffle("skip")
        self._pipeline.check_holding_out("skip")
        return Dataset(self._pipeline.reordered(Skip(whole_number("n", n, 0))))

    def split(self, fractions: Iterable[float], seed: int = 0) -> tuple["Dataset", ...]:
        """Divide the samples at random, and return a tuple of disjoint datasets.

        The division is the same in every epoch and for every seed of the loader. Call it before
        `shuffle` and `repeat`. On a stream, the sizes are approximate.

        Args:
            fractions: The share of each dataset, such as `[0.9, 0.1]`. They must add up to 1.
            seed: Decides which samples go where.
        """
        self._refuse_after_batch("split", "would divide batches, not samples")
        self._refuse_after_shuffle("split")
        building.check_stream_order(self._pipeline, "split")
        stages = (stage for _, inner in self._pipeline.walk() for stage in inner.order)
        if any(isinstance(stage, Repeat | RepeatEach) for stage in stages):
            raise UsageError(
                "split after repeat would put copies of a sample in different parts. Split first."
            )
        shares, seed = _shares(fractions), whole_number("seed", seed)
        return tuple(Dataset(self._pipeline.split(shares, n, seed)) for n in range(len(shares)))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        seed_globals: bool = True,
        rng: bool = False,
        batched: bool = False,
        keeps: Field | Iterable[Field] = (),
    ) -> "Dataset":
        """Replace each sample, or after `batch` each batch, by what a function returns for it.

        Args:
            fn: The function, which runs on the workers. Its result must depend only on its
                arguments and on seeded random generators.
            seed_globals: If true, `random`, `numpy.random` and torch's CPU generator are seeded
                before each call, so that random results repeat. False saves that time.
            rng: If true, the call is `fn(sample, generator)`, with a seeded NumPy generator.
            batched: If true, `fn` gets a dict of lists for several samples, and returns a dict of
                lists or arrays of the same length. It may not draw random numbers, and one sample's
                result may not depend on the others.
            keeps: The fields that `fn` leaves unchanged. `bucket` can then measure those without
                calling it.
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
        """Keep only the samples for which a function returns true.

        Indexed data stays indexed, because the workers test every sample once when the loader
        starts. The result is cached for later runs.

        Args:
            fn: The function, which takes a sample.
            seed_globals: If true, `random`, `numpy.random` and torch's CPU generator are seeded
                before each call, so that random results repeat. False saves that time.
            name: If given, each sample's verdict is also cached by itself under this name, so that
                a later run tests fewer samples again when a file has changed.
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
        """Replace each sample by any number of samples. The result is a stream.

        Args:
            fn: A function that takes a sample, and yields samples or returns a list of them.
            seed_globals: If true, `random`, `numpy.random` and torch's CPU generator are seeded
                before each call, so that random results repeat. False saves that time.
            rng: If true, the call is `fn(sample, generator)`, with a seeded NumPy generator.
            stream: A `Streaming`, to set how indexed data is read once it becomes a stream.
        """
        if stream is not None:
            refusal = (
                f"flat_map got stream={stream!r}. Pass an fl.Streaming, and only on indexed data."
            )
            self._pipeline.require_index(refusal)
            if not isinstance(stream, Streaming):
                raise UsageError(refusal)
        self._refuse_after_batch("flat_map", "would give the ranks different steps")
        building.check_stream_order(self._pipeline, "flat_map")
        stage = FlatMap(fn, _label("flat_map", fn), seed_globals, rng)
        return Dataset(self._pipeline.as_stream(stream or UNROLLED, "flat_map").transformed(stage))

    def read(self, field: Field, root: listing.PathLike | None = None) -> "Dataset":
        """Replace a path or URL in each sample by the bytes of that file.

        Args:
            field: The field that holds the path, or its place in a tuple.
            root: The folder, URL or zip archive where relative paths start. The default is the
                working directory.
        """
        return self._opened("read", ReadFile, field, root)

    def cache(self, *, name: str | None = None) -> "Dataset":
        """Run the stages before this one only once, and keep their results on the workers' disk.

        It keeps samples, or after `batch` whole batches. Call it before `shuffle` and before any
        random augmentation. What does not fit in `FEEDLINE_CACHE_SIZE` is computed again.

        Args:
            name: If given, later runs use the results too, as long as the code, the values and the
                files that made them stay the same. Otherwise they are removed when the loader
                closes.
        """
        self._refuse_after_shuffle("cache", "would repeat the first epoch's order or choice")
        if self._pipeline.batch:
            self._pipeline.require_index(
                "cache after batch cannot keep a stream's steps, which no worker sees. Call cache "
                "before batch."
            )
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
        """Decode an image and apply ops to it, giving uint8 of shape (height, width, channels).

        The image may be the bytes of a file in a common format, a uint8 array, a Pillow image, or
        Hugging Face's dict of `bytes` and `path`.

        Args:
            field: The field that holds the image, or its place in a tuple. A list of fields gives
                all of them the same random draws.
            ops: The ops of `feedline.image` to apply, in order. Any function that takes a Pillow
                image, such as a torchvision transform, may be among them.
            views: A dict that makes several augmented views of one image, such as
                `{"global": [ops, ops]}`. Each name becomes a field, with a row for each of its
                lists of ops, and the image's own field is dropped.
            mode: `"rgb"` gives 3 channels, `"gray"` gives 1, and `"rgba"` gives 4.
            exif: If true, the image is first turned upright by its EXIF orientation.
            draft: If true, a JPEG that is to shrink by half or more is decoded at a smaller scale.
                That is faster, and the result is slightly softer.
            masks: The fields that hold segmentation masks. They are cropped, resized and flipped
                with the image, and their values are not blended.
            boxes: The fields that hold bounding boxes of shape (N, 4). They move with the image and
                are clipped to it, and none is dropped.
            box_format: `"xyxy"`, `"xywh"` or `"cxcywh"` for pixels, with `"_fraction"` appended for
                fractions of the image's sides. The default is `"xyxy"`, or the format that
                torchvision's `BoundingBoxes` state.
        """
        self._refuse_after_batch("decode_image", "would get a batch, not an image")
        fields = tuple(field) if isinstance(field, list | tuple) else (field,)
        for each in fields:
            _check_field("decode_image", each)
            if exif and any(not first.exif for first in _first_decoders(self._pipeline, each)):
                raise UsageError(
                    f"exif=True would have no effect, since an earlier decode_image has left only "
                    f"pixels in field {each!r}. Pass exif=True to that first call. If the field "
                    "holds another file by now, give that file a field of its own."
                )
        marks = _fields("masks=", masks), _fields("boxes=", boxes)
        return self._transformed(
            decode_image.checked(fields, ops, views, mode, exif, draft, *marks, box_format)
        )

    def tokenize(
        self, tokenizer: Any, field: str = "text", *, eos: bool | str | int = True, prefix: str = ""
    ) -> "Dataset":
        """Replace a text or a conversation by the field `tokens`, an int32 array.

        Nothing is truncated or padded, and text that spells a special token stays plain text. A
        list of messages goes through the tokenizer's chat template, and also gives `labels`, which
        are -100 outside the assistant's turns. It needs `pip install 'feedline[text]'`.

        Args:
            tokenizer: A tokenizer of `tokenizers` or `transformers`, a model's name on the Hugging
                Face Hub, a model's folder, or the path of a `tokenizer.json`.
            field: The field that holds the text or the messages.
            eos: If true, each text ends with the tokenizer's end-of-sequence token. A token or an
                id is appended in its place, and `False` appends nothing.
            prefix: Goes before the names of the new fields, so that several fields can be
                tokenised.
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
        """Decode a clip from a video, giving uint8 of shape (frames, height, width, 3).

        A video that is too short repeats its last frame. The new field `<field>_times` holds the
        time of each frame, in seconds. It needs `pip install 'feedline[video]'`.

        Args:
            field: The field that holds the video's path, URL or bytes.
            ops: The ops of `feedline.image` to apply. All frames of a clip get the same draws.
            frames: The number of frames in a clip.
            stride: The step between the frames that are taken, so 4 takes every fourth.
            fps: In place of `stride`, the number of frames to take for each second.
            clip: `"random"` starts anywhere that the clip fits, `"center"` takes the middle, and
                `"uniform"` spreads the frames evenly over the whole video.
            root: The folder, URL or zip archive where relative paths start. The default is the
                working directory.
        """
        opened = self._opened("decode_video", OpenFile, field, root)
        checked = decode_image.checked_ops(ops), checked_clip(frames, stride, fps, clip)
        return opened._transformed(DecodeVideo(field, *checked))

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
        """Decode a sound file, or a segment of it, into float32 samples from -1 to 1.

        The offsets and durations in NeMo's and Lhotse's manifests are found without being named. It
        needs `pip install 'feedline[audio]'`.

        Args:
            field: The field that holds the file's path, URL or bytes.
            ops: The ops of `feedline.audio` to apply. Crops and speeds come first, then `LogMel`,
                and then `SpecAugment`.
            rate: The sample rate to convert to. With `LogMel` the default is 16000. Otherwise each
                file keeps its own rate, which goes in the new field `<field>_rate`.
            mono: If true, the channels are averaged and the shape is (samples,). Otherwise it is
                (samples, channels).
            offset: The field that holds the segment's start, in seconds. Only the segment is read.
            duration: The field that holds the segment's length, in seconds. Without an offset it is
                the whole file's length, and a file that contradicts it is a bad sample.
            root: The folder, URL or zip archive where relative paths start. The default is the
                working directory.
        """
        segment = {"offset": offset, "duration": duration}
        for option, name in segment.items():
            if name is not None and (not isinstance(name, type(field)) or name == field):
                raise UsageError(
                    f"{option}={name!r} is not allowed. Name the field that holds each sample's "
                    f'seconds, as in {option}="{option}". RandomCrop gives clips of one length.'
                )
        one_of("mono", mono, (True, False))
        opened = self._opened("decode_audio", OpenClip, field, root, **segment)
        rate, offset = audio_ops.checked_rate(ops, rate), manifests.offset_field(field, offset)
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
        """Lay documents end to end, and cut them into rows of one length.

        By default no token is dropped, and a document may go on in the next row. Each row gets
        `segment_ids`, which number its documents from 1 and are 0 for padding, and `positions`,
        which count from 0 in each document. After `repeat()`, packing starts at once. Finite
        indexed data is first measured in one pass.

        Args:
            field: The field to pack, such as `"tokens"`. Other fields of the same length are packed
                along with it, and the rest are left out.
            length: The number of tokens in a row.
            whole: If true, no document is cut, and what is left of each row is padded.
            too_long: With `whole`, whether to `"truncate"`, `"split"` or `"drop"` a document that
                is longer than a row. By default it is a bad sample.
            pad: The padding value of some fields, which every document must then have. The default
                is -100 for `labels`, and 0 for other fields.
            lanes: The number of independent sequences of rows into which endless data is packed. It
                affects the order, and limits how many workers can be busy. The default is one for
                each row of the global batch.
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
        """Make batches of samples that have similar lengths, in place of `batch`.

        Args:
            length: What to measure. It is a field that holds a number or a sequence, or a function
                that takes a sample and returns a number.
            max_total: The most that a batch's number of samples times its greatest length may be. A
                sample that is longer than this is a bad sample.
            max_size: The most samples in one rank's batch.
            remainder: Whether to `"keep"`, `"drop"` or `"pad"` a last step that has too few batches
                for all the ranks.
            pad: The fields to pad, each with its padding value, as in `batch`.
            pad_side: Whether padding goes on the `"right"` or the `"left"`, as in `batch`.
            pad_multiple: Rounds the padded length up to a multiple of this. If `length` names a
                padded field, `max_total` counts the rounded lengths.
            pad_mask: Adds `<field>_mask` for the padded fields, as in `batch`.
            length_axis: The axis that holds a field's length, as in `batch`.
            collate: A function that makes a batch of a list of samples, in place of the stacking.
        """
        if isinstance(max_total, bool) or not (
            isinstance(max_total, Real) and 0 < max_total < math.inf
        ):
            raise UsageError(f"max_total={max_total!r} is not allowed. Pass a number above 0.")
        of = length if isinstance(length, str | int) else Map(length, _label("length", length))
        layout = (pad_side, pad_multiple, pad_mask)
        batch = self._stacking(remainder, pad, layout, length_axis, collate, str(length))
        axis = given_axis(length_axis, str(length)) or 0
        multiple = batch.alignment.multiple if isinstance(of, str) and of in (pad or ()) else 1
        buckets = Buckets(
            **vars(batch),
            length=Length(of, float(max_total), axis, multiple),
            max_size=whole_number("max_size", max_size, 1),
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
        """Stack samples into batches, which have the same structure as a sample.

        Numbers and arrays become one NumPy array for each field. Strings and bytes become lists.
        Give either `size` or `global_size`.

        Args:
            size: The number of samples in each rank's batch.
            global_size: The number of samples in the batches of all ranks together. A run can then
                resume with the same global batches on another number of ranks.
            remainder: What becomes of a last step that is short. `"keep"`, the default, gives a
                short batch, and is refused if that would leave several ranks unequal. `"drop"`
                leaves it out. `"pad"` fills it with other samples, and adds to every batch a
                boolean `__valid__` that is false for those.
            pad: The fields whose shapes vary, each with its padding value, as in `{"tokens": 0}`.
                They are padded to the batch's longest, and `<field>_length` is added.
            pad_side: Whether padding goes on the `"right"` or the `"left"`. A dict gives each field
                its own side.
            pad_multiple: Rounds the padded length up to a multiple of this.
            pad_mask: If true, adds `<field>_mask`, which is false for padding. A list of names
                limits that to those fields.
            length_axis: The axis that holds a padded field's length, by default the first. A dict
                gives each field its own axis.
            collate: A function that makes a batch of a list of samples, in place of the stacking.
                It runs on the workers.
            multiple_of: Drops or pads steps until this divides their number, for gradient
                accumulation.
        """
        if (size is None) == (global_size is None):
            raise UsageError(
                f"batch got size={size} and global_size={global_size}. Give exactly one: size is "
                "for each rank, and global_size for all ranks together."
            )
        layout = (pad_side, pad_multiple, pad_mask)
        batch = replace(
            self._stacking(remainder, pad, layout, length_axis, collate),
            size=None if size is None else whole_number("size", size, 1),
            global_size=None if size is not None else whole_number("global_size", global_size, 1),
            multiple_of=whole_number("multiple_of", multiple_of, 1),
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
        """Write one epoch's samples as Parquet shards, and return those as an indexed dataset.

        Use it to pay for tokenising or filtering once. The data must have an end, and must not be
        batched. After an interruption the same call goes on where it stopped, and if the folder is
        finished it returns at once. It needs `pip install 'feedline[parquet]'`.

        Args:
            folder: The local folder to write.
            workers: The number of local worker processes. The default is one for each core.
            service: The `"host:port"` of a service that makes the samples, in place of `workers`.
            seed: Decides the order and all augmentation.
            shard_size: About how many bytes a shard holds, before compression.
        """
        from feedline.loader.saving import save  # It runs a loader, which is built on this class.

        return save(self, folder, shard_size, seed, workers=workers, service=service)[0]

    @property
    def classes(self) -> list[str]:
        """The names of the classes, as a list in the order of their labels.

        Class folders, COCO's categories and a `ClassLabel` column in Arrow files have them.
        """
        first, *others = (source.class_names() for source in self._pipeline.sources().values())
        if first is None or None in others:
            raise NoClassesError(
                "Only folders of classes, coco's categories and a ClassLabel in arrow "
                "give a dataset classes. For other data, list the names yourself, and turn labels "
                "of text into their numbers in a map."
            )
        if any(names != first for names in others):
            raise NoClassesError(
                "These datasets have different classes. Ask each dataset for its own."
            )
        return first

    def __len__(self) -> int:
        """Count the samples in an epoch, or after `batch` the steps on one rank.

        This lists and scans the files in the calling process. A stream has no length, unless `take`
        cuts it from an endless one.
        """
        pipeline = self._pipeline
        refuse_unknown_length(pipeline)
        pipeline = in_lanes(pipeline)
        with planned_here(pipeline, _manifests.get(pipeline.source), whole_job()) as (plan, _):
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

    def _transformed(self, stage: Stage) -> "Dataset":
        return Dataset(self._pipeline.transformed(stage))

    def _opened(
        self, stage: str, opener: type[ReadFile], field: Field, root: Any, **options: Any
    ) -> "Dataset":
        """With the file that a field names in its place."""
        self._refuse_after_batch(stage, "would get a batch, not a file")
        _check_field(stage, field)
        root = listing.absolute("." if root is None else root)
        return self._transformed(opener(field, root, **options))

    def _stacking(
        self, remainder: Any, pad: Any, layout: Any, axes: Any, collate: Any, *measured: str
    ) -> Batch:
        """The options that `batch` and `bucket` have in common."""
        if self._pipeline.batch:
            raise UsageError("This dataset is batched already. Call batch or bucket once.")
        if remainder is not None:
            one_of("remainder", remainder, get_args(Remainder))
        pad = _checked_pad(pad)
        if pad and collate:
            raise UsageError(
                "pad is part of the stacking, which collate replaces. Pass one of them."
            )
        packs = [inner.pack for _, inner in self._pipeline.walk() if inner.pack]
        return Batch(
            remainder=remainder,
            collate=None if collate is None else Map(collate, _label("collate", collate)),
            pad=pad,
            length_axis=_axes(axes, [*(pad or ()), *measured]),
            alignment=Alignment.of([*(pad or ())], *layout),
            filler={n: v for pack in packs for n, v in pack.pad.items()} if packs else None,
        )

    def _refuse_after_batch(self, stage: str, harm: str) -> None:
        if self._pipeline.batch:
            raise UsageError(f"{stage} after batch {harm}. Call {stage} before batch.")

    def _refuse_after_shuffle(self, stage: str, harm: str = _OTHER_SAMPLES) -> None:
        if self._pipeline.varies:
            cause, fix = building.why_it_varies(self._pipeline, stage)
            raise UsageError(f"{stage} after {cause} {harm}. {fix}.")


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


def _first_decoders(pipeline: Pipeline, field: Field) -> list[decode_image.DecodeImage]:
    """The stage that has made pixels of a field's file, in each part that has one."""
    found = [stage for inner in pipeline.nested for stage in _first_decoders(inner, field)]
    for stage in pipeline.sample_transforms:
        if isinstance(stage, ReadFile) and stage.field == field:
            found = []
        elif isinstance(stage, decode_image.DecodeImage) and field in stage.makes:
            found = found or [stage]
    return found


def _check_field(stage: str, field: object) -> None:
    if not isinstance(field, str | int):
        raise UsageError(
            f"{stage} needs a field's name first, not {field!r}. Write {stage}('name', ...)."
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
