"""COCO's polygons and run lengths as pixels. pycocotools traces the polygons."""

from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import PIXELS, RECORD


def draw_masks(annotations: list[dict[str, Any]], height: Any, width: Any) -> Array:
    """uint8 (annotations, height, width), of 0 and 1."""
    if not all(isinstance(side, int | float) and side >= 1 for side in (height, width)):
        raise SampleError(f"its height is {height!r} and its width {width!r}. Masks need both.")
    height, width = int(height), int(width)
    if height * width > PIXELS.value:
        raise SampleError(f"a mask would have {PIXELS.refusal(height * width)}")
    if (size := len(annotations) * height * width) > RECORD.value:
        raise SampleError(f"its masks would have {RECORD.refusal(size)}")
    masks = np.zeros((len(annotations), height, width), np.uint8)
    for mask, annotation in zip(masks, annotations, strict=True):
        try:
            _draw(annotation.get("segmentation"), mask)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise SampleError(
                f"the segmentation of the annotation {annotation.get('id')!r:.40} cannot be drawn: "
                f"{error!s:.200}. Fix the file, or leave the masks out."
            ) from None
    return masks


def _draw(segmentation: Any, mask: Array) -> None:
    height, width = mask.shape
    if not segmentation:
        raise ValueError("it has none")
    if isinstance(segmentation, dict):
        if segmentation["size"] != [height, width]:
            raise ValueError(f"its size is {segmentation['size']}, not {[height, width]}")
        counts = segmentation["counts"]
    else:
        polygons = [np.array(each, np.float64) for each in segmentation]
        if any(each.ndim != 1 or len(each) % 2 for each in polygons):
            raise ValueError("it is not a list of polygons, each as x1, y1, x2, y2, ...")
        if not all((np.abs(each) <= 10 * (height + width)).all() for each in polygons):
            raise ValueError("a point lies far outside the image")
        # Two points have no area, and pycocotools would take them for a box.
        if not (polygons := [each for each in polygons if len(each) > 4]):
            return
        tools = _pycocotools()
        counts = tools.merge(tools.frPyObjects(polygons, height, width))["counts"].decode()
    runs = _runs(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    if runs.ndim != 1 or runs.sum() != mask.size or runs.min() < 0 or runs.max() > mask.size:
        raise ValueError("its run lengths do not add up to the image")
    # Runs go down the columns, of 0 and 1 in turn. Only the columns that have a 1 are turned.
    left, empty = divmod(int(runs[0]), height)
    right = width - (int(runs[-1]) // height if len(runs) % 2 else 0)
    if left < right:
        runs[0] = empty
        runs[-1] -= (width - right) * height
        levels = (np.arange(len(runs)) & 1).astype(np.uint8)
        mask[:, left:right] = levels.repeat(runs).reshape(-1, height).T


def _runs(text: str) -> Array:
    """Each character has five bits of a signed number, and a sixth that says that more follow.

    From the fourth on, a number is the difference from the run before the last.
    """
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes[-1] & 32:
        raise ValueError("its run lengths are cut short")
    lasts = np.flatnonzero(codes & 32 == 0)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    digits = codes & 31
    digits[lasts] -= (digits[lasts] & 16) * 2
    places = np.arange(len(codes)) - firsts.repeat(lasts + 1 - firsts)
    runs: Array = np.add.reduceat(digits << 5 * places, firsts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _pycocotools() -> Any:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise FeedlineError(
            f"Drawing COCO's polygons needs pycocotools on every worker ({error}). Run "
            "`pip install 'feedline[coco]'`."
        ) from None
    return mask
