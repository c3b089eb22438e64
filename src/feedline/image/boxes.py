"""Boxes follow their image. They are clipped but never dropped, so their labels stay in step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.core.errors import SampleError
from feedline.image.arrays import as_numbers
from feedline.image.geometry import Mirrored, Scaled, Size, View, Whole, Window, directions

Corners = NDArray[np.float64]  # (boxes, first and last corner, x and y)

_FORM = "Give x1, y1, x2, y2 in pixels, in an array or a list of shape (N, 4) or (4,)."


def follow_boxes(value: Any, size: Size, orientation: int, view: View) -> Any:
    """Boxes that lie on a stored image of `size`, as they lie on a view of the upright image."""
    if value is None:
        return None
    boxes = _checked(value)
    corners = boxes.reshape(-1, 2, 2)
    swapped, down, right = directions(orientation)
    if swapped:
        corners, size = corners[:, :, ::-1], (size[1], size[0])
    if down < 0:
        corners = _mirrored(corners, 1, size[0])
    if right < 0:
        corners = _mirrored(corners, 0, size[1])
    return _on(view, corners).reshape(boxes.shape).astype(np.float32)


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
    # At every step, or padding would bring back the part of a box that a crop had cut off.
    return corners.clip(0, view.size[::-1])


def _mirrored(corners: Corners, axis: int, length: int) -> Corners:
    result = corners.copy()
    result[:, :, axis] = length - corners[:, ::-1, axis]
    return result


def _checked(value: Any) -> NDArray[np.float64]:
    # torchvision's BoundingBoxes say what their numbers mean.
    if (form := getattr(getattr(value, "format", None), "name", "XYXY")) != "XYXY":
        raise SampleError(f"The boxes are in the format {form}. Convert them to XYXY with map.")
    boxes = as_numbers(value, "iuf", "boxes", _FORM).astype(np.float64)
    if boxes.shape == (0,):
        return boxes.reshape(0, 4)
    if boxes.ndim not in (1, 2) or boxes.shape[-1] != 4:
        raise SampleError(f"An array of shape {boxes.shape} is not boxes. {_FORM}")
    rows = boxes.reshape(-1, 4)
    if (bad := ~np.isfinite(rows).all(1)).any():
        raise SampleError(f"The box {rows[bad][0].tolist()} is not finite. {_FORM}")
    if (bad := (rows[:, 2:] < rows[:, :2]).any(1)).any():
        raise SampleError(
            f"The box {rows[bad][0].tolist()} ends before it starts. If it is x, y, width, height, "
            "convert it to x1, y1, x2, y2 with map."
        )
    return boxes
