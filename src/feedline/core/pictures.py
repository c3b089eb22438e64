"""Copies and pickles of Pillow images. Pillow's own lose what a file says of its levels."""

import errno
import sys
from typing import Any

import cloudpickle
import numpy as np

_FORMATS = ("TIFF", "PPM")  # Whose levels mean nothing without the format and its tags.
_TAGS = (258, 262, 284, 338, 339)  # A TIFF's depth, polarity, planes, alpha and sample format.


def tags_of(picture: Any) -> dict[int, Any]:
    if (tags := getattr(picture, "tag_v2", None)) is None:
        return dict(getattr(picture, "feedline_tags", ()))
    return {number: tags[number] for number in _TAGS if number in tags}


def copied(picture: Any) -> Any:
    return _described(picture.copy(), picture.format, tags_of(picture))


def is_the_machines(error: Exception) -> bool:
    """Pillow reads a file only when it is asked for pixels, and damage may make it seek wrongly."""
    is_told = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return is_told or isinstance(error, MemoryError | ConnectionError | TimeoutError)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:  # The commonest, for which cloudpickle has no better way.
            return NotImplemented
        image: Any = getattr(sys.modules.get("PIL.Image"), "Image", ())
        if isinstance(value, image) and value.format in _FORMATS:
            return _described, (value.copy(), value.format, tags_of(value))
        return super().reducer_override(value)


def _described(picture: Any, format: str | None, tags: dict[int, Any]) -> Any:
    # Not in `info`, which Pillow hands on to the results of `convert` and `point`.
    picture.format, picture.feedline_tags = format, tags
    return picture
