"""Boxes follow their image. They are clipped but never dropped, so their labels stay in step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.core.errors import SampleError
from feedline.image.arrays import as_numbers
from feedline.image.geometry import (
    BoxFormat,
    Mirrored,
    Scaled,
    Size,
    View,
    Warped,
    Whole,
    Window,
    directions,
)

Corners = NDArray[np.float64]  # (boxes, first and last corner, x and y)

_FORM = "Give four numbers for each box, in an array or a list of shape (N, 4) or (4,)."
_LARGEST_FRACTION = 1.5  # A box may overhang its image.


def follow_boxes(
    value: Any, size: Size, orientation: int, view: View, format: BoxFormat | None = None
) -> Any:
    """Boxes that lie on a stored image of `size`, as they lie on a view of the upright image."""
    if value is None:
        return None
    name = _format_of(value, size, format)
    layout, _, are_fractions = name.partition("_")
    boxes = _numbers(value)
    _check_unit(boxes, size, layout, bool(are_fractions))
    corners = in_pixels(boxes, size, name).reshape(-1, 2, 2)
    _check_corners(corners, boxes.reshape(-1, 4), size, layout)
    swapped, down, right = directions(orientation)
    if swapped:
        corners, size = corners[:, :, ::-1], (size[1], size[0])
    if down < 0:
        corners = _mirrored(corners, 1, size[0])
    if right < 0:
        corners = _mirrored(corners, 0, size[1])
    corners = _on(view, corners) / (view.size[::-1] if are_fractions else 1)
    return _pairs(corners, layout).reshape(boxes.shape).astype(np.float32)


def in_pixels(boxes: NDArray[Any], size: Size, format: str) -> NDArray[np.float64]:
    """Rows of x1, y1, x2, y2, for boxes on an image of `size`."""
    layout, _, are_fractions = format.partition("_")
    corners = _corners(boxes.reshape(-1, 2, 2), layout) * (size[::-1] if are_fractions else 1)
    return corners.reshape(-1, 4)


def _corners(pairs: NDArray[np.float64], layout: str) -> Corners:
    if layout == "xyxy":
        return pairs
    first = pairs[:, 0] - (pairs[:, 1] / 2 if layout == "cxcywh" else 0)
    return np.stack([first, first + pairs[:, 1]], 1)


def _pairs(corners: Corners, layout: str) -> NDArray[np.float64]:
    if layout == "xyxy":
        return corners
    place = corners.mean(1) if layout == "cxcywh" else corners[:, 0]
    return np.stack([place, corners[:, 1] - corners[:, 0]], 1)


def _on(view: View, corners: Corners) -> Corners:
    if not isinstance(view, Whole):
        corners = _on(view.parent, corners)
    match view:
        case Window():
            corners = corners - (view.left, view.top)
        case Scaled():
            corners = corners * view.size[::-1] / view.parent.size[::-1]
        case Mirrored():
            corners = _mirrored(corners, 0, view.size[1])
        case Warped():
            corners = _hull(corners, view)
    # At every step, or padding would bring back the part of a box that a crop had cut off.
    return corners.clip(0, view.size[::-1])


def _hull(corners: Corners, view: Warped) -> Corners:
    """The upright box around the four corners. One that had no area, or is lost, gets none."""
    a, b, c, d, e, f = view.matrix
    x, y = corners[:, :, None, 0] - c, corners[:, None, :, 1] - f
    points = np.stack([e * x - b * y, a * y - d * x], -1).reshape(-1, 4, 2) / (a * e - b * d)
    # Beyond a corner of the picture, a box may be lost though the upright one reaches into it.
    shown = np.array(
        [
            (a * i + b * j + c, d * i + e * j + f)
            for i in (0, view.size[1])
            for j in (0, view.size[0])
        ]
    )
    kept = corners.clip(shown.min(0), shown.max(0))
    first, has_area = points.min(1), (kept[:, 1] > kept[:, 0]).all(1, keepdims=True)
    return np.stack([first, np.where(has_area, points.max(1), first)], 1)


def _mirrored(corners: Corners, axis: int, length: int) -> Corners:
    result = corners.copy()
    result[:, :, axis] = length - corners[:, ::-1, axis]
    return result


def _format_of(value: Any, size: Size, given: BoxFormat | None) -> str:
    """torchvision's BoundingBoxes say what their numbers mean."""
    if not hasattr(value, "canvas_size"):
        return given or "xyxy"
    own: str = value.format.name.lower()
    if own not in ("xyxy", "xywh", "cxcywh") or given not in (None, own):
        wanted = "an upright format" if given is None else f"box_format={given!r}"
        raise SampleError(
            f"The BoundingBoxes are in the format {own.upper()}, not in {wanted}. Leave "
            "box_format out, or convert them with map."
        )
    if tuple(value.canvas_size) != size:
        raise SampleError(
            f"The BoundingBoxes have canvas_size={tuple(value.canvas_size)}, but the image as "
            f"stored has the size {size}. Resize them to the image with map first."
        )
    return own


def _numbers(value: Any) -> NDArray[np.float64]:
    boxes = as_numbers(value, "iuf", "boxes", _FORM).astype(np.float64)
    if boxes.shape == (0,):
        return boxes.reshape(0, 4)
    if boxes.ndim not in (1, 2) or boxes.shape[-1] != 4:
        raise SampleError(f"An array of shape {boxes.shape} is not boxes. {_FORM}")
    rows = boxes.reshape(-1, 4)
    if (bad := ~np.isfinite(rows).all(1)).any():
        raise SampleError(f"The box {rows[bad][0].tolist()} is not finite. {_FORM}")
    return boxes


def _check_unit(boxes: NDArray[np.float64], size: Size, layout: str, are_fractions: bool) -> None:
    rows = boxes.reshape(-1, 4)
    if (large := (rows > _LARGEST_FRACTION).any(1)).any():
        if are_fractions:
            raise SampleError(
                f"The box {rows[large][0].tolist()} cannot be fractions of the image's sides. If "
                f"it is in pixels, pass box_format={layout!r}."
            )
    elif not are_fractions and max(size) > 2 and (uneven := (rows % 1 > 0).any(1)).any():
        raise SampleError(
            f"The box {rows[uneven][0].tolist()} cannot be pixels, since none of the image's boxes "
            f"gets past its first two. For fractions of its sides, pass box_format='{layout}_"
            "fraction'; YOLO's labels are 'cxcywh_fraction'."
        )


def _check_corners(corners: Corners, rows: NDArray[np.float64], size: Size, layout: str) -> None:
    if (bad := (corners[:, 1] < corners[:, 0]).any(1)).any():
        fix = "If it is x, y, width, height, pass box_format='xywh'"
        raise SampleError(
            f"The box {rows[bad][0].tolist()} ends before it starts. "
            f"{fix if layout == 'xyxy' else 'Give it a width and a height of at least 0'}."
        )
    has_area = (corners[:, 1] > corners[:, 0]).all(1)
    if has_area.any() and (corners[has_area, 0] >= size[::-1]).any(1).all():
        raise SampleError(
            f"The box {rows[has_area][0].tolist()} lies beyond the image, which is {size[0]:,} "
            f"high and {size[1]:,} wide, and no other lies on it. Check box_format=, and scale "
            "boxes that were drawn at another size with map."
        )
