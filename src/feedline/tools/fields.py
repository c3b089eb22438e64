"""What some samples hold, in words."""

import importlib.util
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feedline.stages.read import is_bytes_and_path
from feedline.tools import sounds, videos
from feedline.tools.recognise import is_picture
from feedline.tools.terminal import unsigned

_VALUE_WIDTH = 60


class Field(NamedTuple):
    name: str
    values: list[Any]  # From the samples that have it.

    @property
    def pictures(self) -> list[tuple[str, int, int]]:
        """The format, width and height of each value, if all are encoded images."""
        found = [_picture(value) for value in self.values]
        return [each for each in found if each] if all(found) else []

    @property
    def video_headers(self) -> list[videos.Header]:
        """Of the first values, if they are encoded videos. Some may be damaged."""
        if not importlib.util.find_spec("av"):  # A shard can still be described.
            return []
        found = list(map(videos.header_of, self.values[:8]))
        return [each for each in found if each] if 2 * found.count(None) <= len(found) else []

    @property
    def sound_headers(self) -> list[sounds.Header]:
        """Likewise, if they are sound files."""
        if not importlib.util.find_spec("soundfile") or self.video_headers:
            return []
        found = list(map(sounds.header_of, self.values[:8]))
        return [each for each in found if each] if 2 * found.count(None) <= len(found) else []

    @property
    def type(self) -> str:
        if sound := self.sound_headers:
            return f"sound: {sounds.described(sound)}"
        if headers := self.video_headers:
            return f"video: {videos.described(headers)}"
        if pictures := self.pictures:
            formats, widths, heights = zip(*pictures, strict=True)
            return f"bytes: {_any_of(formats)}, {_span(widths)} x {_span(heights)}"
        if all(isinstance(value, np.ndarray) for value in self.values):
            dtypes, shapes = zip(*((v.dtype.name, v.shape) for v in self.values), strict=True)
            if len(set(map(len, shapes))) == 1:
                return f"{_any_of(dtypes)} {shape_text(zip(*shapes, strict=True))}"
        if all(isinstance(value, list) for value in self.values):
            items = _any_of([_type(item) for value in self.values for item in value[:8]])
            return f"list of {_span([len(value) for value in self.values])} {items}".rstrip()
        return _any_of([_type(value) for value in self.values])


def fields_of(samples: Sequence[Mapping[str, Any]]) -> list[Field]:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return [Field(name, [s[name] for s in samples if name in s]) for name in names]


def shape_text(sides: Iterable[Sequence[int]]) -> str:
    """Such as `(3..9, 10)`, from the lengths that each axis has had."""
    spans = list(map(_span, sides))
    return f"({', '.join(spans)}{',' * (len(spans) == 1)})"


def brief(value: Any) -> str:
    text = _literal(value)
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


def _literal(value: Any) -> str:
    if _picture(value) or (isinstance(value, bytes) and Field("", [value]).type != "bytes"):
        return f"<{len(value['bytes'] if isinstance(value, dict) else value):,} bytes>"
    if isinstance(value, np.ndarray) and value.ndim:
        value = list(value.flat[:_VALUE_WIDTH])
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(brief, value[:_VALUE_WIDTH]))}]"
    if isinstance(value, dict):
        items = list(value.items())[:_VALUE_WIDTH]
        return f"{{{', '.join(f'{name!r}: {brief(item)}' for name, item in items)}}}"
    value = unsigned(value)
    return repr(value[:_VALUE_WIDTH]) if isinstance(value, str | bytes) else str(value)


def _picture(value: Any) -> tuple[str, int, int] | None:
    value = value["bytes"] if is_bytes_and_path(value) else value
    if not (isinstance(value, bytes) and is_picture(value)):
        return None
    try:
        with Image.open(io.BytesIO(value)) as image:
            return image.format or "image", *image.size
    except Exception:  # Each of Pillow's formats has errors of its own.
        return None


def _type(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array"
    return "None" if value is None else type(value).__name__


def _any_of(words: Sequence[str]) -> str:
    return " or ".join(dict.fromkeys(words))


def _span(numbers: Sequence[int]) -> str:
    low, high = min(numbers), max(numbers)
    return str(low) if low == high else f"{low}..{high}"
