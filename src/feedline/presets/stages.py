"""What a preset adds to the usual stages. Each takes a block at a time, as small images need."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.core.nested import Columns
from feedline.image.geometry import Size, View
from feedline.image.ops import Draw, Op
from feedline.presets.normalise import Normalisation
from feedline.stages.decode_image import DecodeImage
from feedline.stages.stage import Stage


@dataclass(frozen=True)
class Exactly(Op):
    """Refuses another data set's images, which a crop would cut or pad to size in silence."""

    size: Size

    def apply(self, view: View, draw: Draw) -> View:
        if view.size != self.size:
            raise SampleError(
                f"the image is {view.size[0]} high and {view.size[1]} wide, but this preset's are "
                f"{self.size[0]} by {self.size[1]}. Check the path, or make a Recipe that resizes."
            )
        return view


@dataclass(frozen=True)
class Labelled(Stage):
    """Keeps `image` and an int64 `label`. On a GPU, a label out of range would be a bare crash."""

    num_classes: int

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        if isinstance(columns, dict) and "image" in columns:
            labels = columns.get("label")
            if isinstance(labels, np.ndarray) and self._are_fit(labels):
                return {"image": columns["image"], "label": labels}
        pairs = nested.each_row(self._pair, nested.rows(columns, len(keys)))
        labels = np.array([label for _, label in pairs], np.int64)
        return {"image": [image for image, _ in pairs], "label": labels}

    def _are_fit(self, labels: Array) -> bool:
        is_plain = labels.dtype == np.int64 and labels.ndim == 1
        return is_plain and bool(labels.min() >= 0 and labels.max() < self.num_classes)

    def _pair(self, sample: Any) -> tuple[Any, int]:
        if isinstance(sample, Mapping):
            sample = nested.field_of(sample, "image"), nested.field_of(sample, "label")
        if not (isinstance(sample, tuple) and len(sample) == 2):
            raise SampleError("a preset needs image and label, as a dict or a pair. Map it to one.")
        image, label = sample
        if np.size(label) == 1 and hasattr(label, "item"):
            label = label.item()
        if not (isinstance(label, Integral) and 0 <= int(label) < self.num_classes):
            raise SampleError(
                f"its label is {label!r:.40}, but this preset's are 0 to {self.num_classes - 1}. "
                "Classic ImageNet TFRecords count from 1, and all other files from 0. For other "
                "labels, pass a Dataset that maps them in place of the path."
            )
        return image, int(label)


class Decode(DecodeImage):
    """Passes on a block of arrays that need no work."""

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        images = columns["image"] if isinstance(columns, dict) else None
        if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim == 4:
            is_only_checked = set(self.ops) == {Exactly((images.shape[1], images.shape[2]))}
            if is_only_checked and images.shape[3] == (1 if self.gray else 3):
                return columns
        return super().apply(columns, keys, allocate)


@dataclass(frozen=True)
class Normalise(Stage):
    """After `batch`, so that a cache holds bytes and not floats."""

    normalisation: Normalisation

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        (batch,) = nested.rows(columns, 1)
        return [{**batch, "image": self.normalisation(batch["image"])}]


@dataclass(frozen=True)
class SameRanks(Stage):
    """After `batch`. With other ranks than `accumulate` was worked out for, it would be wrong."""

    batch_size: int
    world_size: int

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        (batch,) = nested.rows(columns, 1)
        if (size := len(batch["label"])) != self.batch_size:
            ranks = self.batch_size * self.world_size // size
            raise SampleError(
                f"the preset worked out accumulate for {self.world_size} ranks, but the loader "
                f"has {ranks}. Pass world_size={ranks} to the preset."
            )
        return columns
