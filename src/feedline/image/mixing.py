"""Mixup and CutMix, as timm does them for a whole batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import UsageError, whole_number
from feedline.core.padding import VALID
from feedline.image import arguments

_BLOCK = 32_768  # Numbers at a time, so that the steps of a blend stay in the cache.
_CHANNELS = (1, 3, 4)


def mixup(
    num_classes: int, mixup_alpha: float = 0.8, cutmix_alpha: float = 1.0, smoothing: float = 0.0
) -> Callable[[Any], Any]:
    """Return a function that applies Mixup or CutMix to a batch. Pass it to `map` after `batch`.

    The batch is a dict with `image` and `label`, or a pair. As in timm, the first sample is mixed
    with the last, and so on, and each batch gets one of the two methods with even chances. Images
    change in place, and `label` becomes float32 of shape (batch, num_classes).

    Args:
        num_classes: The number of classes.
        mixup_alpha: The parameter of the beta distribution for blending two images. With 0, Mixup
            is never used.
        cutmix_alpha: The same for exchanging a box between them. With 0, CutMix is never used.
        smoothing: The amount of label smoothing.
    """
    return Mixup(
        whole_number("num_classes", num_classes, 1),
        arguments.number("mixup_alpha", mixup_alpha, 0),
        arguments.number("cutmix_alpha", cutmix_alpha, 0),
        arguments.number("smoothing", smoothing, 0, 1),
    )


@dataclass(frozen=True)
class Mixup:
    """It draws from NumPy's global generator, which `map` seeds and whose stream never changes."""

    holds_nothing = True  # See `execution/batching.py`.

    num_classes: int
    mixup_alpha: float
    cutmix_alpha: float
    smoothing: float

    def __call__(self, batch: Any) -> Any:
        images, labels = self._checked(batch)
        # Padding is mixed with nothing, or it would reach the loss through its partner.
        valid = batch.get(VALID) if isinstance(batch, Mapping) else None
        rows = np.arange(len(images)) if valid is None else np.flatnonzero(valid)
        pairs = [(images[rows[n]], images[rows[-1 - n]]) for n in range(len(rows) // 2)]
        cuts = (
            np.random.random() < 0.5
            if self.mixup_alpha and self.cutmix_alpha
            else not self.mixup_alpha
        )
        alpha = self.cutmix_alpha if cuts else self.mixup_alpha
        share = 1 - np.random.beta(alpha, alpha) if alpha else 0.0  # The partner's.
        if share and pairs:
            share = (_exchange if cuts else _blend)(pairs, share)
        soft = np.zeros((len(images), self.num_classes), np.float32)
        soft[rows] = self.smoothing / self.num_classes
        soft[rows, labels[rows]] += (1 - share) * (1 - self.smoothing)
        soft[rows, labels[rows[::-1]]] += share * (1 - self.smoothing)
        if isinstance(batch, Mapping):
            return {**batch, "image": images, "label": soft}
        return images, soft

    def _checked(self, batch: Any) -> tuple[Array, Array]:
        if isinstance(batch, Mapping) and "image" in batch and "label" in batch:
            images, labels = batch["image"], batch["label"]
        elif isinstance(batch, tuple) and len(batch) == 2:
            images, labels = batch
        else:
            raise UsageError(
                "mixup needs the fields image and label, or a pair. Rename them with map."
            )
        images, labels = np.require(np.asarray(images), requirements=["C", "W"]), np.asarray(labels)
        has_channels = images.ndim > 3 and (
            images.shape[-1] in _CHANNELS or images.shape[-3] in _CHANNELS
        )
        if not has_channels or not (images.dtype == np.uint8 or images.dtype.kind == "f"):
            raise UsageError(
                f"mixup got images of {images.dtype} and shape {images.shape}. Put it after batch, "
                "and give it uint8 or floats with 1, 3 or 4 channels, first or last."
            )
        if (
            labels.shape not in (images.shape[:1], (len(images), 1))
            or labels.dtype.kind not in "iu"
        ):
            raise UsageError(
                f"mixup got labels of {labels.dtype} and shape {labels.shape}. Give it one class's "
                "number for each image."
            )
        used = (
            labels[np.asarray(batch[VALID])]
            if isinstance(batch, Mapping) and VALID in batch
            else labels
        )
        if (wrong := used[(used < 0) | (used >= self.num_classes)]).size:
            raise UsageError(
                f"mixup got the label {wrong[0]}, but with num_classes={self.num_classes} they "
                f"are 0 to {self.num_classes - 1}. Check both."
            )
        return images, labels.reshape(-1)


def _blend(pairs: list[tuple[Array, Array]], share: float) -> float:
    """NumPy rounds after each step, so the bytes are the same on every processor."""
    for first, second in pairs:
        first, second = first.reshape(-1), second.reshape(-1)
        for start in range(0, len(first), _BLOCK):
            a, b = first[start : start + _BLOCK], second[start : start + _BLOCK]
            step = np.subtract(b, a, dtype=np.promote_types(a.dtype, np.float32))
            step *= share
            if a.dtype == np.uint8:  # A negative step wraps round, and so does the sum.
                step = np.rint(step, out=step).astype(np.int16).astype(np.uint8)
            a += step
            b -= step
    return share


def _exchange(pairs: list[tuple[Array, Array]], share: float) -> float:
    """Returns the share that the box really has, since the image's edges may cut it."""
    shape = pairs[0][0].shape
    are_last = shape[-1] in _CHANNELS
    sides, spans = shape[-3:-1] if are_last else shape[-2:], []
    for side in sides:
        length, centre = int(side * math.sqrt(share)), np.random.randint(side)
        spans.append(slice(max(0, centre - length // 2), min(side, centre + (length + 1) // 2)))
    box: Any = (..., *spans, *[slice(None)] * are_last)
    for first, second in pairs:
        first[box], second[box] = second[box], first[box].copy()
    return math.prod(int(span.stop - span.start) for span in spans) / math.prod(sides)
