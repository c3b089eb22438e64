"""COCO's polygons and run lengths as pixels. pycocotools traces the polygons."""

import array
import functools
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import PIXELS, RECORD
from feedline.formats import _kernel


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
        if not all(np.abs(each).max(initial=0) <= 10 * (height + width) for each in polygons):
            raise ValueError("a point lies far outside the image")
        # Two points have no area, and pycocotools would take them for a box.
        if not (polygons := [each for each in polygons if len(each) > 4]):
            return
        tools = _pycocotools()
        traced = tools.frPyObjects(polygons, height, width)
        counts = (tools.merge(traced) if traced[1:] else traced[0])["counts"]
    is_text = isinstance(counts, str | bytes)
    runs = _kernel.parse_runs(counts) if is_text else array.array("q", map(int, counts)).tobytes()
    if not _kernel.draw_runs(runs, mask, height):
        raise ValueError("its run lengths do not add up to the image")


@functools.cache
def _pycocotools() -> Any:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise FeedlineError(
            f"Drawing COCO's polygons needs pycocotools on every worker ({error}). Run "
            "`pip install 'feedline[coco]'`."
        ) from None
    return mask
