"""Masks follow their image by nearest neighbour, so that no label is ever blended or changed."""

from typing import Any

import numpy as np
from PIL import Image

from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError
from feedline.image import _kernel, jpeg, levels, pillow
from feedline.image.arrays import as_numbers
from feedline.image.geometry import (
    Box,
    Mirrored,
    Pixels,
    Scaled,
    Size,
    View,
    Warped,
    Whole,
    Window,
    upright,
)
from feedline.image.painter import warp

_ENCODED = bytes | bytearray | memoryview
_KINDS = (
    "Give encoded bytes, a Pillow image, an array, or a list of these; read paths and draw "
    "polygons or run lengths with map first."
)


def follow_mask(
    value: Any, size: Size, orientation: int, view: View, allocate: Allocate = np.empty
) -> Any:
    """A mask that lies on a stored image of `size`, as it lies on a view of the upright image."""
    if value is None:
        return None
    if isinstance(value, list | tuple) and not _is_table(value):
        moved = [follow_mask(item, size, orientation, view) for item in value]
        return tuple(moved) if isinstance(value, tuple) else moved
    labels, stacked = _open(value, size)
    if not labels.size:
        return np.empty((0, *view.size) if stacked else (*view.size, 0), labels.dtype)
    labels = labels.astype(labels.dtype.newbyteorder("="), copy=False)
    layers = [_bytes_of(upright(each, orientation)) for each in (labels if stacked else [labels])]
    shape = (len(layers), *view.size) if stacked else (*view.size, *labels.shape[2:])
    result = allocate(shape, labels.dtype)
    _on(view, layers, result.reshape(len(layers), *view.size, -1).view(np.uint8))
    return result


def _bytes_of(labels: Array) -> Pixels:
    return np.ascontiguousarray(labels).reshape(*labels.shape[:2], -1).view(np.uint8)


def _on(view: View, layers: Any, result: Array | None = None) -> Array:
    """Each layer is (height, width, bytes), and so is each row of the result."""
    depth = layers[0].shape[2]
    if result is None:
        result = np.empty((len(layers), *view.size, depth), np.uint8)
    if isinstance(view, Warped):
        for layer, out in zip(_on(view.parent, layers), result, strict=True):
            warp(layer, out, view.matrix, "nearest", bytes(depth))
        return result
    (rows, base), (columns, _) = _origins(view, 0), _origins(view, 1)
    for layer, out in zip(
        _on(base, layers) if isinstance(base, Warped) else layers, result, strict=True
    ):
        _kernel.pick(layer, out, rows, columns)
    return result


def _origins(view: View, axis: int) -> tuple[bytes, Whole | Warped]:
    """For each row or column, the one it shows of the image or its last warp; -1 is padding."""
    places = np.arange(view.size[axis])
    padding = np.zeros(len(places), bool)
    while not isinstance(view, Whole | Warped):
        length = view.parent.size[axis]
        match view:
            case Window():
                places = places + (view.top, view.left)[axis]
                padding |= (places < 0) | (places >= length)
            case Scaled():
                # Pixels' centres, summed as Pillow sums them, so that ties fall the same way.
                steps = np.full(places.max() + 1, length / view.size[axis])
                steps[0] /= 2
                places = steps.cumsum()[places].astype(np.intp)
            case Mirrored() if axis == 1:
                places = length - 1 - places
        places, view = places.clip(0, length - 1), view.parent
    return np.where(padding, -1, places).astype(np.int64).tobytes(), view


def _is_table(items: Any) -> bool:
    """Whether nested lists hold numbers, as JSON gives them, and not masks."""
    while isinstance(items, list | tuple) and items:
        items = items[0]
    return isinstance(items, int | float | np.number | np.bool_)


def _open(value: Any, size: Size) -> tuple[Array, bool]:
    """The labels, and whether they are a stack of shape (N, H, W)."""
    if isinstance(value, _ENCODED):
        labels, may_be_stack = _decode(bytes(value)), False
    elif isinstance(value, Image.Image):
        labels, may_be_stack = pillow.load(value, levels.as_given), False
    else:
        labels, may_be_stack = as_numbers(value, "biuf", "a mask", _KINDS), True
    if labels.ndim not in (2, 3):
        raise SampleError(
            f"An array of shape {labels.shape} is not a mask. Make it (height, width), "
            "(height, width, channels) or (instances, height, width)."
        )
    plain, stacked = labels.shape[:2] == size, may_be_stack and labels.shape[1:] == size
    if plain and stacked:
        raise SampleError(
            f"The mask's shape {labels.shape} may be (height, width, channels) or (instances, "
            "height, width). Give a list of masks of shape (height, width)."
        )
    if not plain and not stacked:
        found = (
            f"has shape {labels.shape}"
            if may_be_stack and labels.ndim == 3
            else f"is {labels.shape[0]:,} high and {labels.shape[1]:,} wide"
        )
        fix = (
            "If it was drawn after the EXIF rotation, turn the image with map first."
            if size[::-1] in (labels.shape[:2], labels.shape[1:])
            else "Store both at one size, or resize the mask with map first."
        )
        raise SampleError(
            f"The mask {found}, but the image as stored is {size[0]:,} high and {size[1]:,} wide. "
            + fix
        )
    return labels, stacked


def _decode(data: bytes) -> Array:
    if data.startswith(jpeg.SIGNATURE) and (source := jpeg.open_jpeg(data)):
        pillow.check_size(source.size)
        pixels = source.read(Box(0, 0, *source.size))
        return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
    return pillow.decode(data, levels.as_stored, exif=False)[0]
