"""`Recipe`, which says how a data set is prepared, and the `Preset` that calling one gives."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from feedline.core.errors import UsageError, one_of, whole_number
from feedline.dataset.dataset import Dataset
from feedline.image.compose import Transform
from feedline.image.last import ChannelsFirst, Normalize
from feedline.image.ops import Op, output_size
from feedline.pipeline.kinds import IndexedPipeline
from feedline.presets.finding import Wanted
from feedline.presets.frameworks import type_name
from feedline.presets.normalise import Normalisation
from feedline.presets.origin import Origin
from feedline.presets.sizes import Sizes, work_out
from feedline.presets.source import SplitFiles
from feedline.presets.stages import Decode, Exactly, Labelled, Normalise, SameRanks
from feedline.presets.synthetic import Synthetic
from feedline.stages.decode_image import checked_ops
from feedline.storage.listing import listing
from feedline.storage.listing.listing import FileNames
from feedline.storage.listing.splits import SPLITS, TEST, TRAIN, VALIDATION

_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Preset:
    """One split of a dataset, ready for a loader. Calling a `Recipe` returns one.

    Attributes:
        data: The batched `Dataset`, with the fields `image` and `label`. Pass it to a `Loader`.
        image_shape: The (height, width, channels) of one image in a batch.
        num_classes: The number of labels, which count from 0.
        accumulate: The number of steps that make one global batch.
    """

    data: Dataset = field(repr=False)
    image_shape: tuple[int, int, int]
    num_classes: int
    accumulate: int
    _samples: Dataset = field(repr=False)
    _normalise: Normalisation | None = field(repr=False)

    @functools.cached_property
    def size(self) -> int:
        """The number of samples in the split, without padding.

        Asking for it lists and scans the files in the calling process.
        """
        return len(self._samples)

    def on_device(self, images: Any) -> Any:
        """Normalise a batch's images on the device where they lie, and return the model's input.

        With `preprocess="host"` the workers have done that, and the images are returned unchanged.

        Args:
            images: A batch's uint8 images with the channels last, as an array or tensor of NumPy,
                torch, JAX or TensorFlow.
        """
        return self._normalise(images) if self._normalise else images


@dataclass(frozen=True, eq=False)
class Recipe:
    """Says how a set of labelled images is prepared. Call it to get a `Preset` for one split.

    `imagenet`, `deit`, `cifar10` and `mnist` are recipes, so your own takes the same arguments and
    finds the same layouts of files.

    Args:
        name: The name of the dataset, by which its files are also found below a folder.
        image_shape: The (height, width, channels) that the ops end at, with 1 or 3 channels.
        num_classes: The number of labels.
        train_ops: The ops of `feedline.image` for the training split.
        eval_ops: The ops for the other splits.
        mean: The mean in (x / 255 - mean) / std, as one number or one for each channel.
        std: The standard deviation in that formula, in the same form.
        per_image: If true, each image is standardised by its own mean and deviation instead.
        mix: A function for training batches, such as the one that `feedline.image.mixup` returns.
        splits: The splits that exist, each with the number of samples that synthetic data gives for
            it. By default they are `train`, `validation` and `test`.
    """

    name: str
    image_shape: tuple[int, int, int]
    num_classes: int
    _: KW_ONLY
    train_ops: Sequence[Transform] = ()
    eval_ops: Sequence[Transform] = ()
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    per_image: bool = False
    mix: Callable[[Any], Any] | None = None
    splits: Mapping[str, int] = field(
        default_factory=lambda: dict.fromkeys((TRAIN, VALIDATION, TEST), 10_000)
    )
    _origin: Origin | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        shape: Any = self.image_shape
        if not (isinstance(shape, tuple | list) and len(shape) == 3 and shape[2] in (1, 3)):
            raise UsageError(f"image_shape={shape!r} is not allowed. Pass (height, width, 1 or 3).")
        vars(self).update(image_shape=tuple(whole_number("image_shape", n, 1) for n in shape))
        whole_number("num_classes", self.num_classes, 1)
        for split, count in self.splits.items():
            one_of("a key of splits", split, (TRAIN, VALIDATION, TEST))
            whole_number(f"splits[{split!r}]", count, 1)
        for name, ops in (("train_ops", self.train_ops), ("eval_ops", self.eval_ops)):
            if not (
                isinstance(ops, Sequence) and all(isinstance(op, Op) or callable(op) for op in ops)
            ):
                raise UsageError(f"{name}={ops!r} is not allowed. Pass a list of fl.image's ops.")
            if any(isinstance(op, Normalize | ChannelsFirst) for op in ops):
                raise UsageError(
                    f"{name} has Normalize or ChannelsFirst, but a preset's batches are uint8 with "
                    "channels last. Pass mean= and std=, which on_device applies."
                )
            if (size := output_size(checked_ops(ops, shape[2]))) not in (
                None,
                self.image_shape[:2],
            ):
                raise UsageError(f"{name} give images of {size}, not {shape}. Change one of them.")
        means, deviations = self._levels("mean", self.mean), self._levels("std", self.std)
        if not (all(level <= 1 for level in means) and all(0 < level <= 1 for level in deviations)):
            raise UsageError(
                f"Got mean={self.mean} and std={self.std}. Pass levels in which white is 1, not "
                "255, and a std above 0."
            )
        if self.per_image and (set(means), set(deviations)) != ({0}, {1}):
            raise UsageError(
                f"Got mean={self.mean} and std={self.std}, but per_image=True uses each image's "
                "own. Pass per_image=False, or mean=0 and std=1."
            )

    def __call__(
        self,
        path: listing.Files | Dataset | None = None,
        split: str = TRAIN,
        batch_size: int | None = None,
        *,
        global_size: int | None = None,
        accumulate: int | None = None,
        world_size: int | None = None,
        preprocess: Literal["device", "host"] = "device",
        dtype: Any = "float32",
        fused: bool = False,
        shuffle: bool | None = None,
        repeat: bool | int | None = None,
        cache: bool | str | None = None,
        synthetic: Literal["host", "device"] | None = None,
        download: bool | str = False,
    ) -> Preset:
        """Return the `Preset` for one split. Nothing is read until a loader runs its `data`.

        Training data is shuffled and augmented, and its last, short batch is dropped. The other
        splits come in order, are cached, and are padded with samples that `__valid__` marks as
        false. Give at most two of `batch_size`, `global_size` and `accumulate`.

        Args:
            path: The folder or the files, on a disk or in a bucket. They may be class folders,
                WebDataset shards, TFRecords, or MNIST's and CIFAR-10's own files. For anything
                else, pass a `Dataset` of `image` and `label`.
            split: `"train"`, `"validation"` (or `"val"`), or `"test"`.
            batch_size: The number of samples in each rank's batch, by default 64.
            global_size: The number of samples in an optimiser's step, which is `batch_size` times
                the ranks times `accumulate`.
            accumulate: The number of steps over which gradients are accumulated.
            world_size: The number of ranks, which is needed only if both `batch_size` and
                `global_size` are given. By default it is detected.
            preprocess: With `"device"`, images travel as uint8 and `Preset.on_device` normalises
                them. With `"host"`, the workers do.
            dtype: The type of normalised images, `"float32"`, `"float16"` or `"bfloat16"`.
            fused: If true, `on_device` is one compiled step, which also adds a fourth channel of
                zeros to three.
            shuffle: Whether to shuffle. By default only the training split is shuffled.
            repeat: The number of passes in an epoch, or `True` for no end. The default is one.
            cache: Whether to use the disk cache. By default only evaluation does. A string is a
                name under which the cache lasts into later runs.
            synthetic: `"host"` or `"device"` makes noise there, in place of reading files. Use it
                to measure what reading and transfer cost.
            download: If true, MNIST or CIFAR-10 is downloaded into `path` unless it is there
                already. A string is the URL of a mirror.
        """
        split = self._split(split)
        is_training = split == TRAIN
        step = work_out(batch_size, global_size, accumulate, world_size)
        one_of("synthetic", synthetic or None, (None, "host", "device"))
        one_of("shuffle", shuffle, (None, True, False))
        normalisation = self._normalisation(preprocess, dtype, fused)
        shuffle = is_training if shuffle is None else shuffle
        cache = not is_training if cache is None else cache
        if not isinstance(cache, bool | str):
            raise UsageError(
                f"cache={cache!r} is not allowed. Pass True, False or a name for later runs."
            )
        if synthetic:
            samples = self._synthetic(split, synthetic)
            data = _batched(samples.shuffle() if shuffle else samples, step, is_training)
        else:
            samples = self._samples(path, split, download)
            data = self._prepared(samples, step, is_training, shuffle, cache)
        if is_training and self.mix:
            data = data.map(self.mix)
        on_device: Normalisation | None = replace(normalisation, invents=synthetic == "device")
        if preprocess == "host" and synthetic != "device":
            data, on_device = data._transformed(Normalise(normalisation)), None
        if repeat is not None and repeat is not False:
            data = data.repeat(None if repeat is True else whole_number("repeat", repeat, 1))
        return Preset(data, self.image_shape, self.num_classes, step.accumulate, samples, on_device)

    def _split(self, given: object) -> str:
        split = SPLITS.get(given.lower()) if isinstance(given, str) else None
        if split is None or split not in self.splits:
            listed = " or ".join(map(repr, self.splits))
            raise UsageError(f"{self.name} has no split {given!r}. Pass {listed}.")
        return split

    def _levels(self, name: str, given: Any) -> tuple[float, ...]:
        try:
            return tuple(np.broadcast_to(np.array(given, float), self.image_shape[2]).tolist())
        except (TypeError, ValueError):
            raise UsageError(
                f"{name}={given!r} is not allowed. Pass one number, or one for each channel."
            ) from None

    def _normalisation(self, preprocess: str, dtype: Any, fused: bool) -> Normalisation:
        one_of("preprocess", preprocess, ("device", "host"))
        one_of("fused", fused, (True, False))
        if (name := type_name(dtype)) not in _DTYPES:
            raise UsageError(
                f"dtype={dtype!r} is not a type for normalised images. Pass one of {_DTYPES}. "
                "With preprocess='device', a batch's own images are uint8."
            )
        if preprocess == "host" and (fused or name == "bfloat16"):
            cause = "fused=True is a step on the device" if fused else "NumPy has no bfloat16"
            raise UsageError(f"Got preprocess='host', but {cause}. Pass preprocess='device'.")
        mean, std = self._levels("mean", self.mean), self._levels("std", self.std)
        return Normalisation(self.image_shape, mean, std, self.per_image, name, fused)

    def _synthetic(self, split: str, where: str) -> Dataset:
        shape = self.image_shape if where == "host" else (1, 1, self.image_shape[2])
        return Dataset(IndexedPipeline(Synthetic(self.splits[split], shape, self.num_classes)))

    def _samples(
        self, path: listing.Files | Dataset | None, split: str, download: bool | str
    ) -> Dataset:
        if path is None:
            raise UsageError(
                f"{self.name} needs a path. Pass the folder that holds it or is to hold its "
                "download, or pass synthetic='host'."
            )
        origin = self._origin or Origin(re.escape(self.name.lower()))
        if download is not False and not (download is True or isinstance(download, str)):
            raise UsageError(f"download={download!r} is not allowed. Pass True or a mirror's URL.")
        if download and not origin.downloads:
            raise UsageError(f"{self.name} cannot be downloaded. Fetch it, and pass its folder.")
        if download and not (isinstance(path, str | os.PathLike) and "*" not in str(path)):
            raise UsageError("download needs one folder to put the files in. Pass that as path.")
        if isinstance(path, Dataset):
            if path._pipeline.batch:
                raise UsageError("This dataset is batched already. Pass batch_size in its place.")
            return path
        if (files := FileNames.of(path)).has_pipe:
            raise UsageError(
                "A preset cannot find the layout of a pipe. In place of the path, pass a Dataset "
                "of image and label, such as fl.webdataset('pipe:...', fields)."
            )
        mirrors = origin.mirrors if download is True else (download,) if download else ()
        wanted = Wanted(self.name, origin, files, split, mirrors)
        return Dataset(IndexedPipeline(SplitFiles(wanted, self.num_classes)))

    def _prepared(
        self, samples: Dataset, step: Sizes, is_training: bool, shuffle: bool, cache: bool | str
    ) -> Dataset:
        """The cache comes as late as it can, but before all that must change with each pass."""

        def cached(data: Dataset, is_here: bool) -> Dataset:
            if cache is False or not is_here:
                return data
            return data.cache(name=None if cache is True else cache)

        own = checked_ops(self.train_ops if is_training else self.eval_ops, self.image_shape[2])
        ops = (*own, Exactly(self.image_shape[:2]))
        has_fixed_steps = not (is_training or shuffle or samples._pipeline.streaming)
        data = cached(samples._transformed(Labelled(self.num_classes)), is_training)
        data = data._transformed(Decode("image", ops, self.image_shape[2] == 1, exif=False))
        data = cached(data, not (is_training or has_fixed_steps))
        data = _batched(data.shuffle() if shuffle else data, step, is_training)
        return cached(data, has_fixed_steps)


def _batched(data: Dataset, step: Sizes, is_training: bool) -> Dataset:
    data = data.batch(
        None if step.all_ranks else step.each_rank,
        global_size=step.all_ranks,
        remainder="drop" if is_training else "pad",
        multiple_of=step.accumulate,
    )
    if step.each_rank and step.all_ranks:
        return data._transformed(SameRanks(step.each_rank, step.all_ranks // step.each_rank))
    return data
